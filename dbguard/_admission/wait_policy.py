"""How long each waiter waits."""

import math

from dbguard._admission.lane import Lane, Waiter
from dbguard._core.lag import Lag
from dbguard._core.policy import Tier

LONGEST_WAIT = 10.0
"""Seconds that a request waits in a queue that keeps moving..."""
ARRIVES_WITHIN = 2.0
"""...unless the queue is still growing after this long, which no burst does."""
GROWING = 0.5
CREDIT = 0.025
MOST_CREDIT = 0.5
"""Each step that a queue takes earns it `CREDIT` seconds of standing still, up to this."""
SHEDDING_LASTS = 1.0
STANDSTILL = 30.0
"""Work that is never shed still gives up when nothing has moved for this long, as after a leak."""
SHORTEST_POLL = 0.05


class WaitPolicy:
    """Tells a burst, which drains by itself, from an overload, which does not."""

    def __init__(self, pool_timeout: float) -> None:
        self.pool_timeout = pool_timeout
        self.shared_returned_at = self.refused_at = -math.inf
        self.lag = Lag()

    def joining(self, waiter: Waiter, now: float) -> None:
        lane = waiter.lane
        length = lane.waiting + waiter.behind + 1
        if length == 1:
            lane.moving_until = max(lane.moving_until, now + lane.quick)
        if length == 1 or length > lane.peak:
            lane.peak, lane.grew_at = length, now

    def returned(self, lane: Lane, hold: float, now: float) -> None:
        """A connection that `lane` could use has come back."""
        if hold < lane.quick + self.lag.slack(now):
            earned = max(lane.moving_until + CREDIT, now + lane.quick)
            lane.moving_until = min(earned, now + max(lane.quick, MOST_CREDIT))

    def moving(self, lane: Lane, now: float) -> bool:
        return now < lane.moving_until + self.lag.slack(now)

    def refused(self, lane: Lane, now: float) -> None:
        lane.note_refusal(now)
        self.refused_at = now

    def shedding(self, lane: Lane, now: float) -> bool:
        """Protected lanes degrade first, so they are on short notice when any lane is refused."""
        latest = self.refused_at if lane.spec.tier is Tier.PROTECTED else lane.refused_at
        return now - latest < SHEDDING_LASTS

    def just_came(self, waiter: Waiter, now: float) -> bool:
        """Whether it is sure to sleep once, so that its deadline need not be worked out."""
        least = min(waiter.lane.spec.max_wait, self.pool_timeout)
        return now == waiter.asked and now - waiter.since + SHORTEST_POLL <= least

    def deadline(self, waiter: Waiter, now: float) -> float:
        """When to refuse `waiter`, by what is known now."""
        lane, spec = waiter.lane, waiter.lane.spec
        if waiter.sheddable:
            if spec.wait is not None:
                return waiter.since + spec.wait
            wait = min(spec.max_wait, self.pool_timeout)
            if self.shedding(lane, now):
                return waiter.since + wait
            if self.moving(lane, now):
                longer = ARRIVES_WITHIN if now - lane.grew_at < GROWING else LONGEST_WAIT
                wait = min(longer, self.pool_timeout)
            # A lane's first refusal follows a sleep at the gate, which would show up any lag.
            return max(waiter.since + wait, waiter.asked + min(wait, SHORTEST_POLL))
        if waiter.nested or waiter.must_finish or lane.critical:
            return waiter.asked + self.pool_timeout
        return max(waiter.asked, self.shared_returned_at) + max(self.pool_timeout, STANDSTILL)

    def poll_interval(self, waiter: Waiter, deadline: float, now: float) -> float:
        """Seconds until the next look. They lengthen, so that a long queue costs little."""
        waited = now - waiter.since
        return min(deadline - now, max(SHORTEST_POLL, min(waited / 3, 1.0)))
