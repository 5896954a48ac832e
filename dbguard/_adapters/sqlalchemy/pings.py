"""Sends trivial statements, whose delay shows the state of the server."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Dialect
from sqlalchemy.pool import PoolProxiedConnection

from dbguard._adapters.databases.base import Database
from dbguard._adapters.sqlalchemy.errands import Errands
from dbguard._adapters.sqlalchemy.links import Link, Links
from dbguard._core.policy import PING
from dbguard._gate.admission import Admission
from dbguard._gate.hold import TICK
from dbguard._gate.permit import Permit, Slot
from dbguard._monitoring.health import Health

CALM_EVERY = 0.5
"""Seconds between pings while the gate has no use for more. They show what is normal."""


class Pings:
    connect: Callable[[], PoolProxiedConnection]
    """The pool's original `connect`, which bypasses the gate."""

    def __init__(
        self,
        dialect: Dialect,
        database: Database,
        admission: Admission,
        errands: Errands,
        links: Links | None,
        health: Health,
    ) -> None:
        self.due = -math.inf
        """When the next checkout is to carry a ping."""
        self._dialect, self._database, self._admission = dialect, database, admission
        self._errands, self._links, self._health = errands, links, health
        self._slot: Slot | None = None

    def assign(self, permit: Permit, now: float) -> None:
        """Have a ping sent before this connection's first query, so that it needs no slot."""
        permit.ping |= self._admission.flags.enforcing
        self.due = now + (2 * TICK if self._admission.gate.wants_sample else CALM_EVERY)

    def time(self, connection: Any, link: Link) -> None:
        admission, health = self._admission, self._health
        began = admission.clock()
        found = self._database.ping(connection, self._dialect)
        health.pinged_at = admission.clock()
        health.ping = health.pinged_at - began
        health.answered_began = max(health.answered_began, began)
        admission.sample("ping", health.ping)
        if found is not None and self._links is not None:
            self._links.note(link, found)

    def start(self) -> None:
        """Ping on a connection of its own, unless such a ping is running or none is free."""
        admission, gate = self._admission, self._admission.gate
        with admission.locked() as now:
            if self._slot in gate.running or len(gate.running) >= gate.capacity - gate.reserve:
                return
            self._slot = slot = Slot(gate.lane(PING), 0, now)
            gate.force(slot, now)
        self._errands.start("ping", self._ping, partial(admission.release, slot))

    def _ping(self) -> None:
        links = self._links
        assert links is not None
        # Requests will meet any error themselves.
        with (
            contextlib.suppress(Exception),
            contextlib.ExitStack() as until_returned,
            contextlib.closing(self.connect()) as connection,
        ):
            try:
                with links.trivial(connection) as link:
                    self.time(connection, link)
                # Any rollback can hang, the pool's included.
                until_returned.enter_context(links.trivial(connection))
                connection.rollback()  # The pool may be set not to roll back.
            except BaseException:
                connection.invalidate()
                raise
