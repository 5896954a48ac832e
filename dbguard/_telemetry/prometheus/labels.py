"""Picks the lanes that get their own series. A lane has about 40, so they dominate a scrape."""

from dbguard._admission.hold import Lane
from dbguard._core.policy import SLOW

FIRST = 15
"""This many lanes of an engine get their own series at once. Others do once in trouble."""


class LaneLabels:
    """A lane keeps its label once it has one, so that its counters never fall."""

    def __init__(self) -> None:
        self._own: dict[str, set[str]] = {}
        """By engine, the names of the lanes that have their own series."""

    def of(self, engine: str, lane: Lane, *, holds_long: bool) -> str:
        own, name = self._own.setdefault(engine, set()), lane.spec.name
        if name in own or lane.critical:
            return name
        if len(own) < FIRST or holds_long or _in_trouble(lane):
            own.add(name)
            return name
        return f"other {lane.spec.tier.value} lanes"


def _in_trouble(lane: Lane) -> bool:
    slow = lane.holds.within(SLOW) < sum(lane.holds.counts)
    return slow or bool(lane.refused or lane.would_refuse) or not lane.breaker.closed
