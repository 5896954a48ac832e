"""All that dbguard knows of the insides of Starlette and FastAPI, and all that it changes there."""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import starlette
from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import Host, Mount, Router
from starlette.types import ASGIApp, Scope

from dbguard._core.log import LogOnce

COOKIES = "dbguard.cookies"
"""The key in a scope whose value, if present, is what `request.cookies` returns."""
SCOPE_KEYS = ("fastapi", "starlette")
"""Prefixes of the scope keys that the frameworks use for themselves."""

_OWN = ("starlette.", "fastapi.")
_FOR_ERRORS = {"ServerErrorMiddleware", "ExceptionMiddleware", "ExceptionTelemetryMiddleware"}
_FOR_BODIES = {"AsyncExitStackMiddleware", "AppBodyLimitMiddleware", "RequestBodyLimitMiddleware"}

apps = weakref.WeakSet[Starlette]()
log = LogOnce("Routes")


def on_build(wrap: Callable[[Starlette, ASGIApp], ASGIApp]) -> None:
    """Pass each app's middleware stack through `wrap` as it is built, and patch `cookies`.

    A middleware cannot do this itself, since it is given only what is inside it. `Stack` has no
    `__get__`, so reading the attribute works as before.
    """

    class Stack:
        def __set__(self, app: Starlette, stack: ASGIApp | None) -> None:
            apps.add(app)
            vars(app)["middleware_stack"] = None if stack is None else wrap(app, stack)

    Starlette.middleware_stack = Stack()  # type: ignore[assignment]
    original = vars(HTTPConnection)["cookies"].fget

    def cookies(self: HTTPConnection) -> Any:
        return self.scope[COOKIES] if COOKIES in self.scope else original(self)

    HTTPConnection.cookies = property(cookies)  # type: ignore[assignment,method-assign]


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
        return _own(type(link).__call__)
    if inspect.ismethod(link):
        return _own(link)
    return _own(type(link)) and type(link).__name__ in _FOR_ERRORS | _FOR_BODIES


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
    return _own(getattr(type(declared), "matches", None))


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
        if found := link is endpoint or (inspect.isfunction(link) and _own(link)):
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
    return handle, outside, found and _own(getattr(type(declared), "handle", None))


def add_dependency(dependant: Any, position: int, call: Callable[[], Any]) -> None:
    from fastapi.dependencies.utils import get_dependant  # noqa: PLC0415 (FastAPI is optional)

    if all(each.call is not call for each in dependant.dependencies):
        dependant.dependencies.insert(position, get_dependant(path="", call=call))


def is_reading(frame: FrameType | None) -> bool:
    """Whether the code that iterates over a request's inputs is the framework's, not the app's."""
    passed = ("starlette.datastructures", "collections.abc", "_collections_abc")
    while frame and (
        frame.f_globals.get("__name__") in passed or frame.f_code.co_name == "__iter__"
    ):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_OWN)


def own_keys(scope: Scope) -> Scope:
    """The frameworks' own entries in `scope`, copied for another request to the same route."""
    own = {key: value for key, value in scope.items() if str(key).startswith(SCOPE_KEYS)}
    return own | ({"fastapi": own["fastapi"].copy()} if "fastapi" in own else {})


def copy_of_response(response: Response) -> Response:
    response = copy.copy(response)
    vars(response).pop("_headers", None)  # A view of the original's list.
    response.raw_headers = list(response.raw_headers)
    return response


def _own(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(_OWN)
