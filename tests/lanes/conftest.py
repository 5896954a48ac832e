import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.asgi.conftest import INSERT, site  # noqa: F401
from tests.support import ONE


class Worker:
    """A process that has lanes and no app. It runs work in threads or in tasks."""

    def __init__(self, engine, guard, registry):
        self.engine, self.guard, self.registry = engine, guard, registry
        self.is_async = engine.dialect.is_async

    async def run(self, lane, *steps):
        """Each step takes a connection. It is a function of that, or an event to wait for."""
        if self.is_async:
            async with lane:
                for step in steps:
                    async with self.engine.connect() as connection:
                        is_event = isinstance(step, asyncio.Event)
                        await (step.wait() if is_event else connection.run_sync(step))
            return
        loop = asyncio.get_running_loop()

        def work():
            with lane:
                for step in steps:
                    with self.engine.connect() as connection:
                        if isinstance(step, asyncio.Event):
                            asyncio.run_coroutine_threadsafe(step.wait(), loop).result()
                        else:
                            step(connection)

        await loop.run_in_executor(self.threads, work)

    def start(self, lane, *steps):
        return asyncio.create_task(self.run(lane, *steps))

    def count(self, lane, outcome):
        labels = {"guard": "default", "route": lane, "outcome": outcome}
        return self.registry.get_sample_value("dbguard_requests_total", labels) or 0

    @contextlib.asynccontextmanager
    async def holding(self, lanes, apart=0):
        done, holders = asyncio.Event(), []
        for lane in lanes:
            holders.append(self.start(lane, done))
            if apart:
                await asyncio.sleep(apart)
        try:
            yield
        finally:
            done.set()
            await asyncio.gather(*holders, return_exceptions=True)


def read(connection):
    connection.scalar(ONE)


def write(connection):
    connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (n)")
    connection.execute(INSERT)
    connection.commit()


def holders(guard):
    return sorted(holder.lane for holder in guard.snapshot().holders)


def tiers(guard):
    return {(lane.name, lane.tier) for lane in guard.snapshot().lanes}


@pytest.fixture(params=["sync", "async"])
async def worker(request, sync_engine, async_engine, new_guard, registry):
    engine = (sync_engine if request.param == "sync" else async_engine)(pool_timeout=10)
    worker = Worker(engine, new_guard(engine), registry)
    with ThreadPoolExecutor(100) as worker.threads:
        yield worker
