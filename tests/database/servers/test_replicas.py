"""Replicas, on real replication."""

import asyncio
import contextlib
import gc
import weakref

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from dbguard import Public
from dbguard._database import lag
from tests.drivers import ASYNC, DriverShop
from tests.relay import Relay
from tests.servers import MariaDB, MySQL, PostgreSQL, Replica, replicated
from tests.support import gate_of, hooks, in_request, until

pytestmark = pytest.mark.server
KINDS = [PostgreSQL, MariaDB, pytest.param(MySQL, marks=pytest.mark.sweep)]
DRIVERS = {PostgreSQL: ("psycopg", "asyncpg"), MariaDB: ("pymysql", "aiomysql")}
only_postgresql = pytest.mark.parametrize("pair", [PostgreSQL], indirect=True)
only_threads = pytest.mark.parametrize("kind", ["threads"])


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    if request.param.missing():
        pytest.skip("`make test-mysql` installs it")
    with replicated(request.param) as (primary, replica):
        primary.execute("CREATE TABLE prices (n int)")
        primary.execute("INSERT INTO prices VALUES (0)")
        # Neither has any right but those to the table.
        user = "app" if request.param is PostgreSQL else "app@'127.0.0.1'"
        primary.execute(f"CREATE USER {user}")
        primary.execute(f"GRANT SELECT, UPDATE ON prices TO {user}")
        yield primary, replica


@pytest.fixture(params=["threads", "tasks"])
def kind(request):
    return request.param


@pytest.fixture
async def shop(pair, kind, new_guard, registry, sync_engine, async_engine, guard_options):
    """It writes to the primary, and `shop.reader` reads from the replica."""
    driver = DRIVERS.get(type(pair[0]), DRIVERS[MariaDB])[kind == "tasks"]
    new = async_engine if driver in ASYNC else sync_engine
    pair[0].execute("UPDATE prices SET n = 0")
    await until(lambda: has_replayed(pair[1], 0))
    primary, replica = (new(url=sa.make_url(x.url(driver)).set(username="app")) for x in pair)
    guard = new_guard(**{"max_lag": 0.2} | guard_options)
    guard.attach(replica, name="replica", replica_of=primary)
    shop = DriverShop(primary, guard, registry)
    shop.reader = DriverShop(replica, guard, registry)
    shop.lag = lambda: hooks(replica).lag
    yield shop
    pair[1].replay(True)
    guard.close()


def has_replayed(replica, price):
    with contextlib.suppress(sa.exc.DBAPIError):
        return replica.execute("SELECT n FROM prices") == [(price,)]


def read(connection):
    return connection.exec_driver_sql("SELECT n FROM prices").scalar()


def write(connection):
    connection.exec_driver_sql("UPDATE prices SET n = n + 1")
    connection.commit()


async def fall_behind(shop, replica):
    replica.replay(False)
    await shop.run(write)
    await until(lambda: (seen := shop.lag()) and (seen.seconds or 0) > 0.3)


async def test_lag_is_measured_and_an_idle_primary_shows_none(shop, pair):
    def metric():
        labels = {"guard": "default", "engine": "replica"}
        return shop.registry.get_sample_value("dbguard_replica_lag_seconds", labels)

    assert metric() is None
    await shop.query()
    await until(lambda: metric() == 0)
    await fall_behind(shop, pair[1])
    assert (metric() > 0.3, shop.lag().writers, shop.lag().problem) == (True, ["background"], "")
    pair[1].replay(True)
    await until(lambda: metric() == 0)
    await asyncio.sleep(0.6)
    assert metric() == 0


@pytest.mark.parametrize("keeps_connection", [False, True])
async def test_only_background_writers_wait(shop, pair, keeps_connection):
    @shop.guard.job("backfill")
    async def backfill():
        if keeps_connection:
            await shop.run(lambda connection: (write(connection), write(connection)))
        else:
            await shop.run(write), await shop.run(write)

    @shop.app.post("/orders")
    async def order():
        async with shop.guard.lane("audit", tier="background"):
            await shop.run(write), await shop.run(write)

    await fall_behind(shop, pair[1])
    run = asyncio.create_task(backfill())
    await until(lambda: shop.lag().waiting == ["job backfill"])
    assert (await shop.post("/orders")).status_code == 200
    assert await shop.guard.job("report")(shop.query)() == 1
    assert (await shop.run(read), run.done()) == (4, False)
    assert len(gate_of(shop.engine).running) == keeps_connection
    pair[1].replay(True)
    await run
    assert await shop.run(read) == 5


