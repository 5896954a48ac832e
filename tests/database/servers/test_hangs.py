"""Dead connections and frozen servers, on every driver."""

import asyncio
import logging
from unittest import mock

import asyncpg
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from dbguard._database import hangs
from dbguard._database.watcher import Look, Watcher
from dbguard._demo.server import listening
from tests.database.servers.test_deadlines import route
from tests.drivers import ASYNC, POSTGRESQL, DriverShop, tripped
from tests.relay import Relay
from tests.servers import PgBouncer, PostgreSQL, Replica
from tests.support import gate_of, held, hooks, in_request, stop_pings, until

pytestmark = pytest.mark.server
on_postgresql = pytest.mark.parametrize("driver", POSTGRESQL)
two_kinds = pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])


@pytest.fixture(autouse=True)
def has_a_socket(request):
    if request.node.callspec.params.get("driver") == "mariadbconnector":
        pytest.skip("it keeps its socket to itself")


@pytest.fixture
def new_shop(started, open_shop, driver):
    """With a protected page, a plain one and a critical write, all known to be quick."""

    async def new(server, **options):
        shop = open_shop(server.url(driver), size=6, **options)
        shop.page("SELECT 1")
        shop.app.get("/plain")(shop.query)

        @shop.app.post("/orders")
        @shop.guard.critical()
        async def order():
            await shop.run(
                lambda c: (
                    c.exec_driver_sql("CREATE TEMPORARY TABLE IF NOT EXISTS t (n int)"),
                    c.commit(),
                )
            )

        for _ in range(3):
            await asyncio.gather(shop.read(), shop.get("/plain"), shop.post("/orders"))
        return shop

    return new


async def outcomes(shop):
    calls = shop.read(), shop.get("/plain"), shop.post("/orders")
    found = await asyncio.gather(*calls, return_exceptions=True)
    return [getattr(x, "status_code", "error" if isinstance(x, Exception) else x) for x in found]


async def recovers(shop):
    for _ in range(200):
        if (found := await outcomes(shop)) == ["real", 200, 200]:
            return
        await asyncio.sleep(0.05)
    pytest.fail(f"the last answers were {found}")


@pytest.mark.parametrize("pre_ping", [False, True])
async def test_open_connections_hang_and_new_ones_work(started, new_shop, server, pre_ping):
    shop = await new_shop(relay := started(Relay(server)), pool_pre_ping=pre_ping)
    relay.hang()
    first = await outcomes(shop)
    # Nobody knows what became of the write, so its caller is not told to try again.
    for found, real, cut in zip(first, ["real", 200, 200], ["fallback", 503, "error"], strict=True):
        assert found == real if pre_ping else found in (real, cut), first
    assert pre_ping or first != ["real", 200, 200]
    assert await outcomes(shop) == ["real", 200, 200]


async def test_a_ping_on_a_connection_that_dies_fails_no_request(started, new_shop, server):
    shop = await new_shop(relay := started(Relay(server)))
    engine, hung = getattr(shop.engine, "sync_engine", shop.engine), []

    @sa.event.listens_for(engine, "checkin")
    def die_before_the_ping(*_):
        hooks(engine).server.pings.wanted = True
        hung.append(relay.hang())

    assert ((await shop.get("/plain")).json(), len(hung), held(engine)) == (1, 1, 0)
    relay.drop_connections()  # Closing the pool's other connections would hang.


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_a_connection_dies_between_preparing_and_running(started, new_shop, server):
    shop = await new_shop(relay := started(Relay(server)))
    prepare = asyncpg.Connection.prepare

    async def prepare_and_hang(connection, text, **options):
        prepared = await prepare(connection, text, **options)
        if "never_run" in text:
            relay.hang()
        return prepared

    @shop.app.get("/new")
    async def new():
        await shop.run(lambda connection: connection.exec_driver_sql("SELECT 1 AS never_run"))

    with mock.patch.object(asyncpg.Connection, "prepare", prepare_and_hang):
        async with asyncio.timeout(30):
            assert (await shop.get("/new")).status_code == 503
    await recovers(shop)


