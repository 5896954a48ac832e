"""An app with every kind of included route, and what must hold for it on any release of FastAPI."""

import contextlib
import io
import logging
import os
from unittest import mock

import sqlalchemy as sa
from fastapi import APIRouter, Depends, FastAPI, Response, WebSocket
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry
from starlette.responses import JSONResponse
from starlette.routing import Route, Router

from dbguard import Guard, GuardMiddleware, Public, testing
from dbguard._core.context import current

PAGES = ("/shop/items/{id}", "/plain/{id}")
MOUNTED = ("/mounted/shop/items/{id}", "/routes/plain/{id}")
SOCKETS = ("/shop/socket/{id}", "/plain-socket/{id}")


def lane():
    return (request := current.get()) and request.lane.name


def new_app(engine):
    def query():
        with engine.connect() as connection:
            connection.exec_driver_sql("SELECT 1")
        return lane()

    def item(id: int):
        return query()

    def plain(request):
        return JSONResponse(query())

    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_json(lane())
        await websocket.close()

    async def mark(response: Response):
        response.headers["x-dependency"] = "ran"

    app, mounted, outer, inner = FastAPI(), FastAPI(), APIRouter(), APIRouter(prefix="/shop")
    inner.get("/items/{id}")(item)
    inner.get("/feed")(query)
    inner.post("/orders")(query)
    inner.websocket("/socket/{id}")(socket)
    mounted.include_router(inner)
    outer.include_router(inner)
    outer.add_route("/plain/{id}", plain)
    outer.add_websocket_route("/plain-socket/{id}", socket)
    outer.mount("/mounted", mounted)
    outer.mount("/routes", Router([Route("/plain/{id}", plain)]))
    app.include_router(outer, prefix="/v1")
    app.include_router(outer, prefix="/v2", dependencies=[Depends(mark)])
    return app


def in_both(templates):
    return [prefix + template for prefix in ("/v1", "/v2") for template in templates]


async def early_lane(request, call_next):
    """Reports the lane in which a query of middleware would run."""
    early, response = lane(), await call_next(request)
    response.headers["x-lane"] = early
    return response


@contextlib.contextmanager
def guarded(engine, pages, mode, middleware=None):
    app = new_app(engine)
    if middleware is not None:
        app.middleware("http")(middleware)
    with mock.patch.dict(os.environ, DBGUARD_MODE=mode):
        guard = Guard(engine, registry=CollectorRegistry())
        app.add_middleware(GuardMiddleware, guard=guard)
        guard.critical("POST /v1/shop/orders")
        guard.protect("GET /v1/shop/feed", cache=Public(ttl=60, per=None))
        for page in pages:
            guard.protect(f"GET {page}", fallback={"instead of": page})
        with contextlib.closing(guard), TestClient(app) as client:
            yield guard, client


def check(folder):
    logging.getLogger("dbguard").addHandler(logging.StreamHandler(log := io.StringIO()))
    engine = sa.create_engine(f"sqlite:///{folder}/shop.db", pool_size=5, max_overflow=0)
    # Older releases leave the mounts of a router out when they include it.
    has_mounts = TestClient(new_app(engine)).get("/v1/mounted/shop/items/7").is_success
    pages = in_both(PAGES + MOUNTED if has_mounts else PAGES)

    with guarded(engine, pages, "off") as (_, client):
        for page in pages:
            assert client.get(page.format(id=7)).is_success, page

    with guarded(engine, pages, "enforce", early_lane) as (_, client):
        for page in pages:
            assert client.get(page.format(id=7)).headers["x-lane"] == f"GET {page}", page
        assert client.post("/v2/shop/orders").headers["x-lane"] == "POST /v2/shop/orders"

    with guarded(engine, pages, "enforce") as (guard, client):
        for page in pages:
            assert client.get(page.format(id=7)).json() == f"GET {page}", page
        for template in in_both(SOCKETS):
            with client.websocket_connect(template.format(id=7)) as socket:
                assert socket.receive_json() == f"WS {template}", template
        assert "x-dependency" not in client.get("/v1/shop/items/7").headers
        assert "x-dependency" in client.get("/v2/shop/items/7").headers
        for feed in in_both(["/shop/feed"]):
            assert client.get(feed).json() == f"GET {feed}", feed

        with testing.exhausted(guard):
            assert client.get("/v1/shop/feed").json() == "GET /v1/shop/feed"
            assert client.get("/v2/shop/feed").status_code == 503
            assert client.post("/v1/shop/orders").json() == "POST /v1/shop/orders"
            assert client.post("/v2/shop/orders").status_code == 503
            for page in pages:
                assert client.get(page.format(id=7)).json() == {"instead of": page}, page

        # Only the hook in front of an endpoint can answer for a route that could have been served.
        testing.reset(guard)
        for page in pages:
            with testing.degraded(guard, f"GET {page}"):
                assert client.get(page.format(id=7)).json() == {"instead of": page}, page
    assert "cannot" not in log.getvalue(), log.getvalue()
    engine.dispose()
