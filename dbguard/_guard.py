"""`Guard`, which checks settings and wires the parts together."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Never, ParamSpec, TypeVar, cast

from prometheus_client import REGISTRY, CollectorRegistry
from pybreaker import CircuitBreakerListener
from sqlalchemy import Select
from sqlalchemy.engine import Engine
from sqlalchemy.ext.asyncio import AsyncEngine
from starlette.requests import Request
from starlette.types import ASGIApp

from dbguard._asgi.answers import Answer
from dbguard._asgi.callers import Callers
from dbguard._asgi.warming import scope_of, warm
from dbguard._cache.filter.known_keys import KnownKeys
from dbguard._cache.filter.lookups import Filters
from dbguard._cache.functions.cached import NO_FALLBACK
from dbguard._cache.functions.signature import Cached
from dbguard._cache.source import Source
from dbguard._components import Components
from dbguard._core import settings
from dbguard._core.context import current
from dbguard._core.flags import LONGEST_NAME, Mode, mode_of
from dbguard._core.policy import Policy, Public, Tier
from dbguard._core.route_state import RouteState
from dbguard._core.rules import Rule
from dbguard._core.settings import NOT_GIVEN, Duration, Per
from dbguard._core.tags import Templates, digests
from dbguard._core.tasks import running_loop
from dbguard._core.waiting import TaskParker, ThreadParker, run_blocking
from dbguard._database import commits
from dbguard._jobs.job import LANE_PREFIX
from dbguard._lanes.block import LaneBlock, caller_text
from dbguard._monitoring.controls import Controls
from dbguard._monitoring.snapshot import Snapshot

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")

Exists = KnownKeys | Mapping[str, KnownKeys]

DEADLINE = 30
"""Seconds after which a protected or cached statement is stopped. Few clients wait any longer."""


class Guard:
    """Shares out the connections of SQLAlchemy engines among an app's routes.

    Args:
        engines: `Engine` or `AsyncEngine` objects. Each gets its own gate and breakers.
        redis: A URL or a redis-py client, to share the cache between processes.
        name: Separates apps that share a Redis, and labels the metrics. By default, ``default``,
            which only the guards of one database may use on one Redis.
        mode: ``enforce``, ``observe`` or ``off``. By default, ``DBGUARD_MODE``, else ``enforce``.
        capacity: Connections per engine. By default, as many as its pool allows.
        reserve: Connections kept for critical routes. By default one, which may be lent.
        caller: A function of the request that says who it is from, such as a tenant. By default,
            or if it returns None, that is told by its credentials, else by its address.
        per: A function without arguments that returns whom a cache entry is for, such as a tenant.
            None says that entries are the same for everyone. `cached` and `Public` may override it.
        deadline: When the server stops a statement of an undeclared route. By default, never.
        max_lag: How far a replica may fall behind before background work that writes must wait.
        cache_bytes: The most memory that entries take in this process.
        redis_bytes: The most that they take in Redis.
        registry: Where the Prometheus metrics go.
    """

    def __init__(
        self,
        *engines: Engine | AsyncEngine,
        redis: Any = None,
        name: str | None = None,
        mode: Mode | None = None,
        capacity: int | None = None,
        reserve: int | None = None,
        caller: Callable[[Request], object] | None = None,
        per: Per | None = NOT_GIVEN,
        deadline: Duration | None = None,
        max_lag: Duration = 5,
        cache_bytes: int = 64 << 20,
        redis_bytes: int = 256 << 20,
        registry: CollectorRegistry = REGISTRY,
        **unknown: Never,
    ) -> None:
        for option in unknown:
            way_out = ". Remove it, and say whom entries are for, as in Guard(engine, per=None)"
            raise TypeError(
                f"Guard has no option {option}={way_out * (option == 'ignore_context')}"
            )
        if not isinstance(registry, CollectorRegistry):
            raise TypeError(f"registry must be a CollectorRegistry, not {type(registry).__name__}")
        name = None if name is None else settings.label("name", name)
        self._capacity, self._reserve = _checked(capacity, reserve)
        self._max_lag = settings.seconds("max_lag", max_lag)
        from_environment = os.environ.get("DBGUARD_MODE", "").strip() or "enforce"
        self._components = Components(
            name,
            _sync(engines[0]) if engines else None,
            redis=redis,
            mode=mode_of("DBGUARD_MODE", from_environment)
            if mode is None
            else mode_of("mode", mode),
            deadline=settings.deadline(deadline),
            cache_bytes=settings.count("cache_bytes", cache_bytes),
            redis_bytes=settings.count("redis_bytes", redis_bytes),
            per=settings.per(per),
            callers=None if caller is None else Callers(caller),
            registry=registry,
        )
        self._services = self._components.services
        self._components.lifecycle.guard = self
        self.controls = Controls(self._components.controls)
        """Degrade a route, pause a job or switch the mode, while the app runs."""
        try:
            for engine in engines:
                self.attach(engine)
        except Exception:
            self.close()
            raise

    def attach(
        self,
        engine: Engine | AsyncEngine,
        *,
        name: str | None = None,
        capacity: int | None = None,
        reserve: int | None = None,
        replica_of: Engine | AsyncEngine | None = None,
    ) -> None:
        """Guard one more engine.

        `name` stands for it in metrics and logs, and defaults to its database's. `capacity` and
        `reserve` override the guard's. `replica_of` names its primary, which is guarded too.
        """
        capacity, reserve = _checked(capacity, reserve)
        if replica_of is not None:
            self._components.engines.check_pair(_sync(engine), _sync(replica_of))
            self.attach(replica_of)
        self._components.engines.attach(
            _sync(engine),
            self._capacity if capacity is None else capacity,
            self._reserve if reserve is None else reserve,
            None if name is None else settings.label("name", name),
        )
        self._components.identity.attach(_sync(engine))
        if replica_of is not None:
            self._components.engines.follow(_sync(engine), _sync(replica_of), self._max_lag)

    def detach(self, engine: Engine | AsyncEngine) -> None:
        """Stop guarding an engine, and forget its metrics. It goes on working, as a bare one."""
        self._components.engines.detach(_sync(engine))

    def attach_all(self) -> None:
        """Guard every engine of this process, present and future, from its next checkout on."""
        self._components.engines.adopt_all(self._capacity, self._reserve)
        self._components.identity.adopting = True

    def critical(
        self, *patterns: str, deadline: Duration | None = None, retryable: bool = False
    ) -> Callable[[F], F]:
        """Declare routes that must survive. Without a pattern, decorates an endpoint.

        Their statements have no `deadline` unless one is given. For `retryable`, see `protect`.
        """
        policy = Policy(
            Tier.CRITICAL,
            deadline=settings.deadline(deadline),
            retryable=_flag("retryable", retryable),
        )
        return self._declare("critical", patterns, policy)

    def protect(
        self,
        *patterns: str,
        cache: Public | None = None,
        fallback: Any = NO_FALLBACK,
        fallback_is_public: bool = False,
        limit: int | None = None,
        wait: Duration | None = None,
        deadline: Duration | None = DEADLINE,
        exists: Exists | None = None,
        retryable: bool = False,
    ) -> Callable[[F], F]:
        """Declare routes that degrade first. Without a pattern, decorates an endpoint.

        Args:
            patterns: Such as ``"GET /feed/{city}"`` or ``"/reports/*"``.
            cache: Serve one stored response to everyone.
            fallback: The answer when the database refused, timed out or was unreachable: a JSON
                value, a `Response`, or a sync or async function of the request.
            fallback_is_public: Says that anyone may see what a fallback function returns, since it
                runs without the route's checks. A function needs this unless the route is `Public`.
            limit: The most connections that each of these routes may hold, and the most loads
                that the whole fleet may run for it.
            wait: The longest that a request waits for a connection.
            deadline: When the server stops a statement. None for never.
            exists: The `known_keys` of the path parameter, or a dict of those by parameter.
            retryable: Says that a request does nothing outside the database that must not be
                repeated. Whatever its method, it may then be refused until it has committed.
        """
        if cache is not None and not isinstance(cache, Public):
            raise TypeError(f"cache must be a Public, such as Public(ttl=60), not {cache!r}")
        if cache is not None:
            self._components.engines.follow_sessions()
        policy = Policy(
            Tier.PROTECTED,
            cache,
            None if fallback is NO_FALLBACK else Answer("fallback", fallback),
            None if limit is None else settings.count("limit", limit),
            None if wait is None else settings.seconds("wait", wait, zero=True),
            _filters(exists),
            settings.deadline(deadline),
            fallback_is_public=_flag("fallback_is_public", fallback_is_public),
            retryable=_flag("retryable", retryable),
        )
        return self._declare("protect", patterns, policy)

    def lane(
        self,
        name: str,
        tier: str | None = None,
        caller: object = None,
        limit: int | None = None,
    ) -> LaneBlock:
        """Run any work in a lane of its own: by ``with``, ``async with``, or as a decorator.

        Args:
            name: The kind of work, for the metrics, the diagnosis and the controls.
            tier: ``critical``, ``normal``, ``protected`` or ``background``. By default, that of
                the work around it, else ``normal``. Only a protected lane may be refused
                part-way, and only until it writes.
            caller: Who the work is for, such as a tenant's id. The operator sees it.
            limit: The most connections that the lane may hold in this process.
        """
        parts = self._components
        return LaneBlock(parts.lane_services, parts.lane_names.get(name, tier, limit), caller)

    def cached(
        self,
        ttl: Duration,
        *,
        per: Per | None = NOT_GIVEN,
        key: str | None = None,
        ignore: str | Iterable[str] = (),
        stale: Duration = 0,
        tags: str | Iterable[str] = (),
        fallback: Any = NO_FALLBACK,
        exists: Exists | None = None,
        limit: int | None = None,
        deadline: Duration | None = DEADLINE,
    ) -> Callable[[Callable[P, R]], Cached[P, R]]:
        """Cache a sync or async function's results, by its arguments and by `per`.

        The function gains ``refresh``, which takes the same arguments and always loads.

        Args:
            ttl: How long a result is fresh.
            per: A function without arguments that returns whom the result is for, such as a tenant.
                None if it depends on the arguments alone. It is required, here or on the guard.
            key: A template such as ``"{user.id}"``, whose fields stand for an argument that is
                neither a plain value, a model nor a session.
            ignore: Arguments that the result does not depend on.
            stale: How long after its creation a result may stand in for one that cannot be had.
                By default it never does, since the function may be a permission check.
            tags: Templates over the arguments, for `invalidate`.
            fallback: The result when the database refused and there is no stale copy: a value,
                or a function of the same arguments. Only HTTP requests get it, or a stale copy.
            exists: The `known_keys` of the argument, or a dict of those by parameter.
            limit: The most loads that the whole fleet may run at once.
            deadline: When the server stops a load's statement. None for never.
        """
        if callable(ttl):
            raise TypeError("to cache a function, write @guard.cached(ttl=60) with a ttl")
        self._components.engines.follow_sessions()
        fresh = settings.seconds("ttl", ttl)
        kept = settings.seconds("stale", stale, zero=True, infinite=True)
        limit = None if limit is None else settings.count("limit", limit)
        policy = Policy(
            Tier.PROTECTED,
            fallback=None if fallback is NO_FALLBACK else True,
            limit=limit,
            deadline=settings.deadline(deadline),
        )

        def source(name: str) -> tuple[RouteState, Source]:
            route_state = self._components.lanes.route_state(name, policy)
            return route_state, Source(route_state.lane, fresh, kept, bool(tags))

        decorate = partial(
            self._components.caching.function,
            per=self._services.per if per is NOT_GIVEN else settings.per(per),
            key=key,
            ignore=settings.labels("ignore", ignore),
            tags=Templates(tags),
            fallback=fallback,
            exists=_filters(exists),
            source=source,
            counter=partial(self._components.metrics.counter, function=True),
        )
        return cast(Callable[[Callable[P, R]], Cached[P, R]], decorate)

    def job(
        self,
        name: str,
        *,
        every: Duration | None = None,
        limit: int | None = None,
        deadline: Duration | None = None,
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Make a sync or async function a job, whose runs never overlap.

        A call with the arguments of a run that is alive, here or in another worker, is skipped and
        returns None. Any other call that cannot run raises `Overloaded`.

        Args:
            name: The same in every process that may run it.
            every: Run it once in this period, in one worker, under the app's lifespan.
            limit: The most connections that it may hold.
            deadline: When the server stops one of its statements. By default, never.
        """
        if callable(name):
            raise TypeError('to make a job, write @guard.job("its-name") with a name')
        name = settings.label("name", name)
        period = None if every is None else settings.seconds("every", every)
        limit = None if limit is None else settings.count("limit", limit)
        policy = Policy(Tier.BACKGROUND, limit=limit, deadline=settings.deadline(deadline))

        def decorate(function: Callable[P, R]) -> Callable[P, R]:
            route_state = self._components.lanes.route_state(LANE_PREFIX + name, policy)
            count = self._components.metrics.job_counter(name)
            return self._components.job_runner.add(name, function, period, route_state, count)

        return decorate

    async def warm(
        self,
        app: ASGIApp,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        root_path: str = "",
    ) -> None:
        """Load a `Public` page now, however fresh it is. If that fails, the old copy stays.

        Args:
            app: The outermost app.
            url: With the scheme and host that callers' requests arrive with.
            headers: Others that are part of the key, such as those in ``vary``.
            root_path: The server's, if it sets one. `url` then includes it.
        """
        await warm(self._services, app, scope_of(url, headers or {}, root_path.rstrip("/")))

    def invalidate(self, *tags: str) -> None:
        """Remove the entries with any of these tags, stale copies too, from every worker.

        It waits briefly for the others to have it. On a server's event loop it is the request's
        response that waits. If the caller goes on to commit a write, they are removed again then.

        If Redis is away, it is sent when that is back. A process that serves no app may have
        ended by then, so there this raises `ConnectionError`.
        """
        parts = self._components
        receipt = parts.invalidations.invalidate(digests(tags))
        if running_loop() is None or not self._services.targets:
            run_blocking(parts.confirm(receipt, ThreadParker()))

    async def ainvalidate(self, *tags: str) -> None:
        """`invalidate`, waiting without blocking the loop."""
        parts = self._components
        await parts.confirm(parts.invalidations.invalidate(digests(tags)), TaskParker())

    def invalidate_on_commit(self, session: Any, *tags: str) -> None:
        """`invalidate` when the session's writes are committed, and not if they are rolled back.

        In a script or a job, the session's `commit` raises as `invalidate` would, after it has
        stored them. In a request or a task it does not, since that might then be tried again.
        """
        parts, work = self._components, current.get()
        in_script = not self._services.targets and (not work or work.lane.tier is Tier.BACKGROUND)
        invalidate = partial(parts.invalidations.invalidate, digests(tags))
        commits.on_commit(session, invalidate, parts.confirm if in_script else None)

    def known_keys(
        self,
        name: str,
        select: Select[Any],
        *,
        every: Duration = 3600,
        engine: Engine | AsyncEngine | None = None,
    ) -> KnownKeys:
        """A Bloom filter of the values of a one-column `select`, for ``exists=``.

        It is built in the background, from the guard's first engine unless `engine` names
        another, and rebuilt `every` so often.
        """
        return self._components.known_keys(
            settings.label("name", name),
            select,
            settings.seconds("every", every),
            None if engine is None else _sync(engine),
        )

    def snapshot(self, *, fleet: bool = False) -> Snapshot:
        """The diagnosis, who holds the connections, the costliest statements, and more.

        It is of this worker. With `fleet` it is of all, and blocks for up to a second.
        """
        return self._components.monitor.snapshot(fleet=fleet)

    def status_app(self, *, token: str, view_token: str | None = None) -> ASGIApp:
        """An app to mount: the status page, and the snapshot and controls that need `token`.

        Whoever has `view_token` can look, but cannot use the controls.
        """
        return self._components.monitor.status_app(token, view_token)

    def set_caller(self, name: object) -> None:
        """Say whom the present request or lane is for, such as a tenant, once the app knows.

        Later requests with the same credential are known by that name before they start. With
        None, or outside any request, it does nothing.
        """
        text, work = "" if name is None else caller_text(name).strip(), current.get()
        if not text or work is None or work.job is not None:
            return
        if len(text) > LONGEST_NAME:
            text = self._components.flags.name_of(text)
        if work.name_caller(text):
            for engine in self._components.engines.all():
                engine.admission.identify_again(work.owner)

    def add_listener(self, listener: CircuitBreakerListener) -> None:
        """Have a pybreaker listener's ``state_change`` called for every breaker."""
        if isinstance(listener, type) or not hasattr(listener, "state_change"):
            raise TypeError(f"listener must be a CircuitBreakerListener instance, not {listener!r}")
        self._components.engines.listeners.all.append(listener)

    def close(self) -> None:
        """Release the engines, so that another guard can have them. Exiting does not need this."""
        self._components.lifecycle.close()

    def _declare(self, verb: str, patterns: tuple[str, ...], policy: Policy) -> Callable[[F], F]:
        if any(callable(pattern) for pattern in patterns):
            raise TypeError(f"to decorate an endpoint, write @guard.{verb}() with parentheses")
        self._components.rules.add([Rule.parse(pattern, policy) for pattern in patterns])

        def mark(endpoint: F) -> F:
            if not patterns:
                self._components.rules.add([Rule.marking(endpoint, policy)])
            return endpoint

        return mark


def _sync(engine: Engine | AsyncEngine) -> Engine:
    if not isinstance(engine, Engine | AsyncEngine):
        raise TypeError(f"engine must be an Engine or AsyncEngine, not {type(engine).__name__}")
    return engine.sync_engine if isinstance(engine, AsyncEngine) else engine


def _flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _filters(exists: Exists | None) -> Filters | None:
    if exists is None:
        return None
    named: Mapping[Any, object] = exists if isinstance(exists, Mapping) else {None: exists}
    filters = {name: each._kept for name, each in named.items() if isinstance(each, KnownKeys)}
    if not filters or len(filters) < len(named):
        raise TypeError(
            "exists must be a result of guard.known_keys, or a dict of those by parameter"
        )
    return filters


def _checked(capacity: int | None, reserve: int | None) -> tuple[int | None, int | None]:
    return (
        None if capacity is None else settings.count("capacity", capacity),
        None if reserve is None else settings.count("reserve", reserve, least=0),
    )
