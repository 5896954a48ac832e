"""Lanes that no request is around."""

import asyncio
import contextlib
from contextvars import copy_context

import pytest
import sqlalchemy as sa

from dbguard import Overloaded, testing
from tests.lanes.conftest import holders, read, tiers, write
from tests.ports import free_port
from tests.support import until


def waiting(guard):
    return guard.snapshot().engines[0].waiting


@contextlib.asynccontextmanager
async def full(worker, count=5):
    guard = worker.guard
    async with worker.holding([guard.lane(f"hog {n}", "background") for n in range(count)]):
        await until(lambda: len(holders(guard)) == count)
        yield


async def test_work_shows_under_its_lane(worker):
    guard = worker.guard
    async with worker.holding([guard.lane(" export ", tier=" Background ")]):
        await until(lambda: holders(guard) == ["export"])
        labels = {"guard": "default", "engine": "shop.db", "lane": "export"}
        assert worker.registry.get_sample_value("dbguard_connections_held", labels) == 1
    assert tiers(guard) == {("export", "background")}
    assert worker.count("export", "served") == 1


async def test_a_decorator_keeps_its_functions_kind_name_and_result(sync_engine, new_guard):
    guard = new_guard(engine := sync_engine())

    @guard.lane("plain")
    def plain(times):
        with engine.connect():
            return holders(guard) * times

    @guard.lane("awaited")
    async def awaited():
        return await asyncio.to_thread(plain.__wrapped__, 1)

    class Task:
        async def __call__(self):
            return plain.__wrapped__(1)

    assert (plain(2), plain.__name__) == (["plain", "plain"], "plain")
    assert await awaited() == ["awaited"]
    assert await guard.lane("object")(Task())() == ["object"]
    assert plain.__wrapped__(1) == ["background"]


async def test_tasks_and_threads_belong_to_the_lane_until_it_ends(sync_engine, new_guard):
    guard, ended = new_guard(engine := sync_engine()), asyncio.Event()

    def lane():
        with engine.connect():
            return holders(guard)[0]

    async def task(after=None):
        await (after.wait() if after else asyncio.sleep(0))
        return await asyncio.to_thread(lane)

    async with guard.lane("import"):
        late = asyncio.create_task(task(ended))
        assert await asyncio.gather(task(), asyncio.to_thread(lane)) == ["import"] * 2
    ended.set()
    assert await late == "background"


async def test_a_critical_lane_has_the_reserve(worker):
    orders = worker.guard.lane("orders", "critical")
    async with full(worker, 4):
        other = worker.start(worker.guard.lane("other"), read)
        await until(lambda: waiting(worker.guard) == 1)
        await worker.run(orders, write)
        assert not other.done()
    await other


@pytest.mark.parametrize("tier", ["critical", "normal", "background"])
async def test_a_limit_holds_for_callers_who_share_the_lane(worker, tier):
    guard = worker.guard
    async with worker.holding([guard.lane("export", tier, limit=2)] * 6):
        await until(lambda: waiting(guard) == 4)
        await asyncio.sleep(3)
        assert holders(guard) == ["export"] * 2
    assert worker.count("export", "served") == 6


async def test_background_work_outwaits_the_pool_and_protected_work_does_not_wait(worker):
    guard = worker.guard
    async with full(worker):
        task = worker.start(guard.lane("task", "background"), write)
        with pytest.raises(Overloaded, match="page waited 0"):
            await worker.run(guard.lane("page", "protected"), read)
        await asyncio.sleep(20)
    await task
    assert (worker.count("task", "served"), worker.count("page", "refused")) == (1, 1)


async def test_normal_work_is_refused_before_it_starts(worker):
    guard, started = worker.guard, []
    await worker.run(lane := guard.lane("pay"), read)

    def enter():
        with lane:
            started.append(True)

    async def aenter():
        async with lane:
            started.append(True)

    async with full(worker):
        with pytest.raises(Overloaded, match="pay waited 1"):
            await (aenter() if worker.is_async else asyncio.to_thread(enter))
    assert started == []


@pytest.mark.parametrize("tier", [None, "protected"])
async def test_testing_can_exhaust_a_lane(worker, tier):
    with testing.exhausted(worker.guard):
        with pytest.raises(Overloaded):
            await worker.run(worker.guard.lane("page", tier), read)
        for other in ("critical", "background"):
            await worker.run(worker.guard.lane(other, other), read)


async def test_protected_work_that_has_written_is_not_refused(worker):
    with contextlib.ExitStack() as later:

        def exhaust(connection):
            write(connection)
            later.enter_context(testing.exhausted(worker.guard))

        await worker.run(worker.guard.lane("page", "protected"), exhaust, read)
    assert worker.count("page", "served") == 1


