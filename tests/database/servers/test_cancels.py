"""Statements that are cancelled on the server, on every driver."""

import asyncio
import random
import threading

import asyncpg
import pytest

from dbguard import Overloaded
from tests.database.servers.test_deadlines import endless
from tests.drivers import MARIADB, POSTGRESQL, SQLITE, sqlite_url
from tests.servers import PgBouncer
from tests.support import exhausted, held, hooks, until, waiting

pytestmark = pytest.mark.real_time
everywhere = pytest.mark.parametrize("driver", POSTGRESQL + MARIADB + SQLITE)
each_kind = pytest.mark.parametrize(
    "driver", ["asyncpg", "psycopg", "psycopg2", "pymysql", "asyncmy", "pg8000", "mysqldb"]
)


@pytest.fixture
def url(request, driver, tmp_path):
    if driver in SQLITE:
        return sqlite_url(driver, tmp_path)
    return request.getfixturevalue("postgresql" if driver in POSTGRESQL else "mariadb").url(driver)


def running(shop):
    return [permit for permit in hooks(shop.engine).admission.permits() if permit.running]


def choose(shop, permit):
    """Does as the gate would on choosing this hold, if it runs the statement that is marked."""
    statement = permit.statement
    if statement is not None and "aimed" in statement[2].statement:
        permit.slot.refusal = Overloaded("Cancelled.", "cancelled")
        hooks(shop.engine).admission.start_cancel(permit)
        permit.slot.refusal = None  # Otherwise the next statement would be refused as well.


async def cancelled(shop, request):
    async with asyncio.timeout(30):
        while not request.done():
            for permit in running(shop):
                choose(shop, permit)
            await asyncio.sleep(0.01)
    return await request


class Visit:
    """A request whose client can leave."""

    def __init__(self, app, path, method="GET"):
        self.status, self._messages = None, asyncio.Queue()
        self._messages.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": []}
        self.task = asyncio.create_task(app(scope, self._messages.get, self._send))

    def leave(self):
        self._messages.put_nowait({"type": "http.disconnect"})

    async def _send(self, message):
        self.status = message.get("status", self.status)


@everywhere
async def test_reads_whose_clients_have_gone_make_room(open_shop, url, driver):
    shop, began = open_shop(url, size=3), []

    @shop.app.get("/export")
    async def export():
        await shop.run(lambda c: (began.append(1), c.exec_driver_sql(endless(driver)).all()))

    shop.app.get("/cheap")(shop.query)
    visits = [Visit(shop.app, "/export")]
    await until(lambda: running(shop))  # From now on, the route's requests wait at the door.
    visits += [Visit(shop.app, "/export") for _ in range(4)]
    await until(lambda: (len(running(shop)), waiting(shop.engine)) == (2, 3))
    stays = Visit(shop.app, "/export")
    for visit in visits:
        visit.leave()
    await until(lambda: len(began) == 3 and sum(visit.task.done() for visit in visits) >= 4)
    assert (await shop.get("/cheap")).json() == 1
    assert not stays.task.done()
    stays.leave()
    ended = asyncio.gather(*(visit.task for visit in (*visits, stays)))
    while not ended.done():  # They are stopped only when there is a need.
        with exhausted(shop.engine):
            cheap = asyncio.create_task(shop.get("/cheap"))
            await asyncio.wait([cheap, ended], return_when=asyncio.FIRST_COMPLETED)
        assert (await cheap).json() == 1
    await ended
    assert len(began) == 3
    assert [(await shop.get("/cheap")).json() for _ in range(4)] == [1] * 4


@everywhere
@pytest.mark.slow
async def test_in_an_overload_only_reads_that_wrote_nothing_are_cancelled(open_shop, url, driver):
    shop, over, outcomes = open_shop(url, size=4), threading.Event(), {}
    slice_ = {"p": "SELECT pg_sleep(0.3)", "m": "SELECT SLEEP(0.3)"}.get(url[0])
    unknown = "SELECT sign(n) FROM (SELECT 1 AS n) AS one"  # It might have written.

    def route(path, method, before):
        def work(connection):
            before(connection)
            if path == "/read":
                connection.exec_driver_sql(endless(driver)).all()
            while not over.is_set():
                connection.exec_driver_sql(slice_ or "SELECT 1").all()

        async def endpoint():
            await shop.run(work)

        shop.app.add_api_route(path, endpoint, methods=[method])
        outcomes[path] = asyncio.create_task(shop.client.request(method, path))

    shop.app.get("/cheap")(shop.query)
    route("/post", "POST", lambda _: None)
    route("/wrote", "GET", lambda c: c.exec_driver_sql("CREATE TEMPORARY TABLE notes (n int)"))
    route("/called", "GET", lambda c: (c.exec_driver_sql(unknown).all(), c.commit()))
    await until(lambda: held(shop.engine) == 3)
    route("/read", "GET", lambda _: None)
    await until(lambda: held(shop.engine) == 4)
    cheap = []
    try:
        while not outcomes["/read"].done() and len(cheap) < 1500:
            cheap.append(asyncio.create_task(shop.get("/cheap")))
            await asyncio.sleep(0.02)
    finally:
        over.set()
    assert {answer.status_code for answer in await asyncio.gather(*cheap)} == {200}
    answers = {path: await outcome for path, outcome in outcomes.items()}
    assert answers.pop("/read").headers["x-dbguard"] == "refused"
    assert {answer.status_code for answer in answers.values()} == {200}


