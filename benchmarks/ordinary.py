"""Generated outages and healthy loads in an app with ordinary, uneven traffic, on real servers.

python -m benchmarks.ordinary [--only NAME[+NAME] ...] [--seed N ...] [--rival NAME ...]
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import math
import sys
from time import monotonic

import aiohttp
import sqlalchemy as sa
import uvloop

from benchmarks import generator
from benchmarks.arena import Arena
from benchmarks.generator import FAULTS, LOADS, ORDERS, Answer, Request, writes
from benchmarks.ordinary_app import BURN, create_tables
from benchmarks.report import publish

RIVALS = ("none", "expert", "dbguard")
LONGEST = 60.0
"""Seconds after which the clients of a healthy load give up."""


def turns_per_second(database):
    """How many turns of the statement that burns the server's core take one second."""
    engine = sa.create_engine(database.url(), poolclass=sa.NullPool)
    with engine.connect() as connection:
        began, turns = monotonic(), 5_000_000
        connection.execute(sa.text(BURN[engine.dialect.name]), {"turns": turns})
        return turns / (monotonic() - began)


class Clients:
    """Sends each request when it is due, however the earlier ones are faring."""

    def __init__(self, session, speed):
        self.session, self.speed = session, speed
        self.answers, self.began = [], monotonic()

    async def until(self, due):
        await asyncio.sleep(max(0, self.began + due - monotonic()))

    async def attempt(self, request):
        plan = [request.sql, request.statements, int(request.cpu * self.speed), request.idle]
        headers = {"authorization": f"Bearer {request.caller}", "x-work": json.dumps(plan)}
        method, body = ("POST", {"row": request.row}) if writes(request.route) else ("GET", None)
        path = f"/{request.route}/{request.item}"
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(min(request.patience, LONGEST)),
                self.session.request(method, path, headers=headers, json=body) as response,
            ):
                await response.read()
                return response.status
        return 0

    async def send(self, request):
        since = self.began + request.due
        while request is not None:
            status = 0
            try:
                for _ in range(request.tries):
                    if (status := await self.attempt(request)) == 200:
                        break
            finally:
                seconds = monotonic() - since if status == 200 else math.inf
                self.answers.append(Answer(request, seconds, status in (429, 503)))
            request, since = request.then, monotonic()

    async def lock(self, lock, database):
        engine = sa.create_engine(database.url(), poolclass=sa.NullPool)
        tables = [f"table_{route}" for route in sorted(lock.routes)]
        if engine.dialect.name == "postgresql":
            statement = f"LOCK {', '.join(tables)}"
        else:
            statement = f"LOCK TABLES {', '.join(f'{table} WRITE' for table in tables)}"
        with engine.connect() as connection:
            await self.until(lock.start)
            await asyncio.to_thread(connection.exec_driver_sql, statement)
            await self.until(lock.end)


async def play(address, case, database, speed):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(address, connector=connector) as session:
        for route in range(ORDERS + 1):  # A route's first request is slow, and is not counted.
            await Clients(session, speed).attempt(Request(0, route, "first", 1))
        clients = Clients(session, speed)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(case.ends, LONGEST)), asyncio.TaskGroup() as tasks:
                for lock in case.locks:
                    tasks.create_task(clients.lock(lock, database))
                for request in case.requests:
                    await clients.until(request.due)
                    tasks.create_task(clients.send(request))
    return clients.answers


def draw(name, seed, pool):
    if name in LOADS:
        return generator.healthy(seed, name)
    faults = {"none": [], "any": None}.get(name, name.split("+"))
    return generator.outage(seed, faults, pool and tuple(pool))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = ["none", *FAULTS, *LOADS]
    parser.add_argument("--only", nargs="+", default=names, help=f"any, {', '.join(names)}")
    parser.add_argument("--rival", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--style", nargs="+", choices=["async", "sync"], default=["async", "sync"])
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--pool", nargs=2, type=int, metavar=("SIZE", "OVERFLOW"))
    parser.add_argument("--seed", nargs="+", type=int, default=[1001])
    parser.add_argument("--late", action="store_true", help="list the late innocent requests")
    options, rows = parser.parse_args(), []
    turns = itertools.product(options.only, options.seed, options.style, options.rival)
    with Arena(options.database) as arena:
        create_tables(arena.database)
        speed = turns_per_second(arena.database)
        for name, seed, style, rival in turns:
            case = draw(name, seed, options.pool)
            settings = {"style": style, "pool": case.pool, "timeout": case.pool_timeout}
            settings["critical"] = any(each.route == ORDERS for each in case.requests)
            with arena.rival(rival, "ordinary_app", **settings) as address:
                gc.disable()  # The clients' pauses would be charged to the server.
                answers = uvloop.run(play(address, case, arena.database, speed))
                gc.enable()
            score = generator.score(case, answers)
            setting = (case.name, seed, "{} + {}".format(*case.pool), style, rival)
            shares = (f"{score.ordinary:.1f}", f"{score.orders:.1f}")
            counts = (score.culprit_done, score.refused, score.unanswered)
            rows.append((*setting, *shares, *counts, f"{score.p99:.2f}"))
            print(*rows[-1], file=sys.stderr)
            for each in answers if options.late else ():
                if each.request.innocent and each.seconds > each.request.work + generator.IN_TIME:
                    print(each, file=sys.stderr)
    columns = ("Case", "Seed", "Pool", "Driver", "Defence", "Ordinary %", "Orders %")
    columns += ("Culprit's work", "Refused", "Unanswered", "99th percentile, s")
    publish(f"ordinary-{options.database}", columns, rows)


if __name__ == "__main__":
    main()
