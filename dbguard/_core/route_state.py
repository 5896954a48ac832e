"""What is known of one route, function or job, and the door through which its work enters."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.waiting import Parker

if TYPE_CHECKING:
    from dbguard._core.context import RequestContext

AFTER_RESPONSE = " (after response)"
UNKNOWN_KEYS_AT_ONCE = 2
"""The most connections that one route may hold to look up keys that a filter calls absent."""


class Entrance(Protocol):
    """An engine's door. `last_chance` means that the work cannot be refused once it has started."""

    def try_enter(self, request: "RequestContext", state: "RouteState", last_chance: bool) -> bool:
        """Let the work start, if it has nothing to wait for."""

    async def enter(
        self, request: "RequestContext", state: "RouteState", last_chance: bool, parker: Parker
    ) -> None:
        """Wait until the work may start, or raise `Overloaded`."""

    def observe(self, request: "RequestContext", state: "RouteState") -> None:
        """In observe mode, count the work as waiting if it would be, but let it go on."""

    def is_shut(self, lane: LaneSpec) -> bool:
        """Whether an open breaker has just refused a request of the lane. This takes no lock."""

    def leave(self, request: "RequestContext", state: "RouteState") -> None:
        """Give back whatever the work still has of the door's."""


class RouteState:
    """The lane of one route, function or job, and what its requests have shown."""

    def __init__(
        self,
        lane: LaneSpec,
        deadline: float | None = None,
        first_door: Callable[[], Entrance | None] = lambda: None,
    ) -> None:
        self.lane = lane
        self.deadline = deadline
        """Seconds after which the server stops a statement."""
        self.first_door = first_door
        """Gives the door to use until the route has shown whether it needs a connection."""
        self.door: Entrance | None = None
        """The door of the engine that the route's requests use first."""
        self.several_gates = False
        self.in_doubt = 0
        """How many more requests must come to `door` before we trust that all others will."""
        self.blocks_loop = False
        """The route has used a sync engine on the event loop."""
        self.writes = False
        """One of its requests has written, or has taken a session lock."""
        self.optional = False
        """One request has succeeded without this engine, so others may not need it either."""
        self.ahead: set[int] = set()
        """The requests that have started without a slot, and have no connection yet."""
        self.prompt = 1.0
        """How often its requests have lately gone from the door to a checkout without delay."""

    def is_shut(self) -> bool:
        """Whether the door is sure to refuse a request, so that a cache need not start a load."""
        sure = not (self.optional or self.in_doubt)
        return sure and self.door is not None and self.door.is_shut(self.lane)

    @cached_property
    def after(self) -> "RouteState":
        """The lane of background tasks and dependencies' exits, which run after the response.

        Each route has its own, so that one route's pile of tasks cannot delay another's commit.
        """
        lane = LaneSpec(f"{self.lane.name}{AFTER_RESPONSE}", Tier.BACKGROUND)
        return RouteState(lane, None, self.first_door)

    @cached_property
    def unknown_keys(self) -> "RouteState":
        """A separate lane for this route's look-ups of keys that a filter calls absent."""
        name, limit = (
            self.lane.name,
            min(self.lane.limit or UNKNOWN_KEYS_AT_ONCE, UNKNOWN_KEYS_AT_ONCE),
        )
        lane = LaneSpec(f"{name} (unknown keys)", Tier.PROTECTED, limit, self.lane.wait, True, True)
        return RouteState(lane, self.deadline, self.first_door)
