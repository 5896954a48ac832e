"""Histograms of durations that lanes have counted by bucket already."""

import weakref
from collections.abc import Iterable
from itertools import accumulate, compress
from operator import ne

from prometheus_client import Histogram, Metric
from prometheus_client.core import HistogramMetricFamily

from dbguard._admission.counts import BUCKETS, BucketCounts
from dbguard._telemetry.prometheus import processes

_BOUNDS = [*map(str, BUCKETS), "+Inf"]
_INDICES = range(len(_BOUNDS))


class Histograms:
    """One histogram family.

    In multi-process mode each count is replayed through `observe`, which alone writes to the files.
    """

    def __init__(self, name: str, about: str, labels: tuple[str, ...]) -> None:
        self._name, self._about, self._labels = name, about, labels
        self._in_files = Histogram(name, about, labels, registry=None, buckets=BUCKETS)
        self._totals: dict[tuple[str, ...], BucketCounts] = {}
        self._seen = weakref.WeakKeyDictionary[BucketCounts, BucketCounts]()

    def add(self, labels: tuple[str, ...], sources: Iterable[BucketCounts]) -> None:
        """Take in what `sources` have counted since the last time."""
        new = BucketCounts()
        for source in sources:
            seen = self._seen.get(source) or self._seen.setdefault(source, BucketCounts())
            for bucket in compress(_INDICES, map(ne, source.counts, seen.counts)):
                count, seconds = source.counts[bucket], source.sums[bucket]
                new.counts[bucket] += count - seen.counts[bucket]
                new.sums[bucket] += seconds - seen.sums[bucket]
                seen.counts[bucket], seen.sums[bucket] = count, seconds
        for bucket in compress(_INDICES, new.counts):
            count, seconds = new.counts[bucket], new.sums[bucket]
            totals = self._totals.get(labels) or self._totals.setdefault(labels, BucketCounts())
            totals.counts[bucket] += count
            totals.sums[bucket] += seconds
            if processes.folder() is not None:
                observe = self._in_files.labels(*labels).observe
                for _ in range(count):
                    observe(seconds / count)

    def describe(self) -> Iterable[Metric]:
        return self._in_files.describe()

    def collect(self) -> Iterable[Metric]:
        family = HistogramMetricFamily(self._name, self._about, labels=self._labels)
        for labels, totals in self._totals.copy().items():
            counts = accumulate(totals.counts)
            family.add_metric(labels, list(zip(_BOUNDS, counts, strict=True)), totals.total)
        return [family]
