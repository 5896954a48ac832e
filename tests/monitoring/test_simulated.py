"""The diagnosis of generated outages and healthy loads, in simulated time."""

from collections import Counter

import pytest

from benchmarks.generator import FAULTS, healthy, outage
from tests.monitoring.simulation import Enforced, Observed, judged

both_modes = pytest.mark.parametrize("mode", [Enforced, Observed])
QUICK = ("heavy-tenant", "slow-calls", "hot-row", "lock-queue", "brownout")


@both_modes
@pytest.mark.parametrize(
    "fault", [x if x in QUICK else pytest.param(x, marks=pytest.mark.sweep) for x in FAULTS]
)
def test_the_true_cause_is_named_and_stands(fault, mode):
    readings = list(judged(mode(outage(2, [fault]), until=9).play()))
    assert Counter(mark for _, _, mark in readings) == {"right": 9}
    # Of six routes that are all to blame, one gives way to another that asks for far more.
    most = 2 if fault == "changed-plan" else 1
    assert len({(found.kind, found.culprit) for _, found, _ in readings}) <= most


@both_modes
@pytest.mark.parametrize("load", ["uneven", "main-caller", "burst", "exports"])
def test_a_healthy_load_is_calm(load, mode):
    assert {found.kind for _, found in mode(healthy(2, load), until=9).play().readings} == {"calm"}


def test_observing_estimates_what_enforcing_holds_back():
    def held_back(mode):
        counts = mode(outage(2, ["heavy-tenant"]), until=12).play().counts.items()
        return sum(
            n for x, n in counts if x.what == "held_back" and x.blamed == ("caller", "tenant")
        )

    assert held_back(Observed) == pytest.approx(held_back(Enforced), rel=0.2)
