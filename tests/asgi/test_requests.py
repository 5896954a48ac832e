"""What belongs to a request, and who hears of its refusal."""

import asyncio
import contextlib
import gc
from contextvars import copy_context

import anyio
import pytest
from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.responses import StreamingResponse
from starlette.applications import Starlette
from starlette.authentication import AuthenticationBackend
from starlette.endpoints import HTTPEndpoint
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Mount, Route, Router

from dbguard import GuardMiddleware, Overloaded, Public, testing
from tests.asgi.conftest import INSERT, Guarded, how
from tests.support import client, gate_of, lifespan, until

only_async = pytest.mark.parametrize("site", ["async"], indirect=True)
"""A worker thread does not show which task has started it."""


def passing(app):
    app.middleware("http")(lambda request, call_next: call_next(request))


def add_inside(app, middleware, **options):
    app.user_middleware.append(Middleware(middleware, **options))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("grouped", [False, True])
async def test_an_exception_reaches_the_apps_handler_as_it_is(site, layers, grouped):
    for _ in range(layers):
        passing(site.app)
    site.app.user_middleware.reverse()
    site.app.exception_handler(Exception)(lambda _, error: Response(type(error).__name__, 500))

    @site.app.get("/page")
    async def page():
        await site.query()
        error = LookupError()
        if grouped:  # As a task group that unwraps its only exception leaves it.
            error.__context__ = ExceptionGroup("", [error])
        raise error

    assert (await site.get("/page")).text == "LookupError"


async def test_a_route_that_leaks_holds_no_more_than_its_limit(site):
    leaked = []

    @site.app.get("/leak")
    @site.guard.protect(limit=1)
    async def leak():
        leaked.append(stack := contextlib.AsyncExitStack())
        await stack.enter_async_context(site.connect())

    for _ in range(30):
        await site.get("/leak")
        gc.collect(0)
    assert site.held() == 1
    for stack in leaked:
        await stack.aclose()


async def test_a_helper_that_is_sometimes_forgotten_stays_critical_when_awaited(site):
    forgotten, go = [], asyncio.Event()

    async def helper(wait):
        if wait:
            await site.query()
            await go.wait()
        return await site.query()

    @site.app.post("/orders")
    @site.guard.critical()
    async def order(forget: bool = False):
        if forget:
            forgotten.append(asyncio.create_task(helper(True)))
            return await asyncio.sleep(1)
        return await asyncio.gather(helper(False))

    await site.post("/orders?forget=1")
    async with site.full():
        assert (await site.post("/orders")).json() == [1]
        go.set()
        await until(site.waiting)  # Its request has ended, so it leaves the reserve alone.
    assert await forgotten[0] == 1


@only_async
async def test_a_forgotten_task_of_a_quick_critical_request_leaves_the_reserve(site):
    forgotten = []

    @site.app.post("/orders")
    @site.guard.critical()
    async def order():
        forgotten.append(asyncio.create_task(site.write()))
        await asyncio.sleep(0.02)

    async with site.full():
        await site.post("/orders")
        await asyncio.sleep(1)
        assert site.orders() == 0
    await forgotten[0]
    assert site.orders() == 1


async def test_a_waiting_task_leaves_the_reserve_once_its_response_has_ended(site):
    tasks, done = [], asyncio.Event()

    @site.app.get("/forget")
    @site.guard.critical()
    async def forget():
        tasks.append(asyncio.create_task(site.query()))
        await until(site.waiting)

    @site.app.get("/orders")
    @site.guard.critical()
    async def order():
        async with site.connect():
            return await done.wait()

    gate_of(site.engine).reserve_is_fixed = True  # Otherwise a quick task may borrow it.
    async with site.full():
        first = asyncio.create_task(site.get("/orders"))
        await until(lambda: site.held() == 5)
        await site.get("/forget")
        done.set()
        await first
        await asyncio.sleep(1)
        assert (site.held(), site.waiting()) == (4, 1)
    assert await tasks[0] == 1


