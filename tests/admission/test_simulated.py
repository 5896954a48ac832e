"""Generated outages and healthy loads, played through the real gate."""

import pytest

from benchmarks.generator import FAULTS, LOADS, healthy, outage
from tests.admission.simulation import Bare, Guarded

LEAST_IN_TIME = {"brownout": 55, "retry-storm": 85, "poison-query": 80, "lock-queue": 80}
# The first holds of these may fill the pool for seconds, and cannot be taken back.
LEAST_IN_TIME |= dict.fromkeys(("slow-route", "idle-route", "slow-calls"), 85)
"""Floors for a single seed, in percent. Other outages have 90."""


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize("fault", FAULTS)
def test_innocent_work_goes_on(fault, seed):
    score = Guarded(outage(seed, [fault])).run()
    assert score.ordinary >= LEAST_IN_TIME.get(fault, 90)
    assert score.orders >= 99


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize("load", LOADS)
def test_a_load_that_the_bare_pool_serves_is_served(load, seed):
    case = healthy(seed, load)
    assert Guarded(case).run().unanswered <= Bare(case).run().unanswered


@pytest.mark.parametrize("seed", range(200, 300))
def test_no_app_is_refused_or_cancelled_at_up_to_nine_tenths_of_its_pool(seed):
    assert not Guarded(healthy(seed)).run().unanswered
