"""Who gets a connection and who is refused, on an injected clock."""

import pytest

from dbguard._core.policy import LONGEST_QUEUE, Tier
from tests.admission.bench import Bench


@pytest.fixture
def bench():
    return Bench()


def full(bench):
    """Two lanes that between them hold every shared connection."""
    return bench.fill(bench.lane("hog")) + bench.fill(bench.lane("other hog"))


def test_a_reserve_that_the_user_set_is_never_lent(bench):
    assert len(full(bench)) == 8
    assert bench.ask(bench.lane("late")).permit is None
    assert len(bench.fill(bench.lane("orders", Tier.CRITICAL))) == 2


def everything(bench):
    return [
        x for name in ("orders", "payments") for x in bench.fill(bench.lane(name, Tier.CRITICAL))
    ]


def test_critical_work_may_have_every_connection(bench):
    assert len(everything(bench)) == 10


def test_a_lane_that_holds_one_leaves_the_last_shared_connection(bench):
    assert len(bench.fill(bench.lane("greedy"))) == 7
    assert bench.ask(bench.lane("cheap")).permit


def test_slow_lanes_share_by_connection_time(bench):
    holds = {bench.lane("long"): 1.0, bench.lane("short"): 0.25}
    asked = [bench.ask(lane) for _ in range(400) for lane in holds]
    for _ in range(400):
        bench.advance(0.05, step=0.05)
        for permit in list(bench.gate.scheduler.permits):
            if bench.now - permit.since >= holds[permit.lane]:
                bench.gate.release(permit, bench.now)
    long, short = (sum(holds[x] for w in asked if w.permit and w.lane is x) for x in holds)
    assert 0.75 < long / short < 1.33


def test_callers_share_their_route_by_connection_time(bench):
    lane, holds = bench.lane("search"), {1: 1.0, 2: 0.25}
    asked = [bench.ask(lane, caller=caller) for _ in range(400) for caller in holds]
    for _ in range(200):
        bench.advance(0.05, step=0.05)
        for permit in list(bench.gate.scheduler.permits):
            if bench.now - permit.since >= holds[permit.caller]:
                bench.gate.release(permit, bench.now)
    long, short = (sum(holds[x] for w in asked if w.permit and w.caller == x) for x in holds)
    assert 0.7 < long / short < 1.4


@pytest.mark.parametrize(
    ("culprit", "other"), [({"caller": 1}, {"caller": 2}), ({"url": -1}, {"url": -2})]
)
def test_one_caller_or_url_does_not_taint_its_route(bench, culprit, other):
    lane = bench.lane("search")
    bench.fill(lane, **culprit)
    bench.advance(0.5)
    assert not bench.ask(lane, **culprit).permit
    assert bench.ask(lane, **other).permit


def test_slow_routes_together_leave_one_connection(bench):
    lanes = [bench.lane(f"report {n}") for n in range(12)]
    for lane in 2 * lanes:
        waiter = bench.ask(lane)
        bench.advance(0.3)
        bench.release(waiter)
    assert sum(len(bench.fill(lane)) for lane in lanes) == 7
    assert bench.ask(bench.lane("cheap")).permit


@pytest.mark.parametrize(("hold", "most"), [(0.01, 8), (0.2, 7)])
def test_the_last_one_is_lent_only_while_all_holds_are_short(bench, hold, most):
    lane = bench.lane("busy")
    holders = bench.fill(lane)
    bench.ask(lane), bench.ask(lane), bench.ask(lane)
    bench.now += hold
    bench.release(holders[0])
    assert lane.held == most
    bench.now += 0.2
    bench.release(holders[1])
    assert lane.held == 7


def test_critical_work_goes_first_then_quick_work_then_suspects(bench):
    report = bench.lane("report")
    holders = bench.fill(report)
    bench.advance(0.2)
    bench.release(holders.pop())
    holders += bench.fill(report) + bench.fill(bench.lane("other")) + everything(bench)
    lanes = [bench.lane("checkout", Tier.CRITICAL), bench.lane("cheap"), report]
    waiters, order = [bench.ask(lane) for lane in reversed(lanes)], []
    for holder in holders:
        bench.release(holder)
        order += [w.lane for w in waiters if w.permit and w.lane not in order]
    assert order == lanes


def test_background_work_is_not_starved(bench):
    holder = full(bench)[-1]
    migration = bench.ask(bench.lane("migration", Tier.BACKGROUND))
    for turn in range(40):
        rival = bench.ask(bench.lane(f"route {turn}"))
        bench.advance(0.05)
        bench.release(holder)
        if migration.permit:
            return
        holder = rival
    pytest.fail("the migration never ran")


