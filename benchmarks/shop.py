"""The app that the replay overloads, with async or with sync endpoints."""

import asyncio
import os
import time
from typing import Annotated

import sqlalchemy as sa
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from dbguard import Guard, GuardMiddleware, Public
from tests.servers import PgBouncer
from tests.troubled_app import TOKEN

POOL = {"pool_size": 10, "max_overflow": 0}
SCHEMA = """
CREATE TABLE orders (id serial PRIMARY KEY, product int);
CREATE TABLE runs (began timestamptz, ended timestamptz);
CREATE TABLE items AS SELECT generate_series(1, 10000) AS id;
"""
ITEMS = sa.select(sa.column("id", sa.Integer)).select_from(sa.table("items"))
ITEM = sa.text("SELECT count(*) FROM items WHERE id = :id HAVING pg_sleep(0.2) IS NOT NULL")
ORDER = sa.text("INSERT INTO orders (product) VALUES (1)")
CHEAP = sa.text("SELECT 1")
# Takes the database's processor for a few tenths of a second, as a large join would.
HEAVY = sa.text("SELECT count(*) FROM (SELECT generate_series(1, 4000000)) AS rows")
IDLE = 3.0
JOB_EVERY = 0.5
# One run takes the processor for several periods.
RUN = [
    sa.text("INSERT INTO runs VALUES (clock_timestamp())"),
    *[HEAVY] * 20,
    sa.text("UPDATE runs SET ended = clock_timestamp() WHERE ended IS NULL"),
]


def nap(seconds):
    return sa.text(f"SELECT pg_sleep({float(seconds)})")


def pooler(driver):
    return {"connect_args": PgBouncer.connect_args(driver)} if os.environ.get("SHOP_POOLER") else {}


class Done(BaseModel):
    done: bool = True


def create_app():
    app = FastAPI()
    costs = {"cheap": CHEAP, "heavy": HEAVY, "slow": nap(1)}
    feed = {"query": costs[os.environ.get("SHOP_FEED_COST", "cheap")]}
    add_routes = sync_routes if os.environ["SHOP_STYLE"] == "sync" else async_routes
    engine, job = add_routes(app, os.environ["SHOP_URL"], feed)

    @app.post("/feed-cost/{cost}")
    async def set_feed_cost(cost: str):
        feed["query"] = costs[cost]

    @app.post("/grow-job")
    async def grow_job():
        feed["job"] = True

    if os.environ["SHOP_GUARDED"]:
        guard = Guard(engine, redis=os.environ.get("SHOP_REDIS"))
        app.add_middleware(GuardMiddleware, guard=guard)
        guard.critical("POST /orders")
        cache = Public(ttl=float(os.environ["SHOP_TTL"]))
        limit = int(os.environ.get("SHOP_LIMIT", 0)) or None
        guard.protect("GET /feed/{city}", cache=cache, fallback={"items": []}, limit=limit)
        guard.protect("GET /items/{item}", cache=cache, exists=guard.known_keys("items", ITEMS))
        guard.protect("GET /protected/{seconds}", fallback={"done": False})
        app.mount("/status", guard.status_app(token=TOKEN))
        if os.environ.get("SHOP_JOB"):
            guard.job("rebuild", every=JOB_EVERY)(job)
    return app


def async_routes(app, url, feed):
    engine = create_async_engine(url.replace("psycopg", "asyncpg"), **POOL, **pooler("asyncpg"))
    tasks, leaked = set(), []

    async def job():
        for statement in RUN if feed.get("job") else ():
            async with engine.begin() as connection:
                await connection.execute(statement)

    @app.get("/leak")
    async def leak():
        leaked.append(await engine.connect())

    async def session():
        async with AsyncSession(engine) as db:
            yield db

    Db = Annotated[AsyncSession, Depends(session)]

    async def chore():
        async with engine.connect() as connection:
            await connection.execute(nap(1))

    @app.post("/orders")
    async def order(db: Db, spawn: bool = False) -> Done:
        if spawn:
            tasks.add(task := asyncio.create_task(chore()))
            task.add_done_callback(tasks.discard)
        await db.execute(ORDER)
        await db.commit()
        return Done()

    @app.get("/product")
    async def product(db: Db) -> Done:
        await db.execute(CHEAP)
        return Done()

    @app.get("/feed/{city}")
    async def city_feed(db: Db, city: int):
        await db.execute(feed["query"])
        return {"items": [city] * 100}

    @app.get("/items/{item}")
    async def one_item(db: Db, item: int) -> Done:
        if not await db.scalar(ITEM, {"id": item}):
            raise HTTPException(404)
        return Done()

    @app.get("/report")
    async def report(db: Db) -> Done:
        await db.execute(HEAVY)
        return Done()

    @app.get("/chat")
    async def chat(db: Db) -> Done:
        await db.execute(CHEAP)
        await asyncio.sleep(IDLE)
        return Done()

    @app.post("/signup")
    async def signup(background: BackgroundTasks) -> Done:
        background.add_task(chore)
        return Done()

    @app.get("/protected/{seconds}")
    @app.get("/undeclared/{seconds}")
    async def timed(db: Db, seconds: float) -> Done:
        await db.execute(nap(seconds))
        return Done()

    return engine, job


def sync_routes(app, url, feed):
    engine = sa.create_engine(url, **POOL, **pooler("psycopg"))
    tasks, leaked = set(), []

    def job():
        for statement in RUN if feed.get("job") else ():
            with engine.begin() as connection:
                connection.execute(statement)

    @app.get("/leak")
    def leak():
        leaked.append(engine.connect())

    def session():
        with Session(engine) as db:
            yield db

    Db = Annotated[Session, Depends(session)]

    def chore():
        with engine.connect() as connection:
            connection.execute(nap(1))

    async def spawner(spawn: bool = False):
        yield
        if spawn:
            tasks.add(task := asyncio.create_task(run_in_threadpool(chore)))
            task.add_done_callback(tasks.discard)

    @app.post("/orders", dependencies=[Depends(spawner)])
    def order(db: Db) -> Done:
        db.execute(ORDER)
        db.commit()
        return Done()

    @app.get("/product")
    def product(db: Db) -> Done:
        db.execute(CHEAP)
        return Done()

    @app.get("/feed/{city}")
    def city_feed(db: Db, city: int):
        db.execute(feed["query"])
        return {"items": [city] * 100}

    @app.get("/items/{item}")
    def one_item(db: Db, item: int) -> Done:
        if not db.scalar(ITEM, {"id": item}):
            raise HTTPException(404)
        return Done()

    @app.get("/report")
    def report(db: Db) -> Done:
        db.execute(HEAVY)
        return Done()

    @app.get("/chat")
    def chat(db: Db) -> Done:
        db.execute(CHEAP)
        time.sleep(IDLE)
        return Done()

    @app.post("/signup")
    def signup(background: BackgroundTasks) -> Done:
        background.add_task(chore)
        return Done()

    @app.get("/protected/{seconds}")
    @app.get("/undeclared/{seconds}")
    def timed(db: Db, seconds: float) -> Done:
        db.execute(nap(seconds))
        return Done()

    return engine, job
