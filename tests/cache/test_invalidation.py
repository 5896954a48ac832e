"""An invalidation takes effect at the real commit, in enclosing entries, and in every worker."""

import asyncio
import contextlib
import enum
import functools
import itertools
import operator
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import sqlalchemy as sa
from fastapi import FastAPI
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from dbguard import GuardMiddleware, Public
from tests.cache.test_filter import Product, fill
from tests.ports import free_port
from tests.support import client, lifespan, until

STOCK = sa.text("SELECT n FROM stock")
SELL = sa.text("UPDATE stock SET n = n - 1")


@pytest.fixture
def worker(sync_engine, new_guard, store):
    with sync_engine().begin() as db:
        db.exec_driver_sql("CREATE TABLE stock AS SELECT 10 AS n")

    def new(**options):
        guard = new_guard(engine := sync_engine(), **store | options)

        @guard.cached(60, tags="stock")
        def stock() -> int:
            with engine.connect() as db:
                return db.scalar(STOCK)

        stock.guard, stock.engine = guard, engine
        return stock

    return new


def elsewhere(function):
    with ThreadPoolExecutor() as other:
        return other.submit(function).result()


def after_the_commit(stock):
    with Session(stock.engine) as db:
        db.execute(SELL)
        db.commit()
        stock.guard.invalidate_on_commit(db, "stock")


def last_of_very_many(stock):
    with stock.engine.begin() as db:
        db.execute(SELL)
        stock.guard.invalidate(*(f"item:{number}" for number in range(10_001)))
        stock.guard.invalidate("stock")
        assert elsewhere(stock) == 10


def before_the_commit(stock):
    with stock.engine.begin() as db:
        db.execute(SELL)
        stock.guard.invalidate("stock")
        assert elsewhere(stock) == 10


def before_the_write(stock):
    stock.guard.invalidate("stock")
    assert elsewhere(stock) == 10
    with stock.engine.begin() as db:
        db.execute(SELL)


def under_autocommit(stock):
    with Session(stock.engine.execution_options(isolation_level="AUTOCOMMIT")) as db:
        stock.guard.invalidate_on_commit(db, "stock")
        assert elsewhere(stock) == 10
        db.execute(SELL)


def in_an_outer_transaction(stock):
    with stock.engine.begin() as outer, Session(outer) as db:
        db.execute(SELL)
        stock.guard.invalidate_on_commit(db, "stock")
        db.commit()
        assert elsewhere(stock) == 10


def left_to_an_outer_transaction(stock):
    with stock.engine.begin() as outer, Session(outer) as db:
        db.execute(SELL)
        stock.guard.invalidate_on_commit(db, "stock")


@pytest.mark.parametrize(
    "sell",
    [
        after_the_commit,
        before_the_commit,
        last_of_very_many,
        before_the_write,
        under_autocommit,
        in_an_outer_transaction,
        left_to_an_outer_transaction,
    ],
)
def test_it_takes_effect_at_the_real_commit(worker, sell):
    stock = worker()
    assert stock() == 10
    sell(stock)
    assert elsewhere(stock) == 9


@pytest.mark.parametrize("tagged", ["itself", "what it calls"])
@pytest.mark.parametrize("writer", ["this worker", "another"])
async def test_a_later_caller_gets_nothing_of_an_older_load(new_guard, store, tagged, writer):
    guard, other, stock, go = new_guard(**store), new_guard(**store), [10], asyncio.Event()
    take, has_read = functools.partial(operator.getitem, stock, 0), asyncio.Event()

    @guard.cached(60, tags="stock")
    async def inner() -> int:
        return take()

    @guard.cached(60, tags=["stock"] if tagged == "itself" else [])
    async def outer() -> int:
        found = await inner()
        has_read.set()
        await go.wait()
        return found

    early = asyncio.create_task(outer())
    await has_read.wait()
    stock[0] = 9
    await (guard if writer == "this worker" else other).ainvalidate("stock")
    late = asyncio.create_task(outer())
    await asyncio.sleep(0.01)
    go.set()
    assert await asyncio.gather(early, late) == [10, 9]


def test_a_row_that_a_session_has_held_since_before_is_not_stored(sync_engine, new_guard, store):
    guard = new_guard(engine := fill(sync_engine(), 1), **store)
    slug = guard.cached(60, tags="slug")(lambda db: db.get(Product, 1).slug)
    with Session(engine, expire_on_commit=False) as early, Session(engine) as late:
        held = early.get(Product, 1)
        early.commit()
        late.get(Product, 1).slug = "new"
        guard.invalidate_on_commit(late, "slug")
        late.commit()
        assert (slug(early), slug(late)) == (held.slug, "new")


