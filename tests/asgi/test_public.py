"""`Public` routes: freshness, loads and degradation."""

import asyncio
import itertools
import math
import threading

import pytest
from fastapi import BackgroundTasks, HTTPException, Response
from starlette.middleware.errors import ServerErrorMiddleware

from dbguard import Overloaded, Public
from tests.support import Shop, client, gate_of, held, lifespan, settled, until


@pytest.fixture
def guard_options(store):
    return store


@pytest.fixture
def feed(shop):
    """Declares /feed/{city}, whose loads count themselves and can be held up or made to fail."""

    class Feed:
        loads = 0
        error = None
        go = asyncio.Event()

        def declare(self, cache=None, **options):
            shop.guard.protect("/feed/{city}", cache=cache or Public(ttl=60), **options)

        async def settled(self):
            await settled(shop.guard)

        async def get(self, city="a", **options):
            return await shop.get(f"/feed/{city}", **options)

    feed = Feed()
    feed.go.set()

    @shop.app.api_route("/feed/{city}", methods=["GET", "HEAD"])
    async def endpoint(city: str):
        feed.loads += 1
        version = feed.loads
        async with shop.engine.connect():
            await feed.go.wait()
        if feed.error:
            raise feed.error
        return version

    yield feed
    feed.go.set()


async def test_a_hit_replays_the_load(feed, clock, shop):
    feed.declare()
    first = await feed.get()
    clock.skip(7)
    second = await feed.get(headers={"cache-control": "no-cache", "pragma": "no-cache"})
    assert first.json() == second.json() == feed.loads == 1
    assert first.headers["cache-status"] == "dbguard; fwd=uri-miss; stored"
    assert second.headers["cache-status"].startswith("dbguard; hit; ttl=")
    assert int(second.headers["age"]) >= 7
    assert "age" not in first.headers
    assert "x-dbguard" not in second.headers
    assert [shop.requests("GET /feed/{city}", outcome) for outcome in ("loaded", "hit")] == [1, 1]


async def test_a_head_that_the_route_does_not_take_leaves_its_page_alone(shop):
    """An older FastAPI answers it with 405."""
    shop.app.get("/page")(shop.guard.protect(cache=Public(60))(lambda: 1))
    await shop.client.head("/page")
    await shop.get("/page")
    assert (await shop.get("/page")).headers["cache-status"].startswith("dbguard; hit")


async def test_etag_304_and_head(feed, shop):
    feed.declare()
    head = await shop.client.head("/feed/a")
    etag = head.headers["etag"]
    assert (head.content, head.headers["content-length"]) == (b"", "1")
    for known in (etag, f'"other", {etag.removeprefix("W/")}', "*"):
        response = await feed.get(headers={"if-none-match": known})
        assert (response.status_code, response.content) == (304, b"")
        assert response.headers["etag"] == etag
    assert (await feed.get(headers={"if-none-match": '"other"'})).json() == 1


async def test_workers_agree_on_the_etag(async_engine, new_guard, registry):
    etags = set()
    for _ in range(2):
        shop = Shop(engine := async_engine(), new_guard(engine), registry)
        shop.app.get("/")(shop.guard.protect(cache=Public(60))(shop.query))
        etags.add((await shop.get("/")).headers["etag"])
        await shop.close()
    assert len(etags) == 1


async def test_a_crowd_makes_one_load_even_if_its_starter_is_cancelled(feed):
    feed.declare()
    feed.go.clear()
    starter = asyncio.create_task(feed.get())
    await until(lambda: feed.loads)
    crowd = [asyncio.create_task(feed.get()) for _ in range(300)]
    await asyncio.sleep(0)
    starter.cancel()
    feed.go.set()
    assert {response.json() for response in await asyncio.gather(*crowd)} == {1}
    assert feed.loads == 1


async def test_a_calm_lane_waits_for_a_slow_load(feed, clock, shop):
    feed.declare(fallback=0)
    await feed.get()
    clock.skip(61)
    feed.go.clear()
    request = asyncio.create_task(feed.get())
    await until(lambda: feed.go._waiters)
    await asyncio.sleep(1)
    feed.go.set()
    assert (await request).json() == 2


