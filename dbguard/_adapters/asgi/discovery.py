"""Lists an app's routes under their full templates, in the order in which it matches them."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from starlette.endpoints import HTTPEndpoint
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Host, Mount, WebSocketRoute

from dbguard._adapters.asgi.stack import chain
from dbguard._core.policy import METHODS, WEBSOCKET


@dataclass(frozen=True, slots=True)
class Endpoint:
    template: str = ""
    """For a mount, the path that it is mounted at."""
    methods: tuple[str, ...] = ()
    """Empty for what is left of a mount: any request below it that none of its routes takes."""
    endpoint: Any = None
    opaque: bool = False
    """A mounted app whose routes cannot be listed."""
    dependant: Any = None
    """FastAPI's tree of the endpoint's dependencies."""
    host: Any = None
    cors: tuple[CORSMiddleware, ...] = ()
    """CORS middleware between dbguard and the endpoint, from the outside in."""


def router_of(outermost: Any) -> tuple[Any, tuple[CORSMiddleware, ...]]:
    """Look through middleware for something with routes, and note CORS middleware on the way."""
    cors: list[CORSMiddleware] = []
    for app in chain(outermost):
        if isinstance(getattr(app, "routes", None), list):
            for middleware in getattr(app, "user_middleware", ()):
                kind = middleware.cls
                if inspect.isclass(kind) and issubclass(kind, CORSMiddleware):
                    cors.append(kind(app, *middleware.args, **middleware.kwargs))
            return app, tuple(cors)
        if isinstance(app, CORSMiddleware):
            cors.append(app)
    return None, tuple(cors)


def discover(routes: Iterable[Any], above: Endpoint) -> Iterator[Endpoint]:
    # Since 0.137 FastAPI keeps included routers whole, and this gives their routes' full paths.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        original = getattr(route, "original_route", route)
        if isinstance(original, Mount | Host):
            yield from _below(route, above, is_host=isinstance(original, Host))
        elif isinstance(getattr(route, "path", None), str) and hasattr(original, "endpoint"):
            socket = isinstance(original, WebSocketRoute)
            yield replace(
                above,
                template=above.template + route.path,
                methods=(WEBSOCKET,) if socket else _methods(route),
                endpoint=route.endpoint,
                dependant=getattr(route, "dependant", None),
                cors=above.cors + router_of(getattr(route, "app", None))[1],
            )


def _below(route: Any, above: Endpoint, *, is_host: bool) -> Iterator[Endpoint]:
    router, cors = router_of(route.app)
    here = replace(above, cors=above.cors + cors)
    if is_host:
        here = replace(here, host=route)
    else:
        here = replace(here, template=above.template + route.path)
    if router is None:
        yield replace(here, methods=(*METHODS, WEBSOCKET), endpoint=route.app, opaque=True)
    else:
        yield from discover(router.routes, here)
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
