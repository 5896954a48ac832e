"""Histograms of durations that lanes have counted by bucket already."""

import weakref
from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import Histogram, Metric
from prometheus_client.core import HistogramMetricFamily

from dbguard._adapters.prometheus import processes
from dbguard._admission.counts import BUCKETS, BucketCounts

_BOUNDS = [*map(str, BUCKETS), "+Inf"]


class Histograms:
    """Only `observe` reaches the files of multi-process mode, so there it is called for each."""

    def __init__(self, name: str, about: str, labels: tuple[str, ...]) -> None:
        self._name, self._about, self._labels = name, about, labels
        self._in_files = Histogram(name, about, labels, registry=None, buckets=BUCKETS)
        self._totals: dict[tuple[str, ...], BucketCounts] = {}
        self._seen = weakref.WeakKeyDictionary[BucketCounts, list[tuple[int, float]]]()

    def add(self, labels: tuple[str, ...], source: BucketCounts) -> None:
        """Take in what `source` has counted since the last time."""
        now = source.buckets
        before, self._seen[source] = self._seen.get(source, BucketCounts().buckets), now
        if now == before:
            return
        added = [(a[0] - b[0], a[1] - b[1]) for a, b in zip(now, before, strict=True)]
        self._totals.setdefault(labels, BucketCounts()).add(added)
        if processes.folder() is not None:
            observe = self._in_files.labels(*labels).observe
            for count, seconds in added:
                for _ in range(count):
                    observe(seconds / count)

    def describe(self) -> Iterable[Metric]:
        return self._in_files.describe()

    def collect(self) -> Iterable[Metric]:
        family = HistogramMetricFamily(self._name, self._about, labels=self._labels)
        for labels, totals in self._totals.copy().items():
            counts = accumulate(count for count, _ in totals.buckets)
            family.add_metric(labels, list(zip(_BOUNDS, counts, strict=True)), totals.total)
        return [family]
