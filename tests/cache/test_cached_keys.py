"""Whatever a function's load could see of its caller is in its key, or the call is not cached."""

import asyncio
import contextvars
import dataclasses
import functools
import itertools
import threading
import types
import uuid
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends, FastAPI, Header, Request
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from dbguard import GuardMiddleware, Overloaded
from tests.cache.test_filter import Product, fill
from tests.support import ONE, client, settled

tenant = contextvars.ContextVar("tenant")


class Model(BaseModel):
    name: str


@dataclasses.dataclass
class Record:
    name: str


class Opaque:
    def __init__(self, name):
        self.name = name


@pytest.fixture
def guard_options(store):
    return store


@pytest.fixture
def engine(sync_engine):
    return fill(sync_engine())


@pytest.fixture
def guard(new_guard, engine, store):
    return new_guard(engine, **store)


@pytest.mark.parametrize("kind", [Model, Record, Opaque])
async def test_an_endpoint_with_a_session_and_a_user(shop, kind, caplog):
    loads = itertools.count(1)

    async def session():
        async with AsyncSession(shop.engine) as db:
            yield db

    def user(x_user: Annotated[str, Header()]):
        return kind(name=x_user)

    @shop.app.get("/orders")
    @shop.guard.cached(60, key="orders:{page}")
    async def orders(
        db: Annotated[AsyncSession, Depends(session)],
        user: Annotated[object, Depends(user)],
        page: int = 1,
    ) -> tuple[str, int]:
        return user.name, await db.scalar(ONE) * next(loads)

    got = [(await shop.get("/orders", headers={"x-user": who})).json() for who in "abab"]
    assert [name for name, _ in got] == list("abab")
    assert [load for _, load in got] == ([1, 2, 3, 4] if kind is Opaque else [1, 2, 1, 2])
    assert caplog.text.count('key="{user.id}"') == (kind is Opaque)
    assert ('ignore="user"' in str(shop.guard.snapshot().cache.uncached)) == (kind is Opaque)


async def test_plain_values_beside_a_session(guard, style, engine):
    search = style.cached(guard, lambda *args, **filters: [args[1:], filters.get("colour")])
    with Session(engine) as db:
        for _, size, colour in itertools.product(range(2), (1, 2), ("red", "blue")):
            assert await search(db, size, also=db, colour=colour) == [(size,), colour]
    assert style.loads == 4


async def test_a_mapped_argument_counts_by_its_key_unless_it_is_changed(guard, style, engine):
    slug = style.cached(guard, lambda product: product.slug)
    for number in (1, 2, 1):
        with Session(engine) as db:
            assert await slug(db.get(Product, number)) == f"Item-{number}"
    assert style.loads == 2
    with Session(engine) as db:
        (product := db.get(Product, 1)).slug = "changed"
        assert [await slug(product), await slug(Product(slug="new"))] == ["changed", "new"]


def test_a_named_field_of_a_row_is_in_the_key(guard, engine):
    slug = guard.cached(60, key="{product.slug}")(lambda product: product.slug)
    for name in ("first", "second"):
        with Session(engine) as db:
            (product := db.get(Product, 1)).slug = name
            db.commit()
            assert slug(product) == name


async def test_sessions_of_two_databases(guard, style, engine, sync_engine, tmp_path):
    guard.attach(other := fill(sync_engine(url=f"sqlite:///{tmp_path}/other.db"), 7))
    count = style.cached(guard, lambda db: db.scalar(sa.func.count(Product.id)))
    for bind, rows in [(engine, 100), (other, 7)] * 2:
        with Session(bind) as db:
            assert await count(db) == rows
    assert style.loads == 2


