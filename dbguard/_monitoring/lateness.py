"""How far behind the event loop and the threads of this process are running."""

import asyncio
from collections import deque
from collections.abc import Callable
from statistics import median_low

from dbguard._core.lag import LoopProbe

PROBES = 8
"""The observer makes this many in two seconds."""


class Lateness:
    """The median of the last few probes, so that one pause is not a busy process."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.after_fork()

    def after_fork(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._probe, self._took = LoopProbe(self._clock, self._note), 0.0
        self._probes = deque([0.0] * PROBES, PROBES)

    def probe(self) -> None:
        """Time how long the loop takes to run a callback. The observer's thread calls this."""
        took, self._took = self._took, 0.0
        self._probes.append(max(took, self._probe.check(self.loop)))

    def seconds(self) -> float:
        return median_low(self._probes.copy())

    def _note(self, took: float, _: float) -> None:
        self._took = took