def test_a_migration_waits_out_a_long_overload(bench):
    lane = bench.lane("migration", Tier.BACKGROUND)
    ahead, busy = bench.fill(lane), bench.lane("busy")
    migration = bench.ask(lane)
    for _ in range(60):
        bench.release(bench.ask(busy))
        bench.advance(10, step=1)
    assert migration.refusal is None
    bench.release(ahead[0])
    assert migration.permit


def test_background_work_gives_up_on_a_pool_that_has_leaked_away(bench):
    full(bench)
    waiter = bench.ask(bench.lane("script", Tier.BACKGROUND))
    bench.advance(31, step=1)
    assert waiter.refusal.reason == "timeout"


@pytest.mark.parametrize(
    ("tier", "wait", "seconds"),
    [
        (Tier.PROTECTED, None, 0.1),
        (Tier.PROTECTED, 0.5, 0.5),
        (Tier.NORMAL, None, 30),
        (Tier.CRITICAL, None, 30),
    ],
)
def test_each_tier_waits_its_time(bench, tier, wait, seconds):
    everything(bench)
    waiter = bench.ask(bench.lane("route", tier, wait=wait))
    bench.advance(seconds - 0.02)
    assert waiter.refusal is None
    bench.advance(0.04)
    assert waiter.refusal.reason == "timeout"


def test_a_refusal_names_the_culprit(bench):
    full(bench)
    waiter = bench.ask(bench.lane("GET /report"))
    bench.advance(30, step=0.5)
    assert str(waiter.refusal) == (
        'GET /report waited 30.0 s for a connection to "shop": 8 of 8 shared connections are held; '
        "hog holds 7 (oldest 30.0 s)."
    )


def serve(bench, lane, arrivals, hold, seconds):
    """Runs `lane` in steps of 5 ms, with `arrivals(step)` new requests in each."""
    asked, running = [], []
    for step in range(round(seconds / 0.005)):
        fresh = [bench.ask(lane) for _ in range(arrivals(step))]
        asked += fresh
        running += fresh
        bench.advance(0.005, step=0.005)
        for waiter in [w for w in running if w.permit and bench.now - w.permit.granted >= hold]:
            bench.release(waiter)
        running = [
            w
            for w in running
            if not w.refusal and (not w.permit or w.permit in bench.gate.scheduler.permits)
        ]
    return asked


@pytest.mark.parametrize("tier", [Tier.NORMAL, Tier.PROTECTED])
@pytest.mark.parametrize("hold", [0.005, 0.04])
@pytest.mark.slow
def test_a_burst_that_drains_is_not_refused_even_just_after_boot(bench, tier, hold):
    lane = bench.lane("burst", tier)
    asked = serve(bench, lane, lambda step: 500 if step == 0 else 0, hold, 4)
    assert all(waiter.permit for waiter in asked)


def test_a_lasting_flood_of_quick_queries_is_shed(bench):
    lane = bench.lane("flood", Tier.PROTECTED)
    asked = serve(bench, lane, lambda _: 2, 0.04, 8)
    late = [w for w in asked[-600:] if w.permit and w.permit.granted - w.since > 0.15]
    assert not late
    assert sum(bool(waiter.permit) for waiter in asked[-400:]) > 100


def test_a_lagging_process_is_not_taken_for_a_slow_database(bench):
    lane = bench.lane("page", Tier.PROTECTED)
    bench.fill(lane)
    waiter = bench.ask(lane)
    bench.now += 0.3
    bench.gate.lag.woke(0.25, bench.now)
    bench.advance(0.05)
    assert waiter.refusal is None
    bench.advance(0.5)
    assert waiter.refusal


def test_a_queue_is_bounded(bench):
    lane = bench.lane("tasks", Tier.BACKGROUND)
    bench.fill(lane)
    waiters = [bench.ask(lane) for _ in range(LONGEST_QUEUE + 1)]
    assert [w.refusal.reason for w in waiters if w.refusal] == ["full"]


def test_a_second_connection_does_not_deadlock_on_the_lanes_limit(bench):
    lane = bench.lane("nested", limit=2)
    bench.ask(lane, owner=1)
    bench.ask(lane, owner=2)
    first = bench.ask(lane, owner=1)
    assert not first.permit  # The other holder may yet return its own.
    second = bench.ask(lane, owner=2)
    assert (bool(first.permit), bool(second.permit)) == (True, False)


