"""Failovers that leave the open connections hanging, and how soon a lock queue's root is named.

python -m benchmarks.failover [--only NAME ...] [--rival NAME ...]
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
from time import monotonic

import psutil
import uvloop

from benchmarks.arena import Arena
from benchmarks.culprits import FAULT_AT, INNOCENT, SCENARIOS, lock_queue
from benchmarks.report import publish
from benchmarks.store import create_tables
from dbguard._demo.traffic import Traffic
from tests.relay import Relay
from tests.servers import PgBouncer, PostgreSQL, Replica

SECONDS, GAP = 10.0, 3.0
NAMES = ("direct", "ahead-of-pgbouncer", "behind-pgbouncer", "promotion", "lock-queue")


async def play(address, fault, streams=()):
    traffic = Traffic([address], SECONDS)
    async with traffic.session:
        for _ in range(3):  # So that all of the pool's connections are open.
            slowly = {"headers": {"x-cost": "0.03"}}
            await asyncio.gather(
                *(traffic.send("", "GET", "/search", 0, **slowly) for _ in range(15))
            )
        playing = asyncio.create_task(traffic.run_and_leave([*INNOCENT, *streams], SECONDS, 1))
        await asyncio.sleep(0)
        found = await fault(traffic)
        await playing
    return [r for r in traffic.results if r.name in ("orders", "cheap", "searches")], found


def failover(arena, scenario, style, name):
    with contextlib.ExitStack() as started:
        start, database = started.enter_context, arena.database
        if scenario == "promotion":
            create_tables(database := start(PostgreSQL()))
            replica = start(Replica(database))
        if scenario == "ahead-of-pgbouncer":
            database = start(PgBouncer(database, 12))
        target = relay = start(Relay(database))
        if scenario == "behind-pgbouncer":
            target = start(PgBouncer(relay, 12))

        async def fault(traffic):
            """Returns when a server answers."""
            await traffic.until(FAULT_AT)
            relay.hang()
            if scenario == "promotion":
                relay.target = None
                await asyncio.to_thread(database.kill)
                await traffic.until(FAULT_AT + GAP)
                await asyncio.to_thread(replica.promote)
                relay.target = replica.port
            return monotonic() - traffic.began

        settings = {"style": style, "url": target.url(), "pooler": "pgbouncer" in scenario}
        address = start(arena.rival(name, "store", **settings))
        results, answers_at = uvloop.run(play(address, fault))
    last = max((r.due for r in results if not r.in_time), default=answers_at)
    normal = f"{last - answers_at:.2f}" if last < SECONDS - 1 else "never"
    return normal, sum(r.status != 200 for r in results)


def root_of_queue(arena, _, style, name):
    async def fault(traffic):
        async with lock_queue(traffic, arena.database):
            while (passed := monotonic() - traffic.began - FAULT_AT) < SECONDS / 2:
                async with traffic.session.get(f"{address}/blockers") as response:
                    if "idle in transaction" in await response.text():
                        return f"{passed:.2f}"
                await asyncio.sleep(0.05)
        return "never"

    with arena.rival(name, "store", style=style) as address:
        return uvloop.run(play(address, fault, SCENARIOS["lock-queue*"]))[1], ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--style", nargs="+", choices=["async", "sync"], default=["async", "sync"])
    parser.add_argument("--rival", nargs="+", choices=["none", "dbguard"], default=["dbguard"])
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    options, rows = parser.parse_args(), []
    with Arena(options.database) as arena:
        create_tables(arena.database)
        for turn in itertools.product(options.only, options.style, options.rival):
            measure = root_of_queue if turn[0] == "lock-queue" else failover
            psutil.cpu_times_percent()
            rows.append((*turn, *measure(arena, *turn), f"{psutil.cpu_times_percent().steal:.0f}"))
            print(*rows[-1], file=sys.stderr)
    columns = ("Fault", "Driver", "Defence", "Normal, or named, after s", "Lost", "CPU stolen %")
    publish(f"failover-{options.database}", columns, rows)


if __name__ == "__main__":
    main()