async def test_overload_gives_stale_then_the_fallback(feed, clock, shop):
    feed.declare(Public(ttl=60, stale=100), fallback=0)
    await feed.get()
    async with shop.exhausted():
        # Failed loads do not renew the copy: its age counts from its creation.
        for seconds, body, how in ((61, 1, "stale"), (20, 1, "stale"), (20, 0, "fallback")):
            clock.skip(seconds)
            response = await feed.get()
            assert (response.json(), response.headers["x-dbguard"]) == (body, how)
            assert response.headers["cache-control"] == "no-store"
            await feed.settled()
    assert (await feed.get()).json() == feed.loads


@pytest.mark.parametrize(("stale", "status"), [(0, 503), (math.inf, 200)])
async def test_stale_copies_for_no_time_or_for_ever(feed, clock, shop, stale, status):
    feed.declare(Public(ttl=60, stale=stale))
    await feed.get()
    clock.skip(1e6)
    async with shop.exhausted():
        assert (await feed.get()).status_code == status


async def test_callers_leave_when_shedding_starts_and_the_load_finishes(feed, clock):
    feed.declare(fallback=0)
    await feed.get()
    clock.skip(61)
    feed.go.clear()
    responses = await asyncio.gather(feed.get(), *map(feed.get, range(10)))
    assert [response.headers["x-dbguard"] for response in responses] == ["stale"] + 10 * [
        "fallback"
    ]
    feed.go.set()
    await feed.settled()
    response = await feed.get()
    assert (response.json(), response.headers["cache-status"][:12]) == (2, "dbguard; hit")


async def test_a_hung_load_lets_callers_go_and_the_key_recovers(feed, clock):
    feed.declare(fallback=0)
    feed.go, hung = asyncio.Event(), feed.go
    request = asyncio.create_task(feed.get())
    await until(lambda: feed.loads and feed.go._waiters)
    feed.go, hung = hung, feed.go
    clock.skip(31)
    assert (await request).headers["x-dbguard"] == "fallback"
    assert (await feed.get()).json() == 2
    hung.set()
    await feed.settled()
    assert (await feed.get()).json() == 2


async def test_a_hot_key_is_refreshed_before_it_expires(feed, clock):
    feed.declare()
    for city in ("hot", "hot", "cold"):
        await feed.get(city)
    clock.skip(50)
    assert [(await feed.get(city)).json() for city in ("hot", "hot", "cold")] == [1, 1, 2]
    await feed.settled()
    clock.skip(15)
    assert (await feed.get("hot")).json() == feed.loads == 3


@pytest.mark.parametrize("status", [404, 410])
async def test_a_miss_is_cached_briefly_and_replaces_the_old_copy(feed, clock, shop, status):
    feed.declare(fallback=0)
    await feed.get()
    clock.skip(61)
    feed.error = HTTPException(status)
    assert [(await feed.get()).status_code for _ in range(3)] == [status] * 3
    assert feed.loads == 2
    clock.skip(6)
    async with shop.exhausted():
        assert (await feed.get()).json() == 0


@pytest.mark.parametrize("error", [KeyError("secret"), HTTPException(500)])
async def test_a_bug_reaches_the_caller_and_removes_the_copy(feed, clock, shop, caplog, error):
    feed.declare(fallback=0)
    await feed.get()
    clock.skip(61)
    feed.error = error
    async with client(shop.app, raise_app_exceptions=False) as http:
        assert [(await http.get(f"/feed/{x}")).status_code for x in "ab"] == [500, 500]
    async with shop.exhausted():
        assert (await feed.get()).headers["x-dbguard"] == "fallback"
    assert "secret" not in caplog.text
    feed.error = None
    assert (await feed.get("b")).status_code == 200


@pytest.mark.parametrize("status", [502, 503, 504])
async def test_the_apps_own_outage_gives_the_stale_copy(feed, clock, status):
    feed.declare()
    await feed.get()
    clock.skip(61)
    feed.error = HTTPException(status)
    assert (await feed.get()).headers["x-dbguard"] == "stale"
    assert (await feed.get("b")).status_code == status


async def test_a_page_made_without_the_database_is_not_stored(shop):
    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60), wait=0)
    async def page():
        try:
            return [await shop.query()]
        except Overloaded:
            return []

    async with shop.exhausted():
        response = await shop.get("/")
    assert (response.json(), response.headers["x-dbguard"]) == ([], "fallback")
    assert (await shop.get("/")).json() == [1]