def test_more_connections_do_not_get_round_the_reserve(bench):
    lane = bench.lane("nested", limit=1)
    assert sum(bool(bench.ask(lane, owner=1).permit) for _ in range(10)) == 8


def test_a_fan_out_is_held_to_the_lanes_limit(bench):
    lane = bench.lane("gather", limit=3)
    assert sum(bool(bench.ask(lane, owner=1, taker=n).permit) for n in range(1, 20)) == 3


def test_a_request_that_has_committed_goes_first_and_is_not_shed(bench):
    lane = bench.lane("write", Tier.PROTECTED)
    holders = bench.fill(lane)
    refresh = bench.ask(lane, must_finish=True)
    others = [bench.ask(lane) for _ in range(10)]
    bench.advance(5)
    assert all(waiter.refusal for waiter in others)
    assert not lane.breaker.closed
    again = bench.ask(lane, must_finish=True)
    bench.release(holders[0])
    assert refresh.permit
    assert again.refusal is None


def test_a_waiter_cancelled_as_it_is_granted_returns_the_permit(bench):
    holders, lane = full(bench), bench.lane("route")
    cancelled, behind = bench.ask(lane), bench.ask(lane)
    bench.release(holders[0])
    assert cancelled.permit
    bench.gate.withdraw(cancelled, bench.now)
    assert behind.permit
    assert lane.held == 1


def test_a_waiter_granted_at_its_deadline_keeps_the_permit(bench):
    holders = full(bench)
    waiter = bench.ask(bench.lane("route"))
    bench.now += 60
    bench.release(holders[0])
    assert bench.gate.review(waiter, bench.now) is None
    assert waiter.permit
    assert waiter.refusal is None


def test_a_waiter_whose_loop_is_gone_does_not_swallow_a_permit(bench):
    holders, lane = full(bench), bench.lane("route")
    bench.ask(lane, wake=lambda: False)
    behind = bench.ask(lane)
    bench.release(holders[0])
    assert behind.permit
    assert lane.held == 1


@pytest.mark.parametrize(("capacity", "reserve"), [(1, 0), (2, 1), (3, 1)])
def test_every_tier_is_served_by_a_tiny_pool(capacity, reserve):
    bench = Bench(capacity, reserve)
    for tier in Tier:
        waiter = bench.ask(bench.lane(tier.value, tier))
        assert waiter.permit
        bench.release(waiter)


def test_a_burst_over_many_routes_does_not_shed_the_protected_ones(bench):
    lanes = [bench.lane(f"{n}", Tier.NORMAL if n % 5 else Tier.PROTECTED) for n in range(25)]
    asked = [bench.ask(lane) for _ in range(20) for lane in lanes]
    for _ in range(200):
        bench.advance(0.005, step=0.005)
        for permit in list(bench.gate.scheduler.permits):
            bench.gate.release(permit, bench.now)
    assert all(waiter.permit for waiter in asked)


@pytest.mark.parametrize(("waiters", "served"), [(5, 0), (100, -1)])
def test_a_hopeless_queue_of_slow_work_is_served_from_its_end(bench, waiters, served):
    lane = bench.lane("report")
    holders = bench.fill(lane)
    queue = [bench.ask(lane) for _ in range(waiters)]
    bench.advance(1.5)
    bench.release(holders[0])
    assert [waiter for waiter in queue if waiter.permit] == [queue[served]]


def test_a_hold_that_only_a_passing_delay_excuses_lets_no_slow_queue_in(bench):
    lane = bench.lane("report")
    first = bench.fill(lane)
    queued = [bench.ask(lane) for _ in range(30)]
    bench.advance(0.5)
    for waiter in first:
        bench.release(waiter)
    bench.gate.lag.woke(0.2, bench.now)
    bench.advance(0.15)
    holders = [waiter for waiter in queued if waiter.permit]
    bench.release(holders[0])
    assert not holders[0].permit.slow
    assert len({permit.rank for permit in lane.permits} | {holders[0].rank}) == 1


def test_a_moment_of_lag_does_not_put_a_busy_lane_ahead_of_a_quiet_one():
    bench = Bench(capacity=6, reserve=0)
    busy, quiet = bench.lane("busy"), bench.lane("quiet")
    bench.release(bench.ask(busy))
    queue = [bench.ask(busy) for _ in range(300)]

    def turn():
        bench.now += 0.002
        bench.release(queue.pop(0))

    bench.gate.lag.woke(0.2, bench.now)
    for _ in range(15):
        turn()
    newcomer = bench.ask(quiet)
    for _ in range(20):
        turn()
    assert newcomer.permit is not None
