"""Stands in for an endpoint: queues at the door, and gives a cached or degraded answer."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi.answers import Held
from dbguard._asgi.inbox import Inbox
from dbguard._cache.filter.lookups import Doubts, learn
from dbguard._core.errors import Overloaded, caused_by_overload, copy_of
from dbguard._core.waiting import TaskParker
from dbguard._telemetry import opentelemetry

if TYPE_CHECKING:
    from dbguard._asgi.request import HttpRequest

Refuse = Callable[[Scope, Receive, Send, Overloaded], Awaitable[None]]


def stand_in(request: "HttpRequest", *call: Any) -> Awaitable[None]:
    return (_traced if request.table.traced else _stand_in)(request, *call)


async def _traced(
    request: "HttpRequest", app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    with opentelemetry.annotating(send, request) as annotated:
        await _stand_in(request, app, scope, receive, annotated)


async def _stand_in(
    request: "HttpRequest", app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Apply the operator's controls, and whatever was declared about the request's route."""
    route, table, public = request.route, request.table, request.route.public
    if not table.flags.enforcing:
        if (state := request.stage) is not None and state.door is not None:
            state.door.observe(request, state)
        return await Responder(request, send).run(app, scope, receive)
    if table.flags.overridden and _is_degraded(request):
        request.why = Overloaded("An operator has degraded its route or its caller.", "skipped")
        if public is None or not await public.without_load(scope, send):
            await route.degrade(scope, receive, send, request.why)
        return None
    if public is not None and (replay := public.replay(scope, send, request)) is not None:
        return await replay
    # What middleware has committed, as a sign-in may, does not cost a read its fallback.
    signed_in = request.stored and not (request.unsafe or request.started)
    if signed_in and (route.fallback or public) and not table.services.databases.has_changes():
        request.wrote, request.stored, request.refusable = False, False, True
    parameters = scope.get("path_params", {})
    if route.existence and (doubts := route.existence.doubts(route.values(parameters))):
        request.divert(route.state.unknown_keys)
        send = _learning(doubts, send)
    if public is not None:
        return await public.serve(request, app, scope, receive, send)
    return await Responder(request, send).run(app, scope, receive)


class Responder:
    """Takes a request through the door and its endpoint.

    If the route has a stale copy or a fallback, that replaces whatever error the endpoint makes of
    a refusal. Any other route's errors go their usual way.
    """

    def __init__(self, request: "HttpRequest", send: Send, refuse: Refuse | None = None) -> None:
        self._request, self._send = request, send
        self._refuse = refuse or request.route.refuse
        self._held: Held | None = None
        self._responding = False

    async def run(
        self, app: ASGIApp, scope: Scope, receive: Receive, *, must_queue: bool = False
    ) -> None:
        request, send, fallback = self._request, self._send, self._request.route.fallback
        if request.unsafe:
            receive = Inbox(receive, keeps=bool(fallback and fallback.reads_request))
        # Middleware may run the endpoint in another task.
        outer_task, request.task = request.task, asyncio.current_task()
        try:
            refusal = await self._pass_door(scope, receive, must_queue)
            refusal = refusal or await self._run_endpoint(app, scope, receive)
        finally:
            request.task = outer_task
        if refusal is not None:
            request.why = copy_of(refusal)
            replay = receive.replay if isinstance(receive, Inbox) else receive
            await self._refuse(scope, replay, send, refusal)

    async def _pass_door(
        self, scope: Scope, receive: Receive, must_queue: bool
    ) -> Overloaded | None:
        request, flags = self._request, self._request.table.flags
        last_chance = request.is_last_chance
        # A read must pass any middleware of its route's own before it is refused.
        if not flags.enforcing or not (last_chance or request.route.inside):
            return None
        try:
            if flags.exhausted:
                if request.patient and request.refusable:
                    request.refuse_as_exhausted()
            elif must_queue or not request.enters_at_once(last_chance):
                if isinstance(receive, Inbox):
                    request.body = await receive.peek(scope)
                await request.queue_up(last_chance, TaskParker())
        except Exception as error:  # The door may have tried to connect, and got a driver's error.
            if not caused_by_overload(error):
                raise
            return _refusal(error, request)
        return None

    async def _run_endpoint(
        self, app: ASGIApp, scope: Scope, receive: Receive
    ) -> Overloaded | None:
        request = self._request
        request.start()
        try:
            await app(scope, receive, self._send if request.route.simple else self._pass_on)
        except Exception as error:
            # The response to an `HTTPException` may be made further out.
            answers = isinstance(error, HTTPException) and self._follows_refusal(error.status_code)
            if (answers or caused_by_overload(error)) and self._may_replace():
                return _refusal(error, request)
            await self._release()
            raise
        if self._held is not None and self._may_replace():
            return request.failure or Overloaded()
        await self._release()
        return None

    def _pass_on(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            if self._follows_refusal(message["status"]) and self._may_replace():
                self._send = self._held = Held(self._send)
            else:
                self._responding, message = True, self._request.begin_response(message)
        return self._send(message)

    def _follows_refusal(self, status: int) -> bool:
        request = self._request
        return request.failure is not None and status >= (500 if request.recovered else 400)

    def _may_replace(self) -> bool:
        request, held = self._request, self._held
        if self._responding or (held is not None and held.released):
            return False
        # Middleware may commit after any response, so after a write it must see the error.
        uncommitted = request.wrote and request.route.middleware
        substitute = request.route.fallback is not None or request.has_substitute
        return substitute and request.replaceable and not uncommitted

    async def _release(self) -> None:
        if self._held is not None:
            await self._held.release()


def _refusal(error: Exception, request: "HttpRequest") -> Overloaded:
    return error if isinstance(error, Overloaded) else request.failure or Overloaded()


def _is_degraded(request: "HttpRequest") -> bool:
    """Whether the operator has degraded the request's route or its caller."""
    route, flags = request.route, request.table.flags
    by_caller = bool(flags.degraded_callers) and not route.exempt
    return request.table.degraded(route) or (by_caller and flags.shuts_out(request.caller_name()))


def _learning(doubts: Doubts, send: Send) -> Send:
    async def send_watched(message: Message) -> None:
        if message["type"] == "http.response.start":
            degraded = any(name == b"x-dbguard" for name, _ in message.get("headers", ()))
            if not degraded and (message["status"] < 300 or message["status"] == 304):
                learn(doubts)
        await send(message)

    return send_watched
