"""Jobs. Each guard here stands for a worker."""

import asyncio
import contextlib
import contextvars
import threading
import time

import pytest
from fastapi import FastAPI

from dbguard import GuardMiddleware, Overloaded
from tests.support import ONE, client, gate_of, held, lifespan, until


class Worker:
    """Has one job, whose runs last until they are let go."""

    def __init__(self, guard, style, runs, **options):
        self.guard, self.runs, self.go = guard, runs, threading.Event()
        self.go.set()
        self.then = lambda: "done"
        self.app = FastAPI()
        self.app.add_middleware(GuardMiddleware, guard=guard)

        def blocking():
            runs.append(self)
            assert self.go.wait(60)
            return self.then()

        async def waiting():
            runs.append(self)
            await until(self.go.is_set)
            return await asyncio.to_thread(self.then)

        decorated = guard.job("tidy", **options)(blocking if style.threads else waiting)
        self.call = (lambda: asyncio.to_thread(decorated)) if style.threads else decorated
        self.job = guard._components.job_runner.jobs["tidy"]

    async def begin(self):
        self.go.clear()
        running = asyncio.create_task(self.call())
        await until(lambda: self in self.runs and self.job.run)
        return running

    async def idle(self):
        """Until the scheduler has nothing left to start."""
        job = self.job
        await until(lambda: job.due_in() > 0 and (not job._attempt or job._attempt.is_set))


@pytest.fixture
def runs():
    return []


@pytest.fixture
def worker(new_guard, store, style, runs, monkeypatch):
    monkeypatch.setattr("dbguard._jobs.runner.LOOK_EVERY", 0.005)
    workers = []

    def new(*engines, guard=store, **options):
        workers.append(Worker(new_guard(*engines, **guard), style, runs, **options))
        return workers[-1]

    yield new
    for each in workers:
        each.go.set()


def metric(registry, name, guard="default", **labels):
    return registry.get_sample_value(
        f"dbguard_job_{name}", {"guard": guard, "job_name": "tidy", **labels}
    )


async def test_a_call_that_would_overlap_is_skipped_and_counted(worker, registry):
    one, other = worker(), worker()
    running = await one.begin()
    assert (await one.call(), await other.call()) == (None, None)
    assert metric(registry, "running") == 1
    one.go.set()
    assert (await running, await other.call()) == ("done", "done")
    assert metric(registry, "runs_total", outcome="skipped") == 1
    assert metric(registry, "runs_total", "default-2", outcome="skipped") == 1
    assert metric(registry, "runs_total", outcome="succeeded") == 1
    assert metric(registry, "running") == 0


async def test_a_call_with_other_arguments_is_never_dropped(new_guard, store):
    go, mailed = asyncio.Event(), []

    async def mail(to, urgent=False):
        mailed.append(to)
        await go.wait()

    tenant = contextvars.ContextVar("tenant", default="first")
    here, there = (new_guard(**store, per=tenant.get).job("mail")(mail) for _ in range(2))
    running = asyncio.create_task(here("ann"))
    await until(lambda: mailed)
    for job in (here, there):
        assert await job(to="ann", urgent=False) is None
        for other in ("bob", object()):
            with pytest.raises(Overloaded, match="was not run"):
                await job(other)
        token = tenant.set("another")
        with pytest.raises(Overloaded, match="was not run"):
            await job("ann")
        tenant.reset(token)
    go.set()
    await running
    await there("bob")
    assert mailed == ["ann", "bob"]


async def test_a_run_that_calls_its_own_job_is_told_that_nothing_was_done(new_guard, store):
    @new_guard(**store).job("mail")
    async def mail(to):
        await mail(to)

    with pytest.raises(Overloaded, match="was not run"):
        await mail("ann")


async def test_a_run_that_a_deploy_cancels_is_still_due(new_guard, store, caplog):
    runs = []

    async def tidy():
        runs.append(1)
        await asyncio.Event().wait()

    for number in (1, 2):
        app, guard = FastAPI(), new_guard(**store)
        app.add_middleware(GuardMiddleware, guard=guard)
        guard.job("tidy", every=86_400)(tidy)
        async with lifespan(app):
            await until(lambda number=number: len(runs) == number)
    assert caplog.text.count("and is still due") == 2


async def test_a_failure_reaches_its_caller_and_frees_the_lease(worker, registry, clock):
    one = worker()
    await one.call()
    clock.skip(100)
    one.then = lambda: 1 / 0
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            await one.call()
    assert metric(registry, "runs_total", outcome="failed") == 2
    assert 100 <= metric(registry, "success_age_seconds") < 160


