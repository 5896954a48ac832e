"""A stored response, and which responses may become one."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from pydantic_core import from_json

from dbguard._adapters.asgi.answers import Headers
from dbguard._cache.entry import MISSES
from dbguard._core.policy import CREDENTIALS

MOST_VARY = 32
"""The most headers and other inputs that a page may depend on and still be cached."""
_SUCCESSES = frozenset({200, 203, 204})
_FORBIDDING = frozenset({b"private", b"no-store", b"no-cache"})
_PER_REQUEST = re.compile(
    rb"date|age|server|connection|keep-alive|transfer-encoding|trailer|upgrade|cache-status"
    rb"|content-length|baggage|b3|x-b3-.*|x-runtime|server-timing|trace(parent|state|response)"
    rb"|.*(request|correlation|trace|span|transaction)-?id|.*-trace(-context)?|.*rate-?limit.*"
    rb"|x-(process|processing|response|request|elapsed|execution)(-(time|duration))?(-m?s)?"
)
"""Headers that describe one request or connection, and so are not stored with a page."""
_ON_304 = frozenset(
    {b"etag", b"cache-control", b"content-location", b"expires", b"vary"}
    | {b"age", b"cache-status", b"last-modified"}
)
_HEADER_OVERHEAD = 130
"""Bytes that each header is counted as taking, besides its name and value."""


def listed(headers: Iterable[Sequence[bytes]], name: bytes) -> frozenset[bytes]:
    """The items of a comma-separated header, in lower case and without their values."""
    return frozenset(
        item
        for each, value in headers
        if each.lower() == name
        for part in value.lower().split(b",")
        if (item := part.partition(b"=")[0].strip())
    )


def size_of(headers: Iterable[tuple[bytes, bytes]]) -> int:
    return sum(_HEADER_OVERHEAD + len(name) + len(value) for name, value in headers)


def bounds(headers: Headers) -> tuple[float, float]:
    """The seconds for which Cache-Control lets a shared cache serve a page fresh, and stale."""
    control = b",".join(value for name, value in headers if name == b"cache-control").lower()
    if b"s-maxage" not in control and b"-revalidate" not in control:
        return math.inf, math.inf  # A bare max-age is taken to be for browsers.
    ages = dict(re.findall(rb'(s-maxage|max-age)\s*=\s*"?(\d{1,10})', control))
    return float(ages.get(b"s-maxage", ages.get(b"max-age", "inf"))), 0.0


def objection(status: int, headers: Headers, vary: frozenset[bytes]) -> str | None:
    """Why a response with this status and these headers may not be shared. None if it may."""
    names = {name for name, _ in headers}
    if status not in _SUCCESSES and status not in MISSES:
        return f"its status is {status}"
    if b"set-cookie" in names:
        return "it sets a cookie"
    if listed(headers, b"cache-control") & _FORBIDDING or not bounds(headers)[0]:
        return "its Cache-Control forbids it"
    if b"*" in vary or vary & CREDENTIALS or len(vary) > MOST_VARY:
        return "it varies by caller"
    if status != 204 and b"content-length" not in names:
        return "it is streamed"
    return None


@dataclass(slots=True)
class Page:
    status: int
    headers: Headers
    body: bytes
    etag: bytes | None
    vary: frozenset[bytes]
    """The headers in its `Vary`, and what its load read of the caller."""

    @classmethod
    def of(cls, status: int, headers: Headers, body: bytes, vary: frozenset[bytes]) -> "Page":
        kept = [header for header in headers if not _PER_REQUEST.fullmatch(header[0])]
        if status != 204:
            kept.append((b"content-length", b"%d" % len(body)))
        etag = dict(kept).get(b"etag")
        if etag is None and status == 200:
            # Weak, because middleware further out may compress the body and leave the tag.
            etag = b'W/"%b"' % hashlib.sha256(body).hexdigest()[:32].encode()
            kept.append((b"etag", etag))
        return cls(status, kept, body, etag if status == 200 else None, vary)

    @classmethod
    def decode(cls, payload: bytes) -> "Page":
        if not payload:
            return PASS
        head, _, body = payload.partition(b"\n")
        status, pairs, names = from_json(head)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs]
        vary = frozenset(name.encode("latin-1") for name in names)
        length = dict(headers).get(b"content-length", b"0")
        if objection(status, headers, vary) is not None or int(length) != len(body):
            raise ValueError("not a page that could have been stored")
        return cls.of(status, headers, body, vary)

    def encode(self) -> bytes:
        if self is PASS:
            return b""
        pairs = [[part.decode("latin-1") for part in header] for header in self.headers]
        names = sorted(name.decode("latin-1") for name in self.vary)
        return json.dumps([self.status, pairs, names]).encode() + b"\n" + self.body

    @property
    def size(self) -> int:
        return len(self.body) + size_of(self.headers)

    def plus(self, headers: Headers) -> "Page":
        return Page(self.status, self.headers + headers, self.body, self.etag, self.vary)

    def __bool__(self) -> bool:
        return self.status != 0

    def known_to(self, request: Headers) -> bool:
        """Whether the request's conditional headers show that the client already has this page."""
        if self.etag is None:
            return False
        if matching := b",".join(value for name, value in request if name == b"if-none-match"):
            tags = {tag.strip().removeprefix(b"W/") for tag in matching.split(b",")}
            return b"*" in tags or self.etag.removeprefix(b"W/") in tags
        with contextlib.suppress(KeyError, TypeError, ValueError):
            dates = dict(self.headers)[b"last-modified"], dict(request)[b"if-modified-since"]
            modified, known = (parsedate_to_datetime(each.decode("latin-1")) for each in dates)
            return modified <= known
        return False

    def not_modified(self) -> "Page":
        headers = [
            h for h in self.headers if h[0] in _ON_304 or h[0].startswith(b"access-control-")
        ]
        return Page(304, headers, b"", None, self.vary)


PASS = Page(0, [], b"", None, frozenset())
"""Stored in place of a response that may not be shared: each caller asks the app itself."""
