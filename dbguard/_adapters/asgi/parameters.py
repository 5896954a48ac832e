"""A request's path parameters, before the app has routed it."""

import contextlib
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from starlette.types import Scope

from dbguard._adapters.asgi.dependencies import path_types
from dbguard._adapters.asgi.discovery import Endpoint
from dbguard._adapters.asgi.index import Matcher


class Parameters:
    def __init__(self, matcher: Matcher, found: Endpoint) -> None:
        self._found = found
        self.as_routed = matcher.parameters

    def typed(self, scope: Scope) -> dict[str, Any]:
        """As the endpoint will get them, so that /items/007 and /items/7 are the same item."""
        values = self.as_routed(scope)
        for name, adapter in self._adapters.items():
            with contextlib.suppress(ValueError, KeyError):  # The app will say what is wrong.
                values[name] = adapter.validate_python(values[name])
        return values

    @cached_property
    def _adapters(self) -> dict[str, TypeAdapter[Any]]:
        return {name: TypeAdapter(kind) for name, kind in path_types(self._found).items()}
