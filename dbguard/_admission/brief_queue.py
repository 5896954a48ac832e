"""A plain queue for a process that quick work keeps busy.

Classifying a request costs as much processor time as a quick query does, and the order of service
hardly matters while every hold and every wait is brief. So such requests wait here in the order of
their arrival. Nobody knows who they are from, so they never get the headroom; a busy process could
not use one more connection anyway. One that is not served within `BRIEF` asks the gate as usual.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable

from dbguard._admission.lane import QUICK, Lane, Waiter
from dbguard._admission.scheduler import Scheduler
from dbguard._core.policy import SLOW

BRIEF = 2 * SLOW
"""The most seconds that a waiter stays in this queue."""
CLOSED_FOR = 2 * SLOW
"""Seconds for which the queue stays closed after a waiter has waited in vain."""
BUSY = 0.85
"""The fraction of a core that the process must have used lately, about the last `SLOW` seconds."""
MOST_UNUSED = 0.25
"""The largest fraction of the shared connections that this queue may leave unused as headroom."""


class BriefQueue:
    def __init__(self, scheduler: Scheduler, processor_time: Callable[[], float]) -> None:
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.long_wait_at = -math.inf
        """When a waiter last left unserved, or one in the scheduler had waited for `BRIEF`."""
        self._scheduler, self._processor_time = scheduler, processor_time
        self._open = False
        self._computed = self._load = 0.0

    def review(self, now: float, passed: float, *, calm: bool) -> None:
        """Open or close the queue. Closing it wakes its waiters, which then `leave`."""
        scheduler, was_open, before = self._scheduler, self._open, self._computed
        self._computed = self._processor_time()
        load = min(1, (self._computed - before) / passed)
        self._load += (load - self._load) * min(1, passed / SLOW)
        self._open = (
            calm
            and self._load > BUSY
            and max(scheduler.held[QUICK], scheduler.need[QUICK]) > scheduler.shared / 2
            and scheduler.spare <= MOST_UNUSED * scheduler.shared
            and now - self.long_wait_at > CLOSED_FOR
        )
        if self._open:
            self.serve(now)
        elif was_open:
            self.waiters = OrderedDict.fromkeys(w for w in self.waiters if w.wake and w.wake())

    def takes(self, waiter: Waiter, now: float) -> bool:
        """Whether `waiter` has to wait, and may do so here."""
        scheduler, lane = self._scheduler, waiter.lane
        return (
            self._open
            and lane.ordinary
            and lane.breaker.closed
            and lane not in scheduler.computing
            and scheduler.runs_quickly(lane, now)
            and scheduler.free() <= scheduler.spare
            and not scheduler.is_holder(waiter.owner)
        )

    def join(self, waiter: Waiter) -> None:
        self.waiters[waiter] = None

    def leave(self, waiter: Waiter, now: float) -> bool:
        """Remove a waiter that has woken without a permit. False if it was not in this queue."""
        if waiter not in self.waiters:
            return False
        del self.waiters[waiter]
        self.long_wait_at = now
        return True

    def counts(self) -> Counter[Lane]:
        """Return how many waiters each lane has here. This needs no lock."""
        return Counter(waiter.lane for waiter in list(self.waiters))

    def serve(self, now: float) -> None:
        """Hand out the connections that the scheduler's own waiters have left."""
        scheduler, waiters = self._scheduler, self.waiters
        free = scheduler.free() - scheduler.spare if self._open and not scheduler.slow else 0
        while free > 0 and waiters:
            waiter, _ = waiters.popitem(last=False)
            waiter.lane.breaker.successes += 1
            waiter.permit = permit = scheduler.grant(
                waiter.lane, waiter.owner, waiter.task_id, QUICK, waiter.asked, now
            )
            if waiter.wake is not None and waiter.wake():
                free -= 1
            else:  # Its event loop has closed.
                scheduler.take_back(permit)
