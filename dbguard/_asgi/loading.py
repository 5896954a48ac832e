"""Runs a `Public` route's endpoint for one request, and stores the page on its way out."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi import frameworks
from dbguard._asgi.answers import Headers, called, handlers_of, with_handlers
from dbguard._asgi.page import PASS, Page, loaded, objection
from dbguard._asgi.responder import Responder
from dbguard._cache.entry import LARGEST_VALUE, OUTAGES
from dbguard._cache.keys import Uncacheable
from dbguard._cache.load import Load
from dbguard._core.errors import Overloaded, caused_by_overload

if TYPE_CHECKING:
    from dbguard._asgi.public import PublicRoute
    from dbguard._asgi.request import HttpRequest

BYPASS = (b"cache-status", b"dbguard; fwd=bypass")


class _Unwanted(OSError):
    """Stops a streamed response that nobody reads, as a server does when its client has left."""


class PageLoad:
    """The request's own client gets the app's whole response, whether or not that is stored."""

    def __init__(
        self, public: "PublicRoute", request: "HttpRequest", load: Load, send: Send | None
    ) -> None:
        self._public, self._request, self._load = public, request, load
        self._send = send
        """None if the client has had another answer, or if there is no client."""
        self._forward = public.forward_status(load.call)
        self._outside = copy_context()
        """The context as it was before any of the route's own code ran."""
        self._start: Message | None = None
        """The start of a response that is held back until it is complete."""
        self._body = bytearray()
        self._by_handler = False
        self.objection = "the app sent no response"
        """Why no page was stored, if none was."""

    async def run(self, scope: Scope, receive: Receive, send: Send | None = None) -> None:
        request, load = self._request, self._load
        request.tags, request.has_substitute = set(), load.call.has_substitute
        self._scope = scope
        responder = Responder(request, send or self._record, self._refused)
        with load.running():
            try:
                await responder.run(self._app(scope), scope, receive)
            except Exception as error:
                if caused_by_overload(error):
                    load.refuse(request.failure or Overloaded())
                else:
                    load.fail()
                raise

    async def run_apart(self, client: "HttpRequest", scope: Scope, receive: Receive) -> None:
        """Run in a task, which goes on for the cache if the client takes another answer."""
        cache, load, own, send = self._public.cache, self._load, self._request, self._send
        task = cache.spawn(self.run_quietly(scope, receive), copy_context())
        task.add_done_callback(lambda _: load.end(ran=False))  # It may never have started.
        try:
            await cache.wait(load, load.call)
        except Overloaded as refusal:
            assert send is not None
            self._send, client.stored = None, own.stored
            await self._public.degrade(load.call, scope, receive, send, refusal)
        except asyncio.CancelledError:
            self._send = None
            raise
        else:
            try:
                await task
            finally:
                client.outcome, client.stored = own.outcome, own.stored

    async def run_quietly(self, scope: Scope, receive: Receive | None) -> None:
        """Run for a client that may not be there, so log what only a server would have seen."""
        try:
            await self.run_alone(scope, receive)
        except Exception as error:
            if self._send is not None:
                raise
            unshared = self._load.entry is not None and not self._load.entry.value
            if not (unshared or self._load.refusal):
                self._request.route.log.problem("a load that had no client failed", error)

    async def run_alone(self, scope: Scope, receive: Receive | None) -> None:
        """Run in the load's own context. If its client leaves, others may still wait for it."""
        asked = False

        async def receive_late() -> Message:
            nonlocal asked
            if not asked:
                asked = True
                return {"type": "http.request", "body": b""}
            await self._load.ended.wait(self._load.call.parker())
            return await receive() if receive and self._send else {"type": "http.disconnect"}

        await self._request.run(self.run, {**scope}, receive_late, self._record)

    def _app(self, scope: Scope) -> ASGIApp:
        """The endpoint with the app's exception handlers, which a class-based one would lack."""
        handlers = {
            key: handler if frameworks.is_own(handler) else partial(self._handle, handler)
            for key, handler in handlers_of(scope).items()
        }
        hook = self._request.route.hook
        assert hook is not None
        return with_handlers(hook.app, handlers)

    async def _handle(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        self._by_handler = True
        return await called(handler, *arguments)

    async def _refused(self, scope: Scope, receive: Receive, _: Send, refusal: Overloaded) -> None:
        self._load.refuse(refusal)
        if self._send is not None:
            await self._public.degrade(self._load.call, scope, receive, self._send, refusal)

    async def _record(self, message: Message) -> None:
        start, body = self._start, message.get("body", b"")
        if message["type"] == "http.response.start":
            if await self._may_store(message["status"], _headers(message)):
                self._start = message
            else:
                await self._pass_start(message)
        elif start is None:
            await self._pass(message)
        elif (
            message["type"] == "http.response.body" and len(self._body) + len(body) <= LARGEST_VALUE
        ):
            self._body += body
            if not message.get("more_body"):
                self._start = None
                await self._finish(start["status"], _headers(start), bytes(self._body))
        else:
            self._start = None
            await self._keep(PASS, f"its body is a file, or is over {LARGEST_VALUE} bytes")
            await self._pass_start(start)
            if self._body:
                held = {"body": bytes(self._body), "more_body": True}
                await self._pass({"type": "http.response.body", **held})
            await self._pass(message)

    async def _may_store(self, status: int, headers: Headers) -> bool:
        """Whether this response can become a page. If not, the load ends here."""
        public, request, load = self._public, self._request, self._load
        self.objection = f"the app answered {status}"
        if status in OUTAGES:
            load.end()
            if self._send is not None and (copy := public.cache.copy_of(load.call.key)):
                send, self._send = self._send, None
                await public.send_copy(copy, self._scope, send)
        elif request.degraded or (request.failure and not (request.recovered and status >= 400)):
            self.objection = "it was made without an answer from the database"
        elif status >= 500:
            load.fail()
        elif status in (304, 405) or (self._scope["method"] == "HEAD" and public.sees_method):
            pass  # This answers only this request, and says nothing about the page.
        elif self._by_handler and not public.declared_per:
            await self._keep(PASS, "an exception handler makes it. Give its Public a per=")
        elif reason := objection(status, headers):
            await self._keep(PASS, reason)
        else:
            return True
        load.end()
        return False

    async def _finish(self, status: int, headers: Headers, body: bytes) -> None:
        request, page = self._request, Page.of(status, headers, body)
        # After a HEAD, some responses leave their body out.
        if int(dict(headers).get(b"content-length", 0)) == len(body):
            await self._keep(page)
        self._load.end()
        stored = self._load.entry is not None
        request.outcome = "loaded" if stored else "served"
        if self._send is not None:
            etag = page.etag if stored else None
            if etag is not None and b"etag" not in dict(headers):
                headers = [*headers, (b"etag", etag)]
            cache_status = (b"cache-status", self._forward + b"; stored") if stored else BYPASS
            whole = Page(status, [*headers, cache_status], body, etag)
            await whole.send(self._scope, self._send)

    async def _keep(self, page: Page, objection: str = "") -> None:
        """End the load. Storing `PASS` replaces the old page, and spares callers a wait."""
        public, load, self.objection = self._public, self._load, objection
        try:
            public.keys.add_headers(page.vary)
            if not load.call.unchanged():
                # A new `Vary` or the passing of time would have changed the key out there too.
                if self._outside.run(load.call.unchanged):
                    public.keys.unsettled = True
                    load.fail()
            elif page or not load.replaces:
                tags = {*(self._request.tags or ()), *public.url_tags(self._scope["path"])}
                load.sees_until = self._request.sees_until
                await load.keep(loaded(page, tuple(tags)))
        except Uncacheable as reason:
            self.objection = str(reason)
        load.end()
        if self.objection:
            public.source.report(self.objection)

    async def _pass_start(self, message: Message) -> None:
        await self._pass({**message, "headers": [*message.get("headers", ()), BYPASS]})

    async def _pass(self, message: Message) -> None:
        if self._send is not None:
            await self._send(message)
        elif message.get("more_body"):
            raise _Unwanted


def _headers(start: Message) -> Headers:
    return [(bytes(name).lower(), bytes(value)) for name, value in start.get("headers", ())]
