"""A thread that keeps the diagnosis and the history up, and logs slow statements.

It is no task, since a blocked event loop is one of the things that it has to see.
"""

import contextlib
import math
import threading
import weakref
from collections import Counter
from collections.abc import AsyncIterator
from typing import Protocol

from dbguard._core.lifecycle import no_fork
from dbguard._core.log import LogOnce, logger
from dbguard._core.shape import Shape
from dbguard._core.tasks import running_loop
from dbguard._monitoring.collector import Collector
from dbguard._monitoring.diagnoser import Diagnoser
from dbguard._monitoring.fingerprints import fingerprint, tokenize
from dbguard._monitoring.history import History
from dbguard._monitoring.statements import SLOW
from dbguard._monitoring.words import duration

LOOK_EVERY = 0.25
HISTORY = 120
LANES_IN_HISTORY = 8
SLOW_LOG_EVERY = 60.0
SLOW_LOG_MOST = 10


class Reports(Protocol):
    """The snapshots of the other workers."""

    def of_others(self) -> tuple[list[bytes], int]:
        """Blocks. Those that came in time, and how many workers there are in all."""

    def answer(self) -> None:
        """Called several times a second, in case somebody has asked for this worker's."""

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
        self._sampled_at = self._slow_log_at = -math.inf
        self._used: dict[str, float] = {}
        self._slow_logged: set[str] = set()

    def forget(self) -> None:
        with self._lock:
            self._diagnoser.leave()
            self._history.forget()
            self._collector.after_fork()
            self._diagnoser.after_fork()
            self._sampled_at = self._slow_log_at = -math.inf

    def start(self) -> None:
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
                if self._sampled_at == -math.inf:
                    self._load_tokenizers()
                    history.read()
                found = self._diagnoser.confer(stay=history.open is not None)
                history.follow(*found, list(collector.controls._described()))
                if (now := collector.clock.now()) - self._sampled_at >= 1 - LOOK_EVERY / 2:
                    self._sample(now)
                if self._stop is not None:
                    self._reports.answer()
        except Exception as error:
            self._log.problem("it failed; requests are not affected", error)

    def leave(self) -> None:
        """So that another worker takes the lead at once."""
        with self._lock, contextlib.suppress(Exception):
            self._history.save()
            self._diagnoser.leave()
            self._reports.close()

    def _load_tokenizers(self) -> None:
        """Now, rather than when an overload begins."""
        with no_fork:
            for engine in self._collector.engines():
                tokenize("", engine.dialect)

    def _sample(self, now: float) -> None:
        collector, used = self._collector, Counter[str]()
        for engine, gate in collector.gates():
            slow = engine.stats.slow
            for lane in gate.lanes:
                used[lane.spec.name] += lane.used  # type: ignore[assignment]
            while slow:
                shape, source, took = slow.popleft()
                self._log_slow(
                    shape, engine.dialect, source.spec.name, f"took {duration(took)}", now
                )
            for hold in gate.holds:
                if hold.running is not None and hold.running_for >= 5 * SLOW:
                    event = f"has run for {duration(hold.running_for)}"
                    self._log_slow(hold.running, engine.dialect, hold.lane.name, event, now)
        seconds, second = now - self._sampled_at, int(collector.clock.unix())
        if seconds < HISTORY:
            busiest = (used - Counter(self._used)).most_common(LANES_IN_HISTORY)
            point = {name: round(held / seconds, 2) for name, held in busiest}
            use = {at: old for at, old in collector.use.items() if 0 < second - at < HISTORY}
            # A second that the timer stepped over gets the same figures.
            collector.use = {second - 1: point} | use | {second: point}
        self._used, self._sampled_at = dict(used), now

    def _log_slow(self, shape: Shape, dialect: str, lane: str, event: str, now: float) -> None:
        if now - self._slow_log_at >= SLOW_LOG_EVERY:
            self._slow_log_at, self._slow_logged = now, set()
        if len(self._slow_logged) < SLOW_LOG_MOST:
            text = fingerprint(shape, dialect)
            if text not in self._slow_logged:
                self._slow_logged.add(text)
                logger.warning("A statement of %s %s: %s", lane, event, text)


def _run(observer: "weakref.ref[Observer]", stop: threading.Event) -> None:
    while not stop.wait(LOOK_EVERY) and (alive := observer()) is not None:
        alive.look()
        del alive
    if (alive := observer()) is not None:
        alive.leave()
