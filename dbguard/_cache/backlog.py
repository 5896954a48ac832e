"""How long a load waits for a place under `limit=`: through a burst, but not in a growing queue."""

import math

from dbguard._admission.hold import LASTING
from dbguard._core.policy import LaneSpec

GROWTH = 1.2
"""A queue has grown when it exceeds its last recorded length by this factor. Less is noise."""


class Backlog:
    __slots__ = ("_mark", "grew_at", "moved_at", "since")

    def __init__(self) -> None:
        self._mark = 0
        self.since = self.grew_at = self.moved_at = -math.inf

    def note(self, length: int, now: float) -> None:
        if not length:
            self._mark = 0
        elif length > GROWTH * self._mark:
            if not self._mark or now - self.grew_at > 2 * LASTING:
                self.since = now
            self._mark, self.grew_at = length, now

    def keeps_growing(self, now: float) -> bool:
        """Whether the queue has lasted, and has grown in the last quarter of its life.

        Steady arrivals always make it grow within that quarter.
        """
        age = now - self.since
        return self._mark > 0 and age >= LASTING and now - self.grew_at < age / 4

    def gives_up_at(self, spec: LaneSpec, since: float, now: float, stood: float) -> float:
        """Return when to refuse a waiter of a protected lane, or infinity if it should stay.

        `stood` is when its queue stopped moving, or will count as stopped unless it moves again.
        It is infinite for a waiter that has nothing else to answer with.
        """
        soonest = since + spec.max_wait
        if spec.wait is not None or self.keeps_growing(now):
            return soonest
        return max(soonest, stood)
