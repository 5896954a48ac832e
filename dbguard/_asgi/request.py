"""The record of one request, from the middleware to the end of its response."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi import responder
from dbguard._asgi.answers import Answer, Held, marked, through
from dbguard._asgi.callers import default_caller, is_secret, keys_of, number_of
from dbguard._asgi.frameworks import REQUEST, Hook
from dbguard._asgi.inbox import LARGEST_PEEKED, Inbox
from dbguard._asgi.page import url_tag
from dbguard._asgi.route import Route
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, caused_by_overload
from dbguard._core.policy import SAFE, WEBSOCKET, Tier
from dbguard._core.route_state import RouteState
from dbguard._core.tasks import new_number
from dbguard._core.waiting import TaskParker

if TYPE_CHECKING:
    from dbguard._asgi.table import Table

_OUTAGES = ("unreachable", "breaker")
_LAST_PARTS = frozenset({"http.response.body", "http.response.pathsend"})
_HANDSHAKES = frozenset({"websocket.accept", "websocket.close", "websocket.http.response.start"})


class _FromRoute:
    """An attribute that the route's hook sets. If it is read sooner, the route is looked up."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, request: "HttpRequest", _: type) -> Any:
        request.find_route()
        return vars(request)[self._name]


class HttpRequest(RequestContext):
    """The context of an HTTP request, or of a websocket, whose handshake counts as a GET."""

    route: Route = _FromRoute()  # type: ignore[assignment]
    route_state: RouteState = _FromRoute()  # type: ignore[assignment]
    stage: RouteState | None = _FromRoute()  # type: ignore[assignment]
    started = False
    """It has passed the door."""
    final = False
    """Its handler may have had effects, so dbguard must not answer in the app's place."""
    outcome = "served"
    has_client = True
    status = 0
    """The status that has been sent to the server, if any."""
    given: str | None = None
    """The caller's name according to `Guard(caller=)` or `set_caller`, if they gave one."""
    body = b""
    """A small body, once the app or the door has read it."""
    refusal: Answer | None = None
    """The body of its 503, if a mounted app has its own."""
    _routed = _watched = False
    _caller: int | None = None
    _inbox: Inbox | None = None
    _held: Held | None = None

    def __init__(self, table: "Table", scope: Scope) -> None:
        self.table, self.owner = table, new_number()
        self.scope: Scope | None = scope
        """None once the request has ended, since the scope refers back to this object."""
        self._root_path = scope.get("root_path", "")

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app, and answer for it if a refusal comes out that nobody has handled."""
        token, scope[REQUEST] = current.set(self), self
        self.task, self._receive, self._send = asyncio.current_task(), receive, send
        self.markable = scope["type"] == "http"
        try:
            reads = scope.get("method") in SAFE
            await app(scope, self.receive if reads else self._receive_body, self.send)
            if self._held is not None:
                await self._held.release()
        except Exception as error:
            if not await self._answer_for(error, scope, receive, send):
                raise
        finally:
            current.reset(token)
            state, stage = self.route_state, self.stage
            if self.failure is not None or self.degraded or not (self.checkouts or state.optional):
                self._review()
            if stage is not state and stage is not None:
                stage.optional = True  # Few requests have anything to do after their response.
            if stage is state or self.door is not None:
                self.move(None)
            # The server's `receive` refers to the scope, so this would be left in a cycle.
            self.stage = self.scope = None
            scope.pop(REQUEST, None)
            if self._inbox is not None:
                self._inbox.close()
            if self.has_client:
                self.route.count(self.outcome)

    def arrive(self, hook: Hook, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Take over from the endpoint's hook, once the request has passed all middleware."""
        # This and `send` are not coroutines, since every request would pay for their frames.
        table, flags = self.table, self.table.flags
        route = table.only.get((hook, scope.get("method", WEBSOCKET))) or table.at(hook, scope)
        if route is None:
            self.final = True
            return hook.app(scope, receive, send)
        self.follow(route, scope)
        if table.services.callers is not None:
            self.given, self._caller = table.services.callers.of(scope) or self.given, None
        if not route.simple or flags.overridden or flags.exhausted:
            return responder.stand_in(self, hook.app, scope, receive, send)
        careful = self.unsafe or route.state.writes
        if not self.enters_at_once(careful and self.is_last_chance):
            return responder.Responder(self, send).run(hook.app, scope, receive, must_queue=True)
        if careful:
            self.start()
        self.started = True
        return hook.app(scope, receive, send)

    def follow(self, route: Route, scope: Scope) -> None:
        """Become a request to `route`. Middleware may send one to several routes in turn."""
        self.scope = scope
        if self._routed:
            self.outcome = "served"
            if route is self.route or self.stage is not self.route_state:
                return
            if self.door is not None:
                self.door.leave(self, self.route_state)
            self.deadline, self.repeatable, self.retryable = None, False, False
        self.route_state = self.stage = state = route.state
        self.route, self._routed = route, True
        if state.deadline is not None:
            self.deadline, self.supervised = state.deadline, True
        if route.repeatable and not self.final:
            self.repeatable, self.retryable = True, route.retryable
        if scope.get("method", "GET") not in SAFE:
            self.unsafe = True

    def find_route(self) -> None:
        """Find the route of a request that has come to no hook, and may never do so."""
        table, scope = self.table.site.latest(self.table), self.scope or {}
        route = table.find(scope, self._root_path)
        if not self._routed:  # Another thread may have been quicker.
            older, self.table = self.table, table
            self.follow(route, scope)
            if route.hook is None or table is not older:
                self.start()  # No hook will say when its handler starts, if it has not already.

    @property
    def is_last_chance(self) -> bool:
        """Whether the request must have its turn at the door, even if it may need no connection."""
        return self.patient and self.refusable and (self.unsafe or self.repeatable)

    def start(self) -> None:
        self.started = True
        if self.patient and not self.repeatable:
            self.final = True
            self.refusable &= not self.unsafe

    @property
    def replaceable(self) -> bool:
        """Whether dbguard may still answer "try again", since nothing can have been done."""
        # Its route's first write may have come after its own start.
        final = self.final or (self.started and self.patient and not self.repeatable)
        return not (self.stored or final) and self.table.flags.enforcing

    def note_write(self, *, stored: bool) -> None:
        super().note_write(stored=stored)
        if self.started:  # What middleware writes ahead of the door says nothing about the route.
            self.route.state.writes = self.route_state.writes = True

    def divert(self, state: RouteState) -> None:
        """Move the request to the lane of `state`, unless its response has ended."""
        if self.stage is self.route_state:
            self.route_state = self.stage = state

    def for_load(self, scope: Scope) -> "HttpRequest":
        """A context for the same request, in which a page's load may outlast the response."""
        twin = LoadRequest(self.table, scope)
        twin.follow(self.route, scope)
        twin.divert(self.route_state)
        twin.given, twin.refusal = self.given, self.refusal
        return twin

    def send(self, message: Message) -> Awaitable[None]:
        kind = message["type"]
        if kind == "http.response.start":
            status = self.status = message["status"]
            usual = self.failure is None and self.receipt is None and status != 500
            if not usual or self.degraded or self.route.invalidates:
                return self._send_start(message)
            self.refusable = self.markable = False
        elif kind in _LAST_PARTS:
            if self._held is None and not message.get("more_body") and self.stage is not None:
                after = self.route_state.after
                if self.door is not None:
                    self.move(after)
                self.stage, self.deadline = after, None
                if (after.door or not after.optional) and self.table.flags.enforcing:
                    return self._send_and_queue(message)
        elif kind in _HANDSHAKES:
            self.status, self.refusable = 101, False
        return self._send(message)

    def begin_response(self, start: Message) -> Message:
        """Return the first message of the response, marked if the answer is degraded.

        This may be called both inside and outside middleware, which may overwrite `no-store`.
        """
        if self.markable and start["status"] < 400:
            if self._answers_without_database():
                self.degraded = self.degraded or "fallback"
            if self.route.invalidates and self.started and self.scope is not None:
                self.table.services.invalidations.invalidate((url_tag(self.scope["path"]),))
        self.refusable = self.markable = False
        if not self.degraded:
            return start
        return {**start, "headers": marked(start.get("headers", ()), self.degraded)}

    async def receive(self) -> Message:
        self._inbox = self._inbox or Inbox(self._receive)
        return await self._inbox()

    async def _receive_body(self) -> Message:
        message = await self._receive()
        if not self.body and len(body := message.get("body") or b"") <= LARGEST_PEEKED:
            self.body = body
        return message

    def watch_client(self) -> None:
        shared = self.tags is not None  # Other clients may be waiting for a page's load.
        if not (self._watched or self.unsafe or shared) and self.markable and self.task:
            self._watched = True
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.task.get_loop().call_soon_threadsafe(self._listen)

    def identity(self) -> tuple[int | None, tuple[int, ...]]:
        if (scope := self.scope) is None:
            return self._caller, ()
        if self._caller is None:
            given = self.given or self.table.services.known_callers.of(scope)
            self._caller = number_of(default_caller(scope)[0] if given is None else given)
        return self._caller, keys_of(scope, self.body)

    def caller_name(self) -> str | None:
        if (scope := self.scope) is None:
            return None
        given = self.given or self.table.services.known_callers.of(scope)
        who, secret = default_caller(scope) if given is None else (given, is_secret(given, scope))
        return self.table.flags.name_of(who, secret=secret) if who else None

    def name_caller(self, name: str) -> bool:
        if (scope := self.scope) is None:
            return False
        self.table.services.known_callers.learn(scope, name)
        before, self.given, self._caller = self._caller, name, number_of(name)
        return before not in (None, self._caller)

    def _review(self) -> None:
        """Settle the outcome, and note if the endpoint has succeeded without the database."""
        if self.started and 0 < self.status < 400 and self.outcome in ("served", "loaded"):
            self.route_state.optional |= self.failure is not None or not self.checkouts
            if self.failure is not None and self.failure.reason == "unreachable":
                self.route_state.several_gates = True  # It fails over, so the door must let it.
        if self.failure is not None and self.outcome == "served" and not self.recovered:
            self.outcome = "failed"  # The app caught the error and answered by itself.
        self.outcome = self.degraded or self.outcome

    def _answers_without_database(self) -> bool:
        """Whether the app has caught a failure and made do, rather than retried or failed over."""
        if self.failure is None or not self.replaceable:
            return False
        if self.failure.reason in _OUTAGES and self.lane.tier is not Tier.PROTECTED:
            return False  # It may have turned to a database that is not guarded.
        return not self.recovered or self.failed_statement is not None

    async def _send_start(self, start: Message) -> None:
        # The framework sends its 500 for an unhandled exception first, and then raises that.
        failed = self.failure is not None or caused_by_overload(sys.exception() or Exception())
        if start["status"] == 500 and failed and self.replaceable:
            self._send = self._held = Held(self._send)
        start = self.begin_response(start)
        if (receipt := self.receipt) is not None:
            self.receipt = None  # The next request may reach any worker, so all must have it.
            await receipt.wait(TaskParker())
        await self._send(start)

    async def _send_and_queue(self, message: Message) -> None:
        """Send the last message, then queue, so that background tasks do not wait in threads."""
        await self._send(message)
        if not self.enters_at_once(False):
            await self.queue_up(False, TaskParker())

    async def _answer_for(
        self, error: Exception, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        """Send a 503 or a fixed fallback in place of an exception, if that tells no lie."""
        route, held, is_http = self.route, self._held, scope["type"] == "http"
        unsent = not (self.status and is_http) or (held is not None and not held.released)
        if not (unsent and self.has_client and self.replaceable and caused_by_overload(error)):
            if self.outcome != "refused":
                self.outcome, self.degraded = "failed", ""
            if held is not None:
                await held.release()
            return False
        failure = error if isinstance(error, Overloaded) else self.failure or Overloaded()
        if is_http:
            cors = [link for link in route.links() if isinstance(link, CORSMiddleware)]
            answer = partial(route.degrade, failure=failure, arrived=False)
            await through(cors, answer)(scope, receive, send)
        else:
            await route.turn_away(scope, receive, send, failure, accepted=bool(self.status))
        return True

    def _listen(self) -> None:
        if self.scope is not None and self.refusable and self.table.flags.enforcing:
            self._inbox = self._inbox or Inbox(self._receive)
            self._inbox.listen(self._client_left)

    def _client_left(self) -> None:
        self.gone = self.refusable


class LoadRequest(HttpRequest):
    """The context of a page's load that runs in a task of its own. It answers to no client."""

    has_client = False
