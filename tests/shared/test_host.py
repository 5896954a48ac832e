"""Workers without Redis, and what can go wrong with their file."""

import asyncio
import contextlib
import itertools
import sqlite3
import stat

import pytest
import sqlalchemy as sa
from fastapi import FastAPI

from dbguard import GuardMiddleware, Public, testing
from tests.support import client, lifespan, until


@pytest.fixture
def worker(new_guard, sync_engine):
    """Its page and its function each give a new number at every load."""
    loads = itertools.count(1)

    def new(engine=None, **options):
        app, engine = FastAPI(), engine or sync_engine()
        app.guard = guard = new_guard(engine, **options)
        app.add_middleware(GuardMiddleware, guard=guard)
        app.engine, app.number = engine, guard.cached(600, tags="n")(lambda: next(loads))
        app.get("/feed")(
            guard.protect(cache=Public(600, tags="n"), fallback=0)(lambda: next(loads))
        )
        app.post("/write")(lambda: guard.invalidate("n"))
        return app

    return new


async def feed(app):
    async with client(app) as http:
        return (await http.get("/feed")).json()


async def warm(app):
    async with client(app) as http:
        await app.guard.warm(app, str(http.base_url.join("/feed")))


@contextlib.contextmanager
def suspended_writer(job_folder):
    (file,) = job_folder.glob("*.sqlite")
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


async def test_a_warming_job_warms_every_worker_and_those_after_a_restart(worker, job_folder):
    runs = []

    def start():
        @(app := worker()).guard.job("warm", every=3600)
        async def job():
            await warm(app)
            runs.append(await asyncio.to_thread(app.number.refresh))

        return app

    one, other = start(), start()
    async with lifespan(one), lifespan(other):
        await until(lambda: runs)
        assert [await feed(one), await feed(other), one.number(), other.number()] == [1, 1, 2, 2]
    one.guard.close(), other.guard.close()
    async with lifespan(restarted := start()):
        assert (await feed(restarted), restarted.number(), runs) == (1, 2, [2])
        worker().guard.invalidate("n")
        assert (await feed(worker()), restarted.number()) == (3, 4)
    assert not any(path.stat().st_mode & stat.S_IROTH for path in job_folder.glob("*.sqlite*"))


async def test_an_entry_that_nobody_warmed_stays_in_its_worker(worker):
    assert [await feed(worker()), await feed(worker())] == [1, 2]


@pytest.mark.parametrize("difference", ["schemas", "memory"])
def test_guards_that_see_other_rows_share_no_warmed_entry(worker, sync_engine, difference):
    def engine(schema):
        if difference == "memory":
            return sync_engine(url="sqlite://", poolclass=sa.QueuePool)
        return sync_engine(execution_options={"schema_translate_map": {None: schema}})

    assert worker(engine("a"), name="shop").number.refresh() == 1
    assert worker(engine("b"), name="shop").number() == 2


async def test_no_loop_waits_for_a_suspended_worker_and_nothing_old_is_served(worker, job_folder):
    one, other = worker(), worker()
    await warm(one)
    assert await feed(other) == 1
    with suspended_writer(job_folder):
        # If either waited for the lock on this thread, nobody would ever release it.
        assert not one.guard.controls.degrade("/write")
        one.guard.controls.restore("/write")
        invalidating = asyncio.create_task(one.guard.ainvalidate("n"))
        await asyncio.sleep(0.1)
        assert (one.number(), invalidating.done()) == (2, False)
        await invalidating
        assert [await feed(other), await feed(other), await feed(worker())] == [3, 3, 4]
        async with client(one) as http:
            assert (await http.post("/write")).status_code == 200
        assert await feed(other) == 5
        one.guard.controls.set_mode("observe")
    assert await feed(worker()) == 6
    await until(lambda: one.guard.snapshot() and other.guard.snapshot().mode == "observe")


async def test_a_write_that_finds_the_file_locked_briefly_is_not_lost(worker, job_folder):
    one, other = worker(), worker()
    assert [await feed(one), other.number()] == [1, 2]
    with suspended_writer(job_folder):
        one.guard.controls.set_mode("observe")
        await asyncio.sleep(0.1)
    await until(lambda: other.guard.snapshot().mode == "observe")


async def test_a_folder_that_cannot_be_used_leaves_each_worker_its_own_cache(
    worker, job_folder, caplog
):
    job_folder.write_text("")
    app = worker()
    assert [await feed(app), await feed(app)] == [1, 1]
    await app.guard.ainvalidate("n")
    assert (await feed(app), app.guard.controls.degrade("/feed")) == (2, False)
    assert app.guard.snapshot().controls == ["degrade /feed"]
    assert "Set DBGUARD_JOB_DIR" in caplog.text


def test_controls_last_while_any_worker_does(worker):
    one, other = worker().guard, worker().guard
    assert one.controls.set_mode("observe")
    assert other.snapshot().mode == "observe"
    one.close()
    third = worker().guard
    assert third.snapshot().mode == "observe"
    other.close(), third.close()
    assert worker().guard.snapshot().mode == "enforce"


def test_a_guard_finds_its_fleet_when_its_engine_is_attached_late(worker, new_guard, sync_engine):
    worker().guard.controls.set_mode("observe")
    late = new_guard()
    assert late.snapshot().mode == "enforce"
    late.attach(sync_engine())
    assert late.snapshot().mode == "observe"


async def test_a_test_degrades_only_its_own_guard(worker, store):
    one, other = worker(**store), worker(**store)
    with testing.degraded(one.guard, "/feed"):
        assert [await feed(one), await feed(other), other.guard.snapshot().controls] == [0, 1, []]
    assert await feed(one) > 0
