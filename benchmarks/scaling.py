"""Each feature at its usual size and at ten times that. Costs should grow only with the job."""

import asyncio
import gc
import logging
import operator
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median
from time import perf_counter

import sqlalchemy as sa
import uvloop
from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest

from benchmarks import engines
from benchmarks.overhead import request, shop
from benchmarks.report import publish
from dbguard import Guard, GuardMiddleware, Public
from dbguard._cache.filter.bloom import Bloom, hash_of
from dbguard._core.policy import Tier
from tests.admission.bench import Bench
from tests.servers import Redis


async def micros(call, times=200):
    found = []
    for _ in range(times):
        began = perf_counter()
        if asyncio.iscoroutine(result := call()):
            await result
        found.append(perf_counter() - began)
    return median(found) * 1e6


def guarded(lanes=0, **options):
    engine = sa.create_engine(
        "sqlite://", poolclass=sa.QueuePool, connect_args={"check_same_thread": False}
    )
    guard = Guard(engine, registry=(registry := CollectorRegistry()), **options)
    for n in range(lanes):
        with guard.lane(f"lane {n}"):
            engine.connect().close()
    return guard, engine, registry


async def hit_by_body(size):
    (guard := guarded()[0]).protect("/*", cache=Public(3600, per=None))
    app = shop(1, guard, b"x" * size)
    return await micros(lambda: request(app, "/area0/items/7"))


