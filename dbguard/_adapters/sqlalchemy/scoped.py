"""Tracks scoped sessions, which a load can use although no argument or variable shows them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sqlalchemy.util import ScopedRegistry, ThreadLocalRegistry

from dbguard._core import tasks
from dbguard._core.context import current

MOST_REGISTRIES = 100

registries: list[Any] = []
"""The registries of scoped sessions that the app has used."""


class Scopes:
    """The scoped sessions of a load that runs in its own task or thread.

    The load uses any session that its caller already has. Any other is its own, to be closed here.
    """

    def __init__(self) -> None:
        self._callers = {x: x.scopefunc() for x, _ in open_sessions() if hasattr(x, "scopefunc")}
        self._own: dict[tuple[Any, object], None] = {}

    def scope(self, registry: Any, found: object) -> object:
        request, callers = current.get(), self._callers.get(registry, self)
        if callers is not self and (
            found == callers or (request and tasks.current_task() is request.task)
        ):
            return callers
        self._own[registry, (own := (self, found))] = None
        return own

    async def close(self) -> None:
        while self._own:
            (registry, scope), _ = self._own.popitem()
            session = registry.registry.pop(scope, None)
            if inspect.isawaitable(closing := getattr(session, "close", bool)()):
                await closing


def open_sessions() -> Iterator[tuple[Any, Any]]:
    """Yield each registry that has a session for the running code, with that session."""
    for registry in registries:
        with contextlib.suppress(Exception):  # A scope function may fail outside a request.
            if registry.has():
                yield registry, registry()


def follow_registries() -> None:
    for kind in (ScopedRegistry, ThreadLocalRegistry):
        for name in ("__call__", "has"):
            setattr(kind, name, _noting(vars(kind)[name]))


def _noting(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def noted(registry: Any) -> Any:
        if registry not in registries and len(registries) < MOST_REGISTRIES:
            registries.append(registry)
            if hasattr(registry, "scopefunc"):
                registry.scopefunc = partial(_scope, registry, registry.scopefunc)
        return method(registry)

    return noted


def _scope(registry: Any, scopefunc: Callable[[], object]) -> object:
    scopes = getattr(current.get(), "scopes", None)
    return scopefunc() if scopes is None else scopes.scope(registry, scopefunc())
