"""Sends trivial statements, whose delay shows the state of the server or of a pooler's queue.

A ping goes on a connection that is on its way back to the pool. The app's transaction is then over,
so a ping that fails can fail nothing of the app's.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.pool import PoolProxiedConnection

from dbguard._admission.admission import Admission
from dbguard._admission.hold import TICK
from dbguard._admission.permit import Slot
from dbguard._core.policy import PING
from dbguard._core.waiting import Signal
from dbguard._database.links import KEY, Asker, Link, Links
from dbguard._database.servers.base import Database, ask
from dbguard._database.side import Errands
from dbguard._monitoring.health import Health

CALM_EVERY = 0.5
"""Seconds between pings while the gate has no use for more. They show what is normal."""
REPLACES_EVERY = 1.0
"""The fewest seconds between replacements of a pool whose address leads to a read-only server."""
OVERLAP = 0.025
"""Seconds that each statement of a count sleeps, so that they all run at the same time."""
OPENS_WITHIN = 0.15
"""Seconds for which each statement of a count waits for the others to get their connections."""


class Pings:
    connect: Callable[[], PoolProxiedConnection]
    """The pool's original `connect`, which bypasses the gate."""

    def __init__(
        self,
        database: Database,
        admission: Admission,
        errands: Errands,
        links: Links,
        health: Health,
    ) -> None:
        self.wanted = database.has_sessions
        """The next connection that returns is to carry a ping."""
        self._database, self._admission, self._errands = database, admission, errands
        self._links, self._health = links, health
        self._sent_at = self._replaced_at = -math.inf

    def plan(self, now: float) -> None:
        every = 1.5 * TICK if self._admission.gate.wants_sample else CALM_EVERY
        self.wanted |= self._admission.flags.enforcing and now - self._sent_at >= every

    def send(self, connection: Any, link: Link, *, reused: bool) -> None:
        """Ping if that is due, or if it would tell which server a new connection leads to."""
        admission, health, links = self._admission, self._health, self._links
        asks = links.pooled is None or (link.fresh and reused) or link.refused_write
        if not (self.wanted or link.refused_write or (asks and links.pooled is False)):
            return
        self.wanted = False
        self._sent_at = began = admission.clock()
        link.asker, link.spent = Asker(began, own=True), True  # It is kept only if all goes well.
        try:
            session = self._database.session(partial(ask, connection))
            health.answered_at = answered = admission.clock()
            health.answered_began = max(health.answered_began, began)
            admission.sample("ping", answered - began)
            identity = self._database.identity(partial(ask, connection)) if asks else None
            links.note(link, session, identity)
            if link.refused_write and identity is not None and identity.read_only:
                self._leave_read_only_server(began)
            link.spent = link.severed is not None
        except Exception:
            if link.severed:  # It was cut for taking too long, which is a reading too.
                admission.sample("ping", admission.clock() - began)
        finally:
            link.asker, link.refused_write = None, False

    def _leave_read_only_server(self, now: float) -> None:
        """After a failover, new connections may lead to the new primary. No open one is cut."""
        self._health.read_only_at = now
        if self._admission.flags.enforcing and now - self._replaced_at > REPLACES_EVERY:
            self._replaced_at = now
            for entry in self._links.entries():
                entry.invalidate(soft=True)

    def count_sessions(self, most: int, sessions: set[object]) -> list[Slot]:
        """Start overlapping sleeps, each of which adds its server session to `sessions`."""
        admission, errands, ready = self._admission, self._errands, Signal()
        connected: list[Link] = []

        def nap() -> None:
            with contextlib.suppress(Exception), contextlib.closing(self.connect()) as connection:
                connected.append(link := connection.info[KEY])
                if len(connected) == len(slots):
                    ready.set()
                errands.wait(ready.wait(errands.parker(), OPENS_WITHIN))
                link.asker = Asker(admission.clock(), own=True)
                try:
                    statement = self._database.nap.format(OVERLAP)
                    sessions.add(ask(connection.dbapi_connection, statement)[0][0])
                except BaseException as error:
                    if not self._database.said_no(error):
                        connection.invalidate()
                        raise
                    sessions.add(link)  # The server answered, so it had a session.
                finally:
                    link.asker = None

        with admission.locked() as now:
            gate = admission.gate
            free = gate.capacity - gate.reserve - len(gate.running)
            slots = [Slot(gate.lane(PING), 0, now) for _ in range(min(most, free))]
            for slot in slots:
                gate.force(slot, now)
        for slot in slots:
            errands.start("ping", nap, partial(admission.release, slot))
        return slots
