"""How long each waiter waits."""

import math

from dbguard._admission.backlog import LASTING
from dbguard._admission.lane import CRITICAL, QUICK, Lane, Waiter
from dbguard._admission.scheduler import Scheduler
from dbguard._core.lag import Lag
from dbguard._core.policy import SLOW, Tier

STANDSTILL = 30.0
"""Seconds without any movement, as after a leak, after which even background work gives up."""


class WaitPolicy:
    def __init__(self, scheduler: Scheduler, pool_timeout: float, lag: Lag) -> None:
        self.pool_timeout = pool_timeout
        self.shared_returned_at = -math.inf
        self._scheduler, self._lag = scheduler, lag

    def deadline(self, waiter: Waiter, now: float) -> float:
        """When to refuse `waiter`, by what is known now."""
        lane, scheduler = waiter.lane, self._scheduler
        if lane.spec.tier is Tier.BACKGROUND and not waiter.nested:
            return max(waiter.asked, self.shared_returned_at) + max(self.pool_timeout, STANDSTILL)
        patience = self.pool_timeout
        if waiter.rank is not CRITICAL and self.shared_returned_at > waiter.since:
            # The bare pool has no headroom, so its queue would have moved this much faster.
            patience *= scheduler.size / max(
                1, scheduler.size - scheduler.reserve - scheduler.spare
            )
        if not waiter.sheddable:
            return waiter.asked + patience
        if lane.spec.tier is not Tier.PROTECTED:
            return waiter.since + patience
        # Quick work of all lanes shares one queue, so progress in any lane counts for this waiter.
        moved = max(
            lane.backlog.moved_at, scheduler.quick_at if waiter.rank is QUICK else -math.inf
        )
        if lane.slow_run and waiter.rank > QUICK and waiter.flow is not None:
            # A queue of slow work that needs over `LASTING` to drain counts as not moving.
            crawls = len(waiter.flow) * lane.mean_hold > LASTING * max(1, lane.held)
            moved = -math.inf if crawls else moved
        backlog, slack = lane.backlog, self._lag.slack(now)
        if lane.spec.wait is not None:
            return waiter.since + lane.spec.max_wait
        # Once its work is quick again, refusals for another cause are no reason to go on refusing.
        # Clients that retry at once would keep that up for ever.
        copes = self._is_quick(lane, now) and now - backlog.outgrown_at >= LASTING
        shedding = backlog.shedding(now) and not copes
        stood = moved + 2 * SLOW if lane.spec.has_fallback or waiter.has_substitute else math.inf
        soon = backlog.gives_up_at(lane.spec, waiter.since, now, stood, shedding=shedding)
        if copes:  # A busy process can take over a second just to receive a burst.
            soon = max(soon, backlog.since + 2 * LASTING)
        return min(soon + slack, waiter.since + patience)

    def timed_out(self, lane: Lane, now: float) -> None:
        backlog = lane.backlog
        outgrown = backlog.keeps_growing(now) or now - backlog.outgrown_at < LASTING
        if outgrown and self._is_quick(lane, now):
            backlog.outgrown_at = now

    def _is_quick(self, lane: Lane, now: float) -> bool:
        return now - lane.quick_at < 2 * SLOW + self._lag.slack(now)

    def may_use_headroom(self, waiter: Waiter, answered_at: float, now: float) -> bool:
        """Whether a waiter that has timed out was kept waiting only by headroom that nobody used.

        `answered_at` is when a quick hold last ended.
        """
        lane, scheduler = waiter.lane, self._scheduler
        if answered_at > waiter.asked or lane.backlog.shedding(now):
            return False
        protected = waiter.sheddable and lane.spec.tier is Tier.PROTECTED
        free = scheduler.free() if scheduler.fixed else scheduler.capacity - len(scheduler.permits)
        within = scheduler.waiting <= free and lane.held < lane.limit
        return within and not (protected or scheduler.overloaded)

    def poll_interval(self, waiter: Waiter, deadline: float, now: float) -> float:
        """Return the seconds until the next check. They grow, so that a long queue costs little."""
        scheduler, lane, waited = self._scheduler, waiter.lane, now - waiter.since
        if scheduler.overloaded:
            interval = max(SLOW / 5, waited / 3)
        elif lane.spec.tier is Tier.NORMAL and scheduler.runs_quickly(lane, now):
            interval = max(LASTING / 2, waited)  # Its queue moves, and its deadline is far off.
        else:
            interval = max(SLOW / 2, waited / 3)
        return min(deadline - now, interval, LASTING)
