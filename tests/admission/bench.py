"""A gate on a clock that moves only when told to."""

from dbguard._admission.gate import Gate
from dbguard._admission.lane import Waiter
from dbguard._core.context import OUTSIDE
from dbguard._core.policy import LaneSpec, Tier


class Bench:
    def __init__(self, capacity=10, reserve=2, pool_timeout=30.0):
        self.now = 1000.0
        self.changes, self.waiters, self.chosen = [], [], []
        self.gate = Gate("shop", capacity, pool_timeout, self.now, self)
        self.gate.divide(reserve, True, 1, self.now)
        self.cancel = self.chosen.append
        self._owners = 0

    def breaker_changed(self, lane, state, _):
        self.changes.append((lane, state))

    def ping(self):
        pass

    def wake_fleet(self):
        pass

    def processor_time(self):
        return 0.0

    def budget_changed(self, *_):
        pass

    def lane(self, name, tier=Tier.NORMAL, **options):
        options.setdefault("has_fallback", tier is Tier.PROTECTED)
        return self.gate.lane(LaneSpec(name, tier, **options))

    def waiter(self, lane, owner=None, taker=0, wake=lambda: True, **options):
        self._owners += 1
        options.setdefault("sheddable", lane.sheddable and not options.get("must_finish"))
        owner = owner or -self._owners
        return Waiter(lane, owner, taker, self.now, self.now, wake, lambda: OUTSIDE, **options)

    def ask(self, lane, *arguments, **options):
        waiter = self.waiter(lane, *arguments, **options)
        waiter.permit = self.gate.take(lane.spec, waiter.owner, waiter.task_id, self.now)
        if waiter.permit is not None:
            waiter.permit.caller, waiter.permit.url = waiter.caller or None, waiter.url
        else:
            self.gate.ask(waiter, self.now)
            if self.gate.review(waiter, self.now) is not None:
                self.waiters.append(waiter)
        return waiter

    def fill(self, lane, **options):
        """Takes all that the lane can have at once."""
        waiters = []
        while self.gate.has_room(self.waiter(lane, **options), self.now):
            waiters.append(self.ask(lane, **options))
        return waiters

    def release(self, waiter):
        self.gate.release(waiter.permit, self.now)

    def advance(self, seconds, step=0.01):
        for _ in range(round(seconds / step)):
            self.now += step
            self.gate.tick(self.now)
            self.waiters = [w for w in self.waiters if self.gate.review(w, self.now) is not None]
