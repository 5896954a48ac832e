"""Which task or thread is running, and who awaits it. Every private name of asyncio's is here."""

import asyncio
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

Future = asyncio.Future[Any]

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
new_number = itertools.count(1).__next__
"""Unlike an `id()`, none is used twice."""

_numbers = weakref.WeakKeyDictionary[object, int]()
thread = threading.local()
"""Its `origin` is the task or future that a worker thread's result is for."""


def current_task() -> asyncio.Task[Any] | None:
    return None if (loop := running_loop()) is None else asyncio.current_task(loop)


def own_number() -> int:
    """That of the running task, else of the thread."""
    running = current_task() or threading.current_thread()
    return _numbers.get(running) or _numbers.setdefault(running, new_number())


def origin(loop: asyncio.AbstractEventLoop) -> Future | None:
    """What on `loop` would get an exception that is raised here, if that is known."""
    return asyncio.current_task() if running_loop() is loop else getattr(thread, "origin", None)


def awaits(waiter: Future | None, target: Future) -> bool:
    """Whether `waiter` is seen to await `target`, directly or through `gather`."""
    if waiter is None or waiter is target:
        return waiter is target
    awaited = getattr(waiter, "_children", None) or [getattr(waiter, "_fut_waiter", None)]
    return any(awaits(each, target) for each in awaited)


def cancelled(future: Future) -> bool:
    return future.cancelled() or (isinstance(future, asyncio.Task) and future.cancelling() > 0)
