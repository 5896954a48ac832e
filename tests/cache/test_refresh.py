"""Loading entries ahead of their callers."""

import asyncio
import contextvars

import pytest
import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from sqlalchemy.orm import Session

from dbguard import GuardMiddleware, Overloaded, Public
from tests.support import client, gate_of, until


@pytest.fixture
def guard_options(store):
    return store


def counting(guard, values, **options):
    @guard.cached(60, **options)
    async def price(item: int) -> int:
        value = values.pop(0)
        if isinstance(value, Exception):
            raise value
        return await value if isinstance(value, asyncio.Future) else value

    return price


async def test_it_replaces_a_fresh_entry_and_a_failure_leaves_it(new_guard, store):
    price = counting(new_guard(**store), [1, 2, ValueError(), Overloaded()], fallback=0)
    assert [await price(7), await price.refresh(item=7), await price(7)] == [1, 2, 2]
    for error in (ValueError, Overloaded):
        with pytest.raises(error):
            await price.refresh(7)
        assert await price(7) == 2
    if store:
        assert await counting(new_guard(**store), [])(7) == 2


async def test_nobody_waits_for_it_and_a_cancelled_one_stores_nothing(new_guard, store, clock):
    values = [asyncio.Future(), 5]
    price = counting(new_guard(**store), values)
    refreshing = asyncio.create_task(price.refresh(7))
    await until(lambda: len(values) == 1)
    assert await price(7) == 5
    refreshing.cancel()
    await asyncio.wait([refreshing])
    assert await price(7) == 5


async def test_an_invalidation_beats_it(new_guard, store):
    guard, values = new_guard(**store), [slow := asyncio.Future(), 2]
    price = counting(guard, values, tags="item:{item}")
    refreshing = asyncio.create_task(price.refresh(7))
    await until(lambda: len(values) == 1)
    await guard.ainvalidate("item:7")
    slow.set_result(1)
    assert (await refreshing, await price(7)) == (1, 2)


def test_a_sync_job_refreshes_in_its_own_lane_and_only_what_is_committed(
    new_guard, store, sync_engine
):
    guard = new_guard(engine := sync_engine(), **store)

    @guard.cached(60)
    def total(db) -> int:
        return db.scalar(sa.text("SELECT count(*) FROM sold"))

    @guard.job("totals")
    def job():
        with Session(engine) as db:
            db.execute(sa.text("CREATE TABLE sold (n)"))
            db.execute(sa.text("INSERT INTO sold VALUES (1)"))
            with pytest.raises(RuntimeError, match="Commit first"):
                total.refresh(db)
            db.commit()
            return total.refresh(db)

    with Session(engine) as unused:
        assert (job(), total(unused)) == (1, 1)
    assert [lane.name for lane in gate_of(engine).lanes] == ["job totals"]


@pytest.fixture
def answers(shop):
    answers = []

    @shop.app.get("/feed/{city}")
    @shop.guard.protect(cache=Public(60, per=None, vary="X-Size"), fallback="fallback")
    async def feed(request: Request):
        await shop.query()
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    shop.app.get("/plain")(lambda: None)
    return answers


@pytest.mark.parametrize(
    ("url", "path", "headers"),
    [
        ("http://shop/feed/oslo?a=1", "/feed/oslo?a=1", {}),
        (" HTTP://Shop:80/feed/são paulo#top", "/feed/são paulo", {}),
        ("http://shop/feed/oslo", "/feed/oslo", {"X-Size": "2"}),
    ],
)
async def test_a_warmed_page_is_the_one_that_callers_get(shop, answers, url, path, headers):
    answers += ["old", "new"]
    for expected in ("old", "new"):
        await shop.guard.job(expected)(shop.guard.warm)(shop.app, url, headers=headers)
        response = await shop.get(path, headers=headers)
        assert (response.json(), "hit" in response.headers["cache-status"]) == (expected, True)
    assert [lane.name for lane in gate_of(shop.engine).lanes] == ["job old", "job new"]


async def test_a_failed_warming_leaves_the_old_page(shop, answers):
    failures = [ValueError(), Response(status_code=500), Response(status_code=429), Overloaded()]
    answers += ["old", *failures]
    await shop.get("/feed/oslo")
    for _ in failures:
        with pytest.raises((RuntimeError, Overloaded)):
            await shop.guard.warm(shop.app, "http://shop/feed/oslo")
        assert (await shop.get("/feed/oslo")).json() == "old"
    assert answers == []


async def test_what_cannot_be_warmed(shop, answers):
    for app, url, message in [
        (shop.app, "/feed/oslo", "scheme and host"),
        (shop.app, "http://shop/plain", "GET /plain, which has no cache"),
        (shop.app, "http://shop/nothing", "unmatched"),
        (FastAPI(), "http://shop/feed/oslo", "did not reach"),
    ]:
        with pytest.raises(ValueError, match=message):
            await shop.guard.warm(app, url)


async def test_under_a_root_path_and_a_mount(new_guard, store):
    guard, app, api, loads = new_guard(**store), FastAPI(), FastAPI(), []
    api.get("/feed")(guard.protect(cache=Public(60))(lambda: loads.append(1)))
    app.mount("/api", api)
    app.add_middleware(GuardMiddleware, guard=guard)
    await guard.warm(app, "https://shop/eu/api/feed", root_path="/eu/")
    async with client(app, "https://shop", root_path="/eu") as http:
        assert (await http.get("/eu/api/feed")).status_code == 200
    assert loads == [1]


async def test_a_job_refreshes_what_requests_get_whatever_middleware_sets(shop):
    prices, request_id = iter([1, 2]), contextvars.ContextVar("rid")

    @shop.app.middleware("http")
    async def number(request, call_next):
        request_id.set(object())
        return await call_next(request)

    @shop.app.get("/")
    @shop.guard.cached(60)
    async def price() -> int:
        return next(prices)

    assert (await shop.get("/")).json() == 1
    await shop.guard.job("prices")(price.refresh)()
    assert (await shop.get("/")).json() == 2


async def test_it_wins_over_an_older_load_that_ends_first(new_guard, store):
    values = [old := asyncio.Future(), new := asyncio.Future()]
    price = counting(new_guard(**store), values)
    loading = asyncio.create_task(price(7))
    await until(lambda: len(values) == 1)
    await asyncio.sleep(0.02)
    refreshing = asyncio.create_task(price.refresh(7))
    await until(lambda: not values)
    old.set_result(1)
    await loading
    new.set_result(2)
    assert [await refreshing, await price(7)] == [2, 2]
    assert not store or await counting(new_guard(**store), [])(7) == 2
