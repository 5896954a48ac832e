"""Whatever a page's load could see of its caller is in its key, or the page is not shared."""

import asyncio
import contextvars
import dataclasses
import decimal
import itertools
import uuid
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Cookie, FastAPI, Header, HTTPException, Request
from fastapi.routing import APIRoute
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry
from pydantic import BaseModel
from sqlalchemy.orm import Session, scoped_session, sessionmaker
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.datastructures import Headers
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.routing import Match

from dbguard import Guard, GuardMiddleware, Public
from tests.support import ONE, client, settled

tenant = contextvars.ContextVar("tenant")


@dataclasses.dataclass
class Account:
    name: str


class Profile(BaseModel):
    name: str


class Opaque:
    def __init__(self, name):
        self.name = name


class Backend(AuthenticationBackend):
    async def authenticate(self, connection):
        name = connection.headers.get("x-who")
        return (AuthCredentials(), SimpleUser(name)) if name else None


def identify(app):
    async def middleware(scope, receive, send):
        if name := Headers(scope=scope).get("x-who"):
            kinds = {"account": Account, "opaque": Opaque, "profile": lambda n: Profile(name=n)}
            scope["state"] = {"name": name} | {key: kind(name) for key, kind in kinds.items()}
            scope["name"], scope["client"] = name, (name, len(name))
        await app(scope, receive, send)

    return middleware


def name_of(value):
    return value and value.name


CACHED = {
    "header": lambda r: r.headers.get("x-who"),
    "header list": lambda r: r.headers.getlist("X-Who"),
    "header test": lambda r: "x-who" in r.headers and r.headers["x-who"],
    "raw header": lambda r: [v.decode() for n, v in r.scope["headers"] if n == b"x-who"],
    "cookie": lambda r: r.cookies.get("who"),
    "cookie test": lambda r: "who" in r.cookies and r.cookies["who"],
    "state": lambda r: getattr(r.state, "name", None),
    "dataclass": lambda r: name_of(getattr(r.state, "account", None)),
    "model": lambda r: name_of(getattr(r.state, "profile", None)),
    "scope": lambda r: r.scope.get("name"),
    "user": lambda r: r.user.display_name,
    "client": lambda r: r.client.host,
}
UNCACHED = {
    "all headers": lambda r: dict(r.headers).get("x-who"),
    "all raw headers": lambda r: dict(r.scope["headers"]).get(b"x-who"),
    "all cookies": lambda r: dict(r.cookies).get("who"),
    "any cookie": lambda r: bool(r.cookies),
    "cookie header": lambda r: r.headers.get("cookie", "").partition(";")[0],
    "all state": lambda r: {**r.scope.get("state", {})}.get("name"),
    "object": lambda r: name_of(getattr(r.state, "opaque", None)),
}
READS = CACHED | UNCACHED


def app_that_reads(ways, guard=None):
    app = FastAPI()
    app.add_middleware(AuthenticationMiddleware, backend=Backend())
    app.add_middleware(identify)

    @app.get("/")
    async def page(request: Request):
        await asyncio.sleep(0)
        found = []
        for way in ways:  # What it reads next depends on what it has read.
            found.append(READS[way](request))
            if found[-1] == "bob":
                break
        return found

    if guard is not None:
        app.add_middleware(GuardMiddleware, guard=guard)
        guard.protect("/", cache=Public(60))
    return app


def ask(http, who):
    headers = {"x-who": who, "cookie": f"who={who}; _ga={uuid.uuid4()}"} if who else {}
    return http.get("/", headers=headers)


def is_hit(response):
    return "; hit" in response.headers["cache-status"]


@pytest.mark.parametrize("first", [None, "ann"])
@pytest.mark.parametrize("way", READS)
async def test_each_caller_gets_their_own_page(new_guard, store, way, first):
    workers = [client(app_that_reads([way], new_guard(**store))) for _ in range(2)]
    callers = [first, "bob", None, "ann"]
    async with client(app_that_reads([way])) as plain, workers[0], workers[1]:
        for http, turn, who in itertools.product(workers, range(2), callers):
            response = await ask(http, who)
            assert response.json() == (await ask(plain, who)).json()
            assert not (turn and who) or is_hit(response) is (way in CACHED)


