"""What a guard exports. Lanes and routes keep plain counts, which are read here at each scrape."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry

from dbguard._admission.counts import BucketCounts
from dbguard._admission.gate import Gate
from dbguard._admission.hold import Lane
from dbguard._core.lifecycle import Lifecycle
from dbguard._core.log import LogOnce
from dbguard._core.policy import SLOW, Tier
from dbguard._core.settings import unique
from dbguard._telemetry import processes
from dbguard._telemetry.families import Rows, collector_of

FIRST = 15
"""This many lanes of an engine get their own series at once. Others do once in trouble."""
_STATES = {"closed": 0, "half-open": 1, "open": 2}


class Metrics:
    """One guard's metrics. A failure to read them never reaches a request."""

    def __init__(
        self,
        registry: CollectorRegistry,
        name: str,
        lifecycle: Lifecycle,
        engines: Any,
        sizes: Callable[[], tuple[int, Mapping[str, int]]],
        jobs: Callable[[], Iterable[tuple[str, float | None, bool, float]]],
        diagnosis: Callable[[], str],
        critical: Callable[[], Iterable[str]],
    ) -> None:
        self._guards = collector_of(registry).guards
        self._name, self._lifecycle, self._engines = unique(name, self._guards), lifecycle, engines
        self._sizes, self._jobs, self._diagnosis, self._critical = sizes, jobs, diagnosis, critical
        self._outcomes: dict[tuple[str, str], dict[str, int]] = {}
        self._lanes = weakref.WeakKeyDictionary[Gate, _Lanes]()
        self._log = LogOnce("Metrics")
        self.after_fork()
        self._guards[self._name] = self

    def after_fork(self) -> None:
        self._lock, self._files = threading.Lock(), processes.Files(self._name)
        for counts in self._outcomes.values():
            counts.update(dict.fromkeys(counts, 0))
        for mirror in self._engines.listeners.mirrors.values():
            mirror.changes.clear()
        processes.keep_publishing(self)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield
        self.publish()  # A worker may end without running its exit handlers.

    def close(self) -> None:
        self.publish()
        self._guards.pop(self._name, None)

    def counter(self, name: str, *, function: bool = False) -> Callable[[str], None]:
        """A function that counts one request to a route, or one cached call, by its outcome."""
        return _counting(self._outcomes.setdefault(("calls" if function else "requests", name), {}))

    def job_counter(self, name: str) -> Callable[[str], None]:
        # All start at zero, since an alert cannot see a counter's rise from nothing.
        counts = dict.fromkeys(("succeeded", "failed", "skipped", "overran"), 0)
        return _counting(self._outcomes.setdefault(("job_runs", name), counts))

    def outcomes(self) -> dict[str, dict[str, int]]:
        """The counts by outcome of each route that has had a request."""
        outcomes = self._outcomes.copy().items()
        return {name: n.copy() for (family, name), n in outcomes if n and family == "requests"}

    def cached_outcomes(self) -> dict[str, dict[str, int]]:
        cached, outcomes = {"hit", "loaded", "stale"}, self._outcomes.copy().items()
        return {name: counts.copy() for (_, name), counts in outcomes if cached & counts.keys()}

    def read(self, engines: Iterable[Any] | None = None) -> dict[str, Rows]:
        """The rows of the guard itself, under "", and of each of `engines`. By default, of all."""
        try:
            engines = self._engines.all() if engines is None else engines
            gates = [(each, each.admission.keep_up()) for each in engines]
            with self._lock:
                return {"": self._of_guard(), **{x.name: self._of_engine(x, y) for x, y in gates}}
        except Exception as error:
            self._log.problem("they could not be read; requests are not affected", error)
            return {}

    def publish(self) -> None:
        """Under several workers, copy what has changed to the files that a scrape reads."""
        if processes.folder() is not None:
            alive, files = {each.name: each for each in self._engines.all()}, self._files
            new = (alive[name] for name in alive.keys() - files.written.keys())
            rows = self.read({*new, *self._engines.in_use()})
            rows |= {name: {} for name in files.written.keys() - alive.keys() - {""}}
            # A master process that only forks the workers has no pool or cache worth adding.
            files.write(rows, gauges=self._lifecycle.serving or not self._lifecycle.forked)

    def _of_guard(self) -> Rows:
        size, in_redis = self._sizes()
        rows: Rows = {("cache_bytes",): size, **self._changes_of("redis")}
        rows |= {("redis_bytes", kind): size for kind, size in in_redis.items()}
        if (redis := self._engines.listeners.mirrors.get("redis")) is not None:
            rows["breaker_state", "redis", ""] = _STATES[redis.state]
        if (trouble := self._diagnosis()) != "calm":
            rows["diagnosis", trouble] = 1
        for job, every, running, age in self._jobs():
            rows["job_running", job], rows["job_success_age_seconds", job] = running, age
            if every is not None:
                rows["job_period_seconds", job] = every
        for (family, name), counts in self._outcomes.copy().items():
            for outcome, total in counts.copy().items():
                overran = outcome == "overran"
                rows[("job_overruns", name) if overran else (family, name, outcome)] = total
        return rows

    def _of_engine(self, engine: Any, gate: Gate) -> Rows:
        name, lanes = gate.name, self._lanes.get(gate) or self._lanes.setdefault(gate, _Lanes())
        rows: Rows = {("capacity", name): gate.capacity, **self._changes_of(name)}
        rows["breaker_state", name, ""] = _STATES[gate.breaker.state]
        if (lag := engine.lag) is not None and lag.seconds is not None:
            rows["replica_lag_seconds", name] = lag.seconds
            rows["replica_max_lag_seconds", name] = lag.max_lag
        for lane_name in self._critical():  # Alerts need these, even before their first connection.
            rows["lane_info", name, lane_name, Tier.CRITICAL.value] = 1
        for label, group in lanes.by_label(gate).items():
            rows["connections_held", name, label] = sum(lane.held for lane in group)
            rows["connections_waiting", name, label] = sum(lane.waiting for lane in group)
            rows["lane_limit", name, label] = max(map(gate.limit, group))
            rows["breaker_state", name, label] = max(_STATES[x.breaker.state] for x in group)
            rows |= {("lane_info", name, label, lane.spec.tier.value): 1 for lane in group}
            if would_refuse := sum(lane.would_refuse for lane in group):
                rows["would_refuse", name, label] = would_refuse
        return rows | {(family, name, label): x for (family, label), x in lanes.totals.items()}

    def _changes_of(self, engine: str) -> Rows:
        mirror = self._engines.listeners.mirrors.get(engine)
        changes = mirror.changes.copy() if mirror else {}
        return {("breaker_transitions", engine, *each): n for each, n in changes.items()}


