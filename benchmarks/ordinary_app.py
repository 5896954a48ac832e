"""The app that `generator` describes: bare, guarded, or with an expert's defences.

A request's `x-work` header says what it does. No defence looks at that.
"""

import asyncio
import json
import logging
import os
import time
from collections import Counter
from typing import Annotated

import sqlalchemy as sa
from anyio import to_thread
from fastapi import Depends, FastAPI, Header, Response
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from benchmarks.generator import ITEMS, ORDERS, PAGES, writes
from benchmarks.rivals import with_cashews
from dbguard import Guard, GuardMiddleware, Public
from tests.servers import PgBouncer

ASYNC_DRIVERS = {"postgresql": "postgresql+asyncpg", "mysql": "mysql+aiomysql"}
SLEEP = {"postgresql": "pg_sleep(:seconds)", "mysql": "sleep(:seconds)"}
BURN = {
    "postgresql": "SELECT count(*) FROM (SELECT generate_series(1, CAST(:turns AS int))) AS turns",
    "mysql": "SELECT benchmark(:turns, 1 + 1)",
}
TIMEOUTS = {
    "postgresql": ("SET statement_timeout = '5s'", "SET lock_timeout = '1s'", "COMMIT"),
    "mysql": ("SET max_statement_time = 5, lock_wait_timeout = 1, innodb_lock_wait_timeout = 1",),
}
SIGN_IN = sa.text("SELECT n FROM accounts WHERE id = 1")
TAKE_ONE = sa.text("UPDATE stock SET n = n + 1 WHERE id = :row")
RECORD = sa.text("INSERT INTO journal VALUES (1, 0)")


def create_tables(database):
    for table in ("accounts", *(f"table_{route}" for route in range(PAGES + 1))):
        database.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, n int)")
        database.execute(f"INSERT INTO {table} VALUES (1, 0)")
    database.execute("CREATE TABLE journal (id int, n int)")
    database.execute("CREATE TABLE stock (id int PRIMARY KEY, n int)")
    database.execute(f"INSERT INTO stock VALUES {', '.join(f'({n}, 0)' for n in range(ITEMS))}")


def new_engine(settings, size, overflow):
    url = sa.make_url(settings["url"])
    options = {"pool_size": size, "max_overflow": overflow, "pool_timeout": settings["timeout"]}
    if settings.get("pooler"):
        driver = "psycopg" if settings["style"] == "sync" else "asyncpg"
        options["connect_args"] = PgBouncer.connect_args(driver)
    if settings["style"] == "sync":
        if url.get_driver_name() == "pymysql":  # Or it reads certificates for each connection.
            options["connect_args"] = {"ssl_disabled": True}
        engine = sa.create_engine(url, **options)
    else:
        driver = ASYNC_DRIVERS[url.get_backend_name()]
        engine = create_async_engine(url.set(drivername=driver), **options)
    if settings["name"] == "expert":

        @sa.event.listens_for(getattr(engine, "sync_engine", engine), "connect")
        def set_timeouts(connection, _):
            for statement in TIMEOUTS[engine.dialect.name]:
                connection.cursor().execute(statement)

    return engine


def endpoint(engine, route):
    blocking, dialect = isinstance(engine, sa.Engine), engine.dialect.name
    read = sa.text(f"SELECT {SLEEP[dialect]} FROM table_{route} WHERE id = 1")

    def work(session, plan, body):
        sql, statements, turns, idle, connections = json.loads(plan)
        if connections > 1:
            with Session(session.get_bind()) as inner:
                inner.execute(SIGN_IN)
                return work(
                    inner, json.dumps([sql, statements, turns, idle, connections - 1]), body
                )
        if body and body["row"]:
            session.execute(TAKE_ONE, body)
        elif writes(route):
            session.execute(RECORD)
        for _ in range(statements):
            session.execute(read, {"seconds": sql / statements})
        if turns:
            session.execute(sa.text(BURN[dialect]), {"turns": turns})
        if idle:
            time.sleep(idle) if blocking else await_only(asyncio.sleep(idle))
        return session.commit()

    def sign_in(authorization: Annotated[str, Header()]):
        with Session(engine) as session:
            session.execute(SIGN_IN)
            yield session

    async def async_sign_in(authorization: Annotated[str, Header()]):
        async with AsyncSession(engine) as session:
            await session.execute(SIGN_IN)
            yield session

    def handle(
        item: int,
        x_work: Annotated[str, Header()],
        session: Annotated[Session, Depends(sign_in)],
        body: dict | None = None,
    ):
        work(session, x_work, body)

    async def async_handle(
        item: int,
        x_work: Annotated[str, Header()],
        session: Annotated[AsyncSession, Depends(async_sign_in)],
        body: dict | None = None,
    ):
        await session.run_sync(work, x_work, body)

    return handle if blocking else async_handle


def page(engine):
    """Its table says how many seconds it takes to build."""
    run = to_thread.run_sync if isinstance(engine, sa.Engine) else greenlet_spawn
    engine = getattr(engine, "sync_engine", engine)
    build = sa.text(
        f"SELECT {SLEEP[engine.dialect.name].replace(':seconds', 'n')} FROM table_{PAGES}"
    )

    def query():
        with engine.connect() as connection:
            connection.execute(build)

    async def load(city: int):
        await run(query)
        return {"city": city}

    return load


def capped_per_caller(app, most):
    running = Counter()

    async def capped(scope, receive, send):
        to_thread.current_default_thread_limiter().total_tokens = 1000  # Orders need threads too.
        caller = dict(scope.get("headers", ())).get(b"authorization")
        if caller and running[caller] >= most:
            return await Response(status_code=429)(scope, receive, send)
        running[caller] += 1
        try:
            return await app(scope, receive, send)
        finally:
            running[caller] -= 1

    return capped


def create_app():
    settings = json.loads(os.environ["RIVAL"])
    name, (size, overflow) = settings["name"], settings["pool"]
    logging.disable()
    if name == "expert":
        engine, orders = new_engine(settings, size - 2, overflow), new_engine(settings, 2, 0)
    else:
        engine = orders = new_engine(settings, size, overflow)
    app = FastAPI(openapi_url=None)
    for route in range(ORDERS + 1):
        declare = app.post if writes(route) else app.get
        declare(f"/{route}/{{item}}")(endpoint(orders if route == ORDERS else engine, route))
    if settings.get("pages"):
        load = (
            with_cashews(page(engine), settings, expert=True) if name == "expert" else page(engine)
        )
        app.get(f"/{PAGES}/{{city}}")(load)
    if name == "dbguard":
        guard = Guard(engine, redis=settings.get("redis"))
        app.add_middleware(GuardMiddleware, guard=guard)
        if settings["critical"]:
            guard.critical(f"POST /{ORDERS}/{{item}}")
        if settings.get("pages"):
            guard.protect(f"GET /{PAGES}/{{city}}", cache=Public(settings["ttl"]))
    return capped_per_caller(app, (size + overflow) // 3) if name == "expert" else app
