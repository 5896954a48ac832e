"""Two calls share an entry only if their arguments and their `per=` value are equal."""

import asyncio
import contextvars
import dataclasses
import itertools
import threading
import uuid
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends, Header
from opentelemetry import baggage, context
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from dbguard import Guard, Overloaded
from tests.cache.test_filter import Product, fill
from tests.support import ONE, in_request

tenant = contextvars.ContextVar("tenant")


class Model(BaseModel):
    name: str


@dataclasses.dataclass
class Record:
    name: str


class Opaque:
    def __init__(self, name):
        self.name = name

    def total(self, factor: int = 1):
        return self.name * factor


@pytest.fixture
def guard_options(store):
    return store


@pytest.fixture
def engine(sync_engine):
    return fill(sync_engine())


@pytest.fixture
def guard(new_guard, engine, store):
    return new_guard(engine, **store)


def test_a_function_must_say_whom_it_is_for(registry):
    def balance(): ...

    guard = Guard(registry=registry)
    with pytest.raises(TypeError, match=r"balance\(\).*cached\(ttl=\.\.\., per=None\)"):
        guard.cached(60)(balance)
    guard.close()


def test_the_option_that_per_replaces_names_it():
    with pytest.raises(TypeError, match=r"ignore_context=.*per=None"):
        Guard(ignore_context="request_id")


def in_baggage():
    def choose(name):
        context.attach(baggage.set_baggage("tenant", name))

    return choose, lambda: baggage.get_baggage("tenant")


def in_thread_local():
    local = threading.local()
    return lambda name: setattr(local, "name", name), lambda: local.name


def in_global():
    names = []
    return names.append, lambda: names[-1]


@pytest.mark.parametrize("declared_on", ["guard", "function"])
@pytest.mark.parametrize(
    "place", [in_baggage, in_thread_local, in_global, lambda: (tenant.set, tenant.get)]
)
def test_per_keeps_tenants_apart_wherever_they_are_kept(new_guard, store, place, declared_on):
    (choose, chosen), loads = place(), []
    on_guard, on_function = (
        ({"per": chosen}, {}) if declared_on == "guard" else ({}, {"per": chosen})
    )

    def name_of() -> str:
        loads.append(1)
        return chosen()

    def call(function, name):
        choose(name)
        return function()

    for order in ("abab", "baba"):
        worker = new_guard(**store | on_guard).cached(60, fallback="", **on_function)(name_of)
        assert "".join(contextvars.Context().run(call, worker, name) for name in order) == order
    assert len(loads) == (2 if store else 4)


def test_a_function_for_everyone_overrides_the_guard(new_guard):
    guard, loads = new_guard(per=uuid.uuid4), itertools.count()
    shared = guard.cached(60, per=None)(lambda: next(loads))
    assert [shared(), shared()] == [0, 0]


@pytest.mark.parametrize("by", ["a function", "a raw cursor", "SET"])
def test_a_tenant_that_is_chosen_in_sql(postgresql, sync_engine, new_guard, store, by):
    engine, loads = sync_engine(url=postgresql.url()), []
    statement = "SELECT * FROM set_config('app.tenant', '{}', true)"

    @new_guard(engine, **store).cached(60, per=tenant.get)
    def name_of(db) -> str:
        loads.append(1)
        return db.scalar(sa.text("SELECT current_setting('app.tenant')"))

    def call(name):
        tenant.set(name)
        with Session(engine) as db:
            if by == "a raw cursor":
                db.connection().connection.cursor().execute(statement.format(name))
            else:
                text = "SET LOCAL app.tenant = '{}'" if by == "SET" else statement
                db.execute(sa.text(text.format(name)))
            return name_of(db)

    assert [contextvars.Context().run(call, name) for name in "abab"] == list("abab")
    assert len(loads) == 2


@pytest.mark.parametrize(
    ("per", "said"), [(tenant.get, "raises LookupError"), (lambda: Opaque("a"), "returns a Opaque")]
)
async def test_a_per_that_gives_no_key_leaves_the_call_uncached(guard, style, caplog, per, said):
    version = style.cached(guard, lambda: style.loads, per=per)
    assert [await version(), await version()] == [1, 2]
    assert caplog.text.count(f"its per= function {said}") == 1