class _Lanes:
    """Picks the lanes that get their own series. A lane has about 40, so they dominate a scrape.

    What a lane has counted under a shared label stays there, so that no histogram ever falls.
    """

    def __init__(self) -> None:
        self.totals: dict[tuple[str, str], list[float]] = {}
        """By family and label, each bucket's count and then each bucket's sum."""
        self._own: set[str] = set()
        self._seen: dict[BucketCounts, list[float]] = {}

    def by_label(self, gate: Gate) -> dict[str, list[Lane]]:
        groups = defaultdict[str, list[Lane]](list)
        slow = {hold.lane for hold in list(gate.running) if gate.due - hold.started > SLOW}
        for lane in list(gate.lanes.values()):
            label = lane.spec.name
            if not (label in self._own or lane.critical):
                if len(self._own) < FIRST or lane in slow or _in_trouble(lane):
                    self._own.add(label)
                else:
                    label = f"other {lane.spec.tier.value} lanes"
            groups[label].append(lane)
            self._add(("acquire_seconds", label), lane.waits)
            self._add(("hold_seconds", label), lane.holds)
        return groups

    def _add(self, key: tuple[str, str], source: BucketCounts) -> None:
        zeros = [0.0] * len(now := [*source.counts, *source.sums])
        if now != (seen := self._seen.get(source, zeros)):
            sides = zip(self.totals.get(key, zeros), now, seen, strict=True)
            self.totals[key], self._seen[source] = [a + b - c for a, b, c in sides], now


def _in_trouble(lane: Lane) -> bool:
    slow = lane.holds.within(SLOW) < sum(lane.holds.counts)
    return slow or bool(lane.refused or lane.would_refuse) or not lane.breaker.closed


def _counting(counts: dict[str, int]) -> Callable[[str], None]:
    def count(outcome: str) -> None:
        try:
            counts[outcome] += 1
        except KeyError:
            counts[outcome] = counts.setdefault(outcome, 0) + 1

    return count
