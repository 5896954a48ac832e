"""Keeps a request's work its own in `loop.run_in_executor`, which drops context variables.

Otherwise a commit made there would go unseen, and the request could be reported as refused.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

from dbguard._core.context import RequestContext, current

_MARK = "_dbguard_follows"


def follow_requests(loop: asyncio.AbstractEventLoop) -> None:
    if hasattr(loop, _MARK):
        return
    run_in_executor = loop.run_in_executor

    def following(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        request = current.get()
        if request is not None and (executor is None or type(executor) is ThreadPoolExecutor):
            func = partial(_as_part_of, request, func)
        return run_in_executor(executor, func, *args)

    with contextlib.suppress(TypeError):  # A loop that takes no attributes.
        vars(loop).update({"run_in_executor": following, _MARK: True})


def _as_part_of(request: RequestContext, function: Callable[..., Any], *args: Any) -> Any:
    token = current.set(request)
    try:
        return function(*args)
    finally:
        current.reset(token)