@on_postgresql
@pytest.mark.parametrize("where", ["ahead", "behind"])
async def test_behind_pgbouncer(started, new_shop, postgresql, driver, where):
    if where == "ahead":
        relay = target = started(Relay(started(PgBouncer(postgresql, 12))))
    else:
        target = started(PgBouncer(relay := started(Relay(postgresql)), 12))
    shop = await new_shop(target, connect_args=PgBouncer.connect_args(driver))
    relay.hang()
    await recovers(shop)


@two_kinds
async def test_a_replica_is_promoted(started, new_shop):
    replica = started(Replica(primary := started(PostgreSQL())))
    shop = await new_shop(relay := started(Relay(primary)))
    relay.target = None
    relay.hang()
    primary.kill()
    waiting = asyncio.gather(outcomes(shop), outcomes(shop))
    await until(lambda: gate_of(shop.engine).silent)
    replica.promote()
    relay.target = replica.port
    await waiting
    await recovers(shop)


async def test_a_session_that_the_server_no_longer_knows(started, open_shop, server, driver):
    shop = open_shop((relay := started(Relay(server))).url(driver), size=1)
    own = "SELECT pg_backend_pid()" if driver in POSTGRESQL else "SELECT CONNECTION_ID()"
    session = await shop.run(lambda connection: connection.exec_driver_sql(own).scalar())
    relay.hang()
    end = "SELECT pg_terminate_backend({})" if driver in POSTGRESQL else "KILL {}"
    server.execute(end.format(session))
    (error,) = await asyncio.gather(shop.query(), return_exceptions=True)
    assert isinstance(error, Exception)
    assert await shop.query() == 1


@two_kinds
async def test_one_that_hangs_while_it_is_being_set_up(
    started, server, driver, new_guard, sync_engine, async_engine
):
    relay, hung = started(Relay(server)), []
    engine = (async_engine if driver in ASYNC else sync_engine)(url=relay.url(driver))

    @sa.event.listens_for(getattr(engine, "sync_engine", engine), "connect")
    def set_up(connection, _):
        if not hung:
            hung.append(relay.hang())
        connection.cursor().execute("SELECT 1")

    shop = DriverShop(engine, new_guard(engine), None)
    shop.page("SELECT 1")
    assert [await shop.read(), await shop.read()] == ["fallback", "real"]
    await shop.close()


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_one_that_hangs_at_a_loads_savepoint(started, open_shop, server, driver):
    shop = open_shop((relay := started(Relay(server))).url(driver))

    @shop.guard.cached(60, fallback=-1)
    def load(db) -> int:
        return db.scalar(sa.text("SELECT 2"))

    def caller():
        with Session(shop.engine) as db:
            db.execute(sa.text("SELECT 1"))
            relay.hang()
            return load(db)

    assert await in_request(shop.guard, asyncio.to_thread)(caller) == -1


async def test_a_frozen_server_gives_protected_requests_their_fallback(new_shop, server):
    shop = await new_shop(server)
    server.freeze()
    try:
        others = asyncio.gather(shop.get("/plain"), shop.post("/orders"))
        # Some find an open connection, and some hang in opening one.
        assert await asyncio.gather(*(shop.read() for _ in range(4))) == ["fallback"] * 4
        assert await shop.read() == "fallback"
        assert shop.guard.snapshot().diagnosis.kind == "unreachable"
        assert (others.done(), tripped(shop)) == (False, [])
    finally:
        server.thaw()
    assert [answer.status_code for answer in await others] == [200, 200]
    await recovers(shop)


@two_kinds
async def test_a_silence_ends_though_no_look_gets_its_answer_in_time(
    new_shop, server, monkeypatch, clock
):
    """That is so when the refusals themselves keep the process busy."""
    shop, step = await new_shop(server), Watcher.step
    monkeypatch.setattr(Watcher, "step", lambda *args: step(*args) and Look(began=clock()))
    server.freeze()
    try:
        assert await shop.read() == "fallback"
    finally:
        server.thaw()
    for _ in range(200):
        if await shop.read() == "real":
            break
        await asyncio.sleep(0.05)
    assert not gate_of(shop.engine).silent


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_a_connection_that_never_opens_in_asyncios_own_thread(new_shop, server):
    shop = await new_shop(server)

    @shop.app.get("/threaded")
    @shop.guard.protect(fallback="fallback")
    async def threaded():
        await asyncio.to_thread(lambda: shop.engine.connect().close())

    await shop.get("/threaded")
    shop.engine.dispose()
    server.freeze()
    try:
        assert (await shop.get("/threaded")).json() == "fallback"
    finally:
        server.thaw()


