"""The promises, over hundreds of seeded workloads."""

import random
from itertools import pairwise
from statistics import mean

import pytest

from dbguard._admission.lane import Tier
from dbguard._admission.pooler import LEFT
from tests.admission.simulation import Route, World

CRITICAL, NORMAL, PROTECTED, BACKGROUND = Tier
FAULT, ENDS, SECONDS = 3, 12, 17


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


def in_time(requests):
    return mean(not request.refused and request.took <= 0.25 for request in requests)


def served(requests):
    return sum(not request.refused for request in requests)


def swings(limits):
    """How often the limit fell by a third or more."""
    return sum(after <= before * 2 / 3 for before, after in pairwise(limits))


def usual(chance, scale=1):
    return (
        Route("orders", CRITICAL, chance.choice([3, 20, 50]) * scale),
        Route("cheap", NORMAL, chance.choice([5, 40]) * scale),
        Route("pages", PROTECTED, chance.choice([5, 40]) * scale),
    )


@seeds(120)
def test_a_healthy_app_is_refused_nothing(seed):
    chance = random.Random(seed)
    pool = chance.choice([5, 10, 15, 30, 100])
    routes = [
        Route(f"route {n}", chance.choice([NORMAL, PROTECTED]), chance.choice([0.5, 5, 30]))
        for n in range(chance.randint(1, 5))
    ]
    routes.append(Route("slow", NORMAL, min(pool, 30) / 15, sleep=chance.uniform(0.05, 1)))
    routes.append(Route("mixed", NORMAL, 10, sleep=0.004, mixed=0.1))
    if chance.random() < 0.7:
        mixed = chance.choice([0, 0.1, 0.5])
        routes.append(Route("orders", CRITICAL, chance.choice([0.5, 15]), idle=0.002, mixed=mixed))
    if chance.random() < 0.5:
        tier = chance.choice([NORMAL, PROTECTED])
        routes.append(Route("burst", tier, 0, sleep=0.004, start=chance.uniform(0, 5), burst=300))
    pooler = {"slots": pool} if seed % 3 == 0 else {}
    world = World(seed, routes, pool=pool, cores=chance.choice([2, 8]), **pooler).run(10)
    assert [(r.name, q.came) for r in routes for q in r.requests if q.refused] == []
    assert world.workers[0].changes == []


@seeds(100)
def test_a_greedy_route_hurts_only_itself(seed):
    chance = random.Random(seed)
    pool, cores = chance.choice([5, 10, 15, 30]), chance.choice([1, 2, 4])
    orders, cheap, pages = usual(chance)
    cost = chance.choice(
        [{"cpu": 0.3}, {"sleep": 1.0}, {"idle": 3.0}, {"sleep": 9, "deadline": 0.5}]
    )
    tier = chance.choice([NORMAL, PROTECTED, BACKGROUND])
    greedy = Route("greedy", tier, chance.choice([40, 80]), start=FAULT, end=ENDS, **cost)
    world = World(seed, [orders, cheap, pages, greedy], pool=pool, cores=cores).run(SECONDS)
    assert max(request.waited for request in orders.requests) < 0.02
    assert in_time(orders.requests) == 1
    for route in (cheap, pages):
        # Statements that started before the first verdict cannot be called back.
        assert in_time(route.requests) >= (1 if pool < 30 or "cpu" not in cost else 0.96)
    if tier is PROTECTED:  # Its wait, and that of opening a connection for those ahead.
        assert max(q.waited if q.permit else q.took for q in greedy.requests) <= 0.3
    if tier is BACKGROUND and "deadline" not in cost:
        assert served(greedy.requests) == len(greedy.requests)
    # No collapse: it gets at least half of what the pool or the processor could give it.
    possible = cores / 0.3 if "cpu" in cost else (pool - world.reserve - 1) / sum(cost.values())
    if "deadline" not in cost:
        assert served(greedy.requests) >= 0.5 * min(possible, greedy.rate) * (ENDS - FAULT)
    assert swings(world.limits(greedy, FAULT + 4, ENDS)) <= 3


@seeds(30)
@pytest.mark.parametrize("recognised", [True, False])
def test_behind_a_pooler(seed, recognised):
    chance = random.Random(seed)
    orders, cheap, _ = usual(chance)
    slots = chance.choice([2, 3, 5])
    greedy = Route("greedy", chance.choice([NORMAL, PROTECTED]), 15, sleep=1.0, start=FAULT)
    routes = [cheap, greedy] if seed % 2 else [orders, cheap, greedy]
    world = World(seed, routes, pool=chance.choice([10, 20]), slots=slots)
    world.pooled = recognised
    world.run(60)
    for route in routes[:-1]:
        assert in_time(route.requests) == 1 if recognised else in_time(route.between(30)) >= 0.9
    assert served(greedy.between(30)) >= 0.5 * max(1, slots - (LEFT if recognised else 1)) * 30
    assert swings(world.limits(greedy, 30)) <= 2


