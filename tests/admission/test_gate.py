"""What the gate promises, whatever the load."""

import itertools

import pytest

from dbguard._admission.forecast import MOST_KEYS
from dbguard._admission.hold import BATCH, Hold
from dbguard._core.context import BodyField
from dbguard._core.policy import LONGEST_QUEUE, Tier
from tests.admission.bench import Bench, stages


@pytest.fixture
def bench():
    return Bench(5, reserve=1)


@pytest.mark.parametrize("fixed", [True, False])
def test_only_the_default_reserve_is_lent(bench, fixed):
    bench.gate.reserve_is_fixed = fixed
    quick, report = bench.lane("quick", usual=0.01), bench.lane("report", usual=2)
    bench.fill(report, 4)
    hold = bench.ask(quick)
    bench.run(0.1)
    assert hold.stage == ("waiting" if fixed else "running")


def test_the_reserve_is_not_lent_while_nothing_is_expected_back(bench):
    bench.fill(bench.lane("report", usual=2), 5)
    bench.run(1)
    assert bench.ask(bench.lane("order", Tier.CRITICAL)).stage == "running"


def test_critical_work_may_have_every_connection(bench):
    assert stages(bench.fill(bench.lane("order", Tier.CRITICAL, 0.01), 5)) == ["running"] * 5


@pytest.mark.parametrize("tier", [Tier.NORMAL, Tier.CRITICAL])
def test_requests_that_each_need_two_connections_leave_one_for_that(bench, tier):
    lane = bench.lane("route", tier)
    for _ in range(2):  # At first nothing is known of the route, and then it is known to do this.
        firsts = bench.fill(lane, 8)
        while running := [hold for hold in firsts if hold.stage == "running"]:
            second = bench.ask(lane, running[0].owner)
            bench.run(0.01)
            assert second.stage == "running"
            bench.release(second), bench.release(running[0])
        assert set(stages(firsts)) == {"ended"}


def test_a_lane_that_is_untried_leaves_the_last_shared_connection(bench):
    assert stages(bench.fill(bench.lane("new"), 4)) == ["running"] * 3 + ["waiting"]
    assert bench.ask(bench.lane("other")).stage == "running"


@pytest.mark.parametrize("capacity", [1, 2])
@pytest.mark.parametrize("tier", Tier)
def test_every_tier_is_served_by_a_tiny_pool(capacity, tier):
    bench = Bench(capacity, reserve=1)
    assert bench.ask(bench.lane("route", tier)).stage == "running"


def test_critical_work_goes_first_then_work_under_way_and_unknown_keys_last():
    bench = Bench(1)
    holder, lane = bench.ask(bench.lane("holder")), bench.lane("route")
    waiters = [
        bench.ask(bench.lane("absent", unknown_keys=True)),
        bench.ask(lane),
        bench.ask(lane, underway=True),
        bench.ask(bench.lane("order", Tier.CRITICAL)),
    ]
    for expected in reversed(waiters):
        bench.release(holder)
        assert list(bench.gate.running) == [expected]
        holder = expected


@pytest.mark.parametrize(
    ("tier", "declared", "fields", "seconds"),
    [
        (Tier.CRITICAL, {}, {}, 5),
        (Tier.NORMAL, {}, {}, 5),
        (Tier.PROTECTED, {}, {}, 2),
        (Tier.PROTECTED, {}, {"has_fallback": True}, 0.1),
        (Tier.PROTECTED, {"wait": 0.5}, {}, 0.5),
        (Tier.PROTECTED, {"wait": 0.5}, {"refusable": False}, 5),
        (Tier.BACKGROUND, {}, {}, 30),
    ],
)
def test_each_tier_waits_its_time(tier, declared, fields, seconds):
    bench = Bench(1, pool_timeout=5)
    bench.ask(bench.lane("holder"))
    waiter = bench.ask(bench.lane("route", tier, **declared), **fields)
    bench.run(seconds - 0.05)
    assert waiter.stage == "waiting"
    bench.run(0.1)
    assert waiter.refusal.reason == "timeout"


def test_a_refusal_names_the_culprit():
    bench = Bench(1, pool_timeout=1)
    bench.ask(bench.lane("GET /chat"))
    waiter = bench.ask(bench.lane("GET /report"))
    bench.run(1.1)
    assert str(waiter.refusal) == (
        'GET /report waited 1.0 s for a connection to "shop": 1 of 1 are held, '
        "1 of them by GET /chat (oldest 1.0 s)."
    )


def test_a_migration_waits_out_an_overload():
    bench = Bench(2, pool_timeout=1)
    route = bench.lane("route")
    bench.run(2, lambda: bench.ask(route, lasts=0.05))
    migration = bench.ask(bench.lane("migration", Tier.BACKGROUND), lasts=1)
    bench.run(2, lambda: bench.ask(route, lasts=0.05))
    bench.run(3)
    assert (migration.stage, migration.refusal) == ("ended", None)


