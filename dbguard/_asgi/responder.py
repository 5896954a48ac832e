"""Runs part of the app for a request, and answers in its place if the request was refused."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi.answers import marked, through
from dbguard._asgi.bodies import LARGEST_KEPT, Recorder
from dbguard._asgi.services import REQUEST
from dbguard._core.context import current
from dbguard._core.errors import Overloaded, caused_by_overload, copy_of
from dbguard._core.waiting import TaskParker

if TYPE_CHECKING:
    from dbguard._asgi.request import HttpRequest

_LAST_PARTS = frozenset({"http.response.body", "http.response.pathsend"})
_HANDSHAKES = frozenset({"websocket.accept", "websocket.close", "websocket.http.response.start"})


class Responder:
    """Runs the app, and replaces its response if the request's context shows a refusal.

    The response alone does not tell, since apps turn exceptions into 500s, 400s and empty 200s. An
    error response that follows a refusal is held back until the app has returned. A dependency may
    still commit on its way out, and then the app's answer must stand.

    A request has one responder around its endpoint, and another around any middleware. The
    outermost opens the request's context and ends it.
    """

    __slots__ = ("_at_endpoint", "_held", "_held_size", "_opens", "_request", "_send", "_status")

    def __init__(self, request: "HttpRequest", at_endpoint: bool) -> None:
        self._request, self._at_endpoint = request, at_endpoint
        self._opens, request.opened = not request.opened, True
        self._status = 0
        self._held: list[Message] | None = None

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        request, self._send = self._request, send
        token = None
        if self._opens:
            token, request.scope = current.set(request), scope
            request.markable = scope["type"] == "http"
            if not request.unsafe and scope["type"] == "http":
                request.from_server, receive = receive, request.receive
        elif self._at_endpoint:
            request.scope = scope  # Middleware may have replaced the scope.
        outer_task, request.task = request.task, asyncio.current_task()
        try:
            try:
                if self._at_endpoint:
                    flags, unsafe = request.table.flags, request.unsafe
                    keeps = unsafe and bool((own := request.route.fallback) and own.reads_request)
                    last_chance = unsafe and request.is_last_chance
                    # A read must pass any middleware of its route's own before it is refused.
                    queues = (
                        flags.enforcing
                        and (last_chance or request.route.inside)
                        and (flags.exhausted or not request.enters_at_once(last_chance))
                    )
                    if keeps or (queues and unsafe):
                        receive = Recorder(receive, keeps=keeps)
                    if queues:
                        await request.admit(scope, receive)
                    if unsafe:
                        request.start()
                await app(scope, receive, self.send)
            except Exception as error:
                if not await self._replaces(error, scope):
                    raise
            else:
                if self._held is None:
                    if (
                        self._at_endpoint
                        and self._status < 400
                        and (request.failure or not request.checkouts)
                    ):
                        request.route_state.optional = True
                    return
                if not self._may_answer():
                    await self._release()
                    return
            finally:
                request.task = outer_task
            await self._degrade(scope, receive.replay if isinstance(receive, Recorder) else receive)
        finally:
            if token is not None:
                current.reset(token)
                # The server's `receive` refers to the scope, so this would be left in a cycle.
                scope.pop(REQUEST, None)
                request.end()

    def send(self, message: Message) -> Awaitable[None]:
        # Not a coroutine itself: most messages need only a look, and this saves a frame for each.
        kind, request = message["type"], self._request
        if self._held is not None:
            return self._hold(self._held, message)
        if kind == "http.response.start":
            status = message["status"]
            if request.failure is not None:
                if self._follows_refusal(status):
                    self._held, self._held_size = [], 0
                    return self._hold(self._held, message)
                if status < 400 and request.replaceable:
                    request.degraded = request.degraded or "fallback"  # The app's own fallback.
            if request.degraded or not request.outcome:
                message = self._marked(message)
            self._status = status
            request.refusable = request.markable = False
            if request.route.invalidates and self._at_endpoint and status < 400:
                request.outdate_page()
            if request.receipt is not None:
                return self._send_once_invalidated(message)
        elif kind in _LAST_PARTS:
            if self._opens and not message.get("more_body") and request.stage is not None:
                request.move(after := request.route_state.after)
                if (after.door or not after.optional) and request.table.flags.enforcing:
                    return self._send_and_queue(message)
        elif kind in _HANDSHAKES:
            self._status, request.refusable = 101, False
        return self._send(message)

    def _follows_refusal(self, status: int) -> bool:
        request = self._request
        open_ = request.failure and self._may_answer() and not self._status
        return bool(open_) and status >= (500 if request.recovered else 400)

    def _may_answer(self) -> bool:
        """Whether dbguard may replace the app's answer here.

        Middleware commits after any response, so after a write it must be left to see the error.
        """
        return self._request.replaceable and (self._opens or not self._request.wrote)

    def _marked(self, message: Message) -> Message:
        """Mark a degraded response. Middleware may have overwritten even dbguard's `no-store`."""
        request, headers = self._request, message.get("headers", ())
        how = next(
            (value.decode() for name, value in headers if name == b"x-dbguard"), request.degraded
        )
        if request.outcome:
            request.outcome = how
        return {**message, "headers": marked(headers, how)} if how else message

    async def _replaces(self, error: Exception, scope: Scope) -> bool:
        request = self._request
        refused = caused_by_overload(error)
        if isinstance(error, HTTPException) and not refused:  # Its response is made further out.
            return self._follows_refusal(error.status_code)
        if refused and self._may_answer() and (not self._status or scope["type"] == "websocket"):
            request.failure = request.failure or (
                copy_of(error) if isinstance(error, Overloaded) else Overloaded()
            )
            return True
        request.outcome = request.outcome and "failed"
        await self._release()
        return False

    async def _degrade(self, scope: Scope, receive: Receive) -> None:
        request, route = self._request, self._request.route
        failure, request.failure = request.failure or Overloaded(), None
        request.outcome, request.refusable = "", False
        if scope["type"] == "websocket":
            accepted = bool(self._status)
            return await route.turn_away(scope, receive, self._send, failure, accepted=accepted)
        if self._at_endpoint:
            return await (request.degrade or route.degrade)(scope, receive, self._send, failure)
        answer: ASGIApp = partial(route.degrade, failure=failure, arrived=False)
        answer = through([x for x in route.links() if isinstance(x, CORSMiddleware)], answer)
        return await answer(scope, receive, self._send)

    async def _send_once_invalidated(self, message: Message) -> None:
        """Send once all workers have the invalidation, as the next request may reach any one."""
        receipt, self._request.receipt = self._request.receipt, None
        await receipt.wait(TaskParker())
        await self._send(message)

    async def _send_and_queue(self, message: Message) -> None:
        """Send the last message, then queue, so that background tasks do not wait in threads."""
        await self._send(message)
        if not self._request.enters_at_once(False):
            await self._request.queue_up(False, TaskParker())

    async def _hold(self, held: list[Message], message: Message) -> None:
        held.append(message)
        self._held_size += 1 + len(message.get("body", b""))
        if self._held_size > LARGEST_KEPT:
            await self._release()

    async def _release(self) -> None:
        held, self._held = self._held, None
        for message in held or ():
            self._status = message.get("status", self._status)
            await self._send(message)
