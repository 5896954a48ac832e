"""Shrinks a gate to the connections that the server lets it have."""

import math

from dbguard._admission.scheduler import Scheduler

FIRST_PAUSE = 1.0
"""Seconds after meeting the server's limit before the gate tries to grow again."""
LONGEST_PAUSE = 30.0


class ServerLimit:
    """Grows the gate again after a pause, since only trying shows whether the server has room.

    During an attempt, a greedy lane may take the open connections that were kept for others. So the
    pause doubles when a failed attempt hits a critical lane or one that holds nothing.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.reached_at = self._grows_at = -math.inf
        self._pause = FIRST_PAUSE
        self._step = 1

    def reached(self, connections: int, now: float, *, victim: bool) -> None:
        if now - self.reached_at > 2 * LONGEST_PAUSE:
            self._pause = FIRST_PAUSE
        elif victim and now >= self._grows_at - self._pause + FIRST_PAUSE:
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self.reached_at, self._grows_at, self._step = now, now + self._pause, 1
        self._resize(min(self._scheduler.capacity, connections))

    def review(self, now: float) -> None:
        scheduler = self._scheduler
        if scheduler.capacity < scheduler.size and now >= self._grows_at:
            self._resize(min(scheduler.size, scheduler.capacity + self._step))
            self._step *= 2

    def _resize(self, capacity: int) -> None:
        self._scheduler.capacity = capacity
        self._scheduler.divide()