def test_workers_that_share_a_pooler():
    shares = []
    for seed in range(30):
        chance = random.Random(seed)
        workers = chance.choice([2, 4, 8])
        orders, cheap, _ = usual(chance, workers)
        slots = workers * chance.choice([2, 3, 5])
        cost = chance.choice([{"sleep": 1.0}, {"idle": 3.0}, {"sleep": 0.3}])
        tier = chance.choice([NORMAL, PROTECTED])
        greedy = Route("greedy", tier, 30 * workers, start=FAULT, **cost)
        World(seed, [orders, cheap, greedy], workers=workers, slots=slots).run(30)
        shares.append(min(in_time(orders.requests), in_time(cheap.requests)))
        assert served(greedy.requests) >= 0.5 * (slots - 1) * (30 - FAULT) / sum(cost.values())
    # Each worker's first slow request takes its place unasked, so the pooler can still fill up.
    assert min(shares) >= 0.9
    assert mean(shares) >= 0.99


@seeds(20)
def test_another_service_causes_the_load(seed):
    chance = random.Random(seed)
    orders, cheap, _ = usual(chance)
    report = Route("report", PROTECTED, 25, cpu=0.03)
    routes = [cheap, report] if seed % 2 else [orders, cheap, report]
    world = World(seed, routes, cores=2)
    world.later(FAULT, world.database.load, chance.choice([40, 200]))
    world.later(ENDS, world.database.load, 0)
    world.run(SECONDS)
    assert max(world.limits(report, FAULT + 6, ENDS)) <= 2
    assert world.workers[0].changes[0][1:] == ("report", "open")
    assert served(report.between(FAULT + 3, ENDS)) > 0
    assert all(in_time(route.between(ENDS + 2)) == 1 for route in routes)


@seeds(20)
def test_the_server_allows_fewer_connections_than_the_pool(seed):
    chance = random.Random(seed)
    orders, cheap, _ = usual(chance)
    greedy = Route("greedy", NORMAL, 20, sleep=0.5, start=FAULT)
    routes = [cheap, greedy] if seed % 2 else [orders, cheap, greedy]
    room = chance.choice([3, 4, 6])
    World(seed, routes, pool=15, connections=room).run(60)
    for route in routes[:-1]:
        assert served(route.requests) == len(route.requests)
        assert in_time(route.between(30)) >= 0.95
    assert served(greedy.between(30)) >= 0.5 * (room - 2) * 2 * 30


@seeds(10)
def test_the_database_goes_and_returns(seed):
    chance = random.Random(seed)
    routes = usual(chance)
    world = World(seed, routes, pool=chance.choice([3, 10, 30]))
    world.later(FAULT, setattr, world.database, "up", False)
    world.later(ENDS, setattr, world.database, "up", True)
    world.run(SECONDS)
    assert max(request.took for route in routes for request in route.requests) < 0.25
    assert world.workers[0].changes[0][1:] == ("", "open")
    assert all(in_time(route.between(ENDS + 2)) == 1 for route in routes)
    assert in_time(routes[0].between(ENDS + 0.01)) == 1


@seeds(5)
@pytest.mark.parametrize("pool", [1, 2, 3])
def test_tiny_pools(seed, pool):
    chance = random.Random(seed)
    routes = orders, cheap, _ = usual(chance)
    burst = Route("burst", NORMAL, 0, sleep=0.004, start=1, burst=100)
    greedy = Route("greedy", NORMAL, 20, sleep=0.5, start=FAULT, end=ENDS)
    World(seed, [*routes, burst, greedy], pool=pool).run(SECONDS + 2)
    assert not any(q.refused for route in (*routes, burst) for q in route.between(0, FAULT - 0.5))
    # With one connection an order waits for its holder, and for no one else.
    assert max(request.waited for request in orders.requests) < (0.7 if pool == 1 else 0.02)
    assert served(greedy.requests) >= 12
    if pool == 3:
        assert in_time(cheap.requests) == 1
    assert all(in_time(route.between(ENDS + 5)) == 1 for route in routes)


@seeds(4)
def test_two_hundred_workers(seed):
    orders = Route("orders", CRITICAL, 400)
    cheap = Route("cheap", NORMAL, 400)
    greedy = Route("greedy", [NORMAL, PROTECTED][seed // 2], 600, cpu=0.3, start=FAULT)
    routes = [cheap, greedy] if seed % 2 else [orders, cheap, greedy]
    world = World(seed, routes, workers=200, cores=16).run(30)
    for route in routes[:-1]:
        assert in_time(route.requests) >= 0.999
    limits = world.limits(greedy, 20)
    assert max(limits) <= 3
    assert max(limits) - min(limits) <= 1
    assert served(greedy.between(FAULT)) >= 0.8 * 27 * 16 / 0.3
