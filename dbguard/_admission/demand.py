"""How much work is arriving, at what price, and whether the pool can do it."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import accumulate

from dbguard._admission.forecast import Forecast
from dbguard._admission.hold import BATCH, LASTING, LATE, NOTICEABLE, RECENT, Hold, Lane

FAIR = 1 / 4
"""The part of all work above which a caller may be greedy. An app's busiest user has a sixth."""
OVERLOAD = 0.3
"""The growth of the queue, in seconds of the whole pool, that is more than a burst or chance."""
PROOF = 1.25
"""The excess work that allows a cancel. Chance does not reach it while the pool is 90% used."""


class Demand:
    def __init__(self, forecast: Forecast) -> None:
        self.arrivals: deque[Hold] = deque(maxlen=BATCH)
        self.joined: list[Hold] = []
        self.served: list[Hold] = []
        """The holds that have joined the queue since `measured_at`, and those served from it."""
        self.measured_at = -math.inf
        self.overloaded = False
        """More work keeps arriving than the pool can do."""
        self.proved = False
        """The overload is beyond doubt, so reads may be cancelled."""
        self.cancelled: dict[Lane, float] = {}
        """The routes that have lately had a read cancelled, and when."""
        self.load = 0.0
        """How many connections all arriving work would keep busy."""
        self.critical = 0.0
        """How many critical holds arrive in a second."""
        self.behind_pooler = False
        """Slow work could fill a pooler, so an untried lane that can yield counts as costly."""
        self._forecast = forecast
        self._growth = self._excess = 0.0
        self._greedy: set[Hashable] = set()
        self._prices: list[float] = []
        self._needs = [0.0]

    def appraise(self, hold: Hold) -> None:
        """Set the hold's forecast and price, and what follows from them."""
        forecast, lane = self._forecast, hold.lane
        route = forecast.routes[lane]
        hold.culprit = culprit = forecast.culprit(hold) if forecast.blamed else None
        hold.seconds = route.cost + (0 if culprit is None else forecast.blamed[culprit].seconds)
        price = max(hold.seconds, route.at_worst)
        if culprit is None and lane in self.cancelled and forecast.is_mixed(lane):
            price = route.usual  # It is cheap as long as its slow requests get cancelled.
        if self.behind_pooler and lane.yields and lane.held and not route.count:
            price = max(price, LASTING)
        greedy = culprit in self._greedy or (hold.caller in self._greedy and not lane.critical)
        price = max(price / FAIR**2, 2 * LATE) if greedy else price
        # At the door, a hold stands for its whole request.
        if not hold.idle and (weight := route.weight(hold)) < 1:
            price = hold.seconds = weight * hold.seconds
        hold.price = price
        hold.costly = costly = price > LATE
        hold.singled_out = costly and (greedy or culprit is not None)
        hold.unusual = hold.singled_out or (
            costly and route.count > 0 and price > route.overdue_after
        )

    def need_below(self, price: float) -> float:
        """How many connections far cheaper work keeps busy."""
        return self._needs[bisect_left(self._prices, price / 2)]

    def measure(self, capacity: float, now: float, *, queueing: bool) -> None:
        """Price the latest arrivals again, and compare them with the pool."""
        arrivals, passed, self.measured_at = self.arrivals, now - self.measured_at, now
        while arrivals and arrivals[0].asked < now - RECENT:
            arrivals.popleft()
        self.cancelled = {lane: at for lane, at in self.cancelled.items() if at > now - RECENT}
        for hold in arrivals:
            self.appraise(hold)
        least = NOTICEABLE if len(arrivals) == BATCH else LASTING
        span = max(now - arrivals[0].asked, least) if arrivals else least
        priced = sorted([(hold.price, hold.seconds / span) for hold in arrivals])
        self._prices = [price for price, _ in priced]
        self._needs = [0.0, *accumulate(need for _, need in priced)]
        self.load = self._needs[-1]
        self.critical = sum(hold.lane.critical for hold in arrivals) / span
        span = min(span, LASTING)
        latest = [hold for hold in arrivals if hold.asked >= now - span]
        self._greedy = self._find_greedy(latest, capacity * span)
        self._follow_queue(capacity, passed, queueing=queueing)
        excess = _sure_work(latest, now - span / 2) / span / capacity - 1
        # Cancels keep the queue from growing, so while they are needed the forecast alone decides.
        rate = min(excess, 2 if self._growth > OVERLOAD or self.cancelled else 0)
        self._excess = _add(self._excess, rate, passed, PROOF)
        self.proved = self._excess > PROOF and (rate > 0 or bool(self.cancelled))
        self.overloaded = self.proved or self._growth > OVERLOAD

    def _follow_queue(self, capacity: float, passed: float, *, queueing: bool) -> None:
        """Clients that wait for their answers fill the pool too, but their queue does not grow."""
        for hold in self.joined:
            hold.backlog = hold.seconds
        gained = sum(h.backlog for h in self.joined) - sum(h.backlog for h in self.served)
        short = queueing or len(self.joined) > len(self.served)  # Some may have been refused.
        self.joined, self.served = [], []
        # Growth that comes all at once is a burst, and counts only a little.
        rate = min(gained / capacity, 2 * passed, OVERLOAD * 2 / 3) / passed - OVERLOAD / RECENT
        self._growth = _add(self._growth, rate, passed, OVERLOAD) if short else 0

    def _find_greedy(self, holds: list[Hold], supply: float) -> set[Hashable]:
        """The callers and blamed keys that ask for the most, as long as the rest do not fit."""
        asked: defaultdict[Hashable, list[float]] = defaultdict(list)
        for hold in holds:
            route = self._forecast.routes[hold.lane]
            # That a route is slow is not its callers' fault, and its price holds it back anyway.
            slow = route.cost > min(route.overdue_after, 2 * LATE)
            key = hold.caller if hold.culprit is None else hold.culprit
            asked[key].append(max(0, hold.seconds - route.cost * slow))
        total, greedy = sum(map(sum, asked.values())), set()
        for key in sorted(asked, key=lambda key: -sum(asked[key]))[:-1]:
            if total < supply or sum(asked[key]) - math.hypot(*asked[key]) < FAIR * total:
                break
            greedy.add(key)
            total -= sum(asked[key])
        return greedy - {None}


def _sure_work(holds: list[Hold], middle: float) -> float:
    """The seconds of work among these arrivals that neither a burst nor chance explains."""
    newer = sum(hold.seconds for hold in holds if hold.asked > middle)
    older = sum(hold.seconds for hold in holds) - newer
    return 2 * min(newer, older) - math.hypot(*(hold.seconds for hold in holds))


def _add(level: float, rate: float, passed: float, threshold: float) -> float:
    """Accumulate work. A gap between ticks drains it, but is no evidence of more."""
    return min(max(0, level + rate * min(passed, LATE if rate > 0 else RECENT)), 2 * threshold)
