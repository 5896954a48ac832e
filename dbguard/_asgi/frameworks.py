"""All that dbguard knows of the insides of Starlette and FastAPI, and all that it changes there.

A name that a release may lack is read with a default. If any other is missing, the caller gets one
of the errors in `CHANGED`, logs what is lost, and does without.
"""

import contextlib
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Host, Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from dbguard._core.log import LogOnce

CHANGED = (AttributeError, ImportError)
REQUEST = "dbguard"
"""The key of a request's record in its scope."""

_OWN = ("starlette.", "fastapi.")
_FOR_ERRORS = {"ServerErrorMiddleware", "ExceptionMiddleware", "ExceptionTelemetryMiddleware"}
_FOR_BODIES = {"AsyncExitStackMiddleware", "AppBodyLimitMiddleware", "RequestBodyLimitMiddleware"}
"""The middleware that the framework adds by itself. A fresh page needs none of it."""
_RUN_APP_CODE = {"BaseHTTPMiddleware", "AuthenticationMiddleware"}
"""Middleware of Starlette's that calls a function or a backend of the app's."""

log = LogOnce("Routes")


def is_own(thing: Any) -> bool:
    """Whether a class or function is the framework's own."""
    return str(getattr(thing, "__module__", "")).startswith(_OWN)


def chain(app: Any) -> Iterator[Any]:
    """`app` and what it wraps, from the outside in, as far as the first router.

    ASGI has no way to list middleware, but nearly all of it keeps what it wraps in `app`.
    """
    seen: set[int] = set()
    while app is not None and id(app) not in seen:
        seen.add(id(app))
        yield app
        app = getattr(app, "middleware_stack" if hasattr(app, "routes") else "app", None)


def added_to(app: Any) -> list[Any]:
    """What was passed to `add_middleware`. A mounted app builds its stack only when first used."""
    return list(getattr(app, "user_middleware", ()))


def is_plain(link: Any) -> bool:
    """Whether `link` is a part of the framework that a fresh page can safely skip."""
    if isinstance(link, Starlette | Router):
        return is_own(type(link).__call__)
    if inspect.ismethod(link):
        return is_own(link)
    return is_own(type(link)) and type(link).__name__ in _FOR_ERRORS | _FOR_BODIES


def custom_middleware(links: Iterable[Any]) -> str:
    """The name of the first middleware that is neither the framework's nor dbguard's, if any."""
    for link in links:
        for each in (link, *(entry.cls for entry in added_to(link))):
            each = getattr(each, "func", each)
            kind = each if inspect.isclass(each) else type(each)
            called = next((k for k in kind.__mro__ if "__call__" in vars(k)), kind)
            code = each if inspect.isroutine(each) else called
            ours = str(code.__module__).startswith("dbguard.")
            if not (is_own(code) or ours) or code.__name__ in _RUN_APP_CODE:
                return str(getattr(each, "__name__", kind.__name__))
    return ""


def move_outside(app: Any, middleware: Any, enter: Any, undo: contextlib.ExitStack) -> ASGIApp:
    """Have an app call `enter(stack, ...)`, in place of the `middleware` that is in its stack.

    Returns the stack. Nothing else lets a middleware see what lies outside it.
    """
    stack: ASGIApp = app.middleware_stack
    for link in chain(stack):
        if custom_middleware([link]):
            break  # Requests may be waiting in that, and they must still come to `middleware`.
        if hasattr(link, "app") and link.app is middleware:
            link.app = middleware.app
            undo.callback(_put_back, link, "app", middleware.app, middleware)
    app.middleware_stack = outer = partial(enter, stack)
    vars(outer)["app"] = stack  # Lets other code follow `app` down the stack.
    undo.callback(_put_back, app, "middleware_stack", outer, stack)
    return stack


def extend_schema(app: Any, extend: Callable[[Any], Any], undo: contextlib.ExitStack) -> None:
    """Have a FastAPI app's `openapi()` call `extend` with the method that it had before."""
    if isinstance(app, Starlette) and callable(openapi := getattr(app, "openapi", None)):
        own, ours = vars(app).get("openapi"), partial(extend, openapi)
        vars(app)["openapi"] = ours
        undo.callback(_put_back, app, "openapi", ours, own)


