"""Joins an app's routes with the rules declared for them."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from dbguard._adapters import opentelemetry
from dbguard._asgi import dependencies, frameworks
from dbguard._asgi.answers import Answer
from dbguard._asgi.discovery import Endpoint, discover
from dbguard._asgi.index import Index, Matcher, outer_root, route_path
from dbguard._asgi.mounts import uncover
from dbguard._asgi.public import PublicRoute
from dbguard._asgi.route import Route
from dbguard._asgi.services import REQUEST, Services
from dbguard._cache.filter.lookups import Existence, by_parameter
from dbguard._core.policy import UNDECLARED, WEBSOCKET, Policy, Tier
from dbguard._core.rules import Rule, Target, without_convertors

CHECK_EVERY = 1.0
"""Seconds between searches for changes to the routes that no request has shown."""
_WRITES = ("POST", "PUT", "PATCH", "DELETE")


class Hook:
    """Stands in front of an endpoint. Apps may share a route, so it belongs to no guard."""

    __slots__ = ("app",)

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        request = scope.get(REQUEST)
        if request is None or request.stage is None:
            return self.app(scope, receive, send)
        return request.arrive(self, scope, receive, send)  # type: ignore[no-any-return]


class Row(NamedTuple):
    target: Target
    route: Route
    policy: Policy


class Table:
    def __init__(
        self,
        services: Services,
        app: ASGIApp,
        router: Any,
        refusal: Callable[[Endpoint], Answer],
        own: type,
        *,
        running: bool,
        outside: str,
    ) -> None:
        """`app` is the ASGI app that leads to `router`, and `own` is dbguard's middleware class.

        `outside` names a middleware of the app's own that requests pass before they reach `app`.
        """
        self.services, self.flags = services, services.flags
        self.traced = opentelemetry.active()
        self.rows: list[Row] = []
        self._refusal, self._own, self._running, self._outside = refusal, own, running, outside
        self._degraded: tuple[frozenset[str], set[Route]] = (frozenset(), set())
        self._hooked: dict[Hook, list[tuple[Matcher, int, dict[str, Route]]]] = {}
        self._router, self.clock = router, services.cache.clock
        uncover(getattr(router, "routes", []))
        self.note_routes()
        endpoints = list(discover(self.routes, top := Endpoint(apps=(app,))))
        # A pattern that matches nothing may be meant for a hidden route, so that is only logged.
        lenient = running or any(each.hidden for each in endpoints)
        endpoints = [each for each in endpoints if not each.hidden]
        names = Counter(
            (each.host and each.host.host, each.template, each.methods) for each in endpoints
        )
        endpoints = [
            replace(
                each,
                number=at,
                by_path=each.by_path
                and (
                    not each.methods
                    or names[each.host and each.host.host, each.template, each.methods] == 1
                ),
            )
            for at, each in enumerate(endpoints)
        ]
        self._by_path = all(each.by_path for each in endpoints)
        targets = targets_of(endpoints)
        assigned = iter(zip(targets, services.rules.assign(targets, running=lenient), strict=True))
        entries: list[tuple[Matcher, dict[str, Route] | None]] = []
        for each in endpoints:
            matcher = Matcher(each)
            routes = {method: self._route(each, *next(assigned)) for method in _lanes(each)}
            if "HEAD" in each.methods and "GET" in routes:
                routes["HEAD"] = routes["GET"]
            for hook in {route.hook for route in routes.values()}:
                self._hooked.setdefault(hook, []).append((matcher, each.depth, routes))
            entries.append((matcher, routes or None))
        pages = {row.target.template: row.route.public for row in self.rows if row.route.public}
        for target, route, _ in self.rows:
            if target.method in _WRITES and not route.reads and target.template in pages:
                route.invalidates = pages[target.template].written_to = True
        self.find = Index(entries).find
        self.unmatched = self._new_route("unmatched", UNDECLARED, top)

    def note_routes(self) -> None:
        self._find_lists()
        self._noted, self.length = list(map(list, self._lists)), len(self.routes)

    def is_outdated(self) -> bool:
        """Whether the routes of any router have changed since `note_routes`."""
        if self.clock() >= self.check_at:
            self._find_lists()
        return self._lists != self._noted

    def _find_lists(self) -> None:
        self.routes: list[Any] = getattr(self._router, "routes", [])
        self._lists, self.check_at = frameworks.route_lists(self.routes), self.clock() + CHECK_EVERY

    def at(self, hook: Hook, scope: Scope) -> Route:
        """The route that the app has picked. One endpoint may be included in several places."""
        places, method = self._hooked.get(hook, ()), scope.get("method", WEBSOCKET)
        for matcher, depth, routes in places:
            if len(places) == 1 or matcher.matches(
                route_path({**scope, "root_path": outer_root(scope, depth)})
            ):
                return routes.get(method) or routes.get(
                    method.replace("HEAD", "GET"), self.unmatched
                )
        return self.unmatched

    def is_direct(self, route: Route) -> bool:
        plain = all(frameworks.is_plain(x) or isinstance(x, self._own) for x in route.links())
        return plain and self._by_path and not self.traced

    def degraded(self, route: Route) -> bool:
        """Whether the operator has forced `route` to degrade."""
        patterns = self.flags.degraded
        if patterns != self._degraded[0]:
            rules = []
            for pattern in patterns:
                with suppress(ValueError):  # dbguard did not write this pattern.
                    rules.append(Rule.parse(pattern, UNDECLARED))
            rows = (row for row in self.rows if not row.target.exempt)
            self._degraded = (
                patterns,
                {x.route for x in rows if any(r.matches(x.target) for r in rules)},
            )
        return route in self._degraded[1]

    def _route(self, endpoint: Endpoint, target: Target, rule: Rule | None) -> Route:
        policy, method = UNDECLARED if rule is None else rule.policy, target.method
        name = f"{method} {'' if endpoint.host is None else endpoint.host.host}{target.template}"
        route = self._new_route(name, policy, endpoint)
        self.rows.append(Row(replace(target, lane=route.state.lane), route, policy))
        route.exempt = target.exempt
        route.hook, middleware, route.inside = frameworks.hook_endpoint(endpoint.route, Hook)
        if method != WEBSOCKET and all(map(frameworks.is_plain, middleware)):
            route.direct = None
        named = rule is not None and rule.method == method != WEBSOCKET
        route.reads = named and policy.tier is Tier.PROTECTED
        if is_read := route.reads or method in ("GET", "HEAD"):
            route.fallback = policy.fallback
        with self.services.rules.applying(rule, running=self._running):
            if policy.exists is not None and is_read:
                route.existence = Existence(by_parameter(policy.exists, route.parameters, name))
            if policy.cache is not None and method == "GET":
                links = [*route.links(), *middleware]
                route.middleware = frameworks.custom_middleware(links) or self._outside
                route.public = PublicRoute(route, policy.cache, self.services)
        if route.public is not None and not route.inside:
            route.public.source.report(
                "its route has middleware, or a `handle`, that dbguard cannot get inside"
            )
            route.public = None
        is_public = policy.fallback_is_public or route.public is not None
        if route.fallback and route.fallback.reads_request and not is_public:
            route.fallback = None  # Only a `Public` allowed the function, and that did not fit.
        return route

    def _new_route(self, name: str, policy: Policy, endpoint: Endpoint) -> Route:
        state, count = self.services.route_state(name, policy), self.services.counter(name)
        return Route(state, count, self._refusal(endpoint), endpoint)


def targets_of(endpoints: list[Endpoint]) -> list[Target]:
    return [
        Target(
            method,
            without_convertors(each.template) + "/*" * each.opaque,
            list(dependencies.handlers(each, method)),
        )
        for each in endpoints
        for method in _lanes(each)
    ]


def _lanes(endpoint: Endpoint) -> list[str]:
    """The methods that get a lane. HEAD shares that of GET."""
    return [m for m in endpoint.methods if m != "HEAD" or "GET" not in endpoint.methods]
