"""Several guards on one Redis, each standing for a worker."""

import asyncio
import itertools
import math
import multiprocessing
import os
import signal
import threading
import time

import pytest
from pydantic import BaseModel
from starlette.responses import Response

from dbguard import Guard, Overloaded, Public
from dbguard._core.tags import digest
from dbguard._shared.redis import store as shared
from dbguard._shared.redis.link import Link
from tests.support import Shop, in_request, loading, settled, until, waiters

pytestmark = [pytest.mark.server, pytest.mark.parametrize("store", ["redis"], indirect=True)]


@pytest.fixture
def fleet(new_guard, store, style):
    """Makes workers that each cache `body`, and call it within a request."""

    def new(size, body, engine=None, **options):
        guards = [new_guard(*([engine()] if engine else []), **store) for _ in range(size)]
        return guards, [in_request(guard, style.cached(guard, body, **options)) for guard in guards]

    return new


def keys(server, kind="*"):
    return server.execute("KEYS", f"*:1:{kind}")


async def test_a_crowd_on_four_workers_makes_one_load_and_few_calls(fleet, style, monkeypatch):
    calls, begin = [], shared.RedisStore.acquire
    monkeypatch.setattr(
        shared.RedisStore, "acquire", lambda *a, **k: calls.append(1) or begin(*a, **k)
    )
    guards, workers = fleet(4, lambda: os.urandom(8))
    style.go.clear()
    crowd = asyncio.gather(*(worker() for worker in workers for _ in range(70)))
    await until(lambda: sum(map(waiters, guards)) >= 280 - len(workers) and style.loads)
    style.go.set()
    assert len(set(await crowd)) == style.loads == 1
    assert len(calls) < 100


async def test_a_hit_is_one_plain_command_for_a_whole_crowd(new_guard, store, monkeypatch):
    async def load(n: int):
        return os.urandom(8)

    here, there = (new_guard(**store).cached(60, tags="n:{n}")(load) for _ in range(2))
    await there(0)
    value, sent, enqueue = await here(1), [], Link.enqueue
    monkeypatch.setattr(Link, "enqueue", lambda *a: sent.append(a[2:]) or enqueue(*a))
    assert set(await asyncio.gather(*(there(1) for _ in range(100)))) == {value}
    assert [each[0] for each in sent if "MGET" in each or "acquire" in each] == ["MGET"]


async def test_an_argument_that_changes_during_the_look_up_spoils_no_entry(new_guard, store):
    @new_guard(**store).cached(60)
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    call = asyncio.create_task(total(numbers := [1]))
    await asyncio.sleep(0)
    numbers.append(2)
    assert [await call, await total([1])] == [3, 1]


async def test_pages_from_redis_obey_their_tags_ahead_of_the_router(async_engine, new_guard, store):
    guards = [new_guard(engine := async_engine(), **store, cache_bytes=1) for _ in range(2)]
    here, there = shops = [Shop(engine, guard, None) for guard in guards]
    loads = itertools.count(1)
    for shop in shops:

        @shop.app.get("/items/{item}")
        async def page(item: int):
            return next(loads)

        shop.guard.protect("/items/{item}", cache=Public(60, tags="item:{item}"))
        await shop.get("/items/0")
    first = (await here.get("/items/007")).json()
    assert (await there.get("/items/007")).json() == first  # It learns where this path leads.
    routed = there.app.router.middleware_stack
    there.app.router.middleware_stack = None
    assert (await there.get("/items/007")).json() == first
    there.app.router.middleware_stack = routed
    await here.guard.ainvalidate("item:7")
    assert (await there.get("/items/007")).json() == first + 1
    assert (await there.get("/items/x")).status_code == 422


async def test_a_page_and_what_it_varies_by_reach_other_workers(async_engine, new_guard, store):
    shops = [Shop(engine := async_engine(), new_guard(engine, **store), None) for _ in range(2)]
    for number, shop in enumerate(shops):

        def page(request, number=number):
            body = f"{request.headers.get('x-size')} by {number}"
            return Response(body, headers={"vary": "X-Size"})

        shop.app.add_route("/", page)
        shop.guard.protect("/", cache=Public(60, per=None))
    first = await shops[0].get("/")
    assert (await shops[1].get("/", headers={"x-size": "big"})).text == "big by 1"
    second = await shops[1].get("/")
    assert (second.text, second.headers["etag"]) == ("None by 0", first.headers["etag"])
    assert second.headers["cache-status"].startswith("dbguard; hit")


async def test_a_new_worker_gets_the_stale_copy(fleet, clock):
    def page():
        if clock.skipped:
            raise Overloaded
        return "real"

    _, (old, new) = fleet(2, page, stale=7200, fallback="empty")
    await old()
    clock.skip(3600)
    assert await new() == "real"


async def test_names_keep_apps_apart(new_guard, store):
    names = ("shop", "blog", "shop")
    functions = [new_guard(name=name, **store).cached(60)(lambda: os.urandom(8)) for name in names]
    shop, blog, again = (function() for function in functions)
    assert shop == again != blog


async def test_a_limit_on_loads_holds_across_the_fleet(fleet, style, sync_engine, clock):
    guards, workers = fleet(4, lambda n: n, sync_engine, limit=(cap := 3), fallback=-1)
    style.go.clear()
    calls = [asyncio.create_task(workers[n % 4](n)) for n in range(80)]
    await until(lambda: sum(map(loading, guards)) == cap == style.loads)
    await until(lambda: sum(call.done() for call in calls) >= 80 - cap)
    assert style.loads == cap
    style.go.set()
    await settled(*guards)
    assert await workers[0](1000) == 1000


