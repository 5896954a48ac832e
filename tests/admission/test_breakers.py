import pytest

from dbguard._admission.breaker import Breaker
from dbguard._core.policy import Tier
from tests.admission.bench import Bench, stages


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
    for _ in range(5):
        bench.gate.unreachable(bench.now, "down", bench.now)
    return bench


def test_an_open_engine_breaker_refuses_all_but_critical_and_background(down):
    holds = [down.ask(down.lane("route", tier), refusable=True) for tier in Tier]
    assert stages(holds) == ["running", "refused", "refused", "running"]
    assert "Last failure: down" in str(holds[1].refusal)


def test_a_probe_that_ends_without_a_verdict_lets_the_next_request_probe(down):
    down.run(0.3)
    probe, other = down.fill(lane := down.lane("route"), 2)
    assert stages([probe, other]) == ["running", "refused"]
    down.gate.release(probe, down.now, used=False)
    assert down.ask(lane).stage == "running"


def test_refusals_do_not_keep_the_engine_breaker_open(down):
    lane = down.lane("route")
    down.run(0.3, lambda: down.ask(lane))
    (probe,) = down.gate.running
    down.gate.connected(probe, down.now)
    assert down.changes == [("", "open"), ("", "half-open"), ("", "closed")]


@pytest.fixture
def jammed():
    """A gate with a slow lane whose requests keep timing out."""
    bench = Bench(5, pool_timeout=1)
    bench.slow = bench.lane("slow")
    bench.run(1.2, lambda: bench.ask(bench.slow))
    assert bench.changes == [("slow", "open")]
    return bench


def test_costly_work_does_not_queue_at_its_open_breaker(jammed):
    assert jammed.ask(jammed.slow).refusal.reason == "breaker"


def test_other_lanes_do_not_notice(jammed):
    assert jammed.ask(jammed.lane("other")).stage == "running"


def test_heavy_traffic_does_not_keep_a_lane_breaker_open(jammed):
    for hold in [*jammed.gate.running, *jammed.gate.waiting]:
        hold.lasts = 0.01
    jammed.run(3, lambda: jammed.ask(jammed.slow, lasts=0.01))
    assert jammed.changes[1:] == [("slow", "half-open"), ("slow", "closed")]


def test_a_lane_without_traffic_does_not_stay_open(jammed):
    jammed.run(3)
    assert jammed.slow.breaker.closed
