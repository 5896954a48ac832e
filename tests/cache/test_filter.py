"""`known_keys` and `exists=`."""

import asyncio
import contextlib
import threading
import uuid
from functools import partial

import pytest
import sqlalchemy as sa
from fastapi import HTTPException
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from starlette.concurrency import run_in_threadpool

from dbguard import Public
from dbguard._cache.filter.bloom import Bloom, hash_of
from tests.support import held, in_request, lifespan, until


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "filtered_products"
    id: Mapped[int] = mapped_column(primary_key=True)
    slug: Mapped[str] = mapped_column(sa.String(40), default="")
    code: Mapped[uuid.UUID] = mapped_column(default=uuid.uuid4)


IDS = sa.select(Product.id)


def doubts(keys, key):
    return keys._kept.doubt(key) is not None


def fill(engine, rows=100):
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    with engine.begin() as db:
        db.execute(sa.insert(Product), [{"id": n, "slug": f"Item-{n}"} for n in range(1, rows + 1)])
    return engine


@pytest.fixture
def other_program(sync_engine):
    return fill(sync_engine())


@given(st.lists(st.integers() | st.text()), st.integers(0, 100))
def test_a_key_that_was_added_is_never_absent(keys, room):
    bloom = Bloom.for_keys(room)
    bloom.add(map(hash_of, keys))
    assert all(hash_of(key) in bloom for key in keys)


def test_a_full_filter_lets_few_absent_keys_by():
    bloom = Bloom.for_keys(20_000)
    bloom.add(map(hash_of, range(20_000)))
    assert sum(hash_of(-n) in bloom for n in range(1, 50_001)) < 50_000 * 0.004