async def test_a_result_is_not_stored_if_the_tenant_changes_during_its_load(guard):
    names = ["a"]

    @guard.cached(60, per=lambda: names[-1])
    async def name_of() -> str:
        await asyncio.sleep(0.01)
        return names[-1]

    call = asyncio.create_task(name_of())
    await asyncio.sleep(0)
    names.append("b")
    await call
    names.append("a")
    assert await name_of() == "a"


async def test_variables_that_differ_in_every_call_do_not_matter(guard, style):
    constant = style.cached(guard, lambda: 1)
    for _ in range(3):
        token = tenant.set(object())
        await constant()
        tenant.reset(token)
    assert style.loads == 1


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


def test_a_bound_methods_object_must_be_named(guard):
    with pytest.raises(TypeError, match=r'Opaque\.total\(\).*key="\{self\.id\}".*ignore="self"'):
        guard.cached(60)(Opaque("a").total)


def test_bound_methods_of_two_objects_in_two_workers(new_guard, store, caplog):
    for order in ("ab", "ba"):
        guard = new_guard(**store)
        totals = [guard.cached(60, key="{self.name}")(Opaque(name).total) for name in order]
        assert [total(2) for total in totals * 2] == [name * 2 for name in order * 2]
    assert not caplog.text


@pytest.mark.parametrize("own_per", [False, True])
def test_functions_from_one_factory_whichever_a_worker_meets_first(new_guard, store, own_per):
    loads = []

    def reader(guard, name):
        per = {"per": lambda: "everyone"} if own_per else {}
        return guard.cached(60, **per)(lambda: loads.append(1) or name)

    for order in ("ab", "ba"):
        guard = new_guard(**store)
        readers = [reader(guard, name) for name in order]
        assert "".join(read() for read in readers) == order
    assert len(loads) == 4


async def test_a_mapped_argument_counts_by_its_loaded_columns(guard, style, engine):
    role_of = style.cached(guard, lambda user: user.slug)
    for role in ("admin", "admin", "guest"):
        with Session(engine) as db:
            db.execute(sa.update(Product).where(Product.id == 1).values(slug=role))
            db.commit()
            assert await role_of(db.get(Product, 1)) == role
    assert style.loads == 2
    with Session(engine) as db:
        (product := db.get(Product, 1)).slug = "changed"
        assert [await role_of(product), await role_of(Product(slug="new"))] == ["changed", "new"]


@pytest.mark.parametrize("key", [None, "{user.slug}"])
def test_a_mapped_argument_whose_columns_have_expired(guard, engine, key):
    role_of = guard.cached(60, key=key)(lambda user: user.slug)
    for role in ("admin", "guest"):
        with Session(engine) as db:
            (user := db.get(Product, 1)).slug = role
            db.commit()
            assert role_of(user) == role


@pytest.mark.parametrize("named_by", ["URL", "creator"])
async def test_sessions_of_two_databases(guard, style, sync_engine, tmp_path, named_by):
    def new(name, rows):
        engine = fill(sync_engine(url=f"sqlite:///{tmp_path}/{name}.db"), rows)
        if named_by == "creator":
            opening = {"creator": lambda: engine.dialect.connect(name, check_same_thread=False)}
            name, engine = engine.url.database, sync_engine(url="sqlite:///unused.db", **opening)
        guard.attach(engine)
        return engine, rows

    count = style.cached(guard, lambda db: db.scalar(sa.func.count(Product.id)))
    for bind, rows in [new("north", 3), new("south", 7)] * 2:
        with Session(bind) as db:
            assert await count(db) == rows
    assert style.loads == 2


@pytest.mark.parametrize("by", ["get_bind", "binds", "the connection's map"])
def test_sessions_that_choose_their_rows_in_other_ways(guard, engine, sync_engine, tmp_path, by):
    guard.attach(other := fill(sync_engine(url=f"sqlite:///{tmp_path}/other.db"), 7))
    loads = []

    class Routed(Session):
        def get_bind(self, *_, **__):
            return self.info["engine"]

    @guard.cached(60)
    def count(db):
        loads.append(1)
        return db.scalar(sa.select(sa.func.count(Product.id)))

    def session(bind):
        if by != "the connection's map":
            return (
                Routed(info={"engine": bind})
                if by == "get_bind"
                else Session(binds={Product: bind})
            )
        schemas = {None: "main" if bind is engine else "other"}
        connection = (db := Session(engine)).connection(
            execution_options={"schema_translate_map": schemas}
        )
        if (
            "other"
            not in connection.scalars(sa.text("SELECT name FROM pragma_database_list")).all()
        ):
            connection.connection.driver_connection.execute(
                f"ATTACH '{other.url.database}' AS other"
            )
        return db

    for bind, rows in [(engine, 100), (other, 7)] * 2:
        with session(bind) as db:
            assert count(db) == rows
    assert len(loads) == 2


