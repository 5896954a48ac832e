"""A shop with two critical routes and nothing else declared, bare, guarded or an expert's.

A request's `x-cost` header says how long its statement takes. No defence looks at that.
"""

import collections
import functools
import json
import logging
import os
import time

import sqlalchemy as sa
from anyio import to_thread
from fastapi import FastAPI, Request, Response
from sqlalchemy.ext.asyncio import AsyncEngine

from benchmarks.rivals import new_engine
from dbguard import Guard, GuardMiddleware
from tests import troubled_app
from tests.troubled_app import TAKE_ONE, reading

ITEMS, LISTS = 10_000, 12
PER_CALLER = 2
TIMEOUTS = {
    "postgresql": ("SET statement_timeout = '5s'", "SET lock_timeout = '1s'", "COMMIT"),
    "mysql": ("SET max_statement_time = 5, lock_wait_timeout = 1, innodb_lock_wait_timeout = 1",),
}
create_tables = functools.partial(troubled_app.create_tables, items=ITEMS)


def read(connection, cost, table="products"):
    connection.execute(reading(connection.dialect.name, table), {"cost": cost})


def cost_of(request, usual=0.0):
    return float(request.headers.get("x-cost", usual))


def endpoint(engine, work):
    """`work(connection, request, body)` in a transaction, as `def` or `async def` by the engine."""

    async def awaiting(request: Request, body: dict | None = None):
        async with engine.begin() as connection:
            await connection.run_sync(work, request, body)

    def blocking(request: Request, body: dict | None = None):
        with engine.begin() as connection:
            work(connection, request, body)

    return awaiting if isinstance(engine, AsyncEngine) else blocking


def order(connection, request, body):
    connection.execute(TAKE_ONE, {"item": int(request.path_params.get("item") or body["item"])})
    read(connection, cost_of(request, 0.01))


def with_timeouts(engine):
    @sa.event.listens_for(getattr(engine, "sync_engine", engine), "connect")
    def prepare(connection, _):
        for statement in TIMEOUTS[engine.dialect.name]:
            connection.cursor().execute(statement)

    return engine


def capped_per_caller(app, most):
    running = collections.Counter()

    async def capped(scope, receive, send):
        to_thread.current_default_thread_limiter().total_tokens = 1000  # Orders need threads too.
        caller = dict(scope.get("headers", ())).get(b"authorization")
        if running[caller] >= most:
            return await Response(status_code=429)(scope, receive, send)
        running[caller] += 1
        try:
            return await app(scope, receive, send)
        finally:
            running[caller] -= 1

    return capped


def create_app():
    settings = json.loads(os.environ["RIVAL"])
    name, pool = settings["name"], settings["pool"]
    logging.disable()
    if name == "expert":
        own = max(PER_CALLER + 1, round(0.4 * pool))
        engine, orders = (with_timeouts(new_engine(settings, n)) for n in (pool - own, own))
    else:
        engine = orders = new_engine(settings, pool)
    app, cheap = FastAPI(openapi_url=None), endpoint(engine, lambda c, r, _: read(c, cost_of(r)))
    exports = []

    def export(connection, request, _):
        times = request.state.times
        times["began"] = time.monotonic()
        try:
            read(connection, cost_of(request))
        finally:
            times["ended"] = time.monotonic()

    app.post("/orders")(endpoint(orders, order))
    app.post("/items/{item}/buy")(endpoint(orders, order))
    app.get("/products/{product}")(cheap)
    app.get("/search")(cheap)
    app.get("/export")(endpoint(engine, export))
    for n in range(LISTS):
        app.get(f"/lists/{n}")(endpoint(engine, lambda c, r, _: read(c, cost_of(r), "catalogue")))

    @app.get("/exports")
    async def exported():
        return [{"ended": time.monotonic(), **times} for times in exports]

    if name == "dbguard":
        guard = Guard(engine, redis=settings["redis"])
        app.add_middleware(GuardMiddleware, guard=guard)
        app.get("/blockers")(lambda: guard.snapshot().engines[0].inside)
        guard.critical("POST /orders")
        guard.critical("POST /items/{item}/buy")
    app.add_middleware(stamped, exports)
    return capped_per_caller(app, PER_CALLER) if name == "expert" else app


def stamped(app, exports):
    async def stamp(scope, receive, send):
        if scope.get("path") == "/export":
            exports.append(times := {"came": time.monotonic()})
            scope.setdefault("state", {})["times"] = times
        await app(scope, receive, send)

    return stamp
