"""Limits each attempt to open a connection, so that one that hangs is followed by another."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Dialect
from sqlalchemy.util import greenlet_spawn

from dbguard._core.flags import RuntimeFlags
from dbguard._database import drivers, private
from dbguard._database.links import Asker, Links
from dbguard._database.overrides import override
from dbguard._database.servers.kinds import classify
from dbguard._database.side import on_side

LEAST_LIMIT = 2
"""Seconds for one attempt on a server that usually answers at once. libpq allows no less."""
GIVE_UP_AFTER = 60.0
"""Seconds after which no further attempt begins. It is asyncpg's own limit."""


class ConnectTimeoutError(TimeoutError):
    """A subclass keeps its mark. asyncio replaces a plain `TimeoutError` that leaves a thread."""


class Connects:
    def __init__(self, links: Links, clock: Callable[[], float], flags: RuntimeFlags) -> None:
        self._links, self._clock, self._flags = links, clock, flags
        self._took: deque[float] = deque(maxlen=5)
        self._limited = True
        self.after_fork()

    def after_fork(self) -> None:
        self.waiting: dict[object, float] = {}
        """Since when each of the app's new connections has been waited for."""
        self._patient = threading.Lock()

    @property
    def usual(self) -> float:
        """Seconds that opening a connection takes: the least of the last five."""
        return min(self._took.copy(), default=0.0)

    def hook(self, dialect: Dialect, undo: contextlib.ExitStack) -> None:
        connect, names = dialect.connect, drivers.CONNECT_TIMEOUTS.get(dialect.driver, ())

        def attempt(args: Any, kwargs: Any, limit: int) -> Any:
            if not names:
                return private.await_(_within(limit, partial(connect, *args, **kwargs)))
            connection = connect(*args, **kwargs, **dict.fromkeys(names, limit))
            if drivers.lift_timeout(dialect.driver, connection):
                return connection
            self._limited = False
            connection.close()
            return connect(*args, **kwargs)

        def connect_limited(*args: Any, **kwargs: Any) -> Any:
            asker = self._links.asker()
            apps_own = any(name in kwargs for name in ("connect_timeout", "timeout", *names))
            can_limit = self._limited and (names or dialect.is_async)
            if not on_side.get():
                self.waiting[attempt_id := object()] = asker.since
            try:
                if can_limit and not apps_own and (self._flags.enforcing or on_side.get()):
                    return self._repeat(partial(attempt, args, kwargs), asker)
                connection = connect(*args, **kwargs)
                self._took.append(self._clock() - asker.since)
                return connection
            finally:
                if not on_side.get():
                    self.waiting.pop(attempt_id, None)

        override(dialect, {"connect": connect_limited}, undo)

    def _repeat(self, attempt: Callable[[int], Any], asker: Asker) -> Any:
        """Try until the server answers.

        Short attempts find a new server soon after a failover, but a slow server needs a long one.
        So one caller at a time doubles its limit, and its success raises the limit of all.
        """
        patient, limit = False, 0
        with contextlib.ExitStack() as until_done:
            while True:
                limit = 2 * limit if patient else LEAST_LIMIT + int(4 * self.usual)
                began = self._clock()
                try:
                    connection = attempt(limit)
                except Exception as error:
                    now, verdict = self._clock(), classify(error, connecting=True)
                    # An old libpq counts whole seconds, and so may stop up to one too soon.
                    hung = verdict and verdict[0] != "no room" and now - began >= limit - 1
                    if not hung or asker.has_other_answer or now - asker.since > GIVE_UP_AFTER:
                        raise
                    if not patient and (patient := self._patient.acquire(blocking=False)):
                        until_done.callback(self._patient.release)
                    if on_side.get() and not patient:
                        raise
                else:
                    self._took.append(self._clock() - began)
                    return connection


async def _within(seconds: float, connect: Callable[[], Any]) -> Any:
    """For async drivers, whose own limits may not cover the wait for the server's first answer."""
    try:
        async with asyncio.timeout(seconds):
            return await greenlet_spawn(connect)
    except TimeoutError as error:
        raise ConnectTimeoutError("The database did not answer a new connection.") from error