@pytest.mark.parametrize("position", ["outside", "inside"])
async def test_authentication_is_part_of_the_request_from_the_first(site, position):
    class Backend(AuthenticationBackend):
        async def authenticate(self, connection):
            if not connection.url.path.startswith("/hold"):
                await site.query()

    # This app has seen no request, nor a lifespan, when its first orders come together.
    app = FastAPI()
    adds = [
        lambda: app.add_middleware(GuardMiddleware, guard=site.guard),
        lambda: app.add_middleware(AuthenticationMiddleware, backend=Backend()),
    ]
    for add in adds if position == "outside" else reversed(adds):
        add()
    app.router.routes = site.app.router.routes
    site.app.post("/orders")(site.guard.critical()(site.write))
    async with site.full(), client(app) as http:
        orders = await asyncio.gather(*(http.post("/orders") for _ in range(3)))
    assert (list(map(how, orders)), site.orders()) == ([200] * 3, 3)


async def in_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work())


async def in_anyio_group(work):
    async with anyio.create_task_group() as group:
        group.start_soon(work)


WAYS = {
    "directly": lambda work: work(),
    "as a task": lambda work: asyncio.create_task(work()),
    "gathered": lambda work: asyncio.gather(work(), work()),
    "in a group": in_group,
    "in anyio's group": in_anyio_group,
    "with a timeout": lambda work: asyncio.wait_for(work(), 60),
}


@pytest.mark.parametrize("middleware", [False, True])
@pytest.mark.parametrize("cache", [None, Public(60)])
@pytest.mark.parametrize("way", WAYS)
async def test_an_awaited_task_is_refused_with_its_request(site, clock, way, cache, middleware):
    if middleware:
        passing(site.app)

    @site.app.get("/page")
    @site.guard.protect(fallback=[], cache=cache)
    async def page():
        await WAYS[way](site.write)

    await site.get("/page?first")  # This shows that the route needs a connection.
    orders = site.orders()
    async with site.full():
        began = clock()
        assert how(await site.get("/page")) == "fallback"
        assert clock() - began < 0.5
        await asyncio.sleep(0.5)
        assert site.waiting() == 0
    await asyncio.sleep(1)
    assert site.orders() == orders


async def test_the_app_can_catch_a_refusal_at_a_checkout(site):
    @site.app.get("/page")
    @site.guard.protect(fallback="ours")
    async def page():
        try:
            await site.query()
        except Overloaded:
            return "theirs"

    async with site.full():
        assert (await site.get("/page")).json() == "theirs"


@pytest.mark.parametrize("cache", [None, Public(60)])
@pytest.mark.parametrize("then", ["returns", "sleeps", "queries", "streams"])
@pytest.mark.parametrize("calls_cached", [False, True])
@only_async
async def test_a_forgotten_task_keeps_its_write(site, then, cache, calls_cached):
    tasks = []

    @site.guard.cached(60)
    async def settings() -> int:
        return await site.query()

    async def audit():
        if calls_cached:
            await settings()
        await site.write()

    async def parts():
        await asyncio.sleep(1)
        yield "whole"

    @site.app.get("/page")
    @site.guard.protect(fallback=[], cache=cache)
    async def page():
        tasks.append(asyncio.create_task(audit()))
        if then == "streams":
            return StreamingResponse(parts())
        return await (site.query() if then == "queries" else asyncio.sleep(then == "sleeps"))

    async with site.full():
        response = await site.get("/page")
        await asyncio.sleep(3)
    await asyncio.gather(*tasks)
    assert (response.status_code, site.orders()) == (200, len(tasks))
    assert then != "streams" or response.text == "whole"


