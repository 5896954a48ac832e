"""`Overloaded` never leaves the outermost lane after a commit, since it invites another try."""

import asyncio

import pytest

from dbguard import Overloaded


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
