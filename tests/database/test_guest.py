"""dbguard touches only the engines that it was given, and its own work fails no request."""

import asyncio
import contextvars
import gc
import math
import socket
import sys
import threading
import warnings
from functools import partial

import pytest
import sqlalchemy as sa
from anyio import to_thread
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from dbguard._admission.gate import Gate
from dbguard._admission.hold import TRACED
from dbguard._monitoring.costs import BATCH, StatementStats
from tests.database.servers.test_deadlines import endless, lengthy, route
from tests.drivers import ASYNC, MARIADB, POSTGRESQL, DriverShop
from tests.relay import Relay
from tests.support import ONE, gate_of, hooks, until

on_psycopg = pytest.mark.parametrize("driver", ["psycopg"])


def calls_during(work):
    """The functions of dbguard's that `work` calls, each with its folder."""
    calls = []

    def note(frame, event, _):
        package, _, folder = frame.f_globals.get("__name__", "").rpartition(".")[0].partition(".")
        if event == "call" and package == "dbguard":
            calls.append((folder, frame.f_code.co_name))

    gc.collect()  # Or the end of an earlier test's guard could fall within `work`.
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def query(engine):
    with Session(engine) as session:
        assert session.scalar(ONE) == 1
        session.commit()


def threads():
    return sorted(each.name for each in threading.enumerate() if each.name.startswith("dbguard"))


@on_psycopg
@pytest.mark.parametrize("everywhere", [False, True])
def test_no_hook_runs_until_a_guard_that_is_off_is_switched(
    sync_engine, new_guard, server, everywhere
):
    engine = sync_engine(url=server.url())
    guard = new_guard(*[engine] * (not everywhere), mode="off", name="shop")
    guard.cached(60)(lambda: 1)
    if everywhere:
        guard.attach_all()
    assert calls_during(lambda: query(engine)) == []
    guard.controls.set_mode("enforce")
    with engine.connect():
        assert len(guard.snapshot().holders) == 1


@on_psycopg
def test_close_leaves_the_engine_as_it_was(sync_engine, new_guard, server):
    engine, earlier = sync_engine(url=server.url()), threads()
    engine.dialect.do_execute = own = partial(engine.dialect.do_execute)  # As a tracer may do.
    query(engine)

    def state():
        with engine.connect() as connection:
            number = connection.connection.driver_connection.fileno()
            with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as plain:
                idle = plain.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)
            kept = idle, dict(connection.info), type(connection.connection)
        replaced = [
            name
            for x in (engine.pool, engine.dialect)
            for name, v in vars(x).items()
            if callable(v)
        ]
        listeners = len(engine.pool.dispatch.connect), len(engine.dialect.dispatch.handle_error)
        return kept, sorted(replaced), listeners, sa.Engine.raw_connection

    before, guard = state(), new_guard(engine)
    guard.attach_all()
    guard.cached(60)(lambda: query(engine))()
    engine.dispose()
    assert state() != before
    guard.close()
    assert (state(), engine.dialect.do_execute) == (before, own)
    assert calls_during(lambda: query(engine)) == []
    assert threads().count("dbguard") == earlier.count("dbguard")


@on_psycopg
async def test_a_calm_read_makes_one_call_for_each_step(sync_engine, new_guard, server):
    new_guard(engine := sync_engine(url=server.url()))

    def read():
        with engine.connect() as connection:
            connection.scalar(ONE)

    for _ in range(TRACED):  # The first checkouts look for the app's line.
        read()
    await until(lambda: gate_of(engine).share == math.inf)  # No pooler is assumed any more.
    runs = (
        [name for folder, name in calls_during(read) if folder == "_database"] for _ in range(9)
    )
    steps = ["connect_gated", "cursor", "watched", "rollback", "put_back_gated"]
    assert min(runs, key=len) == steps


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_dropped_engines_take_their_sessions_with_them(open_shop, server, driver):
    shop, earlier = open_shop(server.url(driver)), len(threads())
    shop.guard.attach_all()
    server.execute(f"CREATE USER task_{driver}")
    url = sa.make_url(server.url(driver)).set(username=f"task_{driver}")
    sessions = f"SELECT count(*) FROM pg_stat_activity WHERE usename = 'task_{driver}'"

    @shop.app.get("/page")
    @shop.guard.protect()
    async def page():
        engine = (create_async_engine if driver in ASYNC else sa.create_engine)(url)
        return await DriverShop(engine, shop.guard, None).query()

    with warnings.catch_warnings(action="ignore"):
        assert [await shop.read() for _ in range(40)] == [1] * 40
        assert len(threads()) - earlier <= 4
        await to_thread.run_sync(int)  # An idle thread of an older anyio keeps its last call.
        await until(lambda: gc.collect() < 0 or server.execute(sessions) == [(0,)])


@on_psycopg
def test_a_checkout_starts_no_thread(sync_engine, new_guard, server):
    new_guard(engine := sync_engine(None, server.url(), poolclass=sa.NullPool), capacity=2)
    opened_in, connect = [], engine.dialect.loaded_dbapi.connect

    def note(*args, **kwargs):
        opened_in.append(threading.current_thread())
        return connect(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.dialect.loaded_dbapi, "connect", note)
        for _ in range(3):
            query(engine)
    assert opened_in.count(threading.current_thread()) == 3


