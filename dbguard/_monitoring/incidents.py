"""A thread that keeps the history, records incidents and logs slow statements.

It is no task, since a blocked event loop is one of the things that it has to see.
"""

import contextlib
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator

from dbguard._core.log import LogOnce, logger
from dbguard._core.shape import Shape
from dbguard._monitoring.collector import Collector
from dbguard._monitoring.diagnosis import duration
from dbguard._monitoring.fingerprints import fingerprint, tokenize
from dbguard._monitoring.snapshot import Incident
from dbguard._monitoring.statements import SLOW

LOOK_EVERY = 0.25
HISTORY = 120
LANES_IN_HISTORY = 8
EVIDENCE_AFTER = 1.0
"""At first a frozen database and a slow statement look alike."""
INCIDENT_ENDS_AFTER = 10.0
SHOWN = 5
SLOW_LOG_EVERY = 60.0
SLOW_LOG_MOST = 10


class IncidentRecorder:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._log = LogOnce("The incident recorder")
        self.after_fork()

    def after_fork(self) -> None:
        self._stop: threading.Event | None = None
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._collector.incidents.clear()
        self._collector.use = {}
        self._shed_at = self._began_at = self._sampled_at = self._slow_log_at = -math.inf
        self._refused = False
        self._evidence: Incident | None = None
        self._used: dict[str, float] = {}
        self._slow_logged: set[str] = set()

    def start(self) -> None:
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

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for engine in self._collector.engines():
            tokenize("", engine.dialect)  # Loads it now, rather than when an overload begins.
        self.start()
        try:
            yield
        finally:
            self.stop()

    def look(self) -> None:
        collector = self._collector
        try:
            with self._lock:
                now = collector.cache.clock()
                collector.flags.refresh()
                gates = [engine.admission.keep_up() for engine in collector.engines()]
                for job in list(collector.job_runner.jobs.values()):
                    job.keep_accounts()
                shed = max(
                    [collector.cache.shed_at, *(gate.dispatcher.refused_at for gate in gates)]
                )
                self._refused = now - shed < INCIDENT_ENDS_AFTER
                self._follow_incident(max([shed, *(gate.growing_at for gate in gates)]), now)
                if now - self._sampled_at >= 1 - LOOK_EVERY / 2:
                    self._sample(now)
        except Exception as error:
            self._log.problem("it failed; requests are not affected", error)

    def _follow_incident(self, shed_at: float, now: float) -> None:
        begins = shed_at - self._shed_at > INCIDENT_ENDS_AFTER
        self._shed_at = shed_at
        if begins:
            self._began_at, self._evidence = shed_at, self._gather()
        if self._evidence is None or now - self._began_at < EVIDENCE_AFTER:
            return
        first, self._evidence = self._evidence, None
        later = first if begins else self._gather()
        incident = later if later.holders and later.diagnosis.kind != "calm" else first
        incident.at = first.at
        self._collector.incidents.append(incident)
        would = "" if self._collector.flags.enforcing else " (only observed)"
        event = "Shedding began" if self._refused else "A queue keeps growing"
        logger.warning("%s%s. %s", event, would, "\n".join(_lines(incident)))

    def _gather(self) -> Incident:
        seen = self._collector.take()
        holders, statements = seen.holders[:SHOWN], seen.statements[:SHOWN]
        return Incident(seen.at, seen.workers[0], seen.diagnosis, holders, statements)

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
        seconds, second = now - self._sampled_at, int(time.time())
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


def _run(recorder: "weakref.ref[IncidentRecorder]", stop: threading.Event) -> None:
    while not stop.wait(LOOK_EVERY) and (alive := recorder()) is not None:
        alive.look()
        del alive


def _lines(incident: Incident) -> list[str]:
    holders = [
        f"  {h.lane} has held a connection for {duration(h.age)}, {h.sql_share:.0%} in SQL, "
        f"taken at {h.taken_at or 'an unknown line'}: {h.statement or 'idle'}"
        for h in incident.holders
    ]
    statements = [
        f"  {duration(s.seconds)} in {s.calls} calls by {', '.join(s.lanes)}: {s.fingerprint}"
        for s in incident.statements
    ]
    return [incident.diagnosis.sentence, *holders, *statements]
