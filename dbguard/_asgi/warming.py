"""Loads a `Public` page ahead of its callers."""

import asyncio
from collections.abc import Mapping
from functools import partial
from urllib.parse import quote, unquote, urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi.frameworks import REQUEST, Hook
from dbguard._asgi.request import HttpRequest, LoadRequest
from dbguard._asgi.route import Route
from dbguard._asgi.services import Services
from dbguard._asgi.table import Table
from dbguard._core.context import OUTSIDE, RequestContext, current

_PORTS = {"http": 80, "https": 443}
_SAFE = "/%:@!$&'()*+,;=?[]"
"""Characters that are left unescaped in the URL's path and query."""


async def warm(services: Services, app: ASGIApp, scope: Scope) -> None:
    warming = _Warming((current.get() or OUTSIDE).route_state)
    warming.parent = current.get()
    scope = {**scope, "state": services.state.copy(), REQUEST: warming}
    await asyncio.create_task(warming.run(app, scope))


class _Warming(RequestContext):
    """A request that goes through all middleware, so that it gets the key that a real one would."""

    table: Table | None = None
    scope: Scope | None = None
    _asked = False
    _status = 0
    _error: Exception | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        self._error = ValueError(
            "url is unmatched, or the request did not reach this guard's GuardMiddleware"
        )
        current.set(self)
        self.scope = scope
        try:
            await app(scope, self._receive, self._send)
        finally:
            self.move(None)
        if self._error is not None:
            self._error.add_note(f"The app answered {self._status}." * (self._status != 204))
            raise self._error

    async def arrive(self, hook: Hook, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self.table is not None and (route := self.table.at(hook, scope)) is not None:
                self._error = None
                if route.public is None:
                    raise ValueError(f"url leads to {route.name}, which has no cache=Public(...)")
                await route.public.warm(partial(self._for_load, self.table, route, scope), scope)
        except Exception as error:  # Kept from the app's middleware, which might swallow it.
            self._error = error
        await Response(status_code=204)(scope, receive, send)

    def _for_load(self, table: Table, route: Route, scope: Scope) -> HttpRequest:
        """The context of the load, which is in the lane of the job that asked for it, if any."""
        request, caller = LoadRequest(table, scope), self.parent
        request.follow(route, scope)
        if caller is not None and caller.job is not None and caller.stage is not None:
            request.divert(caller.route_state)
            request.join(caller.job)
            request.deadline = caller.deadline or request.deadline
        return request

    async def _receive(self) -> Message:
        asked, self._asked = self._asked, True
        return {"type": "http.disconnect"} if asked else {"type": "http.request", "body": b""}

    async def _send(self, message: Message) -> None:
        self._status = message.get("status", self._status)


def scope_of(url: str, headers: Mapping[str, str], root_path: str) -> Scope:
    """The scope that a server would build for a browser's request for `url`."""
    parts = urlsplit(url.strip()) if isinstance(url, str) else None
    if parts is None or parts.scheme not in _PORTS or not parts.hostname:
        raise ValueError(
            "url must have the scheme and host that callers' requests arrive with, since those "
            "are part of the key, as in 'https://shop.example/feed/oslo'"
        )
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(f":{_PORTS[parts.scheme]}")
    named = {"host": host} | {
        name.strip().lower(): value.strip() for name, value in headers.items()
    }
    path = quote(parts.path or "/", _SAFE)
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": parts.scheme,
        "root_path": root_path,
        "path": unquote(path),
        "raw_path": path.encode(),
        "query_string": quote(parts.query, _SAFE).encode(),
        "headers": [(n.encode("latin-1"), value.encode("latin-1")) for n, value in named.items()],
        "client": None,
    }