@pytest.mark.real_time
@pytest.mark.parametrize("driver", ["pysqlite"])
async def test_the_apps_progress_handler_stays_under_a_deadline(open_shop, driver, tmp_path):
    shop, steps = open_shop(f"sqlite:///{tmp_path}/shop.db", size=1), []

    @sa.event.listens_for(shop.engine, "connect")
    def watch(connection, _):
        connection.set_progress_handler(lambda: steps.append(1), 100_000)

    shop.page(lengthy(driver))
    assert (await shop.read(), bool(steps)) == ("real", True)


@pytest.mark.real_time
@pytest.mark.parametrize("driver", ["pysqlite"])
async def test_sqlite_is_stopped_as_it_fetches_and_keeps_what_is_in_memory(open_shop, driver):
    options = {"poolclass": sa.QueuePool, "connect_args": {"check_same_thread": False}}
    shop = open_shop("sqlite://", size=1, **options)
    await shop.run(lambda c: (c.exec_driver_sql("CREATE TABLE kept (n int)"), c.commit()))
    rows = f"SELECT 1 UNION ALL SELECT 2 UNION ALL SELECT * FROM ({endless(driver)})"
    declare = shop.guard.protect(deadline=0.05, fallback="fallback")
    route(shop, "/page", lambda c: c.exec_driver_sql(rows).all(), declare)
    assert await shop.read() == "fallback"
    assert await shop.run(lambda c: c.exec_driver_sql("SELECT * FROM kept").all()) == []


@pytest.mark.parametrize("driver", POSTGRESQL)
@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize("function", ["pg_postmaster_start_time", "pg_backend_pid"])
async def test_a_role_needs_no_right_for_dbguards_own_sql(
    open_shop, server, driver, mode, function
):
    role = f"{function}_{mode}_{driver}".removeprefix("pg_")
    server.execute(f"CREATE USER {role}; REVOKE EXECUTE ON FUNCTION {function} FROM PUBLIC")
    try:
        shop = open_shop(sa.make_url(server.url(driver)).set(username=role), {"mode": mode})
        shop.page("SELECT pg_sleep(0.1)")
        assert await asyncio.gather(*(shop.read() for _ in range(12))) == ["real"] * 12
        assert not hooks(shop.engine).pooled
    finally:
        server.execute(f"GRANT EXECUTE ON FUNCTION {function} TO PUBLIC")


@pytest.mark.parametrize("driver", POSTGRESQL)
async def test_a_ping_is_no_part_of_the_apps_transaction(open_shop, server, driver):
    shop = open_shop(server.url(driver), size=1)

    @sa.event.listens_for(getattr(shop.engine, "sync_engine", shop.engine), "checkout")
    def choose_tenant(connection, *_):
        connection.cursor().execute("SET LOCAL application_name = 'tenant'")

    def work(connection):
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        return connection.exec_driver_sql("SELECT current_setting('application_name')").scalar()

    for _ in range(3):
        hooks(shop.engine).server.pings.wanted = True
        assert await shop.run(work) == "tenant"
    assert hooks(shop.engine).max_connections


@pytest.mark.parametrize("broken", [(Gate, "tick"), (Gate, "sample"), (StatementStats, "add")])
def test_an_error_in_the_bookkeeping_fails_no_commit(
    sync_engine, new_guard, monkeypatch, clock, caplog, broken
):
    guard = new_guard(engine := sync_engine())
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    for _ in range(BATCH + 2):
        clock.skip(0.1)
        with guard.lane("orders", tier="critical"):
            query(engine)
    assert "ZeroDivisionError" in caplog.text


async def test_a_wait_ends_at_the_pools_timeout_though_a_route_is_critical(
    async_engine, new_guard, clock
):
    guard = new_guard(engine := async_engine(3, pool_timeout=30))
    guard.lane("orders", tier="critical")

    async def wait():
        async with guard.lane("report"), engine.connect():
            pass

    async with (
        guard.lane("hog", tier="critical"),
        engine.connect(),
        engine.connect(),
        engine.connect(),
    ):
        began = clock()
        with pytest.raises(sa.exc.TimeoutError):
            await asyncio.create_task(wait(), context=contextvars.Context())
        assert round(clock() - began) == 30


@on_psycopg
@pytest.mark.parametrize(("own", "expected"), [({}, 30_000), ({"tcp_user_timeout": 1234}, 1234)])
def test_the_system_watches_each_connection_unless_the_app_has_its_own_limit(
    sync_engine, new_guard, server, own, expected
):
    new_guard(engine := sync_engine(url=server.url(), connect_args=own))
    with engine.connect() as connection:
        number = connection.connection.driver_connection.fileno()
        with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as plain:
            assert plain.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == expected
            assert plain.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg", "pymysql"])
async def test_a_server_that_is_slow_to_accept_is_waited_for(open_shop, server, driver):
    with Relay(server) as relay:
        relay.opens_after = 2.5
        shop = open_shop(relay.url(driver))
        assert await asyncio.gather(shop.query(), shop.query()) == [1, 1]
        assert gate_of(shop.engine).breaker.closed


@pytest.mark.slow
@pytest.mark.parametrize("driver", MARIADB)
async def test_the_limit_on_connecting_is_none_on_statements(open_shop, server, driver):
    shop = open_shop(server.url(driver))
    assert await shop.run(lambda c: c.exec_driver_sql("SELECT SLEEP(2.5)").scalar()) == 0
