"""Draws an app, its traffic, a pool and up to two faults from a seed.

The simulation in `tests/admission` and the benchmark in `outages` both play these cases.
"""

import itertools
import math
import random
from dataclasses import dataclass, field, replace

ROUTES, CALLERS, ITEMS = 24, 300, 1000
ORDERS = ROUTES
"""The number of the critical route."""
PAGES = ORDERS + 1
"""The number of the cached route, which only some cases have."""
POOLS = ((5, 10), (10, 0), (10, 10))
FAULT_AT, FAULT_LASTS = 5.0, 10.0
IN_TIME = 0.25
"""Seconds beyond its own work within which a request must be answered."""


def writes(route):
    return route % 4 == 3 or route == ORDERS


@dataclass(frozen=True, slots=True)
class Request:
    due: float
    route: int
    caller: str
    item: int
    """The id in its path."""
    sql: float = 0.0
    """Seconds that its statements take in all, without using the server's processor."""
    statements: int = 1
    cpu: float = 0.0
    """Seconds of the server's only core."""
    idle: float = 0.0
    """Seconds for which it holds its connection after its statements."""
    row: int = 0
    """The row that it locks, if any. Its body names that row."""
    connections: int = 1
    """How many it holds at once. The simulation knows only one."""
    innocent: bool = True
    patience: float = math.inf
    """Seconds after which its client hangs up."""
    tries: int = 1
    then: "Request | None" = None
    """What its client sends as soon as this is answered."""

    @property
    def work(self):
        return self.sql + self.cpu + self.idle


@dataclass(frozen=True)
class Lock:
    """A lock on the table that `routes` read."""

    start: float
    end: float
    routes: frozenset


@dataclass
class Case:
    name: str
    pool: tuple
    """The pool's size and its overflow."""
    requests: list = field(default_factory=list)
    locks: list = field(default_factory=list)
    pool_timeout: float = 30.0
    counted_from: float = 0.0
    ends: float = math.inf
    """When the clients stop waiting for answers."""
    workers: int = 1
    """Each has such a pool, and several share a Redis. Only `server_cases` sets what follows."""
    pooler: int = 0
    """How many connections to the database the workers' PgBouncer has, if they have one."""
    events: list = field(default_factory=list)
    """When something happens to the servers, and its name."""


def zipf(count):
    return list(itertools.accumulate(1 / rank for rank in range(1, count + 1)))


class App:
    """Routes whose median holds differ by up to 20 times. They keep `busy` connections in use."""

    def __init__(self, chance, busy, rate=100.0, sigma=0.8):
        self.chance, self.rate, self.sigma = chance, rate, sigma
        self.by_popularity = chance.sample(range(ROUTES), ROUTES)
        self._weights = {count: zipf(count) for count in (ROUTES, CALLERS, ITEMS)}
        medians = [20 ** chance.random() for _ in range(ROUTES)]
        mean = sum(medians[route] / rank for rank, route in enumerate(self.by_popularity, 1))
        mean *= math.exp(sigma**2 / 2) / self._weights[ROUTES][-1]
        self.medians = [median * busy / rate / mean for median in medians]

    def _draw(self, count):
        return self.chance.choices(range(count), cum_weights=self._weights[count])[0]

    def times(self, rate, start, end):
        while (start := start + self.chance.expovariate(rate)) < end:
            yield start

    def about(self, seconds):
        return seconds * self.chance.uniform(0.7, 1.3)

    def pick(self, count, *, writing):
        return self.chance.sample([r for r in range(ROUTES) if writes(r) == writing], count)

    def request(self, due, route=None, **changes):
        route = self.by_popularity[self._draw(ROUTES)] if route is None else route
        caller, item = f"user-{self._draw(CALLERS)}", 1 + self._draw(ITEMS)
        if route == ORDERS:
            usual = Request(due, route, caller, item, 0.01, row=self.chance.randrange(2, ITEMS))
        else:
            sql = self.medians[route] * self.chance.lognormvariate(0, self.sigma)
            usual = Request(due, route, caller, item, sql, self.chance.randint(1, 4))
        return replace(usual, **changes)

    def traffic(self, end, orders=20.0):
        requests = [self.request(due) for due in self.times(self.rate, 0, end)]
        if orders:
            requests += [self.request(due, ORDERS) for due in self.times(orders, 0, end)]
        return requests


# Faults. Each changes a case from FAULT_AT on.


def strike(app, case, rate, make):
    """Add guilty requests. `make` returns how one differs from an ordinary request."""
    for due in app.times(rate, FAULT_AT, FAULT_AT + FAULT_LASTS):
        case.requests.append(app.request(due, innocent=False, **make()))


def afflict(case, routes, make):
    """Change the ordinary requests of some routes."""
    case.requests = [
        replace(each, **make(each)) if each.due >= FAULT_AT and each.route in routes else each
        for each in case.requests
    ]


