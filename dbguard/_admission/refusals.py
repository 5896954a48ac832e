"""Gets a refusal to whoever awaits the answer, and spares tasks that nobody awaits."""

import asyncio
from collections.abc import Callable
from typing import Any

from dbguard._core import tasks
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.waiting import Parker, Signal

POLL = 0.01
MOST_POLLS = 100
"""For an interrupted task to end. It may have swallowed the cancellation."""


async def deliver(
    request: RequestContext,
    refusal: Overloaded,
    parker: Parker | None,
    busy: Callable[[], bool] = bool,
) -> bool:
    """Whether to raise `refusal` here. If not, the caller is to try again.

    An exception is right only where it reaches the request's own task. When that cannot be seen,
    the task is cancelled instead, which reaches exactly the tasks that it awaits. Any other goes
    on, and is never refused again. `busy` says that the task is at work, and so awaits nobody.
    """
    task = request.task
    origin = None if task is None else tasks.origin(task.get_loop())
    if task is None or origin is None or tasks.awaits(task, origin):
        return True
    if parker is None:
        request.refusable = False
        return False
    if busy():
        await parker.park(POLL)
        return False
    awaited, decided = False, Signal()

    def decide(task: asyncio.Task[Any]) -> None:
        nonlocal awaited
        awaited = tasks.awaits(task, origin)  # From a thread, the first look may have been early.
        if not awaited and request.task is task and request.refusable:
            request.refusable = False
            if not request.answering:
                request.fail(copy_of(refusal))
                request.interrupted = task.cancel()
        decided.set()

    task.get_loop().call_soon_threadsafe(decide, task)
    await decided.wait(parker, POLL * MOST_POLLS)
    for _ in range(MOST_POLLS):
        if not request.interrupted or tasks.cancelled(origin):
            break
        await parker.park(POLL)
    return awaited or tasks.cancelled(origin)
