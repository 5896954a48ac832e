"""The app that `generator` describes: bare, guarded, or with an expert's defences.

A request's `x-work` header says what it does. No defence looks at that.
"""

import asyncio
import json
import logging
import os
import time
from typing import Annotated

import sqlalchemy as sa
from fastapi import Depends, FastAPI, Header
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from benchmarks.generator import ITEMS, ORDERS, writes
from benchmarks.store import capped_per_caller
from dbguard import Guard, GuardMiddleware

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
    for table in ("accounts", *(f"table_{route}" for route in range(ORDERS + 1))):
        database.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, n int)")
        database.execute(f"INSERT INTO {table} VALUES (1, 0)")
    database.execute("CREATE TABLE journal (id int, n int)")
    database.execute("CREATE TABLE stock (id int PRIMARY KEY, n int)")
    database.execute(f"INSERT INTO stock VALUES {', '.join(f'({n}, 0)' for n in range(ITEMS))}")


def new_engine(settings, size, overflow):
    url = sa.make_url(settings["url"])
    options = {"pool_size": size, "max_overflow": overflow, "pool_timeout": settings["timeout"]}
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
        sql, statements, turns, idle = json.loads(plan)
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
        session.commit()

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
    if name == "dbguard":
        guard = Guard(engine)
        app.add_middleware(GuardMiddleware, guard=guard)
        if settings["critical"]:
            guard.critical(f"POST /{ORDERS}/{{item}}")
    return capped_per_caller(app, (size + overflow) // 3) if name == "expert" else app