def slow_routes(app, case, routes, rate, make):
    """Replace the traffic of some routes."""
    case.requests = [r for r in case.requests if r.due < FAULT_AT or r.route not in routes]
    strike(app, case, rate, lambda: {"route": app.chance.choice(routes), **make()})


def allow_two_seconds(case):
    case.counted_from = FAULT_AT + 2


def heavy_tenant(app, case):
    strike(app, case, 30, lambda: {"caller": "tenant", "sql": app.about(0.8)})


def flood(app, case):
    strike(app, case, 150, lambda: {"caller": "flood", "sql": app.about(0.08)})


def heavy_sql(app, case):
    strike(app, case, 10, lambda: {"caller": "analyst", "sql": 0.0, "cpu": 0.4})


def slow_writes(app, case):
    slow_routes(app, case, app.pick(1, writing=True), 15, lambda: {"sql": app.about(1.5)})


def slow_calls(app, case):
    slow_routes(
        app, case, app.pick(2, writing=True), 10, lambda: {"idle": app.chance.uniform(3, 4)}
    )


def lookalikes(app, case, rate, seconds, caller):
    route = app.chance.choice([r for r in app.by_popularity if not writes(r)][:3])

    def make():
        item = app.chance.randrange(ITEMS, 10**9)
        return {"route": route, "item": item, "sql": app.about(seconds), **caller(item)}

    strike(app, case, rate, make)


def crawler(app, case):
    lookalikes(app, case, 15, 1.5, lambda item: {"caller": f"visitor-{item}"})


def brownout(_, case):
    afflict(case, range(ROUTES), lambda each: {"sql": 3 * each.sql})


def retry_storm(_, case):
    case.locks.append(Lock(FAULT_AT, FAULT_AT + 2, frozenset(range(ROUTES))))
    afflict(case, range(ROUTES), lambda _: {"patience": 1.0, "tries": 4})
    allow_two_seconds(case)


def order_bot(app, case):
    strike(app, case, 60, lambda: {"route": ORDERS, "caller": "bot", "sql": app.about(0.5)})


def hot_url(app, case):
    strike(app, case, 200, lambda: {"route": ORDERS, "item": ITEMS + 1, "row": 1})


def hot_row(app, case):
    strike(app, case, 200, lambda: {"route": ORDERS, "row": 1})
    allow_two_seconds(case)


def poison_query(app, case):
    lookalikes(app, case, 10, 3.0, lambda _: {})
    allow_two_seconds(case)


def lock_queue(app, case):
    routes = app.pick(6, writing=False)
    case.locks.append(Lock(FAULT_AT, FAULT_AT + FAULT_LASTS + 1, frozenset(routes)))
    slow_routes(app, case, routes, 30, dict)
    allow_two_seconds(case)


def changed_plan(app, case):
    slow_routes(app, case, app.pick(6, writing=False), 30, lambda: {"sql": app.about(2.0)})
    allow_two_seconds(case)


def hang_ups(app, case):
    slow_routes(app, case, app.pick(1, writing=False), 10, lambda: {"sql": 20.0, "patience": 0.5})


def slow_route(app, case):
    slow_routes(app, case, app.pick(1, writing=False), 30, lambda: {"sql": app.about(2.0)})


def idle_route(app, case):
    slow_routes(app, case, app.pick(1, writing=False), 30, lambda: {"idle": app.about(2.0)})


def report_rush(app, case):
    """A route that is slow by nature, and seldom used, is suddenly in demand."""
    route, seconds = app.chance.randrange(ROUTES), app.chance.choice([0.4, 1.0, 2.0])
    case.requests = [each for each in case.requests if each.route != route]
    case.requests += [app.request(due, route, sql=seconds) for due in (0, 1, 2)]
    strike(app, case, 40, lambda: {"route": route, "sql": app.about(seconds)})


def by_name(*functions):
    return {function.__name__.replace("_", "-"): function for function in functions}


FAULTS = by_name(
    *(heavy_tenant, flood, heavy_sql, slow_writes, slow_calls, crawler, brownout, retry_storm),
    *(order_bot, hot_url, hot_row, poison_query, lock_queue, changed_plan, hang_ups, slow_route),
    *(idle_route, report_rush),
)


def outage(seed, faults=None, pool=None, used=None):
    """An app that `faults` strike while its pool is `used` so much. The seed picks the rest."""
    chance = random.Random(seed)
    drawn_pool, drawn_use = chance.choice(POOLS), chance.uniform(0.4, 0.6)
    used = used or drawn_use
    drawn_faults = chance.sample(sorted(FAULTS), chance.randint(1, 2))
    faults, pool = drawn_faults if faults is None else faults, pool or drawn_pool
    if "brownout" in faults:
        used = 0.5
    app, end = App(chance, (used if faults else 0.7) * sum(pool)), FAULT_AT + FAULT_LASTS
    case = Case("+".join(faults) or "none", pool, app.traffic(end), counted_from=FAULT_AT)
    for name in faults:
        FAULTS[name](app, case)
    case.requests.sort(key=lambda request: request.due)
    case.ends = end + 2
    return case


