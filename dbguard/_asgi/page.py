"""A stored response, and which responses may become one."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from pydantic_core import from_json
from starlette.types import Scope, Send

from dbguard._asgi.answers import Headers, send_whole
from dbguard._cache.entry import MISSES, Loaded
from dbguard._core.policy import CREDENTIALS
from dbguard._core.tags import digest

MOST_VARY = 32
"""The most headers that a page may vary by and still be cached."""
_SUCCESSES = frozenset({200, 203, 204})
_FORBIDDING = frozenset({b"private", b"no-store", b"no-cache"})
_PER_MESSAGE = frozenset(
    {b"date", b"age", b"server", b"connection", b"keep-alive", b"transfer-encoding", b"trailer"}
    | {b"upgrade", b"cache-status", b"content-length"}
)
"""Headers that HTTP defines for one message or connection, and so are not stored with a page."""
_CONDITIONS = frozenset({b"if-none-match", b"if-modified-since"})
_ON_304 = frozenset(
    {b"etag", b"cache-control", b"content-location", b"expires", b"vary"}
    | {b"age", b"cache-status", b"last-modified"}
)
_CORS = b"access-control-"
_HEADER_OVERHEAD = 130
"""Bytes that each header is counted as taking, besides its name and value."""


def _listed(headers: Iterable[Sequence[bytes]], name: bytes) -> frozenset[bytes]:
    """The items of a comma-separated header, in lower case and without their values."""
    return frozenset(
        item
        for each, value in headers
        if each.lower() == name
        for part in value.lower().split(b",")
        if (item := part.partition(b"=")[0].strip())
    )


def url_tag(path: str) -> str:
    """The tag by which a write to a URL invalidates its pages."""
    return digest(f"\nurl {path}")


def size_of(headers: Iterable[tuple[bytes, bytes]]) -> int:
    return sum(_HEADER_OVERHEAD + len(name) + len(value) for name, value in headers)


def _bounds(headers: Headers) -> tuple[float, float]:
    """The seconds for which Cache-Control lets a shared cache serve a page fresh, and stale."""
    control = b",".join(value for name, value in headers if name == b"cache-control").lower()
    if b"s-maxage" not in control and b"-revalidate" not in control:
        return math.inf, math.inf  # A bare max-age is taken to be for browsers.
    ages = dict(re.findall(rb'(s-maxage|max-age)\s*=\s*"?(\d{1,10})', control))
    return float(ages.get(b"s-maxage", ages.get(b"max-age", "inf"))), 0.0


def objection(status: int, headers: Headers) -> str | None:
    """Why a response with this status and these headers may not be shared. None if it may."""
    names, vary = {name for name, _ in headers}, _listed(headers, b"vary")
    if status not in _SUCCESSES and status not in MISSES:
        return f"its status is {status}"
    if b"set-cookie" in names:
        return "it sets a cookie"
    if _listed(headers, b"cache-control") & _FORBIDDING or not _bounds(headers)[0]:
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
    etag: bytes | None = None

    @classmethod
    def of(cls, status: int, headers: Headers, body: bytes) -> "Page":
        kept = [header for header in headers if header[0] not in _PER_MESSAGE]
        if status != 204:
            kept.append((b"content-length", b"%d" % len(body)))
        etag = dict(kept).get(b"etag")
        if etag is None and status == 200:
            # Weak, because middleware further out may compress the body and leave the tag.
            etag = b'W/"%b"' % hashlib.sha256(body).hexdigest()[:32].encode()
            kept.append((b"etag", etag))
        return cls(status, kept, body, etag if status == 200 else None)

    @classmethod
    def decode(cls, payload: bytes) -> "Page":
        if not payload:
            return PASS
        head, _, body = payload.partition(b"\n")
        status, pairs, _ = from_json(head)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs]
        length = dict(headers).get(b"content-length", b"0")
        if objection(status, headers) is not None or int(length) != len(body):
            raise ValueError("not a page that could have been stored")
        return cls.of(status, headers, body)

    def encode(self) -> bytes:
        if self is PASS:
            return b""
        pairs = [[part.decode("latin-1") for part in header] for header in self.headers]
        names = sorted(name.decode("latin-1") for name in self.vary)
        return json.dumps([self.status, pairs, names]).encode() + b"\n" + self.body

    @property
    def vary(self) -> frozenset[bytes]:
        return _listed(self.headers, b"vary")

    def plus(self, headers: Headers) -> "Page":
        return Page(self.status, self.headers + headers, self.body, self.etag)

    def __bool__(self) -> bool:
        return self.status != 0

    def send(self, scope: Scope, send: Send) -> Awaitable[None]:
        """Answer the request of `scope`, with a 304 if its client has the page."""
        for name, _ in scope["headers"]:
            if name in _CONDITIONS and self._known_to(scope["headers"]):
                kept = (h for h in self.headers if h[0] in _ON_304 or h[0].startswith(_CORS))
                return send_whole(send, 304, list(kept), b"")
        body = b"" if scope["method"] == "HEAD" else self.body
        return send_whole(send, self.status, self.headers.copy(), body)

    def _known_to(self, request: Headers) -> bool:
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


PASS = Page(0, [], b"")
"""Stored in place of a response that may not be shared: each caller asks the app itself."""


def loaded(page: Page, tags: tuple[str, ...] = ()) -> Loaded:
    size, miss = len(page.body) + size_of(page.headers), not page or page.status in MISSES
    return Loaded(page, size, miss, tags, *_bounds(page.headers))
