"""Lists an app's routes under their full templates, in the order in which it matches them."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from starlette.endpoints import HTTPEndpoint
from starlette.routing import Host, Mount, WebSocketRoute

from dbguard._asgi import frameworks
from dbguard._core.policy import METHODS, WEBSOCKET


@dataclass(frozen=True, slots=True)
class Endpoint:
    template: str = ""
    """For a mount, the path that it is mounted at."""
    methods: tuple[str, ...] = ()
    """Empty for a mount's catch-all, which stands for requests that none of its routes matches."""
    endpoint: Any = None
    opaque: bool = False
    """A mounted app whose routes cannot be listed."""
    hidden: bool = False
    """Stands for the routes behind a class that dbguard does not know."""
    dependant: Any = None
    """FastAPI's tree of the endpoint's dependencies."""
    model: Any = None
    """Its response model."""
    host: Any = None
    route: Any = None
    apps: tuple[Any, ...] = ()
    """The apps that a request passes to get here, each with its middleware, outermost first."""
    depth: int = 0
    """How many segments its mounts add to the root path."""
    number: int = 0
    by_path: bool = True
    """False if its path alone does not select it, as with a custom `matches` or a repeated path."""


def router_of(app: Any) -> Any:
    """Look through middleware for something with routes."""
    links = frameworks.chain(app)
    return next((each for each in links if isinstance(getattr(each, "routes", None), list)), None)


def discover(routes: Iterable[Any], above: Endpoint) -> Iterator[Endpoint]:
    for route, declared in frameworks.each_route(routes):
        here = replace(above, by_path=above.by_path and frameworks.matches_by_path(declared))
        if isinstance(declared, Host):
            yield from _below(route, replace(here, host=route))
        elif isinstance(declared, Mount):
            depth = above.depth + route.path.count("/")
            yield from _below(
                route, replace(here, template=above.template + route.path, depth=depth)
            )
        elif isinstance(getattr(route, "path", None), str) and hasattr(declared, "endpoint"):
            yield replace(
                here,
                template=above.template + route.path,
                methods=(WEBSOCKET,) if isinstance(declared, WebSocketRoute) else _methods(route),
                endpoint=route.endpoint,
                dependant=getattr(route, "dependant", None),
                model=getattr(route, "response_model", None),
                route=route,
            )
        else:
            frameworks.log.problem(
                f"dbguard cannot list those behind the class {type(declared).__name__}. Their "
                'requests share the lane "unmatched", and no declaration applies to them.'
            )
            yield replace(here, hidden=True)


def _below(route: Any, here: Endpoint) -> Iterator[Endpoint]:
    router = router_of(route.app)
    if router is None and not route.routes:
        yield replace(
            here, methods=(*METHODS, WEBSOCKET), endpoint=route.app, opaque=True, route=route
        )
    else:
        routes = (router or route).routes
        # An app may be mounted on itself, to serve its routes under a second prefix.
        if all(getattr(router_of(app), "routes", None) is not routes for app in here.apps):
            yield from discover(routes, replace(here, apps=(*here.apps, route.app)))
        yield here


def _methods(route: Any) -> tuple[str, ...]:
    endpoint = route.endpoint
    if route.methods:
        methods = sorted(route.methods)
    elif inspect.isclass(endpoint) and issubclass(endpoint, HTTPEndpoint):
        methods = [method for method in METHODS if hasattr(endpoint, method.lower())]
    else:
        methods = list(METHODS)
    return tuple(methods)