@pytest.mark.parametrize("by", ["map", "SET", "SET LOCAL", "set_config", "connect_args"])
@pytest.mark.parametrize("given", ["session", "connection", "variable"])
def test_tenants_by_schema(postgresql, sync_engine, new_guard, store, by, given):
    schemas, loads = [f"t{uuid.uuid4().hex}" for _ in range(2)], []
    for name in schemas:
        postgresql.execute(f"CREATE SCHEMA {name} CREATE VIEW who AS SELECT '{name}' AS name")
    shared = sync_engine(url=postgresql.url())
    own = {
        name: sync_engine(url=postgresql.url(), connect_args={"options": f"-csearch_path={name}"})
        for name in schemas
    }
    guard, who = new_guard(shared, **store), sa.Table("who", sa.MetaData(), sa.Column("name"))
    for name, each in own.items():
        guard.attach(each, name=name)

    @guard.cached(60)
    def name_of(db) -> str:
        loads.append(1)
        return (db or tenant.get()).scalar(who.select())

    def call(name):
        bind = own[name] if by == "connect_args" else shared
        if by == "map":
            bind = shared.execution_options(schema_translate_map={None: name})
        with bind.connect() if given == "connection" else Session(bind) as db:
            if by == "set_config":
                db.execute(sa.select(sa.func.set_config("search_path", name, True)))
            elif by.startswith("SET"):
                db.execute(sa.text(f"{by} search_path = {name}"))
            if given == "variable":
                tenant.set(db)
            return name_of(None if given == "variable" else db)

    assert [contextvars.copy_context().run(call, name) for name in schemas * 2] == schemas * 2
    assert len(loads) == 2


@pytest.mark.parametrize("kind", [str, Record, Opaque])
async def test_a_tenant_in_a_context_variable(guard, style, kind):
    name_of = style.cached(guard, lambda: getattr(tenant.get(), "name", tenant.get()))
    for name in "abab":
        token = tenant.set(kind(name))
        assert await name_of() == name
        tenant.reset(token)
    assert style.loads == (4 if kind is Opaque else 2)


@pytest.mark.parametrize("kind", [str, Record, Opaque])
def test_a_tenant_in_a_closure_whichever_a_worker_meets_first(new_guard, store, kind):
    def reader(guard, owner):
        return guard.cached(60)(lambda: getattr(owner, "name", owner))

    for order in ("ab", "ba"):
        guard = new_guard(**store)
        readers = [reader(guard, kind(name)) for name in order]
        assert "".join(read() for read in readers) == order


def test_every_layer_of_decorators_adds_its_closure_to_the_key(new_guard, store):
    def adding(word, function):
        @functools.wraps(function)
        def layer():
            return word + function()

        return layer

    for middle in "ab":
        read = adding("<", adding(middle, adding(">", lambda: "")))
        assert new_guard(**store).cached(60)(read)() == f"<{middle}>"


def only(statement, name):
    statement.statement = statement.statement.where(Product.slug == getattr(name, "name", name))


@pytest.mark.parametrize(
    "listener",
    [
        lambda name: lambda statement: only(statement, name),
        lambda name: lambda statement, name=name: only(statement, name),
        lambda name: functools.partial(only, name=name),
        lambda name: types.MethodType(lambda name, statement: only(statement, name), name),
    ],
)
@pytest.mark.parametrize("kind", [str, Record, Opaque])
def test_a_tenant_in_a_sessions_listener(guard, engine, listener, kind):
    slugs = guard.cached(60)(lambda db: db.scalars(sa.select(Product.slug)).all())
    for name in ["Item-1", "Item-2"] * 2:
        with Session(engine) as db:
            sa.event.listen(db, "do_orm_execute", listener(kind(name)))
            assert slugs(db) == [name]


