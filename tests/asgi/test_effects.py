"""A request that may have effects is refused before its handler or not at all."""

import asyncio
import contextlib

import pytest
from fastapi.responses import StreamingResponse
from sqlalchemy import exc
from starlette.concurrency import run_in_threadpool

from dbguard import Overloaded
from tests.asgi.conftest import INSERT, Guarded, how
from tests.support import ONE, until


async def leaving(app, path, gone):
    """A GET whose client disconnects once `gone` is set."""
    messages = [{"type": "http.request"}]

    async def receive():
        if messages:
            return messages.pop()
        await gone.wait()
        return {"type": "http.disconnect"}

    scope = {"type": "http", "method": "GET", "path": path, "headers": [], "query_string": b""}
    await app(scope, receive, asyncio.Queue().put)


@pytest.mark.slow
async def test_each_charged_card_has_its_order(site):
    charged = []

    @site.app.post("/orders")
    async def order():
        charged.append(1)
        async with site.connect() as run:
            await asyncio.sleep(0.3)  # They all wait for one row.
            await run(lambda connection: (connection.execute(INSERT), connection.commit()))

    await site.post("/orders")
    answers = [how(each) for each in await asyncio.gather(*map(site.post, ["/orders"] * 240))]
    assert set(answers) == {200, "refused"}
    assert answers.count(200) + 1 == len(charged) == site.orders()


@pytest.mark.parametrize("through", ["directly", "a cached function"])
@pytest.mark.parametrize("threat", ["client leaves", "protected", "protected, with a fallback"])
async def test_a_get_that_has_been_seen_to_write_keeps_its_write(site, threat, through):
    captured, go, gone = [], asyncio.Event(), asyncio.Event()

    @site.guard.cached(0.001)
    async def rate() -> int:
        return await site.query()

    @site.app.get("/capture")
    async def capture():
        captured.append(1)
        await go.wait()
        if through != "directly":
            await rate()
        await site.write()

    if threat != "client leaves":
        site.guard.protect("/capture", **({"fallback": 0} if "fallback" in threat else {}))
    go.set()
    await site.get("/capture")
    go.clear()
    request = asyncio.create_task(leaving(site.app, "/capture", gone))
    await until(lambda: len(captured) == 2)
    await asyncio.sleep(1)
    async with site.full(reserve=True):
        go.set()
        gone.set()
        late = asyncio.create_task(leaving(site.app, "/capture", gone))
        await asyncio.sleep(5)
    await asyncio.gather(request, late)
    assert len(captured) == site.orders() == 2


async def test_a_routes_first_write_counts_for_the_requests_that_have_started(site):
    captured = []

    @site.app.get("/capture")
    @site.guard.protect(fallback=0)
    async def capture():
        captured.append(1)
        await asyncio.sleep(0.01)
        async with site.connect() as run:
            await run(lambda connection: (connection.execute(INSERT), connection.commit()))
            await asyncio.sleep(0.5)

    await asyncio.gather(*map(site.get, ["/capture"] * 30))
    assert len(captured) == site.orders() > 4


async def test_a_get_that_writes_is_not_told_to_try_again_once_it_has_started(site):
    go = asyncio.Event()

    @site.app.get("/capture")
    async def capture(wait: bool = False):
        if wait:
            await go.wait()
        await site.write()

    await site.get("/capture")
    request = asyncio.create_task(site.get("/capture?wait=1"))
    await asyncio.sleep(1)
    async with site.full(reserve=True):
        go.set()
        assert how(await request) == 500


@pytest.mark.parametrize("seen", ["writing", "reading"])
async def test_a_forgotten_task_keeps_the_write_of_its_worker_thread(
    sync_engine, new_guard, tmp_path, seen
):
    site = Guarded(engine := sync_engine(), new_guard(engine), tmp_path / "shop.db")
    tasks = []

    def work(writes):
        with engine.begin() as connection:
            connection.execute(INSERT if writes else ONE)

    @site.app.get("/page")
    @site.guard.protect(fallback=[])
    async def page(writes: bool, after: float = 0):
        await asyncio.sleep(after)
        tasks.append(asyncio.create_task(run_in_threadpool(work, writes)))
        await asyncio.sleep(2)

    await site.get("/page", params={"writes": seen == "writing"})
    orders, request = site.orders(), asyncio.create_task(site.get("/page?writes=1&after=1"))
    await asyncio.sleep(0.5)
    async with site.full(reserve=True):
        assert how(await request) == 200
    await asyncio.gather(*tasks)
    assert site.orders() == orders + 1


@pytest.mark.parametrize("tier", ["critical", "protect"])
@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("retryable", [False, True])
async def test_a_retryable_route_is_refused_until_it_commits(site, tier, commits, retryable):
    started, go = asyncio.Event(), asyncio.Event()

    @site.app.post("/orders")
    @getattr(site.guard, tier)(retryable=retryable)
    async def order():
        if commits:
            await site.write()
        started.set()
        await go.wait()
        await site.write()

    request = asyncio.create_task(site.post("/orders"))
    await started.wait()
    await asyncio.sleep(1)
    async with site.full(reserve=True):
        go.set()
        response = await request
    expected = "refused" if retryable and not commits else 500
    assert (how(response), site.orders()) == (expected, commits)


@pytest.mark.parametrize("site", ["async"], indirect=True)
async def test_a_retryable_route_that_writes_is_still_refused_promptly(site, clock):
    @site.app.post("/orders")
    @site.guard.protect(retryable=True, wait=0.2)
    async def order(after: float = 0):
        await asyncio.sleep(after)
        await site.write()

    await site.post("/orders")
    began, request = clock(), asyncio.create_task(site.post("/orders?after=1"))
    await asyncio.sleep(0.5)
    async with site.full(reserve=True):
        assert (how(await request), clock() - began < 2) == ("refused", True)


@pytest.mark.parametrize("tier", ["critical", "protect"])
def test_retryable_is_true_or_false(new_guard, tier):
    with pytest.raises(TypeError, match="retryable must be True or False, not 'no'"):
        getattr(new_guard(), tier)("/orders", retryable="no")


@pytest.mark.parametrize("seen", [False, True], ids=["first requests", "later requests"])
@pytest.mark.parametrize("middleware", [False, True])
async def test_a_stream_is_refused_at_the_door_or_sent_whole(site, seen, middleware):
    async def rows():
        async with site.connect():
            await asyncio.sleep(0.5)
            yield "whole"

    if middleware:
        site.app.middleware("http")(lambda request, call_next: call_next(request))
    site.app.get("/export")(site.guard.protect(limit=4)(lambda: StreamingResponse(rows())))
    if seen:
        await site.get("/export")
    answers = await asyncio.gather(*map(site.get, ["/export"] * 30))
    assert {each.text for each in answers if how(each) != "refused"} == {"whole"}


@pytest.mark.parametrize("within", ["request", "lane"])
async def test_a_commit_on_a_raw_connection_is_never_followed_by_try_again(
    sync_engine, new_guard, tmp_path, within
):
    site = Guarded(engine := sync_engine(), new_guard(engine), tmp_path / "shop.db")

    def work():
        with contextlib.closing(engine.raw_connection()) as raw:
            raw.cursor().execute(INSERT.text)
            raw.commit()
        raise Overloaded(reason="timeout")

    site.app.get("/page")(site.guard.protect(fallback=[])(work))
    if within == "request":
        assert how(await site.get("/page")) == 500
    else:
        with pytest.raises(exc.TimeoutError) as raised:
            await asyncio.to_thread(site.guard.lane("work", "protected")(work))
        assert not isinstance(raised.value, Overloaded)
    assert site.orders() == 1
