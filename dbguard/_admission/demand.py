"""How much work is arriving, at what price, and whether the pool can do it."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from itertools import accumulate

from dbguard._admission.forecast import RECENT, SEVERAL, Forecast
from dbguard._admission.hold import BATCH, LASTING, LATE, NOTICEABLE, Hold, Lane
from dbguard._admission.queue import Queue

PARTS = 4
"""A caller pays more once it asks for more than one of this many parts of the pool."""
OVERLOAD = 0.1
"""The excess work, in seconds of the whole pool, at which the queue's order changes."""
PROOF = 1.25
"""The excess work that allows a cancel. Chance does not reach it while the pool is 90% used."""


class Demand:
    def __init__(self, forecast: Forecast) -> None:
        self.arrivals: deque[Hold] = deque(maxlen=BATCH)
        self.pressed = False
        """There is more work than the pool can do in a second, so costly work is held back."""
        self.overloaded = False
        """More work keeps arriving than the pool can do."""
        self.proved = False
        """The overload is beyond doubt, so reads may be cancelled."""
        self.cancelled_at = -math.inf
        self.critical = 0
        """How many of the arrivals are critical."""
        self.presumes: Callable[[Lane], bool | None] | None = None
        """Says whether a lane is costly, whatever this worker has seen. None means no opinion."""
        self._forecast = forecast
        self._excess = self._sure_excess = 0.0
        self._greed: dict[Hashable, float] = {}
        self._prices: list[float] = []
        self._needs = [0.0]

    def appraise(self, hold: Hold) -> None:
        """Set the hold's forecast and price.

        The price is the forecast, or what is feared of a route that has turned slow. It is raised
        for a caller who asks for more than a fair part of the pool.
        """
        route = self._forecast.predict(hold)
        greed = max(self._greed.get(hold.caller, 1), self._greed.get(hold.culprit, 1))
        blamed = greed > 1 or hold.culprit is not None
        hold.price = max(hold.seconds, route.feared)
        hold.unusual = blamed or (route.feared > 0 and route.count > 0)
        hold.price *= min(greed, PARTS) ** 2
        if self.presumes is not None and not blamed:
            if presumed := self.presumes(hold.lane):
                hold.price = max(hold.price, LASTING)
            elif presumed is not None:
                hold.price, hold.unusual = min(hold.price, LATE), False
        hold.costly = hold.price > LATE
        hold.singled_out = hold.costly and (
            hold.culprit is not None if hold.lane.critical else blamed
        )

    def need_below(self, price: float, deviations: float) -> float:
        """The connections that far cheaper work needs: its mean use, and a margin."""
        mean = self._needs[bisect_left(self._prices, price / 2)]
        return mean + deviations * math.sqrt(mean)

    def measure(self, capacity: float, queue: Queue, passed: float, now: float) -> None:
        """Price the last second's arrivals again, and compare them with the pool."""
        arrivals, routes = self.arrivals, self._forecast.routes
        while arrivals and arrivals[0].asked < now - LASTING:
            arrivals.popleft()
        span = max(now - arrivals[0].asked, NOTICEABLE) if len(arrivals) == BATCH else LASTING
        halves, squares, self.critical = [0.0, 0.0], 0.0, 0
        asked: defaultdict[Hashable, list[Hold]] = defaultdict(list)
        for hold in arrivals:
            self.appraise(hold)
            halves[hold.asked > now - span / 2] += 2 * hold.seconds / span
            squares += hold.seconds**2
            self.critical += hold.lane.critical
            if hold.culprit is not None:
                asked[hold.culprit].append(hold)
            elif routes[hold.lane].feared > LASTING:
                continue  # A route that has turned slow is not its callers' fault.
            elif hold.caller is not None and hold.caller not in routes[hold.lane].common:
                asked[hold.caller].append(hold)
        queued, fair = queue.culprits, max(1, capacity) / PARTS
        self._greed = {
            key: max(1, _connections(holds, queued[key], span, now) / fair)
            for key, holds in asked.items()
            if len(holds) >= SEVERAL
        }
        priced = sorted((hold.price, hold.seconds / span) for hold in arrivals)
        self._prices = [price for price, _ in priced]
        self._needs = [0.0, *accumulate(need for _, need in priced)]
        # A burst falls in one half of the window, so the lesser half is what keeps arriving.
        steady, chance = min(halves), math.sqrt(squares) / span
        # Clients that wait for their answers fill the pool too, but their queue does not grow.
        queue.growth *= math.exp(-2 * passed / LASTING)
        if queue.growth < 1:
            steady /= 2
        self._excess = _add(self._excess, steady / capacity - 1, passed, OVERLOAD)
        sure = min((steady - chance) / capacity - 1, 2)
        self._sure_excess = _add(self._sure_excess, sure, passed, PROOF)
        # Cancels hide the work that they remove, so the overload lasts while they are needed.
        self.proved = (sure > 0 and self._sure_excess > PROOF) or now - self.cancelled_at < RECENT
        self.overloaded = self.proved or self._excess > OVERLOAD
        work = self._needs[-1] - chance + queue.backlog / (2 * LASTING)
        self.pressed = self.overloaded or work > capacity


def _connections(holds: list[Hold], queued: int, span: float, now: float) -> float:
    """How many connections these arrivals ask for, beyond doubt. A sudden rise shows at once."""
    newest = sum(hold.asked > now - span / 4 for hold in holds)
    steady, sudden = len(holds) - math.sqrt(len(holds)), 4 * (newest - 2 * math.sqrt(newest))
    rate = max(steady / span, sudden / span, queued / LASTING)
    return rate * sum(hold.seconds for hold in holds) / len(holds)


def _add(excess: float, rate: float, passed: float, threshold: float) -> float:
    """Accumulate excess work. A gap between ticks drains it, but is no evidence of more."""
    return min(max(0, excess + min(rate * passed, abs(rate) * LATE)), 2 * threshold)
