"""Finds the running task or thread, and what awaits it. All private asyncio names are used here."""

import asyncio
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from anyio import from_thread

Future = asyncio.Future[Any]

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
new_number = itertools.count(1).__next__
"""Returns a number that, unlike an `id()`, is never used twice."""

_numbers = weakref.WeakKeyDictionary[object, int]()
thread = threading.local()
"""In a worker thread, `thread.origin` is the task or future that awaits the thread's result."""


def current_task() -> asyncio.Task[Any] | None:
    return None if (loop := running_loop()) is None else asyncio.current_task(loop)


def running() -> object:
    return current_task() or threading.current_thread()


def own_number() -> int:
    """Return the unique number of the running task, or of the thread if no task is running."""
    return _numbers.get(own := running()) or _numbers.setdefault(own, new_number())


def origins() -> list[Future]:
    """Return who would get an exception raised here: this task, and what awaits this thread."""
    return [each for each in (current_task(), getattr(thread, "origin", None)) if each is not None]


def awaited_by(waiter: Future | None) -> list[Future]:
    """Return `waiter` and every future that it visibly awaits, directly or through `gather`."""
    if waiter is None:
        return []
    awaited = getattr(waiter, "_children", None) or [getattr(waiter, "_fut_waiter", None)]
    return [waiter, *(each for one in awaited for each in awaited_by(one))]


def watched(future: Future) -> bool:
    """Whether anything waits for `future`. A callback such as `tasks.discard` does not count."""
    owners = (
        getattr(call, "__self__", None) for call, _ in getattr(future, "_callbacks", None) or ()
    )
    return not all(isinstance(owner, set | list | dict) for owner in owners)


def cancelled(future: Future) -> bool:
    """Whether `future` was cancelled, or the anyio scope that this worker thread runs for was."""
    try:
        from_thread.check_cancelled()
    except asyncio.CancelledError:
        return True
    except RuntimeError:  # This is not an anyio worker thread.
        pass
    return future.cancelled() or (isinstance(future, asyncio.Task) and future.cancelling() > 0)
