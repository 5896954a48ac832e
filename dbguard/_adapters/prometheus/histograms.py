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
        self._seen = weakref.WeakKeyDictionary[BucketCounts, BucketCounts]()

    def add(self, labels: tuple[str, ...], source: BucketCounts) -> None:
        """Take in what `source` has counted since the last time."""
        seen = self._seen.get(source) or self._seen.setdefault(source, BucketCounts())
        if seen.counts == source.counts:
            return
        totals = self._totals.get(labels) or self._totals.setdefault(labels, BucketCounts())
        observe = self._in_files.labels(*labels).observe if processes.folder() else None
        for bucket, (count, seconds) in enumerate(zip(source.counts, source.sums, strict=True)):
            if added := count - seen.counts[bucket]:
                more = seconds - seen.sums[bucket]
                seen.counts[bucket], seen.sums[bucket] = count, seconds
                totals.counts[bucket] += added
                totals.sums[bucket] += more
                for _ in range(added) if observe else ():
                    observe(more / added)  # type: ignore[misc]

    def describe(self) -> Iterable[Metric]:
        return self._in_files.describe()

    def collect(self) -> Iterable[Metric]:
        family = HistogramMetricFamily(self._name, self._about, labels=self._labels)
        for labels, totals in self._totals.copy().items():
            counts = accumulate(totals.counts)
            family.add_metric(labels, list(zip(_BOUNDS, counts, strict=True)), totals.total)
        return [family]
