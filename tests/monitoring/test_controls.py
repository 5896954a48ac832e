"""Live controls and modes."""

import asyncio
import threading
from datetime import timedelta

import pytest
import sqlalchemy as sa
from fastapi import FastAPI, HTTPException

from dbguard import Guard, GuardMiddleware, Overloaded, Public
from dbguard._core.waiting import ThreadParker, run_blocking
from tests.support import ONE, client, held, lifespan, until, waiting


def worker(guard):
    app = FastAPI()
    app.state.engine = sa.create_engine("sqlite://", poolclass=sa.QueuePool)
    guard.attach(app.state.engine)
    app.add_middleware(GuardMiddleware, guard=guard)
    app.get("/feed/{city}")(guard.protect(cache=Public(60), fallback="fallback")(lambda: "real"))
    app.get("/report")(lambda: "real")
    return app


async def answer(app, path):
    async with client(app) as http:
        response = await http.get(path)
    return response.headers.get("x-dbguard", "real")


async def test_a_degraded_route_gives_what_it_has_and_skips_the_app(
    new_guard, store, clock, caplog
):
    app = worker(guard := new_guard(**store))
    await answer(app, "/feed/oslo")
    for pattern in ("get  /feed/{city}/ ", "/report*"):
        assert await asyncio.to_thread(guard.controls.degrade, pattern)
    paths = ("/feed/oslo", "/feed/rome", "/report")
    assert [await answer(app, path) for path in paths] == ["real", "fallback", "refused"]
    clock.skip(61)
    assert await answer(app, "/feed/oslo") == "stale"
    assert guard.snapshot().controls == ["degrade /report*", "degrade GET /feed/{city}"]
    guard.controls.restore("GET /feed/{city}")
    assert [await answer(app, path) for path in paths] == ["real", "real", "refused"]
    assert caplog.text.count("Control in force") == 2
    assert caplog.text.count("Control lifted: degrade GET /feed/{city}") == 1


async def test_a_control_lifts_itself(new_guard, store, clock, caplog):
    app = worker(guard := new_guard(**store))
    guard.job("tidy")(lambda: None)
    await answer(app, "/report")
    controls = guard.controls
    await asyncio.to_thread(controls.degrade, "/report", duration=timedelta(minutes=1))
    await asyncio.to_thread(controls.pause, "tidy", duration=120)
    worker(seen := new_guard(**store))
    await asyncio.to_thread(seen.snapshot, fleet=True)
    await until(lambda: len(seen.snapshot().lifts) == 2)
    assert await answer(app, "/report") == "refused"
    clock.skip(61)
    await until(lambda: caplog.text.count("Control lifted: degrade /report"))
    assert [each.snapshot().controls for each in (guard, seen)] == [["pause tidy"]] * 2
    assert await answer(app, "/report") == "real"


async def test_mistakes_are_named(new_guard):
    app = worker(guard := new_guard())
    guard.job("tidy")(lambda: None)
    await answer(app, "/report")
    controls = guard.controls
    controls.degrade("/report"), controls.pause("job tidy")
    for act, target, message in [
        (controls.degrade, "GET /reprot", "the nearest is 'GET /report'"),
        (controls.degrade, "/a\x1b[2J*", "must be"),
        (controls.restore, "/feed/*", "these are: /report"),
        (controls.pause, "tidy-up", "there is tidy"),
        (controls.resume, "tidy-up", "there is tidy"),
        (controls.set_mode, "loud", "enforce, observe or off"),
    ]:
        with pytest.raises(ValueError, match=message):
            act(target)
    assert guard.snapshot().controls == ["degrade /report", "pause tidy"]


async def test_a_pause_ends_the_run_that_is_alive_and_skips_the_next(new_guard, store, sync_engine):
    guard, began = new_guard(engine := sync_engine(), **store), threading.Event()

    @guard.job("tidy")
    def tidy(endless):
        with engine.connect() as connection:
            while connection.scalar(ONE) and endless:
                began.set()
        return "done"

    running = asyncio.create_task(asyncio.to_thread(tidy, True))
    await until(began.is_set)
    guard.controls.pause("tidy")
    with pytest.raises(Overloaded, match="job tidy is paused"):
        await running
    with pytest.raises(Overloaded, match="not run, since it is paused"):
        tidy(False)
    assert held(engine) == 0
    guard.controls.resume("tidy")
    assert tidy(False) == "done"


async def test_a_pause_cancels_a_scheduled_task(new_guard):
    app = worker(guard := new_guard())

    @guard.job("tidy", every=60)
    async def tidy():
        await asyncio.Event().wait()

    async with lifespan(app):
        await until(lambda: guard.snapshot().jobs[0].running_for)
        guard.controls.pause("tidy")
        await until(lambda: guard.snapshot().jobs[0].counts == {"skipped": 1})