@pytest.mark.parametrize("by", ["map", "connect_args", "user"])
@pytest.mark.parametrize("given", ["session", "connection", "another deployment"])
def test_tenants_by_schema(postgresql, sync_engine, new_guard, store, by, given):
    schemas, loads = [f"t{uuid.uuid4().hex}" for _ in range(2)], []
    shared, who = (
        sync_engine(url=postgresql.url()),
        sa.Table("who", sa.MetaData(), sa.Column("name")),
    )

    def engine_of(name):
        postgresql.execute(f"CREATE ROLE {name} LOGIN SUPERUSER")
        postgresql.execute(f"CREATE SCHEMA {name} CREATE VIEW who AS SELECT '{name}' AS name")
        if by == "map":
            base = sync_engine(url=postgresql.url()) if given == "another deployment" else shared
            return base.execution_options(schema_translate_map={None: name})
        if by == "user":
            return sync_engine(url=shared.url.set(username=name))
        return sync_engine(url=postgresql.url(), connect_args={"options": f"-csearch_path={name}"})

    def name_of(db=None) -> str:
        loads.append(1)
        with engines[tenant.get()].connect() as own:
            return (db or own).scalar(who.select())

    engines = {name: engine_of(name) for name in schemas}
    if given == "another deployment":
        cached = {name: new_guard(engines[name], **store).cached(60)(name_of) for name in schemas}
    else:
        cached = dict.fromkeys(schemas, new_guard(*engines.values(), **store).cached(60)(name_of))

    def call(name):
        tenant.set(name)
        with engines[name].connect() if given == "connection" else Session(engines[name]) as db:
            return cached[name](None if given == "another deployment" else db)

    assert [contextvars.Context().run(call, name) for name in schemas * 2] == schemas * 2
    assert len(loads) == 2


async def test_a_function_runs_in_its_callers_context_and_thread(guard):
    @guard.cached(60, fallback=None)
    async def enter(name: str) -> None:
        tenant.set(name)

    @guard.cached(60, fallback=0)
    def thread() -> int:
        return threading.get_ident()

    async def work():
        await enter("a")
        return tenant.get(), await asyncio.to_thread(lambda: thread() == threading.get_ident())

    assert await in_request(guard, work)() == ("a", True)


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


def test_a_function_sees_the_changes_of_a_session_that_is_no_argument(guard, engine):
    db = scoped_session(sessionmaker(engine))
    count = guard.cached(60)(lambda: db.scalar(sa.select(sa.func.count(Product.id))))
    assert count() == 100
    db.add(Product())
    assert count() == 101
    db.remove()
    assert count() == 100


@pytest.mark.parametrize("begin", [Session, sa.Connection])
def test_a_transaction_that_no_guard_watches_is_not_cached(new_guard, engine, caplog, begin):
    count = new_guard().cached(60)(lambda db: db.scalar(sa.select(sa.func.count(Product.id))))
    with begin(engine) as db:
        db.execute(sa.delete(Product))
        assert count(db) == 0
    with begin(engine) as db:
        assert count(db) == 100
    assert "Guard its engine" in caplog.text


async def test_an_uncached_call_keeps_its_fallback(guard, style):
    def refused(user):
        raise Overloaded

    assert await in_request(guard, style.cached(guard, refused, fallback=0))(Opaque("a")) == 0


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_workers_share_entries_whatever_their_driver_and_application_name(
    postgresql, sync_engine, new_guard, store
):
    url = sa.make_url(postgresql.url())
    engines = [
        sync_engine(
            url=url.set(drivername=f"postgresql+{driver}"),
            connect_args={"application_name": driver},
        )
        for driver in ("psycopg", "psycopg2")
    ]
    token = lambda db: uuid.uuid4()  # noqa: E731
    assert len({new_guard(x, **store).cached(60)(token)(Session(x)) for x in engines}) == 1