async def test_a_burst_of_quick_loads_drains_through_the_cap(fleet, clock):
    clock.stop()
    _, workers = fleet(3, lambda n: n, limit=2, fallback=-1)
    assert await asyncio.gather(*(workers[n % 3](n) for n in range(200))) == list(range(200))


async def test_loads_have_no_limit_by_default(fleet, style, sync_engine):
    _, (worker,) = fleet(1, lambda n: n, sync_engine)
    await worker(-1)
    style.go.clear()
    calls = asyncio.gather(*map(worker, range(40)))
    await until(lambda: style.loads == 41)
    style.go.set()
    assert await calls == list(range(40))


async def test_invalidation_reaches_other_workers_and_beats_their_loads(fleet, style):
    guards, (here, there) = fleet(2, lambda n: style.loads, tags="item:{n}")
    assert [await here(1), await there(1)] == [1, 1]
    style.go = held = threading.Event()
    loading = asyncio.create_task(there(2))
    await until(lambda: style.loads == 2)
    (fine := threading.Event()).set()
    style.go = fine
    await guards[0].ainvalidate("item:1", "item:2")
    await until(lambda: not guards[1]._components.cache.memory.has_tag(digest("item:1")))
    held.set()
    assert await loading == 2
    assert [await there(1), await here(2), await here(1), await there(2)] == [3, 4, 3, 4]


async def test_a_deploy_that_changes_the_type_makes_a_miss(new_guard, store):
    def deploy(fields):
        cart = type("Cart", (BaseModel,), {"__annotations__": dict.fromkeys(fields, int), "b": 0})
        cart.__doc__ = os.urandom(4).hex()

        def load():
            return cart(a=len(fields), b=int.from_bytes(os.urandom(4)))

        load.__annotations__["return"] = cart
        return new_guard(**store).cached(60)(load)().model_dump()

    before = deploy("ab")
    assert deploy("ab") == before
    assert deploy("b").keys() == {"b"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda server, key: server.execute("SET", key, "rubbish"),
        lambda server, key: server.execute("APPEND", key, b"\xc1") if b"entry" in key else None,
        lambda server, key: (server.execute("DEL", key), server.execute("SADD", key, "x")),
        lambda server, key: server.execute("DEL", key) if b":tag:" in key else None,
    ],
)
async def test_damaged_keys_make_a_miss_and_are_mended(fleet, style, shared_redis, damage):
    _, workers = fleet(3, lambda: style.loads, tags="a")
    await workers[0]()
    for key in keys(shared_redis):
        damage(shared_redis, key)
    assert [await workers[1](), await workers[2]()] == [2, 2]


@pytest.mark.parametrize(("stale", "kind"), [(3600, "expiring"), (math.inf, "forever")])
async def test_what_redis_holds_is_bounded_and_visible(
    new_guard, store, shared_redis, registry, stale, kind
):
    guard = new_guard(redis_bytes=200_000, **store)
    echo = guard.cached(60, stale=stale, tags="item:{n}")(lambda n: "x" * 1000 if n > 0 else None)
    for n in (*range(1, 500), *range(-500, 0)):
        echo(n)
        guard.invalidate(f"unused:{n}")
    labels = {"guard": "default", "kind": kind}
    await until(lambda: 80_000 < registry.get_sample_value("dbguard_redis_bytes", labels) < 100_000)
    lasting = [key for key in keys(shared_redis) if not 0 < shared_redis.execute("TTL", key) <= 5]
    assert 100 < len(lasting) < 130
    forever = [key for key in lasting if shared_redis.execute("TTL", key) == -1]
    assert any(not key.endswith((b"controls", b"server")) for key in forever) == (stale == math.inf)
    other = new_guard(**store).cached(60, tags="item:{n}")(echo.__wrapped__)
    other(499)
    labels = {"guard": "default-2", "function": f"{__name__}.{echo.__qualname__}", "outcome": "hit"}
    assert registry.get_sample_value("dbguard_calls_total", labels) == 1


def slow_in_child(guard):
    return guard.cached(60)(lambda: time.sleep(60) if os.environ.get("HOLDER") else "parent")


def hold_lease(url):
    os.environ["HOLDER"] = "1"
    slow_in_child(Guard(redis=url, per=None))()


async def test_a_lease_is_renewed_and_passes_on_when_its_holder_is_killed(
    new_guard, store, shared_redis
):
    holder = multiprocessing.get_context("spawn").Process(target=hold_lease, args=(store["redis"],))
    holder.start()
    try:
        await until(lambda: keys(shared_redis, "lease:*"))
        (lease,) = keys(shared_redis, "lease:*")
        call = asyncio.create_task(asyncio.to_thread(slow_in_child(new_guard(**store))))
        shared_redis.execute("PEXPIRE", lease, 1500)
        await until(lambda: shared_redis.execute("PTTL", lease) > 1500)
        assert not call.done()
    finally:
        os.kill(holder.pid, signal.SIGKILL)
        holder.join()
    assert shared_redis.execute("PTTL", lease) <= 3000
    assert await call == "parent"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_link(new_guard, store):
    pid = new_guard(**store).cached(60)(lambda n: os.getpid())
    pid(1)
    child = multiprocessing.get_context("fork").Process(target=pid, args=(2,))
    child.start()
    child.join(30)
    assert pid(2) == child.pid


async def test_a_new_script_shares_what_it_refreshes(new_guard, store):
    def worker():
        return (guard := new_guard(**store)), guard.cached(60, tags="a")(lambda: os.urandom(8))

    await worker()[0].ainvalidate("a")
    assert worker()[1].refresh() == worker()[1]()
