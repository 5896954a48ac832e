"""A greedy route in simulation: on small pools, behind poolers and in large fleets."""

import random
from itertools import pairwise
from statistics import mean

import pytest

from dbguard._core.policy import Tier
from tests.admission.simulation import Stream, World
from tests.admission.test_outages import in_time

pytestmark = pytest.mark.slow

CRITICAL, NORMAL, PROTECTED, BACKGROUND = Tier
FAULT, ENDS, SECONDS = 3, 12, 17


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


def served(requests):
    return sum(not request.refusal for request in requests)


def longest_wait(stream):
    return max(min(request.started, request.ended) - request.came for request in stream.requests)


def swings(limits):
    """How often the limit fell by a third or more."""
    return sum(after <= before * 2 / 3 for before, after in pairwise(limits))


def usual(chance, scale=1):
    return (
        Stream("orders", CRITICAL, chance.choice([3, 20, 50]) * scale),
        Stream("cheap", NORMAL, chance.choice([5, 40]) * scale),
        Stream("pages", PROTECTED, chance.choice([5, 40]) * scale),
    )


@seeds(30)
def test_a_greedy_route_hurts_only_itself(seed):
    chance = random.Random(seed)
    pool, cores = chance.choice([5, 10, 15, 30]), chance.choice([1, 2, 4])
    orders, cheap, pages = usual(chance)
    cost = chance.choice(
        [{"cpu": 0.3}, {"sleep": 1.0}, {"idle": 3.0}, {"sleep": 9, "deadline": 0.5}]
    )
    tier = chance.choice([NORMAL, PROTECTED, BACKGROUND])
    greedy = Stream("greedy", tier, chance.choice([40, 80]), start=FAULT, end=ENDS, **cost)
    world = World(seed, [orders, cheap, pages, greedy], pool=pool, cores=cores).run(SECONDS)
    assert longest_wait(orders) < 0.02
    assert in_time(orders.requests) == 1
    for route in (cheap, pages):
        # Statements that started before the first verdict cannot be called back.
        assert in_time(route.requests) >= (1 if pool < 30 or "cpu" not in cost else 0.95)
    if tier is PROTECTED:  # Its wait, and that of opening a connection for those ahead.
        assert longest_wait(greedy) <= 0.4
    if tier is BACKGROUND and "deadline" not in cost:
        assert served(greedy.requests) == len(greedy.requests)
    # No collapse: it gets at least half of what the pool or the processor could give it.
    possible = cores / 0.3 if "cpu" in cost else (pool - world.reserve - 1) / sum(cost.values())
    if "deadline" not in cost:
        assert served(greedy.requests) >= 0.5 * min(possible, greedy.rate) * (ENDS - FAULT)
    assert swings(world.budgets(FAULT + 4, ENDS)) <= 3


@seeds(10)
@pytest.mark.parametrize("recognised", [True, False])
def test_behind_a_pooler(seed, recognised):
    chance = random.Random(seed)
    orders, cheap, _ = usual(chance)
    slots = chance.choice([2, 3, 5])
    greedy = Stream("greedy", chance.choice([NORMAL, PROTECTED]), 15, sleep=1.0, start=FAULT)
    routes = [cheap, greedy] if seed % 2 else [orders, cheap, greedy]
    world = World(seed, routes, pool=chance.choice([10, 20]), slots=slots, recognised=recognised)
    world.run(60)
    for route in routes[:-1]:
        assert in_time(route.requests) == 1 if recognised else in_time(route.between(30)) >= 0.9
    assert served(greedy.between(30)) >= 0.5 * (slots - 1) * 30
    assert swings(world.budgets(30)) <= 2


def test_workers_that_share_a_pooler():
    shares = []
    for seed in range(3):
        chance = random.Random(seed)
        workers = chance.choice([2, 4])
        orders, cheap, _ = usual(chance, workers)
        slots = workers * chance.choice([2, 3, 5])
        cost = chance.choice([{"sleep": 1.0}, {"idle": 3.0}, {"sleep": 0.3}])
        tier = chance.choice([NORMAL, PROTECTED])
        greedy = Stream("greedy", tier, 30 * workers, start=FAULT, **cost)
        World(seed, [orders, cheap, greedy], workers=workers, slots=slots).run(30)
        shares.append(min(in_time(orders.requests), in_time(cheap.requests)))
        assert served(greedy.requests) >= 0.5 * (slots - 1) * (30 - FAULT) / sum(cost.values())
    # Each worker's first slow request takes its place unasked, so the pooler can still fill up.
    assert min(shares) >= 0.9
    assert mean(shares) >= 0.99


@seeds(8)
def test_another_service_causes_the_load(seed):
    chance = random.Random(seed)
    orders, cheap, _ = usual(chance)
    report = Stream("report", PROTECTED, 25, cpu=0.03)
    routes = [cheap, report] if seed % 2 else [orders, cheap, report]
    world = World(seed, routes, cores=2)
    world.later(FAULT, world.database.load, chance.choice([40, 200]))
    world.later(ENDS, world.database.load, 0)
    world.run(SECONDS)
    assert min(world.budgets(FAULT, ENDS)) <= 2 < world.budgets(ENDS + 4)[-1]
    assert served(report.between(FAULT + 3, ENDS)) > 0
    assert all(in_time(route.between(ENDS + 2)) == 1 for route in routes)


@seeds(8)
def test_the_server_allows_fewer_connections_than_the_pool(seed):
    chance = random.Random(seed)
    orders, cheap, _ = usual(chance)
    greedy = Stream("greedy", NORMAL, 20, sleep=0.5, start=FAULT)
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
    burst = Stream("burst", NORMAL, 0, sleep=0.004, start=1, burst=100)
    greedy = Stream("greedy", NORMAL, 20, sleep=0.5, start=FAULT, end=ENDS)
    World(seed, [*routes, burst, greedy], pool=pool).run(SECONDS + 2)
    assert not any(q.refusal for route in (*routes, burst) for q in route.between(0, FAULT - 0.5))
    # With one connection an order waits for its holder, and for no one else.
    assert longest_wait(orders) < (0.7 if pool == 1 else 0.02)
    assert served(greedy.requests) >= 12
    if pool == 3:
        assert in_time(cheap.requests) == 1
    assert served(cheap.requests) == len(cheap.requests)


@seeds(4)
def test_many_workers_share_the_databases_processors(seed):
    workers = 24
    orders = Stream("orders", CRITICAL, 2 * workers)
    cheap = Stream("cheap", NORMAL, 2 * workers)
    greedy = Stream("greedy", [NORMAL, PROTECTED][seed // 2], 3 * workers, cpu=0.3, start=FAULT)
    routes = [cheap, greedy] if seed % 2 else [orders, cheap, greedy]
    World(seed, routes, workers=workers, cores=workers / 12).run(30)
    assert seed % 2 or in_time(orders.requests) == 1
    assert in_time(cheap.requests) >= 0.975  # What began before the first cut runs to its end.
    late = [request for request in greedy.requests if 20 < request.started < 30]
    assert mean(request.ended - request.started for request in late) < 3  # Few run at once.
    assert served(greedy.between(FAULT)) >= 0.8 * 27 * workers / 12 / 0.3
