"""A small shop whose home pages are cached, and kept warm by a job."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from time import monotonic

import sqlalchemy as sa
from fastapi import FastAPI
from prometheus_client import make_asgi_app

from dbguard import Guard, GuardMiddleware, Public
from dbguard._demo import database

TTL = 2.0
JOB_EVERY = 1.5
SLOW_JOIN = 1.0


def create_app() -> FastAPI:
    engine = database.connect(os.environ["DBGUARD_DEMO_URL"])
    products, orders = database.tables(os.environ["DBGUARD_DEMO_PREFIX"])
    pages: dict[int, tuple[float, list[str]]] = {}
    outage = asyncio.Event()
    guarded = os.environ["DBGUARD_DEMO_GUARDED"]

    async def build_pages(*cities: int, slowness: float = SLOW_JOIN) -> None:
        async with engine.connect() as connection:
            if outage.is_set():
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

    @app.post("/outage/{on}")
    async def switch(on: bool) -> None:
        if on:
            outage.set()
        else:
            outage.clear()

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
