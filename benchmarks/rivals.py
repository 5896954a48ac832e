"""One shop, defended in seven ways. Each has ten connections in all."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import time

import sqlalchemy as sa
from anyio import CapacityLimiter, to_thread
from cashews import Cache
from fastapi import FastAPI, Response
from fastapi_cache import FastAPICache
from fastapi_cache.backends.inmemory import InMemoryBackend
from fastapi_cache.backends.redis import RedisBackend
from fastapi_cache.decorator import cache as fastapi_cache
from purgatory import AsyncCircuitBreakerFactory
from redis.asyncio import Redis
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.middleware.cors import CORSMiddleware

from benchmarks import least
from dbguard import Guard, GuardMiddleware, Public
from tests.servers import PgBouncer

NAMES = ("none", "pool_timeout", "fastapi-cache2", "purgatory", "cashews", "expert", "dbguard")
EMPTY = b'{"items":[]}'
ORDER = sa.text("INSERT INTO orders (product) VALUES (1)")
ONE = sa.text("SELECT 1")
OF_A_HIT = [
    (b"etag", b'W/"%b"' % (b"0" * 32)),
    (b"cache-status", b"dbguard; hit; ttl=3000"),
    (b"age", b"10"),
]
ASYNC_DRIVERS = {"psycopg": "asyncpg", "pymysql": "asyncmy"}


def costs(dialect, scale):
    if dialect == "postgresql":
        heavy = f"SELECT count(*) FROM (SELECT generate_series(1, {int(4e6 * scale)})) AS n"
        return {"cheap": ONE, "heavy": sa.text(heavy), "nap": sa.text("SELECT pg_sleep(0.02)")}
    heavy = f"SELECT count(seq + 1) FROM seq_1_to_{int(5e6 * scale)}"
    return {"cheap": ONE, "heavy": sa.text(heavy), "nap": sa.text("SELECT SLEEP(0.02)")}


def page_of(city):
    return {"items": [{"city": city, "name": f"Product {n}"} for n in range(60)]}  # 2 kB


def as_json(body):
    return Response(body, media_type="application/json")


def new_engine(settings, size, **options):
    url, options = sa.make_url(settings["url"]), {"pool_size": size, "max_overflow": 0, **options}
    if settings.get("pooler"):
        name = "asyncpg" if settings["style"] == "async" else "psycopg"
        options["connect_args"] = PgBouncer.connect_args(name)
    if settings["style"] == "async":
        driver = f"{url.get_backend_name()}+{ASYNC_DRIVERS[url.get_driver_name()]}"
        return create_async_engine(url.set(drivername=driver), **options)
    if url.get_driver_name() == "pymysql" and not settings.get("certificates"):
        # Otherwise it reads the system's certificates for each connection, TLS or not.
        options["connect_args"] = {"ssl_disabled": True}
    return sa.create_engine(url, **options)


def connect(settings, size, threads=None, **options):
    """An engine, and an async function that runs a statement on it and then idles."""
    engine = new_engine(settings, size, **options)
    if settings["style"] == "async":

        async def run(statement, idle=0):
            async with engine.begin() as connection:
                await connection.execute(statement)
                if idle:
                    await asyncio.sleep(idle)

        return engine, run

    def blocking(statement, idle=0):
        with engine.begin() as connection:
            connection.execute(statement)
            if idle:
                time.sleep(idle)

    return engine, lambda statement, idle=0: to_thread.run_sync(
        blocking, statement, idle, limiter=threads
    )


def create_app():
    settings = json.loads(os.environ["RIVAL"])
    name, pool, ttl, redis = (settings[key] for key in ("name", "pool", "ttl", "redis"))
    logging.disable()  # No rival pays for writing tracebacks.
    reserve = round(pool / 5) if name == "expert" else 0
    short = {"pool_timeout": 0.2} if name in ("pool_timeout", "purgatory") else {}
    engine, run = connect(settings, pool - reserve, **short)
    run_order = connect(settings, reserve, CapacityLimiter(reserve))[1] if reserve else run
    statements, feed = costs(engine.dialect.name, settings["scale"]), {"cost": "cheap"}

    async def load(city: int):
        await run(statements[feed["cost"]])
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

    @app.get("/report")
    async def report():
        await run(statements["heavy"])

    @app.get("/nap")
    async def nap():
        await run(statements["nap"])

    @app.get("/chat")
    async def chat():
        await run(ONE, idle=2)

    @app.post("/feed-cost/{cost}")
    async def set_feed_cost(cost: str):
        feed["cost"] = cost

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


def with_purgatory(load, settings):
    guarded = AsyncCircuitBreakerFactory(default_threshold=3, default_ttl=2)("feed")(load)

    async def page(city: int):
        try:
            return await guarded(city)
        except Exception:
            return Response(EMPTY, headers={"x-dbguard": "fallback"})

    return page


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
    "purgatory": with_purgatory,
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
