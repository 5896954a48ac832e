"""Things that go wrong at a `Site`. Each ends its fault before it returns.

Run as a program, this is a worker that takes leases and keeps them until it is killed.
"""

import asyncio
import contextlib
import sys
import threading
import time
from unittest import mock

import sqlalchemy as sa
from pybreaker import CircuitBreakerListener

from dbguard import Guard
from dbguard._database.hooks import hooks_of
from dbguard._jobs import lease
from tests.support import age_entries, gate_of, until

DEGRADED = ("stale", "fallback", "refused")


@contextlib.asynccontextmanager
async def broken(begin, end):
    await asyncio.to_thread(begin)
    try:
        yield
    finally:
        await asyncio.to_thread(end)


async def database_killed(site):
    async with broken(site.database.kill, site.database.start):
        await until(lambda: not gate_of(site.engine).breaker.closed)
        await site.sees("stale")
        await site.sees("refused")


async def database_frozen(site):
    async with broken(site.database.freeze, site.database.thaw):
        await site.sees(*DEGRADED, count=10)


async def connections_hang(site):
    hung = _links(site)
    site.relay.hang()
    await until(lambda: any(link.severed for link in hung))
    await site.sees("200", count=50)


def _links(site):
    return hooks_of(getattr(site.engine, "sync_engine", site.engine)).server.links.all()


async def orders_locked(site):
    """Reads are cancelled meanwhile, at their deadline and as their clients leave."""
    lock = f"LOCK TABLE {site.name}" + " WRITE" * (site.engine.dialect.name != "postgresql")
    with sa.create_engine(site.database.url(), poolclass=sa.NullPool).connect() as other:
        await asyncio.to_thread(other.exec_driver_sql, lock)
        writers = [await _connect(site, "/orders") for _ in range(12)]
        await site.sees("fallback", count=3)
        await until(lambda: (seen := site.guard.snapshot().engines[0].inside) and seen.blockers)
        for writer in writers:
            writer.transport.abort()
        await site.sees("fallback", count=3)


async def redis_killed(site):
    async with broken(site.redis.kill, site.redis.start):
        await until(lambda: site.guard._components.store.away)
        await site.sees("200", count=50)


async def redis_frozen(site):
    async with broken(site.redis.freeze, site.redis.thaw):
        await until(lambda: site.guard._components.store.away)
        await site.sees("200", count=50)


async def worker_killed(site):
    command = (sys.executable, "-m", __name__, site.redis.url(), site.name)
    worker = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        assert await worker.stdout.readline() == b"holding\n"
        runs = site.runs
        await site.sees("200", count=50)
        assert site.runs == runs
    finally:
        worker.kill()
        await worker.communicate()


async def _connect(site, path):
    _, writer = await asyncio.open_connection(*site.address)
    writer.write(f"GET {path} HTTP/1.1\r\nhost: shop\r\n\r\n".encode())
    return writer


async def clients_disconnect(site):
    async with broken(site.loads_end.clear, site.loads_end.set):
        paths = [f"/{kind}/{n}" for kind in ("feed", "cart") for n in range(100, 120)]
        writers = [await _connect(site, path) for path in [*paths, *["/product"] * 20]]
        await site.sees(*DEGRADED)
        for writer in writers:
            writer.transport.abort()
        await site.sees("200")


async def clients_read_slowly(site):
    writers = [await _connect(site, "/export") for _ in range(12)]
    try:
        # How many the lane may hold depends on what has happened to it before.
        await until(lambda: any(h.lane == "GET /export" for h in site.guard.snapshot().holders))
        orders = site.statuses.count(2)
        await until(lambda: site.statuses.count(2) > orders + 20)
    finally:
        for writer in writers:
            writer.transport.abort()


async def shutdown_during_loads(site):
    site.loads_end.clear()
    await until(lambda: site.loading >= 3)
    stopping = asyncio.create_task(site.stop())
    # A thread cannot be cancelled, so its load is let go once the server has begun to stop.
    await (until(lambda: not site._server.servers[0].is_serving()) if site.blocking else stopping)
    site.loads_end.set()
    await stopping
    await site.start()


class Raising(CircuitBreakerListener):
    def state_change(self, *_):
        raise RuntimeError("a listener's bug")


async def listener_and_fallback_raise(site):
    site.guard.add_listener(listener := Raising())
    site.fallback_fails = True
    try:
        await database_killed(site)
    finally:
        site.fallback_fails = False
        site.guard._components.engines.listeners.all.remove(listener)


async def wall_clock_stepped(site):
    """Redis's own clock cannot be moved, so what it has stored is moved instead."""
    true_time = time.time
    for step in (86_400, -86_400):
        with mock.patch("time.time", lambda step=step: true_time() + step):
            age_entries(site.redis, step)
            await site.sees("200", count=50)
            await site.normal()


ALL = (
    database_killed,
    database_frozen,
    connections_hang,
    orders_locked,
    redis_killed,
    redis_frozen,
    worker_killed,
    clients_disconnect,
    clients_read_slowly,
    shutdown_during_loads,
    listener_and_fallback_raise,
    wall_clock_stepped,
)


def hold_leases(url, name):
    lease.LASTS = 2.5
    guard = Guard(redis=url, name=name)

    @guard.cached(60, per=None)
    def load() -> None:
        print("holding", flush=True)
        threading.Event().wait(60)

    job = guard.job("tidy")(load)
    for _ in range(30_000):
        job()
        time.sleep(0.001)


if __name__ == "__main__":
    hold_leases(*sys.argv[1:])
