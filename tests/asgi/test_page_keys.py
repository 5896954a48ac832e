"""A page's key is its URL, what its route declares, and `per=`. Its handler sees the request."""

import asyncio
import contextvars
import itertools
import uuid
from typing import Annotated

import pytest
from fastapi import Cookie, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field, model_validator
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.routing import Match, Mount, Router

from dbguard import Guard, GuardMiddleware, Public
from tests.support import ONE, client, held, lifespan

tenant = contextvars.ContextVar("tenant", default=None)


class Tenants:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        token = tenant.set(Headers(raw=scope.get("headers", [])).get("x-who"))
        await self.app(scope, receive, send)
        tenant.reset(token)


def as_closure(app):
    return lambda scope, receive, send: app(scope, receive, send)


def ask(http, who, path="/"):
    return http.get(path, headers={"x-who": who, "cookie": f"who={who}; _ga={uuid.uuid4()}"})


def is_hit(response):
    return "; hit" in response.headers["cache-status"]


@pytest.fixture
def undecided(registry):
    """A guard that has no `per=`."""
    yield (guard := Guard(registry=registry))
    guard.close()


async def start(app):
    async with lifespan(app), client(app) as http:
        return [await http.get("/sub/page") for _ in range(2)]


def nested(guard, middleware, where, public=None):
    def at(place):
        return [middleware] * (place == where)

    inner = FastAPI(middleware=at("mounted app"))
    inner.get("/page")(guard.protect(cache=public or Public(60))(lambda: "page"))
    mount = Mount("/sub", inner, middleware=at("mount"))
    app = Starlette(routes=[Mount("", Router([mount], middleware=at("router")))])
    app.user_middleware += at("app") + at("unguarded app") + at("wrapped app")
    if where == "wrapped app":
        return GuardMiddleware(app, guard)
    (inner if where == "unguarded app" else app).add_middleware(GuardMiddleware, guard=guard)
    return app


PLACES = ["app", "wrapped app", "router", "mount", "mounted app", "unguarded app"]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    "middleware",
    [
        Middleware(Tenants),
        Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request)),
        Middleware(AuthenticationMiddleware, backend=None),
        Middleware(type("Compress", (GZipMiddleware,), {"__call__": Tenants.__call__})),
    ],
    ids=lambda each: each.cls.__name__,
)
async def test_behind_the_apps_own_middleware_a_page_needs_per(undecided, middleware, where):
    if middleware.cls is AuthenticationMiddleware and where == "unguarded app":
        middleware = Middleware(as_closure)
    with pytest.raises(ValueError, match=r"GET .*/page must say.*Public\(ttl=60, per=None\)"):
        await start(nested(undecided, middleware, where))


@pytest.mark.parametrize("where", [each for each in PLACES if each != "unguarded app"])
@pytest.mark.parametrize(
    "middleware",
    [Middleware(CORSMiddleware), Middleware(SessionMiddleware, secret_key="test")],
    ids=lambda each: each.cls.__name__,
)
async def test_behind_starlettes_middleware_it_needs_none(undecided, middleware, where):
    assert is_hit((await start(nested(undecided, middleware, where)))[1])


async def test_its_own_per_is_enough(undecided):
    assert is_hit(
        (await start(nested(undecided, Middleware(Tenants), "app", Public(60, per=None))))[1]
    )


class AllHeaders(BaseModel, extra="allow"):
    pass


class Validated(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def choose(cls, headers):
        return headers


class Logged(APIRoute):
    def get_route_handler(self):
        return super().get_route_handler()


def by_request(request: Request): ...
def by_dependency(user: Annotated[None, Depends(by_request)]): ...
def by_model(headers: Annotated[AllHeaders, Header()]): ...
def by_validator(headers: Annotated[Validated, Header()]): ...
def nothing(): ...


@pytest.mark.parametrize(
    "add",
    [
        lambda app: app.get("/")(by_request),
        lambda app: app.get("/")(by_dependency),
        lambda app: app.get("/")(by_model),
        lambda app: app.get("/")(by_validator),
        lambda app: app.add_route("/", by_request),
        lambda app: app.router.add_api_route("/", nothing, route_class_override=Logged),
        lambda app: (
            app.get("/", dependencies=[Depends(nothing)])(lambda: 1),
            app.dependency_overrides.update({nothing: by_dependency}),
        ),
    ],
)
async def test_a_route_that_is_given_the_request_needs_its_own_per(shop, add):
    add(shop.app)
    shop.guard.protect("GET /", cache=Public(60))
    with pytest.raises(ValueError, match=r"GET / must say.*on Guard does not count"):
        await start(shop.app)


@pytest.mark.parametrize("declared_on", ["guard", "route"])
async def test_per_keeps_tenants_apart_in_every_worker(new_guard, store, declared_on):
    per, loads = {"per": tenant.get}, []
    for order in ("abab", "baba"):
        app, guard = FastAPI(), new_guard(**store | (per if declared_on == "guard" else {}))
        app.add_middleware(Tenants)
        app.add_middleware(GuardMiddleware, guard=guard)
        app.get("/")(lambda: loads.append(1) or tenant.get())
        guard.protect("/", cache=Public(60, **(per if declared_on == "route" else {})))
        async with client(app) as http:
            answers = await asyncio.gather(*(ask(http, who) for who in order))
        assert "".join(answer.json() for answer in answers) == order
    assert len(loads) == (2 if store else 4)


async def test_a_tenant_that_is_chosen_too_late_for_per_is_not_shared(shop, caplog):
    async def choose(request: Request):
        tenant.set(request.headers["x-who"])

    shop.app.get("/", dependencies=[Depends(choose)])(lambda: tenant.get())
    shop.guard.protect("/", cache=Public(60, per=lambda: tenant.get() or "main"))
    callers = ["b", "main", "b", "a", "main"]
    assert [(await asyncio.create_task(ask(shop.client, x))).json() for x in callers] == callers
    assert "choose the tenant in middleware" in caplog.text


async def test_a_per_that_moves_on_during_a_load_loses_only_that_load(shop):
    versions = [1]

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60, per=lambda: versions[-1]))
    async def page():
        versions.append(2)

    assert [is_hit(await shop.get("/")) for _ in range(3)] == [False, False, True]


