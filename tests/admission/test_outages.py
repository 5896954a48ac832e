"""Promise 1 in simulation: innocent work goes on, whoever is the culprit."""

import random
from dataclasses import replace
from statistics import mean

import pytest

from dbguard._core.policy import Tier
from tests.admission.simulation import Stream, World, anyone

pytestmark = pytest.mark.slow

CRITICAL, NORMAL, PROTECTED, BACKGROUND = Tier
FAULT, ENDS = 2, 10
FOUND_OUT = FAULT + 2
"""By then the gate knows a culprit that nothing marks beforehand."""


def in_time(requests):
    return mean(not request.refusal and request.took <= 0.25 for request in requests)


def served(requests, before=ENDS):
    return sum(not request.refusal and request.ended < before for request in requests)


def one(_):
    return 7


def innocents():
    stock = lambda chance: chance.randrange(100, 1000)  # noqa: E731
    return (
        Stream("orders", CRITICAL, 50, sleep=0.01, unsafe=True, row=stock, url=stock),
        Stream("cheap", NORMAL, 30),
        Stream("search", NORMAL, 30, url=anyone),
    )


def twelve(**cost):
    return [Stream(f"list {n}", NORMAL, 5, table="listed", **cost) for n in range(12)]


def outage(name, orders, search):
    """The culprit's streams."""
    return {
        "heavy tenant": [replace(search, rate=60, sleep=0.5, caller=one)],
        "order bot": [replace(orders, rate=60, sleep=0.5, caller=one, row=anyone)],
        "hot URL": [replace(orders, rate=200, row=one, url=one)],
        "hot row": [replace(orders, rate=200, row=one, url=lambda _: 0)],
        "poison query": [replace(search, rate=10, sleep=3)],
        "lock queue": twelve(),
        "changed plan": twelve(sleep=2),
        "clients hang up": [Stream("export", NORMAL, 10, sleep=20, leaves_after=0.5, url=anyone)],
    }[name]


FORESEEN = ("heavy tenant", "order bot", "hot URL", "clients hang up")
UNFORESEEN = ("hot row", "poison query", "lock queue", "changed plan")


def play(name, seed, *, signs_in=False, **options):
    chance = random.Random(seed)
    usual = [replace(stream, signs_in=signs_in) for stream in innocents()]
    scale = chance.choice([0.8, 1, 1.5])
    culprits = [replace(s, start=FAULT, rate=s.rate * scale) for s in outage(name, *usual[::2])]
    before = twelve(end=FAULT) if len(culprits) == 12 else []
    for stream in (*culprits, *before):
        stream.signs_in = signs_in
    options = {"pool": chance.choice([8, 10, 15]), "trip": chance.choice([2e-4, 2e-3]), **options}
    world = World(seed, [*usual, *before, *culprits], **options)
    if name == "lock queue":
        world.later(FAULT, world.database.lock, "listed", ENDS - FAULT)
    world.run(ENDS)
    return world, usual, [request for stream in culprits for request in stream.requests]


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("name", FORESEEN + UNFORESEEN)
def test_innocent_requests_are_answered_in_time(name, seed):
    _, usual, _ = play(name, seed, signs_in=seed >= 6)
    # Ten a second take up to 2 s to fill a pool, and only then can a queue begin to count.
    since = FAULT if name in FORESEEN else FOUND_OUT + (name == "poison query")
    for stream in usual:
        assert in_time(stream.between(since)) >= 0.999
        assert not any(request.refusal for request in stream.requests)


@pytest.mark.parametrize("name", FORESEEN + UNFORESEEN)
def test_the_bare_pool_fails_them(name):
    _, usual, _ = play(name, 0, guarded=False)
    assert all(in_time(stream.between(FOUND_OUT)) < 0.25 for stream in usual)


@pytest.mark.parametrize("seed", range(3))
def test_a_heavy_tenant_gets_what_nobody_else_needs(seed):
    _, _, requests = play("heavy tenant", seed, pool=10)
    assert served(requests) >= 6 / 0.5 * (ENDS - FAULT) * 0.9


