"""Apps of the shapes that real ones have, each guarded in a few lines and then overloaded."""

import asyncio
import contextlib
import contextvars
import io
import threading
from typing import Annotated

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from fastapi import Depends, FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPBearer
from fastapi.testclient import TestClient
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from sqlmodel import Field, SQLModel, select
from sqlmodel import Session as ModelSession
from starlette.concurrency import run_in_threadpool

from dbguard import GuardMiddleware, Public
from tests.servers import PgBouncer
from tests.support import ONE, client, exhausted, gate_of, held, lifespan, until, waiting


@pytest.fixture
def engine(sync_engine):
    engine = sync_engine(pool_timeout=5)
    with engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        connection.exec_driver_sql("CREATE TABLE orders (n)")
    return engine


@pytest.fixture
def app():
    return FastAPI()


@pytest.fixture
async def http(app):
    async with client(app) as http:
        yield http


@pytest.fixture
def guarded(app, new_guard):
    def guarded(*engines, **options):
        app.add_middleware(GuardMiddleware, guard=(guard := new_guard(*engines, **options)))
        return guard

    return guarded


def how(response):
    return response.headers.get("x-dbguard", response.status_code)


def lanes(engine):
    return {lane.name for lane in gate_of(engine).lanes}


def query(engine):
    with engine.connect() as connection:
        return connection.scalar(ONE)


INSERT = sa.text("INSERT INTO orders VALUES (1)")


