"""Joins an app's routes with the rules declared for them."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from starlette.middleware.cors import CORSMiddleware

from dbguard._adapters.asgi import dependencies
from dbguard._adapters.asgi.answers import Answer
from dbguard._adapters.asgi.discovery import Endpoint, discover
from dbguard._adapters.asgi.index import Index, Matcher
from dbguard._adapters.asgi.parameters import Parameters
from dbguard._adapters.asgi.public import PublicRoute, Top
from dbguard._adapters.asgi.route import Route
from dbguard._cache.filter.lookups import Existence, by_parameter
from dbguard._cache.loads import Cache
from dbguard._cache.source import Source
from dbguard._core.context import RouteState
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import UNDECLARED, WEBSOCKET, Policy, Public
from dbguard._core.rules import Rule, Rules, Target, without_convertors

Entry = tuple[Route, PublicRoute | None]


@dataclass(slots=True)
class Services:
    """What the middleware needs of its guard."""

    rules: Rules
    cache: Cache
    flags: RuntimeFlags
    route_state: Callable[[str, Policy], RouteState]
    counter: Callable[[str], Callable[[str], None]]
    serving: Callable[[bool], None]
    """Tells the guard that there are routes to keep connections for, and if there is a lifespan."""
    running: Callable[[], AbstractAsyncContextManager[None]]
    """Brackets the app's lifespan."""
    state: dict[str, Any] = field(default_factory=dict)
    """What the lifespan made."""
    tables: dict[object, "Table"] = field(default_factory=dict)
    """That of each middleware."""

    def targets(self) -> list[Target]:
        return [row.target for table in list(self.tables.values()) for row in table.rows]


class Row(NamedTuple):
    target: Target
    route: Route
    policy: Policy


class Table:
    def __init__(
        self,
        services: Services,
        router: Any,
        cors: tuple[CORSMiddleware, ...],
        refusal: Answer,
        *,
        top: Top,
        middleware: object,
    ) -> None:
        self._services = services
        self.rows: list[Row] = []
        self._degraded: tuple[frozenset[str], set[Route]] = (frozenset(), set())
        self._refusal = refusal
        self._new_public = partial(PublicRoute, top=top, middleware=middleware)
        self._routes = [] if router is None else router.routes
        self._length = len(self._routes)
        found = list(discover(self._routes, Endpoint(cors=cors)))
        targets = [_target(each, method) for each in found for method in _lanes(each)]
        assigned = iter(zip(targets, services.rules.assign(targets), strict=True))
        entries: list[tuple[Matcher, dict[str, Entry] | None]] = []
        for each in found:
            matcher = Matcher(each)
            methods = {m: self._entry(each, matcher, *next(assigned)) for m in _lanes(each)}
            if "HEAD" in each.methods and "GET" in methods:
                methods["HEAD"] = methods["GET"]
            entries.append((matcher, methods or None))
        self.find = Index(entries, hot=itemgetter(1)).find
        self.unmatched: Entry = (self._route("unmatched", UNDECLARED, cors=cors), None)
        services.tables[middleware] = self

    @property
    def outdated(self) -> bool:
        return len(self._routes) != self._length

    def degraded(self, route: Route) -> bool:
        """Whether the operator has forced it to degrade."""
        patterns = self._services.flags.degraded
        if patterns != self._degraded[0]:
            rules = []
            for pattern in patterns:
                with suppress(ValueError):  # Not written by dbguard.
                    rules.append(Rule.parse(pattern, UNDECLARED))
            rows = (row for row in self.rows if not row.target.exempt)
            self._degraded = (
                patterns,
                {x.route for x in rows if any(r.matches(x.target) for r in rules)},
            )
        return route in self._degraded[1]

    def _entry(self, found: Endpoint, matcher: Matcher, target: Target, rule: Rule | None) -> Entry:
        policy = UNDECLARED if rule is None else rule.policy
        method = target.method
        answers = method in ("GET", "HEAD") or (
            rule is not None and rule.method == method != WEBSOCKET
        )
        name = f"{method} {'' if found.host is None else found.host.host}{target.template}"
        existence = None
        if policy.exists is not None and answers:
            filters = by_parameter(policy.exists, matcher.names, name)
            existence = Existence(name, filters, self._services.cache.clock)
        route = self._route(
            name,
            policy,
            fallback=policy.fallback if answers else None,
            parameters=Parameters(matcher, found),
            existence=existence,
            cors=found.cors,
        )
        self.rows.append(Row(target, route, policy))
        if dependencies.uses_threads(found, method):
            route.route_state.during.threaded = True
        if policy.cache is None or method != "GET":
            return route, None
        policy.cache.tags.check(matcher.names, name)
        return route, self._public(route, found, policy.cache)

    def _route(self, name: str, policy: Policy, **details: Any) -> Route:
        services = self._services
        return Route(
            services.route_state(name, policy), services.counter(name), self._refusal, **details
        )

    def _public(self, route: Route, found: Endpoint, public: Public) -> PublicRoute:
        if (credential := dependencies.credential(found)) is not None:
            raise ValueError(
                f"{route.name} cannot be Public: it uses {credential}, and a Public hit skips "
                "authentication. Cache per-user data behind it, with guard.cached."
            )
        source = Source(route.route_state.lane, public.ttl, public.stale)
        headers = public.vary | dependencies.declared_headers(found)
        return self._new_public(route, self._services.cache, source, headers, public.tags)


def _lanes(found: Endpoint) -> list[str]:
    """The methods that get a lane. HEAD shares that of GET."""
    return [m for m in found.methods if m != "HEAD" or "GET" not in found.methods]


def _target(found: Endpoint, method: str) -> Target:
    template = without_convertors(found.template) + ("/*" if found.opaque else "")
    return Target(method, template, list(dependencies.handlers(found, method)))
