"""Breakers, alone and at a gate, on an injected clock."""

import pytest

from dbguard import Overloaded
from dbguard._admission.breaker import Breaker
from dbguard._core.policy import Tier
from tests.admission.bench import Bench

DOWN = Overloaded("down", "unreachable")


@pytest.fixture
def states():
    return []


@pytest.fixture
def breaker(states):
    return Breaker(1.0, lambda state, _: states.append(state))


def trip(breaker, now=0.0):
    for _ in range(5):
        breaker.failed(now, now, "down")


def test_it_judges_a_rate_and_works_at_two_requests_a_second(breaker):
    for tick in range(8):
        now = tick / 2
        breaker.succeeded(now, now) if tick % 5 == 4 else breaker.failed(now, now, "down")
    assert breaker.state == "open"


@pytest.mark.parametrize(("gap", "successes"), [(0.01, 3), (3, 0)])
def test_a_low_rate_or_scattered_failures_do_not_trip_it(breaker, gap, successes):
    for tick in range(1000):
        breaker.failed(tick * gap, tick * gap, "down")
        for _ in range(successes):
            breaker.succeeded(tick * gap, tick * gap)
    assert breaker.closed


def test_results_from_before_a_change_count_as_nothing(breaker, states):
    trip(breaker, 1)
    breaker.failed(0.5, 1.1, "late")
    assert breaker.start_probe(1, 2)
    breaker.succeeded(0.5, 2)
    breaker.failed(0.5, 2, "late")
    breaker.succeeded(2, 2.1)
    for _ in range(20):
        breaker.failed(0.5, 2.2, "late")
    assert states == ["open", "half-open", "closed"]


def test_one_probe_at_a_time_until_its_deadline(breaker):
    trip(breaker)
    assert [breaker.start_probe(1, now) for now in (0.1, 0.3, 0.4, 1.2, 1.4)] == [0, 1, 0, 0, 1]


def test_back_off_grows_only_while_probes_fail(breaker):
    def pause(since):
        step = next(n for n in range(1, 99) if breaker.start_probe(1, since + n / 8))
        return step / 8

    trip(breaker, now := 0)
    pauses = []
    for _ in range(4):
        pauses.append(pause(now))
        breaker.failed(now := now + pauses[-1], now, "down")
    breaker.succeeded(now := now + pause(now), now)
    trip(breaker, now)
    assert [*pauses, pause(now)] == [0.25, 0.5, 1, 1, 0.25]


@pytest.fixture
def down():
    """A gate whose database is unreachable."""
    bench = Bench()
    bench.route = bench.lane("route")
    for _ in range(5):
        bench.gate.unused(bench.ask(bench.route).permit, bench.now, DOWN)
    return bench


def test_an_open_engine_breaker_refuses_all_but_critical_and_background(down):
    refused = [tier for tier in Tier if down.ask(down.lane(tier.value, tier)).refusal]
    assert refused == [Tier.NORMAL, Tier.PROTECTED]
    refusal = down.ask(down.route).refusal
    assert (refusal.reason, str(refusal)) == (
        "breaker",
        "route met an open breaker. Last failure: down",
    )


def test_a_probe_that_ends_without_a_verdict_lets_the_next_request_probe(down):
    down.advance(0.3)
    probe = down.ask(down.route)
    assert down.ask(down.route).refusal
    down.gate.unused(probe.permit, down.now, None)
    cancelled = down.ask(down.route)
    down.gate.withdraw(cancelled, down.now)
    assert cancelled.permit
    assert down.ask(down.route).permit


def test_refusals_do_not_keep_the_engine_breaker_open(down):
    for _ in range(3000):
        down.now += 0.0001
        if permit := down.ask(down.route).permit:
            down.gate.breaker.succeeded(permit.granted, down.now)
            down.gate.release(permit, down.now)
    assert [state for _, state in down.changes] == ["open", "half-open", "closed"]


@pytest.fixture
def jammed():
    """A lane that holds all it may, and has timed out enough to trip."""
    bench = Bench()
    bench.route = bench.lane("route", Tier.PROTECTED)
    bench.holders = bench.fill(bench.route)
    bench.advance(0.2)
    for _ in range(20):
        bench.ask(bench.route)
    bench.advance(0.11)
    assert bench.changes == [("route", "open")]
    return bench


def test_nobody_queues_at_an_open_lane_breaker_but_its_probe(jammed):
    assert jammed.ask(jammed.route).refusal.reason == "breaker"
    jammed.advance(0.3)
    assert [bool(jammed.ask(jammed.route).refusal) for _ in range(3)] == [False, True, True]


def test_other_lanes_do_not_notice(jammed):
    assert jammed.ask(jammed.lane("cheap")).permit


def test_a_free_permit_is_used_while_the_breaker_is_open(jammed):
    jammed.release(jammed.holders[0])
    assert jammed.ask(jammed.route).permit


def test_heavy_traffic_does_not_keep_a_lane_breaker_open(jammed):
    running = jammed.holders
    for _ in range(60):
        for waiter in running:
            if waiter.permit:
                jammed.release(waiter)
        running = [jammed.ask(jammed.route) for _ in range(20)]
        jammed.advance(0.005, step=0.005)
    assert jammed.changes[-1] == ("route", "closed")


def test_a_lane_without_traffic_does_not_stay_open(jammed):
    jammed.gate.tick(jammed.now + 6)
    assert jammed.route.breaker.closed
