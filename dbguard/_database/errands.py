"""Runs an engine's background work, in a thread for a sync driver and a task for an async one."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from sqlalchemy.util import greenlet_spawn

from dbguard._core.waiting import Parker, TaskParker, ThreadParker, run_blocking, spawn
from dbguard._database.private import await_

MOST_THREADS = 64
"""The most such threads per engine. They could pile up, as some calls to a frozen server hang."""

T = TypeVar("T")


class Alarm:
    """What an engine's supervisor sleeps on, so that the other parts can wake it."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._parker = ThreadParker()

    def sleep(self, seconds: float) -> None:
        run_blocking(self._parker.park(seconds))

    def ring(self) -> None:
        self._parker.wake()


class Errands:
    def __init__(self, *, is_async: bool) -> None:
        self.is_async = is_async
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop on which the engine was last used."""
        self.after_fork()

    def after_fork(self) -> None:
        self._threads: set[object] = set()

    def start(
        self, name: str, work: Callable[[], object], ended: Callable[[], object] = bool
    ) -> None:
        """Start `work` from any thread. `ended` is always called, even if `work` never starts."""
        if not self.is_async:
            started = self.start_thread(name, work, ended)
        elif started := (loop := self.loop) is not None and loop.is_running():

            def begin() -> None:
                spawn(greenlet_spawn(work)).add_done_callback(lambda _: ended())

            try:
                loop.call_soon_threadsafe(begin)
            except RuntimeError:
                started = False
        if not started:
            ended()

    def start_thread(
        self, name: str, work: Callable[[], object], ended: Callable[[], object] = bool
    ) -> bool:
        def run() -> None:
            try:
                work()
            finally:
                self._threads.discard(run)
                ended()

        if len(self._threads) >= MOST_THREADS:
            return False
        self._threads.add(run)
        try:
            target = contextvars.Context().run
            threading.Thread(
                target=target, args=(run,), name=f"dbguard-{name}", daemon=True
            ).start()
        except RuntimeError:
            self._threads.discard(run)
            return False
        return True

    def parker(self) -> Parker:
        return TaskParker() if self.is_async else ThreadParker()

    def wait(self, flow: Coroutine[Any, Any, T]) -> T:
        """Run `flow` to its end from sync code. Call this only where the driver may block."""
        return cast(T, (await_ if self.is_async else run_blocking)(flow))
