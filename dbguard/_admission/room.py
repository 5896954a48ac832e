"""The pool's connections, and whether a waiter may have one that is free."""

import math
from collections.abc import Collection
from itertools import islice

from dbguard._admission.demand import Demand
from dbguard._admission.forecast import SEVERAL, Forecast
from dbguard._admission.hold import BATCH, FAR, FOR_GOOD, LASTING, LATE, NOTICEABLE, RECENT, Hold


class Room:
    def __init__(self, name: str, size: int, pool_timeout: float) -> None:
        self.name = name
        self.size = self.capacity = size
        """The pool's size, and how much of it the server lets us have."""
        self.pool_timeout = pool_timeout
        self.reserve = 0
        self.reserve_is_fixed = False
        self.running: dict[Hold, None] = {}
        self.returned_at = -math.inf
        self.forecast = Forecast()
        self.demand = Demand(self.forecast)

    def admits(self, hold: Hold, now: float) -> bool:
        lane = hold.lane
        urgent = lane.critical and not hold.singled_out
        free = self.capacity - len(self.running)
        free -= 0 if urgent else min(self.reserve, self.capacity - 1)
        last_chance = now - hold.asked > self.pool_timeout / 2 and self._is_owed(hold, now)
        if not (hold.nested or last_chance):
            if free <= 1 and self._may_stay(hold, now):
                return False
            if hold.costly and not self._fits(hold, now):
                return False
        if free > 0:
            return True
        if self.reserve_is_fixed or (hold.has_fallback and hold.refusable):
            return False
        return last_chance or (now - hold.asked >= NOTICEABLE and self._one_returns_soon(hold, now))

    def allowance(self, price: float, deviations: float = 1) -> float:
        """How many connections work of this price may hold, and leave cheaper work its need."""
        need = self.demand.need_below(price)
        # However little that work needs, it needs a whole connection, and not the reserve.
        return self.capacity - max(need + deviations * math.sqrt(need), (need > 0) + self.reserve)

    def deadlocked(self, nested: Collection[Hold], now: float) -> Hold | None:
        """A waiter that only a limit or the reserve stops, while all in its way wait as it does."""
        free, owners = self.capacity - len(self.running), {hold.owner for hold in nested}
        moving = {
            hold.lane
            for hold in self.running
            if hold.executing or not (hold.owner in owners or hold.is_for_good(now))
        }
        has_room = free > self.reserve or (free > 0 and not (moving or self.reserve_is_fixed))
        stuck = (hold for hold in islice(nested, BATCH) if hold.lane not in moving)
        return next((h for h in stuck if has_room or (free > 0 and h.lane.critical)), None)

    def _fits(self, hold: Hold, now: float) -> bool:
        """Whether one more hold of this price would leave cheaper work what it needs."""
        demand = self.demand
        # At the start of a fault, the load is underestimated.
        sudden = hold.unusual and now - hold.asked < LASTING
        crowding = sudden or (demand.overloaded and demand.load > self.capacity)
        if not (crowding or hold.lane.waiting > self.capacity):
            return True
        # Each route may try now and then, so that nothing starves and no forecast goes stale.
        if not hold.lane.held and now - self.forecast.routes[hold.lane].ended > RECENT:
            return True
        rivals = lost = 0
        for other in self.running:
            if other.is_for_good(now):
                lost += 1
            elif other.refusal is None:
                rivals += other.worth(now) >= min(hold.price / 2, 2 * LASTING)
        if crowding:
            most = self.allowance(hold.price)
        else:  # The pool can do it all, so this work must get what it keeps asking for.
            asked = demand.load - demand.need_below(hold.price)
            most = max(
                self.allowance(hold.price, 0), asked + 1 if demand.load < self.capacity else 0
            )
        least = self.capacity // 2 if hold.lane.critical and not hold.singled_out else 1
        return rivals + 1 <= max(1, least, most - lost)

    def _may_stay(self, hold: Hold, now: float) -> bool:
        """Whether work of this kind, if it took the last connection too, might give none back."""
        lane = hold.lane
        known = self.forecast.routes[lane].count and not lane.nests
        if known and not (hold.unusual or hold.price > FAR * LASTING):
            return False
        # Listeners share the background lane with tasks, and say nothing about those.
        since = now - FOR_GOOD if lane.background else -math.inf
        return any(
            (each.lane is lane or hold.singled_out) and each.started > since
            for each in self.running
        )

    def _is_owed(self, hold: Hold, now: float) -> bool:
        """Whether the bare pool would serve this waiter and everybody else, so that we must too."""
        lane = hold.lane
        leaks = any(each.lane is lane and each.is_for_good(now) for each in self.running)
        if self.demand.proved or (leaks and not lane.background):
            return False
        others = self.reserve or lane.waiting > 1 or now - self.forecast.answered < FOR_GOOD
        in_the_way = self._may_stay(hold, now) or (hold.costly and self.demand.overloaded)
        return not (others and in_the_way and len(self.running) == self.capacity - 1)

    def _one_returns_soon(self, hold: Hold, now: float) -> bool:
        """Whether some connection, perhaps this one, is expected back in time for an order."""
        # A route's holds turn slow together, before any is overdue. So while orders are coming,
        # it must have ended a hold that began after a third of those that are running.
        running = list(self.running)
        since = running[len(running) // 3].started if self.demand.critical > SEVERAL else -math.inf
        for each in (hold, *running):
            lane, route = each.lane, self.forecast.routes[each.lane]
            known = route.quick_start > since or not (lane.held or lane.background or route.count)
            soon = each.price - max(0, now - each.started) < LATE
            if known and soon and not (each.unusual or lane in self.forecast.overdue):
                return True
        return False
