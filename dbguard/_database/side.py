"""The side connection, for cancels and the watcher. It is outside the pool, which may be full."""

import contextlib
import math
from collections.abc import Callable, Hashable
from typing import Any

from sqlalchemy.engine import Dialect
from sqlalchemy.pool import Pool

from dbguard._core.errors import Overloaded
from dbguard._core.waiting import Parker, Signal
from dbguard._database.errands import Errands
from dbguard._database.links import Link, Links
from dbguard._database.openings import Openings, for_side
from dbguard._database.private import record_of
from dbguard._database.servers.base import ask

KEPT_OPEN = 2.0
"""Seconds for which the side connection stays open after its last use."""
LONGEST_WAIT = 30.0
"""The most seconds for which a side connection may wait in a pooler's queue."""
CLOSES_WITHIN = 0.5
"""Seconds for which `Side.close` waits for the connection to close."""

_inherited: list[object] = []
"""The parent's connections, kept alive after a fork, or a driver might end the parent's session."""


class SideConnection:
    def __init__(self, pool: Pool, dialect: Dialect, links: Links) -> None:
        self.dialect = dialect
        self.link: Link | None = None
        self.busy_since = math.inf
        self.over = self.answered = False
        self.closed = Signal()
        self.parker: Parker | None = None
        self._pool, self._links = pool, links
        self._connection: Any = None

    @property
    def session(self) -> int | None:
        self.open()
        return self.link.session if self.link else None

    def open(self) -> Any:
        if self._connection is None:
            for_side.set(self)
            pooled = self._pool.connect()
            self.link = self._links.disown(record_of(pooled))
            self._connection = pooled.dbapi_connection
            pooled.detach()  # Otherwise the end of the loop could cut its return to the pool short.
        return self._connection

    def ask(self, statement: str) -> list[list[Any]]:
        rows = ask(self.open(), statement)
        self.open().rollback()  # PostgreSQL's view of its sessions is frozen in a transaction.
        self.answered = True
        return rows

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self.link, self.answered = None, False
        if connection is not None:
            with contextlib.suppress(Exception):
                self.dialect.do_terminate(connection)

    def ended(self) -> None:
        self.over = True
        self.closed.set()


class Side:
    """Runs jobs on the side connection, in a thread or task that ends when it has none left."""

    def __init__(
        self,
        new_pool: Callable[[], Pool],
        dialect: Dialect,
        links: Links,
        openings: Openings,
        errands: Errands,
        clock: Callable[[], float],
    ) -> None:
        self._new_pool, self._dialect, self._links = new_pool, dialect, links
        self._openings, self._errands, self._clock = openings, errands, clock
        self._jobs: dict[Hashable, Callable[[SideConnection], None]] = {}
        self._current: SideConnection | None = None
        self._dropped = 0

    def after_fork(self) -> None:
        _inherited.append(self._current)
        self._jobs, self._current = {}, None

    def submit(self, key: Hashable, job: Callable[[SideConnection], None]) -> None:
        """Queue `job`. Only the supervisor calls this. If `job` raises, the connection closes."""
        self._jobs[key] = job
        if (side := self._current) is None or side.over:
            side = self._current = SideConnection(self._new_pool(), self._dialect, self._links)
            self._errands.start("side", lambda: self._work(side), side.ended)
        elif side.parker is not None:
            side.parker.wake()

    def apart(self, job: Callable[[SideConnection], None]) -> None:
        """Run `job` on a new connection of its own. Any thread may call this."""
        side = SideConnection(self._new_pool(), self._dialect, self._links)

        def work() -> None:
            with contextlib.closing(side):
                job(side)

        self._errands.start("side", work)

    @property
    def working(self) -> bool:
        return self._current is not None and not self._current.over

    def give_up_after(self, patience: float, now: float) -> None:
        """Drop the side connection if its job has hung for `patience` seconds.

        A pooler keeps a client in its queue even after the client has left. So a connection that a
        pooler has accepted but not yet served gets twice as long after each drop.
        """
        side = self._current
        if side is None or side.over or now - side.busy_since < patience:
            return
        if self._links.pooled and side.link is not None and not side.answered:
            if now - side.busy_since < min(patience * 2**self._dropped, LONGEST_WAIT):
                return
            self._dropped = min(self._dropped + 1, 10)
        self.drop()

    def close(self) -> None:
        """Drop the connection and wait for it to close. Call this only where a driver may block."""
        side, errands = self._current, self._errands
        self.drop()
        if side is not None:
            with contextlib.suppress(Exception):
                errands.wait(side.closed.wait(errands.parker(), CLOSES_WITHIN))

    def drop(self) -> None:
        """Abandon the connection and its jobs, without waiting for the server."""
        side, self._current = self._current, None
        self._jobs.clear()
        if side is None:
            return
        side.over = True
        if (link := side.link) is not None and side.busy_since < math.inf:
            link.sever(Overloaded())
        for opening in self._openings.all.copy():
            if opening.side is side:
                opening.end("never")
        if side.parker is not None:
            side.parker.wake()

    def _work(self, side: SideConnection) -> None:
        side.parker, used_at = self._errands.parker(), self._clock()
        try:
            while not side.over and (self._jobs or self._clock() - used_at < KEPT_OPEN):
                if not self._jobs:
                    self._errands.wait(side.parker.park(KEPT_OPEN / 4))
                    continue
                side.busy_since = self._clock()
                try:
                    self._jobs.pop(next(iter(self._jobs.copy())))(side)
                    self._dropped = 0
                    if self._links.pooled is not False:  # It may be taking up a place in a pooler.
                        side.close()
                except Exception:
                    side.close()
                side.busy_since, used_at = math.inf, self._clock()
        finally:
            side.over = True
            side.close()
