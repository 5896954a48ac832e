"""Whether a waiter may have a free connection, and which read to cancel when there is none."""

import math
from collections.abc import Collection, Iterable
from itertools import islice

from dbguard._admission.demand import Demand
from dbguard._admission.forecast import MEMORY, RECENT, Forecast
from dbguard._admission.hold import BATCH, FAR, FOR_GOOD, LASTING, LATE, NOTICEABLE, Hold
from dbguard._core.policy import Tier

RISK = 0.125
"""Late orders per second that lending the reserve may risk, as if one more came than has."""


def worth(hold: Hold, now: float) -> float:
    return max(hold.price, now - hold.started)


class Room:
    def __init__(self, capacity: int, forecast: Forecast, demand: Demand) -> None:
        self.capacity = capacity
        self.reserve = 0
        self.fixed = False
        self.running: dict[Hold, None] = {}
        self._forecast, self._demand = forecast, demand

    def admits(self, hold: Hold, now: float, *, last_chance: bool) -> bool:
        """Whether `hold` may have a free connection. On its `last_chance`, a timeout is near."""
        lane, route = hold.lane, self._forecast.routes[hold.lane]
        free = self.capacity - len(self.running)
        if last_chance:
            leaks = any(each.lane is lane and self._leaks(each, now) for each in self.running)
            # The bare pool would have timed out some of an untried lane's queue, or other work.
            others = now - self._forecast.answered < FOR_GOOD
            hopeless = lane.held and not route.count and lane.waiting + others > free
            last_chance = not (leaks or hopeless or self._demand.overloaded)
        limited = self._demand.pressed or hold.unusual or hold.price > FAR * LASTING
        # Each route may try now and then, so that nothing starves and no forecast goes stale.
        exempt = hold.nested or last_chance or not (lane.held or now - route.ended < RECENT)
        if hold.costly and limited and not exempt and not self._fits(hold, now):
            return False
        if lane.critical and not hold.singled_out:
            return True
        shared = free - self.reserve
        if shared <= 1 and not (hold.nested or last_chance) and self._on_trial(hold, now):
            return False
        if shared > 0:
            return True
        if self.fixed or (hold.has_fallback and hold.refusable):
            return False
        if last_chance and (route.count or not lane.held):
            return True
        return now - hold.asked >= NOTICEABLE and self._one_returns_soon(hold, now)

    def allowance(self, price: float, deviations: float = 1) -> float:
        """How many connections work of this price may hold, and leave cheaper work its need."""
        return self.capacity - self._demand.need_below(price, deviations)

    def deadlocked(self, nested: Collection[Hold], now: float) -> Hold | None:
        """A waiter that only a limit or the reserve stops, while all in its way wait as it does."""
        free, owners = self.capacity - len(self.running), {hold.owner for hold in nested}
        moving = {
            hold.lane
            for hold in self.running
            if hold.executing or not (hold.owner in owners or hold.is_for_good(now))
        }
        has_room = free > self.reserve or (free > 0 and not (moving or self.fixed))
        stuck = (hold for hold in islice(nested, BATCH) if hold.lane not in moving)
        return next((h for h in stuck if has_room or (free > 0 and h.lane.critical)), None)

    def victim(self, waiters: Iterable[Hold], now: float) -> Hold | None:
        """The read to cancel: one whose client has gone, or that far outruns its route."""
        late = (hold for hold in waiters if now - hold.asked > NOTICEABLE)
        cheapest = min(map(self._forecast.at_best, late), default=math.inf)
        running = [hold for hold in self.running if hold.refusal is None]
        reads = [
            hold
            for hold in running
            if now - hold.started > LATE and cheapest < math.inf
            if hold.cancellable and hold.executing and not hold.lane.critical
        ]
        if gone := [hold for hold in reads if hold.gone]:
            return gone[0]
        if not (reads and self._demand.proved and self._database_answers(now)):
            return None
        overdue_after = self._forecast.overdue_after
        overdue = {h for h in running if worth(h, now) > overdue_after(h.lane)}
        hold = max(filter(overdue.__contains__, reads), key=lambda h: worth(h, now), default=None)
        if hold is None or worth(hold, now) <= FAR**2 * cheapest:
            return None
        if len(overdue) <= max(1, min(self.allowance(worth(hold, now)), self.capacity / 2)):
            return None
        self._demand.cancelled_at = now
        return hold

    def _fits(self, hold: Hold, now: float) -> bool:
        """Whether one more hold of this price would leave cheaper work what it needs."""
        rivals = lost = 0
        for other in self.running:
            if other.is_for_good(now) and not (other.lane is hold.lane and self._leaks(other, now)):
                lost += 1
            elif other.refusal is None and worth(other, now) >= min(hold.price / 2, 2 * LASTING):
                rivals += 1
        # Usual work leaves no margin, which would waste a pool that can do it all. Unusual work
        # leaves one that grows with its length, since a longer hold meets higher peaks.
        deviations = min(math.sqrt(max(1, hold.seconds / LASTING)), 2) if hold.unusual else 0
        most = self.allowance(hold.price, deviations)
        if most < self.capacity or hold.unusual or hold.price > FAR * LASTING:
            most = min(most, self.capacity - self.reserve - 1)
        least = self.capacity // 2 if hold.lane.critical and not hold.singled_out else 1
        return rivals + 3 / 4 <= max(1, least, most - lost)

    def _on_trial(self, hold: Hold, now: float) -> bool:
        """Whether work just like this is running, and is yet to show that it comes back."""
        lane, forecast = hold.lane, self._forecast
        untried, overdue = not forecast.routes[lane].count, now - forecast.overdue_after(lane)
        listening = now - FOR_GOOD if lane.spec.tier is Tier.BACKGROUND else -math.inf
        return any(
            untried or (each.caller == hold.caller and each.started < overdue)
            for each in self.running
            if each.lane is lane and each.started > listening
        )

    def _leaks(self, hold: Hold, now: float) -> bool:
        """Whether the hold suggests that others of its lane would not come back either."""
        return hold.is_for_good(now) and hold.lane.spec.tier is not Tier.BACKGROUND

    def _one_returns_soon(self, hold: Hold, now: float) -> bool:
        """Whether some connection, perhaps this one, is expected back in time for an order."""
        forecast, risk = self._forecast, 1.0
        for each in (hold, *islice(reversed(self.running), 4 * MEMORY)):
            if not each.unusual:
                risk *= forecast.chance_of_staying(each.lane, max(0, now - each.started))
                if risk * (1 + self._demand.critical) < RISK:
                    return True
        return False

    def _database_answers(self, now: float) -> bool:
        """Whether a cancel would let other work through, which in a stall it would not.

        If nothing at all has ended for long, only a cancel can tell a stall from a full pool.
        """
        answered, cancelled = self._forecast.answered, self._demand.cancelled_at
        if now - answered > LASTING:
            return now - max(answered, cancelled) > RECENT
        settled = now - self._forecast.answering_since > LASTING or now - cancelled < LASTING
        return settled and now - answered < LATE