async def test_a_load_is_waited_for_as_soon_as_the_pool_has_room_again(shop, clock):
    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60), wait=0)
    async def page():
        try:
            found = await shop.query()
        except Overloaded:
            return []
        await asyncio.sleep(0.06)
        return [found]

    clock.stop()
    async with shop.exhausted():
        assert (await shop.get("/")).json() == []
    assert (await shop.get("/")).json() == [1]


async def test_other_callers_do_not_wait_for_a_loads_background_tasks(shop):
    finish = asyncio.Event()

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60))
    async def page(background: BackgroundTasks):
        background.add_task(finish.wait)
        await asyncio.sleep(0.05)
        return Response(status_code=204)

    requests = [asyncio.create_task(shop.get("/")) for _ in range(3)]
    await until(lambda: sum(request.done() for request in requests) == 2)
    finish.set()
    assert [(await request).status_code for request in requests] == [204] * 3


async def test_behind_middleware_a_load_ends_within_its_request(feed, clock, shop):
    running = []

    @shop.app.middleware("http")
    async def close_session(request, call_next):
        response = await call_next(request)
        running.append((request.query_params.get("first"), held(shop.engine)))
        return response

    feed.declare(fallback=0)
    await feed.get(params={"first": 1})
    clock.skip(61)
    feed.go.clear()
    starter = asyncio.create_task(feed.get(params={"first": 1}))
    await until(lambda: feed.go._waiters)
    joiner = asyncio.create_task(feed.get(params={"first": 1}))
    async with shop.exhausted():
        assert (await feed.get("b")).json() == 0
        assert ((await joiner).headers["x-dbguard"], starter.done()) == ("stale", False)
    feed.go.set()
    assert ((await starter).json(), running[-1]) == (2, ("1", 0))


async def test_shutdown_ends_running_loads(feed, shop):
    feed.declare(fallback=0)
    feed.go.clear()
    async with lifespan(shop.app):
        request = asyncio.create_task(feed.get())
        await until(lambda: feed.go._waiters)
        request.cancel()
    assert held(shop.engine) == 0


def test_callers_on_several_loops_share_a_load(sync_engine, new_guard, registry):
    shop = Shop(engine := sync_engine(), new_guard(engine), registry)
    arrived, loads, answers = threading.Semaphore(0), itertools.count(1), []

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60))
    def page():
        for _ in range(4):
            assert arrived.acquire(timeout=30)
        return next(loads)

    async def call():
        async with client(shop.app) as http:
            asyncio.get_running_loop().call_soon(arrived.release)
            answers.append((await http.get("/")).json())

    shop.app.middleware_stack = shop.app.build_middleware_stack()
    threads = [threading.Thread(target=lambda: asyncio.run(call())) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert answers == [1] * 4


async def test_a_fallback_that_queries_is_refused_like_its_route(feed, shop):
    feed.declare(fallback=lambda request: shop.query())
    async with shop.exhausted():
        assert (await feed.get()).status_code == 503


@pytest.mark.parametrize("outer", [False, True])
async def test_a_hit_passes_only_the_frameworks_error_handling_by(shop, feed, monkeypatch, outer):
    passed = []
    monkeypatch.setattr("dbguard._telemetry.opentelemetry.active", lambda: False)

    def noting(name, call):
        return lambda *arguments: passed.append(name) or call(*arguments)

    if outer:
        shop.app.add_middleware(lambda app: noting("outer", app))
    feed.declare()
    first = await feed.get()
    errors = noting("errors", ServerErrorMiddleware.__call__)
    monkeypatch.setattr(ServerErrorMiddleware, "__call__", errors)
    passed.clear()
    hit = await feed.get(headers={"if-none-match": first.headers["etag"]})
    assert (hit.status_code, hit.headers["age"], feed.loads) == (304, "0", 1)
    assert passed == ["errors", "outer"] * outer


@pytest.mark.parametrize("stale", [0, 5])
async def test_a_burst_of_cold_keys_is_served(shop, clock, stale):
    @shop.app.get("/page/{n}")
    @shop.guard.protect(cache=Public(60))
    async def page(n: int):
        async with shop.engine.connect():
            await asyncio.sleep(0.15)
        return n

    gate_of(shop.engine).pool_timeout = 1  # The bare pool would keep the last two for 0.3 s.
    for n in range(stale):
        await shop.get(f"/page/{11 - n}")
    clock.skip(61)
    answers = await asyncio.gather(*(shop.get(f"/page/{n}") for n in range(12)))
    assert [answer.json() for answer in answers] == list(range(12))
