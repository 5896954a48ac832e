"""Which lanes have series of their own. Each has about 40, which make up most of a scrape."""

from dbguard._admission.lane import Lane
from dbguard._core.policy import SLOW

FIRST = 15
"""So many lanes of an engine have their own whatever they do, which covers a small app."""
MOST = 100
"""Up to this many have their own once they are in trouble."""
OTHERS = "other lanes"


class LaneLabels:
    """A lane keeps its label once it has one, so that its counters never fall."""

    def __init__(self) -> None:
        self._own: dict[str, set[str]] = {}
        """The names of those lanes, by engine."""

    def of(self, engine: str, lane: Lane) -> str:
        own, name = self._own.setdefault(engine, set()), lane.spec.name
        if name in own or lane.critical:
            return name
        if len(own) < FIRST or (len(own) < MOST and _in_trouble(lane)):
            own.add(name)
            return name
        return OTHERS


def _in_trouble(lane: Lane) -> bool:
    slow = lane.holds.any_over(SLOW) or any(permit.slow for permit in lane.permits.copy())
    return slow or bool(lane.refused or lane.would_refuse) or not lane.breaker.closed
