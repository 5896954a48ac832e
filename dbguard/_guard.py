"""`Guard`, which checks settings and wires the parts together."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from prometheus_client import REGISTRY, CollectorRegistry
from pybreaker import CircuitBreakerListener
from sqlalchemy.engine import Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from dbguard import _settings
from dbguard._admission.lane import Lane, LaneSpec, Tier
from dbguard._admission.work import Course
from dbguard._asgi.answers import Answer
from dbguard._asgi.policy import Policy, Public
from dbguard._asgi.rules import Rule, Rules
from dbguard._asgi.table import Services
from dbguard._cache.loads import Cache
from dbguard._database.everywhere import adopt_all
from dbguard._engines import Engines
from dbguard._observation.metrics import Metrics
from dbguard._settings import Duration

F = TypeVar("F", bound=Callable[..., Any])

_NOTHING: Any = object()  # None is a JSON value, so it cannot mean "no fallback".
_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()


class Guard:
    """Shares out the connections of SQLAlchemy engines among an app's routes.

    Args:
        engines: `Engine` or `AsyncEngine` objects. Each gets its own gate and breakers.
        name: The ``guard`` label of the metrics.
        capacity: Connections per engine. By default, as many as its pool allows.
        reserve: Connections kept for critical routes. By default, a fifth of the capacity.
        cache_bytes: The most memory that cached responses take.
        registry: Where the Prometheus metrics go.
    """

    def __init__(
        self,
        *engines: Engine | AsyncEngine,
        name: str = "default",
        capacity: int | None = None,
        reserve: int | None = None,
        cache_bytes: int = 64 << 20,
        registry: CollectorRegistry = REGISTRY,
    ) -> None:
        if not isinstance(registry, CollectorRegistry):
            raise TypeError(f"registry must be a CollectorRegistry, not {type(registry).__name__}")
        name = _settings.label("name", name)
        self._capacity, self._reserve = _checked(capacity, reserve)
        self._clock = monotonic
        self._rules = Rules()
        self._courses: dict[tuple[object, ...], Course] = {}
        self._cache = Cache(_settings.count("cache_bytes", cache_bytes), self._clock)
        self._stop_adopting: Callable[[], None] | None = None
        self._engines = Engines(self._clock, lambda *change: self._metrics.breaker_changed(*change))
        self._metrics = Metrics(
            registry, name, self._engines.gates, self._at_entrance, lambda: self._cache.store.size
        )
        self._services = Services(
            self._rules,
            self._cache,
            self._course,
            self._metrics.counter,
            self._engines.calm,
            partial(self._divide, serving=True),
            self._metrics.publish,
        )
        self._rules.watchers.append(self._divide)
        try:
            for engine in engines:
                self.attach(engine)
        except Exception:
            self.close()
            raise
        _guards.add(self)

    def attach(
        self,
        engine: Engine | AsyncEngine,
        *,
        name: str | None = None,
        capacity: int | None = None,
        reserve: int | None = None,
    ) -> None:
        """Guard one more engine.

        `name` stands for it in metrics and logs, and defaults to its database's. `capacity` and
        `reserve` override the guard's.
        """
        if not isinstance(engine, Engine | AsyncEngine):
            raise TypeError(f"engine must be an Engine or AsyncEngine, not {type(engine).__name__}")
        capacity, reserve = _checked(capacity, reserve)
        self._engines.attach(
            engine.sync_engine if isinstance(engine, AsyncEngine) else engine,
            self._capacity if capacity is None else capacity,
            self._reserve if reserve is None else reserve,
            None if name is None else _settings.label("name", name),
        )

    def attach_all(self) -> None:
        """Guard every engine of this process, present and future, from its next checkout on."""
        if self._stop_adopting is None:
            adopt = partial(self._engines.adopt, self._capacity, self._reserve)
            self._stop_adopting = adopt_all(adopt)

    def critical(self, *patterns: str) -> Callable[[F], F]:
        """Declare routes that must survive. Without a pattern, decorates an endpoint."""
        return self._declare("critical", patterns, Policy(Tier.CRITICAL))

    def protect(
        self,
        *patterns: str,
        cache: Public | None = None,
        fallback: Any = _NOTHING,
        limit: int | None = None,
        wait: Duration | None = None,
    ) -> Callable[[F], F]:
        """Declare routes that degrade first. Without a pattern, decorates an endpoint.

        Args:
            patterns: Such as ``"GET /feed/{city}"`` or ``"/reports/*"``.
            cache: Serve one stored response to everyone.
            fallback: The answer when the database refused, timed out or was unreachable: a JSON
                value, a `Response`, or a sync or async function of the request.
            limit: The most connections that each of these routes may hold.
            wait: The longest that a request waits for a connection.
        """
        if cache is not None and not isinstance(cache, Public):
            raise TypeError(f"cache must be a Public, such as Public(ttl=60), not {cache!r}")
        policy = Policy(
            Tier.PROTECTED,
            cache,
            None if fallback is _NOTHING else Answer("fallback", fallback),
            None if limit is None else _settings.count("limit", limit),
            None if wait is None else _settings.seconds("wait", wait, zero=True),
        )
        return self._declare("protect", patterns, policy)

    def add_listener(self, listener: CircuitBreakerListener) -> None:
        """Have a pybreaker listener's ``state_change`` called for every breaker."""
        if isinstance(listener, type) or not hasattr(listener, "state_change"):
            raise TypeError(f"listener must be a CircuitBreakerListener instance, not {listener!r}")
        self._engines.listeners.all.append(listener)

    def close(self) -> None:
        """Release the engines, so that another guard can have them. Exiting does not need this."""
        if self._stop_adopting is not None:
            self._stop_adopting()
            self._stop_adopting = None
        self._metrics.publish()
        self._engines.close()
        self._metrics.close()

    def _declare(self, verb: str, patterns: tuple[str, ...], policy: Policy) -> Callable[[F], F]:
        if any(callable(pattern) for pattern in patterns):
            raise TypeError(f"to decorate an endpoint, write @guard.{verb}() with parentheses")
        self._rules.add([Rule.parse(pattern, policy) for pattern in patterns])

        def mark(endpoint: F) -> F:
            if not patterns:
                self._rules.add([Rule.marking(endpoint, policy)])
            return endpoint

        return mark

    def _divide(self, *, serving: bool = False) -> None:
        self._engines.divide(any_critical=self._rules.any_critical, serving=serving)

    def _course(self, name: str, policy: Policy) -> Course:
        lane = (name, policy.tier, policy.limit, policy.wait)
        if lane not in self._courses:
            self._courses[lane] = Course(LaneSpec(*lane), self._clock)
        return self._courses[lane]

    def _at_entrance(self, lane: Lane) -> int:
        entrances = (e for c in list(self._courses.values()) for e in (c.during, c.after))
        return sum(len(entrance.queue) for entrance in entrances if entrance.lane is lane.spec)

    def _after_fork(self) -> None:
        for part in (self._engines, self._cache, self._metrics):
            part.after_fork()
        for course in self._courses.values():
            course.during.after_fork()
            course.after.after_fork()


def _checked(capacity: int | None, reserve: int | None) -> tuple[int | None, int | None]:
    return (
        None if capacity is None else _settings.count("capacity", capacity),
        None if reserve is None else _settings.count("reserve", reserve, least=0),
    )


def _after_fork() -> None:
    for guard in _guards:
        guard._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
