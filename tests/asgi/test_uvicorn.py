"""A guarded app under a real server."""

import asyncio
import gc
import os
import socket

import httpx
import pytest
import uvicorn
import websockets
from fastapi import WebSocket

from dbguard import Guard, Public
from dbguard._demo.server import DemoError, serve
from tests.support import Shop, gate_of, held, until

pytestmark = pytest.mark.server


@pytest.fixture(params=["on", "off"])
async def served(request, shop):
    @shop.app.websocket("/chat")
    @shop.app.websocket("/new")
    async def chat(connection: WebSocket):
        await connection.accept()
        async with shop.engine.connect():
            await connection.send_text("hello")
            await connection.receive()

    @shop.app.api_route("/plain", methods=["GET", "POST"])
    async def plain():
        return await shop.query()

    shop.app.get("/page")(shop.guard.protect(cache=Public(60))(shop.query))
    shop.app.get("/cheap")(shop.query)
    shop.app.post("/orders")(shop.guard.critical()(lambda: None))
    config = uvicorn.Config(shop.app, lifespan=request.param, log_config=None, root_path="/api")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        await serving


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("path", ["/plain", "/nowhere"])
async def test_a_request_leaves_nothing_for_the_garbage_collector(served, method, path):
    def contexts():
        return sum(type(each).__name__ == "HttpRequest" for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        async with httpx.AsyncClient(trust_env=False) as http:
            for _ in range(30):
                await http.request(method, f"http://{served}{path}")
            before = contexts()
            gc.collect()
            assert before - contexts() < 5  # Opening a connection leaves a cycle behind.
    finally:
        gc.enable()


async def test_websockets_that_hold_connections_are_capped(served, shop):
    chats = [await websockets.connect(f"ws://{served}/chat", proxy=None) for _ in range(3)]
    assert [await chat.recv() for chat in chats] == ["hello"] * 3
    assert (await shop.get("/cheap")).json() == 1
    # The bare pool would serve a fourth, so it gets the last shared connection in the end.
    chats.append(await websockets.connect(f"ws://{served}/chat", proxy=None))
    with pytest.raises(websockets.InvalidStatus) as denied:
        await websockets.connect(f"ws://{served}/chat", proxy=None)
    assert denied.value.response.status_code == 503
    # A route that is not yet known to need a connection has accepted before it is refused.
    gate_of(shop.engine).reserve_is_fixed = True
    async with shop.exhausted(), websockets.connect(f"ws://{served}/new", proxy=None) as new:
        with pytest.raises(websockets.ConnectionClosed) as closed:
            await new.recv()
    assert closed.value.rcvd.code == 1013
    await chats.pop().close()
    async with httpx.AsyncClient(trust_env=False) as http:
        for status in ("fwd=uri-miss", "hit"):
            assert status in (await http.get(f"http://{served}/page")).headers["cache-status"]
    assert [shop.requests(f"WS /{path}", "refused") for path in ("chat", "new")] == [1, 1]
    for chat in chats:
        await chat.close()
    await until(lambda: held(shop.engine) == 0)


def mistyped_app():
    shop = Shop(None, Guard(), None)
    shop.app.post("/orders")(lambda: None)
    shop.guard.critical(os.environ["PATTERN"])
    return shop.app


def test_a_mistyped_pattern_stops_the_server_from_starting():
    with (
        pytest.raises(DemoError, match="matches no route; the nearest is 'POST /orders'"),
        serve("tests.asgi.test_uvicorn:mistyped_app", {"PATTERN": "POST /order"}),
    ):
        pass
