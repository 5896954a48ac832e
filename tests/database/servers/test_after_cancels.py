"""What a cancel leaves behind: no lock, no false commit, and no harm to the next statement."""

import asyncio
import contextlib

import psycopg
import pytest
import sqlalchemy as sa
from fastapi import Response

from dbguard import Overloaded, testing
from dbguard._shared.reply import Reply
from tests.database.servers.test_cancels import cancelled, running
from tests.database.servers.test_deadlines import endless, route
from tests.drivers import MARIADB, POSTGRESQL
from tests.relay import Relay
from tests.servers import PgBouncer, PostgreSQL
from tests.support import ONE, hooks, until

pytestmark = pytest.mark.server
on_postgresql = pytest.mark.parametrize("driver", POSTGRESQL)
SLEEPERS = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


def is_free(server, driver):
    if driver in POSTGRESQL:
        return not server.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")
    return server.execute("SELECT IS_FREE_LOCK('stock')") == [(1,)]


async def stop(shop, work, how):
    """Serves a GET whose marked statement is stopped, by the gate or by its deadline."""
    if how == "deadline":
        route(shop, "/page", work, shop.guard.protect(deadline=0.2))
        return await shop.get("/page")
    route(shop, "/page", work)
    return await cancelled(shop, asyncio.create_task(shop.get("/page")))


@pytest.mark.parametrize("how", ["gate", "deadline"])
async def test_a_session_lock_is_freed(open_shop, server, driver, how):
    """A function takes it, so no statement's text shows it."""
    if driver in POSTGRESQL:
        body = "LANGUAGE sql AS 'SELECT pg_try_advisory_lock(7)::int'"
    else:
        body = "RETURN GET_LOCK('stock', 0)"
    server.execute(f"CREATE OR REPLACE FUNCTION take() RETURNS int {body}")

    def work(connection):
        assert connection.exec_driver_sql("SELECT take()").scalar() == 1
        connection.exec_driver_sql(f"{endless(driver)} /* aimed */").all()

    shop = open_shop(server.url(driver), size=1)
    assert (await stop(shop, work, how)).status_code == 503
    await until(lambda: is_free(server, driver))
    assert await shop.query() == 1


async def test_a_request_that_is_seen_to_lock_is_not_cancelled(open_shop, server, driver):
    lock = "pg_advisory_lock(7)" if driver in POSTGRESQL else "GET_LOCK('stock', 0)"
    unlock = "pg_advisory_unlock(7)" if driver in POSTGRESQL else "RELEASE_LOCK('stock')"
    nap = "pg_sleep(0.3)" if driver in POSTGRESQL else "SLEEP(0.3)"

    def work(connection):
        for call in (lock, f"{nap} /* aimed */", unlock):
            connection.exec_driver_sql(f"SELECT {call}").all()

    assert (await stop(open_shop(server.url(driver)), work, "gate")).status_code == 200
    assert is_free(server, driver)


@on_postgresql
async def test_a_lock_that_is_granted_as_the_cancel_travels(
    started, open_shop, server, driver, other
):
    shop = open_shop((relay := started(Relay(server))).url(driver), size=1)
    await shop.query()
    other.exec_driver_sql("SELECT pg_advisory_xact_lock(7)")
    shop.page("SELECT pg_advisory_lock(7)", deadline=0.05)
    relay.opens_after = 0.5
    page = asyncio.create_task(shop.read())
    await until(lambda: any(permit.link.spent for permit in running(shop)))
    other.rollback()
    assert await page == "real"
    await until(lambda: is_free(server, driver))


@pytest.mark.parametrize("how", ["gate", "deadline"])
@pytest.mark.parametrize("commit", ["connection", "raw", "statement"])
async def test_a_write_by_a_function_is_never_lost_in_silence(
    open_shop, server, driver, table, how, commit
):
    insert = f"INSERT INTO {table} VALUES (2)"
    body = f"LANGUAGE sql AS '{insert} RETURNING n'"
    body = body if driver in POSTGRESQL else f"BEGIN {insert}; RETURN 2; END"
    server.execute(f"CREATE OR REPLACE FUNCTION log_download(id int) RETURNS int {body}")

    def work(connection):
        connection.exec_driver_sql("SELECT log_download(id) FROM (SELECT 1 AS id) AS files").all()
        with pytest.raises(sa.exc.DBAPIError):
            connection.exec_driver_sql(f"{endless(driver)} /* aimed */").all()
        if commit == "statement":
            connection.exec_driver_sql("COMMIT")
        else:
            (connection if commit == "connection" else connection.connection).commit()

    assert (await stop(open_shop(server.url(driver)), work, how)).status_code == 503
    assert server.execute(f"SELECT n FROM {table}") == [(1,)]


@on_postgresql
async def test_the_app_goes_on_after_a_rollback_or_from_its_own_savepoint(
    open_shop, server, driver, table
):
    def work(connection):
        with contextlib.suppress(sa.exc.DBAPIError):
            connection.exec_driver_sql(endless(driver))
        connection.rollback()
        connection.exec_driver_sql(f"INSERT INTO {table} VALUES (2)")
        with contextlib.suppress(sa.exc.DBAPIError), connection.begin_nested():
            connection.exec_driver_sql(endless(driver))
        connection.commit()

    assert (await stop(open_shop(server.url(driver)), work, "deadline")).status_code == 200
    assert len(server.execute(f"SELECT n FROM {table}")) == 2


