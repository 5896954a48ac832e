"""How many holds of a lane are of use at once, if it computes while it holds them.

Password hashes that run side by side on one core finish no sooner than in turn, and meanwhile
every other request of the process waits for that core.
"""

import math

from dbguard._admission.lane import QUICK, Waiter
from dbguard._core.context import Computation
from dbguard._core.policy import SLOW

KEPT = 0.8
"""Of the sums, at each hold's end."""
HABIT = 1.5
"""What `_calls` must come to, which takes three in a row. Fewer may have been imports."""
CROWDED = 1.5
"""A computation that takes this many times its own time has had too few cores."""
BUSY = 0.85
"""Of its cores' time. The rest is not worth another hold to fill it."""
OVERDUE = 4
"""A hold of this many times its lane's mean is waiting for something else."""


class Computing:
    """One lane's."""

    def __init__(self, cores: float) -> None:
        self.limit = math.inf
        self._cores = cores
        """Those that its computations get, which others may leave fewer than there are."""
        self._calls = self._computed = self._queued = self._held = 0.0

    def computed(self, computation: Computation) -> None:
        seconds, queued, most = computation
        self._calls += 1
        self._computed += seconds
        self._queued += queued
        stretch = 1 + queued / seconds
        self._cores = max(1, self._cores / stretch if stretch > CROWDED else self._cores + 1)
        self._cores = min(self._cores, most)

    def released(self, hold: float) -> None:
        """What a hold spends on neither computing nor waiting for a core, another can use."""
        self._held += hold
        self._calls, self._computed, self._queued, self._held = (
            KEPT * each for each in (self._calls, self._computed, self._queued, self._held)
        )
        self.limit = math.inf
        if self._calls >= HABIT:
            idle = max(0.0, self._held - self._computed - self._queued)
            self.limit = math.ceil(self._cores * (1 + idle / self._computed) * BUSY)

    def has_room(self, waiter: Waiter, now: float) -> bool:
        """Quick work does not wait for its lane's suspects."""
        lane, quick = waiter.lane, waiter.rank <= QUICK
        since = now - SLOW - OVERDUE * lane.mean_hold
        rivals = (p for p in lane.permits if p.since > since and not (quick and p.rank > QUICK))
        return sum(1 for _ in rivals) < self.limit
