"""Statement deadlines, on every driver."""

import asyncio
import contextlib
import math
from unittest import mock

import pytest
import sqlalchemy as sa
from fastapi import BackgroundTasks
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from dbguard import Overloaded, Public
from dbguard._database.sessions import permit_of
from tests.drivers import ASYNC, MARIADB, POSTGRESQL, SQLITE, sqlite_url, tripped
from tests.servers import PgBouncer
from tests.support import in_request, until

# Virtual time would stand still while SQLite runs a statement, so no deadline would pass.
pytestmark = pytest.mark.real_time
everywhere = pytest.mark.parametrize("driver", POSTGRESQL + MARIADB + SQLITE)
on_postgresql = pytest.mark.parametrize("driver", POSTGRESQL)

COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n{}) SELECT count(*) FROM n"


def endless(driver):
    if driver in SQLITE:
        return COUNT.format("")
    return "SELECT pg_sleep(100)" if driver in POSTGRESQL else "SELECT SLEEP(100) FROM seq_1_to_2"


def lengthy(driver):
    """Takes longer than 20 ms, but ends."""
    if driver in SQLITE:
        return COUNT.format(" WHERE i < 500000")
    return "SELECT pg_sleep(0.06)" if driver in POSTGRESQL else "SELECT SLEEP(0.03) FROM seq_1_to_2"


def timeout(connection):
    """The limit under which a statement runs, in seconds, or 0."""
    permit, limits, execute = permit_of(connection), [], connection.dialect.do_execute

    def note(cursor, *rest):
        def spy(*statement):
            limits.append(permit.statement[3] - permit.began)
            cursor.execute(*statement)

        execute(mock.Mock(execute=spy), *rest)

    with mock.patch.object(connection.dialect, "do_execute", note):
        connection.exec_driver_sql("SELECT 1").all()
    return 0 if limits[-1] == math.inf else round(limits[-1] * 2) / 2


def servers_own(connection):
    if connection.dialect.name == "postgresql":
        query = "SELECT extract(epoch FROM current_setting('statement_timeout')::interval)"
    else:
        query = "SELECT @@max_statement_time"
    return float(connection.exec_driver_sql(query).scalar())


@pytest.fixture
def url(request, driver, tmp_path):
    if driver in SQLITE:
        return sqlite_url(driver, tmp_path)
    return request.getfixturevalue("server").url(driver)


@pytest.fixture
def shop(open_shop, url):
    return open_shop(url, size=1)


def route(shop, path, function, declare=lambda endpoint: endpoint):
    async def endpoint():
        return await shop.run(function)

    shop.app.get(path)(declare(endpoint))


@everywhere
@pytest.mark.parametrize("level", [None, "AUTOCOMMIT"])
async def test_it_is_stopped_and_the_next_borrower_is_not(open_shop, url, driver, level):
    shop = open_shop(url, size=1, isolation_level=level)
    shop.page(endless(driver), deadline=0.02)

    @shop.app.middleware("http")
    async def swallows_cancellations(request, call_next):
        return await call_next(request)

    await shop.run(lambda connection: connection.info.update(cancelled=True))
    assert await shop.read() == "fallback"
    await shop.run(lambda connection: connection.exec_driver_sql(lengthy(driver)).all())
    assert not await shop.run(lambda connection: connection.info.get("cancelled"))


async def test_it_is_gone_from_the_server(shop, server, driver):
    shop.page(endless(driver), deadline=0.02)
    assert await shop.read() == "fallback"
    if driver in POSTGRESQL:
        running = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    else:
        running = "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'"
    assert server.execute(running) == []


@everywhere
async def test_each_statement_has_the_whole_deadline(shop, driver, clock):
    def work(connection):
        for _ in range(2):
            connection.exec_driver_sql(lengthy(driver)).all()
            clock.skip(100)
            connection.commit()
        return "real"

    route(shop, "/page", work, shop.guard.protect())
    assert await shop.read() == "real"


