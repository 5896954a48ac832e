"""Gathers this worker's evidence and its snapshot. It asks nothing of the database."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dbguard._cache.loads import Cache
from dbguard._core.clock import Clock
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.shape import Shape
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring import merging, snapshot
from dbguard._monitoring.controls import Controls
from dbguard._monitoring.evidence import Evidence
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.gates import RECENT, GateSnapshot, GuardedEngine, snapshot_of
from dbguard._monitoring.lateness import Lateness
from dbguard._monitoring.outcomes import Outcomes, Totals
from dbguard._monitoring.sampler import Sampler
from dbguard._monitoring.words import place, worker_name

SHAPES_READ = 60
"""The costliest kinds of statement that a snapshot turns into fingerprints."""
AS_EVIDENCE = 3
"""Holders and statements that a worker gives to an incident."""


@dataclass(eq=False)
class Collector:
    name: str
    clock: Clock
    engines: Callable[[], Sequence[GuardedEngine]]
    cache: Cache
    job_runner: JobRunner
    flags: RuntimeFlags
    controls: Controls
    totals: Callable[[], Totals]
    cached_totals: Callable[[], dict[str, dict[str, int]]]
    tiers: Callable[[], dict[str, Tier]]
    queued_for_threads: Callable[[LaneSpec], int]
    use: dict[int, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.lateness = Lateness(self.clock.now)
        self.after_fork()

    def after_fork(self) -> None:
        self.worker, self.use = worker_name(), {}
        self.lateness.after_fork()
        self._outcomes = Outcomes(self.totals, self.tiers)
        self._samplers = weakref.WeakKeyDictionary[GuardedEngine, Sampler]()
        self._costliest: tuple[float, list[snapshot.Statement]] = -math.inf, []

    def gates(self, *, idle_lanes: bool = True) -> list[tuple[GuardedEngine, GateSnapshot]]:
        return [(each, snapshot_of(each, idle_lanes=idle_lanes)) for each in self.engines()]

    def gather(self) -> tuple[Evidence, snapshot.Critical]:
        """One thread at a time."""
        self.controls._keep_up()
        gates, now, outcomes = self.gates(idle_lanes=False), self.clock.now(), self._outcomes
        outcomes.look(now)
        own = Evidence(self.worker, lag=self.lateness.seconds(), actions=self.controls._lately())
        own.turned_away, own.refused = outcomes.turned_away(now), outcomes.refused(now)
        own.jobs = {
            job.route_state.lane.name: (now - run.began, job.every)
            for job in list(self.job_runner.jobs.values())
            if (run := job.run)
        }
        sources = [s for s in list(self.cache.sources) if now - s.shed_at < RECENT or s.loads]
        shedding = {source.lane for source in sources if now - source.shed_at < RECENT}
        keys = {source.lane: source.keys_since(now - RECENT) for source in sources}
        for engine, gate in gates:
            sampler = self._samplers.setdefault(engine, Sampler(engine.dialect))
            own.engines.append(sampler.look(gate, shedding, keys, own.lag, now))
        if any(use.weight for engine in own.engines for use in engine.uses):
            named = self.controls._lanes()
            own.named = [name for each in own.engines for name in each.lanes if name in named]
            tiers = {**self.tiers(), **named}
            own.critical = [name for name, tier in tiers.items() if tier is Tier.CRITICAL][:100]
            own.holders = self._holders(gates)[:AS_EVIDENCE]
            if now - self._costliest[0] > RECENT:
                self._costliest = now, _statements(gates, now, AS_EVIDENCE)[:AS_EVIDENCE]
            own.statements = self._costliest[1]
        degraded = self.controls._degraded_critical()
        return own, outcomes.critical((gate for _, gate in gates), degraded, now)

    def take(
        self, diagnosis: snapshot.Diagnosis, incidents: list[snapshot.Incident]
    ) -> snapshot.Snapshot:
        gates, now = self.gates(), self.clock.now()
        controls = self.controls._described()
        return snapshot.Snapshot(
            self.name,
            self.clock.unix(),
            diagnosis,
            self.flags.mode,
            list(controls),
            [self.worker],
            1 if self.cache.remote is None else self.cache.remote.workers,
            [self._engine(*each) for each in gates],
            [lane for _, gate in gates for lane in self._lanes(gate)],
            self._holders(gates),
            _statements(gates, now, SHAPES_READ),
            self._cache(),
            [
                snapshot.Job(
                    job.name,
                    job.every,
                    job.paused,
                    None if (run := job.run) is None else now - run.began,
                    None if (at := job.lease.succeeded_at) is None else now - at,
                    dict(job.counts),
                )
                for job in self.job_runner.up_to_date()
            ],
            incidents,
            self.use.copy(),
            {control: at for control, at in controls.items() if at < math.inf},
        )

    def _holders(self, gates: list[tuple[GuardedEngine, GateSnapshot]]) -> list[snapshot.Holder]:
        return merging.oldest(
            snapshot.Holder(
                gate.engine,
                hold.lane.name,
                hold.age,
                hold.sql / hold.age if hold.age else 0.0,
                None if hold.running is None else fingerprint(hold.running, engine.dialect),
                place(hold.site),
                hold.leaked,
                self.worker,
                place(hold.line),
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

    def _engine(self, engine: GuardedEngine, gate: GateSnapshot) -> snapshot.Engine:
        return snapshot.Engine(
            gate.engine,
            gate.size,
            gate.capacity,
            gate.capacity - gate.shared,
            len(gate.holds),
            sum(lane.waiting for lane in self._lanes(gate)) + gate.in_pool,
            gate.breaker,
            engine.max_connections,
            gate.budget,
            gate.inside,
        )

    def _lanes(self, gate: GateSnapshot) -> Iterator[snapshot.Lane]:
        named = self.controls._lanes()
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
                lane.spec.name in named,
            )


def _statements(
    gates: list[tuple[GuardedEngine, GateSnapshot]], now: float, most: int
) -> list[snapshot.Statement]:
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
