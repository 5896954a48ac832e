"""The one table of this process's lanes."""

from collections.abc import Callable
from dataclasses import replace

from dbguard._core.policy import UNDECLARED, LaneSpec, Policy, Tier
from dbguard._core.route_state import Entrance, RouteState


class LaneCatalog:
    """Makes the state of each route, cached function, job and named lane, and remembers it.

    Other threads read the public tables while lanes are added, so copy one to iterate over it.
    """

    def __init__(self, deadline: float | None, first_door: Callable[[], Entrance | None]) -> None:
        """`deadline` is for the statements of undeclared routes."""
        self.tiers: dict[str, Tier] = {}
        self.critical: set[str] = set()
        self.named: set[str] = set()
        """The lanes that `guard.lane` has made, which the operator degrades by name."""
        self._first_door = first_door
        self._undeclared = replace(UNDECLARED, deadline=deadline)
        self._states: dict[tuple[object, ...], RouteState] = {}

    def route_state(self, name: str, policy: Policy) -> RouteState:
        """Return the same state for the same settings, so a rebuilt route table keeps its lanes."""
        policy = self._undeclared if policy is UNDECLARED else policy
        lane = (name, policy.tier, policy.limit, policy.wait, policy.fallback is not None)
        key = (*lane, policy.deadline)
        if key not in self._states:
            self._states[key] = RouteState(LaneSpec(*lane), policy.deadline, self._first_door)
        # A named lane may inherit several tiers at once. It is critical if any of them is.
        if not (name in self.named and name in self.critical):
            self._set_tier(name, policy.tier)
        return self._states[key]

    def named_state(self, name: str, policy: Policy) -> RouteState:
        """Like `route_state`, for a lane of `guard.lane`."""
        state = self.route_state(name, policy)
        self.named.add(name)
        return state

    def named_tiers(self) -> dict[str, Tier]:
        return {name: self.tiers[name] for name in sorted(self.named)}

    def _set_tier(self, name: str, tier: Tier) -> None:
        self.tiers[name] = tier
        if tier is Tier.CRITICAL:
            self.critical.add(name)
        else:
            self.critical.discard(name)
