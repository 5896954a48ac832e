"""How the workers of a fleet deal out the budget for costly work."""

import math

from hypothesis import given
from hypothesis import strategies as st

from dbguard._database.quota import Claim, quota

few = st.integers(0, 5)
demand = st.builds(Claim, few, few, st.sampled_from([1.0, 2.5]), st.sampled_from([3, math.inf]))


@given(st.integers(1, 20), st.dictionaries(st.sampled_from("abcde"), demand))
def test_the_free_places_are_all_dealt_out_and_no_more(budget, claims):
    more = {name: max(0, quota(budget, claims, name) - x.running) for name, x in claims.items()}
    free = max(0, budget - sum(each.running for each in claims.values()))
    assert sum(more.values()) == min(free, sum(each.wanted for each in claims.values()))
    assert all(more[name] <= each.wanted for name, each in claims.items())
    assert all(Claim.decode(each.encode()) == each for each in claims.values())


def test_a_single_place_goes_to_the_worker_that_has_waited_longest():
    claims = {"a": Claim(0, 5, 2, 1), "b": Claim(0, 1, 1, 1), "c": Claim(0, 5, 3, 1)}
    assert [quota(1, claims, name) for name in "abc"] == [0, 1, 0]


def test_a_worker_over_its_fair_part_may_not_replace_its_holds():
    claims = {"a": Claim(4, 5, 1, 4), "b": Claim(0, 5, 2, 4)}
    assert [quota(4, claims, name) for name in "ab"] == [2, 0]
