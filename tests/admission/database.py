"""A model of a database server, and of what may stand in front of it."""

import heapq
import math
from collections import defaultdict


class Places:
    """First come, first served: a bare pool, a pooler or the lock of a row."""

    def __init__(self, events, free=1):
        self.free, self._events, self._queue = free, events, {}

    async def take(self, task, patience=math.inf):
        if self.free:
            self.free -= 1
            return True
        self._queue[task], until = None, self._events.now + patience
        while task in self._queue and self._events.now < until:
            await task.park(None if patience == math.inf else until - self._events.now)
        return self._queue.pop(task, True) is True

    def give(self):
        if self._queue:
            del self._queue[first := next(iter(self._queue))]
            first.wake()
        else:
            self.free += 1


class Database:
    """Statements share `cores` evenly. A pooler lets `slots` transactions in at a time."""

    def __init__(self, events, cores, slots, connections, trip):
        self.cores, self.room, self.trip = cores, connections, trip
        self.pooler = Places(events, slots)
        self.rows = defaultdict(lambda: Places(events))
        self.locked_until = defaultdict(float)
        """By table. None stands for the whole server."""
        self.up = True
        self.failing_pings = 0
        self._events, self._running, self._others = events, [], 0
        self._done = self._at = 0.0
        self._version = 0

    def lock(self, table, seconds):
        self.locked_until[table] = self._events.now + seconds

    def load(self, others):
        """Statements of another service that never end."""
        self._catch_up()
        self._others = others
        self._plan()

    async def run(self, task, cpu, sleep=0.0, table=None, stopped=bool):
        locked = max(self.locked_until[table], self.locked_until[None]) - self._events.now
        if locked > 0:
            await task.sleep(locked, stopped)
        if cpu:
            await self._compute(task, cpu, stopped)
        await task.sleep(sleep + self.trip, stopped)

    async def _compute(self, task, cpu, stopped):
        self._catch_up()
        entry = [self._done + cpu, next(self._events.order), task]
        heapq.heappush(self._running, entry)
        self._plan()
        while entry[2] and not stopped():
            await task.park(None)
        if entry[2]:
            self._catch_up()
            self._running.remove(entry)
            heapq.heapify(self._running)
            self._plan()

    def _speed(self):
        return min(1, self.cores / max(1, len(self._running) + self._others))

    def _catch_up(self):
        self._done += (self._events.now - self._at) * self._speed()
        self._at = self._events.now

    def _plan(self):
        self._version += 1
        if self._running:
            left = max(0, self._running[0][0] - self._done)
            self._events.later(left / self._speed(), self._finish, self._version)

    def _finish(self, version):
        if version == self._version:
            self._catch_up()
            entry = heapq.heappop(self._running)
            self._plan()
            task, entry[2] = entry[2], None
            task.wake()
