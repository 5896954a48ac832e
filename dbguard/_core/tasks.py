"""Which task or thread is running, and who awaits it. Every private name of asyncio's is here."""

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
"""Unlike an `id()`, none is used twice."""

_numbers = weakref.WeakKeyDictionary[object, int]()
thread = threading.local()
"""Its `origin` is the task or future that a worker thread's result is for."""


def current_task() -> asyncio.Task[Any] | None:
    return None if (loop := running_loop()) is None else asyncio.current_task(loop)


def running() -> object:
    return current_task() or threading.current_thread()


def own_number() -> int:
    """That of the running task, else of the thread."""
    return _numbers.get(own := running()) or _numbers.setdefault(own, new_number())


def origins() -> list[Future]:
    """What would get an exception that is raised here: the task, and whatever awaits the thread."""
    return [each for each in (current_task(), getattr(thread, "origin", None)) if each is not None]


def awaited_by(waiter: Future | None) -> list[Future]:
    """`waiter`, and all that it is seen to await: directly, or through `gather`."""
    if waiter is None:
        return []
    awaited = getattr(waiter, "_children", None) or [getattr(waiter, "_fut_waiter", None)]
    return [waiter, *(each for one in awaited for each in awaited_by(one))]


def watched(future: Future) -> bool:
    """False if its end would wake nobody, and at most take it off a list."""
    owners = (
        getattr(call, "__self__", None) for call, _ in getattr(future, "_callbacks", None) or ()
    )
    return not all(isinstance(owner, set | list | dict) for owner in owners)


def cancelled(future: Future) -> bool:
    """Whether it has been, or for a worker thread of anyio's, the scope that it runs for."""
    try:
        from_thread.check_cancelled()
    except asyncio.CancelledError:
        return True
    except RuntimeError:  # No such thread.
        pass
    return future.cancelled() or (isinstance(future, asyncio.Task) and future.cancelling() > 0)