async def test_who_gets_which(open_shop, url):
    shop = open_shop(url)
    guard = shop.guard
    declared = {
        "/normal": (lambda endpoint: endpoint, 0),
        "/critical": (guard.critical(), 0),
        "/asked": (guard.critical(deadline=7), 7),
        "/protected": (guard.protect(), 30),
        "/public": (guard.protect(cache=Public(60), deadline=1.5), 1.5),
        "/never": (guard.protect(deadline=None), 0),
        "/infinite": (guard.protect(deadline=math.inf), 0),
    }
    for path, (declare, _) in declared.items():
        route(shop, path, timeout, declare)
    for path, (_, seconds) in declared.items():
        assert (await shop.get(path)).json() == seconds, path

    async def measure() -> float:
        return await shop.run(timeout)

    assert await measure() == 0
    assert await guard.cached(60)(measure)() == 30
    assert await guard.job("plain")(measure)() == 0
    assert await guard.job("asked", deadline=9)(measure)() == 9
    assert await guard.job("warm")(guard.cached(60, key="b", deadline=4)(measure).refresh)() == 4


async def test_undeclared_routes_can_ask(open_shop, url):
    shop = open_shop(url, guard={"deadline": 3})
    route(shop, "/page", timeout)
    assert (await shop.read(), await shop.run(timeout)) == (3, 0)


async def test_work_after_the_response_has_none(shop):
    seen = []

    async def chore():
        seen.append(await shop.run(timeout))

    @shop.app.get("/page")
    @shop.guard.protect()
    async def page(background: BackgroundTasks):
        background.add_task(chore)
        await chore()

    await shop.read()
    assert seen == [30, 0]


async def test_it_holds_after_a_commit_a_rollback_and_a_savepoint(shop):
    def work(connection):
        seen = []
        for end in (connection.commit, connection.rollback):
            seen.append(timeout(connection))
            end()
        savepoint = connection.begin_nested()
        seen.append(timeout(connection))
        savepoint.rollback()
        return [*seen, timeout(connection)]

    route(shop, "/page", work, shop.guard.protect())
    assert await shop.read() == [30] * 4


async def test_it_changes_no_setting_and_costs_no_round_trip(shop, server, driver):
    """So a proxy has no reason to pin the session, and the role needs no right."""
    route(shop, "/page", servers_own, shop.guard.protect())
    assert await shop.read() == 0
    with mock.patch("dbguard._database.servers.postgresql._send") as sent:
        assert (await shop.read(), sent.call_count) == (0, 0)


async def test_a_streamed_result_has_one_deadline(shop, driver, clock):
    if driver in ("psycopg2cffi", "mysqlconnector", "cymysql", "pg8000"):
        pytest.skip("SQLAlchemy streams no results with it")
    rows = (
        "generate_series(1, 1000000)"
        if driver in POSTGRESQL
        else "REPEAT('x', 5000) FROM seq_1_to_1000000"
    )
    seen = []

    def work(connection):
        result = connection.execution_options(yield_per=10).execute(sa.text(f"SELECT {rows}"))
        for part in result.partitions(10):
            seen.append(part)
            clock.skip(10)

    route(shop, "/page", work, shop.guard.protect(deadline=35, fallback="fallback"))
    assert (await shop.read(), len(seen)) == ("fallback", 4)
    assert await shop.query() == 1


@everywhere
async def test_a_stopped_write_never_passes_for_half_a_commit(shop, driver):
    table = f"halves_{driver}"
    await shop.run(lambda c: (c.exec_driver_sql(f"CREATE TABLE {table} (n int)"), c.commit()))
    rows = endless(driver).replace("pg_sleep(100)", "length(pg_sleep(100)::text)")

    def work(connection):
        connection.exec_driver_sql(f"INSERT INTO {table} VALUES (1)")
        with contextlib.suppress(sa.exc.DBAPIError):
            connection.exec_driver_sql(f"INSERT INTO {table} {rows}")
        connection.commit()
        return "stored"

    route(shop, "/page", work, shop.guard.protect(deadline=0.05, fallback="fallback"))
    answer = await shop.read()
    stored = await shop.run(lambda c: c.exec_driver_sql(f"SELECT count(*) FROM {table}").scalar())
    assert (answer, stored) == ("fallback", 0)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "psycopg2"])
