"""Opens connections so that the wait for one can be ended."""

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Dialect
from sqlalchemy.util import greenlet_spawn

from dbguard._core.waiting import Signal, spawn
from dbguard._database import drivers
from dbguard._database.errands import Errands
from dbguard._database.links import Asker
from dbguard._database.overrides import override

ATTEMPTS = 3
"""How many times a connection is tried, if each attempt hangs while a later one succeeds."""

for_side: contextvars.ContextVar[object] = contextvars.ContextVar("dbguard.side", default=None)
"""Holds the `SideConnection` while dbguard opens a connection of its own."""


class ConnectTimeoutError(TimeoutError):
    """A subclass keeps its mark. asyncio replaces a plain `TimeoutError` that leaves a thread."""


class Opening(Asker):
    def __init__(self, now: float, *, last: bool) -> None:
        super().__init__(now)
        self.side, self.last = for_side.get(), last
        self.over = Signal()
        self.outcome: list[Any] = []
        """Only the first item counts: the connection, an error, "again" (retry) or "never"."""

    def end(self, outcome: Any) -> bool:
        self.outcome.append(outcome)
        first = self.outcome[0] is outcome  # Check before the waiter wakes and clears it.
        self.over.set()
        return first


class Openings:
    """Connects in another thread or task, as no driver exposes a socket to shut until then."""

    def __init__(
        self,
        dialect: Dialect,
        errands: Errands,
        clock: Callable[[], float],
        undo: contextlib.ExitStack,
    ) -> None:
        self._errands, self._clock = errands, clock
        self._bounds = () if dialect.is_async else drivers.TIMEOUTS.get(dialect.driver, ())
        self._took: deque[float] = deque(maxlen=5)
        self.after_fork()
        override(dialect, {"connect": partial(self._connect, dialect.connect)}, undo)

    def after_fork(self) -> None:
        self.all: set[Opening] = set()

    @property
    def usual(self) -> float:
        """Seconds that opening a connection takes: the least of the last five."""
        return min(self._took.copy(), default=0.0)

    def _connect(self, connect: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if for_side.get() is not None:
            kwargs |= dict.fromkeys(self._bounds, drivers.ANSWERS_WITHIN + int(4 * self.usual))
        for attempt in range(ATTEMPTS):
            opening = Opening(self._clock(), last=attempt == ATTEMPTS - 1)
            self._wait(opening, partial(connect, *args, **kwargs))
            outcome, opening.outcome[0] = opening.outcome[0], None
            if isinstance(outcome, BaseException):
                raise outcome
            if not isinstance(outcome, str):
                self._took.append(self._clock() - opening.since)
                return outcome
            if outcome == "never":
                break
        raise ConnectTimeoutError("The database did not answer a new connection.")

    def _wait(self, opening: Opening, connect: Callable[[], Any]) -> None:
        def work() -> None:
            try:
                connection = connect()
            except Exception as error:
                opening.end(error)
                return
            if not opening.end(connection):
                with contextlib.suppress(Exception):
                    connection.close()

        errands, context, task = self._errands, contextvars.copy_context(), None
        self.all.add(opening)
        try:
            if errands.is_async:
                task = spawn(greenlet_spawn(work), context)
                task.add_done_callback(lambda _: opening.outcome or opening.end("never"))
            elif not errands.start_thread("connect", partial(context.run, work)):
                work()
            while not opening.over.is_set:
                errands.wait(opening.over.wait(errands.parker()))
        except BaseException:
            if not opening.end("never") and not isinstance(opening.outcome[0], str | Exception):
                with contextlib.suppress(Exception):
                    opening.outcome[0].close()
            raise
        finally:
            self.all.discard(opening)
            if task is not None and opening.outcome and isinstance(opening.outcome[0], str):
                task.cancel()
