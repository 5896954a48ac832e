"""A `Public` hit skips the app, so nothing of one caller's may reach another."""

import asyncio
import contextvars
import itertools
from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import APIKeyQuery, HTTPBearer
from pydantic import BaseModel
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware

from dbguard import GuardMiddleware, Public
from tests.support import client, lifespan

caller = contextvars.ContextVar("caller", default=None)


@pytest.fixture
def guard_options(store):
    return store


@pytest.fixture
def public(shop):
    return lambda endpoint, **options: shop.app.get("/")(
        shop.guard.protect(cache=Public(60, per=None, **options))(endpoint)
    )


def is_hit(response):
    return "; hit" in response.headers["cache-status"]


async def test_a_valid_api_key_and_then_none(shop, public):
    @public
    async def page(x_api_key: Annotated[str | None, Header()] = None):
        if x_api_key != "good":
            raise HTTPException(403)
        return "secret"

    for key, status in (("good", 200), (None, 403), ("bad", 403), ("good", 200)):
        assert (
            await shop.get("/", headers={"x-api-key": key} if key else {})
        ).status_code == status


async def test_a_page_that_turns_private_loses_its_stale_copy(shop, public, clock):
    statuses = iter([200, 401, 401])

    @public
    async def page():
        await shop.query()
        return Response("text", next(statuses))

    await shop.get("/")
    clock.skip(61)
    assert (await shop.get("/")).status_code == 401
    clock.skip(6)
    async with shop.exhausted():
        assert (await shop.get("/")).status_code == 503


def by_header(authorization: Annotated[str, Header()]): ...
def by_nested_bearer(token: Annotated[str, Depends(HTTPBearer())]): ...


@pytest.mark.parametrize("where", ["route", "router", "include"])
@pytest.mark.parametrize("check", [by_header, by_nested_bearer, APIKeyQuery(name="key")])
async def test_a_route_with_credentials_cannot_be_public(shop, check, where):
    def at(place):
        return {"dependencies": [Depends(check)] if place == where else []}

    router = APIRouter(**at("router"))
    router.get("/me", **at("route"))(lambda: None)
    shop.app.include_router(router, **at("include"))
    shop.guard.protect("/me", cache=Public(60))
    with pytest.raises(ValueError, match=r"GET /me cannot be Public.*guard\.cached"):
        async with lifespan(shop.app):
            pass


class Preferences(BaseModel):
    x_theme: str = ""


async def test_what_is_in_the_key(shop):
    loads = itertools.count()

    def preferences(values: Annotated[Preferences, Header()]): ...

    @shop.app.get("/{rest:path}", dependencies=[Depends(preferences)])
    @shop.guard.protect(cache=Public(60, vary="X-Declared"))
    async def page(response: Response):
        response.headers["vary"] = "X-Learnt"
        return next(loads)

    names = ("x-declared", "x-learnt", "x-theme", "x-forwarded-host")
    variants = [(url, {}) for url in ("/a/b", "/a%2Fb", "/a/b?x=1", "/a/b?x=2")]
    variants += [("https://shop/a/b", {}), ("http://other/a/b", {})]
    variants += [("/a/b", {name: value}) for name in names for value in ("1", "2")]
    first = [(await shop.get(url, headers=headers)).json() for url, headers in variants]
    again = [(await shop.get(url, headers={**h, "x-other": "1"})).json() for url, h in variants]
    assert first == again == list(range(len(variants)))


async def test_callers_who_share_a_first_load_each_get_their_own_variant(shop, public):
    @public
    async def page(request: Request):
        await asyncio.sleep(0.01)
        language = request.headers.get("accept-language")
        return JSONResponse(language, headers={"vary": "Accept-Language"})

    languages = ["de", "fr", "de", "en"]
    requests = (shop.get("/", headers={"accept-language": each}) for each in languages)
    assert [response.json() for response in await asyncio.gather(*requests)] == languages


async def endless():
    while True:
        yield b"x"


@pytest.mark.parametrize(
    "make",
    [
        lambda body: Response(body, headers={"set-cookie": "a=1"}),
        lambda body: Response(body, headers={"cache-control": "max-age=5, PRIVATE"}),
        lambda body: Response(body, headers={"cache-control": "no-store"}),
        lambda body: Response(body, headers={"cache-control": 'no-cache="x"'}),
        lambda body: Response(body, headers={"vary": "*"}),
        lambda body: Response(body, headers={"vary": "Cookie"}),
        lambda body: Response(body, 206),
        lambda body: Response(body, 302, {"location": "/login"}),
        lambda body: Response(body, 429),
        lambda body: Response(body, 500),
        lambda body: Response(body + " " * (1 << 20)),
        lambda body: StreamingResponse(iter([body])),
        lambda body: StreamingResponse(endless() if body == "nobody" else iter([body])),
    ],
)
async def test_what_is_never_stored(shop, public, make):
    @public
    async def page(request: Request):
        return make(request.headers.get("x-user", "nobody"))

    for user in ("ann", "bob"):
        assert (await shop.get("/", headers={"x-user": user})).text.strip() == user


