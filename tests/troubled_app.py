"""A shop in which anything can go wrong, on any driver. `TROUBLED` holds its settings as JSON."""

import asyncio
import functools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from fastapi import BackgroundTasks, FastAPI, Request
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.concurrency import run_in_threadpool

from dbguard import Guard, GuardMiddleware, Public
from tests.drivers import ASYNC
from tests.servers import PgBouncer

TOKEN, VIEW_TOKEN = "letmein", "letmesee"
ITEMS, LISTS, POOL = 2000, 12, 10
TAKE_ONE = sa.text("UPDATE stock SET n = n - 1 WHERE id = :item")
HEAVY = {
    "postgresql": "SELECT count(*) FROM (SELECT generate_series(1, {})) AS {}",
    "mysql": "SELECT BENCHMARK({}, MD5('x')) AS {}",
}


def create_tables(database, items=ITEMS):
    rows = ", ".join(f"({item}, 1000000)" for item in range(items))
    for table in ("stock", "products", "catalogue"):
        database.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, n int)")
        database.execute(f"INSERT INTO {table} VALUES {rows}")


@functools.cache
def reading(dialect, table):
    sleep = "pg_sleep" if dialect == "postgresql" else "SLEEP"
    return sa.text(f"SELECT n, {sleep}(:cost) FROM {table} WHERE id = 1")


def read(connection, cost, table="products"):
    if cost < 0:  # It takes the server's processor instead, for about that long.
        turns = int(-cost * (1e7 if connection.dialect.name == "postgresql" else 1.5e6))
        return connection.exec_driver_sql(
            HEAVY[connection.dialect.name].format(turns, table)
        ).close()
    return connection.execute(reading(connection.dialect.name, table), {"cost": cost}).close()


def order(connection, cost, item):
    connection.execute(TAKE_ONE, {"item": item})
    read(connection, cost or 0.01)


def new_engine(settings, size=POOL):
    driver = sa.make_url(settings["url"]).get_driver_name()
    arguments = PgBouncer.connect_args(driver) if settings.get("pooler") else {}
    arguments |= {"ssl_disabled": True} if driver == "pymysql" else {}
    create = create_async_engine if driver in ASYNC else sa.create_engine
    return create(settings["url"], pool_size=size, max_overflow=0, connect_args=arguments)


def create_app():
    settings = json.loads(os.environ["TROUBLED"])
    engine, app, faults, leaked = new_engine(settings), FastAPI(), set(), []
    blocking = isinstance(engine, sa.Engine)

    async def awaiting(work, *arguments, idle=0):
        async with engine.begin() as connection:
            await connection.run_sync(work, *arguments)
            await asyncio.sleep(idle)

    def in_thread(work, *arguments, idle=0):
        with engine.begin() as connection:
            work(connection, *arguments)
            time.sleep(idle)

    run = in_thread if blocking else awaiting

    def route(name, call):
        """`call(request, cost)` gives what `run` gives. A header says what the statement costs."""

        def threaded(request: Request):
            call(request, float(request.headers.get("x-cost", 0)))

        async def on_loop(request: Request):
            await call(request, float(request.headers.get("x-cost", 0)))

        method, path = name.split()
        app.add_api_route(path, threaded if blocking else on_loop, methods=[method])

    route("POST /orders", lambda r, cost: run(order, cost, int(r.headers["x-item"])))
    route("POST /items/{item}/buy", lambda r, cost: run(order, cost, int(r.path_params["item"])))
    for name in ("GET /products/{product}", "GET /search", "GET /export"):
        route(name, lambda _, cost: run(read, cost))
    for number in range(LISTS):
        route(f"GET /lists/{number}", lambda _, cost: run(read, cost, "catalogue"))
    route("GET /chat", lambda *_: run(read, 0, idle=3))
    route("GET /page", lambda *_: run(read, -0.009, "page"))

    async def feed(city: int):
        await anywhere(read, 1 if "avalanche" in faults else 0)

    async def anywhere(*arguments):
        await (run_in_threadpool(run, *arguments) if blocking else run(*arguments))

    app.get("/feed/{city}")(feed)

    @app.get("/leak")
    async def leak():
        leaked.append(await (run_in_threadpool(engine.connect) if blocking else engine.connect()))

    @app.post("/signup")
    async def signup(background: BackgroundTasks):
        background.add_task(run, read, 1)

    @app.get("/render")
    async def render():
        await anywhere(read, 0)
        time.sleep(0.03)  # noqa: ASYNC251

    @app.post("/fault/{name}")
    async def begin(name: str):
        faults.add(name)

    guard = Guard(engine, redis=settings["redis"], caller=lambda r: r.headers.get("x-tenant"))
    app.add_middleware(GuardMiddleware, guard=guard)
    app.mount("/status", guard.status_app(token=TOKEN, view_token=VIEW_TOKEN))
    guard.critical("POST /orders", "POST /items/{item}/buy")
    guard.protect("GET /feed/{city}", cache=Public(1), fallback=[])

    @guard.job("rebuild", every=0.5)
    async def rebuild():
        if "job" in faults:
            await anywhere(read, 60)

    return app


def create_task_worker():
    """Its tasks run in threads that belong to no request. HTTP only stands in for a broker."""
    settings = json.loads(os.environ["TROUBLED"])
    engine, app, threads = new_engine(settings, 24), FastAPI(), ThreadPoolExecutor(30)
    if settings["guarded"]:
        app.state.guard = Guard(engine, redis=settings["redis"])

    def task(cost):
        with engine.begin() as connection:
            read(connection, cost, "catalogue")

    @app.get("/task")
    async def run_task(cost: float):
        await asyncio.wrap_future(threads.submit(task, cost))

    return app
