"""Gathers this worker's evidence and its snapshot. It asks nothing of the database."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dbguard._cache.cache import Cache
from dbguard._core.clock import Clock
from dbguard._core.shape import Shape
from dbguard._jobs.job import Job
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring import merging, snapshot
from dbguard._monitoring.active_controls import ActiveControls
from dbguard._monitoring.catalog import LaneCatalog
from dbguard._monitoring.evidence import Evidence
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.gates import RECENT, GateSnapshot, GuardedEngine, snapshot_of
from dbguard._monitoring.lateness import Lateness
from dbguard._monitoring.outcomes import Outcomes, Totals
from dbguard._monitoring.sampler import Sampler
from dbguard._monitoring.usage import Usage
from dbguard._monitoring.words import place, worker_name

SHAPES_READ = 60
"""How many of the costliest statements a snapshot fingerprints, which is too slow to do for all."""
AS_EVIDENCE = 3
"""How many holders and statements a worker contributes to an incident."""
MOST_CRITICAL = 100
"""How many critical lanes a worker names in its evidence, which keeps its note small."""


@dataclass(eq=False)
class Collector:
    name: str
    clock: Clock
    engines: Callable[[], Sequence[GuardedEngine]]
    cache: Cache
    job_runner: JobRunner
    controls: ActiveControls
    lanes: LaneCatalog
    totals: Callable[[], Totals]
    cached_totals: Callable[[], dict[str, dict[str, int]]]

    def __post_init__(self) -> None:
        self.lateness = Lateness(self.clock.now)
        self.after_fork()

    def after_fork(self) -> None:
        self.worker, self.usage = worker_name(), Usage()
        self.lateness.after_fork()
        self._outcomes = Outcomes(self.totals, self.lanes)
        self._samplers = weakref.WeakKeyDictionary[GuardedEngine, Sampler]()
        self._costliest: tuple[float, list[snapshot.Statement]] = -math.inf, []

    def gates(self, *, idle_lanes: bool = True) -> list[tuple[GuardedEngine, GateSnapshot]]:
        return [(each, snapshot_of(each, idle_lanes=idle_lanes)) for each in self.engines()]

    def gather(self) -> tuple[Evidence, snapshot.Critical]:
        """Take one look at this worker. The caller keeps other threads from doing so meanwhile."""
        self.controls.refresh()
        gates, now, outcomes = self.gates(idle_lanes=False), self.clock.now(), self._outcomes
        outcomes.look(now)
        own = Evidence(self.worker, lag=self.lateness.seconds())
        own.actions = self.controls.recent_actions()
        own.turned_away, own.refused = outcomes.turned_away(now), outcomes.refused()
        own.jobs = {
            job.route_state.lane.name: (now - run.began, job.every)
            for job in list(self.job_runner.jobs.values())
            if (run := job.run)
        }
        sources = [s for s in list(self.cache.sources) if now - s.refused_at < RECENT or s.loads]
        shedding = {source.lane for source in sources if now - source.refused_at < RECENT}
        keys = {source.lane: source.keys_since(now - RECENT) for source in sources}
        for engine, gate in gates:
            if (sampler := self._samplers.get(engine)) is None:
                sampler = self._samplers[engine] = Sampler(engine.dialect)
            own.engines.append(sampler.look(gate, shedding, keys, own.lag, now))
        slow = {use.work.lane for engine in own.engines for use in engine.uses if use.weight}
        if slow or own.jobs:
            own.remedies = self.controls.remedies_for([*slow, *own.jobs])
        if slow:
            own.critical = sorted(self.lanes.critical)[:MOST_CRITICAL]
            own.holders = self._holders(gates)[:AS_EVIDENCE]
            if now - self._costliest[0] > RECENT:
                self._costliest = now, _statements(gates, now, AS_EVIDENCE)[:AS_EVIDENCE]
            own.statements = self._costliest[1]
        degraded = self.controls.degraded_critical()
        return own, outcomes.critical((gate for _, gate in gates), degraded)

    def take(
        self, diagnosis: snapshot.Diagnosis, incidents: list[snapshot.Incident]
    ) -> snapshot.Snapshot:
        gates, now = self.gates(), self.clock.now()
        controls = self.controls.described()
        lanes = {engine: list(self._lanes(gate)) for engine, gate in gates}
        return snapshot.Snapshot(
            name=self.name,
            at=self.clock.unix(),
            diagnosis=diagnosis,
            mode=self.controls.flags.mode,
            controls=list(controls),
            workers=[self.worker],
            workers_alive=1 if self.cache.remote is None else self.cache.remote.workers,
            engines=[_engine(engine, gate, lanes[engine]) for engine, gate in gates],
            lanes=[lane for each in lanes.values() for lane in each],
            holders=self._holders(gates),
            statements=_statements(gates, now, SHAPES_READ),
            cache=self._cache(),
            jobs=[_job(job, now) for job in self.job_runner.up_to_date()],
            incidents=incidents,
            use=self.usage.by_second.copy(),
            lifts={control: at for control, at in controls.items() if at < math.inf},
        )

    def _holders(self, gates: list[tuple[GuardedEngine, GateSnapshot]]) -> list[snapshot.Holder]:
        return merging.oldest(
            snapshot.Holder(
                engine=gate.engine,
                lane=hold.lane.name,
                age=hold.age,
                sql_share=hold.sql / hold.age if hold.age else 0.0,
                statement=fingerprint(hold.running, engine.dialect) if hold.running else None,
                taken_at=place(hold.site),
                leaked=hold.leaked,
                worker=self.worker,
                line=place(hold.line),
            )
            for engine, gate in gates
            for hold in gate.holds
        )

    def _cache(self) -> snapshot.Cache:
        (size, in_redis), remote = self.cache.sizes(), self.cache.remote
        loading = sum(len(source.loads) for source in list(self.cache.sources))
        uncached = {s.lane.name: s.uncached for s in list(self.cache.sources) if s.uncached}
        state: Any = "none" if remote is None else "away" if remote.away else "up"
        return snapshot.Cache(
            size, loading, state, sum(in_redis.values()), self.cached_totals(), uncached
        )

    def _lanes(self, gate: GateSnapshot) -> Iterator[snapshot.Lane]:
        for lane in gate.lanes:
            yield snapshot.Lane(
                engine=gate.engine,
                name=lane.spec.name,
                tier=lane.spec.tier.value,
                held=len(lane.holds),
                waiting=lane.waiting,
                limit=lane.limit,
                breaker=lane.breaker,
                refused=lane.refused,
                would_refuse=lane.would_refuse,
                by_name=lane.spec.name in self.lanes.named,
            )


def _engine(
    engine: GuardedEngine, gate: GateSnapshot, lanes: list[snapshot.Lane]
) -> snapshot.Engine:
    return snapshot.Engine(
        name=gate.engine,
        pool_size=gate.size,
        capacity=gate.capacity,
        reserve=gate.reserve,
        held=len(gate.holds),
        waiting=sum(lane.waiting for lane in lanes),
        breaker=gate.breaker,
        max_connections=engine.max_connections,
        budget=gate.budget,
        inside=gate.inside,
    )


def _job(job: Job, now: float) -> snapshot.Job:
    run, succeeded_at = job.run, job.lease.succeeded_at
    running_for = None if run is None else now - run.began
    success_age = None if succeeded_at is None else now - succeeded_at
    return snapshot.Job(job.name, job.every, job.paused, running_for, success_age, dict(job.counts))


def _statements(
    gates: list[tuple[GuardedEngine, GateSnapshot]], now: float, most: int
) -> list[snapshot.Statement]:
    """Return each engine's `most` costliest statements, those that are still running included."""
    found = []
    for engine, gate in gates:
        rows = [
            (shape, lane.spec, cost.calls, cost.seconds, cost.slowest, 0)
            for shape, lane, cost in engine.stats.recent(now)
        ]
        rows += [
            (h.running, h.lane, 1, h.running_for, h.running_for, 1) for h in gate.holds if h.running
        ]
        read: set[Shape] = set()
        for shape, lane, calls, seconds, slowest, running in sorted(rows, key=lambda row: -row[3]):
            if len(read) < most:
                read.add(shape)
            if shape in read:
                text, line = fingerprint(shape, engine.dialect), place(shape.sites.get(lane))
                figures = calls, seconds, slowest, running
                found.append(snapshot.Statement(gate.engine, text, [lane.name], *figures, line))
    return merging.costliest(found)
