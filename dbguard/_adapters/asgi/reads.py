"""The scope of a page's load, which notes what the handler reads of its caller."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from starlette.requests import cookie_parser
from starlette.types import Scope

from dbguard._adapters.asgi import frameworks
from dbguard._adapters.asgi.services import REQUEST
from dbguard._cache.keys import TRACING, Uncacheable

Note = Callable[[str, object], None]

_SAME_FOR_ALL = frozenset(
    {"type", "http_version", "scheme", "server", "root_path", "app_root_path", "path", "raw_path"}
    | {"query_string", "app", "router", "route", "endpoint", "path_params"}
)
# The cache answers these itself, so a load does not get them and does not depend on them.
_FOR_THE_CACHE = frozenset({b"if-none-match", b"if-modified-since", b"cache-control", b"pragma"})


def sources(scope: Scope, kind: str) -> Mapping[str, Any]:
    """The request's inputs of one kind: its cookies, its state or its scope."""
    if kind == "cookie":
        lines = (value.decode("latin-1") for name, value in scope["headers"] if name == b"cookie")
        return cookie_parser("; ".join(lines))
    if kind == "state":
        return scope.get("state") or {}
    client = scope.get("client")  # The client's port is left out, as it keeps changing.
    return {**scope, "client": client and (client[0], 0), REQUEST: None}


class Reads:
    """Builds a load's scope. It has only the headers in the key, so no other can affect the page.

    The load gets any cookie, state or other part of the scope that it asks for by name, unless
    `before_reading` raises.
    """

    def __init__(
        self,
        caller: Scope,
        headers: Iterable[tuple[bytes, bytes]],
        before_reading: Callable[[bytes], None],
    ) -> None:
        self.names: set[bytes] = set()
        """The inputs that the load has read, such as `header:accept` or `cookie:currency`."""
        self.stopped: Exception | None = None
        self._before_reading = before_reading
        self.state = _Watched(self.note, "state", sources(caller, "state"))
        self.scope = _Watched(self.note, "scope", sources(caller, "scope"))
        self.scope.update({key: caller[key] for key in _SAME_FOR_ALL if key in caller})
        self.scope.update(
            frameworks.own_keys(caller),
            asgi={"version": "3.0", "spec_version": "2.3"},
            method="GET",
            extensions={},
            headers=[(_HeaderName(name, self.note), value) for name, value in headers],
            state=self.state,
        )
        self.scope[frameworks.COOKIES] = _Watched(self.note, "cookie", sources(caller, "cookie"))

    def note(self, kind: str, name: object) -> None:
        """Record that an input is read. `name` is None if the handler iterates over all of them."""
        if kind == "scope" and str(name).startswith((*frameworks.SCOPE_KEYS, REQUEST)):
            return
        try:
            if not isinstance(name, str):
                raise Uncacheable(f"it goes through every {kind} entry. Ask for each by name")
            if (
                named := f"{kind}:{name}".encode(errors="surrogatepass")
            ) not in self.names and not (kind == "scope" and name in _SAME_FOR_ALL):
                self._before_reading(named)
                self.names.add(named)
        except Exception as error:
            self.stopped = self.stopped or error
            raise


def watching(scope: Scope, note: Note) -> None:
    """Call `note` for each header and cookie that is read from `scope`, without hiding any."""
    cookies = sources(scope, "cookie")
    scope[frameworks.COOKIES] = _Watched(note, "cookie", cookies, cookies)
    scope["headers"] = [(_HeaderName(name, note), value) for name, value in scope["headers"]]


def _note_all(note: Note, kind: str) -> None:
    if not frameworks.is_reading(sys._getframe(2)):
        note(kind, None)


class _HeaderName(bytes):
    """A header name that notes look-ups, which compare the wanted name with each name present."""

    _note: Note

    def __new__(cls, name: bytes, note: Note) -> "_HeaderName":
        self = super().__new__(cls, name)
        self._note = note
        return self

    def __eq__(self, wanted: object) -> bool:
        if (
            type(wanted) is bytes
            and wanted not in _FOR_THE_CACHE
            and not TRACING.fullmatch(name := wanted.decode("latin-1"))
        ):
            self._note("header", name)
        return bytes.__eq__(self, wanted)

    def __ne__(self, wanted: object) -> bool:
        return not self == wanted

    def __hash__(self) -> int:
        _note_all(self._note, "header")
        return bytes.__hash__(self)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_"):  # Such as `decode`.
            _note_all(self._note, "header")
        return super().__getattribute__(name)


class _Watched(dict[Any, Any]):
    """A dict of what the load has set. Any other key is noted, and looked up in `source`."""

    def __init__(
        self,
        note: Note,
        kind: str,
        source: Mapping[str, Any],
        whole: Mapping[str, Any] | None = None,
    ) -> None:
        self._whole = whole
        self._note, self._kind, self._source = note, kind, source

    def __missing__(self, key: Any) -> Any:
        self._note(self._kind, key)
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
        if name != "__len__" or self._kind != "scope":
            _note_all(self._note, self._kind)
        return getattr(dict, name)(self if self._whole is None else self._whole, *args)

    return method


for _name in ("__iter__", "__len__", "__eq__", "keys", "values", "items", "copy", "pop"):
    setattr(_Watched, _name, _noting_all(_name))