async def test_once_per_period_in_the_fleet_and_restarts_add_no_run(worker, runs, clock):
    one, other = worker(every=3600), worker(every=3600)
    async with lifespan(one.app), lifespan(other.app):
        for period in (1, 2, 3):
            clock.skip(3600 * (period > 1))
            await until(lambda period=period: len(runs) == period)
            await one.idle()
            await other.idle()
    restarted = worker(every=3600)
    async with lifespan(restarted.app):
        await restarted.idle()
    assert len(runs) == 3


async def test_periods_during_a_long_run_are_skipped_not_made_up(worker, runs, clock, registry):
    one = worker(every=2)
    one.go.clear()
    clock.stop()
    async with lifespan(one.app):
        await until(lambda: runs)
        clock.skip(5)
        await until(lambda: metric(registry, "runs_total", outcome="skipped") == 2)
        one.go.set()
        await one.idle()
    assert (len(runs), metric(registry, "overruns_total")) == (1, 1)


async def test_a_scheduled_failure_is_logged_without_its_text(worker, runs, clock, caplog):
    one = worker(every=3600)
    secret = "card 4242"
    one.then = lambda: int(secret)
    async with lifespan(one.app):
        await until(lambda: "Job tidy failed with ValueError" in caplog.text)
        clock.skip(3600)
        await until(lambda: len(runs) == 2)
    assert secret not in caplog.text


async def test_it_has_its_own_lane_and_limit(worker, sync_engine):
    engine = sync_engine()
    one = worker(engine, limit=2)
    one.then = lambda: engine.connect().close()
    await one.call()
    (lane,) = gate_of(engine).lanes.values()
    assert (lane.spec.name, lane.spec.tier.value, lane.limit) == ("job tidy", "background", 2)


async def test_shutdown_ends_a_run_and_frees_its_lease(worker, runs, sync_engine):
    engine = sync_engine()
    one = worker(engine, every=3600)

    def endless():
        while True:
            with engine.connect() as connection:
                connection.execute(ONE)

    one.then = endless
    async with lifespan(one.app):
        await until(lambda: gate_of(engine).lanes)
    assert one.job.run is None
    await until(lambda: held(engine) == 0)
    one.then = lambda: "done"
    assert await one.call() == "done"


async def test_without_a_lifespan_it_says_that_it_will_not_run(worker, caplog):
    async with client(worker(every=60).app) as http:
        await http.get("/")
    assert "tidy will not run" in caplog.text


local = pytest.mark.parametrize("store", ["local"], indirect=True)


@local
async def test_apps_on_other_databases_do_not_share_a_lock(worker, sync_engine, tmp_path):
    one, same = worker(sync_engine()), worker(sync_engine())
    other = worker(sync_engine(url=f"sqlite:///{tmp_path}/other.db"))
    running = await one.begin()
    assert (await same.call(), await other.call()) == (None, "done")
    one.go.set()
    await running


@local
@pytest.mark.parametrize("step", [-86_400, 86_400])
async def test_a_stepped_wall_clock_moves_no_run(worker, runs, monkeypatch, step):
    one = worker(every=3600)
    async with lifespan(one.app):
        await until(lambda: runs)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + step)
    other = worker(every=3600)
    other.job.lease.poll()
    assert 3500 < other.job.due_in() <= 3600


@local
async def test_after_a_reboot_the_wall_clock_decides_and_damage_means_due(
    worker, runs, job_folder, monkeypatch
):
    async with lifespan((one := worker(every=3600)).app):
        await until(lambda: runs)
    one.guard.close()
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 600)
    monkeypatch.setattr("dbguard._shared.host.file.boot", lambda: "another")
    for low, high in ((2900, 3000), (0, 0)):
        other = worker(every=3600)
        other.job.lease.poll()
        assert low <= other.job.due_in() <= high
        other.guard.close()
        if low:
            (file,) = job_folder.glob("*.sqlite")
            file.write_text("[" * 5000)
    assert await worker().call() == "done"


@local
async def test_a_folder_that_cannot_be_used_skips_the_run(worker, job_folder, caplog):
    job_folder.write_text("")
    with pytest.raises(Overloaded, match="its lease cannot be reached"):
        await worker().call()
    assert "DBGUARD_JOB_DIR" in caplog.text


