"""Finding a request's route, and the rule that governs it."""

import functools
from contextlib import asynccontextmanager

import pytest
from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBasic
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Host, Mount, Route, Router

from dbguard import GuardMiddleware, Public, testing
from dbguard._core.context import current
from tests.support import client, lifespan


@pytest.fixture
def new_guard(new_guard, sync_engine):
    return lambda *engines, **options: new_guard(*engines or [sync_engine()], **options)


def own_lane():
    lane = current.get().lane
    return PlainTextResponse(f"{lane.name} {lane.tier.value}")


async def report(request):
    return own_lane()


def nested_app(**options):
    app, shop, inner, sub = FastAPI(**options), APIRouter(), APIRouter(prefix="/shop"), FastAPI()
    inner.get("/items/{id}")(own_lane)
    shop.include_router(inner)
    app.include_router(shop, prefix="/v1")
    app.include_router(shop, prefix="/v2")
    sub.include_router(inner)
    app.mount("/tenants/{id}", GZipMiddleware(sub))
    app.post("/orders")(lambda: own_lane())
    app.get("/orders")(lambda: own_lane())
    app.get("/files/{name:path}")(lambda: own_lane())
    return app


@pytest.mark.parametrize("root", ["", "server", "app", "app, guard outside"])
@pytest.mark.parametrize(
    ("path", "lane"),
    [
        ("/v1/shop/items/7", "GET /v1/shop/items/{id} critical"),
        ("/v2/shop/items/7", "GET /v2/shop/items/{id} normal"),
        ("/tenants/a/shop/items/7", "GET /tenants/{id}/shop/items/{id} protected"),
        ("/files/a/b/c", "GET /files/{name} normal"),
    ],
)
async def test_lanes_are_full_templates(new_guard, root, path, lane):
    guard = new_guard()
    guard.critical("GET /v1/shop/items/{id}")
    guard.protect("/tenants/*")
    app = nested_app()
    app.root_path = "/api" if root.startswith("app") else ""
    if root.endswith("outside"):
        app = GuardMiddleware(app, guard)
    else:
        app.add_middleware(GuardMiddleware, guard=guard)
    async with client(app, root_path="/api" if root == "server" else "") as http:
        assert (await http.get("/api" * bool(root) + path)).text == lane


async def test_plain_starlette(new_guard):
    guard = new_guard()

    class Orders(HTTPEndpoint):
        async def get(self, request):
            return own_lane()

        @guard.critical()
        async def post(self, request):
            return own_lane()

    async def opaque(scope, receive, send):
        await own_lane()(scope, receive, send)

    routes = [
        Host("{tenant}.example", Router([Route("/orders", report)])),
        Route("/orders", Orders),
        Mount("/a", routes=[Route("/{n:int}", report), Route("/{s}", report)]),
        Mount("/static", opaque),
    ]
    app = Starlette(routes=routes, middleware=[Middleware(GuardMiddleware, guard=guard)])
    guard.protect("/static/*")
    async with client(app) as http:
        assert (await http.post("/orders")).text == "POST /orders critical"
        assert (await http.get("/orders")).text == "GET /orders normal"
        assert (await http.get("/a/1")).text == "GET /a/{n} normal"
        assert (await http.get("/a/x")).text == "GET /a/{s} normal"
        assert (await http.get("/static/x/y")).text == "GET /static/* protected"
        by_host = await http.get("http://x.example/orders")
        assert by_host.text == "GET {tenant}.example/orders normal"


async def test_urls_and_methods_make_no_new_lanes(shop):
    shop.app.get("/items/{id}")(own_lane)
    for n in range(20):
        await shop.get(f"/items/{n}")
        await shop.get(f"/nothing/{n}")
        await shop.client.request(f"M{n}", "/items/1")
    await shop.client.head("/items/1")
    assert shop.requests("GET /items/{id}", "served") == 21
    assert shop.requests("unmatched", "served") == 40


@pytest.mark.parametrize(
    "pattern", ["POST /orders", " post   /orders/ ", "/orders", "/orders/*", "/ord*", "POST *"]
)
async def test_ways_to_write_a_pattern(new_guard, pattern):
    (guard := new_guard()).critical(pattern)
    async with client(GuardMiddleware(nested_app(), guard)) as http:
        assert (await http.post("/orders")).text == "POST /orders critical"


async def test_the_most_specific_rule_wins(new_guard):
    guard = new_guard()
    guard.critical("POST /orders", "/v1/*")
    guard.protect("/*", "/orders", "/v1/shop/items/{id:int}")
    async with client(GuardMiddleware(nested_app(), guard)) as http:
        assert (await http.post("/orders")).text.endswith("critical")
        assert (await http.get("/orders")).text.endswith("protected")
        assert (await http.get("/v1/shop/items/1")).text.endswith("protected")


async def test_decorators_work_in_any_order_and_through_wrappers(shop):
    def wrapped(function):
        return functools.wraps(function)(lambda: function())

    shop.app.get("/below")(wrapped(shop.guard.critical()(lambda: own_lane())))
    shop.guard.protect()(shop.app.get("/above")(lambda: own_lane()))
    assert (await shop.get("/below")).text == "GET /below critical"
    assert (await shop.get("/above")).text == "GET /above protected"