@two_kinds
async def test_a_lasting_silence_opens_the_breaker(new_shop, server, monkeypatch):
    monkeypatch.setattr(hangs, "UNREACHABLE_AFTER", 1.0)
    shop = await new_shop(server)
    server.freeze()
    try:
        order = asyncio.create_task(shop.post("/orders"))
        await until(lambda: tripped(shop) == ["engine"])
    finally:
        server.thaw()
    assert (await order).status_code == 200
    await recovers(shop)


async def long_ones(shop, driver):
    """Their route has always been quick."""
    seconds, nap = [0], "SELECT pg_sleep({})" if driver in POSTGRESQL else "SELECT SLEEP({})"

    @shop.app.get("/long")
    @shop.guard.protect(wait=10)
    async def long():
        await shop.run(lambda connection: connection.exec_driver_sql(nap.format(*seconds)).all())

    for _ in range(3):
        await asyncio.gather(shop.get("/long"), shop.get("/long"))
    seconds[0] = 2
    return lambda: asyncio.gather(shop.get("/long"), shop.get("/long"))


async def test_a_long_honest_statement_is_left_alone(new_shop, server, driver):
    start = await long_ones(await new_shop(server), driver)
    assert [answer.status_code for answer in await start()] == [200, 200]


@two_kinds
async def test_so_is_one_behind_pgbouncer(new_shop, pgbouncer, driver):
    shop = await new_shop(pgbouncer(5), connect_args=PgBouncer.connect_args(driver))
    start = await long_ones(shop, driver)
    assert [answer.status_code for answer in await start()] == [200, 200]


@two_kinds
async def test_so_is_one_on_another_replica_of_the_same_address(started, open_shop, driver):
    replica = started(Replica(primary := started(PostgreSQL())))
    shop = open_shop((relay := started(Relay(replica))).url(driver), size=3)
    start = await long_ones(shop, driver)
    relay.target = primary.port
    assert [answer.status_code for answer in await start()] == [200, 200]


@two_kinds
async def test_so_is_one_whose_answer_a_blocked_loop_has_not_read(new_shop, server, driver):
    shop = await new_shop(server)
    requests = (await long_ones(shop, driver))()
    await until(lambda: held(shop.engine) >= 2)
    await asyncio.sleep(0.4)
    server.execute("SELECT pg_sleep(3)")
    assert [answer.status_code for answer in await requests] == [200, 200]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "pymysql"])
@pytest.mark.parametrize(
    "statement", ["SELECT repeat('x', length(:a) + :n)", "SELECT length(:a), :n"]
)
async def test_so_is_a_long_transfer(started, open_shop, server, driver, statement):
    shop, size = open_shop((relay := started(Relay(server))).url(driver)), [1]

    def work(connection):
        values = (
            {"a": "x", "n": size[0]} if "repeat" in statement else {"a": "x" * size[0], "n": "1"}
        )
        connection.execute(sa.text(statement), values).all()

    route(shop, "/page", work, shop.guard.protect(wait=10))
    for _ in range(3):
        await asyncio.gather(shop.read(), shop.read())
    size[0], relay.bytes_a_second = 2_000_000, 1_000_000
    assert await asyncio.gather(shop.read(), shop.read()) == [None, None]


@two_kinds
async def test_so_is_one_of_a_role_that_has_been_rotated(open_shop, server, driver):
    shop = open_shop(server.url(driver), size=2)
    start = await long_ones(shop, driver)
    server.execute(f"CREATE USER next_{driver}")

    @sa.event.listens_for(getattr(shop.engine, "sync_engine", shop.engine), "do_connect")
    def rotate(dialect, record, arguments, settings):
        settings["user"] = f"next_{driver}"

    assert [answer.status_code for answer in await start()] == [200, 200]


