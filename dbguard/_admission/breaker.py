"""When a breaker opens, probes and closes."""

import math
from collections.abc import Callable
from typing import Literal

State = Literal["closed", "half-open", "open"]

WINDOW = 5.0
"""Seconds over which failures are weighed against successes, from the first failure on."""
LEAST_FAILURES = 5
FIRST_PAUSE = 0.25
"""Seconds from opening to the first probe. The pause doubles after each failed probe."""
LONGEST_PAUSE = 1.0
"""The most seconds between probes, which bounds the time to recover once a fault has ended."""


class Breaker:
    """Opens when at least half of recent results are failures.

    Each result comes with the time at which its attempt began. An attempt that began before the
    last change of state says nothing about the present state, so its result is ignored.
    """

    __slots__ = (
        "_changed_at",
        "_failures",
        "_on_change",
        "_pause",
        "_probe",
        "_probe_at",
        "_probe_deadline",
        "_window_at",
        "cause",
        "closed",
        "state",
        "successes",
    )

    def __init__(self, probe_deadline: float, on_change: Callable[[State, str], None]) -> None:
        self.state: State = "closed"
        self.closed = True
        self.cause = ""
        """The last real failure, in words."""
        self.successes = 0
        """While the breaker is closed, hot paths add to this instead of calling `succeeded`."""
        self._failures = 0
        self._probe_deadline = probe_deadline
        self._on_change = on_change
        self._pause = FIRST_PAUSE
        self._probe = 0
        self._changed_at = self._window_at = self._probe_at = -math.inf

    def probe_due(self, now: float) -> bool:
        """Whether a probe may start: the pause is over, or the last probe is past its deadline."""
        if self.state == "open":
            return now >= self._changed_at + self._pause
        return not self.closed and now >= self._probe_at + self._probe_deadline

    def start_probe(self, caller: int, now: float) -> bool:
        """Make `caller` the probe, if one is due."""
        if not self.probe_due(now):
            return False
        if self.state == "open":
            self._change("half-open", now)
        self._probe, self._probe_at = caller, now
        return True

    def abandon_probe(self, caller: int) -> None:
        """The probe ended without a verdict, so the next caller may probe at once."""
        if caller == self._probe:
            self._probe_at = -math.inf

    def succeeded(self, began: float, now: float) -> None:
        if began < self._changed_at:
            return
        if self.closed:
            self.successes += 1
        elif self.state == "half-open":
            self.close(now)

    def failed(self, began: float, now: float, cause: str) -> None:
        if began < self._changed_at or self.state == "open":
            return
        self.cause = cause
        if not self.closed:
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            self._change("open", now)
            return
        if now - self._window_at > WINDOW:
            self._window_at = now
            self._failures = self.successes = 0
        self._failures += 1
        if self._failures >= max(LEAST_FAILURES, self.successes):
            self._change("open", now)

    def open(self, now: float, cause: str) -> None:
        """Open the breaker directly, for when attempts hang and so never report a failure."""
        self.cause = cause
        if self.closed:
            self._change("open", now)

    def close(self, now: float) -> None:
        self._pause = FIRST_PAUSE
        self._window_at = -math.inf
        self._change("closed", now)

    def _change(self, state: State, now: float) -> None:
        self.state = state
        self.closed = state == "closed"
        self._changed_at = now
        self._on_change(state, self.cause)
