"""Routes of a kind that dbguard does not know, as a future FastAPI might have."""

import pytest
from fastapi import APIRouter, FastAPI
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Match, Route

from dbguard import GuardMiddleware, Public, testing
from dbguard._core.log import LogOnce
from tests.support import ONE, client, lifespan


class Hidden(BaseRoute):
    def __init__(self, router):
        self._router = router

    def matches(self, scope):
        return Match.FULL if scope["path"].startswith("/hidden") else Match.NONE, {}

    async def handle(self, scope, receive, send):
        await self._router(scope, receive, send)


class Sealed(Route):
    @property
    def handle(self):
        return super().handle


@pytest.fixture
def engine(sync_engine):
    return sync_engine()


@pytest.fixture
def guard(new_guard, engine, monkeypatch):
    monkeypatch.setattr("dbguard._asgi.frameworks.log", LogOnce("Routes"))
    return new_guard(engine)


@pytest.fixture
def app(guard):
    app = FastAPI()
    app.add_middleware(GuardMiddleware, guard=guard)
    return app


async def test_routes_that_cannot_be_listed_are_served(app, guard, caplog):
    router = APIRouter()
    router.get("/hidden")(guard.critical()(lambda: "real"))
    guard.protect("GET /hidden", fallback=[])
    app.routes.extend([Hidden(router), Hidden(router)])
    async with lifespan(app), client(app) as http:
        app.get("/later")(lambda: "later")
        assert (await http.get("/later")).json() == "later"
        assert (await http.get("/hidden")).json() == "real"
    assert caplog.text.count("cannot list those behind the class Hidden") == 1


async def test_routes_that_cannot_be_hooked_are_served(app, guard, engine, caplog):
    def page(request):
        with engine.connect() as connection:
            return JSONResponse(connection.scalar(ONE))

    app.routes.extend([Sealed("/a", page), Sealed("/b", page)])
    guard.protect("GET /a", cache=Public(ttl=60, per=None), fallback="fallback")
    async with lifespan(app), client(app) as http:
        assert (await http.get("/a")).json() == 1
        with testing.exhausted(guard):
            assert (await http.get("/a")).json() == "fallback"
            assert (await http.get("/b")).status_code == 503
    assert caplog.text.count("cannot hook those of the class Sealed") == 1
