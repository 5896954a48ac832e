"""Asks the server what it is doing while something is slow, once for the whole fleet."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dbguard._admission.admission import Admission
from dbguard._core.ledger import PRIVATE, Ask, Reply, Write
from dbguard._core.log import LogOnce
from dbguard._core.tags import digest
from dbguard._database.errands import Alarm
from dbguard._database.liveness import View
from dbguard._database.servers.base import Database
from dbguard._database.servers.kinds import classify
from dbguard._database.side import Side, SideConnection
from dbguard._monitoring.inside import Sessions, inside
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Inside

EVERY = 0.5
"""The fewest seconds between looks. A look is one reading of the server's list of sessions."""
ASK_EVERY = 0.2
"""Seconds between checks of the ledger for another worker's look."""
KEPT = 2.0
"""Seconds for which a look is worth reading."""


@dataclass(slots=True)
class Look:
    took: float
    view: View | None = None
    """None if the server did not answer."""
    inside: Inside | None = None
    fresh: bool = False
    """Whether a new connection was opened for this look."""
    began: float = -math.inf
    """When the look began, on this worker's clock. An estimate errs on the early side."""


class Watcher:
    """Workers with the same role see the same sessions, so one looks and shares the result."""

    def __init__(
        self,
        database: Database,
        dialect: str,
        role: str,
        admission: Admission,
        side: Side,
        alarm: Alarm,
    ) -> None:
        self._database, self._dialect = database, dialect
        self._admission, self._side, self._alarm = admission, side, alarm
        self._turn, self._shared = f"{PRIVATE}looking {role}", f"{PRIVATE}look {role}"
        self._log = LogOnce(f'Database "{admission.gate.name}"')
        self.after_fork()

    def after_fork(self) -> None:
        self.last: Look | None = None
        self._seen_at = self._asked_at = self._began_at = -math.inf
        self._pending: list[tuple[Sessions | Exception, bool]] | None = None
        self._heard = ""
        self._own = False

    @property
    def inside(self) -> Inside | None:
        recent = self._admission.clock() - self._seen_at < KEPT
        return self.last.inside if recent and self.last is not None else None

    @property
    def answers(self) -> bool | None:
        recent = self._admission.clock() - self._seen_at < KEPT
        return self.last.view is not None if recent and self.last is not None else None

    def step(
        self,
        exchange: Callable[[Ask], Reply | None],
        worker: str,
        every: float,
        patience: float,
        now: float,
    ) -> Look | None:
        """Return a new look, if there is one. `every` is infinite while none is wanted."""
        if self._pending is not None:
            look = self._finish(patience, now)
            if look is not None:
                self._heard = dump(look, exclude={"began"}).decode()
                # After a failure, give up the turn sooner, since another worker may get through.
                lasts = EVERY + ASK_EVERY if look.view else max(0.001, EVERY - look.took)
                shared = Write(self._shared, self._heard, KEPT, force=True)
                exchange(Ask(None, (shared, Write(self._turn, "", lasts))))
                self.last, self._seen_at = look, now
            return look
        due = now >= self._began_at + every
        if not (due and (self._own or now >= self._asked_at + ASK_EVERY)):
            return None
        self._asked_at = now
        turn = Write(self._turn, "", patience + EVERY)
        reply = exchange(Ask(None, (turn,), (self._turn, self._shared)))
        self._own = reply is None or reply.notes[self._turn].owner == worker
        if self._own:
            self._begin(now)
        note = reply and reply.notes.get(self._shared)
        if not note or note.value == self._heard:
            return None
        self._heard = note.value
        if (look := load(Look, note.value)) is None:
            return None
        look.began = now - (KEPT - note.left) - look.took
        self.last, self._seen_at = look, look.began + look.took
        return look

    def _begin(self, now: float) -> None:
        pending: list[tuple[Sessions | Exception, bool]] = []

        def look(side: SideConnection) -> None:
            fresh = side.link is None
            try:
                pending.append((self._database.sessions(side), fresh))
            except Exception as error:
                lost = side.link is not None and not self._database.said_no(error)
                lost = lost and isinstance(error, side.dialect.loaded_dbapi.Error)
                pending.append((ConnectionError() if lost else error, fresh))
                raise
            finally:
                self._alarm.ring()

        self._pending, self._began_at = pending, now
        self._side.submit(self, look)

    def _finish(self, patience: float, now: float) -> Look | None:
        look = Look(now - self._began_at, began=self._began_at)
        if not self._pending and look.took < patience:
            return None
        pending, self._pending = self._pending, None
        if not pending:
            asked = self._side.working  # If the job never ran, the server is not at fault.
            self._side.give_up_after(patience - ASK_EVERY, now)
            return look if asked else None
        found, look.fresh = pending[0]
        if isinstance(found, Exception):
            verdict = classify(found, connecting=True)
            if verdict is None:
                self._log.problem("its sessions could not be listed", found)
            return look if verdict and verdict[0] == "unreachable" else None
        own = {each.id: each for each in found.others if each.own_role and each.id is not None}
        busy = frozenset(number for number, each in own.items() if each.busy)
        look.view = View(found.server, digest(found.role), found.replica, frozenset(own), busy)
        look.inside = inside(found, self._dialect)
        return look
