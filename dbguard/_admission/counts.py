"""Durations, counted for the metrics."""

from bisect import bisect_left

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


class BucketCounts:
    """Durations counted by bucket, at a fraction of the cost of a Prometheus histogram."""

    __slots__ = ("counts", "sums")

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.sums = [0.0] * (len(BUCKETS) + 1)

    @property
    def total(self) -> float:
        return sum(self.sums)

    def add(self, seconds: float) -> None:
        bucket = bisect_left(BUCKETS, seconds)
        self.sums[bucket] += seconds
        self.counts[bucket] += 1

    def within(self, bound: float) -> int:
        """How many durations were no longer than `bound`, which must be one of `BUCKETS`."""
        return sum(self.counts[: BUCKETS.index(bound) + 1])
