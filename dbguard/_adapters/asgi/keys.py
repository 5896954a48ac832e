"""The key of a `Public` page: whatever its load could see that differs between callers."""

import dataclasses
import threading
from collections.abc import Iterator
from contextvars import Context, copy_context
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from pydantic import BaseModel
from starlette.authentication import AuthCredentials, SimpleUser, UnauthenticatedUser
from starlette.types import Scope

from dbguard._adapters.asgi import dependencies
from dbguard._adapters.asgi.index import outer_root
from dbguard._adapters.asgi.page import MOST_VARY
from dbguard._adapters.asgi.reads import sources
from dbguard._adapters.asgi.route import Route
from dbguard._adapters.asgi.services import Services
from dbguard._adapters.sqlalchemy import sessions
from dbguard._cache.values import NotPlain, text_of

NEW_VALUES = 100
"""In as many loads running. Such an input is reported, since it probably differs each time."""
_ALWAYS = frozenset({b"host", b"x-forwarded-host"})
_WAY_OUT = "If pages do not depend on it, name it in Guard(ignore_context=)"
_name = itemgetter(0)

Pairs = tuple[tuple[bytes, bytes], ...]
Key = tuple[str, str, str, bytes | None, bytes, Pairs]
"""The scheme, root path, path, raw path and query, and then headers and other inputs by name."""


class Unshareable(Exception):
    """Says why a page may not be stored."""


class _Private(Exception):
    """This caller's page is not to be shared."""


class Known(NamedTuple):
    """What a route's pages have been found to depend on."""

    names: frozenset[bytes]
    headers: frozenset[bytes]
    credentials: frozenset[bytes]
    others: list[tuple[str, str]]


class Keys:
    def __init__(self, route: Route, vary: frozenset[bytes], services: Services) -> None:
        self._log, self._services, self._variables = route.log, services, services.variables
        self._endpoint = route.endpoint
        declared = dependencies.declared_headers(route.endpoint)
        self._declared = _ALWAYS | vary | {b"header:" + name for name in declared}
        self._lock = threading.Lock()
        self._new_values: dict[bytes, set[bytes]] = {}
        self.known = _known(self._declared)
        self.borrows = False
        """Its loads use a session of their caller's, and so must end before that caller does."""

    def of(self, scope: Scope, routed: bool = True, used: bool = False) -> Key | None:
        """None if the caller must bypass the cache. With `used`, a load has had its sessions."""
        _, headers, credentials, others = known = self.known
        pairs = []
        for name, value in scope["headers"]:
            if name in headers:
                pairs.append((name, value))
        if len(pairs) > 1:
            pairs.sort(key=_name)
        if (context := copy_context()) or credentials or others:
            try:
                if not credentials.isdisjoint(map(_name, pairs)):
                    return None
                pairs += sorted(self._other_inputs(known, scope, context, used))
            except _Private:
                return None
        root = outer_root(scope, self._endpoint.depth) if routed else scope.get("root_path", "")
        query = scope.get("query_string", b"")
        return (
            scope.get("scheme", "http"),
            root,
            scope["path"],
            scope.get("raw_path"),
            query,
            tuple(pairs),
        )

    def learn(self, names: frozenset[bytes]) -> None:
        """What a page depends on joins the key here, before anyone could be given the page."""
        with self._lock:
            if not names <= self.known.names:
                if len((names := names | self.known.names) - self._declared) > MOST_VARY:
                    raise Unshareable(f"it depends on over {MOST_VARY} inputs")
                self.known = _known(names)

    def note_load(self, key: Key) -> None:
        for name, value in key[-1]:
            if name.startswith((b"context:", b"state:")):
                values = self._new_values.setdefault(name, set())
                if value in values or len(values) >= NEW_VALUES:
                    if value not in values:
                        self._log.problem(
                            f"{name.decode()} was new in each of {NEW_VALUES} loads. {_WAY_OUT}"
                        )
                    values.clear()
                values.add(value)

    def _other_inputs(
        self, known: Known, scope: Scope, context: Context, used: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        variables = self._variables
        if not self._endpoint.by_path:
            yield b"endpoint:", getattr(self._endpoint.endpoint, "__qualname__", "").encode()
        for variable, value in context.items():
            if name := variables.name_of(variable, value):
                common = value is variables.inherited.get(variable, self)
                yield from self._pair("context", name, value, used, common=common)
        for kind, name in known.others:
            value = sources(scope, kind).get(name, self)
            if value is self or (kind == "state" and value is self._services.state.get(name, self)):
                continue
            if kind == "cookie" and dependencies.is_credential(name):
                raise _Private
            if kind == "cookie" or not variables.ignores(name):
                yield from self._pair(kind, name, value, used, common=False)

    def _pair(
        self, kind: str, name: str, value: object, used: bool, *, common: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        try:
            text = text_of(value, partial(self._simplify, used))
        except NotPlain:
            if common:  # Every request has this very object.
                return
            self._log.problem(
                f"it is not cached where {kind}:{name} is this {type(value).__name__}, which "
                f"cannot be part of a key. {_WAY_OUT}"
            )
            raise _Private from None
        yield f"{kind}:{name}".encode(errors="surrogatepass"), text.encode(errors="surrogatepass")

    def _simplify(self, used: bool, value: Any) -> object:
        if (session := sessions.session_of(value)) is not None:
            self.borrows = True
            # Once it has begun, middleware may have set anything on it.
            if (used or not session.in_transaction()) and (
                identity := sessions.identity_of(session)
            ):
                return identity
        elif isinstance(value, BaseModel) and not value.__private_attributes__:
            return {**dict(value), **vars(value)}
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)} | getattr(
                value, "__dict__", {}
            )
        elif type(value) in (AuthCredentials, SimpleUser, UnauthenticatedUser):
            return vars(value)
        raise NotPlain


def _known(names: frozenset[bytes]) -> Known:
    """A bare name is that of a header in `Vary`. The others are of what a handler has read."""
    parts = sorted(
        name.decode(errors="surrogatepass").partition(":") for name in names if b":" in name
    )
    read = {name.encode("latin-1", "replace") for kind, _, name in parts if kind == "header"}
    return Known(
        names,
        frozenset(read | {name for name in names if b":" not in name}),
        frozenset(name for name in read if dependencies.is_credential(name.decode("latin-1"))),
        [(kind, name) for kind, _, name in parts if kind != "header"],
    )
