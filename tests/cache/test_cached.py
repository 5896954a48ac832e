"""`guard.cached`, on both stores, from threads and from tasks."""

import asyncio
import contextlib
import math
import threading

import pytest
from fastapi import HTTPException

from dbguard import Overloaded
from tests.support import in_request, until, waiters


@pytest.fixture
def guard(new_guard, store):
    return new_guard(**store)


@pytest.fixture
def counter(guard, style):
    """Declares a function that returns how many loads there have been, or raises `error`.

    Each call is made within a request, since only that can be given a stale copy or a fallback.
    """

    def declare(**options):
        def version(n: int = 1) -> int:
            if declare.error:
                raise declare.error
            return style.loads

        return in_request(guard, style.cached(guard, version, **options))

    declare.error = None
    return declare


async def test_fresh_until_the_ttl_however_the_arguments_are_passed(counter, clock):
    version = counter()
    assert [await version(), await version(1), await version(n=1), await version(2)] == [1, 1, 1, 2]
    clock.skip(61)
    assert await version() == 3


async def test_a_crowd_makes_one_load(counter, style, guard):
    version = counter(fallback=0)
    style.go.clear()
    crowd = [asyncio.create_task(version()) for _ in range(100)]
    await until(lambda: waiters(guard) == 99)
    style.go.set()
    assert (set(await asyncio.gather(*crowd)), style.loads) == ({1}, 1)


async def test_one_of_a_crowd_takes_over_from_a_cancelled_starter(guard):
    loads, go = [], asyncio.Event()

    @guard.cached(60)
    async def version() -> int:
        loads.append(1)
        await go.wait()
        return len(loads)

    starter = asyncio.create_task(version())
    await until(lambda: loads)
    crowd = [asyncio.create_task(version()) for _ in range(100)]
    await until(lambda: waiters(guard) == 100)
    starter.cancel()
    await until(lambda: len(loads) == 2)
    go.set()
    assert set(await asyncio.gather(*crowd)) == {2}


@pytest.mark.parametrize(("options", "expected"), [({"fallback": 0}, 0), ({}, 2)])
async def test_a_hung_load_lets_others_go_and_the_key_recovers(
    counter, style, guard, clock, options, expected
):
    version = counter(**options)
    style.go = hung = threading.Event()
    starter = asyncio.create_task(version())
    await until(lambda: style.loads)
    other = asyncio.create_task(version())
    await until(lambda: waiters(guard))
    (fine := threading.Event()).set()
    style.go = fine
    clock.skip(31)
    assert [await other, await version()] == [expected, 2]
    hung.set()
    assert [await starter, await version()] == [1, 2]


async def test_there_is_no_stale_copy_unless_it_is_asked_for(counter, clock):
    is_valid = counter()
    await is_valid()
    clock.skip(61)
    counter.error = Overloaded()
    with pytest.raises(Overloaded):
        await is_valid()


@pytest.mark.parametrize("status", [502, 503, 504])
async def test_the_apps_own_outage_gives_the_stale_copy_but_no_fallback(counter, clock, status):
    version = counter(stale=600, fallback=0)
    await version(1)
    clock.skip(61)
    counter.error = HTTPException(status)
    assert await version(1) == 1
    with pytest.raises(HTTPException) as raised:
        await version(2)
    assert (raised.value, raised.value.__cause__) == (counter.error, None)


async def test_none_is_cached_briefly(guard, style, clock):
    nothing = style.cached(guard, lambda: None)
    assert [await nothing(), await nothing(), style.loads] == [None, None, 1]
    clock.skip(6)
    assert [await nothing(), style.loads] == [None, 2]


async def test_a_404_is_cached_briefly_and_replaces_the_old_copy(counter, style, clock):
    version = counter(stale=600)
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
    version = counter(stale=600)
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
    version = counter(stale=600, fallback=0)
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
    version = counter(tags=["item:{n}", "items"], stale=600, fallback=0)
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


async def test_a_function_may_call_itself_with_the_same_key(guard, clock):
    @guard.cached(60, ignore="retry")
    async def fetch(retry: bool) -> str:
        return await fetch(False) if retry else "done"

    began = clock()
    assert (await fetch(True), clock() - began < 5) == ("done", True)


async def test_an_entry_has_the_tags_behind_an_error_that_it_caught(guard):
    stock = [0]
    count = guard.cached(60, tags="stock")(lambda: stock[0])

    @guard.cached(60)
    def share() -> float:
        return 1 / count()

    @guard.cached(60)
    def label() -> str:
        try:
            return str(share())
        except ZeroDivisionError:
            return "sold out"

    assert label() == "sold out"
    stock[0] = 1
    guard.invalidate("stock")
    assert label() == "1.0"


async def test_a_failure_in_a_worker_without_a_copy_ends_the_others(new_guard, store, clock):
    errors = []

    async def permission() -> str:
        if errors:
            raise errors[-1]
        return "granted"

    guards = [new_guard(**store) for _ in range(2)]
    here, there = (in_request(g, g.cached(60, stale=600)(permission)) for g in guards)
    await there()
    clock.skip(61)
    for worker, error in ((here, KeyError), (there, Overloaded)):
        errors.append(error)
        with pytest.raises(error):
            await worker()
        await guards[0].ainvalidate("anything")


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


def test_threads_that_arrive_as_a_load_ends_make_no_second_load(guard, monkeypatch):
    loads, get = [], guard._components.cache.memory.get
    version = guard.cached(60)(lambda: loads.append(1) or len(loads))
    version()
    misses = iter([None])
    monkeypatch.setattr(guard._components.cache.memory, "get", lambda *key: next(misses, get(*key)))
    assert version() == 1


@pytest.mark.parametrize("ending", [KeyError(), HTTPException(403), HTTPException(404), None])
async def test_a_reload_that_finds_no_value_ends_the_copy_in_every_worker(
    new_guard, store, clock, ending
):
    outcomes = []

    async def permission() -> str | None:
        if isinstance(outcome := outcomes[-1], Exception):
            raise outcome
        return outcome

    guards = [new_guard(**store) for _ in range(2)]
    here, there = (in_request(g, g.cached(60, stale=600)(permission)) for g in guards)
    outcomes.append("granted")
    assert [await here(), await there()] == ["granted"] * 2
    clock.skip(61)
    outcomes.append(ending)
    with contextlib.suppress(KeyError, HTTPException):
        await here()
    await guards[0].ainvalidate("anything")  # This returns once the other has heard all before it.
    clock.skip(6)
    outcomes.append(Overloaded())
    with pytest.raises(Overloaded):
        await there()
