"""Lists an app's routes under their full templates, in the order in which it matches them."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from starlette.endpoints import HTTPEndpoint
from starlette.routing import Host, Match, Mount, WebSocketRoute
from starlette.types import Scope

from dbguard._asgi import frameworks
from dbguard._core.policy import METHODS, WEBSOCKET


@dataclass(frozen=True, slots=True)
class Endpoint:
    apps: tuple[Any, ...]
    """The apps that a request passes to get here, each with its middleware, outermost first."""
    way: tuple[Any, ...] = ()
    """The framework's mounts and hosts that lead here, and then its route."""
    host: str = ""
    template: str = ""
    """For a mounted app whose routes cannot be listed, its path and then `/*`."""
    methods: tuple[str, ...] = ()
    """Empty for the routes behind a class that dbguard does not know."""
    function: Any = None
    depth: int = 0
    """How many segments its mounts add to the root path."""
    by_path: bool = True
    """False if its URL alone does not select it, as with a custom `matches`."""

    @property
    def route(self) -> Any:
        return self.way[-1]

    def matches(self, scope: Scope, root_path: str) -> bool:
        """Ask the framework whether a request that came in under `root_path` leads here."""
        scope = {**scope, "root_path": root_path}
        for step in self.way:
            match, found = step.matches(scope)
            if match is Match.NONE:
                return False
            scope.update(found)
        return True

    def outer_root(self, scope: Scope) -> str:
        """The root path of a request that has come here, as it was before any mount."""
        root: str = scope.get("root_path", "")
        return root.rsplit("/", self.depth)[0]

    def handlers(self, method: str) -> Iterator[Any]:
        """The endpoint's function and whatever it wraps, from the outside in."""
        outermost = [self.function]
        if inspect.isclass(self.function):
            outermost.insert(0, getattr(self.function, method.lower(), None))
        for call in outermost:
            seen: set[int] = set()
            while call is not None and id(call) not in seen:
                seen.add(id(call))
                yield call
                if isinstance(call, partial):
                    call = call.func
                elif inspect.ismethod(call):
                    call = call.__func__
                else:
                    call = getattr(call, "__wrapped__", None)


def router_of(app: Any) -> Any:
    """Look through middleware for something with routes."""
    links = frameworks.chain(app)
    return next((each for each in links if isinstance(getattr(each, "routes", None), list)), None)


def discover(routes: Iterable[Any], above: Endpoint) -> Iterator[Endpoint]:
    for route, declared in frameworks.each_route(routes):
        by_path = above.by_path and frameworks.is_own(getattr(type(declared), "matches", None))
        here = replace(above, way=(*above.way, route), by_path=by_path)
        if isinstance(declared, Host):
            yield from _below(replace(here, host=route.host))
        elif isinstance(declared, Mount):
            depth = above.depth + route.path.count("/")
            yield from _below(replace(here, template=above.template + route.path, depth=depth))
        elif isinstance(getattr(route, "path", None), str) and hasattr(declared, "endpoint"):
            yield replace(
                here,
                template=above.template + route.path,
                methods=(WEBSOCKET,) if isinstance(declared, WebSocketRoute) else _methods(route),
                function=route.endpoint,
            )
        else:
            frameworks.log.problem(
                f"dbguard cannot list those behind the class {type(declared).__name__}. Their "
                'requests share the lane "unmatched", and no declaration applies to them.'
            )
            yield here


def _below(mount: Endpoint) -> Iterator[Endpoint]:
    app = mount.route.app
    routes = (router_of(app) or mount.route).routes
    if not routes and router_of(app) is None:
        methods = (*METHODS, WEBSOCKET)
        yield replace(mount, template=f"{mount.template}/*", methods=methods, function=app)
    # An app may be mounted on itself, to serve its routes under a second prefix.
    elif all(getattr(router_of(each), "routes", None) is not routes for each in mount.apps):
        yield from discover(routes, replace(mount, apps=(*mount.apps, app)))


def _methods(route: Any) -> tuple[str, ...]:
    endpoint = route.endpoint
    if route.methods:
        return tuple(sorted(route.methods))
    if inspect.isclass(endpoint) and issubclass(endpoint, HTTPEndpoint):
        return tuple(method for method in METHODS if hasattr(endpoint, method.lower()))
    return METHODS