def each_route(routes: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each route as included and as declared. The two can differ since FastAPI 0.137."""
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for each in flatten(routes):
        # Before FastAPI had that function, an included router could already list its own routes.
        included = hasattr(each, "effective_route_contexts")
        for route in each.effective_route_contexts() if included else [each]:
            # What is not an `APIRoute` is served by a copy, which alone has the full path.
            served = getattr(route, "starlette_route", None) or route
            yield served, _declared(route)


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


class Hook:
    """Stands in front of an endpoint. Apps may share a route, so it belongs to no one guard."""

    __slots__ = ("_place", "_users", "app")

    def __init__(self, owner: Any, name: str) -> None:
        self.app: ASGIApp = getattr(owner, name)
        is_method = getattr(self.app, "__self__", None) is owner
        self._place, self._users = (owner, name, self, None if is_method else self.app), 0
        setattr(owner, name, self)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if (request := scope.get(REQUEST)) is None or request.scope is None:
            return self.app(scope, receive, send)
        return request.arrive(self, scope, receive, send)  # type: ignore[no-any-return]

    def __enter__(self) -> "Hook":
        self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            _put_back(*self._place)


def hook_endpoint(route: Any) -> tuple[Hook, list[Any], bool]:
    """Put a hook in front of a route's endpoint, unless one is there.

    Returns the hook, the route's own middleware, and whether the hook is inside all of that.
    """
    # In some releases an included route has no `app`, and so no middleware either.
    app, declared = getattr(route, "app", None), _declared(route)
    # `_base_app` is what a mount was given, without the mount's middleware.
    endpoint = getattr(route, "_base_app", None) or getattr(route, "endpoint", None) or app
    outside: list[Any] = []
    found = True
    for link in chain(app):
        if isinstance(link, Hook):
            return link, outside, True
        if found := link is endpoint or (inspect.isfunction(link) and is_own(link)):
            break
        outside.append(link)
    if found and not all(map(is_plain, outside)):
        return Hook(outside[-1], "app"), outside, True
    # FastAPI bypasses the `app` of an included route, but does call its `handle`.
    handle = getattr(route, "handle", None) or declared.handle
    if not isinstance(handle, Hook):
        handle = Hook(getattr(handle, "__self__", declared), "handle")
    return handle, outside, found and is_own(getattr(type(declared), "handle", None))


class Dependency(NamedTuple):
    """An endpoint or one of its dependencies, as FastAPI has analysed its signature."""

    call: Any
    is_scheme: bool
    has_scopes: bool
    takes_request: bool
    headers: dict[str, Any]
    """Pydantic's `FieldInfo` for each parameter. So are `cookies` and `path`."""
    cookies: dict[str, Any]
    path: dict[str, Any]


def dependencies(route: Any) -> list[Dependency]:
    """A FastAPI route's endpoint and dependencies, with any that the app overrides them with.

    FastAPI has no public way to list these. A route of Starlette's has none.
    """
    if not any(kind.__module__.startswith("fastapi.") for kind in type(_declared(route)).__mro__):
        return []
    provider = getattr(route, "dependency_overrides_provider", None)
    return list(_walk(route.dependant, getattr(provider, "dependency_overrides", {})))


def reads_only_parameters(route: Any) -> bool:
    """Whether FastAPI alone reads the request. A route class of the app's may read it too."""
    return is_own(getattr(type(_declared(route)), "get_route_handler", None))


def kind(route: Any) -> str:
    return type(_declared(route)).__name__


def copy_of_response(response: Response) -> Response:
    copy = object.__new__(type(response))
    vars(copy).update(vars(response), raw_headers=list(response.raw_headers))
    vars(copy).pop("_headers", None)  # A view of the original's list.
    return copy


def _walk(node: Any, overrides: Mapping[Any, Any]) -> Iterator[Dependency]:
    from fastapi.security.base import SecurityBase  # noqa: PLC0415 (FastAPI is optional)

    yield Dependency(
        node.call,
        isinstance(node.call, SecurityBase),
        bool(getattr(node, "own_oauth_scopes", None) or getattr(node, "security_scopes", None)),
        bool(node.request_param_name or node.http_connection_param_name),
        {field.name: field.field_info for field in node.header_params},
        {field.name: field.field_info for field in node.cookie_params},
        {field.alias: field.field_info for field in node.path_params},
    )
    for child in node.dependencies:
        yield from _walk(child, overrides)
    if overrides and node.call in overrides:
        from fastapi.dependencies.utils import get_dependant  # noqa: PLC0415

        other = {call: instead for call, instead in overrides.items() if call is not node.call}
        yield from _walk(get_dependant(path=node.path, call=overrides[node.call]), other)


def _declared(route: Any) -> Any:
    return getattr(route, "original_route", route)


def _put_back(owner: Any, name: str, ours: Any, original: Any) -> None:
    """Undo a change, unless another library has since built on it."""
    if getattr(owner, name) is not ours:
        return
    if original is None:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
