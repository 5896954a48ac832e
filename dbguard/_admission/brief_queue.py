"""A plain queue for the moments when quick work alone fills the pool.

The order of service hardly matters while every hold and every wait is brief, and classifying a
request costs about as much processor time as a quick query does. So such waiters are served in the
order of their arrival. One that is not served within `BRIEF` asks the gate in the usual way.
"""

import math
from collections import OrderedDict

from dbguard._admission.lane import QUICK, Lane, Waiter
from dbguard._admission.scheduler import MOMENT, Scheduler
from dbguard._core.policy import SLOW

BRIEF = SLOW / 2
"""The most seconds that a waiter stays in this queue."""
CLOSED_FOR = 2 * SLOW
"""Seconds for which the queue stays closed after any wait that was not brief."""


class BriefQueue:
    def __init__(self, scheduler: Scheduler) -> None:
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.long_wait_at = -math.inf
        """When a wait, here or in the scheduler, was last seen not to be brief."""
        self._scheduler = scheduler
        self._open = False

    def review(self, now: float, quick: float, *, calm: bool) -> None:
        """Open or close the queue. Closing it wakes its waiters, which then ask the gate.

        `quick` is how many connections quick work has used since the last review.
        """
        scheduler = self._scheduler
        self._open = (
            calm
            and max(quick, scheduler.need[QUICK]) > scheduler.shared / 2
            and now - self.long_wait_at > CLOSED_FOR
            and all(now - permit.since < MOMENT for permit in scheduler.permits)
        )
        if self._open:
            self.serve(now)
        while self.waiters and not self._open:
            self.waiters.popitem(last=False)[0].wake()  # type: ignore[misc]

    def takes(self, lane: Lane, now: float) -> bool:
        """Whether a request of `lane` must wait for its first connection, and may do so here."""
        scheduler = self._scheduler
        return (
            self._open
            and lane.ordinary
            and lane.breaker.closed
            and scheduler.runs_quickly(lane, now)
            and scheduler.free() <= 0
        )

    def leave(self, waiter: Waiter, now: float) -> None:
        """Remove a waiter that was not served."""
        if self.waiters.pop(waiter, False) is None:
            self.long_wait_at = now

    def serve(self, now: float) -> None:
        """Hand out the connections that the scheduler's own waiters have left."""
        scheduler, waiters = self._scheduler, self.waiters
        free = 0 if scheduler.slow else scheduler.free()
        while free > 0 and waiters:
            waiter, _ = waiters.popitem(last=False)
            waiter.lane.breaker.successes += 1
            waiter.permit = permit = scheduler.grant(
                waiter.lane, waiter.owner, waiter.task_id, QUICK, waiter.asked, now
            )
            if waiter.wake():  # type: ignore[misc]
                free -= 1
            else:
                scheduler.take_back(permit)
