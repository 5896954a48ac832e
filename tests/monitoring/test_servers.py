"""The diagnosis of what only the server knows: a replica's lag, a read-only primary, locks."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa

from tests.database.servers.test_replicas import fall_behind, kind, pair, shop, write
from tests.servers import PostgreSQL
from tests.support import until

__all__ = ["kind", "pair", "shop"]
pytestmark = [
    pytest.mark.server,
    pytest.mark.parametrize("pair", [PostgreSQL], indirect=True),
    pytest.mark.parametrize("kind", ["tasks"]),
]


def diagnosis(shop):
    return shop.guard.snapshot().diagnosis


async def test_lag_names_the_writer(shop, pair):
    @shop.guard.job("backfill")
    async def backfill():
        await shop.run(write), await shop.run(write)

    await fall_behind(shop, pair[1])
    assert (diagnosis(shop).kind, diagnosis(shop).culprit) == ("lag", "background")
    run = asyncio.create_task(backfill())
    await until(lambda: "It holds back job backfill" in diagnosis(shop).doing)
    found = diagnosis(shop)
    pair[1].replay(True)
    await run
    assert (found.kind, found.culprit) == ("lag", "job backfill")
    assert [remedy.command for remedy in found.remedies] == ["dbguard pause backfill"]
    await until(lambda: diagnosis(shop).kind == "calm")


async def test_a_server_that_refuses_writes(shop, pair, async_engine, new_guard):
    guard = new_guard(engine := async_engine(url=pair[1].url("asyncpg")), name="former")
    with contextlib.suppress(sa.exc.DBAPIError):
        async with engine.connect() as connection:
            await connection.run_sync(write)
    await until(lambda: guard.snapshot().diagnosis.kind == "read-only")


async def test_a_lock_that_a_replica_replays_points_to_the_primary(shop, pair, sync_engine):
    with sync_engine(url=pair[0].url()).connect() as other:
        other.exec_driver_sql("LOCK TABLE prices")
        pair[0].execute("CREATE TABLE flushes_the_log (n int)")
        await until(lambda: pair[1].execute("SELECT 1 FROM pg_locks WHERE mode ~ 'AccessExcl'"))
        read = shop.reader.run
        reads = asyncio.gather(*(read(lambda c: c.exec_driver_sql("TABLE prices")) for _ in "abc"))
        await until(lambda: diagnosis(shop).kind == "lock")
        found = diagnosis(shop)
    await reads
    assert found.advice.startswith("End the transaction that holds the lock on the primary")
    assert found.remedies == []
