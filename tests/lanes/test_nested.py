"""Lanes inside requests, loads, jobs and each other."""

import asyncio
import contextlib

import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Response
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from dbguard import Guard, Overloaded, Public, testing
from tests.asgi.conftest import how
from tests.lanes.conftest import holders, tiers
from tests.support import until


async def test_a_lane_without_a_tier_has_that_of_its_request(site):
    look_up = site.guard.lane("look-up")(site.query)
    for path in ("/orders", "/offers", "/plain"):
        site.app.get(path)(look_up)
    site.guard.critical("/orders")
    site.guard.protect("/offers", fallback=[])
    async with site.full():
        assert (await site.get("/orders")).json() == 1
        assert how(await site.get("/offers")) == "fallback"
    assert (await site.get("/plain")).json() == 1
    found = {tier for name, tier in tiers(site.guard) if name == "look-up"}
    assert found == {"critical", "protected", "normal"}


async def test_a_critical_lane_in_a_plain_request_has_the_reserve(site):
    site.app.post("/graphql")(site.guard.lane("order", "critical")(site.write))
    async with site.full():
        assert (await site.post("/graphql")).is_success
    assert site.orders() == 1


@pytest.mark.parametrize(("tier", "answer"), [(None, 1), ("normal", 1), ("protected", "busy")])
async def test_only_a_protected_lane_is_refused_in_an_unsafe_request(site, tier, answer):
    @site.app.post("/graphql")
    async def graphql():
        try:
            with testing.exhausted(site.guard):
                return await site.guard.lane("field", tier)(site.query)()
        except Overloaded:
            return "busy"

    response = await site.post("/graphql")
    assert (response.json(), how(response)) == (answer, 200)


@pytest.mark.parametrize(
    ("method", "tier", "answer"), [("POST", "protected", "busy"), ("GET", "background", 1)]
)
async def test_whether_it_may_be_refused_comes_from_the_nearest_tier(site, method, tier, answer):
    @site.app.api_route("/field", methods=[method])
    async def field():
        with contextlib.suppress(Overloaded), testing.exhausted(site.guard):
            async with site.guard.lane("outer", tier), site.guard.lane("inner", "normal"):
                return await site.query()
        return "busy"

    assert (await site.http.request(method, "/field")).json() == answer


async def test_a_mounted_apps_500_for_a_refusal_becomes_a_503(site):
    api = FastAPI()
    api.get("/flows")(site.guard.lane("flows")(site.query))
    api.exception_handler(Exception)(lambda request, error: Response("oops", 500))
    site.app.mount("/api", api)
    with testing.exhausted(site.guard):
        assert (await site.get("/api/flows")).status_code == 503


async def test_no_lane_is_refused_once_its_request_has_written(site):
    @site.app.get("/visit")
    async def visit():
        await site.guard.lane("count")(site.write)()
        with testing.exhausted(site.guard):
            return await site.guard.lane("page", "protected")(site.query)() + await site.query()

    assert (await site.get("/visit")).json() == 2


async def test_a_write_in_a_lane_keeps_its_request_from_being_told_to_try_again(site):
    @site.app.get("/visit")
    async def visit():
        await site.guard.lane("count", "background")(site.write)()
        raise Overloaded

    assert (await site.get("/visit")).status_code == 500


@pytest.mark.parametrize("tier", [None, "protected"])
@pytest.mark.parametrize("cause", ["exhausted", "degraded"])
async def test_a_refusal_that_is_swallowed_is_not_cached(site, tier, cause):
    query = site.guard.lane("stock", tier)(site.query)

    @site.app.get("/stock")
    @site.guard.protect(cache=Public(60))
    async def stock():
        with contextlib.suppress(Overloaded):
            return await query()

    guard = site.guard
    with testing.exhausted(guard) if cause == "exhausted" else testing.degraded(guard, "stock"):
        assert how(await site.get("/stock")) == "fallback"
    assert (await site.get("/stock")).json() == 1


