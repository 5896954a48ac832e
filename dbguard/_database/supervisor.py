"""The one thread that runs the rounds of all of a guard's engines. It ends when none is due.

It is a thread and not a task, since a sync engine can block the event loop.
"""

import contextlib
import heapq
import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from dbguard._core.log import LogOnce
from dbguard._core.waiting import ThreadParker, run_blocking

LONGEST_SLEEP = 0.5
"""Seconds between looks at the clock, which a test may move on. Also the pause after a failure."""
CLOSES_WITHIN = 1.0
"""Seconds for which `close` waits for the thread to end."""


class Supervised(Protocol):
    def round(self, now: float) -> float:
        """Do what is due, and return when to be called again. Waiting would delay deadlines."""


class Supervisor:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._order = clock, itertools.count()
        self._log = LogOnce("Watching the databases")
        self.closed = False
        self.overslept = 0.0
        """Seconds by which the thread last woke late, since the process was busy."""
        self.after_fork()

    def after_fork(self) -> None:
        self._asked: deque[tuple[Supervised, float]] = deque()
        self._due = weakref.WeakKeyDictionary[Supervised, float]()
        """Weak, so that an engine which the app has dropped takes its connections with it."""
        self._heap: list[tuple[float, int, weakref.ref[Supervised]]] = []
        """An entry counts only if `_due` agrees with it."""
        self._alarm, self._running = ThreadParker(), threading.Lock()
        self._thread: threading.Thread | None = None

    def plan(self, part: Supervised, at: float = -math.inf) -> None:
        """Have `part` get a round by the time `at`. Any code may call this, as it never blocks."""
        if self.closed:
            return
        self._asked.append((part, at))
        self._alarm.wake()
        if self._running.acquire(blocking=False):
            self._thread = threading.Thread(target=self._run, name="dbguard", daemon=True)
            try:
                self._thread.start()
            except RuntimeError as error:
                self._running.release()
                self._log.problem("its thread could not be started", error)

    def close(self) -> None:
        self.closed = True
        self._alarm.wake()
        if self._thread is not None:
            with contextlib.suppress(RuntimeError):  # It is this thread, or has never started.
                self._thread.join(CLOSES_WITHIN)

    def _run(self) -> None:
        while not self.closed:
            if (due := self._next_round()) == math.inf:
                # Release first, so that `plan` either starts a new thread or is seen here.
                self._running.release()
                if not (self._asked and self._running.acquire(blocking=False)):
                    return
            elif (seconds := min(due - (now := self._clock()), LONGEST_SLEEP)) > 0:
                run_blocking(self._alarm.park(seconds := max(seconds, 0.001)))
                self.overslept = self._clock() - now - seconds

    def _next_round(self) -> float:
        """Run the earliest round if it is due. Returns when to look again."""
        while self._asked:
            self._schedule(*self._asked.popleft())
        if not (self._due and self._heap):  # `_due` may still count a part that is being collected.
            self._heap.clear()
            return math.inf
        if (due := self._heap[0][0]) > (now := self._clock()):
            return due
        if (part := heapq.heappop(self._heap)[2]()) is not None and self._due.get(part) == due:
            del self._due[part]
            try:
                self._schedule(part, part.round(now))
            except Exception as error:
                self._log.problem("a round failed; requests are not affected", error)
                self._schedule(part, now + LONGEST_SLEEP)
        return now

    def _schedule(self, part: Supervised, at: float) -> None:
        if at < self._due.get(part, math.inf):
            self._due[part] = at
            heapq.heappush(self._heap, (at, next(self._order), weakref.ref(part)))
