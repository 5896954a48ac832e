"""Work of dbguard's own: in the background, and on side connections outside the app's pool."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, TypeVar, cast

from sqlalchemy.engine import Dialect, Engine
from sqlalchemy.pool import Pool
from sqlalchemy.util import greenlet_spawn

from dbguard._core.tasks import running_loop
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, run_blocking, spawn
from dbguard._database import private
from dbguard._database.links import KEY, Link, Links
from dbguard._database.servers.base import ask
from dbguard._database.servers.kinds import BY_DIALECT, classify

KEPT_OPEN = 2.0
"""Seconds for which a side connection waits for more work. Some drivers are slow to connect."""

T = TypeVar("T")

on_side = contextvars.ContextVar("dbguard.side", default=False)
"""True in the thread or task of a side connection."""


class SideConnection:
    """Opens at its first use, with the app's own settings and listeners."""

    _connection: Any = None
    link: Link
    sound = False
    """Its last statement has succeeded."""
    stays = False
    """It is needed several times a second, so it stays open even behind a pooler."""

    def __init__(self, pool: Pool, dialect: Dialect, links: Links) -> None:
        self._pool, self.dialect, self._links = pool, dialect, links

    @property
    def session(self) -> int | None:
        self.open()
        return self.link.session

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def open(self, beside: Engine | None = None) -> None:
        """Give `beside` if this may be the engine's first connection, which sets its dialect up.

        With the same listeners, the two pools wait for each other until that is done.
        """
        if self._connection is None:
            self._pool.dispatch = self._pool.dispatch if beside is None else beside.pool.dispatch
            pooled = self._pool.connect()
            self.link = pooled.info.get(KEY) or self._links.add(private.record_of(pooled))
            self._connection, self.sound = pooled.dbapi_connection, True
            pooled.detach()  # Otherwise the end of the loop could cut its return to the pool short.

    def ask(self, statement: str) -> list[list[Any]]:
        self.open()
        self.link.asker, self.sound = self._links.asker(own=True), False
        try:
            rows = ask(self._connection, statement)
        finally:
            self.link.asker = None
        self.sound = True
        return rows

    def is_lost(self, error: Exception) -> bool:
        """Whether `error`, from opening or asking, means that the server cannot be reached."""
        if verdict := classify(error, connecting=True):
            return verdict[0] == "unreachable"
        # Some drivers give no code for a lost connection.
        coded = any(each.code_of(error) for each in BY_DIALECT.values())
        return self.is_open and isinstance(error, self.dialect.loaded_dbapi.Error) and not coded

    def close(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(Exception):
                self.dialect.do_terminate(self._connection)


Job = tuple[Callable[[SideConnection], object], Callable[[], object]]
"""What to do on a side connection, and what to call afterwards or if that cannot be done."""


class Errands:
    """Runs work as the engine's driver needs it: in a thread, or in a task for an async one."""

    new_pool: Callable[[], Pool]
    """Makes a pool like the engine's that has no gate."""

    def __init__(self, dialect: Dialect, links: Links) -> None:
        self._dialect, self._links, self.is_async = dialect, links, dialect.is_async
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop on which the engine was last used."""
        self.after_fork()

    def after_fork(self) -> None:
        self._spare: list[tuple[Future[Job], Parker, object]] = []
        """Side connections that wait for a job, each with the loop that it needs."""

    def aside(self, job: Job) -> None:
        """Run a `Job` on a side connection that has nothing else to do, so that none waits."""
        with contextlib.suppress(IndexError, InvalidStateError):  # None is waiting any more.
            given, parker, loop = self._spare.pop()
            if loop is self.loop or not self.is_async:
                given.set_result(job)
                if parker.wake():
                    return
        jobs = [job]
        self.start("side", partial(self._serve, jobs), lambda: [ended() for _, ended in jobs])

    def drop_spare(self) -> None:
        with contextlib.suppress(IndexError):
            self._spare.pop()[1].wake()

    def _serve(self, jobs: list[Job]) -> None:
        on_side.set(True)
        side = SideConnection(self.new_pool(), self._dialect, self._links)
        with contextlib.closing(side):
            while jobs:
                jobs[0][0](side)
                jobs.pop()[1]()
                # Behind a pooler, a connection that stays may be taking up one of its places.
                stays = side.stays or self._links.pooled is False
                if not (side.sound and stays) or side.link.severed:
                    return
                self.drop_spare()
                given, parker = Future[Job](), self.parker()
                self._spare.append((given, parker, running_loop()))
                try:
                    self.wait(parker.park(KEPT_OPEN))
                finally:
                    jobs += [] if given.cancel() else [given.result()]  # Too late to leave.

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
