"""The tables of a snapshot: one worker's, and those of several workers added up."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from dbguard._cache.cache import Cache as LiveCache
from dbguard._core.shape import Shape
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring.catalog import LaneCatalog
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.harm import TURNED_AWAY
from dbguard._monitoring.holds import GuardedEngine, holder, lanes_of
from dbguard._monitoring.snapshot import Cache, Engine, Holder, Job, Lane, Snapshot, Statement
from dbguard._monitoring.words import place

T = TypeVar("T")
Counts = Mapping[str, Mapping[str, int]]

MOST_HOLDERS, MOST_STATEMENTS = 100, 20
"""These keep a snapshot small, however large the fleet is."""
SHAPES_READ = 60
"""How many of the costliest statements a snapshot fingerprints, which is too slow to do for all."""


def engine(of: GuardedEngine) -> Engine:
    gate = of.admission.keep_up()
    budget = min(gate.budget, of.fleet_budget)
    return Engine(
        name=gate.name,
        pool_size=gate.size,
        capacity=gate.capacity,
        reserve=gate.reserve,
        held=len(of.admission.permits()),
        waiting=len(gate.waiting),
        breaker=gate.breaker.state,
        max_connections=of.max_connections,
        budget=int(budget) if budget < math.inf else None,
        inside=of.inside,
        lag=of.lag,
    )


def lanes(engines: Iterable[GuardedEngine], catalog: LaneCatalog, outcomes: Counts) -> list[Lane]:
    # A control or a cache turns requests away before they come to a gate.
    turned_away = {x: sum(n.get(how, 0) for how in TURNED_AWAY) for x, n in outcomes.items()}
    found = []
    for each in engines:
        gate, held = each.admission.gate, Counter(x.lane for x in each.admission.permits())
        own = lanes_of(each)
        with each.admission.locked():
            limits = [gate.limit(lane) for lane in own]
        found += [
            Lane(
                engine=gate.name,
                name=lane.spec.name,
                tier=lane.spec.tier.value,
                held=held[lane],
                waiting=lane.waiting,
                limit=limit,
                breaker=lane.breaker.state,
                refused=max(lane.refused, turned_away.pop(lane.spec.name, 0)),
                would_refuse=lane.would_refuse,
                by_name=lane.spec.name in catalog.named,
            )
            for lane, limit in zip(own, limits, strict=True)
        ]
    return found


def holders(engines: Iterable[GuardedEngine], worker: str, now: float) -> list[Holder]:
    return _oldest(holder(x, each, now, worker) for x in engines for each in x.admission.permits())


def statements(
    engines: Iterable[GuardedEngine], now: float, most: int = SHAPES_READ
) -> list[Statement]:
    """Return each engine's `most` costliest statements, those that are still running included."""
    found = []
    for each in engines:
        rows = [(s, x.spec, c.calls, c.seconds, c.slowest, 0) for s, x, c in each.stats.recent(now)]
        rows += [
            (shape, permit.lane.spec, 1, now - permit.began, now - permit.began, 1)
            for permit in each.admission.permits()
            if (shape := permit.running)
        ]
        read: set[Shape] = set()
        for shape, lane, calls, seconds, slowest, running in sorted(rows, key=lambda row: -row[3]):
            if len(read) < most:
                read.add(shape)
            if shape in read:
                text, line = fingerprint(shape, each.dialect), place(shape.sites.get(lane))
                figures = calls, seconds, slowest, running
                found.append(Statement(each.admission.name, text, [lane.name], *figures, line))
    return _costliest(found)


def cache(of: LiveCache, outcomes: dict[str, dict[str, int]]) -> Cache:
    (size, in_redis), sources, shared = of.sizes(), list(of.sources), of.shared
    state: Any = "none" if not shared.remote else "away" if shared.away else "up"
    loading = sum(len(source.loads) for source in sources)
    uncached = {source.lane.name: source.uncached for source in sources if source.uncached}
    return Cache(size, loading, state, sum(in_redis.values()), outcomes, uncached)


def jobs(runner: JobRunner, now: float) -> list[Job]:
    found = []
    for job in runner.up_to_date():
        run, succeeded_at = job.run, job.lease.succeeded_at
        ages = [
            None if at is None else now - at for at in (run.began if run else None, succeeded_at)
        ]
        found.append(Job(job.name, job.every, job.paused, ages[0], ages[1], dict(job.counts)))
    return found


def merged(parts: Sequence[Snapshot]) -> Snapshot:
    """Add up `parts`. What does not add up comes from the first, which is this worker's own."""
    engines = (each for part in parts for each in part.engines)
    lanes = (each for part in parts for each in part.lanes)
    jobs = (each for part in parts for each in part.jobs)
    caches = (part.cache for part in parts)
    return replace(
        parts[0],
        workers=[worker for part in parts for worker in part.workers],
        engines=_rows(
            engines,
            lambda row: row.name,
            **dict.fromkeys(("pool_size", "capacity", "reserve", "held", "waiting"), sum),
            breaker=_worst,
            max_connections=max,
            budget=min,
            inside=lambda seen: seen[0],
        ),
        lanes=_rows(
            lanes,
            lambda row: (row.engine, row.name),
            **dict.fromkeys(("held", "waiting", "limit", "refused", "would_refuse"), sum),
            breaker=_worst,
        ),
        holders=_oldest(each for part in parts for each in part.holders),
        statements=_costliest(each for part in parts for each in part.statements),
        cache=_rows(caches, type, bytes=sum, loading=sum, outcomes=added, uncached=added)[0],
        jobs=_rows(jobs, lambda row: row.name, running_for=max, success_age=min, counts=added),
        use=dict(sorted(added([part.use for part in parts]).items())),
    )


def added(values: Sequence[Any]) -> Any:
    """Add up numbers, also those in nested dicts. Of several texts, keep the first."""
    if not isinstance(first := values[0], dict):
        return first if isinstance(first, str) else sum(values)
    keys = dict.fromkeys(key for each in values for key in each)
    return {key: added([each[key] for each in values if key in each]) for key in keys}


def _rows(
    rows: Iterable[T], key: Callable[[T], Hashable], **rules: Callable[[Any], object]
) -> list[T]:
    """Make one row of those with the same key. Each rule joins a field's values, but for None."""
    groups = defaultdict[Hashable, list[Any]](list)
    for row in rows:
        groups[key(row)].append(row)
    found = []
    for same in groups.values():
        values = {
            x: [value for row in same if (value := getattr(row, x)) is not None] for x in rules
        }
        found.append(replace(same[0], **{x: rules[x](each) for x, each in values.items() if each}))
    return found


def _worst(states: list[str]) -> str:
    return max(states, key=("closed", "half-open", "open").index)


def _oldest(rows: Iterable[Holder]) -> list[Holder]:
    return sorted(rows, key=lambda row: -row.age)[:MOST_HOLDERS]


def _costliest(rows: Iterable[Statement]) -> list[Statement]:
    joined = _rows(
        sorted(rows, key=lambda row: -row.seconds),
        lambda row: (row.engine, row.fingerprint),
        **dict.fromkeys(("calls", "seconds", "running"), sum),
        lanes=lambda lists: list(dict.fromkeys(lane for each in lists for lane in each)),
        slowest=max,
    )
    return sorted(joined, key=lambda row: -row.seconds)[:MOST_STATEMENTS]
