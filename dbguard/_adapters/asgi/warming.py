"""Loads a `Public` page ahead of its callers."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._adapters.asgi.anonymous import Key, anonymous_scope
from dbguard._adapters.asgi.public import PublicRoute
from dbguard._core.context import RequestContext, RouteState, current

_PORTS = {"http": 80, "https": 443}
_SAFE = "/%:@!$&'()*+,;=?[]"


class Warming(RequestContext):
    """A request that goes through the app only as far as dbguard, as a caller's would.

    That gives it a caller's key, whatever the middleware on its way does to it.
    """

    __slots__ = ("_asked", "_error", "_parent", "_status")

    def __init__(self, parent: RequestContext | None, route_state: RouteState) -> None:
        super().__init__(route_state if parent is None else parent.route_state, unsafe=False)
        self._parent = parent
        self._asked = False
        self._status = 0
        self._error: Exception | None = None

    async def warm(self, app: ASGIApp, scope: Scope) -> None:
        self._error = ValueError("the request did not reach this guard's GuardMiddleware")
        token = current.set(self)
        try:
            await app(scope, self._receive, self._send)
        finally:
            current.reset(token)
            self.move(None)
        if self._error is not None:
            self._error.add_note(f"The app answered {self._status}." * (self._status != 204))
            raise self._error

    async def arrive(
        self, name: str, public: PublicRoute | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._error = None
        try:
            if public is None:
                raise ValueError(f"url leads to {name}, which has no cache=Public(...)")
            await public.warm(scope, self._parent)
        except Exception as error:  # Kept from the app's middleware, which might swallow it.
            self._error = error
        await Response(status_code=204)(scope, receive, send)

    async def _receive(self) -> Message:
        asked, self._asked = self._asked, True
        return {"type": "http.disconnect"} if asked else {"type": "http.request", "body": b""}

    async def _send(self, message: Message) -> None:
        self._status = message.get("status", self._status)


def scope_of(url: str, headers: Mapping[str, str], root_path: str, state: dict[str, Any]) -> Scope:
    """What a server would make of a browser's request for `url`."""
    parts = urlsplit(url.strip()) if isinstance(url, str) else None
    if parts is None or parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError(
            "url must have the scheme and host that callers' requests arrive with, since those "
            "are part of the key, as in 'https://shop.example/feed/oslo'"
        )
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(f":{_PORTS[parts.scheme]}")
    named = {name.strip().lower(): value.strip() for name, value in headers.items()}
    pairs = {"host": host, **named}.items()
    path = quote(parts.path or "/", _SAFE)
    key = Key(
        parts.scheme,
        root_path,
        unquote(path),
        path.encode(),
        quote(parts.query, _SAFE).encode(),
        tuple((name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs),
    )
    return anonymous_scope(key, {}, state)
