"""Tells a burst, which drains by itself, from a queue that keeps growing."""

import math

from dbguard._core.policy import LaneSpec

LASTING = 1.0
"""Seconds for which a queue must grow to be more than a burst, and for which that is remembered."""
GROWTH = 1.2
"""A queue has grown when it is this many times its last mark. Less is a steady queue's noise."""


class Backlog:
    __slots__ = ("_grew_at", "_mark", "moved_at", "refused_at", "since")

    def __init__(self) -> None:
        self._mark = 0
        self.since = self._grew_at = self.moved_at = self.refused_at = -math.inf

    def note(self, length: int, now: float) -> None:
        if not length:
            self._mark = 0
        elif length > GROWTH * self._mark:
            if not self._mark or now - self._grew_at > 2 * LASTING:
                self.since = now
            self._mark, self._grew_at = length, now

    def keeps_growing(self, now: float) -> bool:
        """Steady arrivals always set a mark in the last quarter of the queue's life."""
        age = now - self.since
        return self._mark > 0 and age >= LASTING and now - self._grew_at < age / 4

    def shedding(self, now: float) -> bool:
        return now - self.refused_at < LASTING

    def gives_up_at(self, spec: LaneSpec, since: float, now: float, stood: float) -> float:
        """For a protected lane's waiter, by what is known now. Infinite if it is to stay.

        `stood` is when its queue came to a stop, or will unless it moves again.
        """
        soonest = since + spec.max_wait
        if spec.wait is not None or self.shedding(now) or self.keeps_growing(now):
            return soonest
        return max(soonest, stood) if spec.has_fallback else math.inf
