"""The gate on real engines: every pool class, and every way a connection comes back."""

import asyncio
import gc
import multiprocessing
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
import sqlmodel
from sqlalchemy.ext.asyncio import create_async_engine

from dbguard import Overloaded
from dbguard._admission.permit import Slot
from dbguard._core.context import OUTSIDE
from dbguard._database import private
from dbguard._database.hooks import hooks_of
from tests.support import ONE, gate_of, held, until, waiting


@pytest.mark.parametrize(
    "pool", [sa.QueuePool, sa.NullPool, sa.StaticPool, sa.SingletonThreadPool, sa.AssertionPool]
)
def test_no_pool_class_leaks_a_permit(sync_engine, new_guard, pool):
    engine = sync_engine(None, poolclass=pool)
    new_guard(engine, capacity=3)
    for _ in range(5):
        with engine.connect() as outer:
            if pool is not sa.AssertionPool:
                with engine.connect() as inner:
                    assert inner.scalar(ONE) == 1
            assert outer.scalar(ONE) == 1
    assert held(engine) == 0


@pytest.mark.parametrize("pool", [sa.AsyncAdaptedQueuePool, sa.NullPool, sa.StaticPool])
async def test_no_async_pool_class_leaks_a_permit(async_engine, new_guard, pool):
    engine = async_engine(None, poolclass=pool)
    new_guard(engine, capacity=3)
    for _ in range(5):
        async with engine.connect() as outer, engine.connect() as inner:
            assert await outer.scalar(ONE) == await inner.scalar(ONE) == 1
    assert held(engine) == 0


def test_capacity_is_the_pools_and_a_script_may_use_all_of_it(sync_engine, new_guard):
    engine = sync_engine(3, max_overflow=4, pool_timeout=0.05)
    new_guard(engine)
    connections = [engine.connect() for _ in range(7)]
    with pytest.raises(Overloaded, match="7 of 7") as refusal:
        engine.connect()
    assert (refusal.value.reason, refusal.value.retry_after) == ("timeout", 1)
    for connection in connections:
        connection.close()
    assert held(engine) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda engine: engine.dispose() or engine,
        lambda engine: engine.dispose(close=False) or engine,
        lambda engine: setattr(engine, "pool", engine.pool.recreate()) or engine,
        lambda engine: engine.execution_options(tenant=1),
    ],
)
def test_the_gate_survives(sync_engine, new_guard, change):
    engine = sync_engine()
    new_guard(engine)
    with engine.connect() as before, change(engine).connect():
        assert held(engine) == 2
        before.invalidate()
    assert held(engine) == 0


@pytest.mark.parametrize("ending", ["invalidate", "detach", "close"])
def test_every_ending_returns_the_permit_once(sync_engine, new_guard, ending):
    engine = sync_engine()
    new_guard(engine)
    with engine.connect(), engine.connect() as connection:
        getattr(connection, ending)()
        assert held(engine) == 1
    assert held(engine) == 0


def test_a_failed_connect_or_listener_returns_the_permit(sync_engine, new_guard):
    engine = sync_engine()
    new_guard(engine)
    for name in ("do_connect", "checkout"):
        sa.event.listen(engine, name, fail := lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.connect()
        sa.event.remove(engine, name, fail)
        assert held(engine) == 0
    assert gate_of(engine).breaker.closed


def test_the_garbage_collector_may_return_a_connection_inside_the_gate(sync_engine, new_guard):
    engine = sync_engine()
    new_guard(engine)
    leak = [engine.connect()]
    leak.append(leak)
    with hooks_of(engine).admission.locked():
        del leak
        gc.collect()
    assert held(engine) == 0


async def test_a_session_leaked_by_a_request_is_collected(shop):
    @shop.app.get("/leak")
    async def leak():
        asyncio.current_task().leaked = await shop.engine.connect()

    with warnings.catch_warnings(action="ignore"):
        await asyncio.create_task(shop.get("/leak"))
        await until(lambda: gc.collect() < 0 or held(shop.engine) == 0)
    assert shop.engine.pool.checkedout() == 0


async def test_cancellation_at_any_moment_leaks_nothing(async_engine, new_guard):
    engine = async_engine(2)
    new_guard(engine)
    async with engine.connect(), engine.connect():
        pass

    async def work():
        connection = await engine.connect()
        await connection.close()

    chance = random.Random(1)
    for _ in range(60):
        holders = [await engine.connect(), await engine.connect()]
        tasks = [asyncio.create_task(work()) for _ in range(4)]
        await until(lambda: waiting(engine) == 4)
        await holders[0].close()
        for task in chance.sample(tasks, 2):
            task.cancel()
        await holders[1].close()
        await asyncio.gather(*tasks, return_exceptions=True)
        assert (held(engine), waiting(engine)) == (0, 0)


def test_threads_run_side_by_side_within_the_capacity(sync_engine, new_guard):
    engine = sync_engine(None, poolclass=sa.NullPool)
    new_guard(engine, capacity=4)
    together, most = threading.Barrier(4), []

    def work(number):
        with engine.connect():
            most.append(held(engine))
            if number < 4:
                together.wait(30)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(work, range(4)))
            list(threads.map(work, range(4, 2000)))
    finally:
        sys.setswitchinterval(interval)
    assert max(most) == 4
    assert (held(engine), waiting(engine)) == (0, 0)


