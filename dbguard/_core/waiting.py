"""Waiting, for tasks and for threads.

A flow is one ``async def`` that waits only through a `Parker`. With a `ThreadParker` it never
suspends, so `run_blocking` takes it to the end on the caller's thread.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections import OrderedDict
from collections.abc import Coroutine, Iterator
from typing import Any, Protocol, TypeVar, cast

from dbguard._core.tasks import running_loop

T = TypeVar("T")

# The loop holds its tasks only weakly.
_tasks: set[asyncio.Task[Any]] = set()


class Parker(Protocol):
    """Lets one task or thread sleep. A `wake` that comes early ends the next `park` at once."""

    async def park(self, seconds: float | None) -> None: ...

    def wake(self) -> bool:
        """Wake the caller from any thread, without blocking. False if it is gone for good."""


class ThreadParker:
    __slots__ = ("_asleep",)

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    async def park(self, seconds: float | None) -> None:
        self._asleep.acquire(timeout=-1 if seconds is None else seconds)

    def wake(self) -> bool:
        if self._asleep.locked():
            with contextlib.suppress(RuntimeError):  # Woken twice at once.
                self._asleep.release()
        return True


class TaskParker:
    __slots__ = ("_asleep", "_loop", "_woken")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._asleep: asyncio.Future[None] | None = None
        self._woken = False

    async def park(self, seconds: float | None) -> None:
        if self._woken:
            self._woken = False
            return
        self._asleep = self._loop.create_future()
        timer = None if seconds is None else self._loop.call_later(seconds, self._resume)
        try:
            await self._asleep
        finally:
            self._asleep, self._woken = None, False
            if timer is not None:
                timer.cancel()

    def wake(self) -> bool:
        if running_loop() is self._loop:
            self._resume()
            return True
        try:
            self._loop.call_soon_threadsafe(self._resume)
        except RuntimeError:  # The loop is closed.
            return False
        return True

    def _resume(self) -> None:
        self._woken = True
        if self._asleep is not None and not self._asleep.done():
            self._asleep.set_result(None)


class Signal:
    """An event that is set once, and that any thread or loop may wait for."""

    __slots__ = ("_parked", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._parked: dict[Parker, None] = {}

    def set(self) -> None:
        self.is_set = True
        for parker in self._parked.copy():
            parker.wake()

    async def wait(self, parker: Parker, seconds: float | None = None) -> bool:
        # Register before checking, so that either we see `is_set` or `set` sees this parker.
        self._parked[parker] = None
        try:
            if not self.is_set:
                await parker.park(seconds)
        finally:
            del self._parked[parker]
        return self.is_set


class WaitQueue:
    """A queue in which only the first waiter is awake. The rest sleep until they are first."""

    __slots__ = ("_lock", "parked")

    def __init__(self) -> None:
        self.parked: OrderedDict[Parker, None] = OrderedDict()
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def joined(self, parker: Parker) -> Iterator[None]:
        with self._lock:
            self.parked[parker] = None
        try:
            yield
        finally:
            with self._lock:
                self.parked.pop(parker, None)
            self.wake_first()

    async def until_first(self, parker: Parker) -> None:
        while self._first() is not parker:
            await parker.park(None)

    def wake_first(self) -> None:
        while (first := self._first()) is not None and not first.wake():
            with self._lock:
                self.parked.pop(first, None)

    def _first(self) -> Parker | None:
        with self._lock:
            return next(iter(self.parked), None)


def run_blocking(flow: Coroutine[Any, Any, T]) -> T:
    try:
        flow.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    flow.close()
    raise RuntimeError("a flow suspended outside its parker")


def spawn(
    flow: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """Start a task that its caller cannot cancel. By default it has no context variables."""
    context = contextvars.Context() if context is None else context
    task = asyncio.get_running_loop().create_task(flow, context=context)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def spawn_thread(flow: Coroutine[Any, Any, Any], name: str, context: contextvars.Context) -> None:
    """Run a flow that uses a `ThreadParker` in a new daemon thread."""
    thread = threading.Thread(target=context.run, args=(run_blocking, flow), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        flow.close()
        raise
