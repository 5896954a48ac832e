"""Scoped sessions, which a load reaches through no argument and no variable of its key."""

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
"""Those that have been used."""


class Scopes:
    """A load that runs apart from its caller has sessions of its own, which nobody else would
    close. It has its caller's where that has one already."""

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
    """Those that the running code would get, each with its registry."""
    for registry in registries:
        with contextlib.suppress(Exception):  # Its scope is a request, and this is none.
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
