"""`guard.cached`, on both stores, from threads and from tasks."""

import asyncio
import math
import threading
from typing import Annotated

import pytest
from fastapi import HTTPException
from pydantic import AfterValidator

from dbguard import Overloaded
from tests.support import settled, until, waiters


@pytest.fixture
def guard(new_guard, store):
    return new_guard(**store)


@pytest.fixture
def counter(guard, style):
    """Declares a function that returns how many loads there have been, or raises `error`."""

    def declare(**options):
        def version(n: int = 1) -> int:
            if declare.error:
                raise declare.error
            return style.loads

        return style.cached(guard, version, **options)

    declare.error = None
    return declare


async def test_fresh_until_the_ttl_however_the_arguments_are_passed(counter, clock):
    version = counter()
    assert [await version(), await version(1), await version(n=1), await version(2)] == [1, 1, 1, 2]
    clock.skip(61)
    assert await version() == 3


async def test_a_crowd_makes_one_load_even_if_its_starter_is_cancelled(counter, style, guard):
    version = counter(fallback=0)
    style.go.clear()
    starter = asyncio.create_task(version())
    await until(lambda: style.loads)
    crowd = [asyncio.create_task(version()) for _ in range(100)]
    await until(lambda: waiters(guard) == 101)
    starter.cancel()
    style.go.set()
    assert set(await asyncio.gather(*crowd)) == {1}
    assert style.loads == 1


async def test_a_hung_load_lets_callers_go_and_the_key_recovers(counter, style, guard, clock):
    version = counter(fallback=0)
    style.go = hung = threading.Event()
    call = asyncio.create_task(version())
    await until(lambda: style.loads)
    (fine := threading.Event()).set()
    style.go = fine
    clock.skip(31)
    assert await call == 0
    assert await version() == 2
    hung.set()
    await settled(guard)
    assert await version() == 2


async def test_none_is_cached_briefly(guard, style, clock):
    nothing = style.cached(guard, lambda: None)
    assert [await nothing(), await nothing(), style.loads] == [None, None, 1]
    clock.skip(6)
    assert [await nothing(), style.loads] == [None, 2]


async def test_a_404_is_cached_briefly_and_replaces_the_old_copy(counter, style, clock):
    version = counter()
    await version()
    clock.skip(61)
    counter.error = HTTPException(404, "gone", {"x-why": "sold"})
    for _ in range(2):
        with pytest.raises(HTTPException) as raised:
            await version()
        assert vars(raised.value) == vars(counter.error)
    assert style.loads == 2
    clock.skip(6)
    counter.error = Overloaded()
    with pytest.raises(Overloaded):
        await version()


async def test_a_403_is_never_covered_by_the_old_copy(counter, clock):
    version = counter()
    await version()
    clock.skip(61)
    counter.error = HTTPException(403)
    for _ in range(2):
        with pytest.raises(HTTPException):
            await version()


async def test_a_stale_copys_age_counts_from_its_creation(counter, clock, guard):
    version = counter(stale=100, fallback=0)
    await version()
    counter.error = Overloaded()
    for seconds, expected in ((61, 1), (20, 1), (20, 0)):
        clock.skip(seconds)
        assert await version() == expected


async def test_a_copy_may_last_for_ever(counter, clock):
    version = counter(stale=math.inf)
    await version()
    clock.skip(1e8)
    counter.error = Overloaded()
    assert await version() == 1


async def test_a_bug_reaches_the_caller_and_removes_the_copy(counter, clock, caplog):
    version = counter(fallback=0)
    await version(1)
    clock.skip(61)
    counter.error = KeyError("secret")
    for n in (1, 1, 2):
        with pytest.raises(KeyError):
            await version(n)
    counter.error = Overloaded()
    assert await version(1) == 0
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("fallback", "expected"), [([], []), (None, None), (list, []), (lambda n: [n], [7])]
)
async def test_fallbacks(counter, fallback, expected):
    version = counter(fallback=fallback)
    counter.error = Overloaded()
    if (first := await version(7)) is not None:
        first.append("changed")
    assert await version(7) == expected


async def test_a_hot_key_is_refreshed_before_it_expires(counter, clock, guard):
    version = counter()
    assert [await version(), await version()] == [1, 1]
    clock.skip(50)
    assert await version() == 1
    await settled(guard)
    clock.skip(15)
    assert await version() == 2


async def test_a_result_that_cannot_be_stored_is_returned_and_logged_once(guard, style, caplog):
    unstorable = style.cached(guard, lambda n: threading.Lock())
    results = [await unstorable(n) for n in (1, 1, 2)]
    assert len(set(results)) == style.loads == 3
    assert caplog.text.count("is not cached when its lock") == 1


async def test_a_huge_key_or_result_passes_through(guard, style):
    echo = style.cached(guard, lambda text, times: text * times)
    for _ in range(2):
        assert len(await echo("x" * 9000, 1)) == 9000
        assert len(await echo("x", 2 << 20)) == 2 << 20
    assert style.loads == 4


async def test_a_caller_cannot_alter_an_entry(guard, style):
    def cart(user: int) -> dict[str, list[int]]:
        return {"items": [user]}

    cached = style.cached(guard, cart)
    for _ in range(3):
        result = await cached(1)
        assert result == {"items": [1]}
        result["items"].clear()


async def test_invalidation_removes_stale_copies_and_only_those_tagged(counter, guard, clock):
    version = counter(tags=["item:{n}", "items"], fallback=0)
    assert [await version(1), await version(2)] == [1, 2]
    await guard.ainvalidate(" item:1 ", "unknown")
    assert [await version(1), await version(2)] == [3, 2]
    guard.invalidate("items")
    counter.error = Overloaded()
    assert [await version(1), await version(2)] == [0, 0]


