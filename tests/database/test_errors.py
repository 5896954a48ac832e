"""A refusal is also the error that the app would have met without dbguard."""

import copy
import pickle

import pytest
import sqlalchemy as sa
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from dbguard import Overloaded
from tests.drivers import ASYNC, DriverShop, tripped
from tests.ports import free_port
from tests.support import ONE

KINDS = {
    **dict.fromkeys(("timeout", "breaker", "full", "gone"), sa.exc.TimeoutError),
    **dict.fromkeys(("unreachable", "deadline", "cancelled"), OperationalError),
}


@pytest.mark.parametrize("reason", KINDS)
@pytest.mark.parametrize(
    "passed", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_the_reason_chooses_the_error_which_survives_being_passed_on(reason, passed):
    refusal = passed(Overloaded("No room.", reason=reason, retry_after=3))
    assert isinstance(refusal, Overloaded)
    assert [kind for kind in set(KINDS.values()) if isinstance(refusal, kind)] == [KINDS[reason]]
    assert (str(refusal), refusal.reason, refusal.retry_after) == ("No room.", reason, 3)


@pytest.mark.parametrize("reason", ["stopped", "skipped"])
def test_work_that_must_end_is_not_retried_as_a_database_error(reason):
    assert not isinstance(copy.copy(Overloaded("Over.", reason)), SQLAlchemyError)


def test_a_handler_finds_the_attributes_that_it_reads():
    refusal = Overloaded("No answer.", "unreachable")
    assert (refusal.statement, refusal.params, refusal.connection_invalidated) == (
        None,
        None,
        False,
    )
    assert (refusal.orig.args, refusal.orig.sqlstate) == (("No answer.",), None)
    refusal.add_detail("The ORM does this when an autoflush fails.")


def test_a_full_pool_times_out_as_it_would_have(sync_engine, new_guard):
    new_guard(engine := sync_engine(1, pool_timeout=0.05))
    with engine.connect() as invalidated:
        invalidated.invalidate()
        with engine.connect():
            for attempt in (engine.connect, lambda: invalidated.execute(ONE)):
                with pytest.raises(sa.exc.TimeoutError) as refusal:
                    attempt()
                assert isinstance(refusal.value, Overloaded)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "psycopg_async", "pymysql", "aiomysql"])
@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("opened_by", ["/read", "/other"])
async def test_the_apps_failover_to_its_primary_works(
    open_shop, sync_engine, async_engine, server, driver, method, opened_by
):
    shop, down = open_shop(server.url(driver)), []
    engine = (async_engine if driver in ASYNC else sync_engine)(url=server.url(driver))
    shop.guard.attach(engine, name="replica")
    replica = DriverShop(engine, shop.guard, None)

    @sa.event.listens_for(getattr(engine, "sync_engine", engine), "do_connect")
    def lead_nowhere(dialect, record, arguments, settings):
        if down:
            settings["port"] = free_port()

    failure = ConnectionRefusedError if driver == "asyncpg" else OperationalError

    async def read():
        try:
            return await replica.query()
        except failure:
            return await shop.query()

    for path in ("/read", "/other"):
        shop.app.add_api_route(path, read, methods=[method])
    for _ in range(30):
        await shop.client.request(method, "/read")
    down.append(True)
    await engine.dispose() if driver in ASYNC else engine.dispose()
    while tripped(replica) != ["engine"]:
        assert (await shop.client.request(method, opened_by)).status_code == 200
    answers = [await shop.client.request(method, "/read") for _ in range(20)]
    assert [(each.json(), each.headers.get("x-dbguard")) for each in answers] == [(1, None)] * 20
    await replica.close()