@everywhere
@pytest.mark.slow
async def test_a_cancel_never_hits_another_statement(open_shop, url, driver):
    """Each is aimed at a statement that ends at about the moment when the cancel arrives."""
    # Otherwise PyMySQL takes longer to open a side connection than a statement runs.
    options = {"connect_args": {"ssl_disabled": True}} if driver == "pymysql" else {}
    shop, chance, stopped = open_shop(url, size=3, **options), random.Random(1), []
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) "

    def statement(mark, share):
        if driver in SQLITE:
            rows = counting.format(int(share * 3000) + 1)
            return f"{rows} SELECT min(i) - 1 AS {mark} FROM n"
        seconds = round(share * 0.004, 5)
        if driver in POSTGRESQL:  # An unknown function might write, and would not be cancelled.
            return f"SELECT 0 AS {mark} FROM pg_sleep({seconds})"
        return f"SELECT SLEEP({seconds}) AS {mark}"

    def work(connection):
        try:
            connection.exec_driver_sql(statement("aimed", chance.random())).all()
        except Overloaded:
            stopped.append(1)
            connection.rollback()
        # MariaDB's SLEEP gives 1 if it was interrupted.
        assert connection.exec_driver_sql(statement("innocent", 0.3)).scalar() == 0

    @shop.app.get("/race")
    async def race():
        await shop.run(work)

    async def visit():
        for _ in range(250):
            assert (await shop.get("/race")).status_code in (200, 503)

    visits = asyncio.gather(visit(), visit())
    while not visits.done():
        for permit in running(shop):
            choose(shop, permit)
        await asyncio.sleep(chance.random() * 0.004)
    await visits
    assert 0 < len(stopped) < 500


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_a_cancel_that_hits_begin_spoils_no_later_transaction(
    open_shop, server, driver, monkeypatch
):
    shop = open_shop(server.url(driver), size=1)

    @shop.app.get("/page")
    async def page():
        await shop.run(lambda connection: connection.exec_driver_sql("SELECT 1 AS aimed").all())

    await shop.get("/page")
    execute, slow = asyncpg.Connection.execute, ["SELECT pg_sleep(20); "]

    def delayed(connection, text):
        return execute(connection, slow.pop() + text if slow and "BEGIN" in text else text)

    monkeypatch.setattr(asyncpg.Connection, "execute", delayed)
    request = asyncio.create_task(shop.get("/page"))
    await until(
        lambda: server.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
    )
    assert (await cancelled(shop, request)).status_code == 503
    assert (await shop.get("/page")).status_code == 200


@each_kind
async def test_a_frozen_server_holds_up_nobody(open_shop, server, driver):
    shop = open_shop(server.url(driver), size=3)

    @shop.app.get("/export")
    async def export():
        await shop.run(lambda c: c.exec_driver_sql(f"{endless(driver)} /* aimed */").all())

    shop.app.get("/health")(lambda: "ok")
    request = asyncio.create_task(shop.get("/export"))
    await until(lambda: running(shop))
    server.freeze()
    before = set(threading.enumerate())
    try:
        for _ in range(20):
            choose(shop, running(shop)[0])
            assert (await shop.get("/health")).json() == "ok"
        assert sum(t.name == "dbguard-cancel" for t in set(threading.enumerate()) - before) <= 1
    finally:
        server.thaw()
    assert (await cancelled(shop, request)).status_code == 503
    assert await shop.query() == 1


@pytest.mark.parametrize("driver", POSTGRESQL)
async def test_through_a_full_pgbouncer(open_shop, pgbouncer, driver):
    """The second is still in the pooler's queue when it is chosen."""
    shop = open_shop(pgbouncer(1).url(driver), connect_args=PgBouncer.connect_args(driver))
    shop.app.get("/quick")(shop.query)
    statement = ["SELECT 1"]

    @shop.app.get("/export")
    async def export():
        await shop.run(lambda c: c.exec_driver_sql(statement[0]).all())

    await asyncio.gather(shop.get("/export"), shop.get("/export"))
    await asyncio.gather(shop.query(), shop.query(), shop.query())
    statement[0] = f"{endless(driver)} /* aimed */"
    requests = asyncio.gather(shop.get("/export"), shop.get("/export"))
    assert [answer.status_code for answer in await cancelled(shop, requests)] == [503, 503]
    assert (await shop.get("/quick")).json() == 1


@each_kind
async def test_the_extra_connection_is_closed(open_shop, server, driver):
    shop = open_shop(server.url(driver), size=2)
    count = (
        "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
        if driver in POSTGRESQL
        else "SELECT count(*) FROM information_schema.PROCESSLIST"
    )
    shop.page(f"{endless(driver)} /* aimed */")
    await shop.query()
    pool = getattr(shop.engine, "sync_engine", shop.engine).pool

    def outside_the_pool():
        """A ping may add a connection to the pool, which is no leak."""
        return server.execute(count)[0][0] - pool.checkedin() - pool.checkedout()

    before = outside_the_pool()
    assert await cancelled(shop, asyncio.create_task(shop.read())) == "fallback"
    await until(lambda: outside_the_pool() <= before)
