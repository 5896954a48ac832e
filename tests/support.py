import asyncio
import contextlib
import contextvars
import functools
import math
import threading
import time
import weakref

import httpx
import sqlalchemy as sa
from fastapi import FastAPI, Request

from dbguard import GuardMiddleware
from dbguard._admission.permit import Slot
from dbguard._core.policy import LaneSpec, Tier
from dbguard._database.hooks import hooks_of

ONE = sa.text("SELECT 1")
POLL_EVERY = 0.002
_apps = weakref.WeakKeyDictionary()


async def until(condition):
    """Polls for up to 30 s, real or virtual. What the test skips meanwhile does not count."""
    deadline, slept = time.monotonic() + 30, 0.0
    while not condition():
        assert slept < 30, "the condition never came true"
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(POLL_EVERY)
        slept += POLL_EVERY


def hooks(engine):
    return hooks_of(getattr(engine, "sync_engine", engine))


def gate_of(engine):
    return hooks(engine).admission.gate


def stop_pings(engine):
    pings = hooks(engine).server.pings
    pings.wanted, pings._sent_at = False, math.inf


def held(engine):
    return len(gate_of(engine).running)


def waiting(engine):
    return sum(lane.waiting for lane in list(gate_of(engine).lanes.values()))


@contextlib.contextmanager
def exhausted(engine):
    """Takes every shared connection, as work of other lanes would."""
    admission = hooks(engine).admission
    slots = []
    while len(admission.gate.running) < admission.gate.capacity - admission.gate.reserve:
        with admission.locked() as now:
            lane = admission.gate.lane(LaneSpec(f"hog {len(slots)}", Tier.NORMAL))
            slots.append(Slot(lane, -len(slots) - 1, now))
            admission.gate.force(slots[-1], now)
    try:
        yield
    finally:
        for slot in slots:
            admission.release(slot)


def client(app, base_url="http://shop", **options):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app, **options), base_url=base_url)


@contextlib.asynccontextmanager
async def lifespan(app):
    """Runs the app's lifespan as a server would."""
    events, replies = asyncio.Queue(), asyncio.Queue()
    scope = {"type": "lifespan", "state": {}}
    task = asyncio.create_task(app(scope, events.get, replies.put))
    events.put_nowait({"type": "lifespan.startup"})
    if (await replies.get())["type"] != "lifespan.startup.complete":
        await task
    try:
        yield
    finally:
        events.put_nowait({"type": "lifespan.shutdown"})
        await task


class Shop:
    def __init__(self, engine, guard, registry):
        self.engine, self.guard, self.registry = engine, guard, registry
        self.app = FastAPI()
        self.app.add_middleware(GuardMiddleware, guard=guard)
        self.client = client(self.app)
        self.get, self.post = self.client.get, self.client.post

    async def query(self):
        async with self.engine.connect() as connection:
            return await connection.scalar(ONE)

    @contextlib.asynccontextmanager
    async def exhausted(self):
        with exhausted(self.engine):
            yield

    def requests(self, route, outcome):
        labels = {"guard": "default", "route": route, "outcome": outcome}
        return self.registry.get_sample_value("dbguard_requests_total", labels) or 0

    async def close(self):
        await self.client.aclose()
        await until(lambda: held(self.engine) == 0)


def age_entries(server, seconds):
    """Makes the entries in Redis older, as its own clock cannot be moved."""
    script = """
    for _, key in ipairs(redis.call('KEYS', '*:entry:*')) do
      local left = redis.call('PTTL', key)
      local created, rest = redis.call('GET', key):match('^(%d+)(.*)')
      redis.call('SET', key, string.format('%d', created - ARGV[1]) .. rest)
      if left >= 0 then redis.call('PEXPIRE', key, left - ARGV[1]) end
    end
    for _, key in ipairs(redis.call('KEYS', '*:job:*')) do
      for _, name in ipairs({'period_began', 'succeeded_at'}) do
        if redis.pcall('HEXISTS', key, name) == 1 then
          redis.call('HINCRBY', key, name, string.format('%d', -ARGV[1]))
        end
      end
    end"""
    server.execute("EVAL", script, 0, round(seconds * 1000))


class Style:
    """Runs a test's functions either as `async def` from tasks, or as `def` from threads."""

    def __init__(self, threads):
        self.threads = threads
        self.loads = 0
        self.go = threading.Event()
        """Clear it to hold loads up, after they have made their result."""
        self.go.set()

    def cached(self, guard, body, ttl=60, **options):
        """Returns an async function that calls the cached `body`."""

        @functools.wraps(body)
        def blocking(*args, **kwargs):
            go, self.loads = self.go, self.loads + 1
            result = body(*args, **kwargs)
            assert go.wait(60)
            return result

        @functools.wraps(body)
        async def waiting(*args, **kwargs):
            go, self.loads = self.go, self.loads + 1
            result = body(*args, **kwargs)
            await until(go.is_set)
            return result

        if self.threads is None:
            return guard.cached(ttl, **options)(waiting)
        cached = guard.cached(ttl, **options)(blocking)

        async def call(*args, **kwargs):
            run = functools.partial(contextvars.copy_context().run, cached, *args, **kwargs)
            return await asyncio.get_running_loop().run_in_executor(self.threads, run)

        return call


def in_request(guard, function):
    """Returns an async function that awaits `function` in the endpoint of a GET request."""
    if (app := _apps.get(guard)) is None:
        app = _apps[guard] = FastAPI()
        app.add_middleware(GuardMiddleware, guard=guard)

        @app.get("/")
        async def endpoint(request: Request):
            await request.scope["work"]()

    async def call(*args, **kwargs):
        outcome = asyncio.Future()

        async def work():
            try:
                outcome.set_result(await function(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)

        async with client(lambda scope, *rest: app({**scope, "work": work}, *rest)) as http:
            await http.get("/")
        return outcome.result()

    return call


async def settled(*guards):
    await until(lambda: not any(each._components.cache.tasks or loading(each) for each in guards))


def loading(guard):
    return guard.snapshot().cache.loading


def waiters(guard):
    return sum(len(load.ended._parked) for load in list(guard._components.cache._loads.values()))