@pytest.mark.parametrize("seen", [False, True], ids=["first request", "later request"])
@pytest.mark.parametrize("way", ["executor", "on the loop", "to_thread", "own thread"])
async def test_sync_code_that_nothing_awaits_keeps_its_write(
    sync_engine, new_guard, tmp_path, way, seen
):
    site = Guarded(engine := sync_engine(), new_guard(engine), tmp_path / "shop.db")
    started = []

    def audit():
        with engine.begin() as connection:
            connection.execute(INSERT)

    async def on_the_loop():
        audit()

    @site.app.get("/page")
    @site.guard.protect(fallback=[])
    async def page():
        if way in ("executor", "own thread"):
            call = [audit] if way == "executor" else [copy_context().run, audit]
            started.append(asyncio.get_running_loop().run_in_executor(None, *call))
        else:
            work = on_the_loop() if way == "on the loop" else asyncio.to_thread(audit)
            started.append(asyncio.create_task(work))
        await asyncio.sleep(1)

    if seen:
        await site.get("/page")
    async with site.full():
        response = await site.get("/page")
        await asyncio.sleep(3)
    await asyncio.gather(*started)
    assert (response.status_code, site.orders()) == (200, len(started))


async def test_a_forgotten_task_of_middleware_neither_loses_its_write_nor_spoils_a_hit(site):
    tasks = []

    @site.app.middleware("http")
    async def log(request, call_next):
        if request.url.path == "/page":
            tasks.append(asyncio.create_task(site.write()))
        return await call_next(request)

    site.app.get("/page")(site.guard.protect(cache=Public(60), wait=0)(site.query))
    await site.get("/page")
    async with site.full():
        assert [how(await site.get("/page")) for _ in range(3)] == [200] * 3
    await asyncio.gather(*tasks)
    assert site.orders() == 4


async def test_a_server_that_cancels_a_request_is_not_taken_for_a_refusal(site):
    site.app.get("/page")(site.guard.protect(fallback=[], wait=5)(site.query))
    async with site.full():
        request = asyncio.create_task(site.get("/page"))
        await until(site.waiting)
        request.cancel()
        with pytest.raises(asyncio.CancelledError):
            await request


def token_check(app):
    async def check(scope, receive, send):
        allowed = scope["path"].startswith("/hold") or (b"x-token", b"good") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    return check


class TokenCheck:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await token_check(self.app)(scope, receive, send)


@pytest.mark.parametrize("check", [TokenCheck, token_check], ids=["class", "closure"])
@pytest.mark.parametrize("state", ["cached", "stale", "degraded", "refusing"])
@pytest.mark.parametrize(
    "where", ["outside", "inside", "wrapped", "mounted app", "mount", "router", "route"]
)
async def test_middleware_sees_every_request(site, clock, where, state, check):
    async def page(request):
        return Response(str(await site.query()))

    def at(place):
        return {"middleware": [Middleware(check)] if place == where else None}

    router = Router([Route("/page", page, **at("route"))], **at("router"))
    api = Starlette(routes=[Mount("/v1", router, **at("mount"))], **at("mounted app"))
    site.app.mount("/api", api)
    if where in ("inside", "wrapped"):
        add_inside(site.app, check)
    elif where == "outside":
        site.app.add_middleware(check)
    if where == "wrapped":
        del site.app.user_middleware[0]
        site.app = GuardMiddleware(site.app, site.guard)
        site.get = client(site.app).get
    cache = None if state == "refusing" else Public(60, per=None)
    site.guard.protect("/api/*", cache=cache, fallback="fallback")
    hidden = (where, check) == ("route", token_check)
    async with client(site.app) as http, contextlib.AsyncExitStack() as fault:
        await http.get("/api/v1/page", headers={"x-token": "good"})
        if state == "degraded":
            site.guard.controls.degrade("/api/*")
        elif state != "cached":
            clock.skip(61)
            await fault.enter_async_context(site.full())
        for _ in range(40 if state == "refusing" else 2):
            good = await http.get("/api/v1/page", headers={"x-token": "good"})
            assert good.status_code == 200
            bad = await http.get("/api/v1/page", headers={"x-token": "bad"})
            # A closure gives no way in, so the operator's control stands ahead of it.
            assert how(bad) == ("fallback" if hidden and state == "degraded" else 401)
    expected = {"stale": "fallback" if hidden else "stale", "refusing": "fallback"}
    assert how(good) == expected.get(state, "fallback" if hidden and state == "degraded" else 200)
    assert state != "cached" or hidden or "hit" in good.headers["cache-status"]


