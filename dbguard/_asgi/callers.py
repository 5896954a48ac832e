"""Identifies a request's caller and what it asks for, as numbers that reveal neither."""

import contextlib
import functools
import inspect
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import HTTPConnection, Request, cookie_parser
from starlette.types import Scope

from dbguard._core.context import BodyField
from dbguard._core.log import LogOnce

MOST_KEYS = 8
"""How many parts of a request the gate is told of. Each costs a little on every tick."""
SHORTEST_SECRET = 8
"""The fewest characters for which a partial match with a credential counts in `is_secret`."""
MOST_KNOWN = 20_000
"""For how many credentials a worker remembers the name, which takes a few megabytes."""
_KEY_HEADER = re.compile(rb"api.?key|(?:auth|access).?token")
_CREDENTIAL = re.compile(
    r"auth|token|api.?key|(^|[-_.])(key|sid|cookie)$|secret|sess|jwt|passw|credential|signature|login",
    re.IGNORECASE,
)
"""Names under which callers usually prove who they are. A wrong match changes no answer."""


class Callers:
    """Wraps `Guard(caller=)`, the app's own function for naming a request's caller."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"caller must be a plain `def` function of the request, not {function!r}"
            )
        self._function = function
        self._log = LogOnce("Guard(caller=)")

    def of(self, scope: Scope) -> str | None:
        """The app's name for the caller, or None if `default_caller` is to decide."""
        try:
            name = self._function((Request if scope["type"] == "http" else HTTPConnection)(scope))
            return None if name is None else str(name)
        except Exception as error:
            self._log.problem("it failed, so the default is used", error)
            return None


class KnownCallers:
    """The names that `guard.set_caller` has given to credentials, which are kept only as hashes."""

    def __init__(self) -> None:
        self._names: OrderedDict[int, str | None] = OrderedDict()
        """None for a credential that several callers share. The least recently named go first."""

    def of(self, scope: Scope) -> str | None:
        return self._names.get(hash(default_caller(scope))) if self._names else None

    def learn(self, scope: Scope, name: str) -> None:
        if (caller := default_caller(scope))[1]:  # An address may be that of a proxy.
            key = hash(caller)
            self._names[key] = name if self._names.pop(key, name) == name else None
            if len(self._names) > MOST_KNOWN:
                self._names.popitem(last=False)


def default_caller(scope: Scope) -> tuple[str, bool]:
    """Who a request is from, and whether that name is a credential.

    The name is its `Authorization` header, else its API key, its session cookies or its address.
    """
    key = cookies = b""
    for name, value in scope["headers"]:
        if name == b"authorization" and value:
            return value.decode("latin-1"), True
        if name == b"cookie":
            cookies += b";" + value
        elif _holds_key(name):
            key = key or value
    if key:
        return key.decode("latin-1"), True
    if cookies:
        pairs = sorted(cookie_parser(cookies.decode("latin-1")).items())
        if session := [value for name, value in pairs if _CREDENTIAL.search(name)]:
            return repr(session), True
    return str(client[0]) if (client := scope.get("client")) else "", False


def is_secret(given: str, scope: Scope) -> bool:
    """Whether the app's name for a caller is, or holds, one of the request's credentials."""
    pairs = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]]
    cookies = [x for name, value in pairs if name == "cookie" for x in cookie_parser(value).items()]
    pairs = [pair for pair in pairs if pair[0] != "cookie"] + cookies
    pairs += parse_qsl(scope.get("query_string", b"").decode("latin-1"))
    values = [
        value.rpartition(" ")[2] for name, value in pairs if value and _CREDENTIAL.search(name)
    ]
    return any(
        given == value
        or (len(value) >= SHORTEST_SECRET and value in given)
        or (len(given) >= SHORTEST_SECRET and given in value)
        for value in values
    )


def keys_of(scope: Scope, body: bytes) -> tuple[int, ...]:
    """Negative numbers for the request's path, and the fields of its query and of a JSON `body`."""
    query = scope.get("query_string", b"")
    keys: list[object] = [scope["path"]] if scope.get("path_params") else []
    if query:
        keys += query.split(b"&", MOST_KEYS)
    numbers = [-abs(hash(key)) - 1 for key in keys[:MOST_KEYS]]
    if body and (room := MOST_KEYS - len(numbers)):
        with contextlib.suppress(ValueError, RecursionError):  # The app will say what is wrong.
            if isinstance(fields := json.loads(body), dict):
                first = islice(fields.items(), room)
                numbers += [BodyField(-abs(hash((k, repr(v)))) - 1) for k, v in first]
    return tuple(numbers)


@functools.lru_cache(256)
def _holds_key(name: bytes) -> bool:
    return _KEY_HEADER.search(name) is not None


def number_of(caller: str) -> int | None:
    """A positive number for `caller`, or None if the caller is unknown."""
    return hash(caller) % 2**56 + 1 if caller else None
