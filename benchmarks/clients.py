"""Plays a generated case against running workers."""

import asyncio
import contextlib
import itertools
import json
import math
from time import monotonic

import aiohttp
import sqlalchemy as sa

from benchmarks.generator import ORDERS, PAGES, Answer, Request, writes
from benchmarks.ordinary_app import BURN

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

    def __init__(self, session, speed, addresses):
        self.session, self.speed, self.addresses = session, speed, itertools.cycle(addresses)
        self.answers, self.began = [], monotonic()

    async def until(self, due):
        await asyncio.sleep(max(0, self.began + due - monotonic()))

    async def attempt(self, request):
        plan = [request.sql, request.statements, int(request.cpu * self.speed), request.idle]
        headers = {"authorization": f"Bearer {request.caller}"} if request.route != PAGES else {}
        headers["x-work"] = json.dumps([*plan, request.connections])
        method, body = ("POST", {"row": request.row}) if writes(request.route) else ("GET", None)
        path = f"{next(self.addresses)}/{request.route}/{request.item}"
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(min(request.patience, LONGEST)),
                self.session.request(method, path, headers=headers, json=body) as response,
            ):
                await response.read()
                return 503 if response.headers.get("x-dbguard") == "fallback" else response.status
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


async def play(addresses, case, database, speed, events):
    """Requests go to each worker in turn, as from a load balancer."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        # A route's first request is slow, and is not counted. Neither is a page's.
        first = {(route, 1) for route in range(ORDERS + 1)}
        first |= {(PAGES, each.item) for each in case.requests if each.route == PAGES}
        for (route, item), address in itertools.product(sorted(first), addresses):
            await Clients(session, speed, [address]).attempt(Request(0, route, "first", item))
        clients = Clients(session, speed, addresses)

        async def happen():
            for due, name in case.events:
                await clients.until(due)
                await asyncio.to_thread(events[name])

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(case.ends, LONGEST)), asyncio.TaskGroup() as tasks:
                tasks.create_task(happen())
                for lock in case.locks:
                    tasks.create_task(clients.lock(lock, database))
                for request in case.requests:
                    await clients.until(request.due)
                    tasks.create_task(clients.send(request))
    return clients.answers
