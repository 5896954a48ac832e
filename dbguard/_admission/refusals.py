"""Gets a refusal to whoever awaits the answer, and spares tasks that nobody awaits."""

import weakref
from collections.abc import Callable

from dbguard._core import tasks
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.waiting import Parker

POLL = 0.01
"""Seconds between checks of what a request's task is doing."""
MOST_POLLS = 100
"""How many polls to wait for an interrupted task to end. It may have swallowed the cancellation."""


async def deliver(
    request: RequestContext,
    refusal: Overloaded,
    parker: Parker | None,
    busy: Callable[[], bool] = bool,
) -> bool:
    """Return True if the caller should raise `refusal`, or False if it should try again.

    Raising is right only if the exception will reach the request's own task. When we cannot see
    that it will, we cancel that task instead, which reaches exactly the tasks that it awaits. Any
    other task goes on, and is never refused again. `busy` tells whether the request's task is
    running a statement, and so is not awaiting another task.
    """
    task = request.task
    origin = task and next((x for x in tasks.origins() if x.get_loop() is task.get_loop()), None)
    if task is None or origin is None or _reaches(request, origin):
        return True
    if parker is None:
        request.refusable = False
        return False
    decided: list[bool] = []

    def decide() -> None:
        awaited = _reaches(request, origin)
        if not (awaited or busy()) and request.task is task and request.refusable:
            request.refusable = False
            # Do not cancel a task that awaits a thread, because the thread would go on anyway.
            if tasks.watched(origin) and request.threads.isdisjoint(tasks.awaited_by(task)):
                request.fail(copy_of(refusal))
                request.interrupted = task.cancel()
        decided.append(awaited)

    # Decide a moment later, since the request's task may be about to await this one or to answer.
    task.get_loop().call_soon_threadsafe(task.get_loop().call_later, POLL, decide)
    for _ in range(MOST_POLLS):
        await parker.park(POLL)
        if decided and (tasks.cancelled(origin) or not request.interrupted):
            break
    return any(decided) or tasks.cancelled(origin)


def is_awaited(request: RequestContext) -> bool:
    """Whether the request is seen to await the running code, or there is no way to tell."""
    origins = tasks.origins()
    awaited = tasks.awaited_by(request.task)
    return not (origins and awaited) or any(origin in awaited for origin in origins)


def abandoned(request: RequestContext) -> bool:
    """Whether the running task was gathered with a refused one, so nobody needs its result."""
    return request.refused is not None and not request.refused.isdisjoint(tasks.origins())


def _reaches(request: RequestContext, origin: tasks.Future) -> bool:
    awaited = tasks.awaited_by(request.task)
    if origin in awaited and origin is not request.task:
        request.refused = weakref.WeakSet(awaited[1:])
    return origin in awaited
