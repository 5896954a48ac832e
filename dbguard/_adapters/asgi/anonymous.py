"""Loads a `Public` page with a request that is nobody's."""

import asyncio
from typing import Any, NamedTuple
from urllib.parse import unquote

from starlette.types import ASGIApp, Message, Scope, Send

from dbguard._adapters.asgi.answers import Headers
from dbguard._adapters.asgi.page import Page, listed, objection
from dbguard._cache.entry import LARGEST_VALUE
from dbguard._cache.source import Degraded
from dbguard._core.context import RequestContext, RouteState, current
from dbguard._core.errors import Overloaded, caused_by_overload
from dbguard._core.waiting import spawn

# Middleware outside dbguard that depends on these runs again for each caller.
_HANDLED_OUTSIDE = frozenset({b"origin", b"accept-encoding"})
_HEEDS_DISCONNECT_WITHIN = 1.0


class Key(NamedTuple):
    """All that an anonymous request knows, so all that its answer can depend on."""

    scheme: str
    root_path: str
    path: str
    raw_path: bytes | None
    query: bytes
    headers: tuple[tuple[bytes, bytes], ...]


class Unshareable(Exception):
    """The app answered, but not with something that may be stored."""


class Broken(Exception):
    """The app failed for reasons of its own."""


def anonymous_scope(key: Key, caller: Scope, state: dict[str, Any]) -> Scope:
    """The scope that a server would have made for `key`, before any middleware rewrote it."""
    path = key.path
    if key.raw_path is not None:
        sent = unquote(key.raw_path.partition(b"?")[0].decode("latin-1"))
        path = path if key.root_path + sent == path else sent
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": key.scheme,
        "root_path": caller.get("app_root_path", key.root_path),
        "path": path,
        "raw_path": key.raw_path,
        "query_string": key.query,
        "headers": list(key.headers),
        "client": None,
        "server": caller.get("server"),
        "state": state.copy(),
    }


class AnonymousRequest(RequestContext):
    """Enters at the top of the app, and is recorded where it passes dbguard on its way out.

    What middleware further out adds is not stored, since that middleware also sees each replay.
    """

    __slots__ = (
        "_answer",
        "_asked",
        "_body",
        "_headers",
        "_key",
        "_over",
        "_status",
        "_vary",
        "_whole",
        "expected_at",
    )

    def __init__(self, route_state: RouteState, key: Key, middleware: object) -> None:
        super().__init__(route_state, unsafe=False)
        self.expected_at: object = middleware
        self._key = key
        self._answer: asyncio.Future[Page] = asyncio.get_running_loop().create_future()
        self._over = asyncio.Event()
        self._asked = self._whole = False
        self._status = 0
        self._headers: Headers = []
        self._body = bytearray()
        self._vary: frozenset[bytes] = frozenset()

    async def fetch(self, top: ASGIApp, scope: Scope) -> Page:
        """Returns with the response. The app's background tasks go on in a task of their own."""
        task = spawn(self._run(top, scope))
        task.add_done_callback(lambda _: self._answer.cancel())
        try:
            return await self._answer
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise
        finally:
            if not self._over.is_set() and not task.done():  # An endless stream, say.
                self._over.set()
                asyncio.get_running_loop().call_later(_HEEDS_DISCONNECT_WITHIN, task.cancel)

    def arrive(self, key: tuple[Any, ...] | None, send: Send) -> Send:
        """The request has reached dbguard, with `key`. Returns the `send` to give the app."""
        self.expected_at = None
        if key != self._key:
            self._settle(Unshareable("middleware changes the request on its way to dbguard"))

        async def record(message: Message) -> None:
            if self._answer.done():
                await asyncio.sleep(0)  # Nothing else would make an endless stream yield.
            else:
                self._record(message)
            await send(message)

        return record

    async def _run(self, top: ASGIApp, scope: Scope) -> None:
        current.set(self)
        try:
            await self.enter(self.route_state.during)
            await top(scope, self._receive, self._send_at_top)
            self._settle(self.failure or Broken("the app sent no response"))
        except Exception as error:
            if caused_by_overload(error):
                self._settle(self.failure or Overloaded())
            else:
                broken = Broken("the app raised an exception")
                broken.__cause__ = error
                self._settle(broken)
        finally:
            self.move(None)
            self.tasks = None

    async def _receive(self) -> Message:
        if not self._asked:
            self._asked = True
            return {"type": "http.request", "body": b"", "more_body": False}
        await self._over.wait()
        return {"type": "http.disconnect"}

    def _record(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._headers = [(bytes(n).lower(), bytes(v)) for n, v in message.get("headers", ())]
            self._vary = listed(self._headers, b"vary")
            if self._status < 400 and objection(self._status, self._headers, self._vary):
                self._settle(self._verdict())
        elif message["type"] == "http.response.body":
            self._body += message.get("body", b"")
            self._whole = not message.get("more_body")
            if len(self._body) > LARGEST_VALUE:
                self._settle(Unshareable(f"its body is over {LARGEST_VALUE} bytes"))

    async def _send_at_top(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._vary |= listed(message.get("headers", ()), b"vary") - _HANDLED_OUTSIDE
            if self.expected_at is not None:  # Middleware has answered in the app's place.
                self._status = message["status"]
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            self._over.set()
            self.move(self.route_state.after)
            if self._status:  # If not, this is an error page, and its exception is yet to come.
                self._settle(self._verdict())
            await self.enter(self.route_state.after)

    def _verdict(self) -> Page | Exception:
        status = self._status
        reason = objection(status, self._headers, self._vary)
        if self.expected_at is not None:
            reason = f"middleware answers an anonymous request with status {status}"
        elif reason is None and not self._whole:
            reason = "it is streamed"
        page = Page.of(status, self._headers, bytes(self._body), self._vary)
        if self.failure is not None:
            return Degraded(page, "fallback") if not reason and status < 400 else self.failure
        if self.degraded and reason is None:
            return Degraded(page, self.degraded)
        if status >= 500:
            return Broken(f"the app answered {status}")
        return page if reason is None else Unshareable(reason)

    def _settle(self, result: Page | Exception) -> None:
        if self._answer.done():  # The first word stands.
            return
        if isinstance(result, Page):
            self.route_state.optional |= result.status < 400 and not self.connected
            self._answer.set_result(result)
        else:
            self.route_state.note_refusal(result if isinstance(result, Overloaded) else None)
            self._answer.set_exception(result)
