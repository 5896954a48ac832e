"""The lanes that a process has named. Traffic cannot grow them without bound."""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType

from dbguard._core import settings
from dbguard._core.log import LogOnce
from dbguard._core.policy import LaneSpec, Policy, Tier
from dbguard._core.route_state import RouteState

MOST_NAMES = 500
"""How many names one line of the app may give to lanes of one tier. Each lane has metrics."""
LONGEST_NAME = 200
"""A name is a label in the metrics and a row on the status page."""

Key = tuple[str, str | None, int | None]
"""A name, a tier and a limit, as the app wrote them."""
_NORMAL = LaneSpec("", Tier.NORMAL)


class NamedLane:
    """A name given to `guard.lane`.

    If no tier came with the name, it inherits the tier of the work that enters it, and so has
    one lane for each kind of such work.
    """

    def __init__(self, name: str, tier: Tier | None, limit: int | None, names: "Names") -> None:
        self.name, self.tier, self._limit = name, tier, limit
        self.count = names.counter(name)
        self._names = names
        self._inherited: dict[tuple[Tier, float | None, bool], RouteState] = {}
        # Whoever catches the refusal of a protected lane is its fallback.
        own = LaneSpec(name, tier, has_fallback=tier is Tier.PROTECTED) if tier else _NORMAL
        self.state = self._like(own)
        """The state that it has outside any other work."""

    def within(self, outer: LaneSpec) -> RouteState:
        return self._like(outer) if self.tier is None else self.state

    def _like(self, lane: LaneSpec) -> RouteState:
        key = (lane.tier, lane.wait, lane.has_fallback)
        if (state := self._inherited.get(key)) is None:
            policy = Policy(
                lane.tier,
                fallback=lane.has_fallback or None,
                limit=self._limit,
                wait=lane.wait,
                deadline=self._names.deadline if lane.sheddable else None,
            )
            state = self._inherited[key] = self._names.route_state(self.name, policy)
        return state


class Names:
    """Finds the `NamedLane` for each call of `guard.lane`.

    Nothing is evicted. Instead each line of the app has its own allowance of names, so a line
    that takes names from its clients cannot crowd out those of other lines.
    """

    def __init__(
        self,
        route_state: Callable[[str, Policy], RouteState],
        counter: Callable[[str], Callable[[str], None]],
        deadline: float | None,
        on_critical: Callable[[], None],
    ) -> None:
        self.route_state, self.counter, self.deadline = route_state, counter, deadline
        self._on_critical = on_critical
        self._known: dict[Key, NamedLane] = {}
        self._given = Counter[tuple[str, int, Tier | None]]()
        self._others: dict[tuple[str, int, Tier | None], NamedLane] = {}
        self._log = LogOnce("guard.lane")

    def get(self, name: str, tier: str | None, limit: int | None) -> NamedLane:
        """Only `Guard.lane` may call this, since a new name is charged to the caller of that."""
        try:
            return self._known[name, tier, limit]
        except (KeyError, TypeError):
            pass
        return self._add((name, tier, limit), sys._getframe(2))

    def _add(self, key: Key, frame: FrameType) -> NamedLane:
        name, tier, limit = checked = _checked(*key)
        file, line, _ = site = frame.f_code.co_filename, frame.f_lineno, tier
        if self._given[site] < MOST_NAMES:
            self._given[site] += 1
            lane = self._known[key] = NamedLane(*checked, self)
        elif (plain := (name, tier and tier.value, limit)) in self._known:
            return self._known[plain]
        elif site in self._others:
            return self._others[site]
        else:
            other = "other lanes" if tier is None else f"other {tier.value} lanes"
            lane = self._others[site] = NamedLane(other, tier, limit, self)
            self._log.problem(
                f'{file}:{line} has named {MOST_NAMES} lanes, so it now uses "{other}". '
                "Name a lane for a kind of work, and pass what differs as caller="
            )
        if tier is Tier.CRITICAL:
            self._on_critical()
        return lane


def _checked(name: object, tier: object, limit: object) -> tuple[str, Tier | None, int | None]:
    if callable(name):
        raise TypeError('to decorate a function, write @guard.lane("its-name") with a name')
    if isinstance(name, str) and len(name) > LONGEST_NAME:
        raise ValueError(f"name must have at most {LONGEST_NAME} characters, not {len(name)}")
    return (
        settings.label("name", name),
        None if tier is None else _tier(tier),
        None if limit is None else settings.count("limit", limit),
    )


def _tier(value: object) -> Tier:
    text = settings.label("tier", value).lower()
    try:
        return Tier(text)
    except ValueError:
        raise ValueError(
            f"tier must be critical, normal, protected or background, not {value!r}"
        ) from None
