"""Asks the server what it is doing while something is overdue, once for the whole fleet."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dbguard._admission.admission import Admission
from dbguard._core.ledger import PRIVATE, Ask, Reply, Write
from dbguard._core.log import LogOnce
from dbguard._database.links import Links
from dbguard._database.servers.base import Database, Identity
from dbguard._database.servers.kinds import classify
from dbguard._database.side import Errands, SideConnection
from dbguard._monitoring.health import Health
from dbguard._monitoring.inside import inside
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Inside

EVERY = 0.5
"""The fewest seconds between looks. A look is one reading of the server's list of sessions."""
ASK_EVERY = 0.2
"""Seconds between checks of the ledger for another worker's look."""
KEPT = 2.0
"""Seconds for which a look is worth reading."""
MOST_AT_ONCE = 3
"""The most looks that may be waiting for the server, each on a connection of its own."""


@dataclass(slots=True)
class Look:
    took: float = 0.0
    inside: Inside | None = None
    """None if the server did not answer."""
    identity: Identity | None = None
    known: frozenset[int] = frozenset()
    """The sessions of the app's own role."""
    busy: frozenset[int] = frozenset()
    began: float = -math.inf
    """When the look began, on this worker's clock. An estimate errs on the early side."""


class Watcher:
    """Workers with the same role see the same sessions, so one looks and shares the result."""

    def __init__(
        self,
        database: Database,
        role: str,
        admission: Admission,
        links: Links,
        errands: Errands,
        health: Health,
    ) -> None:
        self._database, self._admission, self._links = database, admission, links
        self._errands, self._health = errands, health
        # The number is the format of a look, which workers of two releases must not mix.
        self._turn, self._shared = f"{PRIVATE}looking 2 {role}", f"{PRIVATE}look 2 {role}"
        self._log = LogOnce(f'Database "{admission.name}"')
        self.after_fork()

    def after_fork(self) -> None:
        self._last: Look | None = None
        self._asked_at = self._began_at = -math.inf
        self._pending: list[Look | None] | None = None
        """Gets the outcome of the look that is under way: None if it shows nothing."""
        self._under_way: set[object] = set()
        self._heard = ""

    @property
    def recent(self) -> Look | None:
        last = self._last
        return last if last and self._admission.clock() - last.began - last.took < KEPT else None

    def step(
        self, exchange: Callable[[Ask], Reply | None], worker: str, every: float, patience: float
    ) -> Look | None:
        """Return a new look, if there is one. `every` is infinite while none is wanted."""
        now = self._admission.clock()
        if self._pending is not None:
            if not self._pending and now - self._began_at < patience:
                return None
            look, self._pending = self._pending[0] if self._pending else Look(), None
            if look is not None:
                look.began, look.took, self._last = self._began_at, now - self._began_at, look
                self._heard = dump(look, exclude={"began"}).decode()
                # After a failure, give up the turn sooner, since another worker may get through.
                lasts = EVERY + ASK_EVERY if look.inside else max(0.001, EVERY - look.took)
                shared = Write(self._shared, self._heard, KEPT, force=True)
                exchange(Ask(None, (shared, Write(self._turn, "", lasts))))
            return look
        if now - self._began_at < every or every == math.inf or now - self._asked_at < ASK_EVERY:
            return None
        self._asked_at, turn = now, Write(self._turn, "", patience + EVERY)
        reply = exchange(Ask(None, (turn,), (self._turn, self._shared)))
        # Only a look of its own tells this worker whether it is behind a pooler.
        if reply is None or reply.notes[self._turn].owner == worker or self._links.pooled is None:
            self._begin(now)
        note = reply and reply.notes.get(self._shared)
        if not note or note.value == self._heard:
            return None
        self._heard = note.value
        if (look := load(Look, note.value)) is not None:
            look.began, self._last = now - (KEPT - note.left) - look.took, look
        return look

    def _begin(self, now: float) -> None:
        pending: list[Look | None] = []
        self._pending, self._began_at = pending, now

        def ended() -> None:
            self._under_way.discard(ended)
            pending.append(None)  # If it has never run, the server is not at fault.

        if len(self._under_way) < MOST_AT_ONCE:
            self._under_way.add(ended)
            self._errands.aside((partial(self._look, pending.append), ended))

    def _look(self, report: Callable[[Look], None], side: SideConnection) -> None:
        database = self._database
        try:
            session = database.session(side.ask)
            self._health.answered_at = self._admission.clock()
            self._links.note(side.link, session, None)
            self._links.note(side.link, session, identity := database.identity(side.ask))
            found = database.sessions(side)
            own = {x.id: x for x in found.others if x.own_role and x.id is not None}
            busy = frozenset(number for number, each in own.items() if each.busy)
            report(Look(0, inside(found, side.dialect.name), identity, frozenset(own), busy))
        except Exception as error:
            verdict = classify(error, connecting=True)
            # Some drivers give no code for a lost connection.
            failed = side.is_open and isinstance(error, side.dialect.loaded_dbapi.Error)
            if verdict[0] == "unreachable" if verdict else failed and not database.said_no(error):
                report(Look())
            elif verdict is None:
                self._log.problem("its sessions could not be listed", error)
