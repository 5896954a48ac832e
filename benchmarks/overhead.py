"""What dbguard adds to a request, a checkout and a statement, and what a cache hit costs.

Guarded and unguarded rounds alternate, and each figure is the median of their differences.
"""

import asyncio
import itertools
from decimal import Decimal
from statistics import median
from time import perf_counter

import sqlalchemy as sa
import uvloop
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.table import Table
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.responses import Response

from dbguard import Guard, GuardMiddleware, Public
from tests.servers import Redis

ROUNDS = 101
CALLS = 200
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


async def requests(routes):
    # The first route, where the app's own search is shortest and adds the least noise.
    apps = shop(routes, None), shop(routes, new_guard())
    return await compare(*(timed(lambda app=app: request(app, "/area0/items/7")) for app in apps))


async def hits(size):
    guard = new_guard()
    guard.protect("/*", cache=Public(ttl=3600))
    apps = shop(10, None, b"x" * size), shop(10, guard, b"x" * size)
    return await compare(*(timed(lambda app=app: request(app, "/area0/items/7")) for app in apps))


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
        result.extend(await compare(*[timed(await make_call(engine)) for engine in engines]))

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
    async def call():
        engine.connect().close()

    return call


async def async_checkout(engine):
    async def call():
        await (await engine.connect()).close()

    return call


async def statement(engine):
    connection, query = engine.connect(), sa.text("SELECT 1")

    async def call():
        connection.execute(query).all()

    return call


class Line(BaseModel):
    name: str
    price: Decimal


async def cached_hit(kind, lines, redis=None, remote=False):
    """With `remote`, no entry fits the local tier, so each hit comes from Redis."""
    guard = Guard(redis=redis, cache_bytes=1 if remote else 1 << 26, registry=CollectorRegistry())
    result = [Line(name=f"Product {n}", price=Decimal("9.90")) for n in range(lines)]

    def blocking(user: int) -> list[Line]:
        return result

    async def waiting(user: int) -> list[Line]:
        return result

    cached = guard.cached(3600)(waiting if kind == "async" else blocking)

    def run_blocking():
        began = perf_counter()
        for _ in range(CALLS):
            cached(lines)
        return (perf_counter() - began) / CALLS * 1e6

    run = (
        timed(lambda: cached(lines)) if kind == "async" else lambda: asyncio.to_thread(run_blocking)
    )
    micros = median([await run() for _ in range(21)])
    guard.close()
    return micros


async def cached_hits():
    tiers = ("No Redis", "Local tier, with Redis", "From Redis")
    table = Table("Hit of a cached function", *(f"{tier}, µs" for tier in tiers), box=box.MARKDOWN)
    with Redis() as server:
        for kind, lines in itertools.product(("async", "sync"), (1, 100)):
            settings = ((), (server.url(),), (server.url(), True))
            times = [await cached_hit(kind, lines, *each) for each in settings]
            table.add_row(f"{kind}, list of {lines} Pydantic models", *(f"{t:.1f}" for t in times))
    return table


async def main():
    table = Table("Operation", "Unguarded, µs", "Added, µs", box=box.MARKDOWN)
    for name, measure in {
        "Request, 10 routes": lambda: requests(10),
        "Request, 1,000 routes": lambda: requests(1000),
        "Checkout and checkin, Engine": lambda: in_request(sync_engine, sync_checkout),
        "Checkout and checkin, AsyncEngine": lambda: in_request(async_engine, async_checkout),
        "Statement": lambda: in_request(sync_engine, statement),
        "Cache hit of 2 kB, against a ready response": lambda: hits(2000),
        "Cache hit of 200 kB, against a ready response": lambda: hits(200_000),
    }.items():
        base, added = await measure()
        table.add_row(name, f"{base:.1f}", f"{added:+.1f}")
    Console(width=120).print(table, await cached_hits())


if __name__ == "__main__":
    uvloop.run(main())
