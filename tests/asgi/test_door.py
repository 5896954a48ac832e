"""A request waits and is refused before it starts, and a calm one costs next to nothing."""

import asyncio
import sys
from pathlib import Path

import anyio.to_thread
import pytest
from fastapi import Depends, Request

import dbguard
from dbguard._admission.gate import Gate
from tests.asgi.conftest import how
from tests.support import until


async def test_a_read_whose_sign_in_commits_gets_its_fallback_before_that(site):
    @site.app.get("/page", dependencies=[Depends(site.write)])
    @site.guard.protect(fallback=[])
    async def page():
        return await site.query()

    assert how(await site.get("/page")) == 200
    async with site.full():
        assert (how(await site.get("/page")), site.orders()) == ("fallback", 1)


async def test_a_request_that_may_need_no_connection_does_not_queue(site):
    @site.app.get("/page")
    async def page(query: bool):
        return query and await site.query()

    await site.get("/page?query=1"), await site.get("/page?query=0")
    async with site.full(), asyncio.timeout(0.05):
        assert (await site.get("/page?query=0")).json() is False


@pytest.mark.parametrize("pause", ["before", "between", "after"])
async def test_time_spent_elsewhere_keeps_no_connection_from_others(site, clock, pause):
    @site.app.post("/orders")
    async def order():
        for place in ("before", "between"):
            await asyncio.sleep(place == pause)
            await site.query()
        await asyncio.sleep(pause == "after")

    async def timed():
        began = clock()
        assert how(await site.post("/orders")) == 200
        return clock() - began

    requests = []
    for _ in range(300):  # Each takes a second, so a hundred are under way at once.
        requests.append(asyncio.create_task(timed()))
        await asyncio.sleep(0.01)
    assert max(await asyncio.gather(*requests)) < 1.25


async def test_a_started_request_goes_ahead_of_new_ones(site):
    served, go = [], asyncio.Event()

    @site.app.get("/page")
    async def page(name: str):
        if name == "started":
            await site.query()
            await go.wait()
        async with site.connect():
            served.append(name)
            await asyncio.sleep(0.01)

    started = asyncio.create_task(site.get("/page?name=started"))
    await asyncio.sleep(1)
    async with site.full():
        new = [asyncio.create_task(site.get("/page?name=new")) for _ in range(12)]
        await until(lambda: site.waiting() == 12)
        go.set()
        await until(lambda: site.waiting() == 13)
    await asyncio.gather(started, *new)
    assert served.index("started") < 4


async def test_the_app_reads_the_body_that_the_door_has_looked_at(site):
    @site.app.post("/orders")
    async def order(body: dict):
        await site.query()
        return body

    await site.post("/orders", json={})
    headers = {"content-type": "application/json"}
    bodies = ['{"item": 7}', f'{{"note": "{"x" * 5000}"}}', "{broken", "[" * 2000]
    async with site.full():
        posts = [site.post("/orders", content=body, headers=headers) for body in bodies]
        answers = asyncio.gather(*posts)
        await until(lambda: site.waiting() >= 2)
    small, large, *broken = await answers
    assert (small.json(), len(large.json()["note"])) == ({"item": 7}, 5000)
    assert {answer.status_code for answer in broken} <= {400, 422}


async def test_a_gate_whose_tick_fails_is_a_plain_pool(site, monkeypatch, caplog):
    site.app.get("/page")(site.query)
    site.app.post("/orders")(site.write)
    await site.get("/page")
    monkeypatch.setattr(Gate, "tick", lambda *_: 1 / 0)
    answers = await asyncio.gather(*(site.post("/orders") for _ in range(30)))
    assert (set(map(how, answers)), site.orders()) == ({200}, 30)
    async with site.full(reserve=True):
        assert how(await site.get("/page")) == "refused"
    assert caplog.text.count("its tick failed") == 1


async def test_thread_pools_and_the_loop_are_left_alone(site):
    run_sync, limiter = anyio.to_thread.run_sync, anyio.to_thread.current_default_thread_limiter()
    site.app.get("/page")(site.query)
    async with site.full():
        requests = asyncio.gather(*(site.get("/page") for _ in range(60)))
        await until(lambda: site.waiting() == 60)
        assert (limiter.total_tokens, limiter.borrowed_tokens < 10) == (40, True)
    await requests
    assert not hasattr(run_sync, "__wrapped__")
    assert "run_in_executor" not in vars(asyncio.get_running_loop())


async def test_a_calm_request_makes_few_calls_at_the_gate(shop, clock):
    shop.app.get("/page")(shop.query)
    for _ in range(3):
        await shop.get("/page")
    clock.stop()
    await shop.get("/page")
    folder, calls = str(Path(dbguard.__file__).parent / "_admission"), []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(count)
    try:
        await shop.get("/page")
    finally:
        sys.setprofile(None)
    assert 0 < len(calls) <= 14, calls


async def beside_a_slow_route(site, clock, seconds, *, slow_from, **options):
    """Posts 100 times to two routes, of which one turns slow. Returns the other one's times."""

    async def timed(path):
        began = clock()
        await site.post(path, **options)
        return clock() - began

    slow, quick = [], []
    for number in range(100):
        seconds["/slow"] = 0.03 if number < slow_from else 1.0
        slow.append(asyncio.create_task(timed("/slow")))
        quick.append(asyncio.create_task(timed("/quick")))
        await asyncio.sleep(0.1)
    await asyncio.gather(*slow)
    return await asyncio.gather(*quick)


@pytest.mark.parametrize("body_is_read", ["first", "never"])
async def test_a_field_that_all_writes_share_is_not_blamed_for_one_slow_route(
    site, clock, body_is_read
):
    seconds = {"/slow": 0.03, "/quick": 0.03}

    async def write(request: Request):
        if body_is_read == "first":
            await request.json()
        async with site.connect():
            await asyncio.sleep(seconds[request.url.path])

    site.app.post("/slow")(write), site.app.post("/quick")(write)
    quick = await beside_a_slow_route(site, clock, seconds, slow_from=40, json={"currency": "EUR"})
    assert max(quick[60:]) < 0.3


@pytest.mark.parametrize("sign_in", ["middleware", "endpoint"])
async def test_a_quick_checkout_does_not_hide_that_its_request_is_slow(site, clock, sign_in):
    seconds = {"/slow": 0.03, "/quick": 0.03}

    async def page(request: Request):
        if sign_in == "endpoint":
            await site.query()
        async with site.connect():
            await asyncio.sleep(seconds[request.url.path])
        await site.query()

    async def signed_in(request, call_next):
        await site.query()
        return await call_next(request)

    site.app.post("/slow")(page), site.app.post("/quick")(page)
    if sign_in == "middleware":
        site.app.middleware("http")(signed_in)
    quick = await beside_a_slow_route(site, clock, seconds, slow_from=30)
    assert max(quick[60:]) < 0.3
