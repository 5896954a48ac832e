"""The budget for slow work, against a database whose delay the test decides."""

import math

import pytest

from dbguard._admission.controller import PERIOD, Controller

MOST = 8


class Loop:
    def __init__(self):
        self.now, self.changes, self.budgets = 0.0, [], []
        self.controller = Controller(0.0, lambda *change: self.changes.append(change))
        self.run(3, lambda _: 0.001, wanted=0)

    def run(self, seconds, ping, wanted=100, orders=lambda _: 0.002, lagging=False):
        """`ping` and `orders` give their seconds for the connections that slow work holds."""
        controller, self.budgets = self.controller, []
        for _ in range(round(seconds / PERIOD)):
            used = int(min(wanted, MOST, controller.budget))
            for _ in range(4):
                controller.pings[self] = self.now
                controller.pinged(self, self.now + ping(used), answered=True)
                controller.sample("orders", orders(used))
            self.now += PERIOD
            controller.review(self.now, used, MOST, pressed=wanted > used, lagging=lagging)
            self.budgets.append(min(MOST, controller.budget))


@pytest.fixture
def loop():
    return Loop()


def calm(_):
    return 0.001


def test_a_calm_database_binds_nobody(loop):
    loop.run(60, calm)
    assert loop.changes == []


@pytest.mark.parametrize("signal", ["ping", "orders"])
def test_slow_work_that_delays_others_is_held_down_for_as_long_as_it_does(loop, signal):
    delays = {"ping": calm, signal: lambda used: 0.002 * used**2}
    loop.run(2, **delays)
    loop.run(300, **delays)
    assert sum(loop.budgets) / len(loop.budgets) < 2.5
    assert min(loop.budgets) == 1
    assert {"ping": "pings take", "orders": "critical SQL takes"}[signal] in loop.changes[0][1]
    loop.run(2, calm, wanted=0)
    assert loop.controller.budget == math.inf


def test_a_cut_that_does_not_help_is_undone_and_not_repeated(loop):
    loop.run(60, lambda _: 0.022)
    assert [budget for budget, _ in loop.changes] == [1, math.inf]
    assert loop.changes[1][1] == "the cut did not shorten the delay"


def test_mild_delay_does_not_touch_work_that_has_no_queue(loop):
    loop.run(20, lambda _: 0.01, wanted=5)
    assert loop.changes == []


def test_a_lagging_process_is_not_taken_for_a_slow_database(loop):
    loop.run(20, lambda _: 0.05, lagging=True)
    assert loop.changes == []
