"""Connections that are held for good: by listeners, by streams and by leaks."""

import asyncio
import contextlib

import pytest
from fastapi import WebSocket
from fastapi.responses import StreamingResponse

from tests.asgi.conftest import how


@pytest.fixture
async def hold(site):
    """Keeps a connection until the test is over. `hold.start` runs coroutines for as long."""
    tasks = []

    async def hold():
        async with site.connect():
            await over.wait()

    over, hold.start = asyncio.Event(), lambda *work: tasks.extend(map(asyncio.create_task, work))
    yield hold
    over.set()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
async def leak(site):
    async with contextlib.AsyncExitStack() as leaked:

        async def leak():
            await leaked.enter_async_context(site.connect())

        yield leak


async def test_listeners_do_not_keep_reports_or_background_work_from_running(site, hold):
    @site.app.get("/report")
    async def report():
        async with site.connect():
            await asyncio.sleep(1)

    hold.start(hold(), hold(), hold())
    await asyncio.sleep(30)
    async with asyncio.timeout(8):
        assert [how(await site.get("/report")) for _ in range(3)] == [200] * 3
        await report()


@pytest.mark.parametrize("path", ["/events", "/leak"])
async def test_streams_and_leaks_are_never_lent_the_reserve(site, hold, leak, path):
    async def stream():
        await hold()
        yield ""

    site.app.get("/events")(lambda: StreamingResponse(stream()))
    site.app.get("/leak")(leak)
    site.app.post("/orders")(site.guard.critical()(site.write))
    for _ in range(15):
        hold.start(site.get(path))
        await asyncio.sleep(2)
    async with asyncio.timeout(0.25):
        assert how(await site.post("/orders")) == 200
    holders = site.guard.snapshot().holders
    assert {holder.lane for holder in holders} == {f"GET {path}"}
    await asyncio.sleep(15)  # Those that still wait would leak once the test has ended.


@pytest.mark.parametrize("second", ["another route", "websockets that leak"])
async def test_a_quick_route_is_served_while_two_others_keep_connections(site, hold, leak, second):
    site.app.get("/chat")(hold), site.app.get("/agent")(hold), site.app.get("/quick")(site.query)
    socket = {"type": "websocket", "path": "/socket", "headers": [], "query_string": b""}

    @site.app.websocket("/socket")
    async def chat(socket: WebSocket):
        await leak()

    def connect():
        if second == "another route":
            return site.get("/agent")
        return site.app(dict(socket), asyncio.Queue().get, asyncio.Queue().put)

    for start in [lambda: site.get("/chat")] * 2 + [connect] * 6:
        for _ in range(10):
            async with asyncio.timeout(0.25):
                assert how(await site.get("/quick")) == 200
            await asyncio.sleep(0.1)
        hold.start(start())
    await asyncio.sleep(15)
