"""Whatever happens to Redis or to another worker, each request gets the bare app's answer."""

import asyncio
import contextlib
import os
import signal
import time

import httpx
import pytest
import sqlalchemy as sa
from fastapi import FastAPI

from dbguard import Guard, GuardMiddleware, Public
from dbguard._demo.server import serve
from tests.support import until

pytestmark = pytest.mark.server

STOCK = sa.text("SELECT n FROM stock")


def create_app():
    engine = sa.create_engine(os.environ["DATABASE"], pool_size=5, max_overflow=0)
    app, guard = FastAPI(), Guard(engine, redis=os.environ["REDIS"] or None, per=None)
    app.add_middleware(GuardMiddleware, guard=guard)

    def stock() -> int:
        with engine.connect() as db:
            return db.scalar(STOCK)

    def slow_stock(n: int) -> int:
        time.sleep(0.02)  # So that a worker is likely to have this key's lease when it is stopped.
        return stock()

    def sell() -> int:
        with engine.begin() as db:
            left = db.scalar(sa.text("UPDATE stock SET n = n - 1 RETURNING n"))
            guard.invalidate("stock")
        return left

    app.get("/page")(guard.protect(cache=Public(60, tags="stock"))(stock))
    app.get("/function/{n}")(guard.cached(0.05)(slow_stock))
    app.post("/sell")(sell)
    app.get("/pid")(lambda: os.getpid())
    guard.job("tidy", every=0.1)(stock)
    return app


@pytest.fixture
async def workers(request, redis_server, sync_engine):
    with (engine := sync_engine()).begin() as db:
        db.exec_driver_sql("PRAGMA journal_mode = WAL")
        db.exec_driver_sql("CREATE TABLE stock AS SELECT 100000 AS n")
    settings = {
        "DATABASE": str(engine.url),
        "REDIS": redis_server.url() * (request.param == "redis"),
    }
    async with contextlib.AsyncExitStack() as started:
        addresses = [
            started.enter_context(serve(f"{__name__}:create_app", settings))[0] for _ in range(2)
        ]
        clients = [httpx.AsyncClient(base_url=each, timeout=30) for each in addresses]
        yield [await started.enter_async_context(each) for each in clients]


async def shop(writer, reader):
    """Each sale shows on the next page, whichever worker serves that."""
    for n in range(8):
        left = (await writer.post("/sell")).raise_for_status().json()
        asking = [each.get(f"/function/{n % 2}") for each in (writer, reader) * 3]
        for answer in await asyncio.gather(*asking):
            assert answer.status_code == 200, (answer.url, answer.headers, answer.text)
        for each in (reader, writer):
            page = (await each.get("/page")).raise_for_status()
            assert (page.json(), page.headers.get("x-dbguard")) == (left, None)


@pytest.mark.parametrize("workers", ["redis"], indirect=True)
async def test_redis_is_killed_frozen_and_flushed(workers, redis_server):
    def flush():
        redis_server.execute("FLUSHALL")
        redis_server.execute("SCRIPT", "FLUSH")

    def both_follow():
        return len(redis_server.execute("HKEYS", "{dbguard:default}:1:followers")) == 2

    faults = [(redis_server.kill, redis_server.start), (redis_server.freeze, redis_server.thaw)]
    for begin, end in [*faults, (flush, flush)]:
        await until(both_follow)
        await shop(*workers)
        begin()
        try:
            await shop(*workers)
        finally:
            end()
        await shop(*reversed(workers))


@pytest.mark.parametrize("workers", ["redis", "host"], indirect=True)
async def test_a_worker_is_suspended(workers):
    healthy, other = workers
    pid = (await other.get("/pid")).json()
    await shop(other, healthy)
    loads = asyncio.gather(*(other.get(f"/function/{n}") for n in range(2)))
    await asyncio.sleep(0.01)
    os.kill(pid, signal.SIGSTOP)
    try:
        await shop(healthy, healthy)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert {each.status_code for each in await loads} == {200}
    await shop(healthy, other)
