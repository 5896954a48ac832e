"""Lanes in a server that gives each request a thread, as the wiring for Flask has them."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dbguard import Overloaded
from tests.support import ONE


@pytest.mark.real_time
@pytest.mark.slow
def test_a_quick_read_is_served_under_a_flood_of_slow_ones(sync_engine, new_guard):
    guard = new_guard(engine := sync_engine())

    def read(name, seconds):
        with guard.lane(name, "protected"), engine.connect() as connection:
            time.sleep(seconds)
            return connection.scalar(ONE)

    def flood():
        with contextlib.suppress(Overloaded):
            read("GET /report", 0.5)

    quick = []
    with ThreadPoolExecutor(64) as threads:
        for turn in range(160):
            quick.append(threads.submit(read, "GET /product", 0))
            if turn > 10:
                threads.submit(flood)
            time.sleep(0.02)
    assert [each.result() for each in quick] == [1] * 160
