"""A gate that a test drives by hand."""

import itertools

from dbguard._admission.gate import Gate
from dbguard._admission.hold import Hold
from dbguard._core.policy import LaneSpec, Tier


class Bench:
    """Also the gate's `Effects`."""

    def __init__(self, capacity=10, reserve=0, pool_timeout=30.0):
        self.now, self.cancelled, self.changes, self.budgets = 0.0, [], [], []
        self.gate = Gate("shop", capacity, pool_timeout, self)
        self.gate.reserve = reserve
        self.gate.tick(self.now)
        self._owners = itertools.count(1)

    def lane(self, name, tier=Tier.NORMAL, usual=None, **declared):
        """With `usual`, the lane has a record of holds of that many seconds."""
        lane = self.gate.lane(LaneSpec(name, tier, **declared))
        for _ in range(8 if usual else 0):
            hold = self.ask(lane)
            self.run(usual)
            self.release(hold)
        self.run(1 if usual else 0)
        return lane

    def ask(self, lane, owner=None, lasts=None, **fields):
        """A hold that `lasts` some seconds ends by itself."""
        hold = Hold(lane, owner or next(self._owners), self.now)
        hold.nested = any(each.owner == hold.owner for each in self.gate.running)
        vars(hold).update({"refusable": lane.spec.sheddable, "lasts": lasts, **fields})
        if not self.gate.take(hold):
            self.gate.ask(hold, self.now)
        return hold

    def fill(self, lane, count, **fields):
        return [self.ask(lane, **fields) for _ in range(count)]

    def release(self, hold):
        self.gate.release(hold, self.now)

    def run(self, seconds, each_step=lambda: None):
        for _ in range(round(100 * seconds)):
            self.now += 0.01
            for hold in list(self.gate.running):
                if hold.refusal or (hold.lasts and self.now >= hold.started + hold.lasts):
                    self.release(hold)
            self.gate.tick(self.now)
            each_step()

    def identify(self, hold):
        pass

    def wake(self, hold):
        pass

    def cancel(self, hold):
        self.cancelled.append(hold)

    def breaker_changed(self, lane, state, cause):
        self.changes.append((lane, state))

    def budget_changed(self, budget, reason):
        self.budgets.append(budget)


def stages(holds):
    return [hold.stage for hold in holds]
