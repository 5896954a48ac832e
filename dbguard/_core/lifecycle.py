"""Runs the steps that a guard needs when it starts, when its process forks, and when it closes."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any

Step = Callable[[], object]

no_fork = threading.Lock()
"""A fork waits for this lock. Hold it around other locks that a child must not inherit locked."""
_alive: "weakref.WeakSet[Lifecycle]" = weakref.WeakSet()


class Lifecycle:
    """The steps for each event in a guard's life, which run in the order they were added."""

    def __init__(self) -> None:
        self.guard: Any = None
        self.on_start: list[Step] = []
        self.during_lifespan: list[Callable[[], contextlib.AbstractAsyncContextManager[None]]] = []
        self.after_fork: list[Step] = []
        """These steps run in the child process."""
        self.on_close: list[Step] = []
        self.serving = self.forked = self.closed = False
        _alive.add(self)

    def on_exit(self, step: Step) -> None:
        """Run `step` when the guard closes, or at process exit if it is never closed."""
        atexit.register(step)
        self.on_close += [lambda: atexit.unregister(step), step]

    def start(self) -> None:
        """Run the start steps, now that the guard has an app to serve."""
        self.serving = True
        for step in self.on_start:
            step()

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as running:
            for part in self.during_lifespan:
                await running.enter_async_context(part())
            yield

    def close(self) -> None:
        self.closed = True
        for step in self.on_close:
            step()


def open_guards() -> list[Any]:
    return [each.guard for each in list(_alive) if each.guard and not each.closed]


def _in_parent() -> None:
    no_fork.release()
    for lifecycle in list(_alive):
        lifecycle.forked = True


def _in_child() -> None:
    no_fork.release()
    for lifecycle in list(_alive):
        lifecycle.forked = False
        for step in lifecycle.after_fork:
            step()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=_in_parent, after_in_child=_in_child
    )
