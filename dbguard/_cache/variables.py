"""Which context variables a result may depend on."""

import re
from collections.abc import Iterable
from contextvars import ContextVar, copy_context
from typing import Any

from dbguard._core.context import current

MOST_VARIABLES = 1000

TRACING = re.compile(
    r"(?:[\w.]*\.)?_*(?:(?:x|amzn|b3|cloud|datadog|current|ctx)[-_])*"
    r"(?:(?:request|req|correlation|trace|span)[-_ ]?id(?:_(?:ctx|context|var|contextvar))*"
    r"|traceparent|tracestate|baggage|sentry-trace)",
    re.IGNORECASE,
)
"""The names, of headers too, under which a request's or a trace's own id travels."""
_OF_LIBRARIES = re.compile(
    r"(?:structlog|loguru|sentry|datadog|ddtrace|elasticapm|newrelic|logfire|numpy)[_.].*"
    r"|current_async_library_cvar"
)
_BY_TYPE = ("opentelemetry.", "sentry_sdk.", "ddtrace.", "decimal.Context", "_py_warnings.")
"""Some libraries give their variables names that an app might use too."""


class Variables:
    def __init__(self, ignored: Iterable[str]) -> None:
        self._ignored = frozenset(name.casefold() for name in ignored)
        self._names: dict[ContextVar[Any], str] = {current: ""}
        self.inherited = copy_context()
        """What all requests start with."""

    def ignores(self, name: str) -> bool:
        return name.casefold() in self._ignored or bool(TRACING.fullmatch(name))

    def name_of(self, variable: ContextVar[Any], value: object) -> str:
        """Its name in a key, or nothing if results do not depend on it."""
        name = self._names.get(variable)
        if name is None:
            name, kind = variable.name or "(unnamed)", type(value)
            library = f"{kind.__module__}.{kind.__name__}".startswith(_BY_TYPE)
            if library or _OF_LIBRARIES.fullmatch(name) or self.ignores(name):
                name = ""
            elif name in self._names.values():
                name = f"{name}#{id(variable)}"
            if len(self._names) < MOST_VARIABLES:
                self._names[variable] = name
        return name