async def test_invalidation_beats_a_load_in_flight(counter, guard, style):
    version = counter(tags="item:{n}")
    style.go = old = threading.Event()
    before = asyncio.create_task(version())
    await until(lambda: style.loads)
    (fine := threading.Event()).set()
    style.go = fine
    await guard.ainvalidate("item:1")
    assert await version() == 2
    old.set()
    assert [await before, await version()] == [1, 2]


async def test_a_borrowed_argument_is_not_used_after_its_call(guard):
    users, go = [], asyncio.Event()

    @guard.cached(60, ignore="session", fallback=0)
    async def load(session: object, n: int) -> int:
        users.append(session)
        try:
            await go.wait()
            return len(users)
        finally:
            users.append("done")

    first = asyncio.create_task(load(owner := object(), 1))
    await until(lambda: users)
    second = asyncio.create_task(load(heir := object(), 1))
    await until(lambda: waiters(guard))
    first.cancel()
    await until(lambda: len(users) == 3)
    go.set()
    assert await second == 3
    assert users == [owner, "done", heir, "done"]


async def test_a_function_may_call_itself_past_its_limit(guard):
    @guard.cached(60, limit=1)
    async def triangle(n: int) -> int:
        return n and n + await triangle(n - 1)

    assert await triangle(10) == 55


async def test_sync_code_on_the_loop_waits_for_nobody(guard):
    entered, go = threading.Event(), threading.Event()

    @guard.cached(60)
    def where() -> str:
        if threading.current_thread() is threading.main_thread():
            return "loop"
        entered.set()
        assert go.wait(30)
        return "thread"

    other = asyncio.create_task(asyncio.to_thread(where))
    await until(entered.is_set)
    assert where() == "loop"
    go.set()
    assert await other == "thread"


async def test_functions_that_share_a_name_share_no_entry(guard):
    def for_tenant(tenant):
        return guard.cached(60)(lambda: tenant)

    assert [for_tenant(tenant)() for tenant in "abc"] == list("abc")


@pytest.mark.parametrize(("keys", "leave"), [(2, False), (3, True)])
async def test_several_keys_that_turn_slow_together_give_their_stale_copies(
    counter, style, guard, clock, keys, leave
):
    clock.stop()
    version = counter()
    old = [await version(n) for n in range(keys)]
    clock.skip(61)
    style.go.clear()
    calls = [asyncio.create_task(version(n)) for n in range(keys + 1)]  # The last has no copy.
    await until(lambda: style.loads == 2 * keys + 1)
    skipped = clock.skipped

    def time_has_passed():
        clock.skip(0.002)  # In small steps, since a leap would look like lag.
        return all(call.done() for call in calls[:-1]) or clock.skipped > skipped + 1

    await until(time_has_passed)
    style.go.set()
    results = await asyncio.gather(*calls)
    assert (results[:-1] == old) == leave
    assert results[-1] > keys


async def test_an_error_from_a_borrowed_argument_reaches_only_its_owner(guard):
    go = asyncio.Event()

    @guard.cached(60, ignore="session")
    async def load(session: Exception | type) -> str:
        await go.wait()
        if isinstance(session, Exception):
            raise session
        return "loaded"

    owner = asyncio.create_task(load(KeyError("mine")))
    await until(lambda: go._waiters)
    other = asyncio.create_task(load(object))
    await until(lambda: waiters(guard))
    go.set()
    assert await other == "loaded"
    with pytest.raises(KeyError):
        await owner


async def test_one_caller_refreshes_a_hot_key_that_borrows(guard, style, clock):
    version = style.cached(guard, lambda session: style.loads, ignore="session")
    assert [await version(object()), await version(object())] == [1, 1]
    clock.skip(50)
    assert [await version(object()), await version(object())] == [2, 2]


def test_threads_that_arrive_as_a_load_ends_make_no_second_load(guard, monkeypatch):
    loads, get = [], guard._components.cache.store.get
    version = guard.cached(60)(lambda: loads.append(1) or len(loads))
    version()
    misses = iter([None])
    monkeypatch.setattr(guard._components.cache.store, "get", lambda *key: next(misses, get(*key)))
    assert version() == 1


async def test_nobody_waits_for_a_stale_copy_until_a_load_is_in_time_again(
    counter, style, guard, clock, monkeypatch
):
    clock.stop()
    version, cache = counter(), guard._components.cache
    old = [await version(n) for n in range(4)]
    clock.skip(61)
    monkeypatch.setattr(guard._components.engines, "answers", lambda *_: False)
    style.go.clear()
    first = asyncio.create_task(version(0))
    await until(lambda: style.loads == 5)
    clock.skip(0.11)
    assert await first == old[0]
    assert await version(1) == old[1]  # With the clock stopped, a wait would never end.
    style.go.set()
    await until(lambda: not cache._running)
    assert await version(2) > 4


@pytest.mark.server
async def test_each_result_from_redis_is_decoded_once(new_guard, shared_redis, monkeypatch):
    monkeypatch.setattr("dbguard._adapters.redis.address.ANSWERS_WITHIN", 2.0)
    shared_redis.execute("FLUSHALL")
    decoded = []

    def items() -> Annotated[list[int], AfterValidator(lambda v: decoded.append(1) or v)]:
        return [1]

    here, there = (new_guard(redis=shared_redis.url()).cached(60)(items) for _ in range(2))
    here()
    decoded.clear()
    there().append(2)
    assert len(decoded) == 1
    assert there() == [1]
