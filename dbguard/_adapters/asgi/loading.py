"""Runs a `Public` route's endpoint, and records its page."""

import asyncio
from contextvars import copy_context

from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import ASGIApp, Message, Scope

from dbguard._adapters.asgi.answers import Headers
from dbguard._adapters.asgi.page import Page, listed, objection
from dbguard._adapters.asgi.route import Route
from dbguard._cache.entry import LARGEST_VALUE, OUTAGES
from dbguard._cache.keys import Uncacheable
from dbguard._cache.source import Degraded, KeyChanged, Outage
from dbguard._core.context import RequestContext, RouteState, current
from dbguard._core.errors import Overloaded
from dbguard._core.waiting import spawn


class Broken(Exception):
    """The app failed for reasons of its own."""


class _Discarded(Exception):
    """Stops a load whose response nobody will use, since each caller runs the endpoint itself."""


class PageLoad(RequestContext):
    _asked = _whole = _discarded = False
    _status = 0
    own: Page | Exception | None = None
    """The app's response or exception. If it cannot be shared, the load's first caller gets it."""

    def __init__(self, route: Route, state: RouteState, scope: Scope, read: set[bytes]) -> None:
        super().__init__(state)
        self._route, self._read, self.tags = route, read, set()
        self._answer: asyncio.Future[Page] = asyncio.get_running_loop().create_future()
        self._over = asyncio.Event()
        self._headers: Headers = []
        self._body = bytearray()
        self.vary: frozenset[bytes] = frozenset()
        self.running = spawn(self._run(route.hook.app, scope), copy_context())

    async def page(self) -> Page:
        """Return as soon as the response is complete. Background tasks go on in `running`."""
        task = self.running
        task.add_done_callback(lambda _: self._answer.cancel())
        try:
            return await self._answer
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise

    async def _run(self, app: ASGIApp, scope: Scope) -> None:
        current.set(self)
        self.task = asyncio.current_task()
        # A class-based endpoint relies on the app's middleware to answer an HTTPException.
        handlers = getattr(scope.get("app"), "exception_handlers", {})
        app = ExceptionMiddleware(
            app, {k: v for k, v in handlers.items() if k not in (500, Exception)}
        )
        try:
            await self.enter(self.route_state.during)
            await app(scope, self._receive, self._send)
            self._settle(self.failure or Broken("the app sent no response"))
        except (Exception, asyncio.CancelledError) as error:
            if self.refused_by(error):
                self._settle(self.failure or Overloaded())
            elif isinstance(error, asyncio.CancelledError):
                raise
            elif self._discarded or isinstance(error, Uncacheable | KeyChanged):
                self._settle(error)
            elif self._whole:
                self._route.log.problem("the work after a load's response failed", error)
            else:
                self.own, broken = error, Broken("the app raised an exception")
                broken.__cause__ = error
                self._settle(broken)
        finally:
            self.move(None)
            self.task, self.interrupted = None, False
            await self.scopes.close()

    async def _receive(self) -> Message:
        if not self._asked:
            self._asked = True
            return {"type": "http.request", "body": b"", "more_body": False}
        await self._over.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, self.refusable = message["status"], False
            self._headers = [(bytes(n).lower(), bytes(v)) for n, v in message.get("headers", ())]
            self.vary = listed(self._headers, b"vary")
            streamed = all(name != b"content-length" for name, _ in self._headers)
            if streamed and 200 <= self._status < 300 and self._status != 204:
                self._settle(self._verdict())
        elif message["type"] == "http.response.body":
            if len(self._body) + len(body := message.get("body", b"")) > LARGEST_VALUE:
                self._settle(Uncacheable(f"its body is over {LARGEST_VALUE} bytes"))
            else:
                self._body += body
            if not message.get("more_body"):
                if not self._discarded:
                    self.own = Page(self._status, self._headers, bytes(self._body), None, self.vary)
                self._settle(self._verdict())
                self._whole = True
                self._over.set()
                self.move(self.route_state.after)
        if self._discarded:
            raise _Discarded
        if self._whole:
            await self.enter(self.route_state.after)

    def _verdict(self) -> Page | Exception:
        status, vary = self._status, self.vary | self._read
        reason = objection(status, self._headers, vary)
        page = Page.of(status, self._headers, bytes(self._body), vary)
        if self.failure is not None and not (self.recovered and 400 <= status < 500):
            return Degraded(page, "fallback") if not reason and status < 400 else self.failure
        if self.degraded and reason is None:
            return Degraded(page, self.degraded)
        if status >= 500:
            return (Outage if status in OUTAGES else Broken)(f"the app answered {status}")
        return page if reason is None else Uncacheable(reason)

    def _settle(self, result: Page | Exception) -> None:
        if self._answer.done():  # Only the first result counts.
            return
        if isinstance(result, Page):
            self.route_state.optional |= result.status < 400 and not self.checkouts
            self._answer.set_result(result)
        else:
            self.route_state.note_refusal(result if isinstance(result, Overloaded) else None)
            self._discarded = not (isinstance(result, Overloaded) or isinstance(self.own, Page))
            self._answer.set_exception(result)
