"""Sync endpoints, and the thread pool that they share."""

import asyncio
import threading
from typing import Annotated

import pytest
from anyio import to_thread
from fastapi import BackgroundTasks, Depends
from pydantic import BaseModel
from sqlalchemy.orm import Session

from tests.support import ONE, Shop, held, until, waiting


class Count(BaseModel):
    n: int


@pytest.fixture
async def shop(sync_engine, new_guard, registry):
    engine = sync_engine(5)
    shop = Shop(engine, new_guard(engine), registry)

    def session():
        with Session(engine) as db:
            yield db

    shop.Db = Annotated[Session, Depends(session)]
    shop.finish = threading.Event()

    @shop.app.post("/orders")
    @shop.guard.critical()
    def order(db: shop.Db) -> Count:
        return Count(n=db.scalar(ONE))

    def hold():
        with engine.connect():
            assert shop.finish.wait(60)

    shop.hold = hold
    yield shop
    shop.finish.set()
    await shop.close()


@pytest.mark.parametrize("habit", ["lazy", "eager", "commit and refresh", "two connections"])
@pytest.mark.slow
async def test_the_thread_pool_does_not_deadlock_against_the_connection_pool(shop, habit):
    def authenticate(db: shop.Db):
        if habit == "eager":
            db.connection()

    @shop.app.get("/page", dependencies=[Depends(authenticate)])
    def page(db: shop.Db) -> Count:
        db.scalar(ONE)
        if habit == "commit and refresh":
            db.commit()
        if habit == "two connections":
            with shop.engine.connect() as second:
                second.scalar(ONE)
        return Count(n=db.scalar(ONE))

    responses = await asyncio.gather(*(shop.get("/page") for _ in range(200)))
    assert [response.status_code for response in responses] == [200] * 200


async def test_a_crowd_queues_on_the_loop(shop):
    shop.app.get("/slow")(shop.guard.protect(wait=60)(shop.hold))
    shop.app.get("/health")(lambda: "ok")
    crowd = [asyncio.create_task(shop.get("/slow")) for _ in range(200)]
    labels = {"guard": "default", "engine": "shop.db", "lane": "GET /slow"}
    queue = "dbguard_connections_waiting", labels
    await until(lambda: shop.registry.get_sample_value(*queue) == 200 - held(shop.engine))
    assert to_thread.current_default_thread_limiter().borrowed_tokens < 40
    assert (await shop.post("/orders")).json() == {"n": 1}
    assert (await shop.get("/health")).json() == "ok"
    for request in crowd[100:]:
        request.cancel()
    shop.finish.set()
    assert {(await request).status_code for request in crowd[:100]} == {200}


async def test_a_route_without_a_database_is_not_held_to_a_batch(shop):
    together = threading.Barrier(35)
    shop.app.get("/call")(lambda: together.wait(30))
    responses = await asyncio.gather(*(shop.get("/call") for _ in range(35)))
    assert {response.json() for response in responses} == set(range(35))


async def test_piled_up_background_tasks_leave_threads_for_orders(shop):
    @shop.app.post("/signup")
    async def signup(background: BackgroundTasks):
        background.add_task(shop.hold)

    pile = [asyncio.create_task(shop.post("/signup")) for _ in range(60)]
    await until(lambda: waiting(shop.engine) + held(shop.engine) == 60)
    pile += [asyncio.create_task(shop.post("/signup")) for _ in range(200)]
    assert (await shop.post("/orders")).json() == {"n": 1}
    assert to_thread.current_default_thread_limiter().borrowed_tokens < 100
    shop.finish.set()
    assert {(await request).status_code for request in pile} == {200}


async def test_a_sync_engine_never_blocks_the_loop(shop):
    finish = asyncio.Event()

    @shop.app.get("/page")
    async def page():
        with shop.engine.connect():
            await finish.wait()

    requests = [asyncio.create_task(shop.get("/page")) for _ in range(8)]
    await until(lambda: (held(shop.engine), waiting(shop.engine)) == (3, 5))
    finish.set()
    assert [(await request).status_code for request in requests] == [200] * 8
