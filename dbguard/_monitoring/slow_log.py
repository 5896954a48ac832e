"""The log of slow statements."""

import math

from dbguard._core.log import logger
from dbguard._core.shape import Shape
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.holds import GuardedEngine
from dbguard._monitoring.words import duration

PERIOD = 60.0
MOST_LINES = 10
"""In each `PERIOD` a statement is logged once, and this many in all, so an outage is no flood."""
STILL_RUNNING = 5.0
"""Seconds after which a statement is logged without waiting for its end, which may never come."""


class SlowLog:
    def __init__(self) -> None:
        self._period_began = -math.inf
        self._logged: set[str] = set()

    def look(self, engine: GuardedEngine, now: float) -> None:
        while engine.stats.slow:
            shape, lane, took = engine.stats.slow.popleft()
            self._log(shape, engine.dialect, f"{lane.spec.name} took {duration(took)}", now)
        for permit in engine.admission.permits():
            if (running := permit.running) and now - permit.began >= STILL_RUNNING:
                event = f"{permit.lane.spec.name} has run for {duration(now - permit.began)}"
                self._log(running, engine.dialect, event, now)

    def _log(self, shape: Shape, dialect: str, event: str, now: float) -> None:
        if now - self._period_began >= PERIOD:
            self._period_began, self._logged = now, set()
        if len(self._logged) < MOST_LINES:
            text = fingerprint(shape, dialect)
            if text not in self._logged:
                self._logged.add(text)
                logger.warning("A statement of %s: %s", event, text)
