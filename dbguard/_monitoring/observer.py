"""The thread that keeps the diagnosis, the incidents and the slow log up to date.

It is a thread and not a task, because it has to notice a blocked event loop.
"""

import contextlib
import math
import threading
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

from dbguard._core.clock import Clock
from dbguard._core.lifecycle import no_fork
from dbguard._core.log import LogOnce
from dbguard._core.tasks import running_loop
from dbguard._monitoring import advice, tables
from dbguard._monitoring.diagnosis import Setting, diagnose
from dbguard._monitoring.fingerprints import tokenize
from dbguard._monitoring.harm import Item
from dbguard._monitoring.history import History
from dbguard._monitoring.incidents import IncidentRecord
from dbguard._monitoring.peers import Peers
from dbguard._monitoring.report import Report, Verdict
from dbguard._monitoring.reporter import Reporter
from dbguard._monitoring.slow_log import SlowLog
from dbguard._monitoring.snapshot import Diagnosis, Snapshot
from dbguard._monitoring.usage import Usage

LOOK_EVERY = 0.25
"""Seconds between looks. The operator is promised the cause in 2 s, and that takes several."""
SAMPLE_EVERY = 1 - LOOK_EVERY / 2
"""The chart and the slow log are updated by the look that is nearest to a second later."""
AS_EVIDENCE = 3
"""How many holders and statements a worker adds to an incident at a time."""


@dataclass(eq=False)
class Observer:
    reporter: Reporter
    peers: Peers
    history: History
    clock: Clock
    snapshot: Callable[[Diagnosis], Snapshot]

    def __post_init__(self) -> None:
        self._log = LogOnce("The diagnosis")
        self.after_fork()

    def after_fork(self) -> None:
        self._stop: threading.Event | None = None
        self._looking, self._reading, self._starting = (threading.Lock() for _ in range(3))
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.verdict: Verdict | None = None
        self.usage, self._slow_log = Usage(), SlowLog()

    def forget(self) -> None:
        """Start afresh, and remove the stored incidents too."""
        with self._looking, self._reading:
            self.peers.leave()
            self.history.forget()
            self.reporter.after_fork()
            self._start_afresh()

    def start(self) -> None:
        """Start the thread unless it is running, and watch the caller's event loop."""
        self.reporter.loop = running_loop() or self.reporter.loop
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
            self.history.save()
            self.peers.leave()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._load_tokenizers()
        self.start()
        try:
            yield
        finally:
            self.stop()

    def read(self) -> tuple[Diagnosis, Report]:
        """Diagnose without waiting, from a fresh report of this worker's and the others' last."""
        controls, flags = self.reporter.controls, self.reporter.controls.flags
        controls.refresh()
        lifts = [advice.remedy("restore", x) for x in sorted(flags.degraded | flags.degraded_lanes)]
        lifts += [advice.remedy("restore-caller", x) for x in sorted(flags.degraded_callers)]
        with self._reading:
            own = replace(self.reporter.report(), verdict=self.verdict)
            reports = [own, *self.peers.others]
            found, own.verdict = diagnose(reports, Setting(flags.mode, lifts), self.clock.unix())
            self.verdict = own.verdict
        critical = controls.lanes.critical  # Another worker may not know that a route is critical.
        remedies = [x for x in found.remedies if x.action != "degrade" or x.target not in critical]
        return replace(found, remedies=controls.not_in_force(remedies)), own

    def look(self, stop: threading.Event | None = None) -> None:
        reporter = self.reporter
        try:
            with self._looking:
                reporter.probe()
                for job in list(reporter.job_runner.jobs.values()):
                    job.keep_accounts()
                if self.usage.sampled_at == -math.inf:  # This is the first look.
                    self._load_tokenizers()
                    self.history.read()
                found, own = self.read()
                self._record(found, own)
                if (now := self.clock.now()) - self.usage.sampled_at >= SAMPLE_EVERY:
                    self.usage.sample(reporter.engines(), now, int(self.clock.unix()))
                    for engine in reporter.engines():
                        self._slow_log.look(engine, now)
                if not (stop and stop.is_set()):
                    self.peers.exchange(own, lambda: self.snapshot(found))
        except Exception as error:
            self._log.problem("it failed; requests are not affected", error)

    def _record(self, found: Diagnosis, own: Report) -> None:
        assert own.verdict is not None
        history, reporter = self.history, self.reporter
        # A degraded route is no incident unless it is critical, since it may stay so for weeks.
        trouble = own.verdict.is_trouble or bool(found.critical.degraded)
        with self._reading:
            harm = reporter.harm.take() if trouble or history.is_recent else Counter[Item]()
        history.follow(found, harm, own.worker, trouble=trouble)
        if history.is_due and (record := history.open):
            evidence, now = IncidentRecord(record.at, record.until, ""), self.clock.now()
            if trouble:
                engines = list(reporter.engines())
                evidence.holders = tables.holders(engines, own.worker, now)[:AS_EVIDENCE]
                evidence.statements = tables.statements(engines, now, AS_EVIDENCE)
            history.save(evidence)
        if trouble and own.verdict.worker == own.worker:
            history.log()

    def _load_tokenizers(self) -> None:
        """Import sqlglot now, since that is too slow to do when an overload begins."""
        with no_fork:
            for engine in self.reporter.engines():
                tokenize("", engine.dialect)


def _run(observer: "weakref.ref[Observer]", stop: threading.Event) -> None:
    while not stop.wait(LOOK_EVERY) and (alive := observer()) is not None:
        alive.look(stop)
        del alive