async def test_a_build_that_gets_no_thread_is_tried_again(other_program, new_guard, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    keys = new_guard(other_program).known_keys("products", IDS)
    with monkeypatch.context() as patched:
        patched.setattr(threading.Thread, "start", refuse)
        assert not keys.ready
    await until(lambda: keys.ready)


@pytest.fixture
def guard_options(store):
    return store


@pytest.fixture(params=["public", "uncached", "function", "sync function", "cached endpoint"])
async def catalogue(request, shop, other_program, sync_engine):
    shop.keys = keys = shop.guard.known_keys("products", IDS)
    shop.running = shop.most = 0

    @contextlib.contextmanager
    def counted():
        shop.running += 1
        shop.most = max(shop.most, shop.running)
        try:
            yield
        finally:
            shop.running -= 1

    async def find(product: int) -> int | None:
        async with shop.engine.connect() as db:
            with counted():
                return await db.scalar(IDS.where(Product.id == product))

    if request.param == "function":
        find = shop.guard.cached(60, exists=keys)(find)

    if request.param == "sync function":
        shop.guard.attach(blocking := sync_engine())

        @shop.guard.cached(60, exists=keys)
        def find_blocking(product: int) -> int | None:
            with blocking.connect() as db, counted():
                return db.scalar(IDS.where(Product.id == product))

        find = partial(run_in_threadpool, find_blocking)

    async def page(product: int) -> int:
        if (found := await find(product)) is None:
            raise HTTPException(404, f"No product {product}")
        return found

    if request.param == "cached endpoint":
        page = shop.guard.cached(60, exists={"product": keys})(page)
    elif "function" not in request.param:
        cache = Public(60) if request.param == "public" else None
        shop.guard.protect("/{product}", cache=cache, exists=keys)
    shop.app.get("/{product}")(page)
    async with lifespan(shop.app):
        await until(lambda: keys._kept.bloom)
        yield shop


async def flood(shop, ids):
    return await asyncio.gather(*(shop.get(f"/{n}") for n in ids))


@pytest.mark.slow
async def test_a_flood_of_absent_keys_takes_few_connections(catalogue):
    responses = await flood(catalogue, [n for n in range(1000, 1300) if doubts(catalogue.keys, n)])
    assert {response.status_code for response in responses} <= {404, 503}
    assert all(
        r.json() == {"detail": f"No product {r.url.path[1:]}"}
        for r in responses
        if r.status_code == 404
    )
    assert catalogue.most <= 2
    assert [(await catalogue.get(url)).json() for url in ("/7", "/007", "/+8")] == [7, 7, 8]
    assert (await catalogue.get("/seven")).status_code == 422


async def test_a_flood_gets_no_connection_while_there_is_no_room(shop, other_program):
    keys, loads = shop.guard.known_keys("products", IDS), []

    @shop.guard.cached(60, exists=keys, fallback=0)
    async def find(product: int) -> int:
        found = await shop.query()
        loads.append(product)
        return found

    await until(lambda: keys.ready)
    absent = [n for n in range(1000, 1020) if doubts(keys, n)]
    async with shop.exhausted():
        assert {await in_request(shop.guard, find)(n) for n in absent} == {0}
    assert not loads


def insert_unseen(engine, ids):
    """As another program would, of whose inserts no filter hears."""
    with engine.begin() as db:
        db.exec_driver_sql("INSERT INTO filtered_products VALUES (?, '', '')", [(n,) for n in ids])


@pytest.mark.slow
async def test_a_row_that_the_filter_lacks_is_never_missing(catalogue, other_program):
    insert_unseen(other_program, range(200, 400))
    assert [page.json() for page in await flood(catalogue, range(200, 215))] == [*range(200, 215)]
    for start in range(1000, 1060, 15):
        await flood(catalogue, range(start, start + 15))
    assert (await catalogue.get("/399")).json() == 399
    amid = await flood(catalogue, [*range(2000, 2100), 398, *range(2100, 2200)])
    assert amid[100].status_code in (200, 503)


@pytest.mark.parametrize(
    "insert",
    [
        lambda db: db.execute(sa.insert(Product).values(id=500)),
        lambda db: db.execute(Product.__table__.insert(), [{"id": 499}, {"id": 500}]),
        lambda db: db.execute(sa.insert(Product).values([{"id": 499}, {"id": 500}])),
        lambda db: db.execute(sa.update(Product).where(Product.id == 1).values(id=500)),
    ],
)
async def test_core_statements_feed_the_filter(sync_engine, other_program, new_guard, insert):
    keys = new_guard(engine := sync_engine()).known_keys("products", IDS)
    await until(lambda: keys.ready)
    assert doubts(keys, 500)
    with engine.begin() as db:
        insert(db)
    assert not doubts(keys, 500)


async def test_orm_writes_feed_every_workers_filter(sync_engine, other_program, new_guard, store):
    def worker(column):
        return new_guard(sync_engine(), **store).known_keys(column.key, sa.select(column))

    ids, slugs, codes = map(worker, (Product.id, Product.slug, Product.code))
    await until(lambda: ids.ready and slugs.ready and codes.ready)
    assert (doubts(ids, 101), doubts(slugs, " ITEM-1 "), doubts(slugs, "new")) == (
        True,
        False,
        True,
    )
    with Session(other_program) as db:
        db.add(Product(code=(code := uuid.uuid4())))
        db.get(Product, 1).slug = "new"
        db.commit()
    assert not any([doubts(ids, "0101"), doubts(slugs, "new"), doubts(codes, code.hex.upper())])
    if store:
        late = worker(Product.id)
        await until(lambda: late.ready)
        assert late._kept._pointer == ids._kept._pointer != b""  # It was copied, not built.
        assert (doubts(late, 101), doubts(late, 102)) == (False, True)
        ids.add(102)
        await until(lambda: not doubts(late, 102))


async def test_it_is_rebuilt_on_schedule_and_never_half_built(
    other_program, new_guard, store, clock, sync_engine
):
    guard = new_guard(**store)
    keys = guard.known_keys("products", IDS, every=60)
    assert not doubts(keys, 500)  # A missing filter says "maybe".
    guard.attach(sync_engine())
    await until(lambda: keys.ready and not keys._kept._renewing.locked())
    insert_unseen(other_program, range(101, 20_000))
    assert doubts(keys, 19_999)
    clock.skip(70)
    await until(lambda: doubts(keys, 1) or not doubts(keys, 19_999))
    assert not any(doubts(keys, n) for n in range(1, 20_000))


@pytest.mark.server
@pytest.mark.parametrize("loss", ["*", "*:bits:*"])
async def test_redis_may_lose_the_filter(other_program, new_guard, sync_engine, redis_server, loss):
    def worker():
        return new_guard(sync_engine(), redis=redis_server.url()).known_keys("products", IDS)

    old = worker()
    await until(lambda: old.ready and old._kept._pointer)
    redis_server.execute("DEL", *redis_server.execute("KEYS", loss))
    new = worker()
    await until(lambda: doubts(new, 7) or new.ready)
    assert [doubts(keys, n) for keys in (old, new) for n in (7, 500)] == [False, True] * 2


@pytest.mark.server
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg", "pymysql", "aiomysql"])
async def test_it_streams_from_every_server(request, sync_engine, async_engine, new_guard, driver):
    server = request.getfixturevalue("mariadb" if "mysql" in driver else "postgresql")
    setup = fill(sync_engine(url=server.url()), 2500)
    engine = (async_engine if driver[0] == "a" else sync_engine)(url=server.url(driver))
    keys = new_guard(engine).known_keys("products", IDS)
    await until(lambda: keys.ready)
    assert (doubts(keys, 2500), doubts(keys, 2501)) == (False, True)
    await until(lambda: not held(engine))
    Base.metadata.drop_all(setup)


async def test_a_build_that_fails_is_logged_once_and_retried(sync_engine, new_guard, clock, caplog):
    keys = new_guard(engine := sync_engine()).known_keys("products", IDS)
    await until(lambda: keys.ready or "could not be built" in caplog.text)
    fill(engine)
    await until(lambda: clock.skip(1) or keys.ready)
    assert caplog.text.count("could not be built") == 1


async def test_mistakes_are_named(shop):
    keys = shop.guard.known_keys("products", IDS)
    with pytest.raises(ValueError, match="taken by another filter"):
        shop.guard.known_keys("products", IDS)
    with pytest.raises(TypeError, match="must select one column"):
        shop.guard.known_keys("all", sa.select(Product))
    with pytest.raises(ValueError, match="exists names 'c', which is no parameter"):
        shop.guard.cached(60, exists={"c": keys})(lambda a, b: None)
    shop.app.get("/{a}/{b}")(shop.guard.protect(exists=keys)(lambda: None))
    with pytest.raises(ValueError, match=r"must say which parameter of GET /\{a\}/\{b\}"):
        await shop.get("/1/2")
