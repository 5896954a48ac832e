"""How far behind this process is running."""

import asyncio
import contextlib
import math
from collections.abc import Callable

TIMER_STEP = 0.002
"""Seconds by which a timer may fire late without that counting as lag."""
FADES = 0.25
"""Seconds in which a measured lag decays by a factor of e."""
TURNS_PER_HOLD = 5
MOST_SLACK = 2.0
"""The most seconds of a hold that are put down to lag."""


class Lateness:
    def __init__(self) -> None:
        self._worst = 0.0
        self._seen_at = -math.inf

    def woke(self, late: float, now: float) -> None:
        """Note that a sleeping task or thread woke `late` seconds after it should have."""
        if late > TIMER_STEP and late - TIMER_STEP > self.seconds(now):
            self._worst, self._seen_at = late - TIMER_STEP, now

    def seconds(self, now: float) -> float:
        return self._worst * math.exp((self._seen_at - now) / FADES)

    def slack(self, now: float) -> float:
        """The part of a query's time that is this process's fault, and not the database's.

        Even the quickest query needs several turns of the loop, and each comes late.
        """
        return min(MOST_SLACK, TURNS_PER_HOLD * self.seconds(now))


class LoopProbe:
    """Times, from another thread, how long an event loop takes to run a callback."""

    def __init__(self, clock: Callable[[], float], report: Callable[[float, float], None]) -> None:
        """`report` is called on the loop, with the seconds that a callback waited and the time."""
        self._clock, self._report = clock, report
        self._sent_at = math.inf

    def check(self, loop: asyncio.AbstractEventLoop | None, *, send: bool = True) -> float:
        """Return the seconds that a callback has waited so far. If none waits, `send` another."""
        now = self._clock()
        if loop is None or not loop.is_running():
            self._sent_at = math.inf
        elif send and self._sent_at == math.inf:
            self._sent_at = now
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(self._answer)
        return max(0.0, now - self._sent_at)

    def _answer(self) -> None:
        now, sent, self._sent_at = self._clock(), self._sent_at, math.inf
        self._report(max(0.0, now - sent), now)
