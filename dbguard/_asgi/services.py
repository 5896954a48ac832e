"""What the middleware needs of its guard."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dbguard._asgi.callers import Callers, KnownCallers
from dbguard._cache.cache import Cache
from dbguard._cache.invalidation import Invalidations
from dbguard._cache.keys import Databases
from dbguard._core.flags import RuntimeFlags
from dbguard._core.lifecycle import Lifecycle
from dbguard._core.policy import Policy
from dbguard._core.route_state import RouteState
from dbguard._core.rules import Rules, Target
from dbguard._core.settings import Per
from dbguard._database.engines import Engines


@dataclass(eq=False)
class Services:
    rules: Rules
    engines: Engines
    cache: Cache
    databases: Databases
    per: Per | None
    invalidations: Invalidations
    flags: RuntimeFlags
    lifecycle: Lifecycle
    route_state: Callable[[str, Policy], RouteState]
    counter: Callable[[str], Callable[[str], None]]
    without_lifespan: Callable[[], None]
    callers: Callers | None
    known_callers: KnownCallers = field(default_factory=KnownCallers)
    has_middleware: bool = False
    state: dict[str, Any] = field(default_factory=dict)
    """The state that the app's lifespan made."""
    targets: dict[object, list[Target]] = field(default_factory=dict)
    """The routes of each middleware."""
