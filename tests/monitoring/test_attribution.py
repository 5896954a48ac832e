"""Who holds the connections, what the statements cost, and the diagnosis."""

import asyncio
import contextlib
import inspect
import linecache
import os
import re
import threading
from dataclasses import asdict

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from dbguard import Public
from dbguard._monitoring.costs import MOST_ROWS, REMEMBERED_BYTES, StatementStats
from dbguard._monitoring.fingerprints import fingerprint
from tests.support import ONE, held, until, waiting

SECRET = "s3cr3t"


def next_line():
    return f"tests/monitoring/test_attribution.py:{inspect.currentframe().f_back.f_lineno + 1}"


def source(place):
    file, line = place.split(":")
    return linecache.getline(file, int(line))


@pytest.fixture(autouse=True)
def own_looks(monkeypatch):
    monkeypatch.setattr("dbguard._monitoring.observer.Observer.start", lambda _: None)


@pytest.fixture
async def stuck(shop):
    """A statement that runs until the test is over."""
    go, requests = threading.Event(), []

    @sa.event.listens_for(shop.engine.sync_engine, "connect")
    def prepare(connection, _):
        connection.create_function("stuck", 1, lambda _: go.wait(60))

    async def run():
        async with shop.engine.connect() as connection:
            await connection.exec_driver_sql(f"SELECT stuck('{SECRET}') /* /feed/{SECRET} */")

    run.start = lambda *coroutines: requests.extend(map(asyncio.create_task, coroutines))
    run.go = go
    async with shop.engine.connect():  # So that background work is known to be quick.
        await asyncio.sleep(0.001)
    yield run
    go.set()
    await asyncio.gather(*requests)


def running(shop):
    return sum(holder.statement is not None for holder in shop.guard.snapshot().holders)


async def diagnosis(shop, clock):
    """A cheap route has been served all along, and is no suspect."""
    clock.skip(1.2)
    await shop.query()
    seen = shop.guard.snapshot()
    assert SECRET not in str(asdict(seen))
    return seen.diagnosis


async def test_holders_name_the_apps_line(new_guard, sync_engine, async_engine, clock):
    engines = sync_engine(), async_engine()
    guard, lines = new_guard(*engines), []
    clock.stop()
    async with contextlib.AsyncExitStack() as stack:
        lines.append(next_line())
        stack.enter_context(Session(engines[0])).execute(ONE)
        lines.append(next_line())
        stack.enter_context(engines[0].begin())
        db = await stack.enter_async_context(AsyncSession(engines[1]))
        lines.append(next_line())
        await db.scalars(ONE)
        clock.skip(5)
        holders = guard.snapshot().holders
    assert sorted(holder.taken_at for holder in holders) == sorted(lines)
    assert {(h.lane, round(h.age), h.sql_share, h.statement) for h in holders} == {
        ("background", 5, 0, None)
    }
    assert guard.snapshot().holders == []


async def test_statements_are_grouped_running_ones_count_and_old_ones_go(shop, stuck, clock):
    async def find(n: int):
        async with shop.engine.connect() as connection:
            await connection.exec_driver_sql(f"SELECT {n} IN ({', '.join('1' * (n + 2))})")

    shop.app.get("/a")(find), shop.app.get("/b")(find)
    for n, path in enumerate(["/a", "/b", "/a"]):
        await shop.get(path, params={"n": n})
    stuck.start(stuck())
    await until(lambda: running(shop))
    clock.skip(10)
    first, second = shop.guard.snapshot().statements
    assert (first.fingerprint, first.running, first.seconds >= 10) == ("SELECT stuck(?)", 1, True)
    assert (second.fingerprint, second.calls) == ("SELECT ? IN (?, …)", 3)
    assert sorted(second.lanes) == ["GET /a", "GET /b"]
    clock.skip(61)
    assert len(shop.guard.snapshot().statements) == 1


async def test_calm_traffic_names_nobody(shop, stuck, clock):
    shop.app.get("/report")(stuck)
    stuck.start(shop.get("/report"))
    await until(lambda: running(shop))
    found = await diagnosis(shop, clock)
    assert (found.kind, found.culprit) == ("calm", None)


async def test_slow_sql_with_its_incident_and_log_lines(shop, stuck, clock, caplog):
    shop.app.get("/report/{who}")(stuck)
    stuck.start(*(shop.get(f"/report/{SECRET}") for _ in range(9)))
    await until(lambda: running(shop) == 4)
    found = await diagnosis(shop, clock)
    assert (found.kind, found.culprit) == ("slow-sql", "GET /report/{who}")
    assert found.statement == "SELECT stuck(?)"
    assert "await connection.exec_driver_sql" in source(found.line)
    assert "engine.connect()" in source(found.taken_at)
    assert [x.command for x in found.remedies] == ["dbguard degrade 'GET /report/{who}' --for 15m"]
    await until(lambda: not waiting(shop.engine))
    for _ in range(24):
        clock.skip(0.3)
        shop.guard._components.monitor.observer.look()
    (incident,) = shop.guard.snapshot().incidents
    assert (incident.diagnosis.kind, incident.holders[0].statement) == ("slow-sql", found.statement)
    assert (
        caplog.text.count("Shedding began") == caplog.text.count("A statement of GET /report") == 1
    )
    assert SECRET not in caplog.text
    assert round(list(shop.guard.snapshot().use.values())[-1]["GET /report/{who}"]) == 4


