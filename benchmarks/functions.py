"""Hits of a cached function, beside cashews, aiocache and dogpile.cache.

Each figure is dbguard's lead over the fastest peer that gives every caller its own copy, as dbguard
does. Their plain memory stores hand all callers the same object, so those are left out.
"""

import asyncio
import itertools
from collections import defaultdict
from decimal import Decimal
from functools import partial
from statistics import median
from time import perf_counter

import aiocache
import cashews
from aiocache.serializers import PickleSerializer
from dogpile.cache import make_region
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from benchmarks.report import marked, publish
from dbguard import Guard
from tests.servers import Redis

ROUNDS, CALLS, USERS = 15, 200, 20


class Line(BaseModel):
    name: str
    price: Decimal


def lines(count, user):
    return [Line(name=f"Product {user + n}", price=Decimal("9.90")) for n in range(count)]


RESULTS = {
    "2 kB of text": (str, lambda user: f"{user:2000}"),
    "A dict of 20 items": (dict[str, int], lambda user: {f"key {n}": user for n in range(20)}),
    "1 Pydantic model": (list[Line], partial(lines, 1)),
    "100 Pydantic models": (list[Line], partial(lines, 100)),
}


def async_peers(server):
    def of_cashews(url, **options):
        (cache := cashews.Cache()).setup(url, **options)
        return cache(ttl=3600, key="hit:{user}", protected=False)

    if server is not None:
        where = {"endpoint": "127.0.0.1", "port": server.port, "timeout": None}
        yield "cashews", of_cashews(server.url())
        yield (
            "aiocache",
            aiocache.cached(
                3600, cache=aiocache.Cache.REDIS, serializer=PickleSerializer(), **where
            ),
        )
        return
    yield "aiocache", aiocache.cached(3600, serializer=PickleSerializer(), timeout=None)


def sync_peers(server):
    def of_dogpile(backend, **arguments):
        region = make_region().configure(f"dogpile.cache.{backend}", 3600, arguments=arguments)
        return region.cache_on_arguments()

    if server is not None:
        yield "dogpile.cache", of_dogpile("redis", url=server.url())
        return
    yield "dogpile.cache", of_dogpile("memory_pickle")


async def timed(function, blocking, callers=1):
    def in_thread():
        for user in range(CALLS):
            function(user % USERS)

    async def in_task(first):
        for user in range(first, CALLS, callers):
            await function(user % USERS)

    began = perf_counter()
    await (
        asyncio.to_thread(in_thread) if blocking else asyncio.gather(*map(in_task, range(callers)))
    )
    return (perf_counter() - began) / CALLS * 1e6


async def contest(server, style, kind, result):
    def blocking(user: int) -> kind:
        return result(user)

    async def waiting(user: int) -> kind:
        return result(user)

    # With Redis no entry fits the local tier, so that each hit comes from the server.
    options = {} if server is None else {"redis": server.url(), "cache_bytes": 1}
    guard, sync = Guard(registry=CollectorRegistry(), **options), style == "sync"
    rivals = [
        ("dbguard", guard.cached(3600, per=None)),
        *(sync_peers if sync else async_peers)(server),
    ]
    functions = {name: cached(blocking if sync else waiting) for name, cached in rivals}
    times = defaultdict(list)
    for _, (name, function) in itertools.product(range(ROUNDS), functions.items()):
        times[name].append(await timed(function, sync, 20 if "20" in style else 1))
    guard.close()
    micros = {name: median(own) for name, own in times.items()}
    ours = micros.pop("dbguard")
    return min(micros.values()) / ours


async def main():
    rows, styles = [], ("async", "sync", "async, 20 at once")
    with Redis() as server:
        for where, style in [*((None, x) for x in styles[:2]), *((server, x) for x in styles)]:
            cells = []
            for made in RESULTS.values():
                server.execute("FLUSHALL")
                lead = await contest(where, style, *made)
                cells.append(marked(f"{lead:.1f}", lead >= (1 if where else 3)))
            rows.append((f"{'Redis' if where else 'Memory'}, {style}", *cells))
    publish("functions", ("Hits from", *RESULTS), rows)