@pytest.mark.parametrize("how", ["while fetching", "after a function"])
async def test_no_way_to_lose_a_write_passes_for_a_commit(shop, server, how):
    server.execute("DROP TABLE IF EXISTS notes; CREATE TABLE notes (n int)")
    server.execute(
        "CREATE OR REPLACE FUNCTION note() RETURNS int LANGUAGE sql "
        "AS 'INSERT INTO notes VALUES (1) RETURNING n'"
    )
    slow_row = sa.text("SELECT pg_sleep(100 * (i / 60)) FROM generate_series(1, 60) AS i")

    def work(connection):
        streams = how == "while fetching"
        connection.exec_driver_sql("INSERT INTO notes VALUES (1)" if streams else "SELECT note()")
        with contextlib.suppress(Exception):
            connection.execute(
                slow_row, execution_options={"yield_per": 2} if streams else {}
            ).all()
        with pytest.raises(Overloaded):
            connection.commit()
        return "told"

    route(shop, "/page", work, shop.guard.protect(deadline=0.5))
    assert await shop.read() == "told"
    assert server.execute("SELECT count(*) FROM notes") == [(0,)]


@pytest.mark.parametrize("driver", MARIADB)
async def test_a_lock_that_was_not_got_is_not_taken_for_one(shop, server, driver, sync_engine):
    shop.page("SELECT GET_LOCK('stock', 100)", deadline=0.02)
    with sync_engine(url=server.url()).connect() as other:
        other.exec_driver_sql("SELECT GET_LOCK('stock', 100)")
        assert await shop.read() == "fallback"


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pymysql", "pg8000"])
async def test_a_sync_engine_on_the_event_loop(shop, driver):
    @shop.app.get("/page")
    @shop.guard.protect(deadline=0.02, fallback="fallback")
    async def page():
        with shop.engine.connect() as connection:
            connection.exec_driver_sql(endless(driver))

    assert await shop.read() == "fallback"


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "psycopg2"])
async def test_pgbouncer_in_statement_mode(open_shop, pgbouncer, driver):
    options = {"connect_args": PgBouncer.connect_args(driver), "isolation_level": "AUTOCOMMIT"}
    options["use_native_hstore"] = False
    shop = open_shop(pgbouncer(1, "pool_mode = statement").url(driver), **options)
    shop.page(endless(driver), deadline=0.02)
    shop.app.get("/fine")(shop.guard.protect()(shop.query))
    assert [await shop.read(), (await shop.get("/fine")).json()] == ["fallback", 1]


@on_postgresql
async def test_a_transaction_can_still_choose_its_isolation(shop):
    def work(connection):
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        return timeout(connection), connection.exec_driver_sql(
            "SHOW transaction_isolation"
        ).scalar()

    route(shop, "/page", work, shop.guard.protect())
    assert await shop.read() == [30, "serializable"]


@on_postgresql
async def test_autocommit_still_commits_at_once_and_the_apps_own_begin_stands(
    open_shop, server, url, driver
):
    shop, table = open_shop(url, isolation_level="AUTOCOMMIT"), f"auto_{driver}"
    server.execute(f"CREATE TABLE {table} (n int PRIMARY KEY)")

    def work(connection):
        run = connection.exec_driver_sql
        run(f"INSERT INTO {table} VALUES (1)")
        assert server.execute(f"SELECT n FROM {table}") == [(1,)]
        with pytest.raises(sa.exc.IntegrityError):
            run(f"INSERT INTO {table} VALUES (1)")
        run(f"VACUUM {table}")
        run("BEGIN")
        run(f"INSERT INTO {table} VALUES (2)")
        inside = timeout(connection)
        run("ROLLBACK")
        return inside, run(f"SELECT count(*) FROM {table}").scalar()

    route(shop, "/page", work, shop.guard.protect())
    assert await shop.read() == [30, 1]


@on_postgresql
@pytest.mark.parametrize("level", [None, "AUTOCOMMIT"])
async def test_through_pgbouncer(open_shop, pgbouncer, driver, level):
    if level and driver == "asyncpg":
        level = None  # Its own prepared statements need a transaction there.
    bouncer = pgbouncer(1)
    options = {"connect_args": PgBouncer.connect_args(driver), "isolation_level": level}
    shop = open_shop(bouncer.url(driver), **options)
    shop.page(endless(driver), deadline=0.02)
    route(shop, "/fine", timeout, shop.guard.protect(deadline=5))
    assert await shop.read() == "fallback"
    assert (await shop.get("/fine")).json() == 5
    assert bouncer.execute("SHOW statement_timeout") == [("0",)]


