"""What the watcher learns from the server, and what that costs."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa

from dbguard._database import drivers as driver_table
from dbguard._database import hangs
from dbguard._database.servers.kinds import BY_DIALECT
from tests.database.servers.test_deadlines import route
from tests.drivers import POSTGRESQL
from tests.servers import PostgreSQL, Replica
from tests.support import held, until

pytestmark = pytest.mark.server
two_kinds = pytest.mark.parametrize("driver", ["asyncpg", "pymysql"])
on_psycopg = pytest.mark.parametrize("driver", ["psycopg"])


@pytest.fixture
def looks(monkeypatch, clock):
    times = []
    for database in {BY_DIALECT["postgresql"], BY_DIALECT["mysql"]}:

        def sessions(self, side, real=database.sessions):
            times.append(clock())
            return real(self, side)

        monkeypatch.setattr(database, "sessions", sessions)
    return times


def inside(shop):
    return shop.guard.snapshot().engines[0].inside


@contextlib.asynccontextmanager
async def stuck(shops, other, statement, count=3):
    """Requests that wait for `other`, and the root that they are seen to wait for."""
    for shop in shops:
        route(shop, "/stuck", lambda connection: connection.exec_driver_sql(statement).close())
    requests = asyncio.gather(*(shop.get("/stuck") for shop in shops for _ in range(count)))
    try:
        await until(lambda: all((seen := inside(shop)) and seen.blockers for shop in shops))
        yield inside(shops[0]).blockers[0]
    finally:
        other.rollback()
        await requests


async def test_the_root_of_a_queue_for_a_table(open_shop, server, driver, table, other):
    shop = open_shop(server.url(driver), size=2)
    other.exec_driver_sql(f"SELECT n FROM {table} WHERE 'hunter2' <> ''")
    change = f"ALTER TABLE {table} ADD COLUMN more int"
    altering = asyncio.create_task(asyncio.to_thread(server.execute, change))
    waits = (
        "SELECT 1 FROM pg_locks WHERE NOT granted"
        if driver in POSTGRESQL
        else "SELECT 1 FROM information_schema.PROCESSLIST WHERE STATE LIKE 'Waiting for table%%'"
    )
    await until(lambda: server.execute(waits))
    async with stuck([shop], other, f"SELECT n FROM {table}"):
        # The first look may come before the app's own statements have joined the queue.
        await until(lambda: inside(shop).blockers[0].waiting >= 2)
        root = inside(shop).blockers[0]
        found = root.session, root.state, root.table, root.certain
        assert (root.migration.statement, root.recovery) == (change, False)
        if driver not in POSTGRESQL:  # By default, MariaDB does not say who has a table open.
            assert found == (None, None, table, False)
            assert "performance_schema" in inside(shop).hidden
        else:
            assert found == (other.info["session"], "idle in transaction", table, True)
            assert root.age is not None
            assert root.application == "psql <b>"
            assert root.statement == f"SELECT n FROM {table} WHERE ? <> ?"
        assert "hunter2" not in repr(shop.guard.snapshot())
    await altering


async def test_the_root_of_a_queue_for_a_row(open_shop, server, driver, table, other):
    other.exec_driver_sql(change := f"UPDATE {table} SET n = 1 WHERE n = 1")
    async with stuck([shop := open_shop(server.url(driver))], other, change):
        await until(lambda: any(each.certain for each in inside(shop).blockers))
        (root,) = inside(shop).blockers
        assert (root.session, root.table, root.certain) == (other.info["session"], table, True)
        assert root.migration is None


@two_kinds
async def test_a_root_of_another_role(open_shop, server, driver, table, other):
    if driver in POSTGRESQL:
        server.execute(f"CREATE USER {table}; GRANT ALL ON {table} TO {table}")
    else:
        server.execute(f"CREATE USER {table}@'127.0.0.1'")
        server.execute(f"GRANT ALL ON test.* TO {table}@'127.0.0.1'")
    shop = open_shop(sa.make_url(server.url(driver)).set(username=table))
    other.exec_driver_sql(f"LOCK TABLE {table}" + " WRITE" * (driver not in POSTGRESQL))
    async with stuck([shop], other, f"SELECT n FROM {table}") as root:
        assert (root.table, root.statement) == (table, None)
        assert "Grant" in inside(shop).hidden
        if driver in POSTGRESQL:
            found = root.session, root.application, root.user
            assert found == (other.info["session"], "psql <b>", "shop")
        else:
            other.exec_driver_sql("UNLOCK TABLES")


@two_kinds
async def test_long_statements_of_the_apps_role_are_counted_whoever_has_sent_them(
    open_shop, server, driver
):
    nap = "SELECT pg_sleep(2)" if driver in POSTGRESQL else "SELECT SLEEP(2)"
    (shop := open_shop(server.url(driver))).page(nap)
    theirs = [asyncio.to_thread(server.execute, nap) for _ in range(3)]
    everything = asyncio.gather(shop.read(), *theirs)
    await until(lambda: (seen := inside(shop)) and (seen.own_slow, seen.others_active) == (4, 0))
    await everything


@two_kinds
async def test_none_looks_in_calm_traffic_and_each_more_rarely_in_a_crowd(
    open_shop, server, driver, table, other, looks, monkeypatch
):
    monkeypatch.setattr(hangs, "CROWD", 2)
    shop = open_shop(server.url(driver))
    for _ in range(2):
        looks.clear()  # Opening the connections may be slow.
        for _ in range(50):
            assert await shop.query() == 1
    assert looks == []
    other.exec_driver_sql(change := f"UPDATE {table} SET n = 1")
    async with stuck([shop], other, change):
        await until(lambda: len(looks) >= 3)
    assert looks[2] - looks[1] >= 0.9
    await until(lambda: not (held(shop.engine) or inside(shop)))


@on_psycopg
async def test_a_parallel_query_counts_once(open_shop, server, driver, table):
    server.execute(f"INSERT INTO {table} SELECT generate_series(2, 3000)")
    costs = "parallel_setup_cost", "parallel_tuple_cost", "min_parallel_table_scan_size"
    naps = f"SELECT count(pg_sleep(0.001)::text) FROM {table}"
    (shop := open_shop(server.url(driver))).page(*(f"SET LOCAL {x} = 0" for x in costs), naps)
    page = asyncio.create_task(shop.read())
    await until(lambda: (seen := inside(shop)) and seen.own_slow)
    assert server.execute("SELECT 1 FROM pg_stat_activity WHERE backend_type = 'parallel worker'")
    assert (inside(shop).own_active, inside(shop).others_active) == (1, 0)
    await page


@on_psycopg
async def test_without_track_activities(open_shop, server, driver, table, other):
    shop = open_shop(server.url(driver), connect_args={"options": "-c track_activities=off"})
    await asyncio.gather(*(shop.query() for _ in range(5)))
    other.exec_driver_sql(f"LOCK TABLE {table}")
    async with stuck([shop], other, f"SELECT n FROM {table}", count=2):
        await until(lambda: inside(shop).blockers[0].longest_wait > 0.5)
        seen = inside(shop)
    assert (seen.blockers[0].session, seen.own_active) == (other.info["session"], 2)
    assert "track_activities" in seen.hidden


@on_psycopg
async def test_a_lock_that_a_standby_replays(started, open_shop, sync_engine, driver):
    (primary := started(PostgreSQL())).execute("CREATE TABLE listed (n int)")
    shop = open_shop((replica := started(Replica(primary))).url(driver))
    with sync_engine(url=primary.url()).connect() as other:
        other.exec_driver_sql("LOCK TABLE listed")
        primary.execute("CREATE TABLE flushes_the_log (n int)")
        await until(lambda: replica.execute("SELECT 1 FROM pg_locks WHERE mode ~ 'AccessExcl'"))
        async with stuck([shop], other, "SELECT n FROM listed") as root:
            found = root.recovery, root.session, root.transaction, root.table
    assert found == (True, None, None, "listed")


@two_kinds
async def test_an_unknown_driver_still_queues_and_says_so_once(
    open_shop, server, driver, monkeypatch, caplog
):
    for name in ("session_of", "descriptor_of", "canceller_of"):
        monkeypatch.setattr(driver_table, name, lambda *_: None)
    shop = open_shop(server.url(driver), size=2)
    shop.app.get("/page")(shop.query)
    assert await asyncio.gather(*(shop.read() for _ in range(20))) == [1] * 20
    assert (
        caplog.text.count("queues requests but cannot stop statements on the server or free") == 1
    )
