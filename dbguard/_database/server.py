"""Wires up the parts that look after an engine's connections from outside its requests."""

import contextlib
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future

from sqlalchemy.engine import Engine
from sqlalchemy.pool import Pool

from dbguard._admission.admission import Admission
from dbguard._core.ledger import SharedLedger
from dbguard._core.log import LogOnce
from dbguard._core.tags import digest
from dbguard._database import pools
from dbguard._database.cancels import Cancels
from dbguard._database.errands import Alarm, Errands
from dbguard._database.fleet import Fleet
from dbguard._database.hangs import Hangs
from dbguard._database.links import Link, Links
from dbguard._database.openings import Openings
from dbguard._database.pings import Pings
from dbguard._database.servers.base import Database
from dbguard._database.servers.kinds import BY_DIALECT
from dbguard._database.side import Side, SideConnection
from dbguard._database.supervisor import Supervisor
from dbguard._database.watcher import Watcher
from dbguard._monitoring.health import Health
from dbguard._monitoring.snapshot import Blocker


class Server:
    """One engine's parts. SQLite and unknown databases have no `links` and no `supervisor`."""

    pool: Pool
    new_pool: Callable[[], Pool]
    """Makes a pool like `pool` that has no gate."""
    links: Links | None = None
    supervisor: Supervisor | None = None

    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        ledger: Callable[[], SharedLedger],
        undo: contextlib.ExitStack,
    ) -> None:
        dialect, clock, side = engine.dialect, admission.clock, None
        self.database = database = BY_DIALECT.get(dialect.name, Database)(clock)
        self.errands = errands = Errands(is_async=dialect.is_async)
        self.health = Health()
        self._driver = f"{dialect.name}+{dialect.driver}"
        self._log = LogOnce(f'Database "{admission.gate.name}"')
        if database.has_sessions and pools.can_run_out(engine.pool):
            self.links = links = Links(engine, clock, undo)
            openings = Openings(dialect, errands, clock, undo)
            side = Side(lambda: self.new_pool(), dialect, links, openings, errands, clock)
        self._side = side
        self.pings = Pings(dialect, database, admission, errands, self.links, self.health)
        self.cancels = Cancels(database, admission, errands, side, alarm := Alarm())
        admission.start_cancel = self.cancels.start
        if side is not None:
            role = digest(engine.url.username or "")[:8]
            watcher = Watcher(database, dialect.name, role, admission, side, alarm)
            hangs = Hangs(admission, links, openings, self.health, self._ping)
            fleet = Fleet(admission, links, self.pings, self.health)
            parts = (errands, links, openings, side, self.cancels, watcher, hangs)
            self.supervisor = Supervisor(admission, ledger, alarm, self.health, fleet, *parts)
            undo.callback(self.supervisor.close)

    def disposed(self) -> None:
        if self._side is not None:
            self._side.close()

    def end_session(self, blocker: Blocker, loop: AbstractEventLoop) -> Future[bool]:
        """End a blocking session. The future says whether it was still in the same transaction.

        The future raises `ValueError` if the server forbids this.
        """
        database, outcome = self.database, Future[bool]()

        def end(side: SideConnection) -> None:
            try:
                side.open()
                if not outcome.set_running_or_notify_cancel():
                    return  # The operator has been told that nothing was done.
                outcome.set_result(database.end_session(blocker, side))
            except Exception as error:
                if outcome.running() and database.said_no(error):
                    outcome.set_exception(ValueError(database.may_not_end))
                elif not outcome.cancel():
                    outcome.set_exception(ConnectionError())

        assert self._side is not None
        self.errands.loop = self.errands.loop or loop
        self._side.apart(end)
        return outcome

    def after_fork(self) -> None:
        self.errands.after_fork()
        if self.supervisor is not None:
            self.supervisor.after_fork()

    def say_what_is_missing(self, link: Link | None) -> None:
        if link is None:
            missing = ["stop statements, look for locks or close dead connections"]
        else:
            stops = link.session if self.database.stops_from_side else link.cancel
            missing = ["stop statements on the server"] * (stops is None)
            missing += ["free a caller who waits on a dead connection"] * (link.socket is None)
        if missing and not self._driver.startswith("sqlite"):
            self._log.problem(
                f"with {self._driver}, dbguard queues requests but cannot {' or '.join(missing)}"
            )

    def _ping(self, may_open: bool) -> None:
        if may_open or pools.idle(self.pool):
            self.pings.start()
