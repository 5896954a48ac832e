"""What differs between MariaDB and MySQL itself, on both. `make test-mysql` runs the latter."""

import asyncio

import pytest
import sqlalchemy as sa

from tests.database.servers.test_deadlines import route
from tests.database.servers.test_watcher import inside, stuck
from tests.servers import MariaDB, MySQL
from tests.support import hooks, until
from tests.troubled_app import TOKEN
from tests.troubles import SIGNED

pytestmark = [pytest.mark.server, pytest.mark.parametrize("driver", ["pymysql", "asyncmy"])]
KINDS = [MariaDB, pytest.param(MySQL, marks=pytest.mark.sweep)]
LOCK_TABLES = (
    "--performance-schema",
    "--performance-schema-instrument=wait/lock/metadata/sql/mdl=ON",
)


@pytest.fixture(scope="module", params=KINDS)
def server(request):
    if request.param.missing():
        pytest.skip("`make test-mysql` installs it")
    with request.param(*LOCK_TABLES) as started:
        yield started


def asleep(server):
    return [row for row in server.execute("SHOW PROCESSLIST") if row.State == "User sleep"]


def as_user(server, driver, table, rights=None):
    server.execute(f"CREATE USER {table}@'127.0.0.1'")
    server.execute(f"GRANT ALL ON test.* TO {table}@'127.0.0.1'")
    if rights:
        server.execute(f"GRANT {rights} ON *.* TO {table}@'127.0.0.1'")
    return sa.make_url(server.url(driver)).set(username=table)


@pytest.mark.parametrize(
    "statement",
    ["SELECT SLEEP(60), '\N{PARTY POPPER} and a longer text'", "\tSELECT\tSLEEP(60);\r\n"],
    ids=["emoji", "white space"],
)
async def test_a_deadline_stops_any_text(open_shop, server, driver, statement, caplog):
    (shop := open_shop(server.url(driver))).page(statement, deadline=1)
    page = asyncio.create_task(shop.read())
    await until(lambda: (seen := inside(shop)) and seen.own_active)
    assert (await page, asleep(server)) == ("fallback", [])
    assert "could not" not in caplog.text


@pytest.mark.parametrize("zone", ["+09:00", "-09:00"])
async def test_a_row_lock_has_its_holder_and_its_age(
    open_shop, server, driver, table, other, sync_engine, zone
):
    options = {"init_command": f"SET time_zone = '{zone}'"}
    shop = open_shop(server.url(driver), connect_args=options)
    with sync_engine(url=server.url()).connect() as innocent:
        innocent.exec_driver_sql(f"INSERT INTO {table} VALUES (9)")
        await asyncio.sleep(1.1)
        other.exec_driver_sql(change := f"UPDATE {table} SET n = 1 WHERE n = 1")
        async with stuck([shop], other, change):
            await until(lambda: [each.certain for each in inside(shop).blockers] == [True])
            (root,) = inside(shop).blockers
    assert (root.session, root.table, root.migration) == (other.info["session"], table, None)
    assert 0 <= root.age < 60


async def test_a_holder_that_the_server_does_not_name_is_not_guessed(
    open_shop, server, driver, table, other
):
    shop = open_shop(as_user(server, driver, table, "PROCESS"))
    other.exec_driver_sql(change := f"UPDATE {table} SET n = 1 WHERE n = 1")
    async with stuck([shop], other, change, count=1) as root:
        hidden = inside(shop).hidden
    if isinstance(server, MySQL):
        assert (root.session, root.certain, "performance_schema" in hidden) == (None, False, True)
    else:
        assert root.session == other.info["session"]


async def test_the_chain_of_a_migration_and_the_end_of_its_holder(
    open_shop, server, driver, table, other
):
    shop = open_shop(server.url(driver))
    shop.app.mount("/status", shop.guard.status_app(token=TOKEN))
    other.exec_driver_sql(f"SELECT n FROM {table}")
    change = f"ALTER TABLE {table} ADD COLUMN more int"
    altering = asyncio.create_task(asyncio.to_thread(server.execute, change))
    await until(lambda: "metadata lock" in str(server.execute("SHOW PROCESSLIST")))
    async with stuck([shop], other, f"SELECT n FROM {table}", count=1):
        await until(lambda: inside(shop).blockers[0].waiting == 2)
        (root,) = inside(shop).blockers
        assert (root.session, root.migration.statement) == (other.info["session"], change)
        action = {"action": "cancel", "target": f"{root.session}"}
        question = await shop.post("/status/controls", json=action, headers=SIGNED)
        action["confirm"] = question.json()["confirm"]
        assert (await shop.post("/status/controls", json=action, headers=SIGNED)).status_code == 200
        await altering
        other.invalidate()


async def test_a_right_that_is_granted_later_is_noticed(open_shop, server, driver, table):
    shop = open_shop(as_user(server, driver, table))

    async def hidden(path):
        await until(lambda: inside(shop) is None)
        route(shop, path, lambda connection: connection.exec_driver_sql("DO SLEEP(1.2)").close())
        page = asyncio.create_task(shop.get(path))
        await until(lambda: inside(shop))
        seen = inside(shop)
        await page
        return seen.hidden

    assert "Grant PROCESS" in await hidden("/before")
    server.execute(f"GRANT PROCESS ON *.* TO {table}@'127.0.0.1'")
    await asyncio.sleep(0.3)  # A right reaches only new connections, and the last one is closing.
    assert await hidden("/after") == ""


async def test_a_read_only_server_is_noticed(open_shop, server, driver, table):
    shop = open_shop(as_user(server, driver, table), size=1)

    def session(connection):
        return connection.exec_driver_sql("SELECT CONNECTION_ID()").scalar()

    first = await shop.run(session)
    assert [link.identity.read_only for link in hooks(shop.engine).server.links.all()][:1] == [
        False
    ]
    server.execute("SET GLOBAL read_only = 1")
    try:
        with pytest.raises(sa.exc.DBAPIError, match="read-only"):
            await shop.run(lambda c: c.exec_driver_sql(f"INSERT INTO {table} VALUES (2)"))
    finally:
        server.execute("SET GLOBAL read_only = 0")
    assert await shop.run(session) != first
