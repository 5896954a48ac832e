"""An engine for each tenant."""

import asyncio
import gc
import threading
import weakref

import pytest
import sqlalchemy as sa
from prometheus_client import generate_latest

from dbguard._database.server import Server
from tests.database.servers.test_deadlines import route
from tests.drivers import ASYNC, POSTGRESQL, DriverShop
from tests.support import ONE, gate_of, held, hooks, until, waiting

pytestmark = pytest.mark.server
on_psycopg = pytest.mark.parametrize("driver", ["psycopg"])
NAP = "SELECT 'real' FROM pg_sleep(0.4)"


@pytest.fixture
def tenants(new_guard, server, driver, table, sync_engine, async_engine):
    """Makes shops of one guard, whose user may have four connections."""
    if driver in POSTGRESQL:
        server.execute(f"CREATE USER {table} CONNECTION LIMIT 4")
    else:
        server.execute(f"CREATE USER {table}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 4")
    guard = new_guard()

    def new(driver=driver, user=table):
        url = sa.make_url(server.url(driver)).set(username=user)
        guard.attach(engine := (async_engine if driver in ASYNC else sync_engine)(url=url))
        shop = DriverShop(engine, guard, None)
        shop.app.get("/page")(shop.query)
        return shop

    return new


async def test_idle_connections_of_other_engines_are_given_up(tenants, driver):
    if driver == "cymysql":
        pytest.skip("it takes a refused login for a lost connection")
    shops = [tenants() for _ in range(10)]
    assert [await shop.read() for shop in shops] == [1] * 10
    assert await asyncio.gather(*(shop.read() for shop in shops * 2)) == [1] * 20
    assert not any(shop.engine.pool.checkedout() for shop in shops)


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_across_threads_and_tasks_but_not_for_another_roles_limit(tenants, driver):
    bystander = tenants(user="shop")
    await bystander.run(lambda connection: connection.info.update(kept=True))
    shops = [tenants(each) for each in ["asyncpg"] * 4 + ["psycopg"] * 4]
    assert [await shop.read() for shop in shops * 2] == [1] * 16
    assert await bystander.run(lambda connection: connection.info.get("kept"))


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_a_task_that_is_cancelled_as_it_makes_room_leaks_nothing(tenants, monkeypatch):
    shops, late = [tenants() for _ in range(4)], tenants()
    assert [await shop.read() for shop in shops] == [1] * 4
    monkeypatch.setattr("dbguard._database.full_server.SESSION_ENDS", 60)
    query = asyncio.create_task(late.query())
    await until(lambda: hooks(shops[0].engine).freed_at > 0)
    await asyncio.wait([query], timeout=0.2)
    query.cancel()
    await until(lambda: held(late.engine) == 0)


@on_psycopg
async def test_one_thread_serves_all_and_idle_engines_cost_no_round(
    new_guard, sync_engine, server, clock, monkeypatch
):
    earlier, guard = set(threading.enumerate()), new_guard()
    for _ in range(50):
        guard.attach(engine := sync_engine(None, server.url(), poolclass=sa.NullPool), capacity=1)
        with guard.lane("tenant"), engine.connect() as connection:
            connection.scalar(ONE)
    assert [each.name for each in set(threading.enumerate()) - earlier].count("dbguard") == 1
    await until(lambda: clock.skip(1) or not guard._components.engines.in_use())
    monkeypatch.setattr(Server, "round", lambda *_: pytest.fail("a round ran"))
    await until(lambda: "dbguard" not in {x.name for x in set(threading.enumerate()) - earlier})


@on_psycopg
@pytest.mark.parametrize("how", ["dropped", "detached"])
async def test_an_engine_that_has_gone_leaves_nothing(new_guard, registry, server, table, how):
    guard = new_guard(name="shop")
    guard.attach_all()
    engine = sa.create_engine(server.url(), connect_args={"application_name": table})
    shop = DriverShop(engine, guard, registry)
    route(shop, "/page", lambda connection: connection.scalar(sa.text(NAP)))
    assert await shop.read() == "real"
    assert b'engine="postgres"' in generate_latest(registry)
    gate = weakref.ref(gate_of(engine))
    if how == "detached":
        guard.detach(engine)
        guard.detach(engine)
        assert (await shop.read(), hooks(engine)) == ("real", None)
    engine.dispose()
    if how == "dropped":
        engine = shop.engine = None
    await until(lambda: gc.collect() < 0 or gate() is None)
    assert b"engine=" not in generate_latest(registry)
    sessions = f"SELECT 1 FROM pg_stat_activity WHERE application_name = '{table}'"
    await until(lambda: not server.execute(sessions))


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_those_who_wait_go_on_when_their_engine_is_detached(open_shop, server, driver):
    shop = open_shop(server.url(driver), size=1)

    @shop.app.get("/page")
    async def page():
        await shop.run(lambda connection: connection.exec_driver_sql("SELECT pg_sleep(0.1)"))

    pages = asyncio.gather(*(shop.get("/page") for _ in range(4)))
    await until(lambda: waiting(shop.engine) == 3)
    shop.guard.detach(shop.engine)
    async with asyncio.timeout(10):
        assert {answer.status_code for answer in await pages} == {200}
    shop.guard.attach(shop.engine)
    assert ((await shop.get("/page")).status_code, held(shop.engine)) == (200, 0)


@on_psycopg
@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_a_transaction_that_chose_to_be_read_only_costs_no_connection(
    open_shop, server, driver, table, mode
):
    shop = open_shop(server.url(driver), {"mode": mode}, size=1)

    def work(connection):
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        with pytest.raises(sa.exc.DBAPIError, match="read-only"):
            connection.exec_driver_sql(f"DELETE FROM {table}")
        return connection.info.setdefault("mark", object())

    assert await shop.run(work) is await shop.run(work)
    assert hooks(shop.engine).health.read_only_at < 0
