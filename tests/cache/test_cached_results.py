"""A cached function's results behave like its own, in and around transactions."""

import pytest
import sqlalchemy as sa
import sqlmodel
from fastapi import FastAPI
from pydantic import BaseModel, create_model
from sqlalchemy.orm import Session

from dbguard import GuardMiddleware, Overloaded, Public
from tests.cache.test_filter import IDS, Product, fill
from tests.support import client, in_request


class Gadget(sqlmodel.SQLModel, table=True):
    id: int = sqlmodel.Field(primary_key=True)
    name: str


class ProductOut(BaseModel):
    slug: str


SLUG = sa.select(Product.slug).where(Product.id == 1)


@pytest.fixture
def engine(sync_engine):
    engine = fill(sync_engine(), 3)
    Gadget.__table__.create(engine)
    with Session(engine) as db, db.begin():
        db.add(Gadget(id=1, name="old"))
    return engine


@pytest.fixture
def guard(new_guard, engine, store):
    return new_guard(engine, **store)


@pytest.mark.parametrize("annotation", [Gadget, Gadget | None, None])
async def test_a_change_to_a_returned_row_is_stored(guard, style, engine, annotation):
    def gadget(db):
        return db.get(Gadget, 1)

    gadget.__annotations__ = {"return": annotation} if annotation else {}
    cached = style.cached(guard, gadget)
    for name in ("first", "second", "third"):
        with Session(engine) as db, db.begin():
            (await cached(db)).name = name
        with Session(engine) as db:
            assert gadget(db).name == name


@pytest.mark.parametrize(
    "make",
    [
        lambda db: db.scalars(IDS),
        lambda db: (row.id for row in db.execute(IDS)),
        lambda db: map(int, db.scalars(IDS)),
    ],
)
async def test_an_iterator_is_not_used_up(guard, style, engine, make):
    ids = style.cached(guard, make)
    for _ in range(3):
        with Session(engine) as db:
            assert list(await ids(db)) == [1, 2, 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda db: setattr(db.get(Product, 1), "slug", "new"),
        lambda db: db.execute(sa.update(Product).values(slug="new")),
        lambda db: db.connection().exec_driver_sql("UPDATE filtered_products SET slug = 'new'"),
    ],
)
@pytest.mark.parametrize("warm", [False, True])
async def test_a_caller_sees_its_own_change_and_nobody_else_does(
    guard, style, engine, change, warm
):
    slug = style.cached(guard, lambda db: db.scalar(SLUG))
    with Session(engine) as db:
        assert not warm or await slug(db) == "Item-1"
        change(db)
        assert await slug(db) == "new"
        db.rollback()
    with Session(engine) as db:
        assert await slug(db) == "Item-1"


def test_a_load_after_a_procedure_is_not_stored(postgresql, sync_engine, new_guard, store):
    engine = fill(sync_engine(url=postgresql.url()), 1)
    postgresql.execute(
        "CREATE OR REPLACE PROCEDURE relabel() LANGUAGE sql "
        "AS $$ UPDATE filtered_products SET slug = 'new' $$"
    )
    slug = new_guard(engine, **store).cached(60)(lambda db: db.scalar(SLUG))
    with Session(engine) as db:
        db.execute(sa.text("CALL relabel()"))
        assert slug(db) == "new"
    with Session(engine) as db:
        assert slug(db) == "Item-1"


@pytest.mark.parametrize("annotation", [ProductOut, list[ProductOut], None])
async def test_a_row_is_not_turned_into_its_annotation(guard, style, engine, annotation, caplog):
    def product(db):
        return db.get(Product, 1)

    product.__annotations__ = {"return": annotation} if annotation else {}
    cached = style.cached(guard, product)
    for _ in range(3):
        with Session(engine) as db:
            assert await cached(db) is db.get(Product, 1)
    assert caplog.text.count("no mapped objects") == 1


@pytest.mark.parametrize(
    "fetch",
    [
        lambda result: result.all(),
        lambda result: result.mappings().all(),
        lambda result: result.first(),
        lambda result: {"rows": result.fetchmany(2)},
    ],
)
def test_rows_of_columns_are_cached(new_guard, store, engine, guard, fetch):
    loads, query = [], sa.select(Product.id, Product.slug, sa.func.upper(Product.slug))

    def products():
        loads.append(1)
        with Session(engine) as db:
            return fetch(db.execute(query))

    here, there = (new_guard(**store).cached(60)(products) for _ in range(2))
    plain, *copies = [products(), here(), here(), here(), there(), there()]
    assert {(repr(each), each == plain) for each in copies} == {(repr(plain), True)}
    row = copies[-1]["rows"] if isinstance(plain, dict) else copies[-1]
    row = row[0] if isinstance(row, list) else row
    assert (row["slug"] if isinstance(row, sa.RowMapping) else row.slug) == "Item-1"
    assert len(loads) == (2 if store else 3)


async def test_an_async_function_that_returns_an_iterator_runs_once(guard):
    runs = []

    async def parts():
        yield 1

    @guard.cached(60, fallback=None)
    async def numbers(kind: str) -> list[int]:
        runs.append(kind)
        return parts() if kind == "async" else (n for n in [1])

    for _ in range(2):
        assert [list(await numbers("sync")), [n async for n in await numbers("async")]] == [[1]] * 2
    assert runs == ["sync", "async"] * 2


@pytest.mark.server
@pytest.mark.parametrize("store", ["redis"], indirect=True)
class TestDeploys:
    async def test_other_code_makes_an_entry_stale(self, new_guard, store):
        def deploy(source):
            names = {"__name__": "shop", "refused": [], "Overloaded": Overloaded}
            exec(f"async def f():\n if refused: raise Overloaded\n return {source}", names)
            guard = new_guard(**store)
            return in_request(guard, guard.cached(60, stale=600)(names["f"])), names["refused"]

        assert await deploy("{'old': 1}")[0]() == {"old": 1}
        new, refused = deploy("{'new': 1}")
        refused.append(True)
        assert await new() == {"old": 1}
        refused.clear()
        assert await new() == {"new": 1}

    async def test_another_response_model_is_a_miss(self, new_guard, store, engine):
        for fields in (["name", "secret"], ["name"]):
            app, guard = FastAPI(), new_guard(engine, **store)
            app.add_middleware(GuardMiddleware, guard=guard)
            model = create_model("Out", **dict.fromkeys(fields, (str, ...)))
            page = guard.protect(cache=Public(60))(lambda: {"name": "a", "secret": "b"})
            app.get("/", response_model=model)(page)
            async with client(app) as http:
                guard.controls.degrade("/")
                assert (await http.get("/")).status_code == 503
                guard.controls.restore("/")
                assert list((await http.get("/")).json()) == fields
            guard.close()
