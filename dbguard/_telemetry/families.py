"""The names of the metrics, and the collector that gives them to a Prometheus registry."""

import weakref
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from dbguard._admission.counts import BUCKETS

Rows = dict[tuple[str, ...], Any]
"""Values by a family's name and its labels. A histogram's are its buckets' counts, then sums."""

FAMILIES = {
    "requests": ("counter", "route outcome", "Requests by how they were answered."),
    "calls": ("counter", "function outcome", "Cached calls by how they were answered."),
    "breaker_state": ("livemax", "engine lane", "0 closed, 1 half-open, 2 open."),
    "breaker_transitions": ("counter", "engine lane state", "Changes of a breaker to a state."),
    "capacity": ("livesum", "engine", "Connections that the gate gives."),
    "connections_held": ("livesum", "engine lane", "Connections that a lane holds."),
    "connections_waiting": ("livesum", "engine lane", "Waiters in a lane's queue."),
    "lane_limit": ("livesum", "engine lane", "Connections that a lane may hold."),
    "lane_info": ("livemax", "engine lane tier", "1, to name each lane's tier."),
    "would_refuse": ("counter", "engine lane", "Checkouts that only `observe` mode let through."),
    "acquire_seconds": ("histogram", "engine lane", "Time to get or be refused a connection."),
    "hold_seconds": ("histogram", "engine lane", "Time for which a connection was held."),
    "replica_lag_seconds": ("livemax", "engine", "Age of the oldest change yet to be replayed."),
    "replica_max_lag_seconds": ("livemax", "engine", "The guard's `max_lag`."),
    "diagnosis": ("livemax", "kind", "1 for the kind of the present trouble."),
    "cache_bytes": ("livesum", "", "Memory of the in-process cache."),
    "redis_bytes": ("livemax", "kind", "Memory of entries in Redis: expiring, forever or misses."),
    # Prometheus has a `job` label of its own.
    "job_runs": ("counter", "job_name outcome", "Runs by how they ended."),
    "job_overruns": ("counter", "job_name", "Runs that outlasted their period."),
    "job_running": ("livesum", "job_name", "Runs that are alive."),
    "job_period_seconds": ("livemax", "job_name", "A job's `every`."),
    "job_success_age_seconds": ("livemax", "job_name", "Time since a success, or since start-up."),
}
"""Each family's kind, labels and meaning. A gauge's kind says how several workers are combined."""
BOUNDS = [*map(str, BUCKETS), "+Inf"]
_KINDS: dict[str, Any] = {"counter": CounterMetricFamily, "histogram": HistogramMetricFamily}


class Guards(Collector):
    """The guards of one registry. They share its families, each under its own label."""

    def __init__(self) -> None:
        self.guards = weakref.WeakValueDictionary[str, Any]()

    def describe(self) -> list[Metric]:
        return [
            _KINDS.get(kind, GaugeMetricFamily)(
                f"dbguard_{name}", about, labels=["guard", *labels.split()]
            )
            for name, (kind, labels, about) in FAMILIES.items()
        ]

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Any] = dict(zip(FAMILIES, self.describe(), strict=True))
        for guard, metrics in list(self.guards.items()):
            for rows in metrics.read().values():
                for (name, *labels), value in rows.items():
                    if isinstance(value, list):
                        buckets = list(zip(BOUNDS, accumulate(value), strict=False))
                        total = sum(value[len(BOUNDS) :])
                        families[name].add_metric([guard, *labels], buckets, total)
                    else:
                        families[name].add_metric([guard, *labels], value)
        return families.values()


_registries = weakref.WeakKeyDictionary[CollectorRegistry, Guards]()


def collector_of(registry: CollectorRegistry) -> Guards:
    if registry not in _registries:
        registry.register(collector := Guards())
        _registries[registry] = collector
    return _registries[registry]
