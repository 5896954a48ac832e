"""Counters that are quick to scrape, even with a series for each of many routes."""

from collections.abc import Iterable

from prometheus_client import Counter, Metric
from prometheus_client.core import CounterMetricFamily

from dbguard._telemetry.prometheus import processes
from dbguard._telemetry.prometheus.pauses import with_pauses


class Counters:
    """One counter family. In multi-process mode it also counts in the files that a scrape reads."""

    def __init__(self, name: str, about: str, labels: tuple[str, ...]) -> None:
        self._name, self._about, self._labels = name, about, labels
        self._in_files = Counter(name, about, labels, registry=None)
        self._totals: dict[tuple[str, ...], int] = {}

    def add(self, labels: tuple[str, ...], count: int) -> None:
        """Add to a series. Only one thread at a time may add to the same one."""
        self._totals[labels] = self._totals.get(labels, 0) + count
        if processes.folder() is not None:
            self._in_files.labels(*labels).inc(count)

    def describe(self) -> Iterable[Metric]:
        return self._in_files.describe()

    def collect(self) -> Iterable[Metric]:
        family = CounterMetricFamily(self._name, self._about, labels=self._labels)
        for labels, total in with_pauses(self._totals.copy().items()):
            family.add_metric(labels, total)
        return [family]