async def test_a_models_field_counts_under_its_name_and_its_alias(shop):
    class Wanted(BaseModel, populate_by_name=True):
        who: str = Field("nobody", alias="tenant")

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60))
    async def page(cookies: Annotated[Wanted, Cookie()]):
        return cookies.who

    # An older FastAPI reads only the alias.
    answers = [(await ask(shop.client, who)).json() for who in "abab"]
    assert answers in (list("abab"), ["nobody"] * 4)


async def test_declared_headers_and_cookies_leave_the_others_out(shop):
    @shop.app.get("/header")
    async def by_header(x_who: Annotated[str, Header()]):
        return x_who

    @shop.app.get("/cookie")
    async def by_cookie(who: Annotated[str, Cookie()]):
        return who

    shop.guard.protect("/header", "/cookie", cache=Public(60))
    for path in ("/header", "/cookie"):
        answers = [await ask(shop.client, who, path) for who in "abab"]
        assert [answer.json() for answer in answers] == list("abab")
        assert list(map(is_hit, answers)) == [False, False, True, True]


@pytest.mark.parametrize("per", [{}, {"per": None}])
@pytest.mark.parametrize("status", [200, 404])
async def test_an_exception_handlers_page_is_shared_only_if_the_route_says_so(shop, status, per):
    @shop.app.exception_handler(404)
    def not_found(request, _):
        return Response(request.headers["x-who"], status)

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60, **per))
    async def page():
        raise HTTPException(404)

    assert [(await ask(shop.client, who)).text for who in "ab"] == list("aa" if per else "ab")


@pytest.mark.parametrize("middleware", [False, True])
@pytest.mark.parametrize("kind", ["small", "streamed", "large", "file"])
async def test_a_handler_sees_the_real_request_and_runs_once(shop, middleware, kind):
    seen = []
    if middleware:
        shop.app.add_middleware(Tenants)

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60, per=None))
    async def page(request: Request):
        seen.append(
            (request.headers.items(), request.cookies, request.client, await request.body())
        )
        if kind in ("small", "large"):
            return Response("x" * (2 << 20 if kind == "large" else 1))
        length = {"content-length": str(2 << 20)} if kind == "file" else {}
        return StreamingResponse(iter(["x" * (1 << 19)] * 4), headers=length)

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    headers = [(b"x-request-id", b"7"), (b"cookie", b"a=1"), (b"if-none-match", b'"old"')]
    scope = {
        "type": "http",
        "http_version": "1.0",
        "method": "GET",
        "path": "/",
        "query_string": b"",
    }
    sent, messages = asyncio.Queue(), [{"type": "http.request"}]
    await shop.app(scope | {"headers": headers, "client": ("10.0.0.1", 7)}, receive, sent.put)
    assert seen == [(Headers(raw=headers).items(), {"a": "1"}, ("10.0.0.1", 7), b"")]
    size = sum(len(sent.get_nowait().get("body", b"")) for _ in range(sent.qsize()))
    assert size == (1 if kind == "small" else 2 << 20)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
async def test_an_answer_to_one_kind_of_request_is_not_the_page(shop, method):
    async def page(request):
        if request.method == "HEAD" or "if-none-match" in request.headers:
            return Response(status_code=200 if request.method == "HEAD" else 304)
        return Response("whole")

    shop.app.add_route("/", page)
    shop.guard.protect("/", cache=Public(60, per=None))
    await shop.client.request(method, "/", headers={"if-none-match": '"old"'})
    assert [(await shop.get("/")).text for _ in range(2)] == ["whole"] * 2


async def test_a_session_of_middleware_is_used_only_during_its_request(shop, clock):
    sessions, loads = (
        async_scoped_session(async_sessionmaker(shop.engine), asyncio.current_task),
        [],
    )

    def closing(app):
        async def middleware(scope, receive, send):
            await app(scope, receive, send)
            await sessions.remove()

        return middleware

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60), fallback=0)
    async def page():
        loads.append(1)
        return await sessions.scalar(ONE)

    shop.app.add_middleware(closing)
    for seconds, _ in itertools.product((0, 50, 15), range(3)):
        clock.skip(seconds / 3)
        assert (await shop.get("/")).json() == 1
    assert (len(loads), held(shop.engine), sessions.registry.registry) == (2, 0, {})


async def test_routes_that_are_picked_by_a_header_have_their_own_pages(shop):
    class Versioned(APIRoute):
        def matches(self, scope):
            wanted = Headers(scope=scope)["x-who"] == self.name
            return super().matches(scope) if wanted else (Match.NONE, {})

    def old():
        return "old"

    def new():
        return "new"

    for endpoint in (old, new):
        shop.app.router.add_api_route("/", endpoint, route_class_override=Versioned)
    shop.guard.protect("/", cache=Public(60))
    versions = ["old", "new"] * 3
    assert [(await ask(shop.client, each)).json() for each in versions] == versions
