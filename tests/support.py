import asyncio
import contextlib
import time

import httpx
import sqlalchemy as sa
from fastapi import FastAPI

from dbguard import GuardMiddleware
from dbguard._admission.gate import Gate
from dbguard._admission.lane import LaneSpec, Tier, Waiter
from dbguard._database.hooks import hooks_of

ONE = sa.text("SELECT 1")


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.002)


def gate_of(engine):
    return hooks_of(getattr(engine, "sync_engine", engine)).admission.gate


def held(engine):
    return len(gate_of(engine).shares.permits)


def waiting(engine):
    return sum(lane.waiting for lane in list(gate_of(engine).lanes.values()))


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
    yield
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
        """Takes every shared connection, as work of other lanes would."""
        admission = hooks_of(self.engine.sync_engine).admission
        permits = []
        while permit := admission.take(LaneSpec(f"hog {len(permits)}", Tier.BACKGROUND), 0, 0):
            permits.append(permit)
        try:
            yield
        finally:
            for permit in permits:
                admission.release(permit)

    def requests(self, route, outcome):
        labels = {"guard": "default", "route": route, "outcome": outcome}
        return self.registry.get_sample_value("dbguard_requests_total", labels) or 0

    async def close(self):
        await self.client.aclose()
        await until(lambda: held(self.engine) == 0)


class Bench:
    """A gate on a clock that moves only when told to."""

    def __init__(self, capacity=10, reserve=2, pool_timeout=30.0):
        self.now = 1000.0
        self.changes = []
        self.gate = Gate("shop", capacity, pool_timeout, self.now, self._changed)
        self.gate.divide(reserve, 1, self.now)
        self.waiters = []
        self._owners = 0

    def _changed(self, lane, state, _):
        self.changes.append((lane, state))

    def lane(self, name, tier=Tier.NORMAL, warm=True, **options):
        lane = self.gate.lane(LaneSpec(name, tier, **options))
        if warm:
            lane.limit = lane.ceiling
        return lane

    def ask(self, lane, owner=None, taker=0, wake=lambda: True, **options):
        self._owners += 1
        waiter = Waiter(lane, owner or -self._owners, taker, self.now, self.now, wake, **options)
        waiter.permit = self.gate.take(lane.spec, waiter.owner, taker, self.now)
        if waiter.permit is None:
            self.gate.ask(waiter, self.now)
            if self.gate.review(waiter, self.now) is not None:
                self.waiters.append(waiter)
        return waiter

    def fill(self, lane):
        """Takes all that the lane can have at once."""
        waiters = []
        while self.gate.shares.has_room(lane):
            waiters.append(self.ask(lane))
        return waiters

    def release(self, waiter):
        self.gate.release(waiter.permit, self.now)

    def advance(self, seconds, step=0.01):
        for _ in range(round(seconds / step)):
            self.now += step
            self.waiters = [w for w in self.waiters if self.gate.review(w, self.now) is not None]