@pytest.mark.parametrize("tag", ["size:s", "size:Size.SMALL"])
def test_an_enum_in_a_tag(new_guard, tag):
    guard, size, loads = new_guard(), enum.Enum("Size", {"SMALL": "s"}).SMALL, itertools.count()
    version = guard.cached(60, tags="size:{size}")(lambda size: next(loads))
    assert version(size) == version(size)
    guard.invalidate(tag)
    assert version(size) == 1


@pytest.mark.parametrize("inner_is_warm", [False, True])
async def test_enclosing_entries_inherit_tags(new_guard, store, style, inner_is_warm):
    version = itertools.count(1)

    def worker():
        guard = new_guard(**store)
        inner = guard.cached(60, tags="a")(lambda: next(version))
        middle = guard.cached(60)(lambda: inner() * 10)
        assert not inner_is_warm or inner()
        return guard, style.cached(guard, lambda: middle() * 10)

    guard, outer = worker()
    assert [await outer(), await outer()] == [100, 100]
    if store:
        _, outer = worker()
        assert await outer() == 100
    await guard.ainvalidate("a")
    assert await outer() == 200


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_every_worker_has_it_before_the_response(worker, kind):
    writer, reader, app = worker(), worker(), FastAPI()
    app.add_middleware(GuardMiddleware, guard=writer.guard)

    def sell():
        with Session(writer.engine) as db, db.begin():
            db.execute(SELL)
            writer.guard.invalidate_on_commit(db, "stock")

    async def on_the_loop():
        sell()

    app.post("/")(sell if kind == "sync" else on_the_loop)
    other = FastAPI()
    other.add_middleware(GuardMiddleware, guard=reader.guard)
    async with lifespan(app), lifespan(other), client(app) as http:
        for left in range(9, -30, -1):
            await http.post("/")
            assert reader() == left


async def test_a_write_to_a_cached_url_invalidates_its_page(shop):
    versions = itertools.count(1)
    shop.app.get("/{n}")(shop.guard.protect(cache=Public(60))(lambda: next(versions)))
    shop.app.put("/{n}")(lambda ok: None)

    async def pages():
        return [(await shop.get(url)).json() for url in ("/a", "/a?x=1", "/b")]

    assert await pages() == [1, 2, 3]
    assert (await shop.client.put("/a")).status_code == 422
    assert await pages() == [1, 2, 3]
    await shop.client.put("/a?ok=1")
    assert await pages() == [4, 5, 3]


SCRIPT = """
import sys, dbguard, sqlalchemy
guard = dbguard.Guard(sqlalchemy.create_engine(sys.argv[1]), redis=sys.argv[2] or None)
guard.controls.set_mode("enforce")
guard.invalidate("stock")
"""


def script(stock, redis=""):
    command = [sys.executable, "-c", SCRIPT, str(stock.engine.url), redis]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.real_time
def test_it_and_controls_reach_other_processes(worker, store):
    stock = worker()
    assert stock() == 10
    with stock.engine.begin() as db:
        db.execute(SELL)
    assert script(stock, store.get("redis", "")).returncode == 0
    assert (stock(), stock.guard.snapshot().controls) == (9, ["mode enforce"])


local = pytest.mark.parametrize("store", ["local"], indirect=True)


@local
@pytest.mark.real_time
def test_a_script_fails_while_redis_is_down(worker):
    ended = script(worker(), f"redis://127.0.0.1:{free_port()}")
    assert (ended.returncode, "ConnectionError" in ended.stderr) == (1, True)


@local
@pytest.mark.real_time
def test_a_script_without_an_engine_fails(worker):
    stock = worker()
    assert stock() == 10
    command = [sys.executable, "-c", "import dbguard; dbguard.Guard().invalidate('stock')"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "pass the app's engine" in ended.stderr) == (1, True)


@local
@pytest.mark.parametrize("way", ["commit", "block", "afterwards", "async"])
async def test_a_scripts_commit_stands_and_raises_while_redis_is_frozen(
    worker, redis_server, async_engine, way
):
    stock = worker(redis=redis_server.url())
    assert stock() == 10
    redis_server.freeze()

    async def sell():
        if way == "async":
            async with AsyncSession(async_engine()) as db, db.begin():
                await db.execute(SELL)
                stock.guard.invalidate_on_commit(db, "stock")
        elif way == "afterwards":
            after_the_commit(stock)
        else:
            with session.begin() if way == "block" else contextlib.nullcontext():
                session.execute(SELL)
                stock.guard.invalidate_on_commit(session, "stock")
                way == "commit" and session.commit()

    with Session(stock.engine) as session:
        with pytest.raises(ConnectionError, match="no worker has heard"):
            await sell()
        assert session.scalar(STOCK) == 9
    redis_server.thaw()


