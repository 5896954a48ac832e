"""Tells a worker thread whose request it works for, and what awaits its result."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from queue import SimpleQueue
from time import perf_counter, thread_time
from typing import Any

from anyio import to_thread

from dbguard._adapters import processor
from dbguard._core import tasks
from dbguard._core.context import RequestContext, current

_MARK = "_dbguard_follows"
HEAVY = 0.02
"""Seconds of processor time above which a thread's call is reported to the gate as computing."""


def follow_requests(loop: asyncio.AbstractEventLoop) -> None:
    _follow_anyio()
    run_in_executor = loop.run_in_executor

    def following(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        request = current.get()
        if request is None or not (executor is None or type(executor) is ThreadPoolExecutor):
            return run_in_executor(executor, func, *args)
        origin = SimpleQueue[tasks.Future]()  # The thread may start before there is a future.
        future = run_in_executor(executor, lambda: _run_for(request, origin.get(), func, *args))
        origin.put(future)
        request.threads |= {future}
        future.add_done_callback(functools.partial(_ended, request))
        return future

    if not hasattr(loop, _MARK):
        with contextlib.suppress(TypeError):  # A loop that takes no attributes.
            vars(loop).update({"run_in_executor": following, _MARK: True})


@functools.cache
def _follow_anyio() -> None:
    run_sync = to_thread.run_sync

    @functools.wraps(run_sync)
    async def following(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
        request, task = current.get(), asyncio.current_task()
        if request is None or task is None:
            return await run_sync(func, *args, **options)
        request.threads |= {task}
        try:
            return await run_sync(
                functools.partial(_run_for, request, task, func), *args, **options
            )
        finally:
            _ended(request, task)

    to_thread.run_sync = following  # type: ignore[assignment]


def _ended(request: RequestContext, origin: tasks.Future) -> None:
    request.threads -= {origin}


def _run_for(request: RequestContext, origin: tasks.Future, func: Any, *args: Any) -> Any:
    token, tasks.thread.origin = current.set(request), origin
    began, computed = perf_counter(), thread_time()
    try:
        return func(*args)
    finally:
        tasks.thread.origin = None
        current.reset(token)
        # Reading the thread's time is a system call, which a short call can do without.
        if perf_counter() - began > HEAVY and (seconds := thread_time() - computed) > HEAVY:
            _report(request, seconds)


def _report(request: RequestContext, seconds: float) -> None:
    gate = request.route_state.gate
    if gate is not None and (computation := processor.computation(seconds)) is not None:
        gate.computed(request.lane, computation)
