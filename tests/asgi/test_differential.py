"""Random handlers under random overloads and disconnects, with and without the guard.

The same rules are checked in both runs, so the bare app shows that the rules are fair.
"""

import asyncio
import contextlib
import random
from collections import defaultdict
from dataclasses import dataclass

import pytest
import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy.ext.asyncio import AsyncEngine
from starlette.concurrency import run_in_threadpool

from dbguard import GuardMiddleware
from tests.drivers import ASYNC

pytestmark = pytest.mark.server

STORING = ("write", "raw write", "function")
STEPS = (*STORING, "lock", "outside", "outside", "read", "read", "caught read", "raw read")
DECLARATIONS = (
    None,
    None,
    ("critical", {}),
    ("critical", {"retryable": True, "deadline": 0.3}),
    ("protect", {}),
    ("protect", {"fallback": "fallback"}),
    ("protect", {"fallback": "fallback", "deadline": 0.3}),
    ("protect", {"retryable": True, "deadline": 0.3}),
)
SCHEMA = """
DROP TABLE IF EXISTS effects;
CREATE TABLE effects (request int, step int);
CREATE OR REPLACE FUNCTION store(int, int) RETURNS int LANGUAGE sql
AS 'INSERT INTO effects VALUES ($1, $2) RETURNING 1'
"""


@dataclass
class Handler:
    path: str
    method: str
    declaration: tuple[str, dict] | None
    transactions: list[list[tuple[int, str]]]
    streams: bool
    catches: bool
    """It turns a database error into a 502 of its own."""

    @classmethod
    def random(cls, number, chance):
        kinds = STEPS if chance.random() < 0.7 else STEPS[4:]
        steps = list(enumerate(chance.choices(kinds, k=chance.randint(1, 5))))
        cut = chance.randint(1, len(steps))
        return cls(
            f"/{number}",
            chance.choice(["GET", "GET", "POST"]),
            chance.choice(DECLARATIONS),
            [part for part in (steps[:cut], steps[cut:]) if part],
            streams=chance.random() < 0.2,
            catches=chance.random() < 0.2,
        )

    def steps(self, *kinds):
        return {number for steps in self.transactions for number, kind in steps if kind in kinds}

    @property
    def may_be_repeated(self):
        verb, options = self.declaration or ("", {})
        is_read = verb == "protect" or not self.steps(*STORING, "lock")
        return options.get("retryable") or (self.method == "GET" and is_read)


