"""How far behind the event loop and the threads of this process are running."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable
from statistics import median_low

PROBES = 8
"""The observer makes this many in two seconds."""


class Lateness:
    """The median of the last few probes, so that one pause is not a busy process."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.after_fork()

    def after_fork(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._asked_at, self._took = math.inf, 0.0
        self._probes = deque([0.0] * PROBES, PROBES)

    def probe(self) -> None:
        """Time how long the loop takes to run a callback. The observer's thread calls this."""
        now, loop = self._clock(), self.loop
        if loop is None or not loop.is_running():
            self._asked_at, self._took = math.inf, 0.0
        self._probes.append(max(self._took, now - self._asked_at))
        if loop is not None and self._asked_at == math.inf:
            self._asked_at = now
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(self._answer)

    def seconds(self) -> float:
        return median_low(self._probes.copy())

    def _answer(self) -> None:
        self._took, self._asked_at = max(0.0, self._clock() - self._asked_at), math.inf
