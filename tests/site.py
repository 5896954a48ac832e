"""A shop under uvicorn with customers who never stop, for faults to happen to."""

import asyncio
import contextlib
import gc
import itertools
import random
import secrets
import socket
import threading
import time
from collections import Counter

import aiohttp
import sqlalchemy as sa
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.concurrency import run_in_threadpool

from dbguard import Guard, GuardMiddleware, Public
from tests.drivers import ASYNC
from tests.relay import Relay
from tests.support import ONE, gate_of, held, until, waiting

PATHS = ("/feed/{}", "/cart/{}", "/product", "/offers", "/count")


class Site:
    def __init__(self, database, driver, redis, target=None):
        """`redis` is the server to look into, and `target` what the guard is given."""
        self.database, self.redis, self.name = database, redis, f"site_{secrets.token_hex(4)}"
        self.blocking = driver not in ASYNC
        new = sa.create_engine if self.blocking else create_async_engine
        self.relay = Relay(database).__enter__()
        self.engine = new(self.relay.url(driver), pool_size=10, max_overflow=0)
        # Some faults hang every load, so a reserve that was lent to the job would not come back.
        self.guard = Guard(
            self.engine,
            redis=target or redis.url(),
            name=self.name,
            registry=CollectorRegistry(),
            reserve=1,
        )
        self.statuses = bytearray()
        """For each order, by its number, the first digit of its status. 9 is a refusal."""
        self.answers = Counter()
        self.real_in_a_row = self.alive = self.most_alive = self.runs = self.loading = 0
        self.loads_end, self.fallback_fails = threading.Event(), False
        self.loads_end.set()
        self.app = self._app()

    def _app(self):
        app, guard, engine = FastAPI(), self.guard, self.engine
        app.add_middleware(GuardMiddleware, guard=guard)
        insert = sa.text(f"INSERT INTO {self.name} VALUES (:n)")

        def offered(request):
            return 1 / (not self.fallback_fails)

        guard.critical("POST /orders/{n}")
        guard.protect("GET /feed/{n}", cache=Public(ttl=0.2, tags="feed"), fallback=[])
        guard.protect("GET /count", deadline=0.1, fallback=0)
        guard.protect("GET /offers", fallback=offered, fallback_is_public=True)
        count = sa.text(f"SELECT count(*) FROM {self.name}")
        if self.blocking:

            def orders():
                query(count)

            def query(statement=ONE, **values):
                with engine.begin() as connection:
                    connection.execute(statement, values)

            def load(n: int) -> int:
                with engine.connect() as connection, self._counted():
                    self.loads_end.wait(60)
                    return n * connection.scalar(ONE)

            def order(n: int):
                query(insert, n=n)

            def read():
                query()

            def job():
                with self._run():
                    query()
                    cart.refresh(0)
                    time.sleep(0.1)

        else:

            async def orders():
                await query(count)

            async def query(statement=ONE, **values):
                async with engine.begin() as connection:
                    await connection.execute(statement, values)

            async def load(n: int) -> int:
                async with engine.connect() as connection:
                    with self._counted():
                        await until(self.loads_end.is_set)
                        return n * await connection.scalar(ONE)

            async def order(n: int):
                await query(insert, n=n)

            async def read():
                await query()

            async def job():
                with self._run():
                    await query()
                    await cart.refresh(0)
                    await asyncio.sleep(0.1)

        cart = guard.cached(0.2, per=None, stale=60, fallback=0)(load)
        guard.job("tidy", every=0.05)(job)
        app.post("/orders/{n}")(order)
        app.get("/feed/{n}")(load)
        app.get("/cart/{n}")(cart)
        app.get("/product")(read)
        app.get("/offers")(read)
        app.get("/orders")(orders)
        app.get("/count")(orders)
        app.get("/export")(lambda: _Export(engine, self.blocking))
        return app

    @contextlib.contextmanager
    def _counted(self):
        self.loading += 1
        try:
            yield
        finally:
            self.loading -= 1

    @contextlib.contextmanager
    def _run(self):
        self.alive, self.runs = self.alive + 1, self.runs + 1
        self.most_alive = max(self.most_alive, self.alive)
        try:
            yield
        finally:
            self.alive -= 1

    @contextlib.asynccontextmanager
    async def open(self):
        """On the way out, checks that nothing is left and nothing is lost."""
        self.database.execute(f"CREATE TABLE {self.name} (n int)")
        tasks, threads = asyncio.all_tasks(), _own_threads()
        try:
            with socket.create_server(("127.0.0.1", 0)) as self._listener:
                self.address = self._listener.getsockname()
                await self.start()
                try:
                    async with self._customers():
                        await self.normal()
                        yield self
                        await self.normal()
                finally:
                    self.loads_end.set()
                    await self.stop()
            await until(
                lambda: (gc.collect(), held(self.engine), waiting(self.engine))[1:] == (0, 0)
            )
            await until(
                lambda: not (self.guard._components.cache.fleet.leases.held or self.leases())
            )
            assert not self.guard.snapshot().cache.loading
        finally:
            self.guard.close()
            await (
                asyncio.to_thread(self.engine.dispose) if self.blocking else self.engine.dispose()
            )
            self.relay.__exit__()
        await until(lambda: asyncio.all_tasks() <= tasks and _own_threads() <= threads)
        assert self.most_alive == 1
        self.check_orders()

    async def start(self):
        config = uvicorn.Config(self.app, log_config=None, timeout_graceful_shutdown=0.5)
        self._server = uvicorn.Server(config)
        self._server.capture_signals = contextlib.nullcontext
        self._serving = asyncio.create_task(self._server.serve([self._listener.dup()]))
        await until(lambda: self._server.started)

    async def stop(self):
        self._server.should_exit = True
        await self._serving

    def leases(self):
        keys = self.redis.execute("KEYS", f"*{self.name}*")
        return [key for key in keys if b"lease" in key or b":places:" in key]

    def check_orders(self):
        rows = Counter(n for (n,) in self.database.execute(f"SELECT n FROM {self.name}"))
        allowed = {2: (1,), 9: (0,)}
        wrong = [n for n, s in enumerate(self.statuses) if rows[n] not in allowed.get(s, (0, 1))]
        assert (wrong, 2 in self.statuses) == ([], True)

    async def normal(self):
        """Until answers are real again, the breakers are closed and the job is running."""
        self.real_in_a_row, runs, gate = 0, self.runs, gate_of(self.engine)
        await until(lambda: self.real_in_a_row > 40 and self.runs > runs and gate.breaker.closed)

    async def sees(self, *kinds, count=5):
        """Until customers have had `count` more answers of these kinds."""
        before = sum(self.answers[kind] for kind in kinds)
        await until(lambda: sum(self.answers[kind] for kind in kinds) >= before + count)

    @contextlib.asynccontextmanager
    async def _customers(self):
        """Each waits for its answer, so a few come per path, lest all hang in the database."""
        stop, chance = asyncio.Event(), random.Random(1)

        async def ask(http, method, path):
            try:
                async with http.request(method, path) as response:
                    await response.read()
            except aiohttp.ClientError:
                return 0, "lost"
            return response.status, response.headers.get("x-dbguard", str(response.status))

        async def customer(http, path):
            while not stop.is_set():
                if path is None:
                    self.statuses.append(0)
                    number = len(self.statuses) - 1
                    status, kind = await ask(http, "POST", f"/orders/{number}")
                    self.statuses[number] = 9 if status == 503 else status // 100
                else:
                    _, kind = await ask(http, "GET", path.format(chance.randrange(1, 9)))
                self.answers[kind] += 1
                self.real_in_a_row = self.real_in_a_row + 1 if kind == "200" else 0
                await asyncio.sleep(0.03)

        async with aiohttp.ClientSession("http://{}:{}".format(*self.address)) as http:
            paths = itertools.chain([None] * 3, PATHS * 2)
            customers = [asyncio.create_task(customer(http, path)) for path in paths]
            try:
                yield
            finally:
                stop.set()
                await asyncio.gather(*customers)


class _Export(StreamingResponse):
    """Holds a connection for as long as its client takes to read."""

    def __init__(self, engine, blocking):
        async def rows():
            while True:
                yield bytes(1 << 18)
                await asyncio.sleep(0)

        super().__init__(rows())
        self.engine, self.blocking = engine, blocking

    async def __call__(self, *exchange):
        connect = self.engine.connect
        connection = await (run_in_threadpool(connect) if self.blocking else connect())
        try:
            await super().__call__(*exchange)
        finally:
            await (run_in_threadpool(connection.close) if self.blocking else connection.close())


def _own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("dbguard")}