@pytest.mark.parametrize("driver", ["psycopg", "pymysql"])
@pytest.mark.parametrize("way", ["raw commit", "raw cursor", "raw autocommit"])
async def test_a_raw_write_is_never_reported_as_refused(open_shop, server, driver, table, way):
    level = "AUTOCOMMIT" if way == "raw autocommit" else None
    shop, rows = open_shop(server.url(driver), isolation_level=level), iter(range(2, 9))

    def write():
        with shop.engine.connect() as connection, connection.begin() as transaction:
            connection.connection.cursor().execute(f"INSERT INTO {table} VALUES ({next(rows)})")
            if way == "raw commit":
                connection.connection.commit()
            if way != "raw cursor":
                transaction.rollback()

    @shop.app.get("/page")
    @shop.guard.protect(fallback="fallback", deadline=0.05)
    def page():
        write()
        with contextlib.suppress(sa.exc.OperationalError), shop.engine.connect() as connection:
            connection.exec_driver_sql(endless(driver))
        return Response(status_code=502)

    def in_lane():
        with shop.guard.lane("export", tier="protected"):
            write()
            with testing.exhausted(shop.guard), shop.engine.connect():
                raise Overloaded

    assert (await shop.get("/page")).status_code == 502
    with pytest.raises(RuntimeError):
        await asyncio.to_thread(in_lane)
    assert len(server.execute(f"SELECT n FROM {table}")) == 3


@on_postgresql
async def test_a_late_cancel_hits_no_later_statement(started, open_shop, server, driver):
    shop = open_shop((relay := started(Relay(server))).url(driver), size=1)
    await shop.query()
    relay.opens_after = 0.6

    def work(connection):
        connection.exec_driver_sql("SELECT pg_sleep(0.3)")
        connection.exec_driver_sql("DO 'BEGIN PERFORM pg_sleep(0.8); END'")  # It has no deadline.

    route(shop, "/page", work, shop.guard.protect(deadline=0.1))
    assert (await shop.get("/page")).status_code == 200


@on_postgresql
@pytest.mark.parametrize("fault", ["stall", "the session ends"])
@pytest.mark.slow
async def test_pgbouncer_survives_a_cancel_that_waits(started, open_shop, driver, fault):
    database = started(PostgreSQL())
    bouncer = started(PgBouncer(database, 4))
    shop = open_shop(bouncer.url(driver), connect_args=PgBouncer.connect_args(driver))
    await shop.query()
    seconds = 100 if fault == "stall" else 1
    shop.page(f"SELECT pg_sleep({seconds})", deadline=0.5)
    pages = asyncio.gather(shop.read())
    await until(lambda: database.execute(SLEEPERS))
    # With only the postmaster stopped, the statement ends while its cancel is on its way.
    database.freeze() if fault == "stall" else database.processes()[0].suspend()
    await asyncio.sleep(3.5)
    database.thaw()
    assert await pages == ["fallback" if fault == "stall" else "real"]
    await until(lambda: not database.execute(SLEEPERS))
    assert (await shop.query(), bouncer.process.poll()) == (1, None)


class Instrumented:
    """A proxy, as OpenTelemetry's DBAPI instrumentation puts around each connection."""

    def __init__(self, connection):
        vars(self)["__wrapped__"] = connection

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name, value):
        setattr(self.__wrapped__, name, value)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pymysql"])
async def test_an_instrumented_connection_is_cancelled(open_shop, server, driver, monkeypatch):
    plain = {"use_native_hstore": False} if driver in POSTGRESQL else {}
    shop = open_shop(server.url(driver), **plain)
    dbapi = shop.engine.dialect.loaded_dbapi
    monkeypatch.setattr(dbapi, "connect", lambda *a, c=dbapi.connect, **k: Instrumented(c(*a, **k)))
    monkeypatch.setattr("psycopg2.extras.register_uuid", lambda *_: None)
    answer = await stop(shop, lambda c: c.exec_driver_sql(f"{endless(driver)} /* aimed */"), "gate")
    assert answer.status_code == 503


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async"])
async def test_psycopg_before_3_2_is_cancelled(open_shop, server, driver, monkeypatch):
    for kind in (psycopg.Connection, psycopg.AsyncConnection):
        monkeypatch.delattr(kind, "cancel_safe")
    shop = open_shop(server.url(driver))
    answer = await stop(shop, lambda c: c.exec_driver_sql(f"{endless(driver)} /* aimed */"), "gate")
    assert answer.status_code == 503


@pytest.mark.parametrize("driver", MARIADB)
async def test_white_space_around_a_statement_does_not_save_it(open_shop, server, driver):
    text = f"\t{endless(driver)} /* aimed */\r\n"
    answer = await stop(open_shop(server.url(driver)), lambda c: c.exec_driver_sql(text), "gate")
    assert answer.status_code == 503


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_neither_a_frozen_database_nor_a_silent_store_delays_anothers_cancel(
    started, open_shop, server, driver, sync_engine, monkeypatch
):
    shop, frozen = open_shop(server.url(driver)), started(PostgreSQL())
    shop.guard.attach(second := sync_engine(url=frozen.url()))
    monkeypatch.setattr(shop.guard._components.store, "read", lambda _: Reply())
    hooks(second).server.fleet._lowest = 1  # So that it asks.

    @shop.app.get("/stuck")
    @shop.guard.protect(deadline=0.3)
    def stuck():
        with second.connect() as connection:
            connection.scalar(ONE)
            frozen.freeze()
            connection.scalar(ONE)

    shop.page(endless(driver), deadline=0.1)
    request = asyncio.create_task(shop.get("/stuck"))
    try:
        await until(lambda: any(each.cancel for each in hooks(second).admission.permits()))
        assert await shop.read() == "fallback"
    finally:
        frozen.thaw()
    await request