# Healthy loads, which the bare pool serves.


def uneven(chance):
    """Any app, whose requests take from milliseconds to a second, at up to 90% of its pool."""
    pool = chance.choice([(5, 0), *POOLS])
    busy = chance.uniform(0.3, 0.9) * sum(pool) - 0.2
    app = App(chance, busy, rate=10 * 15 ** chance.random(), sigma=chance.uniform(0.2, 1.0))
    return Case("", pool, app.traffic(15, orders=chance.choice([0, 2, 20])))


def main_caller(chance):
    """Most requests come from one caller, as those without a credential do behind a proxy."""
    case, share = uneven(chance), chance.uniform(0.4, 0.95)
    case.requests = [
        replace(each, caller="proxy") if chance.random() < share else each for each in case.requests
    ]
    return case


def nearly_full(chance):
    return Case("", (10, 0), App(chance, 8.6).traffic(12))


def hiccups(chance):
    """The whole database pauses now and then."""
    app = App(chance, 5, rate=10, sigma=0.1)
    requests = [replace(each, sql=0.5) for each in app.traffic(12, orders=0)]
    locks = [Lock(at, at + 0.3, frozenset(range(ROUTES + 1))) for at in (3, 6, 9)]
    return Case("", (10, 0), requests, locks)


def stall(chance):
    locks = [Lock(4, 6.5, frozenset(range(ROUTES + 1)))]
    return Case("", (10, 0), App(chance, 4).traffic(12), locks)


def short_timeout(chance):
    app = App(chance, 1)
    requests = [app.request((n + chance.random()) / 8, 0, sql=0.5) for n in range(96)]
    return Case("", (5, 0), [app.request(0, ORDERS), *requests], pool_timeout=2)


def mostly_reports(chance):
    """One slow route keeps most of the pool busy, beside a few quick pages."""
    app, size, seconds = App(chance, 0.2, rate=20), chance.choice([5, 10]), chance.uniform(0.3, 2)
    rate = chance.uniform(0.6, 0.8) * size / seconds
    reports = [app.request(due, 0, sql=app.about(seconds)) for due in app.times(rate, 0, 40)]
    pages = [each for each in app.traffic(40, orders=chance.choice([0, 2])) if each.route]
    return Case("", (size, 0), reports + pages)


def exports(chance):
    app = App(chance, 0.1, rate=10)
    nine = [app.request(1 + n / 5, 0, sql=0.0, idle=7.0) for n in range(9)]
    pages = [each for each in app.traffic(9, orders=2) if each.route]
    return Case("", (10, 0), nine + pages, pool_timeout=2)


def slow_pages(chance):
    app = App(chance, 0.8, rate=45)
    requests = [
        replace(each, sql=1.5) if each.route != ORDERS and chance.random() < 0.1 else each
        for each in app.traffic(15, orders=2)
    ]
    return Case("", (10, 0), requests)


def burst(chance):
    app = App(chance, 3)
    count, seconds = chance.choice([(40, 1.1), (300, 0.1), (150, 0.3)])
    rush = [app.request(3, 0, sql=seconds) for _ in range(count)]
    return Case("", (10, 0), app.traffic(10) + rush)


def clients(chance):
    """Clients that each send their next request as soon as the last is answered."""
    app, requests = App(chance, 3), []
    for client in range(count := chance.choice([15, 60, 200])):
        request = None
        for _ in range(2400 // count):
            request = app.request(chance.random() / 10, caller=f"user-{client}", then=request)
        requests.append(request)
    return Case("", (10, 0), requests)


LOADS = by_name(
    *(uneven, main_caller, nearly_full, hiccups, stall, short_timeout, exports, slow_pages, burst),
    *(mostly_reports, clients),
)


def healthy(seed, load="uneven"):
    case = LOADS[load](random.Random(seed))
    return replace(case, name=load, requests=sorted(case.requests, key=lambda each: each.due))


@dataclass(frozen=True, slots=True)
class Answer:
    request: Request
    seconds: float
    """From when the request was first due, or infinity if it got no 200."""
    refused: bool = False


@dataclass(frozen=True)
class Score:
    ordinary: float
    """The percentage of innocent ordinary requests that were in time."""
    orders: float
    culprit_done: int
    refused: int
    unanswered: int
    p99: float


def score(case, answers):
    counted = [each for each in answers if each.request.due >= case.counted_from]

    def in_time(*, orders):
        marks = [
            each.seconds <= each.request.work + IN_TIME
            for each in counted
            if each.request.innocent and (each.request.route == ORDERS) == orders
        ]
        return 100 * sum(marks) / len(marks) if marks else 100.0

    seconds = sorted(each.seconds for each in counted)
    return Score(
        in_time(orders=False),
        in_time(orders=True),
        sum(not each.request.innocent and each.seconds < math.inf for each in answers),
        sum(each.refused for each in answers),
        seconds.count(math.inf),
        seconds[len(seconds) * 99 // 100],
    )
