"""How much slow work fits between the fleet and the database, and still leaves places free.

A pooler gives no sign until it is full, and then orders wait behind statements that may not be
stopped. So there the budget grows only as far as trivial statements have shown that it can.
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
"""The note of the one worker that may count. It has a value during the pause after a full one."""
OVERLAP = 0.025
"""Seconds that each statement of a count sleeps."""
ENDS_WITHIN = 5
"""Times the threshold for a slow hold, which allows for the distance."""
WIDEST = 8
MOST_LEFT = 4
"""A third of the places stay free for quick work, up to this many, or more if that needs more."""
LONGEST_PAUSE = 4.0
LASTS = 30.0


@dataclass(eq=False, slots=True)
class Count:
    """Statements that are sent together. Each session that runs one was free."""

    permits: list[Permit]
    began: float
    used: int
    turns: int
    members: int
    sessions: set[object] = field(default_factory=set)


class Room:
    def __init__(self, scheduler: Scheduler) -> None:
        self.pooled = False
        """Unless the server's sessions have been seen to be the connections themselves."""
        self._scheduler = scheduler
        self._count: Count | None = None
        self._wants_count, self._pause = False, 0.0
        self._due = self._exceeded_at = self._crowded_until = -math.inf

    def may_grow(self, notes: dict[str, Note]) -> bool:
        return self.pooled and not (COUNTING in notes and notes[COUNTING].value)

    def writes(
        self, last: Reply, counted: list[Permit], shares: Shares, heard_at: float, now: float
    ) -> Iterator[Write]:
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
        # A little ahead of the need, so that nobody waits for it.
        needs = shares.wanted or any(permit.proved for permit in counted)
        short = needs and used + shares.wanted >= size * 0.8
        short = short and size < number(last.notes, BUDGET, math.inf)
        able = self._scheduler.free() > 0 and not self._stuck(counted)
        self._wants_count = bool(self.pooled and short and able and not taken and now >= self._due)
        if self._wants_count:
            yield Write(COUNTING, "", ENDS_WITHIN * self._scheduler.threshold)

    def begin(
        self, reply: Reply, worker: str, counted: list[Permit], pings: Lane, now: float
    ) -> Count | None:
        """After a reply: the count to start, if it is this worker's turn."""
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
        """Then pings wait in the pooler, and a cut would add nothing."""
        return now - self._exceeded_at < LASTING

    def is_crowded(self, last: Reply, counted: list[Permit], now: float) -> bool:
        """Whether quick work is stuck behind more slow work than there was found room for."""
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
            found = min(self._size(count, used), max(size, used) + 2)
        elif in_time:
            found = max(size, self._size(count, used))
        least = LASTING if full else 4 * OVERLAP
        self._pause = 0.0 if found > size else min(max(least, 2 * self._pause), LONGEST_PAUSE)
        self._due = now + self._pause
        yield Write(ROOM, f"{found:.0f}", LASTS, force=True)
        yield Write(COUNTING, "full", self._pause * full, force=True)

    def _stuck(self, counted: list[Permit]) -> list[Permit]:
        """Work that is usually quick, and that may not have reached the server."""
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
        places = used + len(count.sessions)
        left = _left(places)
        if len(count.sessions) < len(count.permits):
            need = sum(self._scheduler.need) * count.members
            left = max(left, min(math.ceil(need + 2 * math.sqrt(need)), places * 2 // 3))
        else:  # A worker with few connections free cannot show that many places are.
            left = min(left, max(2, len(count.permits) - 1))
        return max(1, places - min(left, self._scheduler.shared - 1))


def _left(places: int) -> int:
    return max(1, min(math.ceil(places / 3), MOST_LEFT))
