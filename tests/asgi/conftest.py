import asyncio
import contextlib

import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from sqlalchemy.ext.asyncio import AsyncEngine
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from dbguard import GuardMiddleware
from tests.support import ONE, client, until

INSERT = sa.text("INSERT INTO orders VALUES (1)")


class Guarded:
    """A guarded app with a table of orders, seen through public names only.

    Its pool is filled by requests to routes of their own, as it would be in production.
    """

    def __init__(self, engine, guard, path):
        self.engine, self.guard, self.app = engine, guard, FastAPI()
        self.unguarded = sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool)
        with self.unguarded.begin() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("CREATE TABLE orders (n)")
        self.app.add_middleware(GuardMiddleware, guard=guard)
        self.http = client(self.app, raise_app_exceptions=False)
        self.get, self.post = self.http.get, self.http.post
        self._holds = {}
        for number in range(5):
            self.app.add_route(f"/hold/{number}", self._hold)
        self.app.add_route("/hold/critical", self._hold)
        guard.critical("/hold/critical")

    @contextlib.asynccontextmanager
    async def connect(self):
        """Gives an async function that calls its argument with the connection."""
        if isinstance(self.engine, AsyncEngine):
            async with self.engine.connect() as connection:
                yield connection.run_sync
        else:
            with await run_in_threadpool(self.engine.connect) as connection:
                yield lambda function: run_in_threadpool(function, connection)

    async def query(self):
        async with self.connect() as run:
            return await run(lambda connection: connection.scalar(ONE))

    async def write(self):
        async with self.connect() as run:
            await run(lambda connection: (connection.execute(INSERT), connection.commit()))

    def orders(self):
        with self.unguarded.connect() as connection:
            return connection.scalar(sa.text("SELECT count(*) FROM orders"))

    def held(self, lane=None):
        return sum(lane in (None, holder.lane) for holder in self.guard.snapshot().holders)

    def waiting(self):
        return self.guard.snapshot().engines[0].waiting

    async def _hold(self, request):
        holding, done = self._holds[request.url.path]
        async with self.connect():
            holding.set()
            await done.wait()
        return Response()

    @contextlib.asynccontextmanager
    async def full(self, *, reserve=False):
        """All four shared connections are held, and with `reserve` the fifth too."""
        done, requests = asyncio.Event(), []
        try:
            for name in [*range(4), *["critical"] * reserve]:
                self._holds[f"/hold/{name}"] = holding, _ = asyncio.Event(), done
                requests.append(asyncio.create_task(self.get(f"/hold/{name}")))
                await holding.wait()
            yield
        finally:
            done.set()
            await asyncio.gather(*requests)


@pytest.fixture(params=["sync", "async"])
async def site(request, sync_engine, async_engine, new_guard, tmp_path):
    engine = (sync_engine if request.param == "sync" else async_engine)(pool_timeout=10)
    site = Guarded(engine, new_guard(engine), tmp_path / "shop.db")
    yield site
    await site.http.aclose()
    await until(lambda: not site.held())


def how(response):
    return response.headers.get("x-dbguard", response.status_code)
