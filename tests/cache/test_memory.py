"""Entries and the bounded store, on an injected clock."""

import gc
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbguard import Public
from dbguard._cache.entry import OVERHEAD, Entry, Loaded, lifetime
from dbguard._cache.memory import Memory
from tests.support import Shop


def entry(size=100, miss=False, luck=0.0):
    return Entry(Loaded("value", size - OVERHEAD, miss), 0.0, lifetime(60, miss, luck), 600)


@given(st.floats(0, 1))
def test_jitter_only_shortens(luck):
    made = entry(luck=luck)
    assert made.refresh_at < made.fresh_until
    assert 54 <= made.fresh_until <= 60
    assert made.kept_until == 600


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 1200), st.booleans())))
def test_the_store_keeps_to_its_bound_and_its_books(puts):
    store = Memory(1000)
    for key, size, miss in puts:
        store.put(key, made := entry(size, miss), 0)
        assert store.get(key, 1) in (made, None)
        assert store.size == sum(e.size for n in range(31) if (e := store.get(n, 1))) <= 1000


@given(st.lists(st.tuples(st.integers(0, 5), st.sets(st.sampled_from("abc")), st.booleans())))
def test_an_entry_is_served_until_one_of_its_own_tags_is_invalidated(steps):
    store, expected = Memory(1 << 20), {}
    for now, (key, tags, invalidates) in enumerate(steps):
        if invalidates:
            store.invalidate(tags, now)
            expected = {k: each for k, each in expected.items() if tags.isdisjoint(each.tags)}
        else:
            expected[key] = Entry(Loaded("value", 1), now, 600, 600, tuple(tags), str(key))
            assert store.put(key, expected[key], now)
        assert {k: found for k in range(6) if (found := store.get(k, now))} == expected
        assert store.size == sum(each.size for each in expected.values())


def test_misses_cannot_evict_real_entries_and_used_ones_stay():
    store = Memory(1000)
    store.put("used", entry(), 0)
    store.put("unused", entry(), 0)
    for key in range(1000):
        store.put(key, entry(10, miss=True), 0)
    assert store.get("unused", 1)
    for key in range(1000):
        assert store.get("used", 1)
        store.put(key, entry(), 0)
    assert not store.get("unused", 1)


@pytest.mark.slow
async def test_real_memory_follows_the_bound(async_engine, new_guard, registry):
    shop = Shop(engine := async_engine(), new_guard(engine, cache_bytes=300_000), registry)

    @shop.app.get("/{n}")
    @shop.guard.protect(cache=Public(60))
    async def page(n: int):
        return n

    await shop.get("/0")
    tracemalloc.start()
    for n in range(1000):
        await shop.get(f"/{n}")
    gc.collect()
    before = tracemalloc.get_traced_memory()[0]
    shop.guard._components.cache.memory.__init__(0)
    gc.collect()
    stored = before - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 100_000 < stored < 300_000
    await shop.close()
