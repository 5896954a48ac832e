"""The connections that the busiest lanes held in each recent second, for the status page."""

import heapq
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable

from dbguard._core.policy import LaneSpec
from dbguard._monitoring.gates import GuardedEngine, hold_times

HISTORY = 120
"""Seconds that the page's chart shows."""
MOST_LANES = 8
"""The chart has as many colours."""


class Usage:
    def __init__(self) -> None:
        self.by_second: dict[int, dict[str, float]] = {}
        """Other threads read this, so it is replaced and never changed."""
        self.sampled_at = -math.inf
        self._totals = weakref.WeakKeyDictionary[GuardedEngine, dict[LaneSpec, float]]()

    def sample(self, engines: Iterable[GuardedEngine], now: float, second: int) -> None:
        """Record the time since the last sample, under the Unix time `second`."""
        used = defaultdict[str, float](float)
        for engine in engines:
            before, self._totals[engine] = self._totals.get(engine, {}), hold_times(engine)
            for lane, total in self._totals[engine].items():
                used[lane.name] += total - before.get(lane, 0.0)
        passed, self.sampled_at = now - self.sampled_at, now
        if passed < HISTORY:
            busiest = heapq.nlargest(MOST_LANES, used, key=used.__getitem__)
            point = {name: round(used[name] / passed, 2) for name in busiest if used[name] > 0}
            kept = {at: old for at, old in self.by_second.items() if 0 < second - at < HISTORY}
            # A second that the timer stepped over gets the same figures.
            self.by_second = {second - 1: point} | kept | {second: point}
