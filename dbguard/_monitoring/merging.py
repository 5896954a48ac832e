"""Several workers' snapshots as one."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from dbguard._monitoring.outcomes import summed
from dbguard._monitoring.snapshot import Cache, Diagnosis, Holder, Snapshot, Statement

T = TypeVar("T")

MOST_HOLDERS = 100
MOST_STATEMENTS = 20
"""These two keep a snapshot small, however large the fleet is."""
_WORSE = ("closed", "half-open", "open").index


def merged(parts: Sequence[Snapshot], alive: int) -> Snapshot:
    """Merge `parts`. What does not add up comes from the first, which is this worker's own."""
    use: dict[int, dict[str, float]] = {}
    for part in parts:
        for second, lanes in part.use.items():
            use[second] = _sum([use.get(second, {}), lanes])
    engines = _grouped((e for part in parts for e in part.engines), lambda e: e.name)
    lanes_ = _grouped((x for part in parts for x in part.lanes), lambda x: (x.engine, x.name))
    jobs = _grouped((job for part in parts for job in part.jobs), lambda job: job.name)
    return replace(
        parts[0],
        diagnosis=_widest([part.diagnosis for part in parts]),
        workers=[worker for part in parts for worker in part.workers],
        workers_alive=max(len(parts), alive),
        engines=[
            replace(
                _added(same, "pool_size", "capacity", "reserve", "held", "waiting"),
                breaker=max((engine.breaker for engine in same), key=_WORSE),
                max_connections=max(e.max_connections or 0 for e in same) or None,
                budget=min((e.budget for e in same if e.budget is not None), default=None),
                inside=next((engine.inside for engine in same if engine.inside), None),
            )
            for same in engines
        ],
        lanes=[
            replace(
                _added(same, "held", "waiting", "limit", "refused", "would_refuse"),
                breaker=max((lane.breaker for lane in same), key=_WORSE),
            )
            for same in lanes_
        ],
        holders=oldest(holder for part in parts for holder in part.holders),
        statements=costliest(each for part in parts for each in part.statements),
        cache=_cache([part.cache for part in parts]),
        jobs=[
            replace(
                max(same, key=lambda job: job.running_for or 0),
                success_age=min(
                    (job.success_age for job in same if job.success_age is not None), default=None
                ),
                counts=_sum(job.counts for job in same),
            )
            for same in jobs
        ],
        use=dict(sorted(use.items())),
    )


def _widest(diagnoses: Sequence[Diagnosis]) -> Diagnosis:
    """Pick the diagnosis made from the most workers, but prefer trouble to calm."""
    widest = max(diagnoses, key=lambda each: (each.kind != "calm", each.workers))
    return replace(widest, critical=summed([each.critical for each in diagnoses]))


def oldest(holders: Iterable[Holder]) -> list[Holder]:
    return sorted(holders, key=lambda holder: -holder.age)[:MOST_HOLDERS]


def costliest(statements: Iterable[Statement]) -> list[Statement]:
    rows = [
        replace(
            _added(same, "calls", "seconds", "running"),
            lanes=list(dict.fromkeys(lane for row in same for lane in row.lanes)),
            line=max(same, key=lambda row: row.seconds).line,
            slowest=max(row.slowest for row in same),
        )
        for same in _grouped(statements, lambda row: (row.engine, row.fingerprint))
    ]
    return sorted(rows, key=lambda row: -row.seconds)[:MOST_STATEMENTS]


def _cache(parts: Sequence[Cache]) -> Cache:
    names = {name: None for part in parts for name in part.outcomes}
    outcomes = {name: _sum(part.outcomes.get(name, {}) for part in parts) for name in names}
    uncached = {name: why for part in parts for name, why in part.uncached.items()}
    return replace(_added(parts, "bytes", "loading"), outcomes=outcomes, uncached=uncached)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups.values()


def _added(same: Sequence[T], *fields: str) -> T:
    """Return the first of `same`, with each of `fields` summed over all."""
    sums = {name: sum(getattr(each, name) for each in same) for name in fields}
    return replace(same[0], **sums)  # type: ignore[type-var]


def _sum(counts: Iterable[dict[str, T]]) -> dict[str, T]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)  # type: ignore[arg-type]
