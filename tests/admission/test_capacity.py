"""The budget, for costly work that slows the whole database down while the pool has room."""

import itertools
import math

from tests.admission.bench import Bench


def strain(delay, seconds=8, *, pooled=False):
    """Keep slow requests coming, while pings take `delay` of the number that are running."""
    bench, steps = Bench(40), itertools.count()
    bench.gate.demand.behind_pooler = pooled
    lane = bench.lane("report")

    def step():
        bench.gate.sample("ping", 0.001 + delay(lane.held, bench.now))
        if bench.now > 1 and next(steps) % 4 == 0:
            bench.ask(lane, lasts=1, executing=True)

    bench.run(seconds, step)
    return bench


def test_it_is_cut_until_cheap_statements_are_prompt():
    bench = strain(lambda held, _: 0.01 * held, 12)
    assert 2 <= bench.gate.budget <= 6
    assert len(bench.gate.running) <= bench.gate.budget


def test_it_returns_to_the_full_pool_without_evidence():
    bench = strain(lambda held, _: 0.01 * held)
    bench.run(30)
    assert bench.budgets[-1] == math.inf


def test_a_cut_that_does_not_help_is_undone():
    assert strain(lambda _, now: 0.1 * (now > 3)).budgets[1:] == [math.inf]


def test_a_delay_that_is_small_or_brief_cuts_nothing():
    assert not strain(lambda _, now: 0.04 * (now > 3)).budgets
    assert not strain(lambda _, now: 1.0 * (now % 2 < 0.2)).budgets


def test_a_poolers_queue_is_reported_but_cuts_nothing():
    bench = strain(lambda held, now: 0.02 * held * (now > 3), pooled=True)
    assert bench.gate.delayed
    assert not bench.budgets
    assert not bench.gate.wants_sample


def test_the_fleets_share_limits_only_costly_work():
    bench = Bench()
    slow, quick = bench.lane("slow", usual=1), bench.lane("quick", usual=0.01)
    bench.gate.share = 2
    bench.fill(slow, 4), bench.fill(quick, 4)
    assert (slow.held, quick.held) == (2, 4)
