"""The generated cases that need real servers: failovers, poolers, the cache and nested sessions."""

import random
from dataclasses import replace

from benchmarks import generator
from benchmarks.generator import FAULT_AT, FAULT_LASTS, PAGES, App, Case, Request, by_name

CITIES = 200
"""How many pages the cached route has."""


def failover(_, case):
    """The open connections hang for good, and new ones work."""
    case.events, case.counted_from = [(FAULT_AT, "hang")], FAULT_AT + 3


def restart(_, case):
    """The database is killed, and started again after 2 s."""
    case.events = [(FAULT_AT, "kill-database"), (FAULT_AT + 2, "start-database")]
    case.counted_from = FAULT_AT + 5


def full_pooler(app, case):
    """Six workers share a PgBouncer that is a little larger than one of their pools."""
    case.workers, case.pooler = 6, sum(case.pool) + 2
    routes = app.pick(3, writing=False)
    generator.slow_routes(app, case, routes, 30, lambda: {"sql": app.about(2.0)})
    generator.allow_two_seconds(case)


def avalanche(app, case):
    """Cached pages, which expire every 2 s, start to take a second each to build."""
    case.workers, case.events = 2, [(FAULT_AT, "slow-pages")]
    for due in app.times(100, 0, FAULT_AT + FAULT_LASTS):
        case.requests.append(Request(due, PAGES, "visitor", app.chance.randrange(CITIES)))


def with_redis(event):
    def fault(app, case):
        avalanche(app, case)
        case.events.append((FAULT_AT, event))

    return fault


FAULTS = by_name(failover, restart, full_pooler, avalanche)
FAULTS |= {f"avalanche-{x}": with_redis(f"{x}-redis") for x in ("flush", "kill", "freeze")}


def outage(seed, name, pool=None):
    case = generator.outage(seed, [], pool, used=0.4)
    FAULTS[name](App(random.Random(seed), 1), case)
    return replace(case, name=name, requests=sorted(case.requests, key=lambda each: each.due))


def nested(chance):
    """Each request holds three connections at once, and five of them just fit."""
    app = App(chance, 1)
    requests = [app.request(n // 4 / 2, 0, sql=0.2, connections=3) for n in range(24)]
    return Case("", (5, 10), requests)


def longer_trips(chance):
    """Every 3 s, round trips take 15 ms more for a while."""
    app = App(chance, 5, rate=10, sigma=0.1)
    case = Case("", (10, 0), [replace(each, sql=0.5) for each in app.traffic(12, orders=0)])
    case.events = [each for at in (3, 6, 9) for each in ((at, "far"), (at + 0.6, "near"))]
    return case


def large_burst(chance):
    app = App(chance, 1)
    return Case("", (80, 0), [app.request(1, 0, sql=0.2) for _ in range(2000)])


def pooled(chance):
    """Six workers use 60% of their PgBouncer's connections."""
    return Case("", (10, 0), App(chance, 7.2).traffic(12), workers=6, pooler=12)


LOADS = by_name(pooled, nested, longer_trips, large_burst)


def healthy(seed, name):
    case = LOADS[name](random.Random(seed))
    return replace(case, name=name, requests=sorted(case.requests, key=lambda each: each.due))
