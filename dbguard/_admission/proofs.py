"""Tells a hold that is slow in itself from one that only waits in a pooler or a stalled database.

The proof is that work which began later has been answered meanwhile.
"""

import math
from collections.abc import Callable

from dbguard._admission.fleet import Fleet
from dbguard._admission.lane import POPULAR, Permit
from dbguard._admission.scheduler import Scheduler
from dbguard._core.policy import SLOW

JITTER = SLOW / 10
"""Seconds by which a ping or a hold may be late before that counts."""


class Proofs:
    def __init__(
        self,
        scheduler: Scheduler,
        fleet: Fleet,
        ping: Callable[[], object],
        on_proof: Callable[[], object],
    ) -> None:
        self.answered_began = -math.inf
        """The latest start time of any quick hold or ping that has been answered."""
        self._scheduler, self._fleet = scheduler, fleet
        self._ping, self._on_proof = ping, on_proof
        self._pinged_at = -math.inf

    def ping_answered(self, permit: Permit, began: float, now: float) -> None:
        """Record a ping. If it queued in a pooler, restart the hold's clock to omit that wait."""
        self.answered_began = max(self.answered_began, began)
        if self._fleet.room.pooled and now - began > JITTER and not permit.proved:
            permit.since = permit.granted = now
            permit.slow, permit.overtaken = False, math.inf
            if permit.rank <= POPULAR:
                self._scheduler.slow.discard(permit)

    def review(self, permit: Permit, now: float) -> None:
        """Set `permit.proved` if later work has overtaken it. If there is none, send a ping."""
        threshold = self._scheduler.threshold
        # A hold is overdue at twice its lane's mean, kept between a fifth and all of the threshold.
        overdue_at = permit.since + min(max(threshold / 5, 2 * permit.lane.mean_hold), threshold)
        if now > overdue_at + JITTER and permit.blamed is None:
            permit.lane.overdue, permit.lane.overdue_since = permit, permit.granted
        if self.answered_began < overdue_at:
            due = self._pinged_at < overdue_at < now and now - permit.since > threshold / 2
            if due and self._fleet.binds and not permit.lane.critical:
                self._pinged_at = now
                self._ping()
            return
        permit.overtaken = min(permit.overtaken, now)
        # A hold that was only queueing ends at about the same time as the work behind it. The
        # longer it queued, the less exact that is, so the margin grows with the wait.
        margin = min(max(threshold / 4, (permit.overtaken - permit.since) / 2), 2 * threshold)
        if permit.slow and now - permit.overtaken > margin:
            permit.proved = True
            permit.lane.proved = permit.lane.slow_run > 0
            if self._fleet.binds:
                self._on_proof()
