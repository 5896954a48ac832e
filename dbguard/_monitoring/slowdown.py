"""Notices that a server has become slower for everybody, before anybody has to queue."""

import math
from dataclasses import dataclass

from dbguard._admission.controller import PING_TRIPS
from dbguard._core.policy import SLOW, LaneSpec
from dbguard._monitoring.gates import GateSnapshot

FADES = 1.0
"""Seconds over which a figure is averaged."""
RAISED, SLOWED = 2.0, 4.0
"""Multiples of a lane's usual cost."""
LEARNT_IN, LEARNT_IF_RAISED = 30.0, 600.0
"""Seconds after which a new cost counts as usual."""


@dataclass(slots=True)
class _Cost:
    """The seconds of SQL in one of a lane's holds."""

    usual: float
    lately: float
    known_for: float = 0.0
    raised: bool = False
    slowed: bool = False


class Slowdown:
    def __init__(self) -> None:
        self._costs: dict[LaneSpec, _Cost] = {}

    def look(self, gate: GateSnapshot, lag: float, passed: float) -> list[str]:
        """The lanes that suffer much. One that is alone in that has its own reasons."""
        least, passed = SLOW / 4 + PING_TRIPS * gate.ping + lag, min(passed, FADES)
        costs = {spec: self._costs.setdefault(spec, _Cost(x, x)) for spec, x in gate.sql.items()}
        for spec, cost in costs.items():
            cost.known_for += passed
            cost.lately = towards(cost.lately, gate.sql[spec], passed / FADES)
            cost.raised = cost.known_for > FADES and cost.lately > RAISED * cost.usual
            far = cost.slowed or cost.lately > max(SLOWED * cost.usual, least)
            cost.slowed = cost.raised and far
            learnt_in = LEARNT_IF_RAISED if cost.raised else min(cost.known_for, LEARNT_IN)
            # A cost on its way up is not yet raised, and must not lift the mark meanwhile.
            rising = cost.known_for > FADES and gate.sql[spec] > RAISED * cost.usual
            learnt_in = max(learnt_in, LEARNT_IN * rising, SLOW)
            cost.usual = towards(cost.usual, gate.sql[spec], passed / learnt_in)
        quick = [cost for cost in costs.values() if cost.usual < SLOW]
        raised = sum(cost.raised for cost in quick) + gate.delayed
        widely = raised > 1 and raised >= len(quick) / 3
        return [spec.name for spec, cost in costs.items() if cost.slowed and widely]


def towards(mean: float, value: float, time_constants: float) -> float:
    return value + (mean - value) * math.exp(-time_constants)
