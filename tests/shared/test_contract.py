"""What both stores promise. Each store object stands for a worker."""

import math
import multiprocessing
import os
import signal
import time

import pytest

from dbguard._core.waiting import TaskParker
from dbguard._shared.host.store import HostStore
from dbguard._shared.redis.store import RedisStore
from dbguard._shared.store import RECORDS_KEPT
from tests.support import until

pytestmark = pytest.mark.real_time

BOUND = 80_000
BRIEFLY = 0.05


def open_store(url):
    if url is None:
        return HostStore(BOUND, lambda: ["shop"])
    return RedisStore(f"{url}?socket_timeout=2", "shop", BOUND, lambda *_: None, str)


@pytest.fixture
def pair(store):
    stores = [open_store(store.get("redis")) for _ in range(2)]
    for each in stores:
        each.get("nothing").wait()
        each.catch_up()
    yield stores
    for each in stores:
        each.close()


async def test_values_are_shared_until_they_expire(pair):
    one, other = pair
    assert one.put("brief", b"\0\xff", BRIEFLY).wait()
    assert one.put("lasting", b"b", math.inf).wait()
    await until(lambda: other.get("brief", "lasting", "none").wait() == [None, b"b", None])
    assert other.delete("lasting").wait()
    assert one.get("lasting").wait() == [None]


async def test_add_keeps_what_is_there_and_keeps_it_longer(pair):
    one, other = pair
    assert one.add(["a"], b"first", 0.5).wait() == [b"first"]
    assert other.add(["a", "b"], b"second", 60).wait() == [b"first", b"second"]
    one.add(["a", "c"], b"third", 0.5).wait()
    await until(lambda: other.get("c").wait() == [None])
    assert other.add(["a", "c"], b"fourth", 60).wait() == [b"first", b"fourth"]


async def test_a_conditional_set(pair):
    one, other = pair
    one.add(["tag", "unused"], b"1", 0.5).wait()
    assert not one.put("a", b"x", 60, expect={"tag": b"2"}).wait()
    assert not one.put("a", b"x", 60, expect={"tag": b""}).wait()
    assert not one.put("a", b"x", 60, expect={"gone": b"1"}).wait()
    assert one.put("a", b"x" * 100, 60, expect={"tag": b"1", "a": b""}).wait()
    assert not other.put("a", b"y", 60, expect={"a": b""}).wait()
    assert other.put("a", b"y", 60, expect={"a": b"x" * 100}).wait()
    await until(lambda: other.get("a", "tag", "unused").wait() == [b"y", b"1", None])


@pytest.mark.parametrize(("part", "lasts"), [("expiring", 60), ("forever", math.inf)])
def test_a_part_keeps_to_its_bound_and_evicts_nothing_of_another(pair, part, lasts):
    one, other = pair
    one.put("miss", b"", 60, part="misses")
    keys = [f"k{n:03}" for n in range(100)]
    for key in keys:
        one.add([f"tag:{key}"], b"1", 60)
        one.put(key, bytes(1000), lasts, expect={f"tag:{key}": b"1"}, part=part).wait()
        time.sleep(0.002)  # Redis orders them by the millisecond.
    for names in (keys, [f"tag:{key}" for key in keys]):
        kept = [each is not None for each in other.get(*names).wait()]
        assert kept == sorted(kept)
        assert 20 <= sum(kept) <= 25
    assert other.get("miss").wait() == [b""]


@pytest.mark.parametrize("slots", [1, 3])
def test_a_lease_has_so_many_holders(pair, slots):
    one, other = pair
    holders = [f"h{n}" for n in range(slots)]
    for holder in holders * 2:
        assert one.acquire("lease", holder, 60, slots).wait() == [holder]
    other.release("lease", "late").wait()
    assert sorted(other.acquire("lease", "late", 60, slots).wait()) == holders
    one.release("lease", "h0").wait()
    assert other.acquire("lease", "late", 60, slots).wait() == ["late"]
    for store, holder in [(other, "late"), *((one, each) for each in holders)]:
        store.release("lease", holder).wait()


def hold_and_die(url, slots):
    store = open_store(url)
    if all(store.acquire("lease", f"h{n}", 0.3, slots).wait() == [f"h{n}"] for n in range(slots)):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("slots", [1, 2])
async def test_a_dead_holders_slot_is_freed(pair, store, slots):
    holder = multiprocessing.get_context("fork").Process(
        target=hold_and_die, args=(store.get("redis"), slots)
    )
    holder.start()
    holder.join(30)
    assert holder.exitcode == -signal.SIGKILL
    await until(lambda: pair[0].acquire("lease", "next", 60, slots).wait() == ["next"])
    pair[0].release("lease", "next").wait()


async def test_each_field_of_a_board_has_its_own_life(pair):
    one, other = pair
    one.post("board", {"brief": b"1"}, 0.3)
    one.post("board", {"lasting": b"\0", "removed": b""})
    one.post("board", {"timed": b"\xff"}, 60)
    one.post("board", {"lasting": b"2", "new": b"2", "removed": None}, replace=False).wait()
    await until(lambda: "brief" not in other.read("board").wait())
    other.post("board", {"brief": b"again"}, replace=False).wait()
    found = one.read("board").wait()
    values = {name: field.value for name, field in found.items()}
    assert values == {"lasting": b"\0", "timed": b"\xff", "new": b"2", "brief": b"again"}
    assert (found["lasting"].left, 0 < found["timed"].left < 60) == (math.inf, True)
    assert one.read("another").wait() == {}


async def test_the_others_hear_each_record_in_order_and_find_its_values_deleted(pair):
    (one, other), heard, own = pair, [], []
    one.listeners["kind"].append(own.append)
    other.listeners["kind"].append(lambda words: heard.append((words, other.get("a").wait())))
    one.put("a", b"old", 60)
    start = one.position
    one.append("another", "")
    one.append("kind", "a b", ["a"])
    assert await one.heard(one.append("kind", "c"), TaskParker())
    for each in pair:
        each.catch_up()
    assert (heard, own, other.behind()) == ([(["a", "b"], [None]), (["c"], [None])], [], False)
    records = other.records(start).wait()
    assert [each.body for each in records] == ["", "a b", "c"]
    assert [each.after for each in records] == [start, *(each.position for each in records[:2])]


@pytest.mark.slow
async def test_the_log_is_bounded_and_a_reader_knows_what_it_has_missed(pair):
    one, other = pair
    start = one.position
    for _ in range(RECORDS_KEPT + 200):
        last = one.append("kind", "")
    await until(lambda: last.ended)
    assert other.records(start).wait()[0].after != start


def test_all_agree_on_the_time(pair):
    for each in pair:
        assert time.monotonic() + each.offset == pytest.approx(time.time(), abs=1)
