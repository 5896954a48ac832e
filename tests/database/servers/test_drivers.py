"""One suite for every driver, on real servers."""

import asyncio

import pytest
import sqlalchemy as sa

from dbguard import Public
from tests.drivers import POSTGRESQL, tripped
from tests.ports import free_port
from tests.support import gate_of, held, until

pytestmark = pytest.mark.real_time


@pytest.fixture
def shop(open_shop, server, driver):
    return open_shop(server.url(driver))


async def test_statement_timeouts_trip_the_lanes_breaker(shop, driver):
    if driver in POSTGRESQL:
        shop.page("SET LOCAL statement_timeout = 20", "SELECT pg_sleep(5)")
    else:
        shop.page("SET STATEMENT max_statement_time = 0.02 FOR SELECT SLEEP(5) FROM seq_1_to_2")
    assert [await shop.read() for _ in range(6)] == ["fallback"] * 6
    assert tripped(shop) == ["GET /page"]


async def test_application_errors_count_as_nothing(shop):
    shop.page("SELECT * FROM missing")
    for _ in range(6):
        with pytest.raises(sa.exc.DBAPIError):
            await shop.read()
    assert tripped(shop) == []


async def test_a_wrong_database_name_is_a_bug_and_no_outage(open_shop, server, driver):
    if driver == "cymysql":
        pytest.skip("it takes a refused login for a lost connection")
    shop = open_shop(server.url(driver) + "_missing")
    shop.page()
    with pytest.raises(Exception, match="_missing"):
        await shop.read()


async def test_a_closed_port_trips_the_engines_breaker(open_shop, server, driver, caplog):
    shop = open_shop(sa.make_url(server.url(driver)).set(port=free_port(), password="hunter2"))
    shop.page()
    assert [await shop.read() for _ in range(6)] == ["fallback"] * 6
    assert tripped(shop) == ["engine"]
    await until(lambda: "is unreachable" in caplog.text)
    assert "hunter2" not in caplog.text


async def test_too_many_connections(open_shop, server, driver):
    user = f"few_{driver}"
    if driver in POSTGRESQL:
        server.execute(f"CREATE USER {user} CONNECTION LIMIT 0")
    else:
        server.execute(f"CREATE USER {user}@'127.0.0.1' WITH MAX_USER_CONNECTIONS -1")
    shop = open_shop(sa.make_url(server.url(driver)).set(username=user))
    shop.page()
    assert await shop.read() == "fallback"


@pytest.mark.parametrize("pre_ping", [False, True])
async def test_killed_and_restarted(open_shop, server, driver, clock, pre_ping):
    shop = open_shop(server.url(driver), pool_pre_ping=pre_ping)
    shop.page("SELECT 1")
    assert await shop.read() == "real"
    server.kill()
    try:
        assert [await shop.read() for _ in range(8)] == ["fallback"] * 8
        assert tripped(shop) == ["engine"]
    finally:
        server.start()
    clock.skip(1.1)
    assert await shop.read() == "real"
    assert tripped(shop) == []


async def test_frozen_with_one_hot_key_and_no_other_traffic(shop, server, clock, monkeypatch):
    monkeypatch.setattr("dbguard._cache.source.SOFT_TIMEOUT", 3600)  # Only the gate can tell.
    shop.page("SELECT 1", cache=Public(60))
    await shop.read()
    clock.skip(61)
    server.freeze()
    try:
        answer = await shop.get("/page")
        assert server.processes()[0].status() == "stopped", "something has thawed the server"
        assert answer.headers["x-dbguard"] == "stale"
    finally:
        server.thaw()
    await until(lambda: held(shop.engine) == 0 and not shop.guard._components.cache._loads)
    await until(lambda: not gate_of(shop.engine).silent)
    assert "x-dbguard" not in (await shop.get("/page")).headers


@pytest.mark.parametrize("level", ["engine", "connection"])
async def test_an_autocommitted_write_is_never_reported_as_refused(
    open_shop, server, driver, level
):
    autocommit = {"isolation_level": "AUTOCOMMIT"}
    shop = open_shop(server.url(driver), **autocommit if level == "engine" else {})

    def write(connection):
        if level == "connection":
            connection.execution_options(**autocommit)
        connection.exec_driver_sql("CREATE TEMPORARY TABLE written (n int)")
        if driver in POSTGRESQL:
            connection.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")
        else:
            connection.exec_driver_sql("KILL CONNECTION_ID()")

    @shop.app.post("/write")
    async def endpoint():
        await shop.run(write)

    with pytest.raises(sa.exc.DBAPIError):
        await shop.post("/write")


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg_async"])
async def test_cancelling_a_query_returns_its_permit_and_counts_as_nothing(shop, server):
    shop.page("SELECT pg_sleep(30)")
    sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    for _ in range(6):
        request = asyncio.create_task(shop.read())
        await until(lambda: server.execute(sleepers) == [(1,)])
        request.cancel()
        await until(lambda: held(shop.engine) == 0 and server.execute(sleepers) == [(0,)])
    assert tripped(shop) == []


@pytest.mark.parametrize("driver", ["pysqlite", "aiosqlite"])
async def test_a_locked_sqlite_file_gives_the_fallback(open_shop, driver, tmp_path, sync_engine):
    shop = open_shop(f"sqlite+{driver}:///{tmp_path}/shop.db", connect_args={"timeout": 0})
    shop.page("SELECT * FROM sqlite_master")
    with sync_engine().connect() as other:
        other.exec_driver_sql("BEGIN EXCLUSIVE")
        assert await shop.read() == "fallback"
    assert await shop.read() == "real"
