"""What dbguard adds to a request, a checkout and a statement, and what a refusal costs.

Guarded and unguarded rounds alternate, and each figure is the median of their differences.
"""

import asyncio
import itertools
import logging
import math
import time
from statistics import median
from time import perf_counter

import sqlalchemy as sa
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from starlette.responses import Response

from benchmarks import least
from benchmarks.report import marked, publish
from dbguard import Guard, GuardMiddleware, Public
from tests.support import gate_of

ROUNDS = 101
CALLS = 200
TARGET = 5
"""Microseconds that a request or a checkout may cost more."""
POOL = {"pool_size": 10, "max_overflow": 0}
HEADERS = [(b"host", b"shop"), (b"accept", b"*/*"), (b"user-agent", b"bench")]


async def request(app, path):
    async def receive():
        return {"type": "http.request"}

    async def send(_):
        pass

    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "root_path": ""}
    await app({**scope, "raw_path": path.encode(), "headers": HEADERS}, receive, send)


async def compare(plain, guarded):
    """Microseconds a call of `plain` takes, and how many more `guarded` does."""
    base, added = [], []
    for _ in range(ROUNDS):
        before, after = await plain(), await guarded()
        base.append(before)
        added.append(after - before)
    return median(base), median(added)


def timed(call):
    async def run():
        began = perf_counter()
        for _ in range(CALLS):
            await call()
        return (perf_counter() - began) / CALLS * 1e6

    return run


def in_thread(call):
    def run():
        began = perf_counter()
        for _ in range(CALLS):
            call()
        return (perf_counter() - began) / CALLS * 1e6

    return lambda: asyncio.to_thread(run)


def shop(routes, guard, body=b"{}"):
    app = FastAPI(openapi_url=None)

    async def endpoint(request):
        return Response(body)

    for number in range(routes):
        app.add_route(f"/area{number}/items/{{item}}", endpoint)
    if guard is not None:
        app.add_middleware(GuardMiddleware, guard=guard)
    return app


def new_guard(*engines):
    return Guard(*engines, registry=CollectorRegistry())


async def requests(routes, items=None):
    # The first route, where the app's own search is shortest and adds the least noise.
    (guard := new_guard()).protect("/area1/*", cache=Public(ttl=60, per=None))
    apps, items = (shop(routes, None), shop(routes, guard)), items or itertools.cycle(range(100))
    return await compare(
        *(timed(lambda app=app: request(app, f"/area0/items/{next(items)}")) for app in apps)
    )


async def in_request(make_engine, make_call):
    """Compare calls on two engines, made from inside a request as an app's would be."""
    engines = make_engine(), make_engine()
    guard = new_guard(engines[1])
    guard.critical("/other")
    app = FastAPI()
    app.add_middleware(GuardMiddleware, guard=guard)
    app.add_route("/other", Response())
    result = []

    @app.get("/")
    async def measure():
        calls = [await make_call(engine) for engine in engines]
        result[:] = [await calls[1]()] if not result else await compare(*calls)

    for _ in range(2):  # The first request warms the route up.
        await request(app, "/")
    for engine in engines:
        if asyncio.iscoroutine(disposal := engine.dispose()):
            await disposal
    return result


def sync_engine():
    options = {"connect_args": {"check_same_thread": False}, **POOL}
    return sa.create_engine("sqlite://", poolclass=sa.QueuePool, **options)


def async_engine():
    # Without a rollback on return there is no hop to the driver's thread, and so less noise.
    options = {"poolclass": sa.AsyncAdaptedQueuePool, "pool_reset_on_return": None, **POOL}
    return create_async_engine("sqlite+aiosqlite://", **options)


async def sync_checkout(engine):
    return in_thread(lambda: engine.connect().close())


async def session_checkout(engine):
    def call():
        with Session(engine) as session:
            session.connection()

    return in_thread(call)


async def async_checkout(engine):
    async def call():
        await (await engine.connect()).close()

    return timed(call)


async def statement(engine):
    connection, query = await asyncio.to_thread(engine.connect), sa.text("SELECT 1")

    return in_thread(lambda: connection.execute(query).all())


async def refusals():
    """A refusal by an open breaker, against a cache hit of the same app."""
    guard = new_guard(engine := async_engine())
    app = shop(1, guard)
    guard.protect("/area0/*", cache=Public(ttl=3600, per=None))

    async def report(_):
        async with engine.connect():
            return Response()

    app.add_route("/report/{item}", report)
    await request(app, "/report/7")
    breaker = gate_of(engine).breaker

    async def refused():
        breaker._change("open", time.monotonic())  # No probe falls due, as one would connect.
        return await timed(lambda: request(app, "/report/7"))()

    found = await compare(timed(lambda: request(app, "/area0/items/7")), refused)
    await engine.dispose()
    return found


async def least_gate(make_engine, make_call):
    engines = make_engine(), make_engine()
    least.hook(engines[1])
    found = await compare(*[await make_call(engine) for engine in engines])
    if asyncio.iscoroutine(disposal := engines[0].dispose()):
        await disposal, await engines[1].dispose()
    return found


async def main():
    logging.disable()
    rows = []

    def add(title, figures, floor=None, target=math.inf):
        base, added = figures
        least = "" if floor is None else f"{floor[1]:.1f}"
        rows.append((title, f"{base:.0f}", marked(f"{added:.1f}", added <= target), least))

    add("A request, with 10 routes", await requests(10), target=TARGET)
    add("The same with 1,000, and new paths", await requests(1000, itertools.count()), None, TARGET)
    for title, *how in [
        ("A checkout from an `Engine`", sync_engine, sync_checkout),
        ("The same through a `Session`", sync_engine, session_checkout),
        ("The same from an `AsyncEngine`", async_engine, async_checkout),
    ]:
        add(title, await in_request(*how), await least_gate(*how), TARGET)
    add("A statement", await in_request(sync_engine, statement))
    add("A refusal by a breaker, beside a hit", await refusals())
    publish("overhead", ("Operation", "Without, µs", "Added, µs", "By `least`"), rows)
