"""Joins the parts that look after an engine's connections from outside its requests."""

import contextlib
import math
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from sqlalchemy.engine import Engine

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING
from dbguard._core.lateness import LoopProbe
from dbguard._core.policy import SLOW
from dbguard._database import pools
from dbguard._database.budget import Board, FleetBudget
from dbguard._database.cancels import Cancels
from dbguard._database.connects import Connects
from dbguard._database.hangs import Hangs
from dbguard._database.links import Links
from dbguard._database.pings import Pings
from dbguard._database.servers.base import Database
from dbguard._database.servers.kinds import BY_DIALECT
from dbguard._database.side import Errands, SideConnection
from dbguard._database.supervisor import Supervisor
from dbguard._database.watcher import Watcher
from dbguard._monitoring.health import Health
from dbguard._monitoring.snapshot import Blocker

POLL = 0.02
"""Seconds between rounds while something is slow or waiting."""
CALM_POLL = 0.05
"""Seconds between rounds while connections are held, but nothing is slow or waiting."""
IDLE_FOR = 10.0
"""Seconds without a checkout after which an engine is no longer in use."""
LEAST_PATIENCE = 0.4
"""The fewest seconds that the server gets to answer before it may count as silent."""


class Services(NamedTuple):
    """What all engines of a guard share."""

    supervisor: Supervisor
    in_use: dict[Any, None]
    """A weak reference to the hooks of each engine that is in use."""
    all: Callable[[], list[Any]]
    """Returns the hooks of all engines."""
    on_use: Callable[[], None]
    """Called when an engine for a database server comes into use."""
    on_commit: Callable[[], None]


class Server:
    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        board: Board,
        services: Services,
        listing: object,
    ) -> None:
        """`listing` stands for the engine in `Services.in_use`."""
        dialect, clock, flags = engine.dialect, admission.clock, admission.flags
        self._admission, self._services = admission, services
        self.database = database = BY_DIALECT.get(dialect.name, Database)()
        self._listing, self.gated = listing, pools.can_run_out(engine.pool)
        self.watched = self.gated and database.has_sessions
        """SQLite and unknown databases have no sessions to look at."""
        self.health = health = Health()
        self.links = links = Links(dialect.driver, clock, flags)
        self.errands = errands = Errands(dialect, links)
        self.pings = Pings(database, admission, errands, links, health)
        self.cancels = Cancels(database, admission, links, errands, services.supervisor)
        self._connects = Connects(links, clock, flags)
        # A route keeps its gate for good. So nothing that the gate holds may keep the engine alive.
        cancels, pings = weakref.proxy(self.cancels), weakref.proxy(self.pings)
        admission.start_cancel = lambda permit: cancels.start(permit)
        self.fleet = FleetBudget(admission, links, pings, board) if self.watched else None
        self.replicas: list[Any] = []
        """A `Replica` for each replica of this engine, or the one for this engine itself."""
        self._reset()

    def _reset(self) -> None:
        admission, links, health = self._admission, self.links, self.health
        self.asleep = True
        """No round is about to come, so the next checkout must call `wake`."""
        self.watcher = Watcher(self.database, admission, links, self.errands, health)
        self._hangs = Hangs(admission, links, self._connects, self.cancels, health)
        self._probe = LoopProbe(admission.clock, lambda *woke: admission.lateness.woke(*woke))
        self._used_at, self._removed = -math.inf, False
        if not self.gated:  # Its checkouts are not seen.
            self._services.in_use[self._listing] = None

    def after_fork(self) -> None:
        self._services.in_use.pop(self._listing, None)
        self._reset()
        self.links.forget()
        parts: list[Any] = [self.errands, self.cancels, self._connects, self.fleet, *self.replicas]
        for part in filter(None, parts):
            part.after_fork()

    def hook(self, engine: Engine, undo: contextlib.ExitStack) -> None:
        if self.watched:
            self.links.hook(engine, undo)
            self._connects.hook(engine.dialect, undo)

    def remove(self) -> None:
        self._removed = True
        self._services.in_use.pop(self._listing, None)
        for replica in self.replicas.copy():
            replica.own.server.replicas.remove(replica)
            replica.primary.server.replicas.remove(replica)
        self.links.forget()
        self.errands.drop_spare()
        if self.fleet is not None:
            self.fleet.leave()

    @property
    def in_use(self) -> bool:
        return self._listing in self._services.in_use

    def wake(self) -> None:
        if not self._removed:
            self.asleep, self._used_at = False, self._admission.clock()
            self._services.in_use[self._listing] = None
            self._services.supervisor.plan(
                self, self._used_at + (POLL if self.watched else LASTING)
            )
            for replica in self.replicas:
                self._services.supervisor.plan(replica)
            if self.watched:
                self._services.on_use()

    def round(self, now: float) -> float:
        if self._removed:
            return math.inf
        admission, gate, fleet = self._admission, self._admission.gate, self.fleet
        with admission.locked():  # So that a checkout is either seen here, or finds it asleep.
            busy = gate.running or gate.waiting or gate.silent
            if busy or not (self.watched or self.asleep):  # Rare rounds cannot see each hold.
                self._used_at = now
            self.asleep = not (busy or (self.watched and now - self._used_at < 4 * CALM_POLL))
            if idle := now - self._used_at >= IDLE_FOR:
                self._services.in_use.pop(self._listing, None)
        if fleet is None:
            return math.inf if idle else now + IDLE_FOR
        if idle:
            fleet.leave()
            return math.inf
        lagging = self._lagging(now)
        for permit in admission.permits():
            self.health.has_overtaken(permit, now)
        self.pings.plan(now)
        fleet.step(now)
        every = self._watch(now, lagging=lagging)
        shared = fleet.budget < math.inf and now - self._used_at < LASTING
        if gate.waiting or shared or gate.wants_sample or every < math.inf:
            return now + POLL
        if not self.asleep:
            return now + CALM_POLL
        return now + (LASTING if fleet.has_joined or not gate.idle else IDLE_FOR)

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

        self.errands.loop = self.errands.loop or loop
        self.errands.aside((end, outcome.cancel))
        return outcome

    def _watch(self, now: float, *, lagging: bool) -> float:
        """Look into the server if anything is overdue. Returns the seconds between looks."""
        admission = self._admission
        patience = max(LEAST_PATIENCE, 4 * self._connects.usual) + admission.slow_after(now)
        every = self._hangs.review(patience, now)
        if not lagging:
            self._hangs.act(self.watcher.step(every, patience, now), patience, now)
        return every

    def _lagging(self, now: float) -> bool:
        """Whether this process runs late. An unread answer would then look like no answer."""
        admission, errands = self._admission, self.errands
        # Refusals can keep the loop busy too, and then no waiter is there to measure that.
        refusing = admission.refused_ago(now) < LASTING
        in_doubt = refusing or any(now - permit.since > SLOW for permit in admission.permits())
        waited = self._probe.check(errands.loop if errands.is_async else None, send=in_doubt)
        if (late := self._services.supervisor.overslept) > SLOW:
            admission.lateness.woke(late, now)
        return max(late, waited) > SLOW