@two_kinds
async def test_so_are_those_that_fill_a_pooler_while_nobody_waits(open_shop, pgbouncer, driver):
    shop = open_shop(pgbouncer(1).url(driver), connect_args=PgBouncer.connect_args(driver))
    shop.page("SELECT pg_sleep(2.5)")
    assert await shop.read() == "real"


@two_kinds
async def test_the_watcher_keeps_no_place_of_a_pooler_in_session_mode(open_shop, pgbouncer, driver):
    shop = open_shop(pgbouncer(2, "pool_mode = session").url(driver), size=4)
    shop.page("SELECT pg_sleep(2)")
    shop.app.get("/plain")(shop.query)
    page = asyncio.create_task(shop.read())
    await until(lambda: any(holder.age > 0.8 for holder in shop.guard.snapshot().holders))
    assert ((await shop.get("/plain")).json(), page.done()) == (1, False)
    assert await page == "real"


@two_kinds
async def test_the_first_statement_of_a_route_on_the_one_connection_that_hangs(
    started, open_shop, server, driver
):
    shop = open_shop((relay := started(Relay(server))).url(driver))
    shop.page("SELECT 1")
    await shop.query()
    stop_pings(shop.engine)
    relay.hang()
    assert [await shop.read(), await shop.read()] == ["fallback", "real"]


@two_kinds
async def test_a_function_that_may_have_stored_is_never_answered_as_refused(
    started, open_shop, server, driver
):
    relay = started(Relay(server))
    shop = open_shop(relay.url(driver), isolation_level="AUTOCOMMIT")

    @shop.app.post("/search")
    async def search():
        await shop.run(lambda connection: connection.exec_driver_sql("SELECT txid_current()"))

    shop.guard.protect("POST /search", fallback=[])
    await shop.post("/search")
    relay.hang()
    with pytest.raises((sa.exc.DBAPIError, OSError)):
        await shop.post("/search")


@on_postgresql
@pytest.mark.parametrize("when", ["before", "after"])
async def test_postgresql_dies_behind_pgbouncer(started, open_shop, driver, when, clock, caplog):
    database = started(PostgreSQL())
    bouncer = started(PgBouncer(database, 5, "server_login_retry = 0.5"))
    shop = open_shop(bouncer.url(driver), connect_args=PgBouncer.connect_args(driver))
    shop.page("SELECT 1")
    if when == "after":
        assert await shop.read() == "real"
    database.kill()
    if when == "before":
        bouncer.kill()
        bouncer.answers = lambda: listening(bouncer.port)
        bouncer.start()
    caplog.set_level(logging.ERROR, "sqlalchemy")
    async with asyncio.timeout(30):
        while tripped(shop) != ["engine"]:
            assert await shop.read() == "fallback"
            await asyncio.sleep(0.02)
    assert shop.guard.snapshot().diagnosis.kind == "unreachable"
    database.start()
    for _ in range(400):
        if await shop.read() == "real":
            break
        await asyncio.sleep(0.05)
    await until(lambda: not tripped(shop))


@on_postgresql
async def test_a_standby_stops_a_read_for_its_recovery(started, open_shop, driver):
    (primary := started(PostgreSQL())).execute("CREATE TABLE listed (n int)")
    primary.execute("ALTER SYSTEM SET max_standby_streaming_delay = 0")
    shop = open_shop((replica := started(Replica(primary))).url(driver))
    shop.page("SELECT pg_sleep(30), count(*) FROM listed")
    page = asyncio.create_task(shop.read())
    await until(
        lambda: replica.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
    )
    primary.execute("ALTER TABLE listed ADD COLUMN more int")
    assert await page == "fallback"


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "psycopg_async", "psycopg2"])
async def test_no_host_of_several_qualifies(open_shop, postgresql, driver):
    host = f"127.0.0.1:{postgresql.port}"
    url = f"postgresql+{driver}://shop@/postgres?host={host}&host={host}"
    shop = open_shop(sa.make_url(url), connect_args={"target_session_attrs": "standby"})
    shop.page("SELECT 1")
    assert await shop.read() == "fallback"
