"""The scope of a page's load, which notes what the handler reads of its caller."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from starlette.requests import cookie_parser
from starlette.types import Scope

from dbguard._adapters.asgi import frameworks
from dbguard._adapters.asgi.page import MOST_VARY
from dbguard._adapters.asgi.services import REQUEST
from dbguard._cache.variables import TRACING

_SAME_FOR_ALL = frozenset(
    {"type", "http_version", "scheme", "server", "root_path", "app_root_path", "path", "raw_path"}
    | {"query_string", "app", "router", "route", "endpoint", "path_params"}
)
# The cache answers these itself, so a load does not get them and does not depend on them.
_FOR_THE_CACHE = frozenset(
    {b"if-none-match", b"if-modified-since", b"cache-control", b"pragma", b"content-length"}
)


def sources(scope: Scope, kind: str) -> Mapping[str, Any]:
    """What a caller has of a kind of input other than headers."""
    if kind == "cookie":
        lines = (value.decode("latin-1") for name, value in scope["headers"] if name == b"cookie")
        return cookie_parser("; ".join(lines))
    if kind == "state":
        return scope.get("state") or {}
    client = scope.get("client")  # Its port is new with each connection.
    return {**scope, "client": client and (client[0], 0), REQUEST: None}


class Reads:
    """A load gets only the headers that are in its key, so no other can leak through it.

    It gets any cookie, state or other part of the scope that it asks for by name. If that was not
    in its key, its page is thrown away.
    """

    def __init__(self, caller: Scope, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.names: set[bytes] = set()
        """Such as `header:accept` or `cookie:currency`."""
        self.everything = ""
        """A kind of input that it went through, rather than ask for by name."""
        self.scope = _Watched(self, "scope", sources(caller, "scope"))
        self.scope.update({key: caller[key] for key in _SAME_FOR_ALL if key in caller})
        self.scope.update(
            frameworks.own_keys(caller),
            asgi={"version": "3.0", "spec_version": "2.3"},
            method="GET",
            extensions={},
            headers=[(_HeaderName(name, self), value) for name, value in headers],
            state=_Watched(self, "state", sources(caller, "state")),
        )
        self.scope[frameworks.COOKIES] = _Watched(self, "cookie", sources(caller, "cookie"))

    def note(self, kind: str, name: object) -> None:
        if not isinstance(name, str) or len(self.names) > MOST_VARY:
            self.everything = kind
        elif kind != "scope" or not (
            name in _SAME_FOR_ALL or name.startswith((*frameworks.SCOPE_KEYS, REQUEST))
        ):
            self.names.add(f"{kind}:{name}".encode(errors="surrogatepass"))

    def note_all(self, kind: str) -> None:
        if kind != "scope" and not frameworks.reads_parameters(sys._getframe(2)):
            self.everything = kind


class _HeaderName(bytes):
    """Looking a header up compares the wanted name with each one that is there."""

    _reads: Reads

    def __new__(cls, name: bytes, reads: Reads) -> "_HeaderName":
        self = super().__new__(cls, name)
        self._reads = reads
        return self

    def __eq__(self, wanted: object) -> bool:
        if (
            type(wanted) is bytes
            and wanted not in _FOR_THE_CACHE
            and not TRACING.fullmatch(name := wanted.decode("latin-1"))
        ):
            self._reads.note("header", name)
        return bytes.__eq__(self, wanted)

    def __ne__(self, wanted: object) -> bool:
        return not self == wanted

    def __hash__(self) -> int:
        self._reads.note_all("header")
        return bytes.__hash__(self)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_"):  # Such as `decode`.
            self._reads.note_all("header")
        return super().__getattribute__(name)


class _Watched(dict[Any, Any]):
    """Holds what the load has put there. All else is looked up in `source`, and noted."""

    def __init__(self, reads: Reads, kind: str, source: Mapping[str, Any]) -> None:
        self._reads, self._kind, self._source = reads, kind, source

    def __missing__(self, key: Any) -> Any:
        self._reads.note(self._kind, key)
        return self._source[key]

    def __contains__(self, key: Any) -> bool:
        return self.get(key, self) is not self

    def get(self, key: Any, default: Any = None, /) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else super().setdefault(key, default)


def _noting_all(name: str) -> Any:
    def method(self: _Watched, *args: Any) -> Any:
        self._reads.note_all(self._kind)
        return getattr(dict, name)(self, *args)

    return method


for _name in ("__iter__", "__len__", "__eq__", "keys", "values", "items", "copy", "pop"):
    setattr(_Watched, _name, _noting_all(_name))