@pytest.mark.real_time
@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(list(READS)), min_size=1, max_size=3),
    st.lists(st.lists(st.sampled_from([None, "ann", "bob"]), max_size=4), max_size=4),
)
def test_callers_who_come_together_get_what_the_plain_app_gives(ways, crowds):
    async def compare(guard):
        async with (
            client(app_that_reads(ways)) as plain,
            client(app_that_reads(ways, guard)) as http,
        ):
            for crowd in crowds:
                answers = await asyncio.gather(*(ask(http, who) for who in crowd))
                assert [a.json() for a in answers] == [(await ask(plain, w)).json() for w in crowd]

    guard = Guard(registry=CollectorRegistry())
    try:
        asyncio.run(compare(guard))
    finally:
        guard.close()


async def test_declared_headers_and_cookies_leave_the_others_out(shop):
    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60))
    async def page(x_who: Annotated[str, Header()], who: Annotated[str, Cookie()]):
        return [x_who, who]

    answers = [await ask(shop.client, who) for who in ("ann", "bob", "ann", "bob")]
    assert [answer.json() for answer in answers] == [["ann"] * 2, ["bob"] * 2] * 2
    assert list(map(is_hit, answers)) == [False, False, True, True]


@pytest.mark.parametrize("way", ["declared", "header", "cookie"])
async def test_a_revoked_key_is_not_served(shop, way):
    valid = {"k1"}

    def check(key):
        if key is not None and key not in valid:
            raise HTTPException(403)
        return key or "anonymous"

    async def declared(x_api_key: Annotated[str | None, Header()] = None):
        return check(x_api_key)

    async def read(request: Request):
        by_header = way == "header"
        return check(
            request.headers.get("api-key") if by_header else request.cookies.get("sessionid")
        )

    shop.app.get("/")(shop.guard.protect(cache=Public(60))(declared if way == "declared" else read))
    key = {"x-api-key": "k1", "api-key": "k1", "cookie": "sessionid=k1"}
    assert [(await shop.get("/", headers=h)).json() for h in ({}, key, key)] == [
        "anonymous",
        "k1",
        "k1",
    ]
    valid.clear()
    assert (await shop.get("/", headers=key)).status_code == 403
    assert is_hit(await shop.get("/"))


def setting(variable, make):
    def middleware(app):
        async def call(scope, receive, send):
            token = variable.set(make(Headers(scope=scope).get("x-who")))
            try:
                await app(scope, receive, send)
            finally:
                variable.reset(token)

        return call

    return middleware


@pytest.mark.parametrize("where", ["middleware", "around the app"])
@pytest.mark.parametrize("kind", [str, Account, Opaque])
async def test_a_context_variable_is_in_the_key(shop, where, kind, caplog):
    shop.app.get("/")(
        shop.guard.protect(cache=Public(60))(lambda: getattr(tenant.get(), "name", tenant.get()))
    )
    app = shop.app
    if where == "middleware":
        app.add_middleware(setting(tenant, kind))
    else:
        app = setting(tenant, kind)(app)
    async with client(app) as http:
        answers = [await ask(http, who) for who in "abab"]
    assert [answer.json() for answer in answers] == list("abab")
    assert is_hit(answers[-1]) is (kind is not Opaque)
    assert caplog.text.count("context:tenant is this Opaque") == (kind is Opaque)


