"""A small shop whose home pages are cached, and kept warm by a job."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from time import monotonic
from typing import Annotated

import sqlalchemy as sa
from fastapi import FastAPI, Header
from prometheus_client import make_asgi_app

from dbguard import Guard, GuardMiddleware, Public
from dbguard._demo import database

# All in seconds, and scaled down so that an outage plays out within a few.
TTL = 2.0
JOB_EVERY = 1.5
SLOW_JOIN = 1.0
HEAVY_SEARCH = 0.5
LOCKED_FOR = 60.0
LARGE_TENANT = "Bearer large-tenant"


def create_app() -> FastAPI:
    engine = database.connect(os.environ["DBGUARD_DEMO_URL"])
    products, orders, reviews = database.tables(os.environ["DBGUARD_DEMO_PREFIX"])
    pages: dict[int, tuple[float, list[str]]] = {}
    outages: set[str] = set()
    migrations: list[asyncio.Task[None]] = []
    guarded = os.environ["DBGUARD_DEMO_GUARDED"]

    async def build_pages(*cities: int, slowness: float = SLOW_JOIN) -> None:
        async with engine.connect() as connection:
            if "avalanche" in outages:
                await connection.execute(database.sleep(engine, slowness))
            query = sa.select(products.c.city, products.c.name).where(products.c.city.in_(cities))
            rows = (await connection.execute(query)).all()
        for city in cities:
            pages[city] = monotonic() + TTL, [row.name for row in rows if row.city == city]

    async def keep_warm() -> None:
        # Like cron, this starts a run whether or not the last one has ended.
        async with asyncio.TaskGroup() as runs:
            while True:
                runs.create_task(warm())
                await asyncio.sleep(JOB_EVERY)

    async def warm() -> None:
        with contextlib.suppress(sa.exc.TimeoutError):
            await build_pages(*range(database.CITIES), slowness=4 * JOB_EVERY)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        cron = asyncio.create_task(asyncio.sleep(0) if guarded else keep_warm())
        yield
        cron.cancel()
        await engine.dispose()

    app = FastAPI(lifespan=lifespan)

    @app.get("/home/{city}")
    async def home(city: int) -> dict[str, list[str]]:
        if city not in pages or pages[city][0] < monotonic():
            await build_pages(city)
        return {"items": pages[city][1]}

    @app.get("/products/{product}")
    async def product(product: int) -> str | None:
        async with engine.connect() as connection:
            query = sa.select(products.c.name).where(products.c.id == product)
            name: str | None = await connection.scalar(query)
        return name

    @app.post("/orders", status_code=201)
    async def order() -> None:
        async with engine.begin() as connection:
            await connection.execute(orders.insert().values(product=1))

    @app.get("/search")
    async def search(city: int, authorization: Annotated[str, Header()]) -> list[str]:
        if guarded and authorization == LARGE_TENANT:
            guard.set_caller("acme")
        async with engine.connect() as connection:
            if authorization == LARGE_TENANT:
                await connection.execute(database.sleep(engine, HEAVY_SEARCH))
            query = sa.select(products.c.name).where(products.c.city == city)
            return list(await connection.scalars(query))

    async def listing() -> list[int]:
        async with engine.connect() as connection:
            if "lock" in outages and engine.dialect.name == "sqlite":  # It has no lock queues.
                await connection.execute(database.sleep(engine, LOCKED_FOR))
            return list(await connection.scalars(reviews.select()))

    for number in range(database.LISTS):
        app.get(f"/reviews/{number}")(listing)

    @app.post("/outage/{name}")
    async def begin(name: str) -> None:
        outages.add(name)
        if name == "lock" and engine.dialect.name != "sqlite":
            migrations.append(asyncio.create_task(database.alter_behind_a_reader(engine, reviews)))

    if guarded:
        redis = os.environ["DBGUARD_DEMO_REDIS"] or None
        guard = Guard(engine, redis=redis, name=os.environ["DBGUARD_DEMO_PREFIX"])
        app.add_middleware(GuardMiddleware, guard=guard)
        guard.critical("POST /orders")
        guard.protect("GET /home/{city}", cache=Public(ttl=TTL), fallback={"items": []})
        guard.job("warm-pages", every=JOB_EVERY)(warm)
        app.mount("/status", guard.status_app(token=os.environ["DBGUARD_DEMO_TOKEN"]))
        app.mount("/metrics", make_asgi_app())

    return app
