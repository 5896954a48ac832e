"""Coroutines on a clock that jumps from event to event."""

import contextlib
import gc
import heapq
import itertools
import random
import types


class Events:
    def __init__(self, seed):
        self.now, self.chance, self.order = 0.0, random.Random(seed), itertools.count()
        self.lag = 0.0
        """The most by which a task is resumed late, as when the app's processor is busy."""
        self._heap = []

    def later(self, seconds, act, *arguments):
        heapq.heappush(self._heap, (self.now + seconds, next(self.order), act, arguments))

    def play(self):
        """What was planned beforehand stays out of the heap, which is then small and quick."""
        planned, heap = sorted(self._heap, reverse=True), []
        self._heap = heap
        gc.disable()  # Nearly everything that a run makes is kept until its end.
        try:
            while planned or heap:
                planned_first = planned and not (heap and heap[0] < planned[-1])
                self.now, _, act, arguments = (
                    planned.pop() if planned_first else heapq.heappop(heap)
                )
                act(*arguments)
        finally:
            gc.enable()


class Task:
    """Runs `flow(task, *arguments)`, and is its `Parker`."""

    __slots__ = ("_asleep", "_events", "_flow", "_turn", "_woken")

    def __init__(self, events, flow, *arguments):
        self._events, self._flow = events, flow(self, *arguments)
        self._turn, self._asleep, self._woken = 0, False, False
        self._resume(0)

    @types.coroutine
    def park(self, seconds):
        if self._woken:
            self._woken = False
            return
        self._asleep = True
        if seconds is not None:
            self._plan(seconds + 1e-9)
        yield

    def wake(self):
        if self._asleep:
            self._plan(0)
        else:
            self._woken = True
        return True

    async def sleep(self, seconds, cut_short=bool):
        until = self._events.now + seconds
        while self._events.now < until and not cut_short():
            await self.park(until - self._events.now)

    def _plan(self, seconds):
        events = self._events
        events.later(
            seconds + (events.lag and events.lag * events.chance.random()), self._resume, self._turn
        )

    def _resume(self, turn):
        if turn == self._turn:
            self._turn, self._asleep = turn + 1, False
            with contextlib.suppress(StopIteration):
                self._flow.send(None)