async def test_a_refusal_inside_middleware_has_cors_headers_and_runs_no_function(site):
    @site.app.middleware("http")
    async def authenticate(request, call_next):
        if not request.url.path.startswith("/hold"):
            await site.query()
        return await call_next(request)

    site.app.add_middleware(CORSMiddleware, allow_origins=["http://a"])
    site.app.get("/fixed")(site.guard.protect(fallback=[])(lambda: 1))
    site.app.get("/made")(
        site.guard.protect(fallback=lambda request: [], fallback_is_public=True)(lambda: 1)
    )
    async with site.full():
        answers = [await site.get(p, headers={"origin": "http://a"}) for p in ("/fixed", "/made")]
    assert list(map(how, answers)) == ["fallback", "refused"]
    assert {answer.headers["access-control-allow-origin"] for answer in answers} == {"http://a"}


async def test_an_endpoint_that_is_a_class(site):
    class Page(HTTPEndpoint):
        async def get(self, request):
            if request.path_params["name"] == "gone":
                raise HTTPException(404)
            try:
                return Response(str(await site.query()))
            except Exception:
                raise HTTPException(500) from None

    for path, cache in (("/plain/{name}", None), ("/cached/{name}", Public(60, per=None))):
        site.app.add_route(path, Page)
        site.guard.protect(path, fallback=[], cache=cache)
    answers = [await site.get("/cached/gone") for _ in range(2)]
    assert (how(answers[1]), "hit" in answers[1].headers["cache-status"]) == (404, True)
    async with site.full():
        assert [how(await site.get("/plain/a")) for _ in range(2)] == ["fallback"] * 2


async def test_a_router_can_be_tested_apart_from_its_guarded_app(new_guard, sync_engine):
    router, guard, guarded, alone = APIRouter(), new_guard(sync_engine()), FastAPI(), FastAPI()
    router.post("/orders")(guard.critical()(lambda: 1))
    guarded.add_middleware(GuardMiddleware, guard=guard)
    for app in (alone, guarded):
        app.include_router(router)
    for app in (alone, guarded, alone):
        async with client(app) as http:
            assert (await http.post("/orders")).json() == 1


@pytest.mark.parametrize("with_lifespan", [False, True])
async def test_a_guard_without_an_engine_says_so(new_guard, with_lifespan):
    app, guard = FastAPI(), new_guard()
    app.post("/orders")(guard.critical()(lambda: None))
    app.add_middleware(GuardMiddleware, guard=guard)
    with pytest.raises(ValueError, match=r"no engine.*attach"):
        async with lifespan(app) if with_lifespan else client(app) as http:
            await http.post("/orders")


async def test_a_scope_that_is_used_again_is_a_new_request(site):
    site.app.get("/page")(site.guard.protect(fallback=[])(site.query))
    scope = {"type": "http", "method": "GET", "path": "/page", "headers": [], "query_string": b""}
    sent = asyncio.Queue()
    await site.app(scope, None, sent.put)
    async with site.full():
        await site.app(scope, None, sent.put)
    assert [sent.get_nowait().get("body") for _ in range(4)] == [None, b"1", None, b"[]"]


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_mounted_app_may_have_its_own_refusal(site, wrapped):
    inner, options = FastAPI(), {"guard": site.guard, "refusal": {"error": "busy"}}
    for app in (site.app, inner):
        app.get("/list")(site.query)
    if not wrapped:
        inner.add_middleware(GuardMiddleware, **options)
    site.app.mount("/v2", GuardMiddleware(inner, **options) if wrapped else inner)
    with testing.exhausted(site.guard):
        own, usual = await site.get("/v2/list"), await site.get("/list")
    assert (own.status_code, own.json()) == (503, {"error": "busy"})
    assert (usual.status_code, usual.json()["status"]) == (503, 503)
