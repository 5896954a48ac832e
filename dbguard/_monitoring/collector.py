"""Gathers this worker's snapshot. It asks nothing of the database."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dbguard._admission.lane import Site
from dbguard._cache.loads import Cache
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import LaneSpec
from dbguard._core.shape import Shape
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring import diagnosis, merging, snapshot
from dbguard._monitoring.controls import Controls
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.gates import GateSnapshot, GuardedEngine, snapshot_of

SHAPES_READ = 60
"""The costliest kinds of statement that a snapshot turns into fingerprints."""


@dataclass(eq=False)
class Collector:
    name: str
    engines: Callable[[], Sequence[GuardedEngine]]
    cache: Cache
    job_runner: JobRunner
    flags: RuntimeFlags
    controls: Controls
    outcomes: Callable[[], dict[str, dict[str, int]]]
    queued_for_threads: Callable[[LaneSpec], int]
    incidents: deque[snapshot.Incident] = field(
        default_factory=lambda: deque(maxlen=merging.MOST_INCIDENTS)
    )
    use: dict[int, dict[str, float]] = field(default_factory=dict)

    def gates(self) -> list[tuple[GuardedEngine, GateSnapshot]]:
        return [(e, snapshot_of(e, enforcing=self.flags.enforcing)) for e in self.engines()]

    def take(self) -> snapshot.Snapshot:
        worker, now = f"{socket.gethostname()}:{os.getpid()}", self.cache.clock()
        self.flags.refresh()
        gates = self.gates()
        jobs = self.job_runner.up_to_date()
        running = {j.route_state.lane: (now - run.began, j.every) for j in jobs if (run := j.run)}
        found = [self._diagnose(engine, gate, running) for engine, gate in gates]
        found += [
            diagnosis.overrun(lane.name, age, every)
            for lane, (age, every) in running.items()
            if every is not None and age > every
        ]
        return snapshot.Snapshot(
            self.name,
            time.time(),
            merging.gravest(found),
            self.flags.mode,
            self.controls._described(),
            [worker],
            1 if self.cache.remote is None else self.cache.remote.workers,
            [self._engine(*each) for each in gates],
            [lane for _, gate in gates for lane in self._lanes(gate)],
            merging.oldest(holder for each in gates for holder in _holders(*each, worker)),
            merging.costliest(row for each in gates for row in _statements(*each, now)),
            self._cache(),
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
        self,
        engine: GuardedEngine,
        gate: GateSnapshot,
        jobs: dict[LaneSpec, tuple[float, float | None]],
    ) -> snapshot.Diagnosis:
        now = self.cache.clock()
        since, sources = now - diagnosis.RECENT, list(self.cache.sources)

        def costliest(spec: LaneSpec) -> Shape | None:
            rows = engine.stats.recent(now)
            own = [(c.seconds, shape) for shape, lane, c in rows if lane.spec is spec]
            return max(own, key=lambda row: row[0], default=(0, None))[1]

        context = diagnosis.Context(
            {source.lane for source in sources if source.shed_at > since},
            {source.lane: source.keys_since(since) for source in sources},
            jobs,
            partial(fingerprint, dialect=engine.dialect),
            costliest,
            lambda hold: _place(hold.site),
        )
        return diagnosis.diagnose(gate, context)

    def _cache(self) -> snapshot.Cache:
        (size, in_redis), remote = self.cache.sizes(), self.cache.remote
        loading = sum(len(source.loads) for source in list(self.cache.sources))
        uncached = {s.lane.name: s.uncached for s in list(self.cache.sources) if s.uncached}
        state: Any = "none" if remote is None else "away" if remote.away else "up"
        return snapshot.Cache(
            size, loading, state, sum(in_redis.values()), self.outcomes(), uncached
        )

    def _engine(self, engine: GuardedEngine, gate: GateSnapshot) -> snapshot.Engine:
        return snapshot.Engine(
            gate.engine,
            gate.size,
            gate.capacity,
            gate.capacity - gate.shared,
            len(gate.holds),
            sum(lane.waiting for lane in self._lanes(gate)),
            gate.breaker,
            engine.max_connections,
            gate.budget,
            gate.inside,
        )

    def _lanes(self, gate: GateSnapshot) -> Iterator[snapshot.Lane]:
        for lane in gate.lanes:
            yield snapshot.Lane(
                gate.engine,
                lane.spec.name,
                lane.spec.tier.value,
                len(lane.holds),
                lane.waiting and lane.waiting + self.queued_for_threads(lane.spec),
                lane.limit,
                lane.breaker,
                lane.refused,
                lane.would_refuse,
            )


def _holders(engine: GuardedEngine, gate: GateSnapshot, worker: str) -> Iterator[snapshot.Holder]:
    for hold in gate.holds:
        yield snapshot.Holder(
            gate.engine,
            hold.lane.name,
            hold.age,
            hold.sql / hold.age if hold.age else 0.0,
            None if hold.running is None else fingerprint(hold.running, engine.dialect),
            _place(hold.site),
            hold.leaked,
            worker,
        )


def _statements(
    engine: GuardedEngine, gate: GateSnapshot, now: float
) -> Iterator[snapshot.Statement]:
    rows = [
        (shape, lane.spec.name, cost.calls, cost.seconds, cost.slowest, 0)
        for shape, lane, cost in engine.stats.recent(now)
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
            text = fingerprint(shape, engine.dialect)
            yield snapshot.Statement(gate.engine, text, [lane], *figures)  # type: ignore[arg-type]


def _place(site: Site | None) -> str | None:
    if not site or not site[0]:
        return None
    path = Path(site[0])
    inside = path.is_relative_to(folder := os.getcwd()) and "site-packages" not in path.parts
    shown = path.relative_to(folder) if inside else Path(*path.parts[-2:])
    return f"{shown.as_posix()}:{site[1]}"
