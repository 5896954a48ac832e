"""How far a replica is behind, from readings of its position and the primary's. It does no I/O.

Both are timed by this process's clock, so the servers' clocks do not matter. And an idle primary
shows no lag, since its position does not move.
"""

import math
from collections import deque
from typing import NamedTuple

Position = dict[str, int]
"""For each stream of changes, how many bytes or transactions of it there have been."""

MOST_MARKS = 100
"""Beyond this many readings that are yet to be replayed, every other one is dropped."""
GIVES_UP_AFTER = 30.0
"""Seconds without progress after which waiting is taken to be of no use. Also the longest wait."""
FORGETS_AFTER = 3.0
"""Seconds after which a reading no longer says how things stand."""


class Mark(NamedTuple):
    """A reading of the primary."""

    at: float
    written: Position
    """All that was committed before `at` lies within this, and perhaps more that is never sent."""
    sent: Position
    """What has been handed to the replicas."""
    whole: Position
    """The same, less any record at its end that is incomplete, and so cannot be replayed yet."""
    sent_by: float
    """All that was committed before this time lies within `sent`."""
    begun: int = 0
    """`Progress.begun` at that time."""


class Progress:
    """One thread at a time may pass readings. Any may read the results."""

    def __init__(self, max_lag: float) -> None:
        self.max_lag = max_lag
        self.replayed_until = -math.inf
        """A read that begins now sees all that was committed before this time."""
        self.unrelated = False
        """The two have no stream in common, so the one does not replicate from the other."""
        self._marks: list[Mark] = []
        self.begun = 0
        """How many transactions this worker's background writers have begun."""
        self._replayed: Position | None = None
        self._done = deque([(-math.inf, 0)])
        """How many of those had been replayed, at each reading of the last `max_lag` seconds."""
        self._seconds = 0.0
        self._marked_at = self._read_at = self._moved_at = -math.inf

    def of_primary(self, mark: Mark) -> None:
        # A failover may lose what an earlier reading showed, and then it will never be replayed.
        marks = [each for each in self._marks if not _beyond(each.sent, mark.sent)]
        self._marked_at = mark.at
        self._marks = [*(marks if len(marks) < MOST_MARKS else marks[::2]), mark]
        self._review()

    def of_replica(self, at: float, position: Position) -> None:
        if position != self._replayed:
            self._moved_at = at
        self._replayed, self._read_at = position, at
        self._review()

    def seconds(self, now: float) -> float | None:
        """The age of the oldest change that is yet to be replayed. None if that is unknown."""
        recent = now - min(self._marked_at, self._read_at) < FORGETS_AFTER
        return self._seconds if recent and not self.unrelated else None

    def is_stuck(self) -> bool:
        return min(self._seconds, self._read_at - self._moved_at) > GIVES_UP_AFTER + self.max_lag

    def is_behind(self, now: float) -> bool:
        """Whether lag is above `max_lag`, or what has been written already will take it there.

        A writer that is five times as fast as the replica has five times `max_lag` of work waiting
        by the time that lag shows `max_lag`. So lag alone would stop it too late. Work is
        counted in the writers' own transactions, since those of requests are far smaller.
        """
        if (seconds := self.seconds(now)) is None or self.is_stuck():
            return False
        earlier, done = self._done[0][1], self._done[-1][1]
        backed_up = self.begun - done > done - earlier
        return seconds > self.max_lag or (backed_up and seconds > self.max_lag / 10)

    def _review(self) -> None:
        if (replayed := self._replayed) is None or not self._marks:
            return
        at, done, now = self._read_at, self._done, max(self._read_at, self._marked_at)
        sent, ahead = self._marks[-1].sent, []
        self.unrelated = bool(sent and replayed) and sent.keys().isdisjoint(replayed)
        for mark in self._marks:
            if not _beyond(mark.written, replayed):
                self.replayed_until = max(self.replayed_until, mark.at)
            elif not _beyond(mark.sent, replayed):
                self.replayed_until = max(self.replayed_until, mark.sent_by)
            else:
                ahead.append(mark)
        oldest = next((mark.at for mark in ahead if _beyond(mark.whole, replayed)), math.inf)
        done.append((now, max([done[-1][1], *(x.begun for x in self._marks if x.at < oldest)])))
        while len(done) > 2 and done[1][0] <= now - self.max_lag:
            done.popleft()
        self._marks, self._seconds = ahead or self._marks[-1:], max(0.0, at - oldest)


def _beyond(position: Position, other: Position) -> bool:
    return any(count > other.get(stream, 0) for stream, count in position.items())
