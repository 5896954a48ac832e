"""Work of dbguard's own: in the background, and on side connections outside the app's pool."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from sqlalchemy.engine import Dialect
from sqlalchemy.pool import Pool
from sqlalchemy.util import greenlet_spawn

from dbguard._core.waiting import Parker, TaskParker, ThreadParker, run_blocking, spawn
from dbguard._database import private
from dbguard._database.links import KEY, Asker, Link, Links
from dbguard._database.servers.base import ask

T = TypeVar("T")

on_side = contextvars.ContextVar("dbguard.side", default=False)
"""True in the thread or task of a side connection."""


class SideConnection:
    """Opens at its first use, with the app's own settings and listeners."""

    _connection: Any = None
    link: Link

    def __init__(self, pool: Pool, dialect: Dialect, links: Links) -> None:
        self._pool, self.dialect, self._links = pool, dialect, links

    @property
    def session(self) -> int | None:
        self.open()
        return self.link.session

    def open(self) -> None:
        if self._connection is None:
            pooled = self._pool.connect()
            self.link = pooled.info.get(KEY) or self._links.add(private.record_of(pooled))
            self.link.asker = Asker(self.link.opened, own=True)
            self._connection = pooled.dbapi_connection
            pooled.detach()  # Otherwise the end of the loop could cut its return to the pool short.

    def ask(self, statement: str) -> list[list[Any]]:
        self.open()
        return ask(self._connection, statement)

    def close(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(Exception):
                self.dialect.do_terminate(self._connection)
            self.link.asker = None


class Errands:
    """Runs work as the engine's driver needs it: in a thread, or in a task for an async one."""

    new_pool: Callable[[], Pool]
    """Makes a pool like the engine's that has no gate."""

    def __init__(self, dialect: Dialect, links: Links) -> None:
        self._dialect, self._links, self.is_async = dialect, links, dialect.is_async
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop on which the engine was last used."""

    def aside(self, job: Callable[[SideConnection], object], ended: Callable[[], object]) -> None:
        """Run `job` on a side connection of its own. One that lived on could be dead by now."""

        def work() -> None:
            on_side.set(True)
            side = SideConnection(self.new_pool(), self._dialect, self._links)
            with contextlib.closing(side):
                job(side)

        self.start("side", work, ended)

    def start(self, name: str, work: Callable[[], object], ended: Callable[[], object]) -> None:
        """Start `work` from any thread. `ended` is called after it, or if it cannot start."""

        def begin() -> None:
            spawn(greenlet_spawn(work)).add_done_callback(lambda _: ended())

        if not self.is_async:
            return start_thread(name, work, ended)
        if (loop := self.loop) is not None and loop.is_running():
            with contextlib.suppress(RuntimeError):  # The loop has just been closed.
                loop.call_soon_threadsafe(begin)
                return None
        ended()
        return None

    def parker(self) -> Parker:
        return TaskParker() if self.is_async else ThreadParker()

    def wait(self, flow: Coroutine[Any, Any, T]) -> T:
        """Run `flow` to its end from sync code. Call this only where the driver may block."""
        return cast(T, (private.await_ if self.is_async else run_blocking)(flow))


def start_thread(name: str, work: Callable[[], object], ended: Callable[[], object]) -> None:
    """Run `work` in a new thread. `ended` is called after it, or if it cannot start."""

    def run() -> None:
        try:
            contextvars.Context().run(work)
        finally:
            ended()

    try:
        threading.Thread(target=run, name=f"dbguard-{name}", daemon=True).start()
    except RuntimeError:
        ended()