@pytest.mark.parametrize("seed", range(3))
def test_nothing_runs_for_clients_that_have_gone(seed):
    _, _, requests = play("clients hang up", seed, pool=8)
    started = [request for request in requests if request.started < ENDS]
    assert max(request.started - request.came for request in started) <= 0.5
    assert mean(request.took for request in started if request.came < ENDS - 2) < 1.5


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("token", [one, anyone], ids=["shared", "always new"])
def test_useless_callers_leave_fairness_by_route(seed, token):
    usual = [replace(stream, caller=token) for stream in innocents()]
    report = Stream("report", NORMAL, 60, sleep=0.5, caller=token, url=anyone, start=FAULT)
    World(seed, [*usual, report]).run(ENDS)
    assert [in_time(stream.requests) for stream in usual] == [1, 1, 1]
    assert served(report.requests) >= 6 / 0.5 * (ENDS - FAULT) * 0.9


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["heavy tenant", "changed plan"])
def test_a_distant_database(name, seed):
    _, usual, _ = play(name, seed, trip=0.05, pool=30)
    assert min(in_time(stream.between(FOUND_OUT)) for stream in usual) >= 0.99


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("signs_in", [False, True])
def test_a_burst_of_slow_reads_is_neither_cancelled_nor_in_the_way(seed, signs_in):
    report = Stream("report", NORMAL, 0, sleep=2, burst=30, start=FAULT, signs_in=signs_in)
    World(seed, [*(usual := innocents()), report]).run(ENDS)
    assert served(report.requests, 60) == 30
    assert all(in_time(stream.requests) == 1 for stream in usual)


@pytest.mark.parametrize("seed", range(3))
def test_a_light_route_that_is_a_little_slow_does_not_wait_behind_long_holds(seed):
    medium = Stream("medium", NORMAL, 3, sleep=0.125, url=anyone)
    report = Stream("report", NORMAL, 20, sleep=3, url=anyone, start=FAULT, signs_in=True)
    World(seed, [*(usual := innocents()), medium, report]).run(20)
    assert served(medium.requests, 60) == len(medium.requests)
    assert mean(request.took for request in medium.between(FOUND_OUT)) < 0.25
    assert all(in_time(stream.between(FOUND_OUT)) >= 0.999 for stream in usual)


@pytest.mark.parametrize("seed", range(6))
def test_a_popular_row_is_not_blamed_for_the_overload_of_another_route(seed):
    orders, cheap, search = innocents()
    popular = replace(orders, rate=30, row=one, url=lambda _: 0)
    World(seed, [popular, cheap, search, *twelve(sleep=2, start=FAULT)]).run(ENDS)
    assert served(popular.requests, 60) == len(popular.requests)


@pytest.mark.parametrize("seed", range(3))
def test_a_lock_on_the_orders_table_leaves_other_routes_served(seed):
    orders, cheap, _ = innocents()
    listing = Stream("list", NORMAL, 10, table="orders")
    world = World(seed, [replace(orders, rate=20, table="orders"), cheap, listing])
    world.later(FAULT, world.database.lock, "orders", 6)
    world.run(ENDS)
    assert in_time(cheap.between(FOUND_OUT)) >= 0.999


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_second_query_leaves_the_requests_that_need_none_served(seed):
    orders, cheap, search = innocents()
    rare = replace(search, rate=20, sleep=2, signs_in=True, start=FAULT)
    World(seed, [orders, cheap, search, rare]).run(ENDS)
    assert in_time(search.between(FOUND_OUT + 1)) >= 0.999


@pytest.mark.parametrize("every", [1.3, 2, 2.7])
def test_a_trickle_of_answers_does_not_hide_an_overload(every):
    checks = [
        Stream("health", CRITICAL, 0, burst=1, start=n * every, unsafe=True) for n in range(1, 9)
    ]
    poison = Stream("search", NORMAL, 0, burst=12, sleep=60, start=2, url=anyone)
    world = World(
        1,
        [
            Stream("search", NORMAL, 20, url=anyone),
            cheap := Stream("cheap", NORMAL, 30),
            poison,
            *checks,
        ],
    )
    world.run(12)
    assert in_time(cheap.between(7)) == 1
