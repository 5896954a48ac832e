"""Saturation that a checkout does not show, on real servers."""

import asyncio
import threading

import pytest
import sqlalchemy as sa

from tests.drivers import POSTGRESQL, tripped
from tests.servers import PgBouncer
from tests.support import gate_of, held, hooks, until, waiting

pytestmark = pytest.mark.server


def lane_of(shop, name):
    return next(lane for lane in gate_of(shop.engine).lanes.values() if lane.spec.name == name)


@pytest.mark.parametrize("driver", POSTGRESQL)
async def test_pgbouncers_own_timeout_counts_against_the_lane(
    open_shop, pgbouncer, driver, sync_engine
):
    bouncer = pgbouncer(1, "query_wait_timeout = 0.05")
    shop = open_shop(bouncer.url(driver), size=10, connect_args=PgBouncer.connect_args(driver))
    shop.page("SELECT 1", wait=5)
    assert await shop.read() == "real"
    await asyncio.sleep(0.2)  # For any count of the pooler's places to begin.
    await until(lambda: not held(shop.engine))
    with sync_engine(url=bouncer.url()).begin() as other_service:
        other_service.exec_driver_sql("SELECT 1")
        assert [await shop.read() for _ in range(6)] == ["fallback"] * 6
    assert tripped(shop) == ["GET /page"]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_lane_that_fills_an_unrecognised_pooler_is_cut_without_critical_traffic(
    open_shop, pgbouncer, driver, monkeypatch
):
    monkeypatch.setattr("dbguard._database.drivers.session_of", lambda _: None)
    shop = open_shop(pgbouncer(2).url(driver), size=20, connect_args=PgBouncer.connect_args(driver))
    shop.page("SELECT pg_sleep(0.3)")
    shop.app.get("/cheap")(shop.query)
    await shop.get("/cheap")
    await shop.read()
    gate, stop = gate_of(shop.engine), asyncio.Event()

    async def caller(path):
        while not stop.is_set():
            await shop.get(path)
            await asyncio.sleep(0.02)

    async with asyncio.TaskGroup() as callers:
        for path in ["/page"] * 12 + ["/cheap"] * 2:
            callers.create_task(caller(path))
        try:
            # At the pooler's own size few pings are late, so a further cut is a matter of chance.
            await until(lambda: gate.budget <= 2)
        finally:
            stop.set()
    assert shop.requests("GET /cheap", "served") > 1


@pytest.mark.parametrize("driver", POSTGRESQL)
@pytest.mark.parametrize(("places", "taken"), [(5, range(3, 5)), (20, range(6, 9))])
async def test_slow_work_grows_behind_pgbouncer_but_leaves_a_place_for_orders(
    open_shop, pgbouncer, postgresql, sync_engine, driver, places, taken
):
    options = {"connect_args": PgBouncer.connect_args(driver)}
    shop = open_shop(pgbouncer(places).url(driver), size=10, **options)
    shop.page("SELECT pg_advisory_xact_lock_shared(7)", wait=60)
    shop.app.post("/orders")(shop.guard.critical()(shop.query))
    with sync_engine(url=postgresql.url()).begin() as blocker:
        blocker.exec_driver_sql("SELECT pg_advisory_xact_lock(7)")
        pages = asyncio.gather(*(shop.read() for _ in range(10)))
        stuck = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        await until(lambda: blocker.exec_driver_sql(stuck).scalar() in taken)
        for _ in range(50):
            assert (await shop.post("/orders")).json() == 1
        assert blocker.exec_driver_sql(stuck).scalar() in taken
    assert await pages == ["real"] * 10
    await until(lambda: shop.engine.pool.checkedout() == 0)


@pytest.mark.parametrize("driver", POSTGRESQL)
async def test_the_server_itself_is_not_taken_for_a_pooler(open_shop, postgresql, driver):
    shop = open_shop(postgresql.url(driver))
    shop.page("SELECT 1")
    assert await shop.read() == "real"
    assert hooks(shop.engine).max_connections
    assert not hooks(shop.engine).pooled


async def test_a_server_with_little_room_makes_requests_queue_not_fail(open_shop, server, driver):
    if driver == "cymysql":
        pytest.skip("it takes a refused login for a lost connection")
    user = f"three_{driver}"
    if driver in POSTGRESQL:
        server.execute(f"CREATE USER {user} CONNECTION LIMIT 3")
    else:
        server.execute(f"CREATE USER {user}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 3")
    shop = open_shop(sa.make_url(server.url(driver)).set(username=user), size=10)
    nap = "SELECT pg_sleep(0.02)" if driver in POSTGRESQL else "SELECT SLEEP(0.02)"

    @shop.app.post("/orders")
    @shop.guard.critical()
    async def order():
        await shop.run(lambda connection: connection.exec_driver_sql(nap))

    await shop.post("/orders")
    answers = await asyncio.gather(*(shop.post("/orders") for _ in range(12)))
    assert {answer.status_code for answer in answers} == {200}
    assert gate_of(shop.engine).capacity <= 4
    assert tripped(shop) == []


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_pgbouncer_with_no_room_for_a_client(open_shop, pgbouncer, driver, sync_engine):
    bouncer = pgbouncer(1, "max_client_conn = 1")
    shop = open_shop(bouncer.url(driver), connect_args=PgBouncer.connect_args(driver))
    shop.page("SELECT 1")
    with sync_engine(url=bouncer.url()).connect():
        assert [await shop.read() for _ in range(6)] == ["fallback"] * 6
    assert tripped(shop) == ["engine"]


@pytest.mark.parametrize("driver", ["psycopg"])
@pytest.mark.parametrize("size", [1, 2, 3])
async def test_a_tiny_pool_serves_a_burst_and_puts_orders_first(open_shop, server, driver, size):
    shop, go, served = open_shop(server.url(driver), size=size), threading.Event(), []

    def route(name):
        async def endpoint():
            await shop.run(lambda _: (served.append(name), name == "orders" or go.wait(30)))

        shop.app.get(f"/{name}")(endpoint)

    route("orders"), route("report")
    shop.guard.critical("/orders")
    reports = [asyncio.create_task(shop.get("/report")) for _ in range(8)]
    await until(lambda: served and lane_of(shop, "GET /report").waiting == 7)
    order = asyncio.create_task(shop.get("/orders"))
    await until(lambda: order.done() or (size == 1 and waiting(shop.engine) == 8))
    go.set()
    assert {answer.status_code for answer in await asyncio.gather(order, *reports)} == {200}
    assert (served[:2], held(shop.engine)) == (["report", "orders"], 0)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_job_with_no_connection_yet_waits_while_the_server_is_full(
    open_shop, postgresql, driver, sync_engine
):
    postgresql.execute(f"CREATE USER one_{driver} CONNECTION LIMIT 1")
    shop = open_shop(sa.make_url(postgresql.url(driver)).set(username=f"one_{driver}"))
    own_url = sa.make_url(postgresql.url()).set(username=f"one_{driver}")
    with sync_engine(None, own_url, poolclass=sa.NullPool).connect():
        run = asyncio.create_task(shop.guard.job("export")(shop.query)())
        await asyncio.sleep(1)
    assert await run == 1
