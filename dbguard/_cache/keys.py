"""Builds the part of a key that pages and functions have in common.

Whatever a load could see that differs between callers is in its key, or the call is not cached.
"""

import dataclasses
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextvars import Context, ContextVar, copy_context
from typing import Any, Protocol

from pydantic import BaseModel

from dbguard._admission.lane import Permit
from dbguard._core.context import current
from dbguard._core.values import NotPlain, text_of

MOST_TAGS = 500
"""The most tags that an entry may inherit from the entries that its load used."""
MOST_VARIABLES = 1000
"""The most context variables whose names in keys are remembered."""

TRACING = re.compile(
    r"(?:[\w.]*\.)?_*(?:(?:x|amzn|b3|cloud|datadog|current|ctx)[-_])*"
    r"(?:(?:request|req|correlation|trace|span)[-_ ]?id(?:_(?:ctx|context|var|contextvar))*"
    r"|traceparent|tracestate|baggage|sentry-trace)",
    re.IGNORECASE,
)
"""Names of variables and headers that hold a request id or trace id. Keys leave these out."""
_LIBRARIES = re.compile(
    r"(?:structlog|loguru|sentry|sentry_sdk|opentelemetry|datadog|ddtrace|elasticapm|newrelic"
    r"|logfire|numpy|sniffio|decimal|_py_warnings)[_.].*|last-seen"
)
"""Matches the modules and variables of libraries whose context holds none of the app's data."""
_USERS = {"AuthCredentials", "SimpleUser", "UnauthenticatedUser"}
"""Starlette's own classes for users and credentials, which go into a key by value."""
NOT_IN_CONTEXT = "If results do not depend on it, name it in Guard(ignore_context=)"


class Uncacheable(Exception):
    """A call cannot be cached. The message says why and what to do, and never quotes a value."""


class Databases(Protocol):
    """What keys and loads need to know of sessions, mapped objects and open transactions."""

    registries: list[Any]
    """The registries of the app's scoped sessions. Empty if it has none."""
    new_scopes: Any

    def scoped(self) -> Iterator[tuple[Any, bool]]:
        """The scoped sessions of the running code, and whether each differs from a new one."""

    def newest_session(self) -> int: ...

    def same_session(self, one: Any, other: Any) -> bool: ...

    def held(self, owner: int | None = None) -> list[Permit]:
        """The connections of `owner`, or of the code that is running."""

    def identify(self, value: Any) -> object:
        """Plain values that identify a session, connection, engine or mapped object, or None."""

    def is_session(self, value: Any) -> bool: ...

    def reads_from(self, value: Any) -> float:
        """The earliest time at which a session may have read the rows that it holds."""

    def is_mapped(self, value: Any) -> bool: ...

    def has_changes(self, value: Any) -> bool:
        """Whether `value` is a session, connection or permit that has uncommitted writes."""


class Inputs:
    """Turns one call's inputs into text for its key."""

    def __init__(self, databases: Databases) -> None:
        self._databases = databases
        self.lent: dict[int, tuple[Any, object]] = {}
        """The caller's sessions, connections and rows by `id`, as identified before any load."""

    def text(self, value: Any) -> str:
        try:
            return text_of(value, self._simplify)
        except Exception:  # Reading a field may run the app's code.
            raise NotPlain from None

    def is_session(self, value: Any) -> bool:
        return self._databases.is_session(value)

    def sessions_in(self, value: Any) -> str:
        """The text of the sessions among the attributes of `value`."""
        return self.text(list(filter(self.is_session, getattr(value, "__dict__", {}).values())))

    def _simplify(self, value: Any) -> object:
        if id(value) in self.lent:
            return self.lent[id(value)][1]
        if (identity := self._databases.identify(value)) is not None:
            self.lent[id(value)] = value, identity
            return identity
        kind = type(value)
        if isinstance(value, BaseModel) and not value.__private_attributes__:
            return {**dict(value), **vars(value)}, value.model_fields_set
        if dataclasses.is_dataclass(kind):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
            return fields | getattr(value, "__dict__", {})
        if isinstance(value, type) and "<" not in value.__qualname__:
            return value.__module__, value.__qualname__
        if kind.__module__ == "starlette.authentication" and kind.__name__ in _USERS:
            return vars(value)
        raise NotPlain


class KeyBuilder:
    def __init__(self, databases: Databases, ignored: Iterable[str]) -> None:
        self.databases = databases
        self.ignored = frozenset(name.casefold() for name in ignored)
        self._names: dict[ContextVar[Any], str] = {current: ""}
        self.inherited = copy_context()
        """The context that every request starts with."""

    def ignores(self, name: str) -> bool:
        return name.casefold() in self.ignored or bool(TRACING.fullmatch(name))

    def any_variable(self, context: Context) -> bool:
        """A quick check for context variables that may belong in a key. False if none does."""
        return any(map(self._names.get, context, context))

    def surroundings(
        self, inputs: Inputs, context: Context, held: list[Permit]
    ) -> Iterator[tuple[str, str]]:
        """Yield a name and text for each context variable, scoped session and SQL setting."""
        for variable, value in context.items():
            if name := self._name_of(variable, value):
                try:
                    yield f"context:{name}", inputs.text(value)
                except NotPlain:
                    # A value that every request inherits cannot differ between callers.
                    if value is not self.inherited.get(variable, self):
                        raise unkeyable(f"context:{name}", value, NOT_IN_CONTEXT) from None
        for session, special in self.databases.scoped():
            try:
                text = inputs.text(session)
            except NotPlain:
                raise unkeyable("its scoped session", session, "Guard its engine") from None
            if special:
                yield "scoped session:", text
        for permit in held:
            if permit.settings:
                yield "connection:", repr(permit.settings)

    def variables(self) -> dict[str, object]:
        """The running code's context variables that results may depend on, by name."""
        items = copy_context().items()
        return {name: value for each, value in items if (name := self._name_of(each, value))}

    def caller(self) -> str | None:
        """The running code's context as text, or None if it cannot be part of a key."""
        try:
            return repr(sorted(self.surroundings(Inputs(self.databases), copy_context(), [])))
        except Uncacheable:
            return None

    def _name_of(self, variable: ContextVar[Any], value: object) -> str:
        """The variable's name in a key, or "" if results do not depend on it."""
        name = self._names.get(variable)
        if name is None:
            name = variable.name or "(unnamed)"
            room = len(self._names) < MOST_VARIABLES
            if self.ignores(name) or _of_library(variable, value, search=room):
                name = ""
            elif name in self._names.values():
                name = f"{name}#{id(variable)}"
            if room:
                self._names[variable] = name
        return name


def _of_library(variable: ContextVar[Any], value: object, *, search: bool) -> bool:
    """Whether `variable` belongs to one of `_LIBRARIES`.

    Its name may be one that an app would use too, so `search` looks among the libraries' globals.
    """
    kind = type(value)
    if _LIBRARIES.fullmatch(variable.name) or (
        kind.__name__ != "Decimal" and _LIBRARIES.fullmatch(f"{kind.__module__}.")
    ):
        return True
    modules = (
        each for name, each in sys.modules.copy().items() if _LIBRARIES.fullmatch(name + ".")
    )
    return search and any(x is variable for each in modules for x in list(vars(each).values()))


def check_tags(tags: Collection[str]) -> None:
    if len(tags) > MOST_TAGS:
        raise Uncacheable(f"it uses entries with over {MOST_TAGS} tags")


def unkeyable(name: str, value: object, way_out: str) -> Uncacheable:
    return Uncacheable(
        f"{name} is this {type(value).__name__}, which cannot be part of a key. {way_out}"
    )
