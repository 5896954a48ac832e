"""A cached function's results behave like its own, in and around transactions."""

import pytest
import sqlalchemy as sa
import sqlmodel
from fastapi import FastAPI
from pydantic import BaseModel, create_model
from sqlalchemy.orm import Session

from dbguard import GuardMiddleware, Overloaded, Public, testing
from tests.cache.test_filter import IDS, Product, fill
from tests.support import client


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


async def test_an_endpoints_row_is_cached_as_its_response_model(guard, engine):
    app, loads = FastAPI(), []
    app.add_middleware(GuardMiddleware, guard=guard)

    @app.get("/", response_model=ProductOut)
    @guard.cached(60)
    def product():
        loads.append(1)
        with Session(engine) as db:
            return db.get(Product, 1)

    async with client(app) as http:
        assert [(await http.get("/")).json() for _ in range(3)] == [{"slug": "Item-1"}] * 3
    assert len(loads) == 1
    assert isinstance(product(), Product)  # Called directly, it is still a row.


@pytest.mark.server
@pytest.mark.parametrize("store", ["redis"], indirect=True)
class TestDeploys:
    def test_other_code_makes_an_entry_stale(self, new_guard, store):
        def deploy(source):
            names = {"__name__": "shop", "refused": [], "Overloaded": Overloaded}
            exec(f"def f():\n if refused: raise Overloaded\n return {source}", names)
            guard = new_guard(**store)
            return guard.cached(60)(names["f"]), names["refused"], guard

        assert deploy("{'old': 1}")[0]() == {"old": 1}
        new, refused, guard = deploy("{'new': 1}")
        refused.append(True)
        assert new() == {"old": 1}
        refused.clear()
        testing.advance(guard, 2)  # Just after a refusal, nobody waits for a load.
        assert new() == {"new": 1}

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