async def test_an_entry_made_in_a_lane_gives_its_tags_to_the_page(site):
    @site.guard.cached(60, tags="orders")
    async def orders() -> int:
        return site.orders()

    site.app.get("/sales")(site.guard.lane("sales", "background")(orders))
    site.guard.protect("/sales", cache=Public(60))
    assert (await site.get("/sales")).json() == 0
    await site.write()
    await site.guard.ainvalidate("orders")
    assert (await site.get("/sales")).json() == 1


async def test_a_dependencys_lane_does_not_refuse_a_background_task(site):
    async def protected():
        async with site.guard.lane("page", "protected"):
            yield

    async def record():
        with testing.exhausted(site.guard):
            await site.write()

    @site.app.post("/visit", dependencies=[Depends(protected)])
    async def visit(tasks: BackgroundTasks):
        tasks.add_task(record)

    assert (await site.post("/visit")).is_success
    assert site.orders() == 1


async def test_a_task_that_outlives_its_request_keeps_its_name_but_not_the_reserve(site):
    go, tasks = asyncio.Event(), []

    @site.guard.lane("audit")
    async def audit():
        await go.wait()
        await site.write()

    @site.app.post("/orders")
    @site.guard.critical()
    async def order():
        tasks.append(asyncio.create_task(audit()))
        await asyncio.sleep(0)

    await site.post("/orders")
    async with site.full():
        go.set()
        await until(site.waiting)
    await tasks[0]
    assert (site.orders(), ("audit", "background") in tiers(site.guard)) == (1, True)


@pytest.mark.slow
async def test_a_connection_that_outlasts_its_lane_is_no_leak(site):
    done = asyncio.Event()

    @site.app.get("/chat")
    async def chat():
        async with contextlib.AsyncExitStack() as session:
            async with site.guard.lane("sign-in"):
                await session.enter_async_context(site.connect())
            await done.wait()

    requests = asyncio.gather(*(site.get("/chat") for _ in range(6)))
    await asyncio.sleep(3)
    await until(lambda: site.guard.snapshot().diagnosis.kind != "calm")
    found = site.guard.snapshot().diagnosis
    done.set()
    await requests
    assert found.kind == "idle"


async def test_a_job_stays_bound_inside_a_lane(site):
    @site.guard.job("nightly")
    async def nightly():
        async with site.guard.lane("part", "critical"):
            site.guard.controls.pause("nightly")
            await site.write()

    with pytest.raises(Overloaded, match="is paused"):
        await nightly()
    assert site.orders() == 0


async def test_a_sync_engine_on_the_loop_still_waits_inside_a_lane(sync_engine, new_guard):
    guard, done = new_guard(engine := sync_engine(2)), asyncio.Event()

    @guard.lane("outer")
    async def work(wait):
        with guard.lane("inner"), engine.connect():
            await wait()

    await work(lambda: asyncio.sleep(0))
    all_four = asyncio.gather(*(work(done.wait) for _ in range(4)))
    await asyncio.sleep(1)
    done.set()
    assert await all_four == [None] * 4


TIERS = st.sampled_from([None, "critical", "normal", "protected", "background"])
TREES = st.recursive(
    st.just([]),
    lambda inner: st.lists(
        st.tuples(st.sampled_from("abc"), TIERS, st.booleans(), inner), max_size=3
    ),
    max_leaves=8,
)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(TREES)
def test_a_checkout_is_in_the_innermost_lane_however_the_others_ended(sync_engine, tree):
    guard = Guard(engine := sync_engine(), registry=CollectorRegistry())

    def check(expected):
        with engine.connect():
            lanes = guard.snapshot().lanes
            assert [(lane.name, lane.tier) for lane in lanes if lane.held] == [expected]

    def walk(branches, outer):
        for name, tier, fails, inner in branches:
            own = (name, tier or (outer[1] if outer else "normal"))
            with contextlib.suppress(KeyError), guard.lane(name, tier):
                check(own)
                walk(inner, own)
                if fails:
                    raise KeyError
            check(outer or ("background", "background"))

    try:
        walk(tree, None)
        assert holders(guard) == []
    finally:
        guard.close()
