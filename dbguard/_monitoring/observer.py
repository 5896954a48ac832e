"""The thread that keeps the diagnosis, the incidents and the slow log up to date.

It is a thread and not a task, because it has to notice a blocked event loop.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import AsyncIterator
from typing import Protocol

from dbguard._core.lifecycle import no_fork
from dbguard._core.log import LogOnce
from dbguard._core.tasks import running_loop
from dbguard._monitoring.collector import Collector
from dbguard._monitoring.diagnoser import Diagnoser
from dbguard._monitoring.fingerprints import tokenize
from dbguard._monitoring.history import History
from dbguard._monitoring.slow_log import SlowLog

LOOK_EVERY = 0.25
"""Seconds between looks. The operator is promised the cause in 2 s, and that takes several."""
SAMPLE_EVERY = 1 - LOOK_EVERY / 2
"""The chart and the slow log are updated by the look that is nearest to a second later."""


class Reports(Protocol):
    """The snapshots of the other workers."""

    def of_others(self) -> tuple[list[bytes], int]:
        """Ask, wait, and return the snapshots that came in time and the number of workers."""

    def answer(self) -> None:
        """Send this worker's snapshot if another has asked for it. Every look calls this."""

    def close(self) -> None: ...


class Observer:
    def __init__(
        self, collector: Collector, diagnoser: Diagnoser, history: History, reports: Reports
    ) -> None:
        self._collector, self._diagnoser = collector, diagnoser
        self._history, self._reports = history, reports
        self._log = LogOnce("The diagnosis")
        self.after_fork()

    def after_fork(self) -> None:
        self._stop: threading.Event | None = None
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self._slow_log = SlowLog()

    def forget(self) -> None:
        """Start afresh, and remove the stored incidents too."""
        with self._lock:
            self._diagnoser.leave()
            self._history.forget()
            self._collector.after_fork()
            self._diagnoser.after_fork()
            self._slow_log = SlowLog()

    def start(self) -> None:
        """Start the thread unless it is running, and watch the caller's event loop."""
        lateness = self._collector.lateness
        lateness.loop = running_loop() or lateness.loop
        if self._stop is None and self._starting.acquire(blocking=False):
            try:
                self._stop = stop = threading.Event()
                arguments = (weakref.ref(self), stop)  # A guard that is dropped ends its thread.
                name = "dbguard-observer"
                threading.Thread(target=_run, args=arguments, name=name, daemon=True).start()
            except RuntimeError as error:
                self._log.problem("its thread could not be started", error)
            finally:
                self._starting.release()

    def stop(self) -> None:
        if self._stop is not None:
            self._stop.set()
            self._stop = None
        self._reports.close()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._load_tokenizers()
        self.start()
        try:
            yield
        finally:
            self.stop()

    def look(self) -> None:
        collector, history = self._collector, self._history
        try:
            with self._lock:
                collector.lateness.probe()
                for job in list(collector.job_runner.jobs.values()):
                    job.keep_accounts()
                if collector.usage.sampled_at == -math.inf:  # This is the first look.
                    self._load_tokenizers()
                    history.read()
                found = self._diagnoser.confer(stay=history.open is not None)
                history.follow(*found, list(collector.controls.described()))
                if (now := collector.clock.now()) - collector.usage.sampled_at >= SAMPLE_EVERY:
                    collector.usage.sample(collector.engines(), now, int(collector.clock.unix()))
                    for engine, gate in collector.gates(idle_lanes=False):
                        self._slow_log.look(engine, gate, now)
                if self._stop is not None:
                    self._reports.answer()
        except Exception as error:
            self._log.problem("it failed; requests are not affected", error)

    def leave(self) -> None:
        """Save the incident and withdraw, so that another worker takes the lead at once."""
        with self._lock, contextlib.suppress(Exception):
            self._history.save()
            self._diagnoser.leave()
            self._reports.close()

    def _load_tokenizers(self) -> None:
        """Import sqlglot now, since that is too slow to do when an overload begins."""
        with no_fork:
            for engine in self._collector.engines():
                tokenize("", engine.dialect)


def _run(observer: "weakref.ref[Observer]", stop: threading.Event) -> None:
    while not stop.wait(LOOK_EVERY) and (alive := observer()) is not None:
        alive.look()
        del alive
    if (alive := observer()) is not None:
        alive.leave()