@pytest.mark.server
@local
class TestRedisFaults:
    @pytest.fixture
    def worker(self, worker, redis_server, monkeypatch):
        monkeypatch.setattr("dbguard._shared.redis.address.ANSWERS_WITHIN", 1.0)
        monkeypatch.setattr("dbguard._shared.redis.link.HEARTBEAT_EVERY", 0.05)
        return lambda *e, **options: worker(*e, guard={"redis": redis_server.url()}, **options)

    async def test_while_it_is_away_runs_are_skipped(self, worker, redis_server, runs, registry):
        one = worker(every=3600)
        redis_server.kill()
        with pytest.raises(Overloaded, match="its lease cannot be reached"):
            await one.call()
        assert metric(registry, "runs_total", outcome="skipped") == 1
        async with lifespan(one.app):
            await until(lambda: one.job._attempt and one.job._attempt.is_set)
            assert not runs
            redis_server.start()
            await until(lambda: runs)

    @pytest.mark.parametrize("how", ["expired", "taken"])
    async def test_a_lost_lease_ends_connections(
        self, worker, redis_server, sync_engine, clock, how
    ):
        engine = sync_engine()
        one = worker(engine)
        one.then = engine.connect
        running = await one.begin()
        if how == "expired":
            redis_server.kill()
            clock.skip(10)
        else:
            redis_server.execute("SET", *redis_server.execute("KEYS", "*:lease"), "another")
        await until(lambda: one.job.lease.lost)
        one.go.set()
        with pytest.raises(Overloaded, match="job tidy has lost its lease"):
            await running
        assert held(engine) == 0

    @pytest.mark.parametrize("how", ["paused for long", "taken"])
    async def test_a_run_that_may_have_lost_its_lease_cannot_commit(
        self, worker, redis_server, sync_engine, clock, how
    ):
        one = worker(engine := sync_engine())
        with engine.begin() as db:
            db.exec_driver_sql("CREATE TABLE sent (n)")

        def write():
            with engine.begin() as db:
                db.exec_driver_sql("INSERT INTO sent VALUES (1)")
                if how == "taken":
                    redis_server.execute("SET", *redis_server.execute("KEYS", "*:lease"), "other")
                else:
                    redis_server.kill()
                    clock.skip(15)

        one.then = write
        with pytest.raises(Overloaded, match="lost its lease"):
            await one.call()
        with engine.connect() as db:
            assert db.exec_driver_sql("SELECT count(*) FROM sent").scalar() == 0

    @pytest.mark.parametrize("fault", ["flush", "evict", "restart"])
    async def test_a_run_keeps_its_lease_when_redis_forgets_it(
        self, worker, redis_server, runs, fault
    ):
        one, other = worker(), worker()
        running = await one.begin()
        assert await other.call() is None
        if fault == "restart":
            redis_server.kill()
            redis_server.start()
        else:
            redis_server.execute(
                "DEL", *redis_server.execute("KEYS", "*" if fault == "flush" else "*:lease")
            )
        token = one.job.lease._token.encode()
        while (
            redis_server.execute("MGET", "none", *redis_server.execute("KEYS", "*:lease"))[-1]
            != token
        ):
            with contextlib.suppress(Overloaded):  # It cannot know the holder's arguments.
                assert await other.call() is None
        one.go.set()
        assert (await running, runs) == ("done", [one])

    async def test_only_one_run_commits_after_a_flush(
        self, new_guard, store, redis_server, sync_engine, monkeypatch
    ):
        # The first worker sends no heartbeat in time to restore its lease.
        monkeypatch.setattr("dbguard._shared.redis.link.HEARTBEAT_EVERY", 60)
        with sync_engine().begin() as db:
            db.exec_driver_sql("CREATE TABLE sent (worker)")

        def start_worker(name, meanwhile):
            guard = new_guard(engine := sync_engine(), redis=redis_server.url())

            @guard.job("mail")
            def mail():
                meanwhile()
                with engine.begin() as db:
                    db.exec_driver_sql("INSERT INTO sent VALUES (?)", (name,))

            contextvars.Context().run(mail)

        def flush_and_start_another():
            redis_server.execute("FLUSHALL")
            start_worker("second", lambda: None)

        with pytest.raises(Overloaded, match="lost its lease"):
            await asyncio.to_thread(start_worker, "first", flush_and_start_another)
        with sync_engine().connect() as db:
            assert db.exec_driver_sql("SELECT worker FROM sent").all() == [("second",)]

    async def test_a_flush_adds_no_run(self, worker, redis_server, runs):
        one = worker(every=3600)
        async with lifespan(one.app):
            await until(lambda: runs)
            await one.idle()
            redis_server.execute("FLUSHALL")
            await until(lambda: redis_server.execute("KEYS", "*:job:*"))
        other = worker(every=3600)
        async with lifespan(other.app):
            await other.idle()
        assert len(runs) == 1


def test_bad_declarations(new_guard):
    guard = new_guard()
    guard.job("taken")(lambda: None)
    for error, message, declare in [
        (TypeError, "with a name", lambda: guard.job(lambda: None)),
        (ValueError, "every", lambda: guard.job("a", every=0)),
        (ValueError, "deadline", lambda: guard.job("a", deadline=-1)),
        (ValueError, "taken", lambda: guard.job(" taken ")(lambda: None)),
        (TypeError, "needs arguments", lambda: guard.job("a", every=1)(lambda x: x)),
        (TypeError, "generator", lambda: guard.job("a")(lambda: (yield))),
        (TypeError, "async def", lambda: guard.job("b")(lambda: asyncio.sleep(0))()),
    ]:
        with pytest.raises(error, match=message):
            declare()