@pytest.mark.server
class TestFleet:
    @pytest.fixture
    def new(self, new_guard, redis_server, monkeypatch):
        monkeypatch.setattr("dbguard._shared.redis.address.ANSWERS_WITHIN", 2.0)
        monkeypatch.setattr("dbguard._monitoring.peers.ANSWERED_WITHIN", 20.0)

        def new(*engines):
            guard = new_guard(*engines, redis=redis_server.url())
            run_blocking(guard._components.store.started(ThreadParker()))
            return guard

        return new

    async def test_they_reach_everyone_without_waiting_for_a_beat(self, new, monkeypatch):
        monkeypatch.setattr("dbguard._shared.redis.link.HEARTBEAT_EVERY", 3600)
        one, other = new(), new()
        one.controls.set_mode("observe")
        await until(lambda: other.snapshot().mode == "observe")
        other.controls.set_mode(None)
        await until(lambda: one.snapshot().mode == "enforce")

    async def test_they_outlast_restarts(self, new, new_guard, redis_server, clock):
        old = new()
        await answer(worker(old), "/feed/oslo")
        clock.skip(61)
        new().job("cron")(lambda: "ran")()
        old.controls.degrade("/feed/*"), old.controls.pause("cron")
        await asyncio.to_thread(old.close)
        with pytest.raises(Overloaded, match="it is paused"):
            new_guard(redis=redis_server.url()).job("cron")(lambda: "ran")()
        async with lifespan(app := worker(new_guard(redis=redis_server.url()))):
            assert await answer(app, "/feed/oslo") == "stale"

    async def test_they_outlast_redis_and_wait_for_it(self, new, redis_server):
        one, other = new(), new()
        assert await asyncio.to_thread(one.controls.degrade, "/a")
        await until(lambda: other.snapshot().controls)
        redis_server.kill()
        assert not await asyncio.to_thread(one.controls.degrade, "/b")
        both = ["degrade /a", "degrade /b"]
        assert one.snapshot().controls == both
        redis_server.start()
        await until(lambda: other.snapshot().controls == both)
        assert new().snapshot().controls == both

    async def test_a_snapshot_covers_every_worker(self, new, sync_engine):
        engines = [sync_engine(), sync_engine()]
        one, other = map(new, engines)
        await asyncio.to_thread(other._components.monitor.observer.look)
        other._components.monitor.start()
        with engines[0].connect() as here, engines[1].connect() as there:
            here.execute(ONE), there.execute(ONE)
            seen = await asyncio.to_thread(one.snapshot, fleet=True)
        assert (len(seen.workers), len(seen.holders), seen.statements[0].calls) == (2, 2, 2)
        assert (seen.engines[0].pool_size, seen.lanes[0].held) == (10, 2)


@pytest.mark.parametrize("guard_options", [{"mode": " Observe"}, {"mode": "off"}])
class TestNotEnforcing:
    async def test_nothing_is_cached_filtered_replaced_or_stopped(self, shop, clock):
        calls, guard = [], shop.guard

        @guard.cached(60)
        async def count() -> int:
            calls.append(1)
            return len(calls)

        shop.app.get("/page")(guard.protect(cache=Public(60), fallback=0)(count))

        @shop.app.get("/error")
        @guard.protect(fallback=0)
        async def error():
            raise HTTPException(418) from Overloaded()

        @shop.app.get("/slow")
        @guard.protect(deadline=1e-6)
        async def slow():
            async with shop.engine.connect() as connection:
                rows = "WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 99999)"
                return (await connection.exec_driver_sql(f"{rows} SELECT max(i) FROM n")).scalar()

        guard.controls.degrade("/*")
        pages = [await shop.get("/page") for _ in range(2)]
        assert [page.json() for page in pages] == [1, 2]
        assert set(pages[0].headers) == {"content-length", "content-type"}
        assert (await shop.get("/error")).status_code == 418
        assert (await shop.get("/slow")).json() == 99999

    async def test_a_greedy_route_gets_the_whole_pool(self, shop, clock, guard_options):
        go, inside = asyncio.Event(), []

        @shop.app.get("/report")
        @shop.guard.protect(limit=2)
        async def report():
            async with shop.engine.connect() as connection:
                inside.append(await connection.scalar(ONE))
                await go.wait()

        shop.app.post("/orders")(shop.guard.critical()(lambda: None))
        requests = asyncio.gather(*(shop.get("/report") for _ in range(5)))
        await until(lambda: len(inside) == 5)
        clock.skip(1)
        seen = shop.guard.snapshot()
        shop.guard.controls.set_mode("enforce")
        go.set()
        assert {response.status_code for response in await requests} == {200}
        assert (held(shop.engine), waiting(shop.engine)) == (0, 0)
        if guard_options["mode"] == "off":
            assert (seen.holders, seen.lanes) == ([], [])
            return
        assert (len(seen.holders), seen.lanes[0].would_refuse, seen.lanes[0].refused) == (5, 3, 0)
        assert seen.diagnosis.culprit == "GET /report"
        labels = {"guard": "default", "engine": "shop.db", "lane": "GET /report"}
        assert shop.registry.get_sample_value("dbguard_would_refuse_total", labels) == 3
        assert shop.registry.get_sample_value("dbguard_acquire_seconds_count", labels) == 5


def test_the_environment_sets_the_mode_unless_the_code_does(new_guard, monkeypatch):
    monkeypatch.setenv("DBGUARD_MODE", " OFF ")
    assert [new_guard(mode=mode).snapshot().mode for mode in (None, "observe")] == [
        "off",
        "observe",
    ]
    monkeypatch.setenv("DBGUARD_MODE", "obsrve")
    with pytest.raises(ValueError, match="DBGUARD_MODE must be enforce, observe or off"):
        Guard()
