"""dbguard changes only the app that it was given, and only until the guard is closed."""

import asyncio
import subprocess
import sys
from pathlib import Path

import fastapi.routing
import pytest
from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response
from starlette.routing import Mount, Route

import dbguard
from dbguard import GuardMiddleware, Public, testing
from dbguard._core.log import LogOnce
from tests.asgi.conftest import how
from tests.support import ONE, client, lifespan

LIBRARIES_BEFORE_AND_AFTER = """
import asyncio, sys
import anyio.from_thread, anyio.to_thread, fastapi, httpx, sqlalchemy.ext.asyncio, sqlalchemy.orm

def attributes():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("anyio", "asyncio", "fastapi", "sqlalchemy", "starlette"):
            for key, value in list(vars(module).items()):
                if callable(value):
                    found[name, key] = value
                if isinstance(value, type) and value.__module__ == name:
                    found |= {(name, key, x): y for x, y in vars(value).items()}
    return found | vars(asyncio.get_running_loop())

def assert_unchanged(before, when):
    after, ours = attributes(), lambda x: "dbguard" in str(getattr(x, "__module__", ""))
    changed = [k for k in before if callable(before[k]) and after.get(k) is not before[k]]
    changed += [k for k in after if ours(after[k]) or ours(type(after[k]))]
    assert not changed, (when, changed)

async def serve(guarded):
    engine = sqlalchemy.create_engine(f"sqlite:///{sys.argv[1]}/shop.db")
    app = fastapi.FastAPI()
    app.get("/")(lambda: engine.connect().close())
    if guarded:
        app.add_middleware(dbguard.GuardMiddleware, guard=(guard := dbguard.Guard(engine)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        assert (await http.get("http://shop/")).status_code == 200
    return guarded and guard

async def main():
    global dbguard
    await serve(False)  # The libraries finish setting themselves up.
    before = attributes()
    import dbguard
    assert_unchanged(before, "import")
    guard = await serve(True)
    assert_unchanged(before, "request")
    guard.close()
    assert_unchanged(before, "close")

asyncio.run(main())
"""