async def test_idle_holding(shop, stuck, clock):
    @shop.app.get("/chat")
    async def chat():
        async with shop.engine.connect():
            await until(stuck.go.is_set)

    stuck.start(*(shop.get("/chat") for _ in range(9)))
    await until(
        lambda: held(shop.engine) == 4 and all(h.taken_at for h in shop.guard.snapshot().holders)
    )
    found = await diagnosis(shop, clock)
    assert (found.kind, found.culprit) == ("idle", "GET /chat")
    assert (found.statement, "engine.connect()" in source(found.taken_at)) == (None, True)


async def test_a_leak(shop, clock):
    kept = []

    @shop.app.get("/leak")
    async def leak():
        kept.append(await shop.engine.connect())

    for _ in range(3):
        await shop.get("/leak")
    found = await diagnosis(shop, clock)
    for connection in kept:
        await connection.close()
    assert (found.kind, found.culprit) == ("leak", "GET /leak")


async def test_a_cache_avalanche(shop, stuck, clock):
    shop.app.get("/feed/{city}")(shop.guard.protect(cache=Public(60), fallback=[])(stuck))
    await asyncio.gather(*(shop.get(f"/feed/{SECRET}{n}") for n in range(30)))
    await until(lambda: running(shop) == held(shop.engine))
    found = await diagnosis(shop, clock)
    assert (found.kind, found.culprit) == ("avalanche", "GET /feed/{city}")


async def test_an_overrunning_job(shop, stuck, clock):
    stuck.start(shop.guard.job("warm", every=60)(stuck)())
    await until(lambda: running(shop))
    assert (await diagnosis(shop, clock)).kind == "calm"
    clock.skip(70)
    found = await diagnosis(shop, clock)
    assert (found.kind, found.culprit) == ("job", "job warm")
    assert "with a period of 60 s" in found.sentence


@pytest.mark.server
@pytest.mark.parametrize("driver", ["asyncpg", "pymysql"])
@pytest.mark.parametrize(("fault", "cure"), [("kill", "start"), ("freeze", "thaw")])
async def test_an_unreachable_database(open_shop, server, driver, fault, cure):
    shop = open_shop(server.url(driver))
    shop.page("SELECT 1")
    await shop.read()
    assert shop.guard.snapshot().engines[0].max_connections >= 100
    getattr(server, fault)()
    requests = asyncio.gather(*(shop.read() for _ in range(20)))
    try:
        if fault == "kill":
            await requests
            [await shop.read() for _ in range(5)]
        await until(lambda: shop.guard.snapshot().diagnosis.kind == "unreachable")
        await asyncio.sleep(0.1)  # asyncpg fails if an answer comes just as connecting is given up.
    finally:
        getattr(server, cure)()
        await requests


def shown(text, dialect):
    return fingerprint(StatementStats(0).shape(text), dialect)


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (
            "postgresql",
            'SELECT "a"\n FROM t2 WHERE b = $1::int -- s3cr3t',
            'SELECT "a" FROM t2 WHERE b = ?::int',
        ),
        ("postgresql", "SELECT $$s3cr3t$$, 1; SELECT $x$ s3cr3t $x$", "SELECT ?, …; SELECT ?"),
        (
            "postgresql",
            r"SELECT U&'s3cr3t' || x'ff' || 1.5e3 || $$12 s3cr3t$$ || E'\' s3cr3t'",
            "SELECT ? || ? || ? || ? || …",
        ),
        ("postgresql", "SELECT pg_sleep(.8), t.a FROM t", "SELECT pg_sleep(?), t.a FROM t"),
        ("postgresql", "ALTER ROLE a PASSWORD 's3cr3t'", "ALTER ROLE a PASSWORD ?"),
        (
            "postgresql",
            "INSERT INTO t VALUES (%(a_1)s, 2), (%(a_2)s, 3)",
            "INSERT INTO t VALUES (?, …)",
        ),
        ("postgresql", "SELECT a FROM t WHERE b = 'never ends s3cr3t", "SELECT a FROM t WHERE b …"),
        (
            "mysql",
            r'SELECT `a` FROM t WHERE b = "s3cr3t" OR c = 0xff # s3cr3t',
            "SELECT `a` FROM t WHERE b = ? OR c = ?",
        ),
        ("mariadb", r"SELECT 'a\' s3cr3t'", "SELECT …"),
        ("mariadb", r"SELECT 'c:\', 's3cr3t', 'x'", "SELECT …"),
        ("sqlite", 'SELECT a FROM t WHERE b = "s3cr3t"', "SELECT a FROM t WHERE b = ?"),
        ("postgresql", 'SET app.tenant = "s3cr3t"', "SET app.tenant = ?"),
        (
            "postgresql",
            'BEGIN; set local role "s3cr3t"; TABLE "t"',
            'BEGIN; set local role ?; TABLE "t"',
        ),
        ("postgresql", "SET search_path TO s3cr3t, public", "SET search_path TO ?, …"),
        ("postgresql", 'ALTER ROLE a SET app.key = "s3cr3t"', "ALTER ROLE a SET app.key = ?"),
        ("postgresql", 'UPDATE t SET "a" = "b"', 'UPDATE t SET "a" = "b"'),
        ("mysql", 'SET @tenant = "s3cr3t"', "SET @tenant = ?"),
        ("unheard-of", "SELECT 's3cr3t'", "SELECT ?"),
        ("postgresql", 'SELECT "\x1b[2J"', 'SELECT "\ufffd[2J"'),
    ],
)
def test_fingerprints(dialect, text, expected):
    assert shown(text, dialect) == expected


