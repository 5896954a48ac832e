"""How far behind this process is running."""

import math

TIMER_STEP = 0.002
"""Seconds by which a timer may fire late without that counting as lag."""
FADES = 0.25
"""Seconds in which a measured lag decays by a factor of e."""
TURNS_PER_HOLD = 5
MOST_SLACK = 2.0
"""The most seconds of a hold that are put down to lag."""


class Lag:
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
