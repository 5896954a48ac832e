"""Each engine's background thread, which sends cancels, runs the watcher and talks to the fleet.

It is a thread and not a task, since a sync engine can block the event loop.
"""

import math
import secrets
import threading
from collections.abc import Callable
from functools import partial

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING
from dbguard._core.lag import LoopProbe
from dbguard._core.ledger import SharedLedger
from dbguard._core.log import LogOnce
from dbguard._core.policy import SLOW
from dbguard._database.cancels import Cancels
from dbguard._database.errands import Alarm, Errands
from dbguard._database.fleet import Fleet
from dbguard._database.hangs import Hangs
from dbguard._database.links import Links
from dbguard._database.openings import Openings
from dbguard._database.side import Side
from dbguard._database.watcher import Watcher
from dbguard._monitoring.health import Health

POLL = 0.02
"""Seconds between the thread's rounds while something is slow or waiting."""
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
        ledger: Callable[[], SharedLedger],
        alarm: Alarm,
        health: Health,
        fleet: Fleet,
        errands: Errands,
        links: Links,
        openings: Openings,
        side: Side,
        cancels: Cancels,
        watcher: Watcher,
        hangs: Hangs,
    ) -> None:
        self.watcher, self.fleet = watcher, fleet
        self._admission, self._new_ledger = admission, ledger
        self._alarm, self._health = alarm, health
        self._errands, self._links, self._openings = errands, links, openings
        self._side, self._cancels, self._hangs = side, cancels, hangs
        self._log = LogOnce(f'Database "{admission.gate.name}"')
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        self.running = False
        self._worker = secrets.token_hex(8)
        self._starting = threading.Lock()
        admission = self._admission
        self._probe = LoopProbe(admission.clock, lambda *woke: admission.lag.woke(*woke))

    def after_fork(self) -> None:
        self._reset()
        connections = self._links, self._openings, self._side
        for part in (*connections, self._alarm, self.fleet, self.watcher, self._hangs):
            part.after_fork()

    def start(self) -> None:
        if not self._starting.acquire(blocking=False):
            return
        try:
            if not self.running:
                threading.Thread(target=self._run, name="dbguard-engine", daemon=True).start()
                self.running = True
        except RuntimeError as error:
            self._log.problem("its thread could not be started", error)
        finally:
            self._starting.release()

    def close(self) -> None:
        self._closed = True
        self._alarm.ring()

    def _run(self) -> None:
        ledger, admission = self._new_ledger(), self._admission
        used_at = due = admission.clock()
        while not self._closed:
            gate, now = admission.gate, admission.clock()
            if not gate.idle or gate.silent:
                used_at = now
            if now - max(used_at, self._health.answered_began) > IDLE_FOR and self._retire(ledger):
                return
            try:
                due = self._step(ledger, now - due, now)
            except Exception as error:
                self._log.problem("watching it failed; requests are not affected", error)
                due = now + CALM_POLL
            due = max(due, admission.clock())
            self._alarm.sleep(max(0.001, due - admission.clock()))
        self._side.drop()
        self.fleet.leave(ledger, self._worker)

    def _retire(self, ledger: SharedLedger) -> bool:
        self.fleet.leave(ledger, self._worker)
        with self._starting:
            # Clear this first, so that a checkout either starts a new thread or is seen below.
            self.running = False
            self.running = bool(self._admission.gate.running)
            return not self.running

    def _step(self, ledger: SharedLedger, late: float, now: float) -> float:
        admission, gate = self._admission, self._admission.gate
        lagging = self._lagging(late, now)
        due = self._cancels.follow(now, lagging=lagging)
        for permit in admission.permits():
            self._health.has_overtaken(permit, now)
        self.fleet.step(ledger, self._worker, now)
        now = admission.clock()
        patience = max(LEAST_PATIENCE, 4 * self._openings.usual) + admission.slow_after(now)
        every = self._hangs.review(now)
        if not lagging:
            exchange = partial(ledger.exchange, self._worker)
            look = self.watcher.step(exchange, self._worker, every, patience, now)
            if admission.flags.enforcing:
                self._hangs.act(look, patience, now)
            self._side.give_up_after(2 * patience, now)
        shared = self.fleet.budget < math.inf and now - self._health.answered_began < LASTING
        busy = gate.waiting or shared or gate.wants_sample or every < math.inf
        return min(due, now + (POLL if busy else CALM_POLL))

    def _lagging(self, late: float, now: float) -> bool:
        """Whether this process runs late. An unread answer would then look like no answer."""
        admission, errands = self._admission, self._errands
        # Refusals can keep the loop busy too, and then no waiter is there to measure that.
        refusing = admission.refused_ago(now) < LASTING
        in_doubt = refusing or any(now - permit.since > SLOW for permit in admission.permits())
        waited = self._probe.check(errands.loop if errands.is_async else None, send=in_doubt)
        if late > SLOW:
            admission.lag.woke(late, now)
        return max(late, waited) > SLOW