class Note(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    owner: str


async def test_sqlmodel_with_authentication_that_queries(app, http, engine, guarded, clock):
    Note.__table__.create(engine)
    with ModelSession(engine) as db:
        db.add_all([Note(owner="ann"), Note(owner="bob")]), db.commit()

    def session():
        with ModelSession(engine) as db:
            yield db

    Db = Annotated[ModelSession, Depends(session)]

    def user(db: Db, token: Annotated[object, Depends(HTTPBearer())]):
        if not db.exec(select(Note).where(Note.owner == token.credentials)).first():
            raise HTTPException(401)
        return token.credentials

    guard = guarded(engine)
    guard.protect("GET /notes", fallback=[])

    @app.get("/notes")
    @guard.cached(ttl=60, key="{owner}")
    def notes(db: Db, owner: Annotated[str, Depends(user)]) -> list[Note]:
        return db.exec(select(Note).where(Note.owner == owner)).all()

    async def ask(name):
        return await http.get("/notes", headers={"authorization": f"Bearer {name}"})

    names = ["ann", "bob"] * 30
    clock.stop()
    assert [r.json()[0]["owner"] for r in await asyncio.gather(*map(ask, names))] == names
    assert (await ask("eve")).status_code == 401
    clock.stopped_at = None
    with exhausted(engine):
        assert [(await ask(name)).json() for name in ("ann", "eve")] == [[], []]


async def test_a_sync_query_in_an_async_dependency(app, http, engine, guarded):

    async def session():
        with Session(engine) as db:
            db.scalar(ONE)
            yield db

    @app.post("/{tier}")
    async def write(db: Annotated[Session, Depends(session)]):
        await asyncio.sleep(0.001)
        db.execute(INSERT), db.commit()
        return db.scalar(ONE)

    app.exception_handler(Exception)(lambda *_: JSONResponse("bad", 500))
    guarded(engine)
    assert how(await http.post("/first")) == 200
    assert set(map(how, await asyncio.gather(*(http.post("/burst") for _ in range(80))))) == {200}
    await until(lambda: held(engine) == 0)
    with exhausted(engine):
        assert how(await http.post("/late")) == "refused"


@pytest.mark.parametrize("position", ["outside", "inside"])
async def test_middleware_that_queries_and_commits_around_a_mounted_api(
    app, http, engine, guarded, position
):
    request_id, api = contextvars.ContextVar("request_id"), FastAPI()
    guard = guarded(engine) if position == "inside" else None

    @app.middleware("http")
    async def tenancy(request, call_next):
        request_id.set(object())
        own = engine.execution_options(schema_translate_map={"tenant": None})
        db = request.state.db = scoped_session(sessionmaker(own, autoflush=False), request_id.get)
        try:
            await run_in_threadpool(db.scalar, ONE)
            response = await call_next(request)
            await run_in_threadpool(db.commit)
            return response
        finally:
            db.remove()

    @api.post("/orders")
    @api.get("/report")
    @api.get("/feed")
    def endpoint(request: Request):
        return request.state.db.scalar(ONE)

    api.exception_handler(Exception)(lambda *_: JSONResponse("oops", 500))
    app.mount("/api", api)
    guard = guard or guarded(engine)
    guard.critical("POST /api/orders")
    guard.protect("/api/report", fallback=0)
    guard.protect("/api/feed", cache=Public(60, per=None))
    for _ in range(2):
        assert how(await http.post("/api/orders")) == 200
    assert "hit" in [await http.get("/api/feed") for _ in range(3)][-1].headers["cache-status"]
    with exhausted(engine):
        assert [how(await http.post("/api/orders")), how(await http.get("/api/report"))] == [
            200,
            "fallback",
        ]


async def test_primary_and_replica_made_in_the_lifespan(guarded, app, async_engine):
    @contextlib.asynccontextmanager
    async def engines(_):
        app.state.primary, app.state.replica = async_engine(), async_engine()
        yield

    async def read(name: str):
        async with getattr(app.state, name).connect() as connection:
            return await connection.scalar(ONE)

    app.router.lifespan_context = engines
    app.get("/{name}")(read)
    guard = guarded()
    guard.attach_all()
    guard.protect("/*", fallback=0)
    async with lifespan(app), client(app) as http:
        assert how(await http.get("/replica")) == 200
        with exhausted(app.state.replica):
            assert [how(await http.get(f"/{n}")) for n in ("replica", "primary")] == [
                "fallback",
                200,
            ]


@pytest.mark.server
def test_an_engine_per_loop_with_no_pool_behind_pgbouncer(app, guarded, pgbouncer):
    url, engines, most = pgbouncer(2).url("asyncpg"), {}, []

    @app.get("/")
    async def read():
        if (loop := asyncio.get_running_loop()) not in engines:
            options = {"poolclass": sa.NullPool, "connect_args": PgBouncer.connect_args("asyncpg")}
            engines[loop] = create_async_engine(url, **options)

        async def one():
            async with engines[loop].connect() as connection:
                most.append(held(engines[loop]))
                return await connection.scalar(ONE)

        return sum(await asyncio.gather(*(one() for _ in range(12))))

    guarded(capacity=4).attach_all()
    assert [TestClient(app).get("/").json() for _ in range(3)] == [12] * 3
    assert (len(engines), max(most) <= 4) == (3, True)


async def test_a_read_by_post_beside_a_service_that_never_ends(app, http, async_engine, guarded):
    engine, stop = async_engine(), asyncio.Event()

    async def service():
        async with engine.connect():
            await stop.wait()

    @app.post("/search")
    async def search(terms: dict):
        async with engine.connect() as connection:
            return await connection.scalar(ONE)

    async def no_results(request):
        return {"asked": await request.json()}

    guarded(engine).protect("POST /search", fallback_is_public=True, fallback=no_results)
    async with lifespan(app):
        services = asyncio.gather(*(service() for _ in range(9)))
        await until(lambda: held(engine) >= 2 and waiting(engine))
        assert (await http.post("/search", json={})).json() == 1
        stop.set()
        await services
        with exhausted(engine):
            assert (await http.post("/search", json={"q": 1})).json() == {"asked": {"q": 1}}


@pytest.mark.parametrize("position", ["outside", "inside"])
async def test_optional_authentication_and_a_stamp_of_public(app, engine, guarded, position, clock):
    guard = guarded(engine) if position == "inside" else None

    @app.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["cache-control"] = "public, max-age=600"
        return response

    def user():
        with contextlib.suppress(Exception):
            return query(engine) and "ann"
        return "anonymous"

    app.get("/me")(lambda name=Depends(user): name)  # noqa: B008
    app.get("/feed")(lambda: query(engine)), app.get("/offers")(lambda: query(engine))
    guard = guard or guarded(engine)
    guard.protect("/feed", cache=Public(60, per=None))
    guard.protect("/me", "/offers", fallback=0)
    async with lifespan(app), client(app) as http:
        assert "public" in (await http.get("/feed")).headers["cache-control"]
        clock.skip(61)
        with exhausted(engine):
            answers = [await http.get(path) for path in ("/me", "/feed", "/offers")]
    assert [answer.json() for answer in answers] == ["anonymous", 1, 0]
    assert {answer.headers["cache-control"] for answer in answers} == {"no-store"}


async def test_streams_sockets_and_tasks_that_hold_sessions(app, http, async_engine, guarded):
    engine, stop, tasks = async_engine(10), asyncio.Event(), []

    async def hold():
        async with AsyncSession(engine) as db:
            await db.scalar(ONE)
            await stop.wait()

    @app.get("/events")
    async def events():
        async def stream():
            yield "data: hello\n\n"
            await hold()

        return StreamingResponse(stream(), media_type="text/event-stream")

    @app.websocket("/chat")
    async def chat(socket: WebSocket):
        await hold()

    @app.post("/orders")
    async def order():
        async with engine.connect() as connection:
            await connection.scalar(ONE)
        tasks.append(asyncio.create_task(hold()))

    guarded(engine).critical("POST /orders")
    socket = {"type": "websocket", "path": "/chat", "headers": [], "query_string": b""}
    for _ in range(12):
        tasks.append(asyncio.create_task(http.get("/events")))
        tasks.append(
            asyncio.create_task(app(dict(socket), asyncio.Queue().get, asyncio.Queue().put))
        )
    await until(lambda: held(engine) >= 7)
    try:
        assert [how(await http.post("/orders")) for _ in range(12)] == [200] * 12
    finally:
        stop.set()
        await asyncio.gather(*tasks, return_exceptions=True)
    assert {"GET /events", "WS /chat"} < lanes(engine)


@pytest.mark.parametrize("position", ["outside", "inside"])
async def test_rewritten_paths_hosts_and_a_probe(app, http, engine, guarded, position):
    def unversioned(app):
        async def rewrite(scope, receive, send):
            await app({**scope, "path": scope.get("path", "").removeprefix("/v1")}, receive, send)

        return rewrite

    guard = guarded(engine) if position == "inside" else None
    app.add_middleware(unversioned)
    admin = FastAPI()
    app.host("admin.shop", admin)
    for where, path in (
        (app, "/orders"),
        (app, "/offers/{city}"),
        (app, "/health"),
        (admin, "/offers/{city}"),
    ):
        where.get(path)(lambda: query(engine))
    guard = guard or guarded(engine)
    guard.critical("/orders", "/health")
    guard.protect(
        "/offers/*", fallback_is_public=True, fallback=lambda request: request.path_params
    )
    with exhausted(engine):
        assert [how(await http.get(path)) for path in ("/v1/orders", "/health")] == [200, 200]
        assert (await http.get("/v1/offers/oslo")).json() == {"city": "oslo"}
        assert how(await http.get("http://admin.shop/offers/oslo")) == "fallback"
    assert {"GET /orders", "GET /offers/{city}", "GET admin.shop/offers/{city}"} < lanes(engine)


@pytest.mark.parametrize("kind", ["class", "function"])
async def test_a_wrapper_around_the_app_sees_anonymous_loads(app, guarded, kind):
    tenant = contextvars.ContextVar("tenant", default="the default tenant")

    async def function(scope, receive, send):
        tenant.set(dict(scope["headers"])[b"host"].decode())
        await app(scope, receive, send)

    class Wrapper:
        async def __call__(self, scope, receive, send):
            tenant.set(dict(scope["headers"])[b"host"].decode())
            await app(scope, receive, send)

    app.get("/name")(lambda: tenant.get())
    guarded().protect("/name", cache=Public(60, per=None))
    async with client(function if kind == "function" else Wrapper()) as http:
        answers = [await http.get(f"http://{host}/name") for host in "abab"]
    assert [answer.json() for answer in answers] == list("abab")
    assert "hit" in answers[-1].headers["cache-status"]


async def test_the_middleware_of_an_outer_app_sees_the_loads_of_a_mounted_one(app, guarded):
    outer = FastAPI()

    @outer.middleware("http")
    async def tenancy(request, call_next):
        request.state.tenant = request.headers["host"]
        return await call_next(request)

    @app.get("/name")
    def name(request: Request):
        return getattr(request.state, "tenant", "the default tenant")

    outer.mount("/api", app)
    guarded().protect("/name", cache=Public(60, per=None))
    async with client(outer) as http:
        assert [(await http.get(f"http://{host}/api/name")).json() for host in "ab"] == ["a", "b"]


async def test_a_commit_in_another_thread_is_seen(app, http, engine, guarded):
    def write():
        with engine.begin() as connection:
            connection.execute(INSERT)

    @app.post("/orders")
    async def order():
        await asyncio.to_thread(write)
        with exhausted(engine), contextlib.suppress(Exception):
            query(engine)
        return Response(status_code=409)

    guarded(engine)
    assert (how(await http.post("/orders")), "POST /orders" in lanes(engine)) == (409, True)


MIGRATION = """
from alembic import op
revision, down_revision = "1", None
def upgrade():
    op.execute("CREATE TABLE migrated (n int)")
"""
ENVIRONMENT = """
from alembic import context
with context.config.attributes["engine"].begin() as connection:
    context.configure(connection=connection)
    context.run_migrations()
"""


async def test_a_migration_waits_out_an_overload(engine, new_guard, tmp_path, clock):
    new_guard(engine, deadline=1e-6).critical("/orders")
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions/first.py").write_text(MIGRATION)
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    config = Config(stdout=io.StringIO(), attributes={"engine": engine})
    config.set_main_option("script_location", str(tmp_path))
    migrating = threading.Thread(target=command.upgrade, args=(config, "head"))
    with exhausted(engine):
        migrating.start()
        await until(lambda: waiting(engine))
        clock.skip(20)
    await asyncio.to_thread(migrating.join)
    assert sa.inspect(engine).has_table("migrated")
