"""What else is in the stack of middleware, which ASGI gives no way to ask."""

import gc
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType, FunctionType
from typing import Any

from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.types import ASGIApp

_SERVERS = (
    *("uvicorn.", "hypercorn.", "granian.", "gunicorn.", "daphne.", "mangum."),
    *("asgi_lifespan.", "httpx.", "starlette.testclient"),
)
_FOR_ERRORS = {"ServerErrorMiddleware", "ExceptionTelemetryMiddleware", "AppBodyLimitMiddleware"}


def chain(app: Any) -> Iterator[Any]:
    """`app` and what it wraps, from the outside in."""
    seen: set[int] = set()
    while app is not None and id(app) not in seen:
        seen.add(id(app))
        yield app
        app = getattr(app, "app", None)


def neighbours(app: Any, kind: type) -> tuple[bool, bool]:
    """Whether `app` has custom middleware outside that of `kind`, and inside it."""
    kinds = [middleware.cls for middleware in getattr(app, "user_middleware", ())]
    at = kinds.index(kind) if kind in kinds else 0
    return any(map(_custom, kinds[:at])), any(map(_custom, kinds[at:]))


def ahead_of_custom(app: Any) -> Any:
    """The link of `app`'s stack that leads to its first custom middleware."""
    links = pairwise(chain(app.middleware_stack))
    return next((link for link, after in links if _custom(type(after))), None)


def only_errors_ahead(app: Any, middleware: object) -> bool:
    """Whether `middleware` is in `app`'s stack, behind nothing that a success would notice."""
    for link in chain(getattr(app, "middleware_stack", None)):
        if link is middleware:
            return True
        if type(link).__name__ not in _FOR_ERRORS or _custom(type(link)):
            return False
    return False


def _custom(kind: Any) -> bool:
    """Starlette's and FastAPI's own neither query, rewrite a path nor stamp Cache-Control."""
    stock = str(getattr(kind, "__module__", "")).startswith(("starlette.", "fastapi.", "dbguard."))
    return not stock or kind is BaseHTTPMiddleware


def app_of(router: Any) -> ASGIApp | None:
    """A mounted app has overwritten `scope["app"]`, and a router does not know its app."""
    apps = (each for each in gc.get_objects() if issubclass(type(each), Starlette))
    return next((app for app in apps if getattr(app, "router", None) is router), None)


def outermost_caller() -> ASGIApp | None:
    """The app that the server called, if that is a wrapper around the Starlette app."""
    frame: FrameType | None = sys._getframe(1)
    found, beyond_an_app = None, False
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_SERVERS):
            return None if isinstance(found, Starlette) else found
        code = frame.f_code
        if not code.co_flags & inspect.CO_COROUTINE and beyond_an_app:
            break
        names = code.co_varnames[: code.co_argcount]
        if names[-3:] == ("scope", "receive", "send") and len(names) <= 4:
            method = code.co_name == "__call__"
            caller = frame.f_locals.get(names[0]) if method else _function(frame)
            beyond_an_app = beyond_an_app or isinstance(caller, Starlette)
            found = caller if beyond_an_app and caller is not None else found
        frame = frame.f_back
    return None  # Middleware has started a task, so the rest of the way is out of sight.


def _function(frame: FrameType) -> Any:
    def runs_here(function: FunctionType) -> bool:
        cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
        return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)

    if frame.f_code.co_argcount != 3:
        return None
    functions = (each for each in gc.get_referrers(frame.f_code) if type(each) is FunctionType)
    return next((f for f in functions if f.__code__ is frame.f_code and runs_here(f)), None)
