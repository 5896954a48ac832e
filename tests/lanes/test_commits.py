"""`Overloaded` never leaves the outermost lane after a commit, since it invites another try."""

import asyncio
import pickle

import pytest
from sqlalchemy import exc

from dbguard import Overloaded, testing


@pytest.fixture
def guard(new_guard, engine):
    return new_guard(engine)


@pytest.fixture
def engine(sync_engine):
    with (engine := sync_engine()).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t (n int)")
    return engine


def write(connection):
    connection.exec_driver_sql("INSERT INTO t VALUES (1)")


async def commit_and_fail(engine):
    with engine.begin() as connection:
        write(connection)
    raise Overloaded


def test_the_write_was_made_before_the_lane(guard, engine):
    def commit():
        with guard.lane("commit"):
            connection.commit()
            raise Overloaded

    with engine.connect() as connection:
        write(connection)
        with pytest.raises(RuntimeError, match="committed a write"):
            commit()


async def test_the_refusal_is_in_a_group(guard, engine):
    with pytest.raises(RuntimeError, match="committed a write"):
        async with guard.lane("group"), asyncio.TaskGroup() as tasks:
            tasks.create_task(commit_and_fail(engine))


async def test_the_lane_has_outlived_the_one_around_it(guard, engine):
    @guard.lane("child")
    async def child():
        await asyncio.sleep(1)
        await commit_and_fail(engine)

    async with guard.lane("parent"):
        task = asyncio.create_task(child())
        await asyncio.sleep(0.1)
    with pytest.raises(RuntimeError, match="committed a write"):
        await task


@pytest.mark.parametrize("tier", ["normal", "critical", "background"])
@pytest.mark.parametrize(
    ("reason", "kind"), [("timeout", exc.TimeoutError), ("deadline", exc.OperationalError)]
)
def test_started_work_gets_the_error_that_the_bare_app_would(guard, tier, reason, kind):
    with pytest.raises(kind, match=r"had started.*No luck") as raised, guard.lane("charge", tier):
        raise Overloaded("No luck.", reason)
    assert not isinstance(raised.value, Overloaded)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_protected_lane_that_has_been_seen_to_write_is_refused_before_it_starts(guard, engine):
    charged = []

    @guard.lane("capture", "protected")
    def capture():
        charged.append(1)
        with engine.begin() as connection:
            write(connection)

    capture()
    with testing.exhausted(guard), pytest.raises(Overloaded):
        capture()
    assert charged == [1]
