"""The ledger is written twice, for Redis and for a file, so both are held to one behaviour."""

import math
import secrets

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dbguard._adapters.ledger_file import FileLedger
from dbguard._core.ledger import BUDGET, ROOM, Ask, Ledger, Shares, Write
from tests.support import until

few = st.integers(0, 4)
names = st.sampled_from([BUDGET, ROOM, "slow GET /a b", "~look"])
writes = st.builds(Write, names, st.sampled_from("1359"), st.sampled_from([0, 60]), st.booleans())
shares = st.builds(
    lambda n, wanted, pooled: Shares(n, n // 2, wanted, pooled, 60), few, few, st.booleans()
)
asks = st.builds(Ask, st.none() | shares, st.tuples() | st.tuples(writes), st.tuples(names))
steps = st.lists(st.tuples(st.sampled_from("abcde"), asks), max_size=25)


@pytest.fixture
def new_ledger(new_guard, store, monkeypatch):
    monkeypatch.setattr("dbguard._core.ledger.STARVED", math.inf)
    monkeypatch.setattr("dbguard._adapters.redis.ledger.STARVED", 1e9)
    components = new_guard(**store)._components
    return lambda: components._ledger(secrets.token_hex(4))


def timeless(reply):
    return reply._replace(notes={name: note[:2] for name, note in reply.notes.items()})


@pytest.mark.real_time
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps=steps)
def test_each_store_agrees_with_the_model(new_ledger, steps):
    ledger, model = new_ledger(), Ledger()
    for worker, ask in steps:
        assert timeless(ledger.exchange(worker, ask)) == timeless(model.exchange(worker, ask, 0))


@given(st.integers(1, 9), st.lists(st.tuples(st.sampled_from("abcde"), few, few), max_size=60))
def test_shares_never_exceed_the_budget(budget, steps):
    ledger, held = Ledger(), dict.fromkeys("abcde", 0)
    ledger.exchange("a", Ask(None, (Write(BUDGET, str(budget), 60),)), 0)
    for worker, ended, wanted in steps:
        now = held[worker] = max(0, held[worker] - ended)
        grant = ledger.exchange(worker, Ask(Shares(now, now, wanted, False, 60)), 0).grant
        held[worker] += grant
        assert grant <= wanted
        assert sum(held.values()) <= budget


@pytest.mark.real_time
async def test_the_shares_of_a_worker_that_says_nothing_return(new_ledger):
    ledger, budget = new_ledger(), (Write(BUDGET, "1", 60),)
    assert ledger.exchange("killed", Ask(Shares(0, 0, 1, False, 0.3), budget)).grant == 1
    wish = Ask(Shares(0, 0, 1, False, 60))
    assert ledger.exchange("other", wish).grant == 0
    await until(lambda: ledger.exchange("other", wish).grant == 1)


@pytest.mark.real_time
async def test_idle_workers_hear_of_a_new_budget(new_ledger):
    ledger = new_ledger()
    ledger.exchange("a", Ask(None))
    before = ledger.news()
    ledger.exchange("a", Ask(None, (Write(BUDGET, "1", 60, announce=True),)))
    await until(lambda: ledger.news() != before)


def test_a_damaged_file_is_an_empty_ledger(job_folder):
    ledger = FileLedger("damaged")
    (job_folder / "damaged.ledger").write_text("[0, {")
    assert ledger.exchange("a", Ask(Shares(0, 0, 2, False, 60))).grant == 2
