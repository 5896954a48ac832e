"""Makes a lane's requests wait on the event loop, so that they do not fill the thread pool."""

import math
from collections.abc import Callable

from dbguard._core.errors import Overloaded
from dbguard._core.policy import LONGEST_QUEUE, LaneSpec
from dbguard._core.waiting import TaskParker, WaitQueue

BATCH = 12
"""How many of a lane's requests may be on their way at once, until the batch has to grow."""
LARGEST_BATCH = 384
PAUSE = 0.025
"""Seconds without a new entry after which a full batch stops counting."""


class ThreadQueue:
    """Limits how many of a lane's requests are on their way to a sync engine at once.

    A request is on its way until it has a connection or has ended. The rest queue here, where they
    take no thread. This queue has no timeout: the requests ahead are served or refused within the
    lane's wait, and time spent here counts towards that wait.

    Requests that are slow to reach the database, or never do, must not hold up the others. So if
    none of the lane's threads is waiting at a gate, a full batch stops counting after `PAUSE`, and
    the next batch is twice as large.
    """

    def __init__(self, lane: LaneSpec, clock: Callable[[], float]) -> None:
        self.lane = lane
        self.threaded = False
        """Whether the lane's work runs in worker threads. If not, requests skip this queue."""
        self.blocked: set[int] = set()
        """The lane's threads that wait at a gate."""
        self._line = WaitQueue()
        self.queue = self._line.parked
        self._clock = clock
        self._inside: set[int] = set()
        self._batch = BATCH
        self._entered_at = -math.inf

    def try_enter(self, owner: int) -> bool:
        # No lock is needed: at worst, a race between two loops lets one extra request in.
        if self.blocked:
            self._batch = BATCH
        now = self._clock()
        if len(self._inside) >= self._batch:
            if self.blocked or now - self._entered_at < PAUSE:
                return False
            self._inside.clear()
            self._batch = min(2 * self._batch, LARGEST_BATCH)
        self._inside.add(owner)
        self._entered_at = now
        return True

    async def enter(self, owner: int) -> float:
        """Wait for a turn, and return the seconds that it took."""
        parker, came = TaskParker(), self._clock()
        if len(self.queue) >= LONGEST_QUEUE:
            raise Overloaded(f"{self.lane.name} found a full queue for a thread.", "full")
        with self._line.joined(parker):
            await self._line.until_first(parker)
            while not self.try_enter(owner):
                await parker.park(PAUSE)
        return self._entered_at - came

    def leave(self, owner: int) -> None:
        self._inside.discard(owner)
        if self.queue:
            self._line.wake_first()

    def after_fork(self) -> None:
        self._line = WaitQueue()
        self.queue = self._line.parked
        self.blocked.clear()
        self._inside.clear()