@local
@pytest.mark.parametrize("served_by", ["the middleware", "a lane"])
async def test_a_request_succeeds_and_is_heeded_while_redis_is_frozen(
    worker, redis_server, served_by
):
    writer, reader, app = (
        worker(redis=redis_server.url()),
        worker(redis=redis_server.url()),
        FastAPI(),
    )
    assert writer() == reader() == 10

    def sell():
        with Session(writer.engine) as db, db.begin():
            db.execute(SELL)
            writer.guard.invalidate_on_commit(db, "stock")

    if served_by == "a lane":
        sell = writer.guard.lane("orders")(sell)
    else:
        app.add_middleware(GuardMiddleware, guard=writer.guard)
    app.post("/")(sell)
    redis_server.freeze()
    async with client(app) as http:
        assert ((await http.post("/")).status_code, reader()) == (200, 9)
    writer.guard.close()  # It never gets to repeat the invalidation.
    redis_server.thaw()
    await until(lambda: reader.guard.snapshot().cache.redis == "up")
    assert reader() == worker(redis=redis_server.url())() == 9


@local
@pytest.mark.parametrize("with_the_app", [False, True])
@pytest.mark.parametrize("may_run_info", [False, True])
def test_a_redis_that_restarts_from_its_snapshot_revives_nothing(
    worker, redis_server, with_the_app, may_run_info
):
    def new_worker():
        redis_server.execute("ACL", "SETUSER", "shop", "on", ">pw", "~*", "+@all", rights)
        return worker(redis=f"redis://shop:pw@127.0.0.1:{redis_server.port}")

    rights = "+info" if may_run_info else "-info"
    stock = new_worker()
    assert stock() == 10
    redis_server.execute("SAVE")
    after_the_commit(stock)
    if with_the_app:
        stock.guard.close()
    redis_server.kill()
    redis_server.start()
    assert new_worker()() == 9
    assert with_the_app or stock() == 9


@local
def test_a_worker_that_has_missed_too_many_trusts_no_tagged_entry(worker):
    writer, reader = worker(), worker()
    assert reader() == 10
    with writer.engine.begin() as db:
        db.execute(SELL)
    writer.guard.invalidate("stock", *map(str, range(20_000)))
    assert reader() == 9


@local
def test_apps_of_one_host_share_nothing(worker, new_guard, sync_engine, tmp_path):
    production = worker().guard
    staging = new_guard(sync_engine(url=f"sqlite:///{tmp_path}/staging.db"))
    staging.controls.set_mode("off")
    assert [guard.snapshot().mode for guard in (production, worker().guard)] == ["enforce"] * 2


@local
@pytest.mark.parametrize(
    ("fault", "cure", "named"),
    [
        ("ACL SETUSER default -xread", "ACL SETUSER default +xread", "xread"),
        ("CONFIG SET maxclients 1", "CONFIG SET maxclients 100", "max number of clients"),
    ],
)
async def test_a_worker_that_cannot_hear_serves_nothing_old(
    worker, redis_server, caplog, monkeypatch, fault, cure, named
):
    monkeypatch.setattr("dbguard._shared.redis.address.ANSWERS_WITHIN", 2.0)
    caplog.set_level("INFO")
    writer, reader = worker(redis=redis_server.url()), worker(redis=redis_server.url())
    assert writer() == reader() == 10
    with contextlib.closing(redis.Redis.from_url(redis_server.url())) as admin:
        await until(lambda: sum(each["cmd"] == "xread" for each in admin.client_list()) == 2)
        admin.execute_command(*fault.split())
        for each in admin.client_list():
            if each["cmd"] == "xread":
                admin.client_kill_filter(_id=each["id"])
        await until(lambda: caplog.text.lower().count(named) >= 2)
        before_the_write(writer)
        await until(lambda: reader() == 9)
        admin.execute_command(*cure.split())
    await until(lambda: "hears invalidations again" in caplog.text)


async def test_a_second_database_on_one_redis_needs_a_name(
    new_guard, sync_engine, redis_server, tmp_path
):
    async def start(database, **options):
        app, engine = FastAPI(), sync_engine(url=f"sqlite:///{tmp_path}/{database}.db")
        guard = new_guard(engine, redis=redis_server.url(), **options)
        app.add_middleware(GuardMiddleware, guard=guard)
        async with lifespan(app):
            return await asyncio.to_thread(guard.cached(60)(lambda: engine.url.database))

    assert await start("production") == await start("production")
    with pytest.raises(ValueError, match=r"production\.db.*staging\.db.*name="):
        await start("staging")
    assert "staging" in await start("staging", name="staging")
