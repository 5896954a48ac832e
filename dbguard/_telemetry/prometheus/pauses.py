"""Keeps a scrape that runs in a thread from holding up the event loop.

Python gives a busy thread the interpreter for 5 ms at a time, and the loop has to win it back
several times in each turn. So a scrape hands it over by itself, much sooner than that.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from prometheus_client.samples import Sample

from dbguard._core.tasks import running_loop

T = TypeVar("T")

PAUSE_EVERY = 0.0007
"""Seconds of work between two pauses."""
PAUSE = 0.0002
"""Seconds that a pause lasts. A sleeping thread can take about this long to wake."""


class _PerThread(threading.local):
    pause_at = 0.0


_thread = _PerThread()


def with_pauses(items: Iterable[T]) -> Iterator[T]:
    """Iterate over `items`, and let other threads run now and then. On the loop that is no use."""
    return _pausing(items) if running_loop() is None else iter(items)


def _pausing(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if time.perf_counter() > _thread.pause_at:
            time.sleep(PAUSE)
            _thread.pause_at = time.perf_counter() + PAUSE_EVERY
        yield item


class PausingSamples(list[Sample]):
    """A metric's samples. Formatting them takes most of a scrape, so that pauses too."""

    def __iter__(self) -> Iterator[Sample]:
        return with_pauses(super().__iter__())