@pytest.mark.parametrize("typo", ["POST /order", "PUT /orders", "POST /Orders"])
async def test_a_pattern_without_a_route_fails_start_up(new_guard, typo):
    ended = []

    @asynccontextmanager
    async def own_lifespan(_):
        try:
            yield
        finally:
            ended.append(True)

    app, guard = nested_app(lifespan=own_lifespan), new_guard()
    app.add_middleware(GuardMiddleware, guard=guard)
    guard.critical(typo)
    with pytest.raises(ValueError, match=r"matches no route; the nearest is '(POST|GET) /orders'"):
        async with lifespan(app):
            pass
    assert ended


async def test_without_a_lifespan_the_first_request_checks(shop):
    shop.guard.critical("/nowhere")
    with pytest.raises(ValueError, match="'/nowhere' matches no route"):
        await shop.get("/docs")


async def test_conflicting_rules_fail(shop):
    shop.app.get("/a")(own_lane)
    shop.guard.critical("/a")
    shop.guard.protect("/a")
    with pytest.raises(ValueError, match="GET /a is declared twice"):
        await shop.get("/a")


async def test_routes_and_rules_may_come_late(new_guard):
    @asynccontextmanager
    async def add_route(app):
        app.get("/in-lifespan")(own_lane)
        yield

    app, guard = FastAPI(lifespan=add_route), new_guard()
    app.add_middleware(GuardMiddleware, guard=guard)
    guard.critical("/in-lifespan")
    async with lifespan(app), client(app) as http:
        assert (await http.get("/in-lifespan")).text.endswith("critical")
        app.get("/later")(own_lane)
        assert (await http.get("/later")).text == "GET /later normal"
        with pytest.raises(ValueError, match="matches no route"):
            guard.protect("/never")
        guard.protect("/later")
        assert (await http.get("/later")).text == "GET /later protected"


async def test_a_useless_decorator_is_reported_once_and_a_late_one_is_not(shop, caplog):
    shop.guard.critical()(lambda: None)
    await shop.get("/")
    shop.app.get("/late")(shop.guard.critical()(own_lane))
    shop.app.post("/write")(shop.guard.protect(fallback=[])(lambda: None))
    assert (await shop.get("/late")).text == "GET /late critical"
    shop.guard.protect("/wr*")
    assert (caplog.text.count("No route leads"), caplog.text.count("is never used")) == (1, 1)


async def test_a_late_route_may_go_ahead_of_a_template_or_into_a_mounted_app(shop):
    shop.app.get("/items/{item}")(own_lane)
    shop.app.mount("/sub", sub := FastAPI())
    sub.get("/a")(own_lane)
    shop.guard.critical("/*")
    assert (await shop.get("/items/new")).text == "GET /items/{item} critical"
    shop.app.router.routes.insert(0, Route("/items/new", lambda _: own_lane()))
    assert (await shop.get("/items/new")).text == "GET /items/new critical"
    sub.get("/b")(own_lane)
    assert (await shop.get("/sub/b")).text == "GET /sub/b critical"


async def test_a_late_route_is_found_behind_a_catch_all_within_a_second(shop):
    shop.app.mount("/sub", GZipMiddleware(sub := FastAPI()))
    sub.get("/{rest:path}")(own_lane)
    shop.guard.critical("/*")
    assert (await shop.get("/sub/a")).text == "GET /sub/{rest} critical"
    sub.router.routes = [Route("/a", lambda _: own_lane()), *sub.routes]
    testing.advance(shop.guard, 1)
    assert (await shop.get("/sub/a")).text == "GET /sub/a critical"


async def test_an_app_may_be_mounted_on_itself(shop):
    shop.app.get("/a")(own_lane)
    shop.app.mount("/v1", shop.app)
    shop.guard.critical("/a")
    assert {(await shop.get(path)).text for path in ("/a", "/v1/a")} == {"GET /a critical"}


async def test_a_late_change_that_breaks_a_rule_harms_no_request(shop, caplog):
    shop.app.get("/a/a")(own_lane)
    shop.app.get("/b/b")(own_lane)
    shop.guard.critical("/a/*")
    shop.guard.protect("/b/*")
    assert (await shop.get("/a/a")).text == "GET /a/a critical"
    shop.app.router.routes.pop()
    assert (await shop.get("/a/a")).text == "GET /a/a critical"
    shop.app.get("/c")(shop.guard.critical()(lambda: own_lane()))
    assert (await shop.get("/c")).text == "GET /c critical"
    assert caplog.text.count("matches no route") == 1


@pytest.mark.parametrize(
    ("dependencies", "status"), [(None, 404), ([], 200), ([Depends(HTTPBasic())], 401)]
)
async def test_the_page_of_a_removed_or_replaced_route_is_not_served(shop, dependencies, status):
    shop.app.get("/page")(lambda: "old")
    shop.guard.protect("GET /page", cache=Public(ttl=60))
    assert [(await shop.get("/page")).json() for _ in range(2)] == ["old", "old"]
    shop.app.router.routes.pop()
    if dependencies is not None:
        shop.app.get("/page", dependencies=dependencies)(lambda: "new")
    testing.advance(shop.guard, 1)
    response = await shop.get("/page")
    assert (response.status_code, "old" in response.text) == (status, False)


async def test_the_same_guard_on_a_mounted_app_counts_once(shop):
    sub = FastAPI()
    sub.add_middleware(GuardMiddleware, guard=shop.guard)
    sub.get("/a")(own_lane)
    shop.app.mount("/sub", sub)
    shop.guard.critical("/sub/a")
    assert (await shop.get("/sub/a")).text == "GET /sub/a critical"
