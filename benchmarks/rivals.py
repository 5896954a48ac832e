"""One small shop, bare or with a cache or a guard, whose throughput is measured."""

import asyncio
import contextlib
import functools
import json
import logging
import os

import sqlalchemy as sa
from anyio import to_thread
from cashews import Cache
from fastapi import FastAPI, Response
from fastapi_cache import FastAPICache
from fastapi_cache.backends.inmemory import InMemoryBackend
from fastapi_cache.backends.redis import RedisBackend
from fastapi_cache.decorator import cache as fastapi_cache
from redis.asyncio import Redis
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.middleware.cors import CORSMiddleware

from benchmarks import least
from dbguard import Guard, GuardMiddleware, Public

EMPTY = b'{"items":[]}'
ORDER = sa.text("INSERT INTO orders (product) VALUES (1)")
ONE = sa.text("SELECT 1")
NAP = sa.text("SELECT pg_sleep(0.02)")
OF_A_HIT = [
    (b"etag", b'W/"%b"' % (b"0" * 32)),
    (b"cache-status", b"dbguard; hit; ttl=3000"),
    (b"age", b"10"),
]


def page_of(city):
    return {"items": [{"city": city, "name": f"Product {n}"} for n in range(60)]}  # 2 kB


def as_json(body):
    return Response(body, media_type="application/json")


def connect(settings, size):
    """An engine, and an async function that runs a statement on it."""
    url, options = sa.make_url(settings["url"]), {"pool_size": size, "max_overflow": 0}
    if settings["style"] == "async":
        engine = create_async_engine(url.set(drivername="postgresql+asyncpg"), **options)

        async def run(statement):
            async with engine.begin() as connection:
                await connection.execute(statement)

        return engine, run
    engine = sa.create_engine(url, **options)

    def blocking(statement):
        with engine.begin() as connection:
            connection.execute(statement)

    return engine, functools.partial(to_thread.run_sync, blocking)


def create_app():
    settings = json.loads(os.environ["RIVAL"])
    name, pool, ttl, redis = (settings[key] for key in ("name", "pool", "ttl", "redis"))
    logging.disable()  # No rival pays for writing tracebacks.
    reserve = round(pool / 5) if name == "expert" else 0
    engine, run = connect(settings, pool - reserve)
    run_order = connect(settings, reserve)[1] if reserve else run

    async def load(city: int):
        await run(ONE)
        return page_of(city)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        if name == "fastapi-cache2":
            FastAPICache.init(RedisBackend(Redis.from_url(redis)) if redis else InMemoryBackend())
        yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    defend = DEFENCES.get(name, lambda load, *_: load)
    app.get("/feed/{city}")(defend(load, settings))

    @app.post("/orders")
    async def order():
        await run_order(ORDER)

    @app.get("/product")
    async def product():
        await run(ONE)

    @app.get("/nap")
    async def nap():
        await run(NAP)

    if settings.get("cors"):
        app.add_middleware(CORSMiddleware, allow_origins=["*"])
    if name == "least":
        least.hook(engine)
        app.add_middleware(least.middleware)
    if name == "bare, in FastAPI":
        app.middleware_stack = create_bare(OF_A_HIT)
    if name.startswith("dbguard"):
        local = {} if settings.get("local", True) else {"cache_bytes": 1}
        guard = Guard(engine, redis=redis, **local)
        guard.critical("POST /orders")
        guard.protect("GET /feed/{city}", cache=Public(ttl=ttl), fallback={"items": []})
        if name == "dbguard, wrapped":
            return GuardMiddleware(app, guard)
        app.add_middleware(GuardMiddleware, guard=guard)
    return app


def with_cashews(load, settings, *, expert=False):
    """Bodies are stored encoded. An old copy is served while its refresh runs behind."""
    cache, redis, local = Cache(), settings["redis"], settings.get("local", True)
    timeouts = {"socket_timeout": 0.1, "socket_connect_timeout": 0.1} if expert else {}
    options = {"client_side": local, "max_connections": 100, **timeouts} if redis else {}
    cache.setup(redis or "mem://", **options)
    turns = asyncio.Semaphore(2) if expert else contextlib.nullcontext()

    async def body(city: int):
        async with asyncio.timeout(None) as patience:
            patience.reschedule(asyncio.get_running_loop().time() + 0.1 if expert else None)
            async with turns:
                patience.reschedule(None)
                return json.dumps(await load(city), separators=(",", ":")).encode()

    if settings["ttl"] > 60:  # Only hits are measured, and the plain decorator is the fastest.
        cached = cache(ttl=settings["ttl"], key="feed:{city}", protected=False)(body)
    else:
        cached = cache.early(ttl=86_400, early_ttl=settings["ttl"], key="feed:{city}")(body)

    async def page(city: int):
        try:
            return as_json(await cached(city))
        except TimeoutError:
            return Response(EMPTY, headers={"x-dbguard": "fallback"})

    return page


DEFENCES = {
    "fastapi-cache2": lambda load, settings: fastapi_cache(expire=int(settings["ttl"]))(load),
    "cashews": with_cashews,
    "expert": functools.partial(with_cashews, expert=True),
}


def create_bare(more=()):
    """The least that a server can be asked to do."""
    body = json.dumps(page_of(1), separators=(",", ":")).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    headers += more

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    return app
