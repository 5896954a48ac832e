"""Asks the server what it is doing, while something is overdue."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dbguard._admission.admission import Admission
from dbguard._core.log import LogOnce
from dbguard._database.links import Links
from dbguard._database.servers.base import Database, Identity
from dbguard._database.side import Errands, SideConnection
from dbguard._monitoring.health import Health
from dbguard._monitoring.inside import inside
from dbguard._monitoring.snapshot import Inside

EVERY = 0.5
"""The fewest seconds between looks. A look is one reading of the server's list of sessions."""
KEPT = 2.0
"""Seconds for which a look is worth reading, unless the next one is planned for later."""
MOST_AT_ONCE = 3
"""The most looks that may be waiting for the server, each on a connection of its own."""


@dataclass(slots=True)
class Look:
    began: float
    inside: Inside | None = None
    """None if the server did not answer."""
    identity: Identity | None = None
    listed: frozenset[int | None] = frozenset()
    """The sessions of the app's own role."""
    busy: frozenset[int | None] = frozenset()


class Watcher:
    def __init__(
        self,
        database: Database,
        admission: Admission,
        links: Links,
        errands: Errands,
        health: Health,
    ) -> None:
        self._database, self._clock, self._links = database, admission.clock, links
        self._errands, self._health = errands, health
        self._log = LogOnce(f'Database "{admission.name}"')
        self._last: Look | None = None
        self._began_at = self._ended_at = -math.inf
        self._kept = KEPT
        self._pending: list[Look | None] | None = None
        """Gets the outcome of the look that is under way: None if it shows nothing."""
        self._under_way: set[object] = set()

    @property
    def recent(self) -> Look | None:
        return self._last if self._clock() - self._ended_at < self._kept else None

    def step(self, every: float, patience: float, now: float) -> Look | None:
        """Return a new look, if there is one. `every` is infinite while none is wanted."""
        self._kept = KEPT if every == math.inf or not self.recent else max(KEPT, every + EVERY)
        if self._pending is None:
            if every < math.inf and now - self._began_at >= every:
                self._begin(now)
            return None
        if not self._pending and now - self._began_at < patience:
            return None
        look, self._pending = self._pending[0] if self._pending else Look(self._began_at), None
        if look is not None:
            self._last, self._ended_at = look, now
        return look

    def _begin(self, now: float) -> None:
        pending: list[Look | None] = []
        self._pending, self._began_at = pending, now

        def ended() -> None:
            self._under_way.discard(ended)
            pending.append(None)  # If it has never run, the server is not at fault.

        if len(self._under_way) < MOST_AT_ONCE:
            self._under_way.add(ended)
            self._errands.aside((partial(self._look, now, pending.append), ended))

    def _look(self, began: float, report: Callable[[Look], None], side: SideConnection) -> None:
        database = self._database
        try:
            session = database.session(side.ask)
            self._health.answered_at = self._clock()
            self._links.note(side.link, session, identity := database.identity(side.ask))
            found = database.sessions(side)
            own = {each.id: each.busy for each in found.others if each.own_role}
            busy = frozenset(filter(own.get, own))
            report(Look(began, inside(found, side.dialect.name), identity, frozenset(own), busy))
        except Exception as error:
            if side.is_lost(error):
                report(Look(began))
            elif side.is_open:
                self._log.problem("its sessions could not be listed", error)
