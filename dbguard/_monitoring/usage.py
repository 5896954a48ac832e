"""The connections that the busiest lanes held in each recent second, for the status page."""

import math
import weakref
from collections import Counter
from collections.abc import Iterable

from dbguard._monitoring.holds import GuardedEngine, lanes_of

HISTORY = 120
"""Seconds that the page's chart shows."""
MOST_LANES = 8
"""The chart has as many colours."""


class Usage:
    def __init__(self) -> None:
        self.by_second: dict[int, dict[str, float]] = {}
        """Other threads read this, so it is replaced and never changed."""
        self.sampled_at = -math.inf
        self._totals = weakref.WeakKeyDictionary[GuardedEngine, Counter[str]]()

    def sample(self, engines: Iterable[GuardedEngine], now: float, second: int) -> None:
        """Record the time since the last sample, under the Unix time `second`."""
        used = Counter[str]()
        for engine in engines:
            totals = Counter[str]()
            for lane in lanes_of(engine):
                totals.update({lane.spec.name: lane.holds.total})
            for permit in engine.admission.permits():
                totals.update({permit.lane.spec.name: now - permit.slot.started})
            used += totals - self._totals.get(engine, Counter())
            self._totals[engine] = totals
        passed, self.sampled_at = now - self.sampled_at, now
        if passed < HISTORY:
            point = {name: round(held / passed, 2) for name, held in used.most_common(MOST_LANES)}
            kept = {at: old for at, old in self.by_second.items() if 0 < second - at < HISTORY}
            # A second that the timer stepped over gets the same figures.
            self.by_second = {second - 1: point} | kept | {second: point}