class Shop:
    def __init__(self, engine, guard, handlers):
        self.engine, self.app, self.outside = engine, FastAPI(), defaultdict(set)
        self.app.get("/cheap")(self.cheap)
        for handler in handlers:
            self.app.add_route(handler.path, self.endpoint(handler), [handler.method])
            if guard is not None and handler.declaration is not None:
                verb, options = handler.declaration
                getattr(guard, verb)(handler.path, **options)
        if guard is not None:
            self.app.add_middleware(GuardMiddleware, guard=guard)

    async def cheap(self):
        await self.transact([(0, "read")], 0, 0)

    def endpoint(self, handler):
        async def endpoint(request: Request):
            number, seconds = request.scope["plan"]
            *first, last = handler.transactions

            async def finish():
                await self.transact(last, number, seconds)
                yield "done"

            try:
                for steps in first:
                    await self.transact(steps, number, seconds)
                if handler.streams:
                    return StreamingResponse(finish())
                return Response("".join([part async for part in finish()]))
            except sa.exc.SQLAlchemyError:
                if not handler.catches:
                    raise
                return Response(status_code=502)

        return endpoint

    async def transact(self, *plan):
        if isinstance(self.engine, AsyncEngine):
            async with self.engine.connect() as connection:
                return await connection.run_sync(self.run, *plan)

        def blocking():
            with self.engine.connect() as connection:
                self.run(connection, *plan)

        return await run_in_threadpool(blocking)

    def run(self, connection, steps, request, seconds):
        connection.begin()
        read = f"SELECT pg_sleep({seconds})"
        for number, kind in steps:
            sql = read if "read" in kind else f"INSERT INTO effects VALUES ({request}, {number})"
            if kind == "outside":
                self.outside[request].add(number)
            elif kind == "function":
                connection.exec_driver_sql(f"SELECT store({request}, {number})")
            elif kind == "lock":
                connection.exec_driver_sql(f"SELECT pg_advisory_lock({request})")
            elif kind.startswith("raw"):
                with contextlib.closing(connection.connection.cursor()) as cursor:
                    cursor.execute(sql)
            else:
                with contextlib.suppress(*[sa.exc.OperationalError] * (kind == "caught read")):
                    connection.exec_driver_sql(sql)
        if any(kind == "lock" for _, kind in steps):
            connection.exec_driver_sql("SELECT pg_advisory_unlock_all()")
        connection.commit()

    async def ask(self, method, path, number=0, seconds=0, patience=60):
        """Returns the status, who answered and the body, whether or not the client has left."""
        sent, messages = [], [{"type": "http.request"}]
        leaves_at = asyncio.get_running_loop().time() + patience

        async def receive():
            if not messages:
                await asyncio.sleep(leaves_at - asyncio.get_running_loop().time())
            return messages.pop() if messages else {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
        # With this version, a disconnect does not cancel a stream, which loses work in any app.
        scope |= {"asgi": {"spec_version": "2.4"}, "plan": (number, seconds)}
        with contextlib.suppress(Exception):  # A server would log it.
            await self.app(scope, receive, send)
        mark = dict(sent[0]["headers"]).get(b"x-dbguard", b"").decode()
        return sent[0]["status"], mark, b"".join(each.get("body", b"") for each in sent).decode()


async def overload(shop, handlers, chance):
    """Returns each request's handler and answer, by its number."""
    asked, others, slow = {}, [], chance.sample(handlers, 5)
    for number in range(100, 300):
        handler = chance.choice(handlers)
        seconds = chance.choice([0.5, 1]) if handler in slow and chance.random() < 0.5 else 0
        patience = chance.choice([0.05, 0.3, 60])
        request = shop.ask(handler.method, handler.path, number, seconds, patience)
        asked[number] = handler, asyncio.create_task(request)
        others.append(asyncio.create_task(shop.ask("GET", "/cheap")))
        await asyncio.sleep(chance.expovariate(60))
    await asyncio.gather(*others)
    return {number: (handler, await answer) for number, (handler, answer) in asked.items()}


def check(server, shop, answers):
    stored = defaultdict(set)
    for request, step in server.execute("SELECT * FROM effects"):
        assert step not in stored[request]
        stored[request].add(step)
    for number, (handler, (status, mark, body)) in answers.items():
        done = stored[number], shop.outside[number]
        if body == "done":
            assert done == (handler.steps(*STORING), handler.steps("outside")), handler
        elif mark:
            assert not stored[number], handler
            assert not shop.outside[number] or handler.may_be_repeated, handler
        else:
            assert status in (500, 502) or handler.streams, handler
    assert server.execute("SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "psycopg_async", "psycopg2"])
@pytest.mark.parametrize("seed", range(8))
async def test_no_effect_is_lost(postgresql, sync_engine, async_engine, new_guard, driver, seed):
    calm = []
    for guarded in (False, True):
        postgresql.execute(SCHEMA)
        chance, new_engine = random.Random(seed), async_engine if driver in ASYNC else sync_engine
        handlers = [Handler.random(number, chance) for number in range(12)]
        engine = new_engine(url=postgresql.url(driver), pool_timeout=1)
        shop = Shop(engine, new_guard(engine) if guarded else None, handlers)
        if seed % 2:
            shop.app.middleware("http")(lambda request, call_next: call_next(request))
        answers = {
            number: (handler, await shop.ask(handler.method, handler.path, number))
            for number, handler in enumerate(handlers * 3, 1)
        }
        calm.append([answer for _, answer in answers.values()])
        answers |= await overload(shop, handlers, chance)
        check(postgresql, shop, answers)
    assert calm[0] == calm[1] == [(200, "", "done")] * 36
    assert any(body != "done" for _, (_, _, body) in answers.values()), "nothing was overloaded"
