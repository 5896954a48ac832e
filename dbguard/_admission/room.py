"""Measures how much slow work a pooler can carry while it still has places for quick work.

A pooler gives no sign until it is full, and then critical work waits behind statements that may be
impossible to stop. So behind a pooler, the budget grows only into places that a `Count` has found
to be free.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from dbguard._admission.backlog import LASTING
from dbguard._admission.lane import Lane, Permit
from dbguard._admission.ledger import BUDGET, ROOM, Note, Reply, Shares, Write, number
from dbguard._admission.reclaim import OVERLOAD_LASTS
from dbguard._admission.scheduler import Scheduler

COUNTING = "counting"
"""The note that lets one worker count. It has a value during the pause after a full pooler."""
OVERLAP = 0.025
"""Seconds that each statement of a count sleeps, so that they all run at the same time."""
ENDS_WITHIN = 5
"""A count must end within this many slow thresholds. The threshold allows for network distance."""
WIDEST = 8
"""The most statements in one count."""
MOST_LEFT = 4
"""A third of the places stay free for quick work, up to this many, or more if that needs more."""
LONGEST_PAUSE = 4.0
"""The most seconds between counts that find no more room."""
LASTS = 30.0
"""Seconds for which the result of a count stands."""
NEARLY_FULL = 0.8
"""The fraction of the room in demand at which to count again, before anybody has to wait."""


@dataclass(eq=False, slots=True)
class Count:
    """Short sleeps that are sent together. Each server session that runs one was a free place."""

    permits: list[Permit]
    began: float
    used: int
    turns: int
    members: int
    sessions: set[object] = field(default_factory=set)


class Room:
    def __init__(self, scheduler: Scheduler) -> None:
        self.pooled = False
        """True unless each connection has been seen to have a server session of its own."""
        self._scheduler = scheduler
        self._count: Count | None = None
        self._wants_count, self._pause = False, 0.0
        self._due = self._exceeded_at = self._crowded_until = -math.inf

    def may_grow(self, notes: dict[str, Note]) -> bool:
        return self.pooled and not (COUNTING in notes and notes[COUNTING].value)

    def writes(
        self, last: Reply, counted: list[Permit], shares: Shares, heard_at: float, now: float
    ) -> Iterator[Write]:
        """Yield the notes that publish a finished count, or that ask for the turn to count."""
        used, size = last.others + len(counted), number(last.notes, ROOM, 1)
        if (count := self._count) is not None:
            if not self._scheduler.permits.isdisjoint(count.permits):
                return
            self._count = None
            # A hold that has ended meanwhile would be counted twice.
            used = max(0, min(count.used, used - abs(last.turns - count.turns)))
            yield from self._conclude(count, used, size, now) if self.pooled else ()
            return
        note = last.notes.get(COUNTING)
        taken = note is not None and note.left > now - heard_at
        needs = shares.wanted or any(permit.proved for permit in counted)
        short = needs and used + shares.wanted >= size * NEARLY_FULL
        short = short and size < number(last.notes, BUDGET, math.inf)
        able = self._scheduler.free() > 0 and not self._stuck(counted)
        self._wants_count = bool(self.pooled and short and able and not taken and now >= self._due)
        if self._wants_count:
            yield Write(COUNTING, "", ENDS_WITHIN * self._scheduler.threshold)

    def begin(
        self, reply: Reply, worker: str, counted: list[Permit], pings: Lane, now: float
    ) -> Count | None:
        """Return the count to start, if `reply` has given this worker the turn to count."""
        note, scheduler = reply.notes.get(COUNTING), self._scheduler
        wanted, self._wants_count = self._wants_count, False
        if not wanted or note is None or note.owner != worker or scheduler.free() <= 0:
            return None
        used = reply.others + sum(bool(permit.running or permit.sql) for permit in counted)
        width = min(
            _left(used + 3) + max(2, used // 2, scheduler.waiting * (not self._pause)),
            WIDEST,
            scheduler.free(),
        )
        permits = [scheduler.grant(pings, 0, 0, pings.rank, now, now) for _ in range(width)]
        self._count = Count(permits, now, used, reply.turns, max(1, reply.members))
        return self._count

    def explains_delay(self, now: float) -> bool:
        """Whether slow work has just overfilled the pooler. That delays pings, and no cut helps."""
        return now - self._exceeded_at < LASTING

    def is_crowded(self, last: Reply, counted: list[Permit], now: float) -> bool:
        """Whether quick work is stuck because slow work exceeds the room that was counted."""
        if last.others + len(counted) <= number(last.notes, ROOM, 1):
            return False
        stuck = self._stuck(counted)
        self._exceeded_at = now
        lasting = len(stuck) > 1 and now - min(permit.since for permit in stuck) > LASTING
        if lasting or (stuck and now < self._crowded_until):
            self._crowded_until = now + OVERLOAD_LASTS
            return True
        return False

    def _conclude(self, count: Count, used: int, size: float, now: float) -> Iterator[Write]:
        found, full = size, len(count.sessions) < len(count.permits)
        in_time = now - count.began < ENDS_WITHIN * self._scheduler.threshold
        if in_time and full:
            # The pooler was full, so the room may shrink, and grows by two places at most.
            found = min(self._size(count, used), max(size, used) + 2)
        elif in_time:
            found = max(size, self._size(count, used))
        least = LASTING if full else 4 * OVERLAP
        self._pause = 0.0 if found > size else min(max(least, 2 * self._pause), LONGEST_PAUSE)
        self._due = now + self._pause
        yield Write(ROOM, f"{found:.0f}", LASTS, force=True)
        yield Write(COUNTING, "full", self._pause * full, force=True)

    def _stuck(self, counted: list[Permit]) -> list[Permit]:
        """Return the holds that are usually quick, and may now be waiting in the pooler."""
        return [
            permit
            for permit in self._scheduler.permits
            if permit.slow
            and permit.running
            and permit.overtaken == math.inf
            and 0 < permit.lane.mean_hold < self._scheduler.threshold
            and permit not in counted
        ]

    def _size(self, count: Count, used: int) -> int:
        """Return the room for slow work: the places found, less those left for quick work."""
        places = used + len(count.sessions)
        left = _left(places)
        if len(count.sessions) < len(count.permits):
            need = sum(self._scheduler.need) * count.members
            # Leave quick work its mean need and a margin for bursts, up to 2/3 of the places.
            left = max(left, min(math.ceil(need + 2 * math.sqrt(need)), places * 2 // 3))
        else:  # A worker with few free connections cannot prove that many places are free.
            left = min(left, max(2, len(count.permits) - 1))
        return max(1, places - min(left, self._scheduler.shared - 1))


def _left(places: int) -> int:
    return max(1, min(math.ceil(places / 3), MOST_LEFT))