async def test_overloaded_never_leaves_a_lane_that_has_committed(worker):
    def time_out(_):
        raise Overloaded

    with pytest.raises(RuntimeError, match="pay could not go on after it had committed"):
        await worker.run(worker.guard.lane("pay"), write, time_out)
    assert (worker.count("pay", "failed"), worker.count("pay", "refused")) == (1, 0)


async def test_a_refusal_in_a_task_group_leaves_as_overloaded(async_engine, new_guard):
    guard = new_guard(engine := async_engine())

    async def query():
        async with engine.connect():
            pass

    async def page():
        async with guard.lane("page", "protected"), asyncio.TaskGroup() as group:
            group.create_task(query())

    with testing.exhausted(guard), pytest.raises(Overloaded):
        await page()


@pytest.mark.real_time
def test_an_unreachable_database_is_overloaded_to_protected_work_only(sync_engine, new_guard):
    engine = sync_engine(url=f"postgresql+psycopg://shop@127.0.0.1:{free_port()}/shop")
    guard = new_guard(engine)
    with pytest.raises(Overloaded, match="unreachable"), guard.lane("page", "protected"):
        engine.connect()
    with pytest.raises(sa.exc.OperationalError), guard.lane("task", "background"):
        engine.connect()


@pytest.mark.parametrize(
    ("callers", "kind", "culprit"),
    [(["acme"] * 8, "caller", "acme"), ([None] * 8, "idle", "export")],
)
@pytest.mark.slow
async def test_the_diagnosis_names_the_lane_or_its_caller(worker, callers, kind, culprit):
    guard = worker.guard
    await worker.run(guard.lane("export", caller=7), read)
    async with worker.holding([guard.lane("export", caller=x) for x in callers], apart=0.1):
        await asyncio.sleep(3)
        if kind == "caller":
            await worker.run(guard.lane("export", caller=7), read)  # It does not wait for acme.
        await until(lambda: guard.snapshot().diagnosis.kind != "calm")
        found = guard.snapshot().diagnosis
    assert (found.kind, found.culprit) == (kind, culprit)


@pytest.mark.parametrize("control", [{"pattern": "export"}, {"caller": "ACME"}])
async def test_the_operator_can_degrade_a_lane_or_a_caller(worker, control):
    guard = worker.guard
    lane = guard.lane("export", "background", caller="Acme")
    guard.controls.degrade(**control)
    with pytest.raises(Overloaded, match="is degraded") as refusal:
        await worker.run(lane, write)
    assert refusal.value.reason == "skipped"
    await worker.run(guard.lane("import", caller="other"), read)
    guard.controls.set_mode("observe")
    await worker.run(lane, read)
    guard.controls.set_mode(None)
    guard.controls.restore(**control)
    await worker.run(lane, read)
    assert (worker.count("export", "refused"), worker.count("export", "served")) == (1, 2)


async def test_a_cancelled_entry_leaves_nothing_behind(async_engine, new_guard):
    guard = new_guard(engine := async_engine())

    @guard.lane("pay", limit=1)
    async def pay(done):
        async with engine.connect():
            await done.wait()

    first = asyncio.create_task(pay(done := asyncio.Event()))
    await until(lambda: holders(guard))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pay(done), 0.5)
    assert waiting(guard) == 0
    done.set()
    await asyncio.gather(first, pay(done))
    assert holders(guard) == []


def test_a_generator_may_leave_its_lane_in_another_context(sync_engine, new_guard):
    guard = new_guard(engine := sync_engine())

    def rows():
        with guard.lane("stream"):
            yield

    first, each = copy_context(), rows()
    first.run(next, each)
    assert list(each) == []
    with first.run(engine.connect):
        assert holders(guard) == ["background"]


@pytest.mark.server
def test_a_process_with_only_lanes_still_hears_that_redis_is_away(sync_engine, new_guard):
    guard = new_guard(sync_engine(), redis=f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(ConnectionError), guard.lane("script"):
        guard.invalidate("prices")


def test_routes_that_were_declared_in_vain_are_reported(sync_engine, new_guard, caplog):
    worker, flask = new_guard(sync_engine()), new_guard(sync_engine())
    for guard, tier, warnings in ((worker, "background", 0), (flask, "normal", 1)):
        guard.critical("POST /orders")
        for _ in range(2):
            with guard.lane("POST /orders", tier):
                assert caplog.text.count("has no GuardMiddleware") == warnings
