"""Durations, counted for the metrics."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
FOLD_AT = 512


class BucketCounts:
    """Durations counted by bucket, at a fraction of the cost of a Prometheus histogram.

    Append a duration to `recent`, and `fold` from time to time.
    """

    __slots__ = ("__weakref__", "buckets", "recent")

    def __init__(self) -> None:
        self.buckets = [(0, 0.0)] * (len(BUCKETS) + 1)
        """For each, how many durations it has and their sum. The list is replaced, not changed."""
        self.recent: list[float] = []

    @property
    def total(self) -> float:
        return sum(seconds for _, seconds in self.buckets) + sum(self.recent)

    def fold(self) -> None:
        if recent := self.recent:
            recent.sort()
            ends = [0, *(bisect_right(recent, bound) for bound in BUCKETS), len(recent)]
            self.add((end - start, sum(recent[start:end])) for start, end in pairwise(ends))
            recent.clear()

    def add(self, buckets: Iterable[tuple[int, float]]) -> None:
        self.buckets = [
            (a[0] + b[0], a[1] + b[1]) for a, b in zip(self.buckets, buckets, strict=True)
        ]