@only_postgresql
@pytest.mark.parametrize("end", ["stuck", "frozen", "paused", "detached", "observe"])
async def test_a_writer_does_not_wait_for_ever(shop, pair, clock, end):
    @shop.guard.job("backfill")
    async def backfill():
        for _ in range(5):
            await shop.run(write)

    await fall_behind(shop, pair[1])
    run = asyncio.create_task(backfill())
    await until(lambda: shop.lag().waiting)
    with contextlib.ExitStack() as undo:
        if end == "frozen":
            pair[1].freeze()
            undo.callback(pair[1].thaw)
        if end in ("stuck", "frozen"):
            clock.skip(lag.GIVES_UP_AFTER + 1 if end == "stuck" else lag.FORGETS_AFTER)
        elif end == "paused":
            shop.guard.controls.pause("backfill")
        elif end == "detached":
            shop.guard.detach(shop.reader.engine)
        else:
            shop.guard.controls.set_mode("observe")
        async with asyncio.timeout(10):
            (outcome,) = await asyncio.gather(run, return_exceptions=True)
    assert getattr(outcome, "reason", outcome) == ("stopped" if end == "paused" else None)


@pytest.mark.parametrize("what", ["page", "function", "nested"])
async def test_a_row_from_before_an_invalidation_is_never_stored(shop, pair, what):
    loads, guard = [], shop.guard

    async def load() -> int:
        loads.append(1)
        return await shop.reader.run(read)

    cached = guard.cached(600, tags="prices")(load)

    @guard.cached(600)
    async def outer() -> int:
        return await cached()

    @shop.app.get("/page")
    async def page():
        return await {"page": load, "function": cached, "nested": outer}[what]()

    if what == "page":
        guard.protect("/page", cache=Public(600, tags="prices"))

    async def until_stored(price):
        for _ in range(500):
            loads.clear()
            if (await shop.read(), loads) == (price, []):
                return
            await asyncio.sleep(0.02)
        pytest.fail("it was never stored")

    await until_stored(0)
    pair[1].replay(False)
    await shop.run(write)
    await guard.ainvalidate("prices")
    assert await asyncio.gather(*(shop.read() for _ in range(5))) == [0] * 5
    pair[1].replay(True)
    await until(lambda: has_replayed(pair[1], 1))
    assert await shop.read() == 1
    await until_stored(1)


@only_postgresql
async def test_nor_is_it_shared_by_another_worker(pair, store, new_guard, sync_engine):
    def worker():
        primary, replica = (sync_engine(url=each.url()) for each in pair)
        (guard := new_guard(name="shop", **store)).attach(replica, replica_of=primary)

        @guard.cached(600, tags="prices")
        def price() -> int:
            loads.append(1)
            with replica.connect() as connection:
                return read(connection)

        return guard, price

    loads, ((writer, own_price), (_, price)) = [], (worker(), worker())
    pair[0].execute("UPDATE prices SET n = 0")
    await until(lambda: has_replayed(pair[1], 0))
    await until(lambda: (loads.clear(), price(), loads) == (None, 0, []))
    pair[1].replay(False)
    try:
        pair[0].execute("UPDATE prices SET n = 1")
        await writer.ainvalidate("prices")
        loads.clear()
        await until(lambda: price() == 0 and len(loads) >= 3)
    finally:
        pair[1].replay(True)
    await until(lambda: has_replayed(pair[1], 1))
    assert (price(), own_price()) == (1, 1)


@only_postgresql
async def test_nor_by_a_worker_that_has_started_since(shop, pair):
    @shop.app.get("/page")
    @shop.guard.protect(cache=Public(600, tags="prices"))
    async def page():
        return await shop.reader.run(read)

    pair[1].replay(False)
    pair[0].execute("UPDATE prices SET n = 7")  # Another worker has, and has invalidated it.
    assert await shop.read() == 0
    pair[1].replay(True)
    await until(lambda: has_replayed(pair[1], 7))
    assert await shop.read() == 7


@only_postgresql
@only_threads
async def test_nor_through_a_session_that_has_begun_to_read_from_the_replica(shop, pair):
    @shop.guard.cached(600, tags="prices")
    def price(db) -> int:
        return read(db.connection())

    def caller():
        with Session(shop.reader.engine) as db:
            db.execute(sa.text("SELECT 1"))
            return price(db)

    await fall_behind(shop, pair[1])
    await shop.guard.ainvalidate("prices")
    assert await in_request(shop.guard, asyncio.to_thread)(caller) == 0
    pair[1].replay(True)
    await until(lambda: has_replayed(pair[1], 1))
    assert await in_request(shop.guard, asyncio.to_thread)(caller) == 1


