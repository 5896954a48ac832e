"""Joins an app's routes with the rules declared for them, and puts a hook on each."""

import contextlib
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.types import Scope

from dbguard._asgi import frameworks
from dbguard._asgi.discovery import Endpoint, discover
from dbguard._asgi.frameworks import Hook
from dbguard._asgi.mounts import uncover
from dbguard._asgi.public import PublicRoute, Shortcuts
from dbguard._asgi.route import Route
from dbguard._asgi.services import Services
from dbguard._cache.filter.lookups import Existence, by_parameter
from dbguard._core.policy import SAFE, UNDECLARED, WEBSOCKET, Policy, Tier
from dbguard._core.rules import Rule, Target, without_convertors
from dbguard._telemetry import opentelemetry

if TYPE_CHECKING:
    from dbguard._asgi.site import Site

CHECK_EVERY = 1.0
"""Seconds between searches for routers that have been added or replaced."""


class Row(NamedTuple):
    target: Target
    route: Route
    policy: Policy


class Table:
    def __init__(self, services: Services, site: "Site", *, running: bool) -> None:
        """Raises ValueError if a rule does not fit, unless the app is already `running`."""
        self.services, self.flags, self.site = services, services.flags, site
        self.traced = opentelemetry.active()
        self.rows: list[Row] = []
        self.only: dict[tuple[Hook, str], Route] = {}
        """The route for a hook and a method, unless its endpoint is included in several places."""
        self._places: dict[tuple[Hook | None, str], list[Route]] = {}
        self._by_method: dict[str, list[tuple[str, Route]]] = {}
        self._degraded: tuple[frozenset[str], set[Route]] = (frozenset(), set())
        self._running, self._clock = running, services.cache.clock
        self._by_path = True
        self.shortcuts: Shortcuts = {}
        uncover(getattr(site.router, "routes", []))
        self.note_routes()
        self.unmatched = self._new_route("unmatched", UNDECLARED, Endpoint((site.app,)))
        with contextlib.ExitStack() as self._hooks:
            self._add_routes()
            self.unhook = self._hooks.pop_all().close

    def note_routes(self) -> None:
        self._find_lists()
        self._noted, self.length = list(map(list, self._lists)), len(self.routes)

    def is_outdated(self) -> bool:
        """Whether the routes of any router have changed since `note_routes`."""
        if self._clock() >= self.check_at:
            self._find_lists()
        return self._lists != self._noted

    def at(self, hook: Hook, scope: Scope) -> Route | None:
        """The route that the framework has picked, or None if that does not take the method."""
        places = self._places.get((hook, scope.get("method", WEBSOCKET)), [])
        if len(places) == 1:
            return places[0]
        found = (x for x in places if x.endpoint.matches(scope, x.endpoint.outer_root(scope)))
        return next(found, None)

    def find(self, scope: Scope, root_path: str) -> Route:
        """The route of a request that has yet to come to a hook, as one in middleware has."""
        with contextlib.suppress(Exception):  # If a route's `matches` fails, the router says so.
            path = scope["path"]
            for start, route in self._by_method.get(scope.get("method", WEBSOCKET), ()):
                if start in path and route.endpoint.matches(scope, root_path):
                    return route
        return self.unmatched

    def is_direct(self, route: Route) -> bool:
        """Whether nothing on the way to `route` needs to see a request for a fresh page."""
        plain = not route.middleware and all(map(frameworks.is_plain, route.links()))
        return plain and self._by_path and not self.traced

    def degraded(self, route: Route) -> bool:
        """Whether the operator has forced `route` to degrade."""
        patterns = self.flags.degraded
        if patterns != self._degraded[0]:
            rules = []
            for pattern in patterns:
                with contextlib.suppress(ValueError):  # dbguard did not write this pattern.
                    rules.append(Rule.parse(pattern, UNDECLARED))
            rows = (row for row in self.rows if not row.target.exempt)
            self._degraded = (
                patterns,
                {x.route for x in rows if any(r.matches(x.target) for r in rules)},
            )
        return route in self._degraded[1]

    def _find_lists(self) -> None:
        self.routes: list[Any] = getattr(self.site.router, "routes", [])
        self._lists = frameworks.route_lists(self.routes)
        self.check_at = self._clock() + CHECK_EVERY

    def _add_routes(self) -> None:
        try:
            found = list(discover(self.routes, self.unmatched.endpoint))
        except frameworks.CHANGED as error:
            problem = "dbguard cannot list them in this release, so no declaration applies"
            return frameworks.log.problem(problem, error)
        endpoints = [each for each in found if each.methods]
        # A pattern that matches nothing may be meant for a hidden route, so that is only logged.
        lenient = self._running or len(endpoints) < len(found)
        self._by_path = all(each.by_path for each in found)
        urls = Counter((each.host, each.template, each.methods) for each in endpoints)
        lanes = [(at, each, method) for at, each in enumerate(endpoints) for method in _lanes(each)]
        targets = [
            Target(method, without_convertors(each.template), list(each.handlers(method)))
            for _, each, method in lanes
        ]
        rules = self.services.rules.assign(targets, running=lenient)
        for (at, each, _), target, rule in zip(lanes, targets, rules, strict=True):
            alone = each.by_path and urls[each.host, each.template, each.methods] == 1
            self._add_route(each, None if alone else at, target, rule)
        pages = {row.target.template: row.route.public for row in self.rows if row.route.public}
        for target, route, _ in self.rows:
            reads = target.method in SAFE or (route.repeatable and not route.retryable)
            if target.template in pages and not reads:
                route.invalidates = pages[target.template].written_to = True
        for (hook, method), routes in self._places.items():
            if hook is not None and len(routes) == 1:
                self.only[hook, method] = routes[0]
        return None

    def _add_route(
        self, endpoint: Endpoint, number: int | None, target: Target, rule: Rule | None
    ) -> None:
        policy, method = UNDECLARED if rule is None else rule.policy, target.method
        route = self._new_route(f"{method} {endpoint.host}{target.template}", policy, endpoint)
        self.rows.append(Row(replace(target, lane=route.state.lane), route, policy))
        route.number, route.exempt = number, target.exempt
        self._hook(route)
        for each in ("GET", "HEAD") if method == "GET" else (method,):
            self._places.setdefault((route.hook, each), []).append(route)
            start = target.template.partition("{")[0].removesuffix("/*")
            self._by_method.setdefault(each, []).append((start, route))
        named = rule is not None and rule.method == method != WEBSOCKET
        route.retryable = policy.retryable
        route.repeatable = policy.retryable or (
            policy.tier is Tier.PROTECTED and (named or method in SAFE)
        )
        if named or method in ("GET", "HEAD"):
            with self.services.rules.applying(rule, running=self._running):
                self._add_cache(route, method, policy)
            # If only a `Public` allowed a fallback function, the two stand or fall together.
            is_public = policy.fallback_is_public or route.public is not None
            if policy.fallback and (is_public or not policy.fallback.reads_request):
                route.fallback = policy.fallback
        special = route.middleware or route.fallback or route.public or route.existence
        route.simple = not (special or self.traced)

    def _hook(self, route: Route) -> None:
        served = route.endpoint.route
        try:
            hook, route.own_middleware, route.inside = frameworks.hook_endpoint(served)
            route.hook = self._hooks.enter_context(hook)
        except frameworks.CHANGED:
            frameworks.log.problem(
                f"dbguard cannot hook those of the class {frameworks.kind(served)}. "
                "They keep their lanes, but their pages are not cached, and `degrade` has no "
                "effect on them."
            )
        route.middleware = frameworks.custom_middleware(route.links()) or self.site.outside

    def _add_cache(self, route: Route, method: str, policy: Policy) -> None:
        try:
            if policy.exists is not None:
                route.values({})  # If the parameters cannot be read, no request must find out.
                filters = by_parameter(policy.exists, route.parameters, route.name)
                route.existence = Existence(filters)
            if policy.cache is not None and method == "GET":
                public = PublicRoute(route, policy.cache, self)
                if route.inside:
                    route.public = public
                else:
                    public.source.report(
                        "its route has middleware, or a `handle`, that dbguard cannot get inside"
                    )
        except frameworks.CHANGED as error:
            problem = "dbguard cannot read its parameters in this release, so it is not cached"
            route.log.problem(problem, error)

    def _new_route(self, name: str, policy: Policy, endpoint: Endpoint) -> Route:
        state, count = self.services.route_state(name, policy), self.services.counter(name)
        return Route(state, count, self.site.refusal, endpoint)


def _lanes(endpoint: Endpoint) -> list[str]:
    """The methods that get a lane. HEAD shares that of GET."""
    return [m for m in endpoint.methods if m != "HEAD" or "GET" not in endpoint.methods]
