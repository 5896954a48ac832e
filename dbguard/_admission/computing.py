"""Limits the holds of a lane that does heavy computation while it holds a connection.

Password hashes that run side by side on one core finish no sooner than in turn, and meanwhile
every other request of the process waits for that core.
"""

import math

from dbguard._admission.lane import QUICK, Waiter
from dbguard._core.context import Computation
from dbguard._core.policy import SLOW

KEPT = 0.8
"""The fraction of each running sum that is kept whenever a hold ends."""
HABIT = 1.5
"""The `_calls` from which a lane is limited: three computations in a row. Fewer may be imports."""
FORGOTTEN = 0.01
"""The `_calls` below which a lane is an ordinary one again: about 20 holds without computing."""
CROWDED = 1.5
"""A computation had too few cores if it took more than this many times its processor time."""
BUSY = 0.85
"""The fraction of the cores' time to aim for. Filling the rest is not worth another hold."""
OVERDUE = 4
"""A hold that lasts this many times its lane's mean is taken to be waiting, not computing."""


class Computing:
    """Measures one lane's computations, and derives a `limit` on its holds from them."""

    def __init__(self, cores: float) -> None:
        self.limit = math.inf
        self._cores = cores
        """The cores that the lane really gets, which is fewer when other work uses them too."""
        self._calls = self._computed = self._queued = self._held = 0.0

    def computed(self, computation: Computation) -> None:
        seconds, queued, most = computation
        self._calls += 1
        self._computed += seconds
        self._queued += queued
        stretch = 1 + queued / seconds
        self._cores = max(1, self._cores / stretch if stretch > CROWDED else self._cores + 1)
        self._cores = min(self._cores, most)

    def released(self, hold: float) -> bool:
        """Update `limit` after a hold. False once the lane has not computed for many holds.

        The longer its holds leave the cores idle, the more of them may run.
        """
        self._held += hold
        self._calls, self._computed, self._queued, self._held = (
            KEPT * each for each in (self._calls, self._computed, self._queued, self._held)
        )
        self.limit = math.inf
        if self._calls >= HABIT:
            idle = max(0.0, self._held - self._computed - self._queued)
            self.limit = math.ceil(self._cores * (1 + idle / self._computed) * BUSY)
        return self._calls > FORGOTTEN

    def has_room(self, waiter: Waiter, now: float) -> bool:
        """Whether the lane is below `limit`. For a quick waiter, suspects' holds do not count."""
        lane, quick = waiter.lane, waiter.rank <= QUICK
        since = now - SLOW - OVERDUE * lane.mean_hold
        rivals = (p for p in lane.permits if p.since > since and not (quick and p.rank > QUICK))
        return sum(1 for _ in rivals) < self.limit
