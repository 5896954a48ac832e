"""Loads that are heavy, but that the bare pool serves. The guard must answer them too.

python -m benchmarks.healthy [--rival NAME ...] [--only NAME ...] [--database NAME]
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from time import monotonic

import uvloop

from benchmarks.arena import Arena
from benchmarks.report import publish
from benchmarks.store import ITEMS, create_tables
from dbguard._demo.traffic import Stream, Traffic
from tests.relay import Relay
from tests.troubles import readings

SECONDS = 8.0
RIVALS = ("none", "dbguard")


@dataclass
class Load:
    workers: list = field(default_factory=list)
    """For each client, the requests that it sends one after another."""
    streams: tuple = ()
    event: object = None
    """Awaited after two seconds, with the database and the relay that leads to it."""
    settings: dict = field(default_factory=dict)


def at_once(count, request, times=1):
    return [[request.format(n=n)] * times for n in range(1, count + 1)]


def orders(rate, query, **when):
    def path(chance):
        return f"/orders?item={chance.randrange(1, ITEMS)}&{query(chance)}"

    return Stream("orders", rate, path, "POST", **when)


async def move_away(_, relay):
    relay.round_trip = 0.022


async def drop_connections(_, relay):
    relay.drop_connections()


async def stall(database, _):
    database.freeze()
    try:
        await asyncio.sleep(2.5)
    finally:
        database.thaw()


ORDERS = orders(30, lambda _: "cost=0.01")
CHEAP = Stream("cheap", 60, lambda chance: f"/other?n={chance.random()}")
SLOWISH = Stream("slowish", 25, lambda chance: f"/work?cost=0.25&n={chance.random()}")
LOADS = {
    "40-of-1.1s": Load(at_once(40, "GET /work?cost=1.1")),
    "900-of-0.3s": Load(at_once(900, "GET /work?cost=0.3&n={n}")),
    "90-of-2.5s": Load(at_once(90, "GET /work?cost=2.5"), settings={"pool": (100, 0)}),
    "batch-client": Load(at_once(15, "POST /batch?cost=2.5", 4)),
    "long-route": Load(streams=(Stream("long", 2, lambda c: f"/work?cost={c.uniform(3, 10)}"),)),
    "streams": Load(at_once(30, "GET /stream?cost=1.2")),
    "longer-round-trip": Load(streams=(ORDERS, CHEAP, replace(SLOWISH, rate=12)), event=move_away),
    "dropped-connections": Load(
        streams=(
            replace(CHEAP, end=1.5),
            *(replace(s, start=2.2) for s in (ORDERS, CHEAP, SLOWISH)),
        ),
        event=drop_connections,
        settings={"pre_ping": True},
    ),
    "slower-provider": Load(
        streams=(
            orders(30, lambda _: "idle=0.03", end=2),
            orders(30, lambda _: "idle=0.07", start=2),
            SLOWISH,
        )
    ),
    "mixed-orders": Load(
        streams=(orders(30, lambda c: f"cost={c.choice([0.002, 0.002, 0.08])}"), SLOWISH)
    ),
    "cold-cache": Load(at_once(30, "GET /page?cost=0.15&n={n}")),
    "stall": Load(streams=(ORDERS, CHEAP), event=stall),
    "three-sessions": Load(at_once(4, "GET /work?cost=0.2&nest=3", 3)),
    "second-connection": Load(at_once(15, "POST /batch?item={n}&idle=0.3&nest=2")),
    "the-same-critical": Load(at_once(15, "POST /orders?item={n}&idle=0.3&nest=2")),
    "pool-of-2": Load(at_once(1, "GET /work?nest=2", 3), settings={"pool": (2, 0)}),
    "1000-routes": Load(at_once(999, "GET /{n}?cost=0.01"), settings={"routes": 1000}),
}


async def play(address, load, database, relay, seed, *, guarded):
    traffic, kinds = Traffic([address], 90), Counter()

    async def watch():
        async for _, found in readings(traffic, math.inf if guarded else -1, 0.5):
            kinds[found["kind"]] += 1

    async def work(requests):
        for request in requests:
            await traffic.send("work", *request.split(), monotonic() - traffic.began)

    async with traffic.session, contextlib.AsyncExitStack() as running:
        await traffic.send_to_all("GET", "/other")
        running.callback(asyncio.create_task(watch()).cancel)
        clients = await running.enter_async_context(asyncio.TaskGroup())
        clients.create_task(traffic.run(load.streams, SECONDS, seed))
        for requests in load.workers:
            clients.create_task(work(requests))
        if load.event:
            await asyncio.sleep(2)
            await load.event(database, relay)
    results = traffic.results
    failed = sum(result.status != 200 or bool(result.degraded) for result in results)
    longest = f"{max(result.seconds for result in results):.1f}"
    return len(results) - 1, failed, longest, kinds.pop("calm", ""), dict(kinds) or ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rival", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--only", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--style", nargs="+", choices=["async", "sync"], default=["async", "sync"])
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--seed", type=int, default=1)
    options, rows = parser.parse_args(), []
    with Arena(options.database) as arena:
        create_tables(database := arena.database)
        for title, style, name in itertools.product(options.only, options.style, options.rival):
            load, relay = LOADS[title], Relay(database)
            settings = {"pool": (5, 10), "pre_ping": False, "routes": 0, **load.settings}
            with relay, contextlib.ExitStack() as started:
                settings |= {"url": relay.url()} if load.event else {}
                address = started.enter_context(
                    arena.rival(name, "healthy_app", style=style, **settings)
                )
                guarded = name == "dbguard"
                found = uvloop.run(
                    play(address, load, database, relay, options.seed, guarded=guarded)
                )
            rows.append((title, style, name, *found))
            print(*rows[-1], file=sys.stderr)
    columns = (
        "Load",
        "Driver",
        "Defence",
        "Requests",
        "Failed",
        "Longest, s",
        "Calm",
        "Other readings",
    )
    publish(f"healthy-{options.database}", columns, rows)
    sys.exit(any(name == "dbguard" and failed for _, _, name, _, failed, *_ in rows))


if __name__ == "__main__":
    main()
