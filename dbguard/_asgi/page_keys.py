"""The key of a `Public` page: its URL, the headers and cookies that it declares, and `per=`."""

from operator import itemgetter

from starlette.requests import HTTPConnection
from starlette.types import Scope

from dbguard._asgi.inputs import Inputs
from dbguard._asgi.page import MOST_VARY
from dbguard._asgi.route import Route
from dbguard._cache.keys import Databases, KeyWriter, Uncacheable
from dbguard._cache.source import Source
from dbguard._core.settings import Per

BODY = (b"content-length", b"transfer-encoding")
_ALWAYS = frozenset({b"host", b"x-forwarded-host", b"range", *BODY})
_name = itemgetter(0)

Key = tuple[str, str, str, str, bytes | None, bytes, tuple[tuple[bytes, bytes], ...]]
"""The route with its version; the scheme, root path, path, raw path and query; named inputs.

The first item keeps a replaced endpoint's pages out of this worker's answers. It is left out of the
key in Redis, where another version's page serves as a stale copy.
"""


class Keys:
    def __init__(
        self,
        route: Route,
        inputs: Inputs,
        vary: frozenset[bytes],
        per: Per | None,
        source: Source,
        databases: Databases,
    ) -> None:
        self._route, self._per, self._source, self._databases = route, per, source, databases
        self.headers = _ALWAYS | vary | inputs.headers
        """The headers in the key. Those that a response names in its `Vary` are added."""
        self._most_headers = len(self.headers) + MOST_VARY
        self._cookies = inputs.cookies
        self.unsettled = False
        """The route's own code has been seen to change what `per=` returns, so no key is safe."""
        self._more = bool(per or self._cookies or route.number is not None)
        self._route_version = f"{source.lane.name} {source.version.decode()}"

    def of(self, scope: Scope, routed: bool = True) -> Key | None:
        """The request's key, or None if it must bypass the cache."""
        headers, pairs = self.headers, []
        for name, value in scope["headers"]:
            if name in headers:
                pairs.append((name, value))
        if len(pairs) > 1:
            pairs.sort(key=_name)
        if self._more:
            try:
                pairs += self._other_inputs(scope)
            except Uncacheable as reason:
                self._source.report(reason)
                return None
        return (
            self._route_version,
            scope.get("scheme", "http"),
            self._route.endpoint.outer_root(scope) if routed else scope.get("root_path", ""),
            scope["path"],
            scope.get("raw_path"),
            scope.get("query_string", b""),
            tuple(pairs),
        )

    def add_headers(self, vary: frozenset[bytes]) -> None:
        """Add headers to the route's keys. Call this before serving a page that varies by them."""
        if not vary <= self.headers:
            if len(self.headers | vary) > self._most_headers:
                raise Uncacheable(f"it varies by over {MOST_VARY} headers")
            self.headers |= vary

    def _other_inputs(self, scope: Scope) -> list[tuple[bytes, bytes]]:
        if self.unsettled:
            raise Uncacheable(
                "its dependencies or endpoint change what its per= returns. A hit skips those, so "
                "choose the tenant in middleware, or declare the header that names it"
            )
        sent = HTTPConnection(scope).cookies if self._cookies else {}
        found = [(f"cookie:{name}", repr(sent[name])) for name in self._cookies if name in sent]
        if self._route.number is not None:
            found.append(("endpoint:", str(self._route.number)))
        if self._per is not None:
            found.append(("per:", KeyWriter(self._databases).owner(self._per)))
        return [(name.encode(), text.encode(errors="surrogatepass")) for name, text in found]
