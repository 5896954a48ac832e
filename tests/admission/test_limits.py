"""Lane limits, on an injected clock."""

import pytest

from dbguard._admission.lane import Tier
from tests.support import Bench


class World(Bench):
    """Orders arrive 50 times a second, while a slow lane asks for connections."""

    def __init__(self, warm=True):
        super().__init__()
        self.orders = self.lane("orders", Tier.CRITICAL)
        self.slow = self.lane("slow", Tier.PROTECTED, warm=warm)
        self.running, self.asked, self.limits = [], [], []

    def run(self, seconds, order_hold, slow_every=None, slow_hold=1.0):
        for step in range(round(seconds / 0.02)):
            self.running.append((self.ask(self.orders), order_hold()))
            if slow_every and step % round(slow_every / 0.02) == 0:
                self.asked.append(self.ask(self.slow))
                self.running.append((self.asked[-1], slow_hold))
            self.advance(0.02, step=0.02)
            for waiter, hold in list(self.running):
                if waiter.refusal or (waiter.permit and self.now >= waiter.permit.granted + hold):
                    self.running.remove((waiter, hold))
                    if waiter.permit:
                        waiter.permit.since = self.now - hold
                        self.release(waiter)
            self.limits.append(self.slow.limit)


def calm():
    return 0.002


def test_limits_start_low_and_grow_quickly():
    world = World(warm=False)
    world.run(0.1, calm, slow_every=0.02)
    assert world.slow.held == 2
    world.run(0.5, calm, slow_every=0.02)
    assert world.slow.held == 7


def test_a_slow_route_in_calm_traffic_is_not_refused_by_its_first_limit():
    world = World(warm=False)
    world.asked = [world.ask(world.slow) for _ in range(7)]
    world.advance(0.2)
    assert all(waiter.permit for waiter in world.asked)


def test_the_culprit_is_cut_to_one_and_no_further():
    world = World()
    world.run(1, calm)
    world.run(2, lambda: 0.015, slow_every=0.02)
    assert world.slow.limit == min(world.limits) == 1
    world.asked.clear()
    world.run(5, lambda: 0.015, slow_every=0.02)
    assert sum(bool(waiter.permit) for waiter in world.asked) >= 4


def test_limits_recover_within_two_seconds():
    world = World()
    world.run(1, calm)
    world.run(3, lambda: 0.015, slow_every=0.02)
    world.run(2, calm, slow_every=0.02)
    assert world.slow.limit >= 7


def test_slow_does_not_become_the_baseline():
    world = World()
    world.run(1, calm)
    world.run(2, lambda: 0.015, slow_every=0.02)
    world.limits.clear()
    world.run(300, lambda: 0.015, slow_every=0.04)
    assert set(world.limits) == {1}


def test_idle_holding_that_harms_nobody_is_not_cut():
    world = World()
    world.run(5, calm, slow_every=0.02)
    assert world.slow.held == 7


def test_mild_slowness_does_not_touch_a_lane_that_the_pool_can_serve():
    world = World(warm=False)
    world.run(1, calm)
    world.run(10, lambda: 0.008, slow_every=0.2)
    assert not any(waiter.refusal for waiter in world.asked)


def test_severe_slowness_stops_even_a_modest_lane_from_growing():
    world = World(warm=False)
    world.run(1, calm)
    world.run(1, lambda: 0.03)
    world.run(10, lambda: 0.03, slow_every=0.2)
    assert max(world.limits) == 2


@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
def test_each_critical_route_has_its_own_baseline(share):
    world = World()
    dear = world.lane("dear orders", Tier.CRITICAL)
    for waiter in [world.ask(dear) for _ in range(3)]:
        waiter.permit.since -= 0.05
        world.release(waiter)
    world.run(1, calm)
    cheap = world.orders
    for step in range(100):
        world.orders = dear if step % 10 < share * 10 else cheap
        world.run(0.02, lambda: 0.05 if world.orders is dear else 0.002, slow_every=0.02)
    assert min(world.limits) >= 8


def test_one_late_ping_does_not_hold_a_limit_down_for_good():
    world = World(warm=False)
    lane, limits = world.lane("sockets", warm=False), world.gate.limits
    for took, waiter in zip((0.001, 0.1), world.fill(lane), strict=True):
        limits.pings[waiter.permit] = world.now
        world.advance(took, step=took)
        limits.pinged(waiter.permit, world.now)
        world.advance(0.7)
        world.gate.tick(world.now)
    third = world.ask(lane)
    world.advance(1)
    assert third.permit


@pytest.mark.parametrize(("verdicts", "cut"), [(1, False), (2, True)])
def test_pings_that_are_a_little_late_cut_a_lane_only_if_that_lasts(verdicts, cut):
    world = World()
    limits = world.gate.limits
    for _ in range(30):
        world.ask(world.slow)
    for took in [0.0005] + [0.004] * verdicts:
        limits.ping.samples += [(None, took)] * 3
        world.now += 0.21
        world.gate.tick(world.now)
    assert (world.slow.limit < 7) == cut
