"""A busy process serves brief waits in order, and asks who is waiting only when it must."""

import pytest

from dbguard._admission.brief_queue import BRIEF
from dbguard._admission.dispatcher import Dispatcher
from dbguard._core.policy import Tier
from tests.admission.simulation import Request, Stream, World, anyone
from tests.admission.test_outages import one

CRITICAL, NORMAL, PROTECTED, _ = Tier


def crowd(tier=NORMAL, **options):
    return Stream("list", tier, 0, clients=32, cpu=0, sleep=0.004, url=anyone, **options)


@pytest.fixture
def identified(monkeypatch):
    asked, identity = set(), Request.identity
    monkeypatch.setattr(Request, "identity", lambda self: asked.add(self) or identity(self))
    return asked


@pytest.mark.parametrize("tier", [NORMAL, PROTECTED])
def test_brief_waits_are_served_in_order_without_asking_who_waits(identified, tier):
    world = World(1, [lists := crowd(tier)], busy=1).run(3)
    settled = lists.between(1, 2.9)
    assert len(settled) > 2000
    assert identified.isdisjoint(settled)
    assert [each.started for each in settled] == sorted(each.started for each in settled)
    assert not any(each.refusal for each in lists.requests)
    (lane,) = (x for x in world.workers[0].admission.keep_up().lanes.values() if x.sheddable)
    assert sum(lane.holds.counts) == sum(lane.waits.counts) == len(lists.requests)
    assert lane.waits.total + lane.holds.total == pytest.approx(
        sum(each.took for each in lists.requests)
    )


def test_a_process_with_time_to_spare_uses_the_headroom_for_quick_work():
    done = {
        busy: len(World(1, [crowd()], busy=busy).run(3).streams[0].requests) for busy in (0.5, 1)
    }
    assert done[0.5] / done[1] == pytest.approx(10 / 9, abs=0.04)


def test_a_deep_queue_that_moves_is_not_polled(monkeypatch):
    polled, look_after = [], Dispatcher.look_after
    monkeypatch.setattr(Dispatcher, "look_after", lambda *a: polled.append(a[1]) or look_after(*a))
    lists = Stream("list", NORMAL, 0, clients=600, cpu=0, sleep=0.004, url=anyone)
    World(1, [lists], busy=1).run(3)
    assert min(each.took for each in lists.between(1.5, 2.5)) > BRIEF
    assert not [waiter for waiter in polled if waiter.asked > lists.between(1.5)[0].came]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "culprit",
    [
        {"rate": 0, "burst": 40, "sleep": 1, "caller": one},
        {"rate": 60, "sleep": 0.5, "caller": one},
        {"rate": 2000, "cpu": 0, "sleep": 0.006},
    ],
    ids=["a slow burst", "a heavy tenant", "a flood"],
)
@pytest.mark.slow
def test_trouble_that_starts_in_the_queue_spares_other_routes(culprit, seed):
    others = [
        Stream("order", CRITICAL, 30, sleep=0.005, unsafe=True),
        Stream("cheap", NORMAL, 30, sleep=0.003),
    ]
    trouble = Stream("list", NORMAL, start=1.5, url=anyone, **culprit)
    World(seed, [crowd(), trouble, *others], busy=1).run(4)
    assert max(each.took for stream in others for each in stream.between(1)) < 0.25


def test_requests_that_hold_a_connection_do_not_wait_behind_those_that_do_not():
    rates = {
        busy: World(
            1, [crowd(), Stream("list", NORMAL, 50, sleep=0.002, sessions=2)], busy=busy
        ).run(3)
        for busy in (0, 1)
    }
    done = {busy: len(world.streams[0].requests) for busy, world in rates.items()}
    assert done[1] > 0.85 * done[0]
    assert max(each.took for each in rates[1].streams[1].between(1)) < 0.1