@pytest.mark.parametrize("guard_options", [{"ignore_context": "Started, other"}])
@pytest.mark.parametrize(
    "name", ["request_id", "correlation_id", "X-Request-ID", "structlog_path", "started", "tick"]
)
async def test_what_is_left_out_of_the_key(shop, name, caplog):
    variable, numbers = contextvars.ContextVar(name), itertools.count()
    shop.app.add_middleware(setting(variable, lambda _: next(numbers)))
    shop.app.get("/")(shop.guard.protect(cache=Public(60))(lambda: variable.get()))
    decimal.getcontext()
    answers = [await shop.get("/") for _ in range(105 if name == "tick" else 3)]
    assert is_hit(answers[-1]) is (name != "tick")
    assert caplog.text.count("context:tick") == (name == "tick")


async def test_variables_of_one_name_are_told_apart(shop):
    first, second = (contextvars.ContextVar("id", default=None) for _ in range(2))

    @shop.app.middleware("http")
    async def choose(request, call_next):
        (first if request.headers["x-who"] == "ann" else second).set(1)
        return await call_next(request)

    shop.app.get("/")(shop.guard.protect(cache=Public(60))(lambda: [first.get(), second.get()]))
    answers = [await asyncio.create_task(ask(shop.client, who)) for who in ("ann", "bob")]
    assert [answer.json() for answer in answers] == [[1, None], [None, 1]]


async def test_a_page_that_changes_what_middleware_gave_it_is_not_shared(shop):
    shop.app.add_middleware(setting(tenant, lambda _: {}))

    @shop.app.get("/")
    @shop.guard.protect(cache=Public(60))
    async def page():
        return tenant.get().setdefault("csrf", uuid.uuid4().hex)

    assert len({(await shop.get("/")).json() for _ in range(3)}) == 3


@pytest.mark.parametrize("by", ["state", "request id"])
async def test_a_session_of_middleware_is_used_only_during_its_request(
    new_guard, sync_engine, clock, by
):
    engine, request_id = sync_engine(), contextvars.ContextVar("request_id")
    app, guard, sessions = (
        FastAPI(),
        new_guard(engine),
        scoped_session(sessionmaker(engine), request_id.get),
    )
    app.add_middleware(GuardMiddleware, guard=guard)

    @app.middleware("http")
    async def session(request, call_next):
        request_id.set(uuid.uuid4())
        request.state.db = sessions()
        try:
            return await call_next(request)
        finally:
            sessions.remove()

    @app.get("/")
    @guard.protect(cache=Public(60))
    def page(request: Request):
        return (request.state.db if by == "state" else sessions).scalar(ONE)

    async with client(app) as http:
        assert is_hit([await http.get("/") for _ in range(4)][-1])
        clock.skip(50)  # When a hot page would be refreshed after its caller has left.
        assert is_hit([await http.get("/") for _ in range(3)][-1])
        await settled(guard)
    assert (engine.pool.checkedout(), sessions.registry.registry) == (0, {})


@pytest.mark.parametrize("by", ["schema map", "statement", "statement, unseen session"])
async def test_tenants_that_middleware_sets_on_a_session(new_guard, sync_engine, by):
    engine, request_id = sync_engine(), contextvars.ContextVar("request_id")
    app, guard, sessions = FastAPI(), new_guard(engine), {}
    app.add_middleware(GuardMiddleware, guard=guard)

    @app.middleware("http")
    async def session(request, call_next):
        request_id.set(uuid.uuid4())
        who = request.headers["x-who"]
        mapped = engine.execution_options(schema_translate_map={None: who})
        with Session(mapped if by == "schema map" else engine) as db:
            request.state.db = sessions[request_id.get()] = db
            if by != "schema map":
                db.execute(sa.text(f"PRAGMA cache_size = {who}"))
            return await call_next(request)

    @app.get("/")
    @guard.protect(cache=Public(60))
    def page(request: Request):
        db = sessions[request_id.get()] if "unseen" in by else request.state.db
        if by == "schema map":
            return int(db.bind.get_execution_options()["schema_translate_map"][None])
        return db.scalar(sa.text("PRAGMA cache_size"))

    async with client(app) as http:
        answers = [await ask(http, who) for who in "787878"]
    assert [answer.json() for answer in answers] == [7, 8] * 3
    assert is_hit(answers[-1])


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
