"""All that dbguard knows of the insides of Starlette and FastAPI, and all that it changes there."""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import starlette
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Host, Mount, Router
from starlette.types import ASGIApp

from dbguard._core.log import LogOnce

_OWN = ("starlette.", "fastapi.")
_FOR_ERRORS = {"ServerErrorMiddleware", "ExceptionMiddleware", "ExceptionTelemetryMiddleware"}
_FOR_BODIES = {"AsyncExitStackMiddleware", "AppBodyLimitMiddleware", "RequestBodyLimitMiddleware"}
_RUN_APP_CODE = {"BaseHTTPMiddleware", "AuthenticationMiddleware"}
"""Middleware of Starlette's that calls a function or a backend of the app's."""

apps = weakref.WeakSet[Starlette]()
log = LogOnce("Routes")


def on_build(wrap: Callable[[Starlette, ASGIApp], ASGIApp]) -> None:
    """Pass each app's middleware stack through `wrap` as it is built.

    A middleware cannot do this itself, since it is given only what is inside it. `Stack` has no
    `__get__`, so reading the attribute works as before.
    """

    class Stack:
        def __set__(self, app: Starlette, stack: ASGIApp | None) -> None:
            apps.add(app)
            vars(app)["middleware_stack"] = None if stack is None else wrap(app, stack)

    Starlette.middleware_stack = Stack()  # type: ignore[assignment]


def check() -> None:
    """Fail now, and not in some later request, if what dbguard builds on has moved."""
    if "middleware_stack" not in Starlette.__init__.__code__.co_names:
        raise RuntimeError(
            f"dbguard does not work with Starlette {starlette.__version__}, whose apps have no "
            "middleware_stack. Install a version that dbguard's requirements allow."
        )


def chain(app: Any) -> Iterator[Any]:
    """`app` and what it wraps, from the outside in, as far as the first router."""
    seen: set[int] = set()
    while app is not None and id(app) not in seen:
        seen.add(id(app))
        yield app
        app = getattr(app, "middleware_stack" if hasattr(app, "routes") else "app", None)


def is_plain(link: Any) -> bool:
    """Whether `link` is a part of the framework that a cached or fixed answer can safely skip."""
    if isinstance(link, Starlette | Router):
        return is_own(type(link).__call__)
    if inspect.ismethod(link):
        return is_own(link)
    return is_own(type(link)) and type(link).__name__ in _FOR_ERRORS | _FOR_BODIES


def custom_middleware(links: Iterable[Any]) -> str:
    """The name of the first middleware that is neither the framework's nor dbguard's, if any."""
    for link in links:
        # A mounted app builds its stack only for its first request, so look at what was added.
        for each in (link, *(entry.cls for entry in getattr(link, "user_middleware", ()))):
            each = getattr(each, "func", each)
            kind = each if inspect.isclass(each) else type(each)
            called = next((k for k in kind.__mro__ if "__call__" in vars(k)), kind)
            code = each if inspect.isroutine(each) else called
            ours = str(code.__module__).startswith("dbguard.")
            if not (is_own(code) or ours) or code.__name__ in _RUN_APP_CODE:
                return str(getattr(each, "__name__", kind.__name__))
    return ""


def each_route(routes: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each route as included and as declared. The two can differ since FastAPI 0.137."""
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for each in flatten(routes):
        # Before FastAPI had that function, an included router could already list its own routes.
        included = hasattr(each, "effective_route_contexts")
        for route in each.effective_route_contexts() if included else [each]:
            # What is not an `APIRoute` is served by a copy, which alone has the full path.
            served = getattr(route, "starlette_route", None) or route
            yield served, getattr(route, "original_route", route)


def route_lists(routes: list[Any]) -> list[list[Any]]:
    """`routes`, and the list of routes of each router that is mounted or included in it."""
    found = [routes]
    for route in (route for each in found for route in each):
        inner = route.app if isinstance(route, Mount | Host) else None
        for link in chain(getattr(route, "original_router", inner)):
            below = getattr(link, "routes", None)
            if isinstance(below, list) and all(below is not each for each in found):
                found.append(below)
    return found


def matches_by_path(declared: Any) -> bool:
    return is_own(getattr(type(declared), "matches", None))


def hook_endpoint(route: Any, kind: type) -> tuple[Any, list[Any], bool]:
    """Put a hook of the class `kind` in front of a route's endpoint, unless one is there.

    Returns the hook, the route's own middleware, and whether the hook is inside all of that.
    The hook is None if the route has no place for one.
    """
    # In some releases an included route has no `app`, and so no middleware either.
    app, declared = getattr(route, "app", None), getattr(route, "original_route", route)
    endpoint = getattr(route, "_base_app", None) or getattr(route, "endpoint", None) or app
    outside: list[Any] = []
    found = True
    for link in chain(app):
        if isinstance(link, kind):
            return link, outside, True
        if found := link is endpoint or (inspect.isfunction(link) and is_own(link)):
            break
        outside.append(link)
    if found and not all(map(is_plain, outside)):
        outside[-1].app = kind(link)
        return outside[-1].app, outside, True
    # FastAPI bypasses the `app` of an included route, but does call its `handle`.
    try:
        handle = getattr(route, "handle", None) or declared.handle
        if not isinstance(handle, kind):
            owner = getattr(handle, "__self__", declared)
            owner.handle = handle = kind(handle)
    except AttributeError:
        log.problem(
            f"dbguard cannot hook those of the class {type(declared).__name__}. They keep their "
            "lanes, but their pages are not cached, and `degrade` has no effect on them."
        )
        return None, outside, False
    return handle, outside, found and is_own(getattr(type(declared), "handle", None))


def copy_of_response(response: Response) -> Response:
    response = copy.copy(response)
    vars(response).pop("_headers", None)  # A view of the original's list.
    response.raw_headers = list(response.raw_headers)
    return response


def is_own(thing: Any) -> bool:
    """Whether a class or function is the framework's own."""
    return str(getattr(thing, "__module__", "")).startswith(_OWN)
