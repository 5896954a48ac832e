"""Prometheus metrics.

Lanes and routes keep their own plain counts, which are copied here at each scrape. In multi-process
mode a scrape reaches only one worker, so there a thread copies them instead.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.registry import Collector

from dbguard._admission.breaker import State
from dbguard._admission.gate import Gate
from dbguard._admission.hold import Lane
from dbguard._core.lifecycle import Lifecycle
from dbguard._core.log import logger
from dbguard._core.policy import SLOW, Tier
from dbguard._core.settings import unique
from dbguard._telemetry.prometheus import processes
from dbguard._telemetry.prometheus.counters import Counters
from dbguard._telemetry.prometheus.histograms import Histograms
from dbguard._telemetry.prometheus.labels import LaneLabels
from dbguard._telemetry.prometheus.pauses import PausingSamples, with_pauses

_STATES = {"closed": 0, "half-open": 1, "open": 2}
_ENGINE = ("guard", "engine")
_LANE = (*_ENGINE, "lane")
_Values = dict[tuple[Gauge, tuple[str, ...]], float]


class _Families(Collector):
    """The metrics of one registry. Its guards share them, each under its own label."""

    def __init__(self) -> None:
        self.guards: weakref.WeakValueDictionary[str, Metrics] = weakref.WeakValueDictionary()
        summed = partial(Gauge, registry=None, multiprocess_mode="livesum")
        counter = partial(Counter, registry=None)
        highest = partial(Gauge, registry=None, multiprocess_mode="livemax")
        self.state = highest(
            "dbguard_breaker_state",
            "0 closed, 1 half-open, 2 open. The engine's own breaker has an empty lane.",
            _LANE,
        )
        self.tier = highest("dbguard_lane_info", "1, to name each lane's tier.", (*_LANE, "tier"))
        self.transitions = counter(
            "dbguard_breaker_transitions", "Changes of a breaker to a state.", (*_LANE, "state")
        )
        self.requests = Counters(
            "dbguard_requests", "Requests by how they were answered.", ("guard", "route", "outcome")
        )
        self.calls = Counters(
            "dbguard_calls",
            "Cached calls by how they were answered.",
            ("guard", "function", "outcome"),
        )
        job = ("guard", "job_name")  # Prometheus has a `job` label of its own.
        self.runs = counter("dbguard_job_runs", "Runs by how they ended.", (*job, "outcome"))
        self.overruns = counter("dbguard_job_overruns", "Runs that outlasted their period.", job)
        self.running = summed("dbguard_job_running", "Runs that are alive.", job)
        self.period = highest("dbguard_job_period_seconds", "A job's `every`.", job)
        self.success_age = highest(
            "dbguard_job_success_age_seconds",
            "Time since a run last succeeded, or since start-up if none has.",
            job,
        )
        self.redis = highest(
            "dbguard_redis_bytes",
            "Memory of the entries in Redis: expiring, forever or misses.",
            ("guard", "kind"),
        )
        self.capacity = summed("dbguard_capacity", "Connections that the gate gives.", _ENGINE)
        self.held = summed("dbguard_connections_held", "Connections that a lane holds.", _LANE)
        self.waiting = summed("dbguard_connections_waiting", "Waiters in a lane's queue.", _LANE)
        self.limit = summed("dbguard_lane_limit", "Connections that a lane may hold.", _LANE)
        self.would_refuse = Counters(
            "dbguard_would_refuse", "Checkouts that only `observe` mode let through.", _LANE
        )
        self.waits = Histograms(
            "dbguard_acquire_seconds", "Time to get or be refused a connection.", _LANE
        )
        self.holds = Histograms(
            "dbguard_hold_seconds", "Time for which a connection was held.", _LANE
        )
        self.diagnosis = highest(
            "dbguard_diagnosis", "1 for the kind of the present trouble.", ("guard", "kind")
        )
        self.cache = summed("dbguard_cache_bytes", "Memory of the in-process cache.", ("guard",))

    def describe(self) -> Iterable[Metric]:
        return [metric for family in self._all() for metric in family.describe()]

    def collect(self) -> Iterable[Metric]:
        self.publish()
        metrics = [metric for family in with_pauses(self._all()) for metric in family.collect()]
        for metric in metrics:
            # `_created` samples would double each counter, and only say when it was first scraped.
            kept = (x for x in metric.samples if not x.name.endswith("_created"))
            metric.samples = PausingSamples(kept)
        return metrics

    def publish(self) -> None:
        for metrics in list(self.guards.values()):
            metrics.publish()

    def _all(self) -> Iterator[Counter | Counters | Gauge | Histograms]:
        kinds = Counter | Counters | Gauge | Histograms
        return (each for each in vars(self).values() if isinstance(each, kinds))


_registries: weakref.WeakKeyDictionary[CollectorRegistry, _Families] = weakref.WeakKeyDictionary()


class Metrics:
    """One guard's metrics. A failure to update them never reaches a request."""

    def __init__(
        self,
        registry: CollectorRegistry,
        name: str,
        lifecycle: Lifecycle,
        gates: Callable[[], Iterable[Gate]],
        sizes: Callable[[], tuple[int, Mapping[str, int]]],
        jobs: Callable[[], Iterable[tuple[str, float | None, bool, float]]],
        diagnosis: Callable[[], str],
        critical: Callable[[], Iterable[str]],
    ) -> None:
        if registry not in _registries:
            families = _Families()
            registry.register(families)
            _registries[registry] = families
        self._families = _registries[registry]
        self._name = unique(name, self._families.guards)
        self._gates = gates
        self._sizes = sizes
        self._jobs = jobs
        self._diagnosis = diagnosis
        self._critical = critical
        self._lifecycle = lifecycle
        self._outcomes: dict[tuple[Counters, str], dict[str, int]] = {}
        self._failure_logged = False
        self._labels = LaneLabels()
        self._gauges: _Values = {}
        self.after_fork()
        self._families.guards[self._name] = self

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._gauges.clear()
        self._added: dict[tuple[Counters, tuple[str, ...]], int] = {}
        for counts in self._outcomes.values():
            counts.clear()
        if processes.folder() is not None:
            processes.keep_publishing(_publish_all)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield
        self.publish()  # A worker may end without running its exit handlers.

    def close(self) -> None:
        self.publish()
        self._families.guards.pop(self._name, None)

    def counter(self, name: str, *, function: bool = False) -> Callable[[str], None]:
        """A function that counts one request to a route, or one cached call, by its outcome."""
        family = self._families.calls if function else self._families.requests
        counts = self._outcomes.setdefault((family, name), {})

        def count(outcome: str) -> None:
            try:
                counts[outcome] += 1
            except KeyError:
                counts[outcome] = counts.setdefault(outcome, 0) + 1

        return count

    def outcomes(self) -> dict[str, dict[str, int]]:
        """The counts by outcome of each route that has had a request."""
        requests, outcomes = self._families.requests, self._outcomes.copy().items()
        return {name: n.copy() for (family, name), n in outcomes if n and family is requests}

    def cached_outcomes(self) -> dict[str, dict[str, int]]:
        cached = {"hit", "loaded", "stale"}
        outcomes = self._outcomes.copy().items()
        return {name: counts.copy() for (_, name), counts in outcomes if cached & counts.keys()}

    def job_counter(self, name: str) -> Callable[[str], None]:
        # Made at once, since an alert cannot see a counter's rise from nothing.
        counters = {"overran": self._families.overruns.labels(self._name, name)}
        for outcome in ("succeeded", "failed", "skipped"):
            counters[outcome] = self._families.runs.labels(self._name, name, outcome)

        def count(event: str) -> None:
            try:
                counters[event].inc()
            except Exception:
                self._log_failure()

        return count

    def breaker_changed(self, engine: str, lane: str, state: State) -> None:
        try:
            self._families.state.labels(self._name, engine, lane).set(_STATES[state])
            self._families.transitions.labels(self._name, engine, lane, state).inc()
        except Exception:
            self._log_failure()

    def publish(self) -> None:
        try:
            gates = list(self._gates())
            with self._lock:
                self._publish(gates)
        except Exception:
            self._log_failure()

    def _publish(self, gates: Iterable[Gate]) -> None:
        families = self._families
        # What has gone, such as an engine that was dropped, reads zero.
        values = dict.fromkeys(self._gauges, 0.0)
        values[families.cache, (self._name,)], in_redis = self._sizes()
        for kind, size in in_redis.items():
            values[families.redis, (self._name, kind)] = size
        if in_redis:
            families.state.labels(self._name, "redis", "")  # So that it reads 0 from the start.
        if (trouble := self._diagnosis()) != "calm":
            values[families.diagnosis, (self._name, trouble)] = 1
        for job, every, running, age in self._jobs():
            if every is not None:
                values[families.period, (self._name, job)] = every
            values[families.running, (self._name, job)] = running
            values[families.success_age, (self._name, job)] = age
        for gate in gates:
            values[families.capacity, (self._name, gate.name)] = gate.capacity
            values[families.state, (self._name, gate.name, "")] = _STATES[gate.breaker.state]
            self._publish_lanes(gate, values)
        for (family, name), counts in with_pauses(self._outcomes.copy().items()):
            for outcome, total in counts.copy().items():
                self._raise(family, (self._name, name, outcome), total)
        if (
            self._lifecycle.forked
            and not self._lifecycle.serving
            and processes.folder() is not None
        ):
            values = dict.fromkeys(self._gauges, 0.0)  # A master process reports zeros.
        for (gauge, names), number in values.items():
            if self._gauges.get((gauge, names)) != number:
                gauge.labels(*names).set(number)
        self._gauges = values

    def _publish_lanes(self, gate: Gate, values: _Values) -> None:
        families, groups = self._families, defaultdict[str, list[Lane]](list)
        slow = {hold.lane for hold in list(gate.running) if gate.due - hold.started > SLOW}
        for lane in with_pauses(list(gate.lanes.values())):
            groups[self._labels.of(gate.name, lane, holds_long=lane in slow)].append(lane)
        for name in self._critical():  # Alerts need these, even before their first connection.
            values[families.tier, (self._name, gate.name, name, Tier.CRITICAL.value)] = 1
        for name, lanes in with_pauses(groups.items()):
            labels = (self._name, gate.name, name)
            values[families.held, labels] = sum(lane.held for lane in lanes)
            values[families.waiting, labels] = sum(lane.waiting for lane in lanes)
            values[families.limit, labels] = max(map(gate.limit, lanes))
            values[families.state, labels] = max(_STATES[lane.breaker.state] for lane in lanes)
            for tier in {lane.spec.tier for lane in lanes}:
                values[families.tier, (*labels, tier.value)] = 1
            families.waits.add(labels, (lane.waits for lane in with_pauses(lanes)))
            families.holds.add(labels, (lane.holds for lane in with_pauses(lanes)))
            self._raise(families.would_refuse, labels, sum(lane.would_refuse for lane in lanes))

    def _raise(self, counter: Counters, labels: tuple[str, ...], total: int) -> None:
        if total > (before := self._added.get((counter, labels), 0)):
            counter.add(labels, total - before)
            self._added[counter, labels] = total

    def _log_failure(self) -> None:
        if not self._failure_logged:
            self._failure_logged = True
            logger.exception("Metrics could not be updated; requests are not affected")


def _publish_all() -> None:
    for families in list(_registries.values()):
        families.publish()
