"""The time on which tests without a server run."""

import asyncio
import threading
import time

import pytest
from anyio import to_thread

from dbguard._core.waiting import TaskParker, ThreadParker, run_blocking
from tests.support import until

HOUR = 3600


def exactly(seconds):
    return pytest.approx(seconds, abs=1e-3)


def park_thread(seconds):
    run_blocking(ThreadParker().park(seconds))


@pytest.fixture(params=["task", "asyncio's thread", "anyio's thread", "another loop"])
def sleep(request):
    return {
        "task": lambda seconds: TaskParker().park(seconds),
        "asyncio's thread": lambda seconds: asyncio.to_thread(park_thread, seconds),
        "anyio's thread": lambda seconds: to_thread.run_sync(park_thread, seconds),
        "another loop": lambda seconds: asyncio.to_thread(asyncio.run, asyncio.sleep(seconds)),
    }[request.param]


async def test_each_sleep_ends_exactly_on_time(clock, sleep):
    began = clock()

    async def ended(hours):
        await sleep(hours * HOUR)
        return clock() - began

    assert await asyncio.gather(*map(ended, (3, 1, 2))) == exactly([3 * HOUR, HOUR, 2 * HOUR])


async def test_a_skip_ends_the_sleeps_that_it_passes(clock, sleep):
    short, long = (asyncio.create_task(sleep(hours * HOUR)) for hours in (1, 3))
    await asyncio.sleep(1)
    began = clock()
    clock.skip(2 * HOUR)
    await short
    assert (clock() - began, long.done()) == (exactly(2 * HOUR), False)
    await long


@pytest.mark.parametrize("run", [asyncio.to_thread, to_thread.run_sync])
async def test_it_stands_still_while_a_thread_is_busy(clock, run):
    began = clock()
    async with asyncio.timeout(0.002):
        await run(time.sleep, 0.05)
        for _ in range(200):  # Nor does it move while work is passing between threads.
            await run(int)
    assert clock() - began == exactly(0)


async def test_it_stands_still_while_aiosqlite_works(clock, async_engine):
    rows = "SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000"
    began = clock()
    async with asyncio.timeout(0.002), async_engine().connect() as connection:
        await connection.exec_driver_sql(f"WITH RECURSIVE n(i) AS ({rows}) SELECT max(i) FROM n")
    assert clock() - began == exactly(0)


async def test_it_passes_while_a_test_holds_a_thread_up():
    go = threading.Event()
    held_up = asyncio.create_task(asyncio.to_thread(go.wait, 60))
    await asyncio.sleep(HOUR)
    go.set()
    assert await held_up


def test_it_passes_without_a_loop(clock):
    began = clock()
    sleeper = threading.Thread(target=park_thread, args=(2 * HOUR,))
    sleeper.start()
    park_thread(HOUR)
    sleeper.join()
    assert clock() - began == exactly(2 * HOUR)


async def test_sleeps_end_while_the_clock_is_stopped(clock, sleep):
    clock.stop()
    began = clock()
    await sleep(HOUR)
    assert clock() == began


def test_later_readings_are_later(clock):
    assert clock() < clock()


async def test_until_gives_up_after_thirty_seconds(clock, monkeypatch):
    monkeypatch.setattr("tests.support.POLL_EVERY", 1)
    began = clock()
    with pytest.raises(AssertionError, match="never came true"):
        await until(lambda: False)
    assert clock() - began == exactly(30)