@pytest.mark.parametrize("columns", [40, 400])
@pytest.mark.parametrize("joins", [1, 12])
def test_a_long_statement_keeps_its_tables_and_its_where(columns, joins):
    listed = ", ".join(f"orders.column_{n} AS orders_column_{n}" for n in range(columns))
    joined = "".join(
        f" JOIN t{n} ON t{n}.order_id = orders.id AND t{n}.shop_id = orders.shop_id"
        for n in range(joins)
    )
    inner = f"SELECT {listed} FROM orders{joined} WHERE orders.city = '{SECRET}' ORDER BY orders.id"
    for text in (inner, f"SELECT count(*) FROM ({inner}) AS rows" if columns < 100 else inner):
        found = shown(text, "postgresql")
        assert len(found) <= 600
        assert all(f" {name} " in found for name in ("orders", "t0", f"t{joins - 1}"))
        assert "WHERE orders.city = ? ORDER BY orders.id" in found


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_statement_has_its_own_line(new_guard, sync_engine, async_engine, blocking):
    guard, lines = new_guard(engine := sync_engine() if blocking else async_engine()), []

    def within(connection):
        lines.append(next_line())
        connection.exec_driver_sql("SELECT 1 AS inside")

    if blocking:
        with engine.connect() as connection:
            within(connection)
    else:
        async with engine.connect() as connection:
            await connection.run_sync(within)
            lines.append(next_line())
            await connection.exec_driver_sql("SELECT 1 AS outside")
    assert sorted(each.line for each in guard.snapshot().statements) == sorted(lines)


def test_engines_of_one_name_are_told_apart(new_guard):
    urls = [
        "psycopg://u:p@127.0.0.1/shop",
        "psycopg://u:p@127.0.0.2:6432/shop",
        "asyncpg://127.0.0.1/shop",
    ]
    create = [sa.create_engine, sa.create_engine, create_async_engine]
    engines = [new(f"postgresql+{url}") for new, url in zip(create, urls, strict=True)]
    seen = new_guard(*engines).snapshot()
    assert [each.name for each in seen.engines] == ["shop", "shop@127.0.0.2:6432", "shop+asyncpg"]
    assert re.fullmatch(rf"[\w.-]+@.+:{os.getpid()}", seen.workers[0])


@given(
    st.sampled_from(["postgresql", "mysql", "sqlite"]),
    st.lists(st.text("'\"\\$%s-/*;` \n#(1"), min_size=1, max_size=3),
    st.sampled_from(["SELECT {}", "CALL f({})", "SELECT " + "a, " * 1360 + "{}"]),
)
def test_no_literal_gets_through(dialect, values, template):
    def quoted(value):
        value = value.replace("\\", "\\\\") if dialect == "mysql" else value
        return "'" + value.replace("'", "''") + f" {SECRET}'"

    assert SECRET not in shown(template.format(", ".join(map(quoted, values))), dialect)


def test_the_table_is_bounded_and_a_flood_hides_no_slow_statement():
    ledger = StatementStats(0)
    for n in range(20_000):
        ledger.add(ledger.shape(f"SELECT a FROM t{n} -- {'x' * 200}"), "lane", 0.001, 1)
    ledger.add(slow := ledger.shape("SELECT slow"), "lane", 0.5, 1)
    rows = ledger.recent(1)
    assert (len(rows), rows[-1][0]) == (MOST_ROWS + 2, slow)
    assert sum(map(len, ledger.shapes)) < REMEMBERED_BYTES


def test_each_holder_of_one_lane_has_its_own_line(new_guard, sync_engine, clock):
    engine, lines = sync_engine(8), []
    guard = new_guard(engine)
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            lines += [next_line()] * 2
            stack.enter_context(engine.connect()), stack.enter_context(engine.connect())
            lines.append(next_line())
            stack.enter_context(engine.connect())
            lines.append(next_line())
            stack.enter_context(Session(engine)).connection()
        clock.skip(5)
        assert sorted(holder.taken_at for holder in guard.snapshot().holders) == sorted(lines)
