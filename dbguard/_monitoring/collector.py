"""Gathers this worker's snapshot. It asks nothing of the database."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from dbguard._adapters.prometheus.metrics import Metrics
from dbguard._adapters.sqlalchemy import sites
from dbguard._adapters.sqlalchemy.engines import Engines
from dbguard._adapters.sqlalchemy.hooks import Hooks
from dbguard._admission.lane import LaneSpec
from dbguard._cache.caching import Caching
from dbguard._core.flags import RuntimeFlags
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring import diagnosis, merging, snapshot
from dbguard._monitoring.controls import Controls
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.gates import GateSnapshot
from dbguard._monitoring.statements import Shape

SHAPES_READ = 60
"""The costliest kinds of statement that a snapshot turns into fingerprints."""


class Collector:
    def __init__(
        self,
        name: str,
        clock: Callable[[], float],
        engines: Engines,
        caching: Caching,
        job_runner: JobRunner,
        metrics: Metrics,
        flags: RuntimeFlags,
        controls: Controls,
        queued_for_threads: Callable[[LaneSpec], int],
    ) -> None:
        self.incidents: deque[snapshot.Incident] = deque(maxlen=merging.MOST_INCIDENTS)
        self.use: dict[int, dict[str, float]] = {}
        self.clock = clock
        self.engines = engines
        self.job_runner = job_runner
        self.cache = caching.cache
        self.flags = flags
        self._name = name
        self._caching = caching
        self._metrics = metrics
        self._controls = controls
        self._queued_for_threads = queued_for_threads

    def take(self) -> snapshot.Snapshot:
        worker, now = f"{socket.gethostname()}:{os.getpid()}", self.clock()
        gates = [(hooks, hooks.snapshot()) for hooks in self.engines.all()]
        jobs = self.job_runner.up_to_date()
        running = {j.route_state.lane: (now - run.began, j.every) for j in jobs if (run := j.run)}
        found = [self._diagnose(hooks, gate, running) for hooks, gate in gates]
        found += [
            diagnosis.overrun(lane.name, age, every)
            for lane, (age, every) in running.items()
            if every is not None and age > every
        ]
        return snapshot.Snapshot(
            self._name,
            time.time(),
            merging.gravest(found),
            self.flags.mode,
            self._controls._described(),
            [worker],
            self._caching.workers,
            [self._engine(*each) for each in gates],
            [lane for _, gate in gates for lane in self._lanes(gate)],
            merging.oldest(holder for each in gates for holder in _holders(*each, worker)),
            merging.costliest(row for each in gates for row in _statements(*each, now)),
            self._caching.summary(self._metrics.cached_outcomes()),
            [
                snapshot.Job(
                    job.name,
                    job.every,
                    job.paused,
                    running.get(job.route_state.lane, (None,))[0],
                    None if (at := job.lease.succeeded_at) is None else now - at,
                    dict(job.counts),
                )
                for job in jobs
            ],
            list(self.incidents)[::-1],
            self.use.copy(),
        )

    def _diagnose(
        self, hooks: Hooks, gate: GateSnapshot, jobs: dict[LaneSpec, tuple[float, float | None]]
    ) -> snapshot.Diagnosis:
        now = self.clock()
        since, sources = now - diagnosis.RECENT, list(self.cache.sources)

        def costliest(spec: LaneSpec) -> Shape | None:
            rows = hooks.statements.stats.recent(now)
            own = [(c.seconds, shape) for shape, lane, c in rows if lane.spec is spec]
            return max(own, key=lambda row: row[0], default=(0, None))[1]

        context = diagnosis.Context(
            {source.lane for source in sources if source.shed_at > since},
            {source.lane: source.keys_since(since) for source in sources},
            jobs,
            partial(fingerprint, dialect=hooks.dialect.name),
            costliest,
            lambda hold: sites.described(hold.site),
        )
        return diagnosis.diagnose(gate, context)

    def _engine(self, hooks: Hooks, gate: GateSnapshot) -> snapshot.Engine:
        return snapshot.Engine(
            gate.engine,
            gate.size,
            gate.capacity,
            gate.capacity - gate.shared,
            len(gate.holds),
            sum(lane.waiting for lane in self._lanes(gate)),
            gate.breaker,
            hooks.statements.max_connections,
        )

    def _lanes(self, gate: GateSnapshot) -> Iterator[snapshot.Lane]:
        for lane in gate.lanes:
            yield snapshot.Lane(
                gate.engine,
                lane.spec.name,
                lane.spec.tier.value,
                len(lane.holds),
                lane.waiting and lane.waiting + self._queued_for_threads(lane.spec),
                lane.limit,
                lane.breaker,
                lane.refused,
                lane.would_refuse,
            )


def _holders(hooks: Hooks, gate: GateSnapshot, worker: str) -> Iterator[snapshot.Holder]:
    for hold in gate.holds:
        yield snapshot.Holder(
            gate.engine,
            hold.lane.name,
            hold.age,
            hold.sql / hold.age if hold.age else 0.0,
            None if hold.running is None else fingerprint(hold.running, hooks.dialect.name),
            sites.described(hold.site),
            hold.leaked,
            worker,
        )


def _statements(hooks: Hooks, gate: GateSnapshot, now: float) -> Iterator[snapshot.Statement]:
    rows = [
        (shape, lane.spec.name, cost.calls, cost.seconds, cost.slowest, 0)
        for shape, lane, cost in hooks.statements.stats.recent(now)
    ]
    rows += [
        (h.running, h.lane.name, 1, h.running_for, h.running_for, 1)
        for h in gate.holds
        if h.running
    ]
    rows.sort(key=lambda row: -row[3])
    read: set[Shape] = set()
    for shape, lane, *figures in rows:
        if len(read) < SHAPES_READ:
            read.add(shape)
        if shape in read:
            text = fingerprint(shape, hooks.dialect.name)
            yield snapshot.Statement(gate.engine, text, [lane], *figures)  # type: ignore[arg-type]
