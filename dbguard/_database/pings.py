"""Sends trivial statements, whose delay shows the state of the server."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Dialect
from sqlalchemy.pool import PoolProxiedConnection

from dbguard._admission.admission import Admission
from dbguard._admission.hold import TICK
from dbguard._admission.permit import Permit, Slot
from dbguard._core.policy import PING
from dbguard._core.waiting import Signal
from dbguard._database.errands import Errands
from dbguard._database.links import Link, Links
from dbguard._database.servers.base import Database, ask
from dbguard._monitoring.health import Health

CALM_EVERY = 0.5
"""Seconds between pings while the gate has no use for more. They show what is normal."""
OVERLAP = 0.025
"""Seconds that each statement of a count sleeps, so that they all run at the same time."""
OPENS_WITHIN = 0.15
"""Seconds for which each statement of a count waits for the others to get their connections."""

Send = Callable[[Any, Link], object]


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
        self._slots: list[Slot] = []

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
        if not any(slot in self._admission.gate.running for slot in self._slots):
            self._slots = self._take(1)
            self._start(self._slots, self.time)

    def count_sessions(self, most: int, sessions: set[object]) -> list[Slot]:
        """Start overlapping sleeps, each of which adds its server session to `sessions`."""
        slots, ready, errands = self._take(most), Signal(), self._errands
        connected: list[Link] = []

        def nap(connection: Any, link: Link) -> None:
            connected.append(link)
            if len(connected) == len(slots):
                ready.set()
            errands.wait(ready.wait(errands.parker(), OPENS_WITHIN))
            try:
                sessions.add(ask(connection, self._database.nap.format(OVERLAP))[0][0])
            except Exception as error:
                if not self._database.said_no(error):
                    raise
                sessions.add(link)  # The server answered, so it had a session.

        self._start(slots, nap)
        return slots

    def _take(self, most: int) -> list[Slot]:
        """Take up to `most` of the slots that are free, apart from the reserve."""
        gate = self._admission.gate
        with self._admission.locked() as now:
            free = gate.capacity - gate.reserve - len(gate.running)
            slots = [Slot(gate.lane(PING), 0, now) for _ in range(min(most, free))]
            for slot in slots:
                gate.force(slot, now)
        return slots

    def _start(self, slots: list[Slot], send: Send) -> None:
        for slot in slots:
            release = partial(self._admission.release, slot)
            self._errands.start("ping", partial(self._send, send), release)

    def _send(self, send: Send) -> None:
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
                    send(connection, link)
                # Any rollback can hang, the pool's included.
                until_returned.enter_context(links.trivial(connection))
                connection.rollback()  # The pool may be set not to roll back.
            except BaseException:
                connection.invalidate()
                raise
