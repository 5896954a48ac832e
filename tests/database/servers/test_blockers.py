"""Ending a session that blocks others."""

import asyncio

import pytest

from tests.database.servers.test_watcher import stuck
from tests.drivers import POSTGRESQL
from tests.support import until
from tests.troubled_app import TOKEN
from tests.troubles import SIGNED

pytestmark = pytest.mark.server


@pytest.fixture
def shop(open_shop, server, driver):
    shop = open_shop(server.url(driver))
    shop.app.mount("/status", shop.guard.status_app(token=TOKEN))

    async def cancel(session, confirm=None):
        action = {"action": "cancel", "target": f"{session}", "confirm": confirm}
        answer = await shop.post("/status/controls", json=action, headers=SIGNED)
        return answer.status_code, answer.json()

    shop.cancel = cancel
    return shop


async def certain(shop):
    def root():
        inside = shop.guard.snapshot().engines[0].inside
        return inside and next((each for each in inside.blockers if each.certain), None)

    await until(root)
    return root()


async def test_it_says_what_is_lost_and_then_ends_the_session(shop, server, table, other):
    other.exec_driver_sql(f"UPDATE {table} SET n = 7 WHERE n = 1")
    session = other.info["session"]
    async with stuck([shop], other, f"SELECT n FROM {table} WHERE n = 1 FOR UPDATE"):
        await certain(shop)
        assert (await shop.cancel(session + 1))[0] == 400
        status, question = await shop.cancel(session)
        assert (status, "Its uncommitted changes will be rolled back" in question["detail"]) == (
            409,
            True,
        )
        assert (await shop.cancel(session, "another"))[0] == 400
        assert other.exec_driver_sql("SELECT 1").scalar() == 1
        status, answer = await shop.cancel(f"Session {session}", question["confirm"])
        assert (status, f"Session {session} was ended" in answer["detail"]) == (200, True)
        await until(lambda: not shop.guard.snapshot().holders)
        other.invalidate()
    assert not server.execute(f"SELECT n FROM {table} WHERE n = 7")


async def test_a_session_that_has_begun_another_transaction_is_left_alone(
    shop,
    table,
    other,
    monkeypatch,
    driver,
):
    other.exec_driver_sql(change := f"UPDATE {table} SET n = 1 WHERE n = 1")
    async with stuck([shop], other, change):
        await certain(shop)
        seen = shop.guard.snapshot()
        _, question = await shop.cancel(other.info["session"])
    # The snapshot may be up to two seconds behind the server.
    monkeypatch.setattr(shop.app.routes[-2].app._actions, "snapshot", lambda: seen)
    other.exec_driver_sql(change)
    await asyncio.sleep(0 if driver in POSTGRESQL else 0.15)  # MariaDB's list is that old.
    status, answer = await shop.cancel(other.info["session"], question["confirm"])
    assert (status, "left alone" in answer["detail"]) == (400, True)
    assert other.exec_driver_sql("SELECT 1").scalar() == 1
