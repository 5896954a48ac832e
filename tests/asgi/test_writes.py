"""A write is never half done by a refusal, nor reported as refused when it may have been stored."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from fastapi import BackgroundTasks, Depends, HTTPException, Response
from sqlalchemy.ext.asyncio import AsyncEngine

from dbguard import Public, testing
from tests.asgi.conftest import INSERT, Guarded, how
from tests.drivers import POSTGRESQL
from tests.support import ONE, until

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


def write_on(engine):
    with engine.begin() as connection:
        connection.execute(INSERT)


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
@pytest.mark.parametrize("ends", ["in time", "too late"])
async def test_a_started_request_waits_as_the_pool_would(site, method, ends):
    written, go = asyncio.Event(), asyncio.Event()

    @site.app.api_route("/orders", methods=[method])
    @site.guard.protect(wait=0)
    async def order():
        with ThreadPoolExecutor() as executor:  # Nothing can see this commit.
            executor.submit(write_on, site.unguarded).result()
        written.set()
        await go.wait()
        return await site.query()

    request = asyncio.create_task(site.http.request(method, "/orders"))
    await written.wait()
    async with site.full(reserve=True):
        go.set()
        await asyncio.sleep(9 if ends == "in time" else 11)
    response = await request
    assert (how(response), site.orders()) == (200 if ends == "in time" else 500, 1)
    assert "retry-after" not in response.headers


@pytest.mark.real_time
@pytest.mark.parametrize("answers", [None, 409])
async def test_a_deadline_never_makes_a_started_request_try_again(site, answers):
    @site.app.post("/orders")
    @site.guard.protect(deadline=0.01)
    async def order():
        write_on(site.unguarded)
        try:
            async with site.connect() as run:
                await run(lambda connection: connection.exec_driver_sql(ENDLESS).all())
        except sa.exc.OperationalError:
            if answers is None:
                raise
            return Response(status_code=answers)

    assert (how(await site.post("/orders")), site.orders()) == (answers or 500, 1)


@pytest.mark.server
async def test_a_procedure_may_have_committed(open_shop, server, driver):
    postgresql = driver in POSTGRESQL
    server.execute("DROP TABLE IF EXISTS called")
    server.execute("CREATE TABLE called (n int)")
    body = "INSERT INTO called VALUES (1); COMMIT;"
    body = f"LANGUAGE plpgsql AS $$ BEGIN {body} END $$" if postgresql else f"BEGIN {body} END"
    server.execute(f"CREATE OR REPLACE PROCEDURE store_one() {body}")
    shop = open_shop(server.url(driver), isolation_level="AUTOCOMMIT" if postgresql else None)

    @shop.app.api_route("/page", methods=["GET", "POST"])
    async def page():
        await shop.run(lambda connection: connection.exec_driver_sql("CALL store_one()").close())
        sleep = "SELECT pg_sleep(9)" if postgresql else "SELECT 1 FROM called WHERE SLEEP(9)"
        with contextlib.suppress(sa.exc.DBAPIError):
            await shop.run(lambda connection: connection.exec_driver_sql(sleep).all())
        return Response(status_code=502)

    shop.guard.protect("GET /page", "POST /page", fallback=[], deadline=0.3)
    assert [how(await ask("/page")) for ask in (shop.get, shop.post)] == [502, 502]
    assert len(server.execute("SELECT * FROM called")) == 2


async def test_gathered_writes_all_finish(site):
    async def write():
        async with site.connect() as run:
            await asyncio.sleep(1.2)
            await run(lambda connection: (connection.execute(INSERT), connection.commit()))

    @site.app.post("/import")
    async def import_all():
        await asyncio.gather(*(write() for _ in range(20)))

    assert (how(await site.post("/import")), site.orders()) == (200, 20)


@pytest.mark.parametrize("tier", ["normal", "protected", "critical"])
async def test_a_request_is_refused_before_its_handler_starts(site, tier):
    charged = []

    @site.app.post("/orders")
    async def order():
        charged.append(1)
        await site.write()

    if tier != "normal":
        (site.guard.protect if tier == "protected" else site.guard.critical)("/orders")
    await site.post("/orders")
    async with site.full(reserve=True):
        answers = await asyncio.gather(*(site.post("/orders") for _ in range(30)))
    assert (set(map(how, answers)), len(charged), site.orders()) == ({"refused"}, 1, 1)
    await asyncio.sleep(2)
    assert how(await site.post("/orders")) == 200


@pytest.mark.parametrize("before", [0, 0.05, 0.3])
@pytest.mark.slow
async def test_in_a_flood_each_request_is_done_or_never_started(site, before):
    started = []

    @site.app.post("/orders")
    async def order():
        started.append(1)
        await asyncio.sleep(before)
        async with site.connect() as run:
            await asyncio.sleep(0.2)
            await run(lambda connection: (connection.execute(INSERT), connection.commit()))

    requests = []
    for _ in range(400):  # In 4 s, and the pool's timeout of 10, three connections can do 210.
        requests.append(asyncio.create_task(site.post("/orders")))
        await asyncio.sleep(0.01)
    answers = [how(await request) for request in requests]
    assert set(answers) == {200, "refused"}
    assert answers.count(200) == len(started) == site.orders() >= 210


async def test_a_request_that_needs_no_database_is_not_held_up(site):
    site.app.post("/ping")(lambda: "pong")
    await site.post("/ping")
    async with site.full(reserve=True):
        assert (await site.post("/ping")).json() == "pong"


async def test_an_unreachable_database_refuses_even_critical_requests_before_they_start(site):
    engine, started, down = getattr(site.engine, "sync_engine", site.engine), [], []

    @sa.event.listens_for(engine, "do_connect")
    def connect(*_):
        if down:
            raise ConnectionRefusedError

    @site.app.post("/orders")
    @site.guard.critical()
    async def order():
        started.append(1)
        await site.write()

    down.append(True)
    answers = [how(await site.post("/orders")) for _ in range(20)]
    assert (answers, len(started)) == ([500] * 5 + ["refused"] * 15, 5)
    down.clear()
    assert how(await site.post("/orders")) == 200


async def test_a_search_by_post_is_safe_until_it_writes(site):
    go = asyncio.Event()

    @site.app.post("/search")
    async def search(write: bool = False):
        if write:
            await site.write()
            await go.wait()
        return await site.query()

    site.guard.protect("POST /search", fallback=[])
    writing = asyncio.create_task(site.post("/search?write=1"))
    await until(site.orders)
    async with site.full():
        go.set()
        assert how(await site.post("/search")) == "fallback"
        await asyncio.sleep(3)
    assert (await writing).json() == 1


async def test_a_test_can_refuse_an_unsafe_request(site):
    site.app.post("/orders")(site.write)
    with testing.exhausted(site.guard):
        assert (how(await site.post("/orders")), site.orders()) == ("refused", 0)


@pytest.mark.parametrize("critical", [False, True])
@pytest.mark.parametrize("second", ["after an await", "in a background task"])
async def test_sync_code_on_the_loop_takes_any_free_connection(
    sync_engine, new_guard, tmp_path, second, critical
):
    site = Guarded(engine := sync_engine(), new_guard(engine), tmp_path / "shop.db")

    async def write():
        write_on(engine)

    @site.app.post("/orders")
    async def order(background: BackgroundTasks):
        await write()
        await asyncio.sleep(1)
        return await write() if second == "after an await" else background.add_task(write)

    if critical:
        site.guard.critical("/orders")
    requests = [asyncio.create_task(site.post("/orders")) for _ in range(38)]
    await until(lambda: site.orders() == 38)
    async with site.full():
        assert {how(await request) for request in requests} == {200}
    assert site.orders() == 76


@pytest.mark.parametrize("recipe", [False, True], ids=["default", "explicit BEGIN"])
@pytest.mark.parametrize("writes", [False, True])
async def test_a_commit_counts_only_after_a_write(site, recipe, writes):
    engine = site.engine.sync_engine if isinstance(site.engine, AsyncEngine) else site.engine
    if recipe:
        sa.event.listen(engine, "connect", lambda own, _: setattr(own, "isolation_level", None))
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    def transaction(connection):
        with connection.begin():
            connection.execute(INSERT if writes else ONE)

    async def dependency():
        async with site.connect() as run:
            await run(transaction)

    @site.app.get("/page", dependencies=[Depends(dependency)])
    @site.guard.protect(fallback=[])
    async def page():
        with testing.exhausted(site.guard):
            return await site.query()

    assert how(await site.get("/page")) == (200 if writes else "fallback")


@pytest.mark.parametrize("cache", [None, Public(0.001)])
@pytest.mark.parametrize("answer", [409, 200])
async def test_a_lock_that_was_not_waited_for_counts_as_nothing(
    open_shop, server, driver, answer, cache
):
    server.execute("CREATE TABLE IF NOT EXISTS seats (n int PRIMARY KEY)")
    server.execute("DELETE FROM seats")
    server.execute("INSERT INTO seats VALUES (1)")
    shop, lock = open_shop(server.url(driver)), "SELECT n FROM seats FOR UPDATE"

    @shop.app.get("/seat")
    @shop.guard.protect(fallback=[], cache=cache)
    async def seat():
        try:
            await shop.run(lambda connection: connection.exec_driver_sql(f"{lock} NOWAIT"))
        except sa.exc.DBAPIError:
            return Response(status_code=answer)

    with sa.create_engine(server.url(), poolclass=sa.NullPool).begin() as other:
        other.exec_driver_sql(lock)
        assert [how(await shop.get("/seat")) for _ in range(8)] == [answer] * 8
    seen = shop.guard.snapshot()
    assert ({lane.breaker for lane in seen.lanes}, seen.diagnosis.kind) == ({"closed"}, "calm")


@pytest.mark.parametrize("cache", [None, Public(60)])
@pytest.mark.parametrize(
    ("then", "status", "expected"),
    [
        ("repeats it", 404, 404),
        ("repeats it", 200, 200),
        ("asks something else", 404, 404),
        ("asks something else", 200, "fallback"),
        ("gives up", 404, "fallback"),
    ],
)
async def test_a_dropped_connection_that_the_app_gets_over(site, then, status, expected, cache):
    def drops(cursor, statement, *_):
        if failing:
            failing.clear()
            raise ConnectionResetError

    failing = []
    await site.query()
    sa.event.listen(getattr(site.engine, "sync_engine", site.engine), "do_execute", drops)

    @site.app.get("/page")
    @site.guard.protect(fallback=[], cache=cache)
    async def page():
        failing.append(True)
        with pytest.raises(ConnectionResetError):
            await site.query()
        if then == "repeats it":
            await site.query()
        elif then != "gives up":
            async with site.connect() as run:
                await run(lambda connection: connection.exec_driver_sql("SELECT 2").all())
        if status == 404:
            raise HTTPException(404)

    assert how(await site.get("/page")) == expected


async def test_a_connection_that_the_server_ended_is_retried(open_shop, server, driver):
    shop = open_shop(server.url(driver))
    own, kill = "SELECT connection_id()", "KILL {}"
    if driver in POSTGRESQL:
        own, kill = "SELECT pg_backend_pid()", "SELECT pg_terminate_backend({}, 5000)"

    def query_once_ended(connection):
        server.execute(kill.format(connection.exec_driver_sql(own).scalar()))
        for _ in range(10_000):  # The server may take a moment to end the session.
            connection.scalar(ONE)

    @shop.app.get("/page")
    async def page():
        with pytest.raises(sa.exc.DBAPIError):
            await shop.run(query_once_ended)
        await shop.query()
        raise HTTPException(404)

    assert how(await shop.get("/page")) == 404
