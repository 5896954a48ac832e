"""Notices that a server has become slower for everybody, before anybody has to queue."""

import math
from dataclasses import dataclass

from dbguard._core.policy import SLOW, LaneSpec
from dbguard._monitoring.gates import GateSnapshot

PING_TRIPS = 3
"""The most round trips that a ping takes. The number depends on the driver and the transaction."""
FADES = 1.0
"""Seconds over which a figure is averaged."""
RAISED, SLOWED = 2.0, 4.0
"""A lane's cost is raised at the first multiple of its usual one, and suffers at the second."""
LEARNT_IN, LEARNT_IF_RAISED = 30.0, 600.0
"""Seconds after which a new cost counts as usual. A raised one must outlast an outage first."""


@dataclass(slots=True)
class _Cost:
    """The seconds that one of a lane's holds takes."""

    usual: float
    lately: float
    known_for: float = 0.0
    raised: bool = False
    slowed: bool = False

    def update(self, hold: float, passed: float, noise: float) -> None:
        """Take in a reading. A cost below `noise` is too small to count as slowed."""
        self.known_for += passed
        self.lately = towards(self.lately, hold, passed / FADES)
        known, mark = self.known_for > FADES, RAISED * self.usual
        self.raised = known and self.lately > mark
        self.slowed = self.raised and (self.slowed or self.lately > max(SLOWED * self.usual, noise))
        if self.raised:
            learnt_in = LEARNT_IF_RAISED
        elif self.known_for > LEARNT_IN or (known and hold > mark):
            learnt_in = LEARNT_IN  # A cost on its way up must not drag the usual one along.
        else:
            learnt_in = max(self.known_for, SLOW)
        self.usual = towards(self.usual, hold, passed / learnt_in)


class Slowdown:
    def __init__(self) -> None:
        self._costs: dict[LaneSpec, _Cost] = {}
        self._totals: dict[LaneSpec, tuple[int, float]] = {}

    def look(self, gate: GateSnapshot, lag: float, passed: float) -> list[str]:
        """Return the lanes that suffer, if a third of the quick lanes have become slower.

        A lane that slows down alone has its own reasons, and says nothing about the server.
        """
        noise, passed = SLOW / 4 + PING_TRIPS * gate.ping + lag, min(passed, FADES)
        quick, raised, slowed = 0, int(gate.delayed), []
        before, self._totals = self._totals, gate.totals
        for spec, (count, seconds) in gate.totals.items():
            old_count, old_seconds = before.get(spec, (0, 0.0))
            if count <= old_count:
                continue
            hold = (seconds - old_seconds) / (count - old_count)
            if (cost := self._costs.get(spec)) is None:
                cost = self._costs[spec] = _Cost(hold, hold)
            cost.update(hold, passed, noise)
            if cost.usual < SLOW:
                quick += 1
                raised += cost.raised
            if cost.slowed:
                slowed.append(spec.name)
        return slowed if raised > 1 and raised >= quick / 3 else []


def towards(mean: float, value: float, time_constants: float) -> float:
    """Move an exponential average towards `value`."""
    return value + (mean - value) * math.exp(-time_constants)