@pytest.mark.parametrize("attribute", ["tenant", "_tenant"])
@pytest.mark.parametrize("on", ["session", "async session", "row", "connection"])
async def test_a_tenant_that_is_set_on_an_argument(shop, engine, on, attribute):
    shop.guard.attach(engine, name="sync")

    @shop.guard.cached(60)
    def name_of(holder) -> str:
        if on == "connection":
            return holder.connection().get_execution_options()[attribute]
        return getattr(holder, attribute)

    for name in "abab":
        with Session(engine) as db:
            holder = {
                "async session": AsyncSession(shop.engine),
                "row": on == "row" and db.get(Product, 1),
            }.get(on, db)
            if on == "connection":
                db.connection(execution_options={attribute: name})
            else:
                setattr(holder, attribute, name)
            assert name_of(holder) == name


def test_a_tenant_in_a_thread_local(guard):
    local = threading.local()
    name_of = guard.cached(60, fallback="")(lambda: local.name)
    for local.name in "abab":
        assert name_of() == local.name


async def test_a_function_that_sets_a_variable_sets_its_callers(guard):
    @guard.cached(60)
    async def enter(name: str) -> str:
        tenant.set(name)
        return name

    async def call():
        return await enter("a"), tenant.get()

    assert [await asyncio.create_task(call()) for _ in range(3)] == [("a", "a")] * 3


async def test_a_closure_of_one_request_is_not_anothers(new_guard, store):
    for name in "ab":
        app, guard = FastAPI(), new_guard(**store)
        app.add_middleware(GuardMiddleware, guard=guard)

        @app.get("/")
        def page(request: Request):
            return guard.cached(60)(lambda: request.headers["x-user"])()  # noqa: B023

        async with client(app) as http:
            assert (await http.get("/", headers={"x-user": name})).json() == name


def test_a_field_that_was_set_is_not_one_that_was_left_out(guard):
    class Filter(BaseModel):
        note: str | None = None

    given = guard.cached(60)(lambda wanted: wanted.model_dump(exclude_unset=True))
    assert [given(Filter()), given(Filter(note=None))] == [{}, {"note": None}]


def test_an_argument_whose_fields_are_named_may_be_none(guard):
    name_of = guard.cached(60, key="{user.name}", tags="{user.name}")(
        lambda user: user and user.name
    )
    assert [name_of(None), name_of(Opaque("a")), name_of(None)] == [None, "a", None]


def test_a_method_sees_the_changes_of_its_objects_session(guard, engine):
    class Repository(Opaque):
        @guard.cached(60, key="{self.name}")
        def count(self) -> int:
            return self.db.scalar(sa.select(sa.func.count(Product.id)))

    with Session(engine) as db:
        (repository := Repository("a")).db = db
        assert repository.count() == 100
        db.add(Product())
        assert repository.count() == 101


async def test_a_variable_that_always_differs_is_reported(guard, style, caplog):
    constant = style.cached(guard, lambda: 1)
    for number in range(30):
        token = tenant.set(number)
        await constant()
        tenant.reset(token)
    assert caplog.text.count("context:tenant is new") == 1
    assert "ignore_context=" in str(guard.snapshot().cache.uncached)


async def test_an_uncached_call_keeps_its_fallback(guard, style):
    def refused(user):
        raise Overloaded

    assert await style.cached(guard, refused, fallback=0)(Opaque("a")) == 0


@pytest.mark.parametrize("where", ["variable", "scoped"])
async def test_a_refresh_never_uses_the_session_of_a_call_that_has_returned(
    guard, style, engine, clock, where
):
    sessions, closed = scoped_session(sessionmaker(engine), lambda: 0), []

    def load():
        db = tenant.get() if where == "variable" else sessions()
        assert db not in closed
        return db.scalar(ONE) * style.loads

    version, seen = style.cached(guard, load), []
    for seconds in (0, 0, 50, 0, 15):
        clock.skip(seconds)
        db = Session(engine) if where == "variable" else sessions()
        token = tenant.set(db if where == "variable" else None)
        seen.append(await version())
        tenant.reset(token)
        db.close(), sessions.remove(), closed.append(db)
        await settled(guard)
    assert (seen[0], seen[-1], engine.pool.checkedout()) == (1, 2, 0)
