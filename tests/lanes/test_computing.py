"""Work that keeps a processor busy while it holds a connection. The kernel's word is injected."""

import asyncio
import hashlib
import itertools
import os
import threading
from contextvars import ContextVar
from pathlib import Path

import pytest
from starlette.concurrency import run_in_threadpool

from dbguard._adapters import processor
from dbguard._core.context import Computation
from tests.support import gate_of, until

HASH = 0.2
STRETCH = ContextVar("stretch")


@pytest.fixture
def most_at_once(site, monkeypatch):
    """How many of a flood of sign-ins hold a connection together, once the lane is known."""
    for timer in ("thread_time", "perf_counter"):
        monkeypatch.setattr(f"dbguard._adapters.asgi.threads.{timer}", lambda: clock.seconds)
    clock, inside = type("Clock", (threading.local,), {"seconds": 0.0})(), []

    def hash_password():
        clock.seconds += HASH

    async def flood(*, cores, others_use=0, idles=0.0, every=1):
        peaks, turns = [], itertools.count()

        def computation(seconds):
            return Computation(seconds, seconds * (STRETCH.get() - 1), cores)

        @site.app.get("/sign-in")
        async def sign_in(stuck: int = 0):
            async with site.connect():
                inside.append(None)
                peaks.append(len(inside))
                STRETCH.set(max(1, (len(inside) + others_use) / cores))
                await asyncio.sleep(HASH * STRETCH.get())
                if next(turns) % every == 0:
                    await run_in_threadpool(hash_password)
                await asyncio.sleep(idles + stuck)
                inside.pop()

        monkeypatch.setattr(processor, "computation", computation)
        for _ in range(4):
            await site.get("/sign-in")
        answers = await asyncio.gather(*(site.get("/sign-in") for _ in range(12)))
        assert {answer.status_code for answer in answers} == {200}
        return max(peaks[-6:])

    return flood


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"cores": 1}, 1),
        ({"cores": 2}, 2),
        ({"cores": 16}, 3),
        ({"cores": 2, "others_use": 3}, 1),
        ({"cores": 1, "idles": 1.0}, 3),
        ({"cores": 1, "every": 5}, 3),
    ],
    ids=str,
)
@pytest.mark.slow
async def test_no_more_run_at_once_than_have_a_core(most_at_once, machine, expected):
    """Three is the whole budget for slow work."""
    assert await most_at_once(**machine) == expected


async def test_a_hold_that_is_stuck_does_not_stop_its_lane(site, most_at_once):
    await most_at_once(cores=1)
    first = asyncio.create_task(site.get("/sign-in?stuck=20"))
    await until(site.held)
    assert (await site.get("/sign-in")).status_code == 200
    assert not first.done()
    await first


async def test_a_lane_that_has_stopped_computing_is_forgotten(site, most_at_once):
    await most_at_once(cores=1, every=1000)
    computing = gate_of(site.engine).scheduler.computing
    assert len(computing) == 1
    for _ in range(10):
        await site.get("/sign-in")
    assert not computing


@pytest.mark.real_time
@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="only Linux tells")
def test_the_kernel_is_understood():
    hashlib.pbkdf2_hmac("sha256", b"secret", b"salt", 100_000)
    seconds, queued, cores = processor.computation(0.5)
    assert (seconds, queued >= 0, cores) == (0.5, True, len(os.sched_getaffinity(0)))
