"""Cached functions within requests and transactions."""

from __future__ import annotations

import asyncio
import itertools
import threading
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends, HTTPException, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.background import BackgroundTask

from dbguard import Overloaded, Public
from tests.support import gate_of, settled, until, waiters


class Page(BaseModel):
    n: int
    load: int


def connection():
    return object()


@pytest.fixture
def guard_options(store):
    return store


@pytest.mark.parametrize("kind", ["async", "sync"])
async def test_an_endpoint_keeps_its_signature(shop, kind):
    loads = itertools.count(1)

    def blocking(db: Annotated[object, Depends(connection)], n: int = Query(1, gt=0)) -> Page:
        return Page(n=n, load=next(loads))

    async def waiting(db: Annotated[object, Depends(connection)], n: int = Query(1, gt=0)) -> Page:
        return Page(n=n, load=next(loads))

    shop.app.get("/")(shop.guard.cached(60, ignore="db")(waiting if kind == "async" else blocking))
    assert [(await shop.get(url)).json()["load"] for url in ("/", "/?n=01", "/?n=2")] == [1, 1, 2]
    assert (await shop.get("/?n=0")).status_code == 422
    assert "Page" in shop.app.openapi()["components"]["schemas"]


@pytest.mark.parametrize("route", ["plain", "public", "cached"])
@pytest.mark.parametrize("how", ["stale", "fallback"])
async def test_a_degraded_value_marks_the_response_and_is_not_stored(shop, clock, route, how):
    @shop.guard.cached(60, stale=600, fallback=0)
    async def price() -> int:
        return await shop.query()

    async def page() -> int:
        return await price()

    if route == "public":
        shop.guard.protect("/", cache=Public(600), wait=5)
    shop.app.get("/")(shop.guard.cached(600)(page) if route == "cached" else page)
    if how == "stale":
        await price()
        clock.skip(61)
    async with shop.exhausted():
        response = await shop.get("/")
        await settled(shop.guard)
    assert response.headers["cache-control"] == "no-store"
    assert (response.json(), response.headers["x-dbguard"]) == (int(how == "stale"), how)
    clock.skip(2)
    response = await shop.get("/")
    assert (response.json(), response.headers.get("x-dbguard")) == (1, None)


@pytest.mark.parametrize("has", ["stale copy", "fallback"])
@pytest.mark.parametrize("caller", ["script", "job", "lane", "background task", "stream"])
async def test_work_whose_answer_cannot_be_marked_gets_no_substitute(shop, clock, caller, has):
    prices, seen = iter([1, 2]), []

    @shop.guard.cached(60, stale=600, fallback=0)
    async def price() -> int:
        return await shop.query() * next(prices)

    async def work():
        try:
            seen.append(await price())
        except Overloaded:
            seen.append("error")

    async def parts():
        yield "first"
        await work()

    shop.app.get("/background task")(lambda: Response(background=BackgroundTask(work)))
    shop.app.get("/stream")(lambda: StreamingResponse(parts()))
    ways = {"script": work, "job": shop.guard.job("sum")(work), "lane": shop.guard.lane("a")(work)}
    if has == "stale copy":
        await price()
        clock.skip(61)
    async with shop.exhausted():
        running = asyncio.create_task(ways[caller]() if caller in ways else shop.get(f"/{caller}"))
        await asyncio.wait([running], timeout=2)
    await running
    waited_for = 2 if has == "stale copy" else 1
    assert seen in ([waited_for], ["error"] if caller in ("lane", "stream") else [waited_for])


async def test_a_refused_function_has_run_once(shop):
    runs = []

    @shop.guard.cached(60)
    async def price() -> int:
        runs.append(1)
        return await shop.query()

    @shop.app.get("/")
    async def page():
        async with asyncio.TaskGroup() as group:
            group.create_task(price())

    async with shop.exhausted():
        assert (await shop.get("/")).status_code == 503
    assert runs == [1]


async def test_loads_are_protected_unless_the_request_is_critical(shop):
    @shop.guard.cached(60)
    async def price() -> int:
        return await shop.query()

    shop.app.get("/page")(price)
    shop.app.post("/orders")(price)
    shop.guard.critical("POST /orders")
    await shop.get("/nowhere")  # The reserve is set as the app starts.
    gate_of(shop.engine).reserve_is_fixed = True  # Otherwise it is lent rather than time out.
    async with shop.exhausted():
        assert (await shop.get("/page")).status_code == 503
        assert (await shop.post("/orders")).json() == 1
    tiers = {spec.name.split(".")[-1]: spec.tier.value for spec in gate_of(shop.engine).lanes}
    assert (tiers["price()"], tiers["POST /orders"]) == ("protected", "critical")


