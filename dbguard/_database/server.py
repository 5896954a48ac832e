"""Joins the parts that look after an engine's connections from outside its requests."""

import contextlib
import math
import secrets
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import NamedTuple

from sqlalchemy.engine import Engine

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING
from dbguard._core.lag import LoopProbe
from dbguard._core.ledger import SharedLedger
from dbguard._core.policy import SLOW
from dbguard._core.tags import digest
from dbguard._database.cancels import Cancels
from dbguard._database.connects import Connects
from dbguard._database.fleet import Fleet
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
"""Seconds between rounds while nothing is slow or waiting."""
IDLE_FOR = 10.0
"""Seconds without a checkout after which the rounds stop."""
LEAST_PATIENCE = 0.4
"""The fewest seconds that the server gets to answer before it may count as silent."""


class Services(NamedTuple):
    """What all engines of a guard share."""

    watching: Supervisor
    cancelling: Supervisor
    """Cancels have a thread to themselves, since the other rounds may wait for Redis."""
    on_use: Callable[[], None]
    """Called when an engine for a database server comes into use."""
    on_commit: Callable[[], None]


class Server:
    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        ledger: Callable[[], SharedLedger],
        services: Services,
        *,
        gated: bool,
    ) -> None:
        dialect, clock, flags = engine.dialect, admission.clock, admission.flags
        self._admission, self._new_ledger, self._services = admission, ledger, services
        self.database = database = BY_DIALECT.get(dialect.name, Database)()
        self.gated = gated
        self.watched = gated and database.has_sessions
        """Whether there are rounds. SQLite and unknown databases have no sessions to look at."""
        self.health = health = Health()
        self.links = links = Links(dialect.driver, clock, flags)
        self.errands = errands = Errands(dialect, links)
        self.pings = Pings(database, admission, errands, links, health)
        self.cancels = Cancels(database, admission, links, errands, services.cancelling)
        self._connects = Connects(links, clock, flags)
        self._hangs = Hangs(admission, links, self._connects, self.cancels, health)
        role = digest(engine.url.username or "")[:8]
        self.watcher = Watcher(database, role, admission, links, errands, health)
        # A route keeps its gate for good. So nothing that the gate holds may keep the engine alive.
        cancels, pings = weakref.proxy(self.cancels), weakref.proxy(self.pings)
        admission.start_cancel = lambda permit: cancels.start(permit)
        self.fleet = Fleet(admission, links, pings, health) if self.watched else None
        self._reset()

    def _reset(self) -> None:
        self.asleep = self.watched
        """The rounds have stopped, so the next checkout must call `wake`."""
        self._worker, admission = secrets.token_hex(8), self._admission
        self._probe = LoopProbe(admission.clock, lambda *woke: admission.lag.woke(*woke))
        self._used_at = -math.inf

    def after_fork(self) -> None:
        self._reset()
        self.links.forget()
        vars(self).pop("_ledger", None)
        for part in (
            self.errands,
            self.cancels,
            self._connects,
            self._hangs,
            self.watcher,
            self.fleet,
        ):
            if part is not None:
                part.after_fork()

    def hook(self, engine: Engine, undo: contextlib.ExitStack) -> None:
        undo.callback(self.links.forget)
        undo.callback(self.errands.drop_spare)
        if self.watched:
            self.links.hook(engine, undo)
            self._connects.hook(engine.dialect, undo)

    def wake(self) -> None:
        self.asleep = False
        self._used_at = self._admission.clock()
        self._services.watching.plan(self)
        self._services.on_use()

    def round(self, now: float) -> float:
        admission, gate, fleet = self._admission, self._admission.gate, self.fleet
        assert fleet is not None
        if not gate.idle or gate.silent:
            self._used_at = now
        idle = now - max(self._used_at, self.health.answered_began) > IDLE_FOR
        if idle or self._services.watching.closed:
            fleet.leave(self._ledger, self._worker)
            self.asleep = True  # Set first, so that a checkout either wakes it or is seen here.
            if not gate.running or self._services.watching.closed:
                return math.inf
            self.asleep = False
        lagging = self._lagging(now)
        for permit in admission.permits():
            self.health.has_overtaken(permit, now)
        self.pings.plan(now)
        fleet.step(self._ledger, self._worker, now)
        every = self._watch(admission.clock(), lagging=lagging)
        shared = fleet.budget < math.inf and now - self.health.answered_began < LASTING
        busy = gate.waiting or shared or gate.wants_sample or every < math.inf
        return now + (POLL if busy else CALM_POLL)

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

    @cached_property
    def _ledger(self) -> SharedLedger:
        return self._new_ledger()

    def _watch(self, now: float, *, lagging: bool) -> float:
        """Look into the server if anything is overdue. Returns the seconds between looks."""
        admission = self._admission
        patience = max(LEAST_PATIENCE, 4 * self._connects.usual) + admission.slow_after(now)
        every = self._hangs.review(patience, now)
        if lagging:
            return every
        exchange = partial(self._ledger.exchange, self._worker)
        look = self.watcher.step(exchange, self._worker, every, patience)
        if admission.flags.enforcing:
            self._hangs.act(look, patience, admission.clock())
        return every

    def _lagging(self, now: float) -> bool:
        """Whether this process runs late. An unread answer would then look like no answer."""
        admission, errands = self._admission, self.errands
        # Refusals can keep the loop busy too, and then no waiter is there to measure that.
        refusing = admission.refused_ago(now) < LASTING
        in_doubt = refusing or any(now - permit.since > SLOW for permit in admission.permits())
        waited = self._probe.check(errands.loop if errands.is_async else None, send=in_doubt)
        if (late := self._services.watching.overslept) > SLOW:
            admission.lag.woke(late, now)
        return max(late, waited) > SLOW
