"""Promise 2 in simulation: what the bare pool answers, the guard answers too."""

import itertools
import random
from dataclasses import replace

import pytest

from dbguard._core.policy import Tier
from tests.admission.simulation import Stream, World, anyone
from tests.admission.test_outages import one

pytestmark = pytest.mark.slow

CRITICAL, NORMAL, PROTECTED, BACKGROUND = Tier


def refused(streams):
    return [
        (s.route, round(q.came, 2), q.refusal) for s in streams for q in s.requests if q.refusal
    ]


def slow(rate=0, **options):
    return Stream("slow", NORMAL, rate, start=1, url=anyone, **options)


def change(at, name, value):
    return lambda world: world.later(at, setattr, world.database, name, value)


HEALTHY = {
    "40 of 1.1 s": ([slow(burst=40, sleep=1.1)], {}),
    "900 of 0.3 s": ([slow(burst=900, sleep=0.3)], {}),
    "90 of 2.5 s": ([slow(burst=90, sleep=2.5)], {"pool": 100}),
    "a batch client": ([slow(clients=15, sleep=2.5, unsafe=True, caller=one)], {}),
    "3 to 10 s": ([slow(2, sleep=6.5)], {}),
    "streams": ([slow(clients=30, sleep=1.2)], {}),
    "a longer round trip": ([slow(30, sleep=0.15)], {"then": change(3, "trip", 0.022)}),
    "a failed ping": ([slow(30, sleep=0.15)], {"then": change(0, "failing_pings", 1)}),
    "a slower provider": (
        [
            slow(30, sleep=0.2),
            Stream("pay", CRITICAL, 20, idle=0.03, end=4, unsafe=True),
            Stream("pay", CRITICAL, 20, idle=0.07, start=4, unsafe=True),
        ],
        {},
    ),
    "mixed orders": (
        [slow(30, sleep=0.2), Stream("pay", CRITICAL, 20, sleep=0.003, mixed=0.3, unsafe=True)],
        {},
    ),
    "a cold cache": ([Stream("page", PROTECTED, 0, burst=30, sleep=0.15, start=1)], {}),
    "a stall": ([slow(20)], {"then": lambda w: w.later(3, w.database.lock, None, 2.5)}),
    "nested sessions": ([slow(clients=4, sessions=3, sleep=0.3)], {}),
    "a busy processor": (
        [slow(20, sleep=0.1)],
        {"then": lambda w: w.later(2, setattr, w, "lag", 0.04)},
    ),
    "a pool of two": ([slow(burst=1, sessions=2, sleep=0.1)], {"pool": 2}),
    "1,000 routes": ([Stream(f"{n}", NORMAL, 0, burst=1, sleep=0.005) for n in range(1000)], {}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("others", [False, True], ids=["alone", "beside others"])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_load_is_answered_in_full(name, others, seed):
    streams, options = HEALTHY[name]
    options = {"pool": 15, "cores": 8, **options}
    then = options.pop("then", bool)
    usual = [
        Stream("orders", CRITICAL, 10 * others, unsafe=True),
        Stream("cheap", NORMAL, 20 * others),
    ]
    for guarded in (False, True):
        own = [replace(stream) for stream in (*streams, *usual)]
        then(world := World(seed, own, guarded=guarded, **options))
        world.run(15)
        assert refused(own) == []


def popular_pages():
    """They keep seven of ten connections busy, and each route is always asked for one URL."""
    return [Stream(route, NORMAL, 70, sleep=0.05, cpu=0.0005, url=one) for route in "ab"]


@pytest.mark.parametrize("seed", range(3))
def test_popular_quick_pages_catch_up_after_a_pause(seed):
    world = World(seed, streams := popular_pages())
    world.later(3, world.database.lock, None, 0.3)
    world.run(8)
    assert max(request.took for stream in streams for request in stream.between(5)) < 0.25


@pytest.mark.parametrize("seed", range(3))
def test_popular_quick_pages_do_not_share_the_budget_of_slow_work(seed):
    streams, report = popular_pages(), Stream("report", NORMAL, 20, cpu=0.3, start=1, url=anyone)
    World(seed, [*streams, report]).run(8)
    assert max(request.took for stream in streams for request in stream.between(4)) < 0.5


@pytest.mark.parametrize("tier", [NORMAL, CRITICAL])
def test_requests_that_each_need_a_second_connection_do_not_deadlock(tier):
    streams = [Stream("nested", tier, 0, burst=15, sessions=2, sleep=0.05, unsafe=True)]
    World(0, streams, pool=15).run(1)
    assert refused(streams) == []


def random_load(chance, pool):
    def stream(number):
        hold = chance.choice([0.002, 0.02, 0.08, 0.15, 0.5, 2])
        return Stream(
            f"route {chance.randint(0, number)}",
            CRITICAL if number == 1 else NORMAL,
            min(20, chance.uniform(0.02, 0.25) * pool / hold),
            cpu=0,
            **{chance.choice(["sleep", "idle"]): hold},
            start=chance.choice([0, chance.uniform(0, 2)]),
            burst=chance.choice([0, 0, pool // 3]),
            mixed=chance.choice([0, 0.05]),
            caller=chance.choice([anyone, one, lambda c: c.randint(1, 3)]),
            url=chance.choice([anyone, one, lambda _: 0]),
            row=chance.choice([anyone, lambda _: None, lambda c: c.randint(1, 20)]),
            unsafe=chance.random() < 0.4,
        )

    return [stream(number) for number in range(chance.randint(1, 4))]


def most_at_once(streams):
    steps = sorted(x for s in streams for q in s.requests for x in ((q.came, 1), (q.ended, -1)))
    return max(itertools.accumulate(step for _, step in steps), default=0)


@pytest.mark.parametrize("seed", range(0, 1000, 50))
def test_random_loads_that_fit_in_all_but_two_connections(seed):
    """The pool is the smallest that leaves two free when the load is at its peak."""
    for each in range(seed, seed + 50):
        chance = random.Random(each)
        streams = random_load(chance, chance.choice([5, 10, 20]))
        options = {"trip": chance.choice([2e-4, 2e-3, 0.02, 0.05])}
        World(each, streams, pool=1000, guarded=False, **options).run(3)
        own = [replace(stream) for stream in streams]
        World(each, own, pool=most_at_once(streams) + 2, **options).run(3)
        assert (each, refused(own)) == (each, [])


@pytest.mark.parametrize("seed", range(40))
def test_protected_routes_give_real_answers_in_a_healthy_app(seed):
    chance = random.Random(seed)
    pool = chance.choice([5, 10, 15, 30, 100])
    streams = [
        Stream(f"route {n}", chance.choice([NORMAL, PROTECTED]), chance.choice([0.5, 5, 30]))
        for n in range(chance.randint(1, 5))
    ]
    streams.append(Stream("slow", NORMAL, min(pool, 30) / 15, sleep=chance.uniform(0.05, 1)))
    streams.append(Stream("mixed", NORMAL, 10, sleep=0.004, mixed=0.1))
    if chance.random() < 0.7:
        mixed = chance.choice([0, 0.1, 0.5])
        streams.append(
            Stream("orders", CRITICAL, chance.choice([0.5, 15]), idle=0.002, mixed=mixed)
        )
    if chance.random() < 0.5:
        tier = chance.choice([NORMAL, PROTECTED])
        streams.append(Stream("burst", tier, 0, sleep=0.004, start=chance.uniform(0, 5), burst=300))
    pooler = {"slots": pool} if seed % 3 == 0 else {}
    world = World(seed, streams, pool=pool, cores=chance.choice([2, 8]), **pooler).run(10)
    assert refused(streams) == []
    assert world.workers[0].changes == []


@pytest.mark.parametrize(("clients", "hold"), [(12, 0.004), (24, 0.004), (32, 0.02), (100, 0.01)])
def test_clients_that_never_pause_do_not_starve_slow_work(clients, hold):
    reports = slow(5, sleep=0.5)
    quick = Stream("quick", NORMAL, 0, clients=clients, cpu=0, sleep=hold)
    World(1, [quick, reports]).run(14)
    assert refused([quick, reports]) == []
    assert max(request.took for request in reports.between(9)) < 2


@pytest.mark.parametrize("seed", range(6))
def test_a_stall_cancels_nothing_though_a_queue_stood_before_it(seed):
    streams = [
        Stream("quick", NORMAL, 0, clients=24, cpu=0, sleep=0.004),
        Stream("other", NORMAL, 40, start=3),
    ]
    world = World(seed, streams)
    world.later(3.5 + seed / 10, world.database.lock, None, 2)
    world.run(7)
    assert max(request.took for request in streams[0].requests) > 1.9
    assert refused(streams) == []


@pytest.mark.parametrize("seed", range(2))
def test_clients_that_retry_at_once_do_not_keep_a_quick_route_refusing(seed):
    page = Stream("page", PROTECTED, 0, clients=400, cpu=0, sleep=0.008)
    world = World(seed, [page])
    world.later(2, world.database.lock, None, 0.5)
    world.run(5)
    assert refused([page])
    assert not any(request.refusal for request in page.between(3))
