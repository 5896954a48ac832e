"""Finds a request's route in about the same time, however many routes there are."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, Generic, TypeVar

from starlette.convertors import Convertor
from starlette.routing import Match, compile_path
from starlette.types import Scope

from dbguard._asgi.discovery import Endpoint

T = TypeVar("T")

REMEMBERED = 5000
"""The most paths whose route is remembered. Then the memory starts afresh."""
LONGEST_REMEMBERED = 200
"""Characters. A longer path is not remembered."""

# Any other convertor, `path` or a custom one, may match slashes.
_ONE_SEGMENT = re.compile(r"(?:[^{]|\{\w+(?::(?:str|int|float|uuid))?\})*")
_PLAIN = re.compile(r"(?:/(?:[^{/]+|\{\w+(?::str)?\}))+")
_PARAMETER = re.compile(r"\{(\w+)(?=[:}])")

Getter = Callable[[Sequence[str]], object]


def route_path(scope: Scope) -> str:
    """The path below `root_path`, which servers may or may not have left in front of it."""
    path: str = scope["path"]
    root = scope.get("root_path")
    if root and path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
        return path[len(root) :]
    return path


def outer_root(scope: Scope, depth: int) -> str:
    """The root path as it was before mounts added `depth` segments to it."""
    root: str = scope.get("root_path", "")
    return root.rsplit("/", depth)[0]


class Matcher:
    """One route's template, compiled when that is first needed."""

    def __init__(self, found: Endpoint) -> None:
        rest = "" if found.methods and not found.opaque else "/{path:path}"
        self.template = _unique_names(found.template + rest)
        self.host = found.host
        self.plain = bool(_PLAIN.fullmatch(self.template))
        """True if comparing a path's literal segments is enough, unless one segment is empty."""

    @cached_property
    def _compiled(self) -> tuple[re.Pattern[str], str, dict[str, Convertor[Any]]]:
        return compile_path(self.template)

    def matches(self, path: str) -> re.Match[str] | None:
        return self._compiled[0].match(path)

    def parameters(self, scope: Scope) -> dict[str, Any]:
        """The path parameters that the router will find in a scope that it has yet to see."""
        match, convertors = self.matches(route_path(scope)), self._compiled[2]
        return {name: convertors[name].convert(match[name]) for name in convertors} if match else {}


def _unique_names(template: str) -> str:
    """Rename repeated parameters. A mount and its route may share a name, but a regex may not."""

    def rename(match: re.Match[str]) -> str:
        repeats = _PARAMETER.findall(template, match.end()).count(match[1])
        return "{" + match[1] + "_" * repeats

    return _PARAMETER.sub(rename, template)


class Index(Generic[T]):
    """Templates grouped by shape: their number of segments, and which of those are literal.

    A path is looked up once per shape, by the segments that are literal in that shape, and the
    few templates found are then tried in the app's order. Apps have few shapes.
    """

    def __init__(self, entries: Iterable[tuple[Matcher, dict[str, T] | None]]) -> None:
        """Each entry maps methods to values, or has None to end the search as a mount does."""
        shapes: dict[tuple[int, bool, tuple[int, ...]], dict[object, list[int]]] = {}
        self._entries = list(entries)
        for order, (matcher, _) in enumerate(self._entries):
            segments = matcher.template.split("/")
            spans = [i for i, part in enumerate(segments) if not _ONE_SEGMENT.fullmatch(part)]
            known = segments[: spans[0]] if spans else segments
            literal = tuple(i for i, part in enumerate(known) if "{" not in part)
            shape = shapes.setdefault((len(known), bool(spans), literal), {})
            shape.setdefault(itemgetter(*literal)(segments), []).append(order)
        self._by_length: list[list[tuple[Getter, dict[object, list[int]]]]] = [
            [
                (itemgetter(*literal), orders)
                for (known, spans, literal), orders in shapes.items()
                if (length > known if spans else length == known)
            ]
            for length in range(max((known for known, _, _ in shapes), default=0) + 2)
        ]
        self._lengths = len(self._by_length)
        self._by_path = not any(matcher.host for matcher, _ in self._entries)
        self._known: dict[tuple[str, str], T] = {}
        """The values of recent methods and paths, since most requests repeat one."""

    def find(self, method: str, scope: Scope) -> T | None:
        key = method, route_path(scope) if scope.get("root_path") else scope["path"]
        if (value := self._known.get(key)) is not None:
            return value
        value = self._search(method, path := key[1], scope)
        if value is None:
            return self._search("GET", path, scope) if method == "HEAD" else None
        if self._by_path and len(path) <= LONGEST_REMEMBERED:
            if len(self._known) >= REMEMBERED:
                self._known.clear()
            self._known[key] = value
        return value

    def _search(self, method: str, path: str, scope: Scope) -> T | None:
        segments = path.split("/")
        length, orders = len(segments), None
        for getter, shape in self._by_length[length if length < self._lengths else -1]:
            if (found := shape.get(getter(segments))) is not None:
                orders = found if orders is None else sorted(orders + found)
        for order in orders or ():
            matcher, methods = self._entries[order]
            if (
                (methods is None or method in methods)
                and ((matcher.plain and segments.count("") == 1) or matcher.matches(path))
                and (matcher.host is None or matcher.host.matches(scope)[0] is Match.FULL)
            ):
                return None if methods is None else methods[method]
        return None
