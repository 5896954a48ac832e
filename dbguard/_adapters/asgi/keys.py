"""The key of a `Public` page: its URL, and what its route has been seen to read of a request."""

import threading
from collections.abc import Iterator
from contextvars import Context, copy_context
from dataclasses import dataclass
from operator import itemgetter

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
Key = tuple[str, str, str, str, bytes | None, bytes, Pairs]
"""The route with its version; the scheme, root path, path, raw path and query; named inputs.

The first item keeps a replaced endpoint's pages out of this worker's answers. It is left out of the
key in Redis, where another version's page serves as a stale copy.
"""


@dataclass(slots=True, eq=False)
class Known:
    """What a route's pages have been found to depend on."""

    names: frozenset[bytes]
    headers: frozenset[bytes]
    credentials: frozenset[bytes]
    others: list[tuple[str, str]]
    more: bool
    """Whether a key takes more than the URL and these headers."""


class _Private(Exception):
    """The caller has sent a credential that the route reads."""


class Keys:
    def __init__(
        self, endpoint: Endpoint, vary: frozenset[bytes], source: Source, services: Services
    ) -> None:
        self._endpoint, self._source, self._services = endpoint, source, services
        self._builder, self._registries = services.keys, services.keys.databases.registries
        self._declared = (
            _ALWAYS | vary | {b"header:" + name for name in dependencies.declared_headers(endpoint)}
        )
        self._route_version = f"{source.lane.name} {source.version.decode()}"
        self._lock = threading.Lock()
        self.known = _known(self._declared, endpoint)

    def of(
        self, scope: Scope, held: list[Permit] | None, inputs: Inputs | None = None
    ) -> Key | None:
        """The request's key, or None if it must bypass the cache. `held` is None before routing."""
        known, pairs = self.known, []
        headers = known.headers
        for name, value in scope["headers"]:
            if name in headers:
                pairs.append((name, value))
        if len(pairs) > 1:
            pairs.sort(key=_name)
        context = copy_context()
        if (
            known.more
            or held
            or self._registries
            or (context and self._builder.any_variable(context))
        ):
            if not known.credentials.isdisjoint(map(_name, pairs)):
                return None
            if (others := self._others(known, scope, context, held or [], inputs)) is None:
                return None
            pairs += others
        return (
            self._route_version,
            scope.get("scheme", "http"),
            scope.get("root_path", "") if held is None else outer_root(scope, self._endpoint.depth),
            scope["path"],
            scope.get("raw_path"),
            scope.get("query_string", b""),
            tuple(pairs),
        )

    def learn(self, names: frozenset[bytes]) -> None:
        """Add inputs to the route's keys. Call this before serving a page that depends on them."""
        with self._lock:
            if not names <= self.known.names:
                if len((names := names | self.known.names) - self._declared) > MOST_VARY:
                    raise Uncacheable(f"it depends on over {MOST_VARY} inputs")
                self.known = _known(names, self._endpoint)

    def _others(
        self,
        known: Known,
        scope: Scope,
        context: Context,
        held: list[Permit],
        inputs: Inputs | None,
    ) -> list[tuple[bytes, bytes]] | None:
        databases = self._builder.databases
        inputs = inputs or Inputs(databases)
        try:
            found = sorted(self._other_inputs(known, scope, context, held, inputs))
        except _Private:
            return None
        except Uncacheable as reason:
            self._source.report(reason)
            return None
        if any(map(databases.has_changes, (*held, *(x for x, _ in inputs.lent.values())))):
            return None
        return [(_bytes(name), _bytes(text)) for name, text in found]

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


def _known(names: frozenset[bytes], endpoint: Endpoint) -> Known:
    """Sort inputs by kind. A bare name is a header in `Vary`; `kind:name` is one that was read."""
    parts = sorted(
        name.decode(errors="surrogatepass").partition(":") for name in names if b":" in name
    )
    read = {name.encode("latin-1", "replace") for kind, _, name in parts if kind == "header"}
    headers = frozenset(read | {name for name in names if b":" not in name})
    credentials = frozenset(x for x in read if dependencies.is_credential(x.decode("latin-1")))
    others = [(kind, name) for kind, _, name in parts if kind != "header"]
    more = bool(credentials or others or not endpoint.by_path)
    return Known(names, headers, credentials, others, more)
