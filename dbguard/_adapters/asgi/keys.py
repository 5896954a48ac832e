"""The key of a `Public` page: its URL, and what its route has been seen to read of a request."""

import threading
from collections.abc import Iterator
from contextvars import Context, copy_context
from operator import itemgetter
from typing import NamedTuple

from starlette.types import Scope

from dbguard._adapters.asgi import dependencies
from dbguard._adapters.asgi.discovery import Endpoint
from dbguard._adapters.asgi.index import outer_root
from dbguard._adapters.asgi.page import MOST_VARY
from dbguard._adapters.asgi.reads import sources
from dbguard._adapters.asgi.services import Services
from dbguard._admission.lane import Permit
from dbguard._cache.keys import NOT_IN_CONTEXT, Inputs, Uncacheable, unkeyable
from dbguard._cache.source import Source
from dbguard._core.values import NotPlain

BODY = (b"content-length", b"transfer-encoding")
_ALWAYS = frozenset({b"host", b"x-forwarded-host", *BODY})
_name = itemgetter(0)

Pairs = tuple[tuple[bytes, bytes], ...]
Key = tuple[str, str, str, bytes | None, bytes, Pairs]
"""The scheme, root path, path, raw path and query, and then headers and other inputs by name."""


class Known(NamedTuple):
    """What a route's pages have been found to depend on."""

    names: frozenset[bytes]
    headers: frozenset[bytes]
    credentials: frozenset[bytes]
    others: list[tuple[str, str]]


class _Private(Exception):
    """The caller has sent a credential that the route reads."""


class Keys:
    def __init__(
        self, endpoint: Endpoint, vary: frozenset[bytes], source: Source, services: Services
    ) -> None:
        self._endpoint, self._source, self._services, self._builder = (
            endpoint,
            source,
            services,
            services.keys,
        )
        self._declared = (
            _ALWAYS | vary | {b"header:" + name for name in dependencies.declared_headers(endpoint)}
        )
        self._lock = threading.Lock()
        self.known = _known(self._declared)

    def of(
        self, scope: Scope, held: list[Permit] | None, inputs: Inputs | None = None
    ) -> Key | None:
        """None if the caller must bypass the cache. `held` is None before the scope is routed."""
        _, headers, credentials, others = known = self.known
        pairs = []
        for name, value in scope["headers"]:
            if name in headers:
                pairs.append((name, value))
        if len(pairs) > 1:
            pairs.sort(key=_name)
        context = copy_context()
        if (
            (context and self._builder.any_variable(context))
            or credentials
            or others
            or held
            or self._builder.databases.registries
            or not self._endpoint.by_path
        ):
            inputs = inputs or Inputs(self._builder.databases)
            try:
                if not credentials.isdisjoint(map(_name, pairs)):
                    return None
                found = sorted(self._other_inputs(known, scope, context, held or [], inputs))
            except _Private:
                return None
            except Uncacheable as reason:
                self._source.report(reason)
                return None
            if any(
                map(
                    self._builder.databases.has_changes,
                    (*(held or ()), *(x for x, _ in inputs.lent.values())),
                )
            ):
                return None
            pairs += [(_bytes(name), _bytes(text)) for name, text in found]
        root = (
            scope.get("root_path", "") if held is None else outer_root(scope, self._endpoint.depth)
        )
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
                    raise Uncacheable(f"it depends on over {MOST_VARY} inputs")
                self.known = _known(names)

    def _other_inputs(
        self, known: Known, scope: Scope, context: Context, held: list[Permit], inputs: Inputs
    ) -> Iterator[tuple[str, str]]:
        if not self._endpoint.by_path:
            yield "endpoint:", str(self._endpoint.number)
        for session in (permit.session() for permit in held if permit.session):
            try:
                yield "session:", inputs.text(session)
            except NotPlain:
                raise unkeyable("a session of middleware's", session, "Close it sooner") from None
        yield from self._builder.surroundings(inputs, context, held)
        for kind, name in known.others:
            value = sources(scope, kind).get(name, self)
            if value is self or (kind == "state" and value is self._services.state.get(name, self)):
                continue
            if (
                dependencies.is_credential(name)
                if kind == "cookie"
                else (kind, name) == ("scope", "session") and value
            ):
                raise _Private
            if kind == "cookie" or not self._builder.ignores(name):
                try:
                    yield f"{kind}:{name}", inputs.text(value)
                except NotPlain:
                    raise unkeyable(f"{kind}:{name}", value, NOT_IN_CONTEXT) from None


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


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
