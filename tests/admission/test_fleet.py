"""One budget for slow work across many workers, in simulation."""

import math
import random
from statistics import median

import pytest

from dbguard._core.policy import Tier
from tests.admission.simulation import Stream, World, anyone
from tests.admission.test_outages import FAULT, FOUND_OUT, in_time, innocents, served

pytestmark = pytest.mark.slow

CRITICAL, NORMAL, PROTECTED, BACKGROUND = Tier
ENDS = 14


def reports(tier=NORMAL, rate=10, **options):
    options = {"sleep": 2, "url": anyone, "start": FAULT, **options}
    return [Stream(f"report {n}", tier, rate, **options) for n in range(3)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("workers", [1, 2, 6, 12])
def test_workers_that_share_a_pooler(workers, seed):
    chance = random.Random(seed * 100 + workers)
    slots, tier = chance.choice([8, 12, 20]), chance.choice([NORMAL, NORMAL, PROTECTED])
    usual, slow = innocents(), reports(tier)
    World(seed, [*usual, *slow], workers=workers, slots=slots).run(ENDS)
    for stream in usual:
        # A route whose first slow request comes late can still fill the pooler for a second.
        assert in_time(stream.between(FOUND_OUT)) >= 0.98
        assert in_time(stream.between(FOUND_OUT + 0.5)) == 1
        assert not any(request.refusal for request in stream.requests)
    assert all(served(stream.between(FOUND_OUT), ENDS) for stream in slow)
    done = sum(served(stream.requests, ENDS) for stream in slow)
    assert done >= 0.25 * min(slots, 7 * workers) * (ENDS - FAULT) / 2


@pytest.mark.parametrize("seed", range(6))
def test_a_task_worker_is_the_culprit(seed):
    chance, usual = random.Random(seed), innocents()
    for stream in usual:
        stream.workers = slice(4)
    tasks = Stream("background", BACKGROUND, 30, sleep=2, start=FAULT, end=6, workers=slice(4, 6))
    World(seed, [*usual, tasks], workers=6, slots=chance.choice([8, 12, 20])).run(ENDS)
    assert all(in_time(stream.between(FOUND_OUT)) >= 0.999 for stream in usual)
    assert served(tasks.requests, math.inf) == len(tasks.requests)


def two_hundred(seed, rate=10):
    usual, slow = innocents(), reports(rate=rate)
    world = World(seed, [*usual, *slow], workers=200, slots=20)
    return world, usual, slow


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.sweep)])
def test_two_hundred_workers_take_turns(seed):
    world, usual, slow = two_hundred(seed)
    world.run(24)
    assert all(in_time(stream.between(FOUND_OUT)) >= 0.999 for stream in usual)
    started = [sum(12 < r.started < 24 for r in stream.requests) for stream in slow]
    assert min(started) >= 10
    assert sum(12 < at < 24 for at in world.exchanges) < 50 * sum(started)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("workers", [4, 24])
def test_each_worker_keeps_to_its_share_while_redis_is_away(seed, workers):
    usual, slow = innocents(), reports()
    world = World(seed, [*usual, *slow], workers=workers, slots=16)
    world.later(8, setattr, world, "redis", False)
    world.run(24)
    assert all(in_time(stream.between(FOUND_OUT)) >= 0.99 for stream in usual)
    assert all(any(12 < r.started < 24 for r in stream.requests) for stream in slow)


@pytest.mark.parametrize("seed", range(3))
def test_a_stall_behind_a_pooler_cancels_nothing(seed):
    usual, slow = innocents(), reports(rate=1, sleep=1, start=0)
    world = World(seed, [*usual, *slow], workers=4, slots=30)
    world.later(6, world.database.lock, None, 2.5)
    world.run(ENDS)
    assert not any(request.refusal for stream in (*usual, *slow) for request in stream.requests)
    assert all(in_time(stream.between(10.5)) == 1 for stream in usual)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tier", [NORMAL, PROTECTED])
def test_a_pooler_with_room_holds_nobody_back(seed, tier):
    usual, slow = innocents(), reports(tier, rate=20, sleep=0.3)
    World(seed, [*usual, *slow], workers=8, slots=100).run(ENDS)
    requests = [request for stream in slow for request in stream.requests]
    assert served(requests, math.inf) == len(requests)
    assert max(request.started - request.came for request in requests) < 0.6


def test_calm_traffic_sends_nothing_to_redis():
    world = World(0, innocents(), workers=6, slots=12).run(ENDS)
    assert not [at for at in world.exchanges if at > 2]


@pytest.mark.parametrize("seed", range(3))
def test_workers_that_run_one_task_at_a_time_yield_to_web_traffic(seed):
    """Their queue is in a broker, and they delay the web's statements only by milliseconds."""
    usual = innocents()
    for stream in usual:
        stream.workers = slice(1)
    tasks = [
        Stream("task", BACKGROUND, 0, cpu=0.2, clients=1, start=FAULT, workers=slice(n, n + 1))
        for n in range(1, 17)
    ]
    World(seed, [*usual, *tasks], workers=17, cores=1).run(24)
    cheap = usual[1]
    spans = (FAULT + 0.5, FAULT + 1.5), (FOUND_OUT,)
    unchecked, later = (median(r.took for r in cheap.between(*span)) for span in spans)
    assert later < 0.8 * unchecked
    assert all(served(stream.between(FOUND_OUT), math.inf) for stream in tasks)
