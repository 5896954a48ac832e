"""Who a request is from, and what it asks for, as numbers that give neither away."""

import functools
import hashlib
import inspect
import re
import secrets
from collections.abc import Callable
from typing import Any

from starlette.requests import HTTPConnection, Request, cookie_parser
from starlette.types import Scope

from dbguard._adapters.asgi.dependencies import is_credential
from dbguard._core.log import LogOnce

_SECRET = secrets.token_bytes(32)
_KEY_HEADER = re.compile(rb"api.?key|(?:auth|access).?token")


class Callers:
    """The app's own function for naming them."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"caller must be a plain `def` function of the request, not {function!r}"
            )
        self._function = function
        self._log = LogOnce("Guard(caller=)")

    def of(self, scope: Scope) -> int | None:
        """None leaves it to `default_caller`."""
        try:
            name = self._function((Request if scope["type"] == "http" else HTTPConnection)(scope))
            return None if name is None else _number(str(name).encode(errors="replace"))
        except Exception as error:
            self._log.problem("it failed, so the default is used", error)
            return None


def default_caller(scope: Scope) -> int:
    """By its `Authorization` header, else its API key, its session cookies or its address."""
    key, cookies = b"", list[tuple[str, str]]()
    for watched, value in scope["headers"]:
        name = watched[:]  # Comparing the name itself could count as the app's reading it.
        if name == b"authorization" and value:
            return _number(value)
        if name == b"cookie":
            cookies += cookie_parser(value.decode("latin-1")).items()
        elif _holds_key(name):
            key = key or value
    session = [value for name, value in sorted(cookies) if is_credential(name)]
    who = session or (scope.get("client") or ())[:1]
    return _number(key or repr(who).encode()) if key or who else 0


def url_of(scope: Scope) -> int:
    """0 if its route has no other."""
    query = scope.get("query_string", b"")
    return -abs(hash((scope["path"], query))) if query or scope.get("path_params") else 0


@functools.lru_cache(256)
def _holds_key(name: bytes) -> bool:
    return _KEY_HEADER.search(name) is not None


def _number(name: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(name, digest_size=7, key=_SECRET).digest()) + 1
