"""Any order of acquire, release, cancel and time-out keeps the gate's books right."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dbguard import Overloaded
from dbguard._admission.lane import Rank
from dbguard._core.policy import Tier
from tests.admission.bench import Bench


class GateMachine(RuleBasedStateMachine):
    bench = None

    @initialize(capacity=st.integers(1, 8), reserve=st.integers(0, 3))
    def start(self, capacity, reserve):
        self.bench = Bench(capacity, min(reserve, capacity - 1), pool_timeout=3.0)
        self.gate = self.bench.gate
        self.lanes = [self.bench.lane(tier.value, tier) for tier in Tier]
        self.lanes.append(self.bench.lane("limited", Tier.PROTECTED, limit=1))
        self.active, self.returned = [], []

    def holders(self):
        return [waiter for waiter in self.active if waiter.permit]

    def waiters(self):
        return [waiter for waiter in self.active if not waiter.permit and not waiter.refusal]

    @rule(
        lane=st.integers(0, 4),
        times=st.integers(1, 6),
        owner=st.sampled_from([None, None, 1, 2]),
        must_finish=st.booleans(),
        caller=st.integers(0, 3),
        url=st.integers(-2, 0),
        can_wait=st.sampled_from([True, True, False]),
    )
    def acquire(self, lane, times, owner, must_finish, caller, url, can_wait):
        options = {"must_finish": must_finish, "caller": caller, "url": url} | (
            {} if can_wait else {"wake": None}
        )
        self.active += [self.bench.ask(self.lanes[lane], owner, **options) for _ in range(times)]

    @precondition(holders)
    @rule(data=st.data(), ending=st.sampled_from(["used", "unreachable", "timeout", "error"]))
    def release(self, data, ending):
        waiter = data.draw(st.sampled_from(self.holders()))
        if ending == "used":
            self.gate.breaker.succeeded(waiter.permit.granted, self.bench.now)
            self.bench.release(waiter)
        else:
            failure = None if ending == "error" else Overloaded("failed", ending)
            self.gate.unused(waiter.permit, self.bench.now, failure)
        self.active.remove(waiter)
        self.returned.append(waiter)

    @precondition(lambda self: self.returned)
    @rule(data=st.data())
    def release_again(self, data):
        self.bench.release(data.draw(st.sampled_from(self.returned)))

    @precondition(lambda self: self.active)
    @rule(data=st.data())
    def cancel(self, data):
        waiter = data.draw(st.sampled_from(self.active))
        self.gate.withdraw(waiter, self.bench.now)
        self.active.remove(waiter)
        self.bench.waiters = [each for each in self.bench.waiters if each is not waiter]

    @rule(seconds=st.sampled_from([0.05, 0.11, 0.3, 1.0, 2.1, 40.0]))
    def let_time_pass(self, seconds):
        self.bench.advance(seconds, step=seconds)

    @invariant()
    def permits_match_their_holders(self):
        assert self.gate.scheduler.permits == {waiter.permit for waiter in self.holders()}
        held = Counter(waiter.lane for waiter in self.holders())
        waiting = Counter(waiter.lane for waiter in self.waiters())
        for lane in self.lanes:
            assert (lane.held, lane.waiting) == (held[lane], waiting[lane])
            assert sum(map(len, lane.flows.values())) == lane.waiting
        scheduler = self.gate.scheduler
        assert scheduler.held == [sum(p.rank is r for p in scheduler.permits) for r in Rank]
        assert sum(scheduler.waiting_by_rank) == scheduler.waiting == len(self.waiters())
        assert 1 <= scheduler.budget <= scheduler.shared

    @invariant()
    def bounds_hold(self):
        """Work that can neither wait nor be shed goes to the pool, as it would unguarded."""
        scheduler = self.gate.scheduler
        bound = [each for each in self.holders() if each.wake or each.sheddable]
        assert len(bound) <= scheduler.capacity >= len(scheduler.permits) - 1
        assert sum(not each.lane.critical for each in bound) <= scheduler.shared

    @invariant()
    def nobody_waits_beside_an_idle_pool(self):
        assert self.gate.scheduler.permits or not self.waiters()

    @invariant()
    def only_sheddable_work_meets_a_breaker(self):
        for waiter in self.active:
            assert not (waiter.permit and waiter.refusal)
            assert not waiter.refusal or waiter.sheddable or waiter.refusal.reason != "breaker"

    def teardown(self):
        if self.bench is not None:
            while holders := self.holders():
                self.bench.release(holders[0])
                self.active.remove(holders[0])
            assert not self.waiters()
            assert self.gate.scheduler.free() == self.gate.scheduler.shared


TestGate = GateMachine.TestCase
TestGate.settings = settings(max_examples=150, stateful_step_count=40)