async def test_a_critical_request_does_not_wait_for_anothers_load(shop):
    stuck, loads = asyncio.Event(), itertools.count(1)

    @shop.app.post("/orders")
    @shop.guard.critical()
    @shop.guard.cached(60, limit=1)
    async def price() -> int:
        if (load := next(loads)) == 1:
            await stuck.wait()
        return load

    other = asyncio.create_task(price())
    await until(lambda: stuck._waiters)
    assert (await shop.post("/orders")).json() == 2
    stuck.set()
    await other


async def test_threads_that_wait_for_a_load_leave_threads_for_orders(shop):
    go = threading.Event()
    shop.app.get("/page")(shop.guard.cached(60, fallback=False)(lambda: go.wait(60)))
    shop.app.post("/orders")(shop.guard.critical()(lambda: "done"))
    crowd = [asyncio.create_task(shop.get("/page")) for _ in range(100)]
    await until(lambda: waiters(shop.guard) == 99)
    assert (await shop.post("/orders")).json() == "done"
    go.set()
    assert {(await request).json() for request in crowd} == {True}


async def test_a_public_pages_tags_are_made_of_typed_parameters(shop):
    loads = itertools.count(1)

    @shop.app.get("/items/{item}")
    @shop.guard.protect(cache=Public(60, tags=["item:{item}"]))
    async def item(item: int):
        return next(loads)

    async def read():
        return [(await shop.get(f"/items/{item}")).json() for item in ("7", "007", "8")]

    assert await read() == await read() == [1, 2, 3]
    await shop.guard.ainvalidate("item:7")
    assert await read() == [4, 5, 3]


async def test_a_public_tag_must_name_a_path_parameter(shop):
    shop.app.get("/items/{item}")(shop.guard.protect(cache=Public(60, tags="{id}"))(lambda: 1))
    with pytest.raises(ValueError, match=r"names \{id\}, which is no parameter of GET /items"):
        await shop.get("/items/1")


STOCK = sa.text("SELECT n FROM stock")
SELL = sa.text("UPDATE stock SET n = n - 1")


@pytest.fixture
def stock(sync_engine, new_guard, store):
    engine = sync_engine()
    guard = new_guard(engine, **store)
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE stock AS SELECT 10 AS n")

    @guard.cached(60, tags="stock")
    def stock(db: Session) -> int:
        return db.scalar(STOCK)

    stock.engine, stock.guard = engine, guard
    return stock


@pytest.mark.parametrize(
    ("ending", "invalidated"),
    [
        (lambda db, savepoint: db.commit(), True),
        (lambda db, savepoint: (savepoint.commit(), db.commit()), True),
        (lambda db, savepoint: savepoint.commit(), False),
        (lambda db, savepoint: (savepoint.rollback(), db.commit()), False),
        (lambda db, savepoint: (savepoint.commit(), db.rollback(), db.commit()), False),
        (lambda db, savepoint: (db.close(), db.commit()), False),
    ],
)
def test_invalidate_on_commit(stock, ending, invalidated):
    with Session(stock.engine) as db:
        assert stock(db) == 10
        db.execute(SELL)
        db.commit()
        savepoint = db.begin_nested()
        stock.guard.invalidate_on_commit(db, "stock")
        assert stock(db) == 10
        ending(db, savepoint)
        assert stock(db) == (9 if invalidated else 10)


async def test_invalidate_on_commit_of_an_async_session(shop):
    loads = itertools.count(1)
    version = shop.guard.cached(60, tags="a")(lambda: next(loads))
    async with AsyncSession(shop.engine) as db:
        for expected in (1, 2):
            async with db.begin():
                shop.guard.invalidate_on_commit(db, "a")
                assert version() == version() == expected


def test_what_may_yet_be_rolled_back_is_not_cached(stock):
    with Session(stock.engine) as db:
        db.execute(SELL)
        assert stock(db) == 9
        db.rollback()
        assert stock(db) == 10


@pytest.mark.server
def test_a_snapshot_from_before_an_invalidation_is_not_cached(
    mariadb, sync_engine, new_guard, store
):
    engine = sync_engine(url=mariadb.url())
    guard = new_guard(engine, **store)
    stock = guard.cached(60, tags="stock")(lambda db: db.scalar(STOCK))
    mariadb.execute("CREATE TABLE stock AS SELECT 10 AS n")
    try:
        with Session(engine) as early:
            early.scalar(STOCK)
            mariadb.execute(SELL.text)
            guard.invalidate("stock")
            assert stock(early) == 10
        with Session(engine) as late:
            assert stock(late) == 9
    finally:
        mariadb.execute("DROP TABLE stock")


async def test_an_error_that_follows_from_a_fallback_is_marked(shop):
    @shop.guard.cached(60, fallback=[])
    async def roles() -> list[int]:
        return [await shop.query()]

    @shop.app.get("/")
    @shop.guard.cached(60)
    async def page() -> None:
        if not await roles():
            raise HTTPException(403)

    async with shop.exhausted():
        response = await shop.get("/")
    assert (response.status_code, response.headers["x-dbguard"]) == (403, "fallback")
