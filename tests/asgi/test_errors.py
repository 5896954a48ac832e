"""The app's handlers, retries and failovers meet a refusal as they would meet the pool's error."""

import asyncio

import pytest
import sqlalchemy as sa
from fastapi import FastAPI, HTTPException, Response
from starlette.middleware.cors import CORSMiddleware

from dbguard import GuardMiddleware, Public
from tests.asgi.conftest import how
from tests.ports import free_port
from tests.support import ONE, client


def catching(app, where, status):
    """Gives the app a handler for the pool's timeout, and returns what that has seen."""
    seen = []

    def handle(_, error):
        seen.append(isinstance(error, sa.exc.TimeoutError))
        return Response("theirs", status)

    async def middleware(request, call_next):
        try:
            return await call_next(request)
        except sa.exc.TimeoutError as error:
            return handle(request, error)

    if where == "middleware":
        app.middleware("http")(middleware)
    else:
        app.add_exception_handler(where, handle)
    return seen


HANDLERS = [sa.exc.TimeoutError, sa.exc.SQLAlchemyError, "middleware"]


async def refused(site, method, place):
    if place == "door":
        await site.http.request(method, "/page?first")
    async with site.full(reserve=True):
        return await site.http.request(method, "/page")


@pytest.mark.parametrize("where", HANDLERS)
@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize(
    ("method", "place", "cache"),
    [
        ("GET", "door", None),
        ("GET", "checkout", None),
        ("POST", "door", None),
        ("GET", "door", Public(60)),
        ("GET", "checkout", Public(60)),
    ],
)
async def test_the_apps_handler_gives_the_answer(site, where, status, method, place, cache):
    seen = catching(site.app, where, status)
    site.app.api_route("/page", methods=[method])(site.guard.protect(cache=cache)(site.query))
    response = await refused(site, method, place)
    assert (response.status_code, response.text, seen) == (status, "theirs", [True])


@pytest.mark.parametrize("place", ["door", "checkout"])
@pytest.mark.parametrize(("status", "expected"), [(500, "refused"), (429, 429)])
async def test_a_catch_all_handler_runs_and_only_its_500_is_replaced(site, place, status, expected):
    seen = catching(site.app, Exception, status)
    site.app.add_middleware(CORSMiddleware, allow_origins=["http://a"])
    site.app.get("/page")(site.guard.protect()(site.query))
    site.http.headers["origin"] = "http://a"
    response = await refused(site, "GET", place)
    assert (how(response), seen) == (expected, [True])
    assert status == 429 or response.headers["access-control-allow-origin"] == "http://a"


@pytest.mark.parametrize("where", [*HANDLERS, Exception])
@pytest.mark.parametrize("place", ["door", "checkout"])
@pytest.mark.parametrize("instead", ["stale", "fallback"])
async def test_no_handler_costs_a_route_its_degraded_answer(site, clock, where, place, instead):
    catching(site.app, where, 500)

    @site.app.get("/page")
    async def page():
        return await site.query() if queries else 1

    options = {"cache": Public(60)} if instead == "stale" else {"fallback": 1}
    site.guard.protect("/page", **options)
    queries = place == "door"
    await site.get("/page")
    clock.skip(61)
    queries = True
    async with site.full(reserve=True):
        response = await site.get("/page")
    assert (how(response), response.json()) == (instead, 1)


async def test_a_handler_can_read_the_body_that_the_door_has_looked_at(site):
    @site.app.exception_handler(sa.exc.TimeoutError)
    async def echo(request, _):
        return Response(await request.body(), 429)

    site.app.post("/orders")(site.write)
    await site.post("/orders")
    async with site.full(reserve=True):
        response = await site.post("/orders", json=[7])
    assert (response.status_code, response.text) == (429, "[7]")


async def test_middleware_may_retry_a_request_that_was_refused_at_the_door(site):
    tries = []

    def retrying(app):
        async def retry(scope, receive, send):
            while True:
                try:
                    return await app(scope, receive, send)
                except sa.exc.TimeoutError:
                    tries.append(1)

        return retry

    site.app.add_middleware(retrying)
    site.app.post("/orders")(site.guard.protect(wait=0.5)(site.write))
    await site.post("/orders")
    async with site.full(reserve=True):
        request = asyncio.create_task(site.post("/orders"))
        await asyncio.sleep(1.2)
    assert (how(await request), site.orders(), len(tries)) == (200, 2, 2)


async def test_an_endpoint_may_retry_a_refused_checkout(site):
    @site.app.get("/page")
    @site.guard.protect(wait=0.5)
    async def page():
        for tries in range(5):
            try:
                return await site.query() and tries
            except sa.exc.TimeoutError:
                continue
        raise HTTPException(500)

    async with site.full(reserve=True):
        request = asyncio.create_task(site.get("/page"))
        await asyncio.sleep(0.7)
    response = await request
    assert (how(response), response.json()) == (200, 1)


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("guards_primary", [True, False])
async def test_a_failover_to_the_primary_always_works(
    postgresql, sync_engine, new_guard, method, guards_primary
):
    primary = sync_engine(url=postgresql.url("psycopg"))
    replica = sync_engine(url=primary.url.set(port=free_port()))
    app, guard = FastAPI(), new_guard(replica, *[primary] * guards_primary)
    app.add_middleware(GuardMiddleware, guard=guard)

    @app.api_route("/page", methods=[method])
    def page():
        try:
            with replica.connect() as connection:
                return connection.scalar(ONE)
        except sa.exc.OperationalError:
            with primary.connect() as connection:
                return connection.scalar(ONE)

    async with client(app) as http:
        assert [how(await http.request(method, "/page")) for _ in range(20)] == [200] * 20
    assert guard.snapshot().engines[0].breaker != "closed"