def test_a_waiter_whose_client_has_gone_leaves_the_queue():
    bench = Bench(1)
    _, waiter = bench.fill(bench.lane("route"), 2)
    waiter.gone = True
    bench.run(0.3)
    assert waiter.refusal.reason == "gone"


def test_a_waiter_that_leaves_as_it_is_started_passes_its_connection_on():
    bench = Bench(1)
    holder, first, second = bench.fill(bench.lane("route"), 3)
    bench.release(holder)
    for _ in range(2):
        bench.gate.release(first, bench.now, used=False)
    assert (list(bench.gate.running), first.lane.held) == ([second], 1)


def test_a_second_connection_does_not_deadlock_on_the_lanes_limit(bench):
    lane = bench.lane("route", limit=2)
    seconds = [bench.ask(lane, owner) for owner in (101, 102, 101, 102)][2:]
    bench.run(0.2)
    assert seconds[0].stage == "running"


def test_a_fan_out_is_held_to_the_lanes_limit(bench):
    bench.fill(lane := bench.lane("route", limit=2), 4, owner=101, executing=True)
    bench.run(1)
    assert lane.held == 2


def test_the_reserve_is_lent_to_end_a_deadlock(bench):
    lane = bench.lane("report", usual=2)
    holds = [bench.ask(lane, owner) for owner in [*range(101, 105)] * 2]
    bench.run(0.1)
    assert stages(holds).count("running") == 5


def test_a_failed_tick_leaves_a_plain_pool(bench, monkeypatch):
    monkeypatch.setattr(bench.gate.forecast, "refit", None)
    with pytest.raises(TypeError):
        bench.run(0.1)
    assert stages(bench.fill(bench.lane("new"), 6)) == ["running"] * 5 + ["waiting"]


def test_reads_that_fill_the_pool_for_good_are_cancelled_though_no_more_come():
    bench = Bench(5)
    page, locked = bench.lane("page", usual=0.02), bench.lane("locked", usual=0.02)
    bench.fill(locked, 5, cancellable=True, executing=True)
    bench.run(9, lambda: bench.ask(page, lasts=0.02))
    assert not bench.cancelled
    bench.run(5, lambda: bench.ask(page, lasts=0.02))
    assert {hold.lane for hold in bench.cancelled} == {locked}


def test_memory_and_the_work_of_a_tick_are_bounded(monkeypatch):
    bench, priced = Bench(), []
    lanes = [bench.lane(f"route {n}") for n in range(1000)]
    bench.gate.calm = False
    holds = [bench.ask(lanes[n % 1000], caller=n) for n in range(2 * LONGEST_QUEUE + 100)]
    assert holds[-1].refusal.reason == "full"
    for _ in range(2 * MOST_KEYS):
        bench.release(next(iter(bench.gate.running)))
    appraise = bench.gate.demand.appraise
    monkeypatch.setattr(bench.gate.demand, "appraise", lambda h: (priced.append(h), appraise(h)))
    bench.run(0.03)
    assert len(priced) < 3 * BATCH
    assert len(bench.gate.forecast._keys) == MOST_KEYS


def test_a_caller_who_is_blamed_elsewhere_still_goes_first_with_an_order(bench):
    page, order = bench.lane("page", usual=0.01), bench.lane("order", Tier.CRITICAL, usual=0.01)
    bench.gate.reserve_is_fixed = True
    bench.gate.ask(other := Hold(page, 100, bench.now), bench.now)
    bench.release(other)
    bench.run(0.5, lambda: bench.ask(page, caller="heavy"))
    bench.run(0.1, lambda: bench.ask(page, caller="light", lasts=0.01))
    assert "heavy" in bench.gate.forecast.blamed
    assert bench.ask(order, caller="heavy").stage == "running"


def test_a_hot_row_is_blamed_though_some_of_its_holds_are_quick():
    """A database does not hand a row on in order, so its newest waiters may be served at once."""
    bench, items = Bench(), itertools.count(2)
    orders, seconds = bench.lane("orders"), itertools.cycle([0.03] * 9 + [0.6] * 9)

    def order(item, lasts):
        return bench.ask(orders, lasts=lasts, keys=(BodyField(-item),))

    bench.run(4, lambda: order(next(items), 0.03))
    bench.run(0.4, lambda: order(1, 0.03))
    bench.run(2, lambda: order(1, next(seconds)))
    assert list(bench.gate.forecast.blamed) == [-1]


def test_new_requests_are_in_time_while_a_backlog_drains_whose_clients_give_up():
    bench = Bench(4)
    page = bench.lane("page", usual=0.05)
    bench.run(1, lambda: bench.fill(page, 2, lasts=0.05))
    assert bench.gate.demand.overloaded
    next(iter(bench.gate.waiting)).gone = True
    bench.run(0.8)
    assert (bool(bench.gate.waiting), bench.gate.demand.overloaded) == (True, False)
    retry = bench.ask(page, lasts=0.05)
    bench.run(0.1)
    assert retry.stage != "waiting"