async def test_no_checkout_overtakes_the_set_up_of_a_dialect_by_a_reading(shop, monkeypatch):
    dialect, steps = hooks(shop.reader.engine).engine().dialect, []

    def initialize(connection, real=dialect.initialize):
        steps.append("begun")
        nap = "pg_sleep" if dialect.name == "postgresql" else "SLEEP"
        connection.exec_driver_sql(f"SELECT {nap}(0.2)")
        real(connection)
        steps.append("done")

    monkeypatch.setattr(dialect, "initialize", initialize)
    await shop.query()
    await until(lambda: steps)
    assert await shop.reader.run(lambda _: steps.copy()) == ["begun", "done"]


@only_postgresql
@only_threads
async def test_a_missing_right_is_named(shop, pair, caplog):
    pair[0].execute("REVOKE EXECUTE ON FUNCTION pg_current_wal_flush_lsn FROM PUBLIC")
    try:
        await shop.query()
        await until(lambda: "needs EXECUTE on" in caplog.text)
        assert (shop.lag().seconds, "EXECUTE" in shop.lag().problem) == (None, True)
    finally:
        pair[0].execute("GRANT EXECUTE ON FUNCTION pg_current_wal_flush_lsn TO PUBLIC")
    await until(lambda: (shop.lag().seconds, shop.lag().problem) == (0, ""))


@only_postgresql
@pytest.mark.parametrize("same", [False, True], ids=["another server", "the primary itself"])
async def test_an_engine_that_is_no_standby(pair, postgresql, new_guard, sync_engine, same):
    primary, other = (sync_engine(url=x.url()) for x in (pair[0], pair[0] if same else postgresql))
    new_guard().attach(other, replica_of=primary)
    primary.connect().close()
    await until(lambda: (seen := hooks(other).lag) and (seen.problem or seen.seconds == 0))
    assert ("does not replay" in hooks(other).lag.problem) is not same


@only_postgresql
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_replica_lives_as_long_as_its_primary(pair, new_guard, clock):
    guard, primary = new_guard(), sa.create_engine(pair[0].url())
    guard.attach(sa.create_engine(pair[1].url()), replica_of=primary)
    gc.collect()
    primary.connect().close()
    await until(
        lambda: any(x.lag and x.lag.seconds == 0 for x in guard._components.engines.in_use())
    )
    primary.dispose()
    primary = weakref.ref(primary)
    await until(lambda: clock.skip(11) or gc.collect() < 0 or not guard._components.engines.all())
    assert primary() is None


def test_bad_settings(new_guard, sync_engine, postgresql):
    guard, (a, b, c) = new_guard(), (sync_engine(url=postgresql.url()) for _ in range(3))
    for _ in range(2):
        guard.attach(b, replica_of=a)
    for engine, primary in [(a, a), (sync_engine(), a), (c, b), (b, c), (a, c)]:
        with pytest.raises(ValueError, match="replica_of must"):
            guard.attach(engine, replica_of=primary)
    with pytest.raises(TypeError, match="must be an Engine"):
        guard.attach(c, replica_of="primary")
    with pytest.raises(ValueError, match="max_lag"):
        new_guard(max_lag=0)
    guard.attach(sync_engine(), replica_of=sync_engine())  # As in a test of the app.
    assert hooks(c) is None


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_connections_to_a_primary_that_has_turned_read_only(started, open_shop, driver, mode):
    (primary := started(PostgreSQL())).execute("CREATE TABLE prices AS SELECT 0 AS n")
    relay = started(Relay(started(Replica(primary))))  # It stands for the former primary.
    shop = open_shop(relay.url(driver), {"mode": mode})

    @shop.app.post("/orders")
    @shop.guard.critical()
    async def order():
        with contextlib.suppress(sa.exc.DBAPIError):
            return await shop.run(write) or "stored"

    await asyncio.gather(
        *(shop.run(lambda c: c.exec_driver_sql("SELECT pg_sleep(0.05)")) for _ in range(5))
    )
    relay.target = primary.port
    answers = [(await shop.post("/orders")).json() for _ in range(10)]
    assert answers == [None] + ["stored" if mode == "enforce" else None] * 9
    assert hooks(shop.engine).health.read_only_at > 0
