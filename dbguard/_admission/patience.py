"""How long each waiter waits."""

import math

from dbguard._admission.lane import Lane, Tier, Waiter

LONGEST_WAIT = {Tier.NORMAL: 5.0, Tier.PROTECTED: 2.0}
"""Seconds that a request waits in a queue that keeps moving."""
SHEDDING_LASTS = 1.0
STANDSTILL = 30.0
"""Work that is never shed still gives up when nothing has moved for this long, as after a leak."""
LATE = 0.02
"""A timer that fires this late shows that the process, not the database, is behind."""


class Patience:
    """Tells a burst, which drains by itself, from an overload, which does not."""

    def __init__(self, pool_timeout: float) -> None:
        self.pool_timeout = pool_timeout
        self.lagged_at = -math.inf
        self.shared_returned_at = -math.inf

    def woke(self, late: float, now: float) -> None:
        if late > LATE:
            self.lagged_at = now

    def moving(self, lane: Lane, now: float) -> bool:
        return now - max(lane.moved_at, self.lagged_at) < lane.quick

    def shedding(self, lane: Lane, now: float) -> bool:
        return now - lane.refused_at < SHEDDING_LASTS

    def deadline(self, waiter: Waiter, now: float) -> float:
        """When to refuse `waiter`, by what is known now."""
        lane, spec = waiter.lane, waiter.lane.spec
        if waiter.sheddable:
            if spec.wait is not None:
                return waiter.since + spec.wait
            wait = spec.patience
            if self.moving(lane, now) and not self.shedding(lane, now):
                wait = LONGEST_WAIT[spec.tier]
            return waiter.since + min(wait, self.pool_timeout)
        if waiter.nested or (lane.critical and not waiter.committed):
            return waiter.asked + self.pool_timeout
        return max(waiter.asked, self.shared_returned_at) + max(self.pool_timeout, STANDSTILL)

    def nap(self, waiter: Waiter, deadline: float, now: float) -> float:
        """Seconds until the next look. They lengthen, so that a long queue costs little."""
        waited = now - waiter.since
        return min(deadline - now, max(0.05, min(waited, 1.0)))
