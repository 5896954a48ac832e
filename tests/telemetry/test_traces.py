"""What a request's span says."""

import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider

from dbguard import Public
from tests.database.servers.test_cancels import cancelled
from tests.database.servers.test_deadlines import endless
from tests.support import until, waiting


@pytest.fixture
def traced(shop):
    """Gets a page, and returns the attributes of a span that a middleware has made."""
    tracer, spans = TracerProvider().get_tracer("shop"), []

    def tracing(app):
        async def call(*arguments):
            with tracer.start_as_current_span("request") as span:
                spans.append(span)
                await app(*arguments)

        return call

    async def get():
        await shop.get("/page")
        return {name.removeprefix("dbguard."): x for name, x in spans[-1].attributes.items()}

    shop.app.add_middleware(tracing)
    return get


async def test_a_request_that_waited(shop, traced, clock):
    shop.app.get("/page")(shop.query)
    assert await traced() == {"lane": "GET /page", "outcome": "served", "wait": 0}
    async with shop.exhausted():
        request = asyncio.create_task(traced())
        await until(lambda: waiting(shop.engine))
        clock.skip(0.1)
    assert (await request)["wait"] == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("known", [False, True], ids=["at its checkout", "at the door"])
@pytest.mark.parametrize("outcome", ["refused", "fallback"])
async def test_a_request_that_was_refused(shop, traced, known, outcome):
    shop.app.get("/page")(shop.query)
    shop.guard.protect("/page", **{"fallback": 0} if outcome == "fallback" else {})
    if known:
        await traced()
    async with shop.exhausted():
        found = await traced()
    assert (found["outcome"], found["reason"], found["wait"] > 0.09) == (outcome, "timeout", True)
    assert found["detail"].startswith("GET /page waited")


@pytest.mark.parametrize("kind", ["page", "function"])
async def test_a_stale_copy(shop, traced, clock, kind):
    if kind == "page":
        shop.app.get("/page")(shop.guard.protect(cache=Public(1))(shop.query))
    else:

        @shop.app.get("/page")
        async def page():
            return await price()

        @shop.guard.cached(1, stale=60)
        async def price() -> int:
            return await shop.query()

    await traced()
    clock.skip(2)
    async with shop.exhausted():
        found = await traced()
    assert (found["outcome"], found["reason"]) == ("stale", "timeout")


async def test_a_route_that_an_operator_has_degraded(shop, traced):
    shop.app.get("/page")(shop.query)
    await traced()
    shop.guard.controls.degrade("/page")
    found = await traced()
    assert (found["outcome"], "operator" in found["detail"]) == ("refused", True)


@pytest.mark.real_time
@pytest.mark.parametrize("reason", ["cancelled", "deadline"])
async def test_a_statement_that_was_stopped(shop, traced, reason):
    @shop.app.get("/page")
    @shop.guard.protect(deadline=0.05 if reason == "deadline" else None)
    async def page():
        async with shop.engine.connect() as connection:
            await connection.exec_driver_sql(f"{endless('aiosqlite')} /* aimed */")

    request = asyncio.create_task(traced())
    found = await (request if reason == "deadline" else cancelled(shop, request))
    assert found["reason"] == reason
