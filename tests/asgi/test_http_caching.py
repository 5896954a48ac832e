"""What RFC 9110 and RFC 9111 ask of a shared cache, and what a typical app gets from it."""

import asyncio
import contextvars
import itertools
import logging
import time
import tracemalloc
import uuid
from typing import Annotated

import pytest
import sentry_sdk
from fastapi import BackgroundTasks, Depends, Request, Response
from opentelemetry.sdk.trace import TracerProvider
from sentry_sdk.integrations.fastapi import FastApiIntegration
from sentry_sdk.integrations.sqlalchemy import SqlalchemyIntegration
from sentry_sdk.integrations.starlette import StarletteIntegration
from sqlalchemy.ext.asyncio import AsyncSession
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse

from dbguard import Public
from tests.asgi.conftest import how
from tests.support import ONE


def declare(shop, headers, **options):
    loads = itertools.count(1)

    @shop.app.api_route("/", methods=["GET", "HEAD"])
    @shop.guard.protect(cache=Public(60), **options)
    async def page():
        return Response(str(await shop.query() * next(loads)), headers=headers)


@pytest.mark.parametrize(
    ("control", "fresh_after_20_s", "in_overload"),
    [
        ("public, max-age=10", True, "stale"),
        ("Must-Revalidate", True, "refused"),
        ("max-age=10, proxy-revalidate", False, "refused"),
        ("s-maxage=10", False, "refused"),
        ("s-maxage=0", False, "refused"),
    ],
)
async def test_cache_control(shop, clock, control, fresh_after_20_s, in_overload):
    declare(shop, {"cache-control": control}, wait=0)
    await shop.get("/")
    clock.skip(20)
    assert ((await shop.get("/")).json() == 1) is fresh_after_20_s
    clock.skip(61)
    async with shop.exhausted():
        assert how(await shop.get("/")) == in_overload


@pytest.mark.parametrize(("day", "status"), [(1, 200), (2, 304), (3, 304), ("never", 200)])
async def test_if_modified_since(shop, day, status):
    declare(shop, {"last-modified": "Sat, 02 Jan 2027 00:00:00 GMT"})
    headers = {"if-modified-since": f"Sat, 0{day} Jan 2027 00:00:00 GMT"}
    assert [how(await shop.get("/", headers=headers)) for _ in range(2)] == [status] * 2
    assert how(await shop.get("/", headers=headers | {"if-none-match": '"other"'})) == 200


async def test_a_range_is_the_apps_to_answer(shop, tmp_path):
    (file := tmp_path / "file").write_text("0123456789")
    shop.app.get("/")(shop.guard.protect(cache=Public(60))(lambda: FileResponse(file)))
    for _ in range(2):
        assert (await shop.get("/")).text == "0123456789"
        part = await shop.get("/", headers={"range": "bytes=2-4"})
        assert (part.status_code, part.text) == (206, "234")


@pytest.mark.parametrize("options", [{}, {"fallback": [1]}, {"fallback": lambda request: [1]}])
async def test_a_degraded_head_has_no_body(shop, options):
    declare(shop, {}, wait=0, **options)
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "HEAD", "path": "/", "headers": [], "query_string": b""}
    async with shop.exhausted():
        await shop.app(scope, None, send)
    assert b"x-dbguard" in dict(sent[0]["headers"])
    assert [message["body"] for message in sent[1:]] == [b""]


async def test_a_huge_response_is_not_copied(shop):
    body = bytes(20 << 20)
    shop.app.get("/")(shop.guard.protect(cache=Public(60))(lambda: Response(body)))
    sent = []

    async def send(message):
        sent.append(message.get("body"))

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    tracemalloc.start()
    try:
        await shop.app(scope, None, send)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (sent[-1] is body, peak < len(body) / 2) == (True, True)


@pytest.mark.parametrize("ending", [307, 403, 500, 503, "cookie", "exception"])
async def test_a_load_that_cannot_be_shared_answers_its_own_caller(site, ending):
    @site.app.get("/")
    @site.guard.protect(cache=Public(60))
    async def page(tasks: BackgroundTasks):
        await site.write()
        if ending == "exception":
            raise LookupError
        tasks.add_task(site.write)
        return (
            Response(headers={"set-cookie": "a=1"})
            if ending == "cookie"
            else Response(None, ending)
        )

    statuses = [(await site.get("/")).status_code for _ in range(2)]
    assert statuses == [{"cookie": 200, "exception": 500}.get(ending, ending)] * 2
    await asyncio.sleep(1)
    assert site.orders() == (2 if ending == "exception" else 4)


@pytest.fixture
def sentry():
    class Nowhere(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            pass

    sentry_sdk.init(
        "http://key@127.0.0.1/1",
        transport=Nowhere,
        traces_sample_rate=1.0,
        auto_enabling_integrations=False,  # An old one does not fit the Strawberry that is here.
        integrations=[StarletteIntegration(), FastApiIntegration(), SqlalchemyIntegration()],
    )
    yield
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.mark.real_time
@pytest.mark.usefixtures("sentry")
async def test_a_typical_app_gets_hits(shop, caplog):
    app, loads = shop.app, []
    request_id, tracer = contextvars.ContextVar("request_id"), TracerProvider().get_tracer("shop")
    app.add_middleware(GZipMiddleware, minimum_size=1)
    app.add_middleware(CORSMiddleware, allow_origins=["http://a.test", "http://b.test"])

    @app.middleware("http")
    async def observe(request, call_next):
        request_id.set(uuid.uuid4().hex)
        request.state.request_id, request.state.began = request_id.get(), time.monotonic()
        with tracer.start_as_current_span("request"):
            response = await call_next(request)
        logging.getLogger("shop").info("%s %s", request.url, request.headers.get("user-agent"))
        response.headers["x-request-id"] = request_id.get()
        return response

    async def session():
        async with AsyncSession(shop.engine) as db:
            yield db

    @shop.guard.cached(60)
    async def price(db: AsyncSession, item: int) -> int:
        loads.append("price")
        return await db.scalar(ONE)

    @app.get("/page")
    @shop.guard.protect(cache=Public(60, per=None))
    async def page(db: Annotated[AsyncSession, Depends(session)], request: Request):
        logging.getLogger("shop").info("%s", request.state.request_id)
        loads.append("page")
        return await db.scalar(ONE)

    @app.get("/cart")
    async def cart(db: Annotated[AsyncSession, Depends(session)]):
        return await price(db, 7)

    ids = set()
    for n, path in itertools.product(range(10), ("/page", "/cart")):
        origin = f"http://{'ab'[n % 2]}.test"
        headers = {
            "origin": origin,
            "user-agent": f"browser {n}",
            "cookie": f"_ga=GA1.{n}; _fbp=fb.{n}",
            "traceparent": f"00-{uuid.uuid4().hex}-{n + 1:016x}-01",
        }
        response = await shop.get(path, headers=headers)
        assert (response.json(), response.headers["content-encoding"]) == (1, "gzip")
        assert response.headers["access-control-allow-origin"] == origin
        ids.add(response.headers["x-request-id"])
    assert (loads, len(ids), "not cached" in caplog.text) == (["page", "price"], 20, False)
