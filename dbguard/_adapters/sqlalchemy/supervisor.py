"""Each engine's background thread, which sends cancels, runs the watcher and talks to the fleet.

It is a thread and not a task, since a sync engine can block the event loop.
"""

import contextlib
import math
import secrets
import threading
from collections.abc import Callable
from functools import partial

from dbguard._adapters.sqlalchemy.cancels import Cancels
from dbguard._adapters.sqlalchemy.errands import Errands
from dbguard._adapters.sqlalchemy.hangs import Hangs
from dbguard._adapters.sqlalchemy.links import Links
from dbguard._adapters.sqlalchemy.openings import Openings
from dbguard._adapters.sqlalchemy.side import Side
from dbguard._adapters.sqlalchemy.watcher import Watcher
from dbguard._admission.admission import Admission
from dbguard._admission.backlog import LASTING
from dbguard._admission.fleet import POLL
from dbguard._admission.ledger import Ask, SharedLedger, Shares
from dbguard._core.flags import RuntimeFlags
from dbguard._core.lag import LoopProbe
from dbguard._core.log import LogOnce
from dbguard._core.policy import SLOW
from dbguard._core.waiting import ThreadParker, run_blocking

CALM_POLL = 0.05
"""Seconds between the thread's rounds while nothing is slow or waiting."""
IDLE_FOR = 30.0
"""Seconds without a checkout after which the thread ends."""
LEAST_PATIENCE = 0.4
"""The fewest seconds that the server gets to answer before it may count as silent."""


class Supervisor:
    def __init__(
        self,
        admission: Admission,
        flags: RuntimeFlags,
        ledger: Callable[[], SharedLedger],
        errands: Errands,
        links: Links,
        openings: Openings,
        side: Side,
        cancels: Cancels,
        watcher: Watcher,
        hangs: Hangs,
    ) -> None:
        self.watcher = watcher
        self._admission, self._flags, self._new_ledger = admission, flags, ledger
        self._errands, self._links, self._openings = errands, links, openings
        self._side, self._cancels, self._hangs = side, cancels, hangs
        self._log = LogOnce(f'Database "{admission.gate.name}"')
        self._closed = False
        admission.wake_fleet = lambda: self._parker.wake()
        links.on_pooled_change = self._join
        self._reset()

    def _reset(self) -> None:
        self.running = False
        self._worker = secrets.token_hex(8)
        self._parker, self._starting = ThreadParker(), threading.Lock()
        admission = self._admission
        self._probe = LoopProbe(admission.clock, lambda *woke: admission.gate.lag.woke(*woke))
        self._news: object = None

    def after_fork(self) -> None:
        self._reset()
        for part in (self._links, self._openings, self._side, self.watcher, self._hangs):
            part.after_fork()

    def start(self) -> None:
        if not self._starting.acquire(blocking=False):
            return
        try:
            if not self.running:
                self._join()
                threading.Thread(target=self._run, name="dbguard-engine", daemon=True).start()
                self.running = True
        except RuntimeError as error:
            self._log.problem("its thread could not be started", error)
        finally:
            self._starting.release()

    def close(self) -> None:
        self._closed = True
        self._parker.wake()

    def _join(self) -> None:
        """Update this worker's place in the fleet. A pooler is assumed until a ping shows none."""
        worker = self._worker * (self._flags.enforcing and not self._closed)
        fleet, pooled = self._admission.gate.fleet, self._links.pooled is not False
        if (fleet.worker, fleet.room.pooled) != (worker, pooled and bool(worker)):
            self._admission.join_fleet(worker, pooled=pooled)

    def _run(self) -> None:
        ledger, admission = self._new_ledger(), self._admission
        used_at = due = admission.clock()
        while not self._closed:
            gate, now = admission.gate, admission.clock()
            if gate.scheduler.permits or gate.scheduler.waiting or gate.silent:
                used_at = now
            if now - max(used_at, gate.returned_at) > IDLE_FOR and self._retire():
                return
            try:
                due = self._step(ledger, now - due, now)
            except Exception as error:
                self._log.problem("watching it failed; requests are not affected", error)
                due = now + CALM_POLL
            due = max(due, admission.clock())
            run_blocking(self._parker.park(max(0.001, due - admission.clock())))
        self._side.drop()
        if admission.gate.fleet.last.members:
            with contextlib.suppress(Exception):
                ledger.exchange(self._worker, Ask(Shares(0, 0, 0, False, 0)))

    def _retire(self) -> bool:
        with self._starting:
            # Clear this first, so that a checkout either starts a new thread or is seen below.
            self.running = False
            self.running = bool(self._admission.gate.scheduler.permits)
            return not self.running

    def _step(self, ledger: SharedLedger, late: float, now: float) -> float:
        admission, gate = self._admission, self._admission.gate
        self._join()
        lagging = self._lagging(late, now)
        due = self._cancels.follow(now, lagging=lagging)
        news = ledger.news()
        if (ask := admission.ask_fleet(news=news != self._news)) is not None:
            self._news, reply = news, None
            try:
                reply = ledger.exchange(self._worker, ask)
            finally:
                admission.hear_fleet(ask, reply)
        now = admission.clock()
        patience = max(LEAST_PATIENCE, 4 * self._openings.usual) + gate.scheduler.threshold
        every = self._hangs.review(now)
        if not lagging:
            exchange = partial(ledger.exchange, self._worker)
            look = self.watcher.step(exchange, self._worker, every, patience, now)
            if self._flags.enforcing:
                self._hangs.act(look, patience, now)
            self._side.give_up_after(2 * patience, now)
        binds = gate.fleet.binds and now - gate.returned_at < LASTING
        busy = binds or gate.scheduler.slow or gate.scheduler.waiting or every < math.inf
        return min(due, now + (POLL if busy else CALM_POLL))

    def _lagging(self, late: float, now: float) -> bool:
        """Whether this process runs late. An unread answer would then look like no answer."""
        gate, errands = self._admission.gate, self._errands
        # Refusals can keep the loop busy too, and then no waiter is there to measure that.
        refusing = now - gate.dispatcher.refused_at < LASTING
        in_doubt = refusing or any(permit.slow for permit in gate.scheduler.permits.copy())
        waited = self._probe.check(errands.loop if errands.is_async else None, send=in_doubt)
        if late > SLOW:
            gate.lag.woke(late, now)
        return max(late, waited) > SLOW
