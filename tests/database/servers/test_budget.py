"""Several guards behind one PgBouncer, each standing for a worker."""

import asyncio
import math

import pytest

from dbguard._core.tags import digest
from dbguard._database.identity import identity_of
from dbguard._database.quota import Claim
from tests.database.servers.test_deadlines import route
from tests.servers import PgBouncer
from tests.support import ONE, gate_of, until

pytestmark = [pytest.mark.server, pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])]
STUCK = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"


@pytest.mark.parametrize("level", [None, "AUTOCOMMIT"])
async def test_slow_work_of_many_workers_leaves_places_and_takes_turns(
    open_shop, pgbouncer, postgresql, sync_engine, store, driver, level
):
    """Nobody could cancel it, since it is no request's."""
    options = {"connect_args": PgBouncer.connect_args(driver), "guard": store}
    options["isolation_level"] = None if driver == "asyncpg" else level
    url = pgbouncer(9).url(driver)
    web, *workers = (open_shop(url, size=8, **options) for _ in range(4))
    route(web, "/orders", lambda c: c.exec_driver_sql("SELECT 1").scalar(), web.guard.critical())

    def task(connection):
        return connection.exec_driver_sql("SELECT pg_advisory_xact_lock_shared(7), 1").one()[1]

    with sync_engine(url=postgresql.url()).begin() as blocker:
        blocker.exec_driver_sql("SELECT pg_advisory_xact_lock(7)")
        tasks = asyncio.gather(*(shop.run(task) for shop in workers for _ in range(6)))
        await until(lambda: blocker.exec_driver_sql(STUCK).scalar() >= 5)
        for _ in range(50):
            assert (await web.get("/orders")).json() == 1
        assert blocker.exec_driver_sql(STUCK).scalar() < 9
        assert workers[0].guard.snapshot().engines[0].budget < 9
    assert await tasks == [1] * 18


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_a_low_budget_ends_with_redis(open_shop, postgresql, redis_server, driver, fault):
    url = f"{redis_server.url()}?socket_timeout=1"
    shop = open_shop(postgresql.url(driver), guard={"redis": url})
    store, gate = shop.guard._components.store, gate_of(shop.engine)

    async def until_budget_is(budget):
        async with asyncio.timeout(30):
            while shop.guard.snapshot().engines[0].budget != budget:
                await shop.run(lambda connection: connection.scalar(ONE))
                await asyncio.sleep(0.02)

    await until_budget_is(None)
    other = type(store)(url, "default", 1, lambda *_: None, str)
    board = f"demand:{digest(identity_of(getattr(shop.engine, 'sync_engine', shop.engine)))}"
    other.post(board, {"worker other": Claim(1, 0, math.inf, 2).encode()}, 600)
    other.append("demand", "").wait()
    other.close()
    await until_budget_is(2)
    getattr(redis_server, fault)()
    try:
        await until_budget_is(None)
    finally:
        if fault == "freeze":
            redis_server.thaw()
    assert (gate.share, gate.others) == (math.inf, 0)