async def hit_by_keys(keys):
    cached = guarded(cache_bytes=1 << 30)[0].cached(3600, per=None)(lambda n: n)
    for n in range(keys):
        cached(n)
    order = iter(range(0, keys, keys // 200))
    return await micros(lambda: cached(next(order)))


async def load_by_tags(tags, **options):
    guard, keys = guarded(**options)[0], iter(range(200))

    @guard.cached(3600, per=None, tags=[f"{n}:{{key}}" for n in range(tags)])
    async def load(key: int) -> int:
        return key

    found = await micros(lambda: load(next(keys)))
    guard.close()
    return found


async def invalidation(entries):
    guard, found = guarded()[0], []
    cached = guard.cached(3600, per=None, tags="all")(lambda n: n)
    for _ in range(3):
        for n in range(entries):
            cached(n)
        found.append(await micros(lambda: guard.invalidate("all"), 1))
    return median(found)


async def start_up(routes):
    found = []
    for _ in range(3):
        (guard := guarded()[0]).protect("/*")
        first = partial(request, shop(routes, guard), "/area0/items/7")
        gc.collect()  # Otherwise a full collection falls in the larger app's request alone.
        found.append(await micros(first, 1))
    return median(found)


async def checkout_by_lanes(lanes):
    _, engine, _ = guarded(lanes)
    return await micros(lambda: engine.connect().close())


async def hand_over(waiters, lanes, callers=1, *, ticks=False):
    bench = Bench()
    own = [bench.lane(f"lane {n}", Tier.BACKGROUND) for n in range(lanes)]
    for n in range(waiters):
        bench.ask(own[n % lanes], caller=1 + n % callers)

    def hand_on():
        bench.now += 0.001
        bench.release(next(iter(bench.gate.running)))

    if not ticks:
        return await micros(hand_on, 300)
    longest = 0
    for _ in range(100):
        for _ in range(5):
            hand_on()
        bench.now = bench.gate.due
        longest = max(longest, await micros(lambda: bench.gate.tick(bench.now), 1))
    return longest


async def filter_look_up(keys):
    (bloom := Bloom.for_keys(keys)).add(map(hash_of, range(0, keys, 100)))
    order = iter(range(keys))
    return await micros(lambda: hash_of(next(order)) in bloom)


async def snapshot_by_statements(kinds):
    guard, engine, _ = guarded()
    with engine.connect() as connection:
        for n in range(kinds):
            connection.exec_driver_sql(f"SELECT 1 AS c{n}")
    return await micros(guard.snapshot, 9)


async def snapshot_by_lanes(lanes):
    guard, _engine, _ = guarded(lanes)
    return await micros(guard.snapshot, 9)


async def busy_app(routes):
    """Returns its registry, and what sends a query through each of its routes."""
    guard, engine, registry = guarded()
    app = FastAPI(openapi_url=None)
    app.add_middleware(GuardMiddleware, guard=guard)

    async def endpoint(_):
        engine.connect().close()
        return Response()

    async def visit():
        for number in range(routes):
            await request(app, f"/{number}")

    for number in range(routes):
        app.add_route(f"/{number}", endpoint)
    return registry, visit


async def scrape(routes, run=operator.call):
    (registry, visit), found = await busy_app(routes), []
    for _ in range(5):
        await visit()
        found.append(await micros(lambda: run(generate_latest, registry), 1))
    return median(found)


async def stall_by_scrape(routes):
    """The longest that the event loop waits while a thread serves a scrape."""
    (registry, visit), found = await busy_app(routes), []
    for _ in range(5):
        await visit()
        scraping, gaps = asyncio.create_task(asyncio.to_thread(generate_latest, registry)), []
        while not scraping.done():
            gaps.append(await micros(lambda: asyncio.sleep(0), 1))
        found.append(max(gaps))
    return median(found)


async def job_call(**options):
    guard = guarded(**options)[0]
    found = await micros(guard.job("scaling")(lambda: None))
    guard.close()
    return found


def import_time():
    before = "import fastapi, sqlalchemy.orm, sqlalchemy.ext.asyncio, time; t = time.perf_counter()"
    code = f"{before}; import dbguard; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as cache:  # The first run fills it with bytecode.
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", code]
        return median([float(subprocess.check_output(command)) for _ in range(4)][1:])


async def main():
    logging.disable()  # These loops keep the process busy, which the guard would report.
    with Redis() as server:
        redis, rows = server.url(), []
        for title, measure, usual in [
            ("A hit, by bytes in the body", hit_by_body, 20_000),
            ("A hit, by keys stored", hit_by_keys, 10_000),
            ("A load, by its tags", load_by_tags, 3),
            ("The same with Redis", lambda tags: load_by_tags(tags, redis=redis), 3),
            ("An invalidation, by entries removed", invalidation, 1000),
            ("The first request, by routes", start_up, 100),
            ("A checkout, by lanes", checkout_by_lanes, 100),
            ("Handing a connection on, by waiters", lambda n: hand_over(n, 2), 900),
            ("The same, by lanes that queue", lambda n: hand_over(2000, n), 10),
            ("The same, by callers that queue", lambda n: hand_over(2000, 1, n), 100),
            ("The longest tick, by waiters", lambda n: hand_over(n, 1000, n, ticks=True), 1000),
            ("A filter look-up, by keys", filter_look_up, 1_000_000),
            ("A snapshot, by kinds of statement", snapshot_by_statements, 100),
            ("A snapshot, by lanes", snapshot_by_lanes, 100),
            ("A scrape, by routes", scrape, 100),
            ("The same in a thread", lambda n: scrape(n, asyncio.to_thread), 100),
            ("The loop's longest wait meanwhile", stall_by_scrape, 100),
        ]:
            small, large = await measure(usual), await measure(10 * usual)
            rows.append((title, f"{usual:,}", f"{small:,.0f}", f"{large:,.0f}"))
        rows.append(("A job's call", "", f"{await job_call():,.0f}", ""))
        rows.append(("The same with Redis", "", f"{await job_call(redis=redis):,.0f}", ""))
    rows.append(("Import, after FastAPI and SQLAlchemy", "", f"{import_time() * 1e6:,.0f}", ""))
    publish("scaling", ("Operation", "Usual size", "µs", "At ten times, µs"), rows)


if __name__ == "__main__":
    engines.main()
    uvloop.run(main())