@pytest.mark.parametrize("driver", MARIADB)
async def test_mariadb_keeps_its_batching_and_bounds_a_wait_for_a_row(
    shop, server, driver, sync_engine
):
    table = f"rows_{driver}"
    server.execute(f"CREATE TABLE {table} (n int PRIMARY KEY)")

    def insert(connection):
        connection.execute(sa.text(f"INSERT INTO {table} VALUES (:n)"), [{"n": 1}, {"n": 2}])
        connection.commit()
        return int(connection.exec_driver_sql("SHOW STATUS LIKE 'Com_insert'").one()[1])

    route(shop, "/insert", insert, shop.guard.protect())
    shop.page(f"/* why */ UPDATE {table} SET n = n + 2", deadline=0.02)
    assert (await shop.get("/insert")).json() == 1
    with sync_engine(url=server.url()).begin() as other:
        other.exec_driver_sql(f"SELECT * FROM {table} FOR UPDATE")
        assert await shop.read() == "fallback"


@everywhere
async def test_a_load_on_its_callers_session_leaves_that_transaction_whole(shop, driver):
    stop = sa.text(endless(driver))
    cached = shop.guard.cached(60, deadline=0.02, fallback=-1)

    def caller(db, load):
        db.execute(sa.text("CREATE TEMPORARY TABLE kept AS SELECT 7 AS n"))
        found = [load(sql) for sql in ("SELECT 1", stop.text, "SELECT 2")]
        db.execute(sa.text(lengthy(driver))).all()
        return [*found, db.scalar(sa.text("SELECT n FROM kept"))]

    if driver in ASYNC:

        @cached
        async def load(db, sql: str) -> int:
            await db.scalar(sa.text("SELECT 0"))
            return await db.scalar(sa.text(sql))

        async with AsyncSession(shop.engine) as db:
            await_ = getattr(sa.util, "await_", None) or sa.util.await_only
            found = await in_request(shop.guard, db.run_sync)(
                caller, lambda sql: await_(load(db, sql))
            )
    else:

        @cached
        def load(db, sql: str) -> int:
            db.scalar(sa.text("SELECT 0"))
            return db.scalar(sa.text(sql))

        with Session(shop.engine) as db:
            found = await in_request(shop.guard, run_in_threadpool)(
                caller, db, lambda sql: load(db, sql)
            )
    assert found == [1, -1, 2, 7]


@everywhere
async def test_without_a_fallback_the_reason_is_the_deadline(shop, driver):
    @shop.guard.cached(60, deadline=0.02)
    async def load():
        await shop.run(lambda connection: connection.exec_driver_sql(endless(driver)))

    await shop.query()  # On a busy machine, opening the connection could take the load's time.
    with pytest.raises(Overloaded) as refusal:
        await load()
    assert refusal.value.reason == "deadline"


@pytest.mark.parametrize("driver", ["asyncpg", "pymysql", "aiosqlite"])
async def test_it_trips_the_breaker_until_it_is_quick_again(open_shop, url, driver, clock):
    shop, statement = open_shop(url), [endless(driver)]
    declare = shop.guard.protect(deadline=0.02, fallback="fallback", wait=5)
    route(shop, "/page", lambda c: c.exec_driver_sql(statement[0]).scalar(), declare)
    assert [await shop.read() for _ in range(6)] == ["fallback"] * 6
    for _ in range(3):
        clock.skip(0.5)
        await asyncio.gather(*(shop.read() for _ in range(4)))
        assert tripped(shop) == ["GET /page"]
    statement[0] = "SELECT 1"
    for _ in range(3):
        clock.skip(1.1)
        assert await shop.read() == 1
    await until(lambda: not tripped(shop))


@pytest.mark.parametrize("driver", ["asyncpg", "pysqlite"])
@pytest.mark.slow
async def test_a_route_recovers_after_its_breaker_has_refused_many(open_shop, url, driver, clock):
    shop, statement = open_shop(url), [endless(driver)]
    declare = shop.guard.protect(deadline=0.12, fallback="fallback")
    route(shop, "/page", lambda c: c.exec_driver_sql(statement[0]).scalar(), declare)
    while shop.requests("GET /page", "fallback") < 100:
        await asyncio.gather(*(shop.read() for _ in range(10)))
    statement[0] = "SELECT 1"
    for _ in range(5):
        clock.skip(0.6)
        answer = await shop.read()
    assert answer == 1
