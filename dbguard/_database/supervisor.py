"""A thread that runs the rounds of all of a guard's engines, and ends when none is due.

It is a thread and not a task, since a sync engine can block the event loop.
"""

import contextlib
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
        """Do what is due, without waiting for the database. Returns when to be called again."""


class Supervisor:
    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self._name, self._clock = name, clock
        self._log = LogOnce("Watching the databases")
        self.closed = False
        """Each part gets one last round, in which to leave."""
        self.overslept = 0.0
        """Seconds by which the thread last woke late, since the process was busy."""
        self.after_fork()

    def after_fork(self) -> None:
        self._asked: deque[tuple[Supervised, float]] = deque()
        self._due = weakref.WeakKeyDictionary[Supervised, float]()
        """Weak, so that an engine which the app has dropped takes its connections with it."""
        self._alarm, self._running = ThreadParker(), threading.Lock()
        self._thread: threading.Thread | None = None

    def plan(self, part: Supervised, at: float = -math.inf) -> None:
        """Have `part` get a round by the time `at`. Any code may call this, as it never blocks."""
        if self.closed:
            return
        self._asked.append((part, at))
        self._alarm.wake()
        if self._running.acquire(blocking=False):
            self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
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
        while True:
            while (due := self._rounds()) < math.inf:
                seconds = min(max(0.001, due - (now := self._clock())), LONGEST_SLEEP)
                run_blocking(self._alarm.park(seconds))
                self.overslept = self._clock() - now - seconds
            # Release first, so that `plan` either starts a new thread or is seen here.
            self._running.release()
            if not (self._asked and self._running.acquire(blocking=False)):
                return

    def _rounds(self) -> float:
        while self._asked:
            part, at = self._asked.popleft()
            self._due[part] = min(at, self._due.get(part, math.inf))
        last = self.closed
        for part, due in list(self._due.items()):
            if due <= (now := self._clock()) or last:
                try:
                    self._due[part] = part.round(now)
                except Exception as error:
                    self._log.problem("a round failed; requests are not affected", error)
                    self._due[part] = now + LONGEST_SLEEP
                if self._due[part] == math.inf or last:
                    del self._due[part]
        return min(self._due.values(), default=math.inf)