@pytest.mark.real_time
def test_no_library_is_changed(tmp_path):
    command = [sys.executable, "-c", LIBRARIES_BEFORE_AND_AFTER, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr


class Passing:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


@pytest.fixture
def engine(sync_engine):
    return sync_engine()


def every_kind_of_route(engine, guard):
    def query():
        with engine.connect() as connection:
            return connection.scalar(ONE)

    def plain(request):
        return Response(str(query()))

    app, router, mounted = FastAPI(), APIRouter(), FastAPI()
    for each in (app, router, mounted):
        each.get("/page")(query)
    app.include_router(router, prefix="/included")
    app.mount("/mounted", mounted)
    app.routes.append(Route("/own", plain, middleware=[Middleware(Passing)]))
    app.routes.append(Mount("/opaque", Response("1"), middleware=[Middleware(GZipMiddleware)]))
    app.add_middleware(GuardMiddleware, guard=guard)
    app.add_middleware(Passing)
    app.middleware_stack = app.build_middleware_stack()
    guard.protect("/page", "/own", "/included/*", "/mounted/*", "/opaque/*", fallback=0)
    return app, [app.middleware_stack, *app.routes, *router.routes, *mounted.routes]


PATHS = ["/page", "/included/page", "/mounted/page", "/own", "/opaque/x"]


def wiring(app, parts):
    """What each part calls next, from the outside in."""
    found = [app.middleware_stack]
    for part in parts:
        found.append(vars(part).get("handle"))
        while (part := vars(part).get("app")) is not None and hasattr(part, "__dict__"):
            found.append(part)
    return found


async def answers(app):
    async with client(app) as http:
        return [(await http.get(path)).text for path in PATHS]


async def test_closing_undoes_every_hook(engine, new_guard):
    app, parts = every_kind_of_route(engine, guard := new_guard(engine))
    before = wiring(app, parts)
    async with lifespan(app):
        guard.protect("GET /page", fallback=0)  # This makes it hook the routes a second time.
        with testing.degraded(guard, "/*"):
            assert await answers(app) == ["0"] * 5
    assert wiring(app, parts) != before
    guard.close()
    async with lifespan(app):
        assert await answers(app) == ["1"] * 5
    assert wiring(app, parts) == before


async def test_a_shared_route_keeps_its_hook_for_the_other_guard(sync_engine, new_guard):
    router, apps, guards = APIRouter(), [FastAPI(), FastAPI()], []
    router.get("/page")(lambda: 1)
    for number, app in enumerate(apps):
        guards.append(guard := new_guard(sync_engine(), name=f"app{number}"))
        app.routes.extend(router.routes)
        app.add_middleware(GuardMiddleware, guard=guard)
        assert (await answers(app))[0] == "1"
    guards[0].close()
    with testing.degraded(guards[1], "/page"):
        assert [(await answers(app))[0] == "1" for app in apps] == [True, False]
    guards[1].close()
    assert "handle" not in vars(router.routes[0])


async def test_a_guard_that_starts_off_hooks_nothing_until_it_is_switched_on(engine, new_guard):
    app, parts = every_kind_of_route(engine, guard := new_guard(engine, mode="off"))
    before, ran = wiring(app, parts), set()
    folder = str(Path(dbguard.__file__).parent / "_asgi")

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            ran.add(frame.f_code.co_qualname.partition(".")[0])

    async with lifespan(app):
        sys.setprofile(note)
        try:
            assert await answers(app) == ["1"] * 5
        finally:
            sys.setprofile(None)
        assert (wiring(app, parts), ran) == (before, {"GuardMiddleware", "Site"})
        guard.controls.set_mode("enforce")
        guard.controls.degrade("/*")
        assert await answers(app) == ["0"] * 5
        guard.controls.set_mode(None)
        assert await answers(app) == ["1"] * 5


async def test_requests_that_come_with_the_first_are_guarded_too(engine, new_guard):
    app, guard = FastAPI(), new_guard(engine)
    app.get("/page")(guard.protect(fallback=0)(lambda: 1))
    app.add_middleware(GuardMiddleware, guard=guard)

    @app.middleware("http")
    async def slow(request, call_next):
        await asyncio.sleep(float(request.query_params["seconds"]))
        if request.query_params["seconds"] != "0":
            guard.controls.degrade("/page")
        return await call_next(request)

    async with client(app) as http:
        answers = await asyncio.gather(*(http.get(f"/page?seconds={n}") for n in (1, 0)))
    assert list(map(how, answers)) == ["fallback", 200]


async def test_an_app_need_not_be_hashable(engine, new_guard):
    class Compared(Starlette):
        __hash__ = None

    app = Compared(routes=[Route("/", Response("page"))])
    app.add_middleware(GuardMiddleware, guard=new_guard(engine))
    async with client(app) as http:
        assert (await http.get("/")).text == "page"


@pytest.fixture
def app(engine, new_guard, monkeypatch):
    monkeypatch.setattr("dbguard._asgi.frameworks.log", LogOnce("Routes"))
    app = FastAPI()
    app.state.guard = new_guard(engine)
    app.add_middleware(GuardMiddleware, guard=app.state.guard)
    return app


async def test_a_release_whose_routes_cannot_be_listed_is_served(app, monkeypatch, caplog):
    app.get("/page")(lambda: "real")
    app.state.guard.protect("GET /page", cache=Public(60))
    monkeypatch.setattr(fastapi.routing, "iter_route_contexts", lambda x: x.moved, raising=False)
    async with lifespan(app), client(app) as http:
        assert [(await http.get("/page")).json() for _ in range(2)] == ["real"] * 2
    assert caplog.text.count("cannot list them in this release") == 1


async def test_a_release_whose_dependencies_cannot_be_read_caches_nothing(app, monkeypatch, caplog):
    app.get("/me", dependencies=[Depends(HTTPBearer())])(lambda: "private")
    app.state.guard.protect("GET /me", cache=Public(60))
    monkeypatch.delattr("fastapi.security.base.SecurityBase")
    async with lifespan(app), client(app) as http:
        signed_in = await http.get("/me", headers={"authorization": "Bearer x"})
        assert (how(signed_in), (await http.get("/me")).is_success) == (200, False)
    assert "cannot read its parameters in this release, so it is not cached" in caplog.text
