"""Several guards behind one PgBouncer, each standing for a worker."""

import asyncio

import pytest

from tests.database.servers.test_deadlines import route
from tests.servers import PgBouncer
from tests.support import until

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
