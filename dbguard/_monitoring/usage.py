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
        self._holding: set[LaneSpec] = set()
        """The lanes whose totals go on growing although they take no new connection."""

    def sample(self, engines: Iterable[GuardedEngine], now: float, second: int) -> None:
        """Record the time since the last sample, under the Unix time `second`."""
        used, holding = defaultdict[str, float](float), set()
        for engine in engines:
            totals = self._totals.setdefault(engine, {})
            for lane, total, holds in hold_times(engine, self.sampled_at, self._holding):
                used[lane.name] += total - totals.get(lane, 0.0)
                totals[lane] = total
                if holds:
                    holding.add(lane)
        passed, self.sampled_at, self._holding = now - self.sampled_at, now, holding
        if passed < HISTORY:
            busiest = heapq.nlargest(MOST_LANES, used, key=used.__getitem__)
            point = {name: round(used[name] / passed, 2) for name in busiest if used[name] > 0}
            kept = {at: old for at, old in self.by_second.items() if 0 < second - at < HISTORY}
            # A second that the timer stepped over gets the same figures.
            self.by_second = {second - 1: point} | kept | {second: point}
