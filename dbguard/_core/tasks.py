"""Finds the running task or thread."""

import asyncio
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from anyio import from_thread

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
new_number = itertools.count(1).__next__
"""Returns a number that, unlike an `id()`, is never used twice."""

_numbers = weakref.WeakKeyDictionary[object, int]()


def current_task() -> asyncio.Task[Any] | None:
    return None if (loop := running_loop()) is None else asyncio.current_task(loop)


def in_framework_thread() -> bool:
    """Whether this is one of anyio's threads, which run `def` endpoints and dependencies."""
    try:
        from_thread.check_cancelled()
    except (RuntimeError, asyncio.CancelledError):  # It is not, or its caller is giving up.
        return False
    return True


def running() -> object:
    return current_task() or threading.current_thread()


def own_number() -> int:
    """Return the unique number of the running task, or of the thread if no task is running."""
    return _numbers.get(own := running()) or _numbers.setdefault(own, new_number())