def test_several_event_loops_share_one_gate(tmp_path, new_guard):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/db", poolclass=sa.NullPool)
    guard = new_guard(engine, capacity=2)

    async def query():
        async with engine.connect() as connection:
            return await connection.scalar(ONE) and held(engine)

    async def loop():
        return max(await asyncio.gather(*(query() for _ in range(20))))

    asyncio.run(query())
    guard.snapshot()  # The gate now knows that the work is quick, and keeps nothing from it.
    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(lambda _: asyncio.run(loop()), range(4))) == 2
    assert held(engine) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_afresh(sync_engine, new_guard):
    engine = sync_engine(2, pool_timeout=1)
    new_guard(engine)

    def child():
        engine.dispose(close=False)
        with engine.connect(), engine.connect():
            assert held(engine) == 2

    with engine.connect(), engine.connect(), hooks_of(engine).admission._lock:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(30)
    assert process.exitcode == 0


def test_each_engine_has_its_own_gate(sync_engine, new_guard):
    primary, replica = sync_engine(1), sync_engine(2)
    guard = new_guard(primary)
    guard.attach(replica)
    guard.attach(replica.execution_options(again=True))
    with primary.connect(), replica.connect():
        assert (held(primary), held(replica)) == (1, 1)
    assert (gate_of(primary).name, gate_of(replica).name) == ("shop.db", "shop.db-2")


def test_sqlmodel(tmp_path, new_guard):
    engine = sqlmodel.create_engine(f"sqlite:///{tmp_path}/db")
    new_guard(engine)
    with sqlmodel.Session(engine) as session:
        assert session.exec(sqlmodel.select(sa.literal(1))).one() == 1
        assert held(engine) == 1
    assert held(engine) == 0
    engine.dispose()


async def test_attach_all_guards_old_and_new_engines(sync_engine, async_engine, new_guard, caplog):
    old, guard = sync_engine(), new_guard()
    guard.attach_all()
    new, unbounded = async_engine(), sync_engine(None, poolclass=sa.NullPool)
    async with new.connect():
        with old.execution_options(a=1).connect(), unbounded.connect(), unbounded.connect():
            assert (held(old), held(new)) == (1, 1)
    assert [r.message[:27] for r in caplog.records] == ["An engine is left unguarded"]
    guard.close()
    with (later := sync_engine()).connect():
        assert hooks_of(later) is None


def test_a_dropped_engine_is_forgotten(tmp_path, new_guard):
    guard = new_guard()
    for _ in range(3):
        guard.attach(sa.create_engine(f"sqlite:///{tmp_path}/db"))
    gc.collect()
    assert guard._components.engines.all() == []


def test_an_engine_passes_to_another_guard_only_after_close(sync_engine, new_guard):
    engine = sync_engine()
    first = new_guard(engine)
    with pytest.raises(ValueError, match=r"already has another Guard; close\(\)"):
        new_guard(engine)
    engine.dispose()
    with engine.connect():
        first.close()
        new_guard(engine)
    with engine.connect():
        assert held(engine) == 1
    assert held(engine) == 0


def test_a_pool_cannot_be_gated_twice(sync_engine, new_guard):
    engine = sync_engine()
    with pytest.raises(ValueError, match="shares its pool"):
        new_guard(engine, sync_engine(None, pool=engine.pool))


def test_a_permit_is_handed_on_only_once_its_connection_is_back(sync_engine, new_guard):
    engine, idle = sync_engine(1), []
    new_guard(engine)
    admission = hooks_of(engine).admission
    with engine.connect():
        (holder,) = admission.slots()
        waiter = Slot(holder.lane, -1, holder.started)
        waiter.parker = SimpleNamespace(wake=lambda: idle.append(engine.pool.checkedin()))
        admission.ask(waiter, OUTSIDE)
    assert idle == [1]


@pytest.mark.parametrize(("name", "lost"), [("_creator", "share no"), ("await_", "left unguarded")])
def test_without_a_private_name_the_app_serves_and_the_log_says_what_is_lost(
    sync_engine, new_guard, monkeypatch, caplog, name, lost
):
    engine = sync_engine()
    with monkeypatch.context() as patch:
        patch.delattr(engine.pool, name) if name == "_creator" else patch.setattr(
            private, name, None
        )
        new_guard(engine)
    with engine.connect() as connection:
        assert connection.scalar(ONE) == 1
    assert (f"lacks {name}" in caplog.text, lost in caplog.text) == (True, True)
