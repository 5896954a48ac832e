"""Who a request is from, and that one heavy caller does not hold up the others."""

import asyncio
import logging
from dataclasses import asdict

import pytest
from fastapi import Request
from prometheus_client import generate_latest

from dbguard import Guard
from tests.support import Shop, client, held, until, waiting

SECRET = "s3cr3t"


@pytest.fixture
async def open_search(async_engine, new_guard, registry):
    shops = []

    def new(**options):
        engine = async_engine(10)
        shops.append(shop := Shop(engine, new_guard(engine, **options), registry))

        @shop.app.get("/search")
        async def search(request: Request):
            async with engine.connect():
                await asyncio.sleep(float(request.headers.get("x-cost", 0.005)))

        return shop

    yield new
    for shop in shops:
        await shop.close()


async def longest_wait(shop, clock, heavy, innocent, seconds=2):
    """Of the innocent requests, while the heavy one asks for five times what the pool can do."""

    async def timed(options):
        began = clock()
        assert (await options.pop("http", shop.client).get("/search", **options)).status_code == 200
        return clock() - began

    slow, quick = [], []
    for n in range(seconds * 25):
        for _ in range(2):
            options = heavy(n)
            options["headers"] = {**options.get("headers", {}), "x-cost": "1"}
            slow.append(asyncio.create_task(timed(options)))
        quick.append(asyncio.create_task(timed(innocent(n))))
        await asyncio.sleep(0.04)
    assert waiting(shop.engine) > 20
    await asyncio.gather(*slow)
    return max(await asyncio.gather(*quick))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Authorization", "Bearer {}"),
        ("X-API-Key", "{}"),
        ("Cookie", "seen={n}; session={}"),
    ],
)
async def test_a_heavy_caller_is_known_by_its_credential(
    open_search, clock, registry, caplog, name, value
):
    caplog.set_level(logging.DEBUG, "dbguard")
    shop, seen = open_search(), []

    def heavy(n):
        seen.append(f"{asdict(shop.guard.snapshot())}" if n % 10 == 9 else "")
        return {"headers": {name: value.format(SECRET, n=n)}}

    innocent = lambda n: {"headers": {name: value.format(n, n=n)}}  # noqa: E731
    assert await longest_wait(shop, clock, heavy, innocent) < 0.1
    assert SECRET not in f"{seen} {caplog.text} {generate_latest(registry)}"


async def test_without_a_credential_it_is_known_by_its_address(open_search, clock):
    shop = open_search()
    one, other = (client(shop.app, client=(f"192.0.2.{n}", 1)) for n in (1, 2))
    assert await longest_wait(shop, clock, lambda _: {"http": one}, lambda _: {"http": other}) < 0.1


async def test_the_app_can_name_it(open_search, clock):
    shop = open_search(caller=lambda request: request.headers["x-tenant"])

    def sent_by(tenant):
        return lambda n: {"headers": {"x-tenant": tenant, "authorization": f"{tenant} {n}"}}

    assert await longest_wait(shop, clock, sent_by("large"), sent_by("small")) < 0.1


async def test_a_function_that_fails_leaves_it_to_the_default(open_search, clock, caplog):
    def caller(request):
        raise KeyError(request.headers["authorization"])

    shop = open_search(caller=caller)
    heavy = lambda _: {"headers": {"authorization": SECRET}}  # noqa: E731
    innocent = lambda n: {"headers": {"authorization": str(n)}}  # noqa: E731
    assert await longest_wait(shop, clock, heavy, innocent) < 0.1
    assert caplog.text.count("Guard(caller=)") == 1
    assert SECRET not in caplog.text


async def awaiting(_):
    pass


@pytest.mark.parametrize("caller", ["x-tenant", awaiting])
def test_anything_but_a_plain_function_is_refused(caller):
    with pytest.raises(TypeError, match="caller must be a plain"):
        Guard(caller=caller)


@pytest.mark.parametrize("token", [lambda _: "shared", str], ids=["one", "changing"])
async def test_tokens_that_say_nothing_leave_other_routes_served(open_search, clock, token):
    shop = open_search()
    shop.app.get("/cheap")(shop.query)
    headers = [{"authorization": token(n), "x-cost": "1"} for n in range(60)]
    flood = asyncio.gather(*(shop.get("/search", headers=each) for each in headers))
    await until(lambda: held(shop.engine) == 9)
    for n in range(40):
        await asyncio.sleep(0.05)
        began = clock()
        assert (await shop.get("/cheap", headers={"authorization": token(n)})).json() == 1
        assert clock() - began < 0.05
    assert {answer.status_code for answer in await flood} == {200}


async def test_observing_refuses_and_delays_nothing(open_search, registry):
    shop = open_search(mode="observe")
    shop.guard.protect("/search", fallback="fallback")
    flood = [shop.get("/search", headers={"x-cost": "1"}) for _ in range(40)]
    assert {answer.json() for answer in await asyncio.gather(*flood)} == {None}
    assert sum(lane.would_refuse for lane in shop.guard.snapshot().lanes)