async def test_a_huge_key_passes_through(shop, public):
    public(shop.query)
    for _ in range(2):
        assert (await shop.get("/?" + "x" * 9000)).headers["cache-status"] == "dbguard; fwd=bypass"


async def test_a_loads_own_caller_gets_every_header(shop, public):
    own = {"date": "Sat, 02 Jan 2027 00:00:00 GMT", "connection": "close"}
    kept = {"x-transaction-id": "3", "etag": '"v1"', "cache-control": "max-age=5"}
    public(lambda: Response("x", headers=own | kept))
    first, hit = [dict((await shop.get("/")).headers) for _ in range(2)]
    assert (own | kept).items() <= first.items()
    assert (kept.items() <= hit.items(), own.keys() & hit) == (True, set())


@pytest.mark.parametrize("order", list(itertools.permutations(["cors", "gzip", "guard", "base"])))
async def test_cors_and_gzip_on_either_side(new_guard, order):
    app, guard = FastAPI(), new_guard()
    add = {
        "cors": lambda: app.add_middleware(CORSMiddleware, allow_origins=["http://a", "http://b"]),
        "gzip": lambda: app.add_middleware(GZipMiddleware),
        "guard": lambda: app.add_middleware(GuardMiddleware, guard=guard),
        "base": lambda: app.middleware("http")(lambda request, call_next: call_next(request)),
    }
    for name in order:
        add[name]()
    app.get("/")(guard.protect(cache=Public(60))(lambda: "x" * 2000))
    callers = list(
        itertools.product([None, "http://a", "http://b", "http://c"], ["gzip", "identity"])
    )
    async with client(app) as http:
        for turn, (origin, encoding) in enumerate(callers * 2):
            headers = {"accept-encoding": encoding} | ({"origin": origin} if origin else {})
            response = await http.get("/", headers=headers)
            assert response.json() == "x" * 2000
            assert response.headers.get("content-encoding", "identity") == encoding
            allowed = [origin] if origin in ("http://a", "http://b") else []
            assert response.headers.get_list("access-control-allow-origin") == allowed
            assert turn < len(callers) or is_hit(response)


@pytest.mark.parametrize("mounted", [False, True])
@pytest.mark.parametrize("by", ["host", "path"])
async def test_outer_middleware_picks_the_tenant_for_the_load_too(new_guard, mounted, by):
    top, guard = FastAPI(), new_guard()
    app = FastAPI() if mounted else top
    app.add_middleware(GuardMiddleware, guard=guard)
    app.get("/page")(guard.protect(cache=Public(60, per=caller.get))(lambda: caller.get()))
    if mounted:
        top.mount("/sub", app)

    def tenants(inner):
        async def middleware(scope, receive, send):
            _, first, rest = scope["path"].split("/", 2)
            caller.set(first if by == "path" else dict(scope["headers"])[b"host"].decode())
            await inner({**scope, "path": f"/{rest}"}, receive, send)

        return middleware

    top.add_middleware(tenants)
    async with client(top) as http:
        for turn, tenant in enumerate("abab"):
            host, first = ("shop", tenant) if by == "path" else (tenant, "v1")
            response = await http.get(f"http://{host}/{first}{'/sub' * mounted}/page")
            assert (response.json(), is_hit(response)) == (tenant, turn > 1)


async def test_a_route_chosen_by_a_header_outside_the_key_is_not_cached(shop):
    shop.app.get("/")(lambda: "old")
    shop.app.get("/new")(shop.guard.protect(cache=Public(60))(lambda: "new"))

    @shop.app.middleware("http")
    async def choose(request, call_next):
        if "x-new" in request.headers:
            request.scope["path"] = "/new"
        return await call_next(request)

    assert (await shop.get("/", headers={"x-new": "1"})).json() == "new"


async def test_a_page_that_names_a_header_in_its_vary_is_cached_for_each_value(shop, public):
    @public
    async def page(request: Request):
        return JSONResponse(request.headers["x-size"], headers={"vary": "X-Size"})

    answers = [await shop.get("/", headers={"x-size": size}) for size in "ababab"]
    assert [answer.json() for answer in answers] == list("ababab")
    assert (list(map(is_hit, answers[4:])), shop.guard.snapshot().cache.uncached) == (
        [True] * 2,
        {},
    )
