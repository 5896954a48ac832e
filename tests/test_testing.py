"""`dbguard.testing`, as an app's own tests would use it."""

import itertools

import pytest
import sqlalchemy as sa
from fastapi import FastAPI

from dbguard import GuardMiddleware, Public, testing
from tests.support import ONE, client


@pytest.fixture(params=["file", "memory"])
async def app(request, new_guard, sync_engine, store):
    memory = {"poolclass": sa.StaticPool, "connect_args": {"check_same_thread": False}}
    engine = sync_engine() if request.param == "file" else sync_engine(None, "sqlite://", **memory)
    app, guard, numbers = FastAPI(), new_guard(engine, **store), itertools.count(1)
    app.add_middleware(GuardMiddleware, guard=guard)

    def number() -> int:
        with engine.connect() as connection:
            return connection.scalar(ONE) * next(numbers)

    for path in ("/feed", "/report", "/orders"):
        app.get(path)(number)
    app.get("/cart")(guard.cached(60, fallback=-1)(number))
    guard.protect("/feed", cache=Public(60), fallback=0)
    guard.critical("/orders")
    async with client(app) as http:

        async def get(path):
            response = await http.get(path)
            return response.json() if response.is_success else response.status_code

        app.guard, app.read, app.number = guard, get, number
        yield app


async def test_exhausted(app):
    with testing.exhausted(app.guard):
        assert [await app.read(p) for p in ("/feed", "/cart", "/report", "/orders")] == [
            0,
            -1,
            503,
            1,
        ]
        assert app.number() == 2
    assert await app.read("/feed") == 3


async def test_degraded(app):
    with testing.degraded(app.guard, "/feed", "/report"):
        assert [await app.read("/feed"), await app.read("/report")] == [0, 503]
    assert await app.read("/feed") == 1


async def test_advance(app):
    for seconds, expected in [(0, 1), (40, 1), (21, 2)]:
        testing.advance(app.guard, seconds)
        assert await app.read("/feed") == expected
    testing.advance(app.guard, 61)
    with testing.exhausted(app.guard):
        assert await app.read("/feed") == 2


async def test_reset(app):
    app.guard.job("tidy")(lambda: None)()
    await app.read("/feed")
    app.guard.controls.degrade("/feed")
    testing.reset(app.guard)
    seen = app.guard.snapshot()
    assert (seen.controls, seen.lanes, seen.statements, seen.jobs[0].success_age) == (
        [],
        [],
        [],
        None,
    )
    assert await app.read("/feed") == 2
