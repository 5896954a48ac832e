"""A guard's start, its process's forks, and its close."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable

Step = Callable[[], object]

no_fork = threading.Lock()
"""Held across a fork. A thread that holds it cannot leave another lock taken in the child."""
_alive: "weakref.WeakSet[Lifecycle]" = weakref.WeakSet()


class Lifecycle:
    """Each list runs in order."""

    def __init__(self) -> None:
        self.on_start: list[Step] = []
        self.during_lifespan: list[Callable[[], contextlib.AbstractAsyncContextManager[None]]] = []
        self.after_fork: list[Step] = []
        """In the child."""
        self.on_close: list[Step] = []
        self.serving = self.forked = self.closed = False
        _alive.add(self)

    def on_exit(self, step: Step) -> None:
        """Run `step` at the close, or else when the process exits."""
        atexit.register(step)
        self.on_close += [lambda: atexit.unregister(step), step]

    def start(self) -> None:
        """The guard has an app to serve."""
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
