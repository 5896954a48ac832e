"""One request's way through the app, and the replacement of its answer if it was refused."""

from collections import deque
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._adapters.asgi.answers import marked
from dbguard._adapters.asgi.route import Route
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, caused_by_overload

LARGEST_KEPT = 1 << 20
"""Bytes of an error response, or of a request body, that are kept in memory."""
_LAST_PARTS = frozenset({"http.response.body", "http.response.pathsend"})
SAFE = frozenset({"GET", "HEAD", "OPTIONS"})


class Exchange(RequestContext):
    """Apps turn exceptions into 500s, 400s and empty 200s, so the gate's own record decides.

    An error response that follows a refusal is held back until the app has returned. A
    dependency may still commit on its way out, and then the app's answer must stand.
    """

    __slots__ = ("_held", "_held_size", "_send", "_status", "outcome", "path", "route", "scope")

    async def run(
        self, route: Route, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        route_state = self.route_state
        self.route, self.scope, self.path = route, scope, scope["path"]
        self._send = send
        self._status = 0
        self._held: list[Message] | None = None
        self.outcome = "served"
        if self.unsafe and route.fallback is not None and route.fallback.reads_request:
            receive = _Recorder(receive)
        token = current.set(self)
        try:
            try:
                thread_queue = route_state.during
                if thread_queue.threaded and not self.try_enter(thread_queue):
                    await self.enter(thread_queue)
                if route_state.early is not None:
                    await route_state.early.get(self)
                await app(scope, receive, self.send)
            except Exception as error:
                if self._status or self.committed or not caused_by_overload(error):
                    self.outcome = "failed"
                    await self._release()
                    raise
                self.failure = self.failure or Overloaded()
            else:
                if self._held is None:
                    if self._status < 400 and (self.failure or not self.connected):
                        self.route_state.optional = True
                    return
                if self.committed:
                    await self._release()
                    return
            self.route_state.note_refusal(self.failure)
            self.outcome = ""  # The route counts what it makes.
            if isinstance(receive, _Recorder):
                receive = receive.replay
            await self.route.degrade(self.scope, receive, send, self.failure or Overloaded())
        finally:
            current.reset(token)
            if self.inside:
                self.leave()
            self.thread_queue = self.deadline = None
            if self.tasks is not None:
                self.learn_tasks(succeeded=0 < self._status < 400)
            if route_state.early is not None:
                route_state.early.drop(self.owner)
            if self.outcome:
                self.route.count(self.outcome)
            del self.scope  # It may lead to a session, and back here.

    def reroute(self, route: Route, scope: Scope) -> None:
        """Middleware has rewritten the request, and it turns out to be for `route`."""
        self.path = scope["path"]
        if route is not self.route and self.thread_queue is self.route_state.during:
            self.move(route.route_state.during)
            self.route, self.scope, self.route_state = route, dict(scope), route.route_state
            self.deadline = route.route_state.deadline
            self.supervised = self.deadline is not None

    def send(self, message: Message) -> Awaitable[None]:
        # Not a coroutine itself: most messages need only a look, and this saves a frame for each.
        kind = message["type"]
        if self._held is not None:
            return self._hold(self._held, message)
        if kind == "http.response.start":
            if self.failure is not None and not self.committed:
                if message["status"] >= 400:
                    self._held, self._held_size = [], 0
                    return self._hold(self._held, message)
                self.degraded = "fallback"  # The app's own.
            if self.degraded:
                self.outcome = self.outcome and self.degraded
                message = {**message, "headers": marked(message.get("headers", ()), self.degraded)}
            self._status = message["status"]
        elif kind in _LAST_PARTS and not message.get("more_body") and self.thread_queue is not None:
            self.move(after := self.route_state.after)
            if after.threaded:
                return self._send_and_queue(message)
        return self._send(message)

    async def _send_and_queue(self, message: Message) -> None:
        """Background tasks start when this returns, so here is where they can wait off-thread."""
        await self._send(message)
        await self.enter(self.route_state.after)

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


class Watched(RequestContext):
    """A request in `observe` mode, which has its lanes and nothing else done to it."""

    __slots__ = ()

    async def run(
        self, route: Route, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        status, outcome = 0, "failed"

        def watch(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            if (
                message["type"] in _LAST_PARTS
                and not message.get("more_body")
                and self.thread_queue
            ):
                self.move(self.route_state.after)
            return send(message)

        token = current.set(self)
        try:
            await app(scope, receive, watch)
            outcome = "served"
        finally:
            current.reset(token)
            self.move(None)
            self.learn_tasks(succeeded=0 < status < 400)
            route.count(outcome)


class SocketExchange(RequestContext):
    """One websocket, from its handshake to its end."""

    __slots__ = ()

    async def run(
        self, route: Route, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        answered = False

        async def watch(message: Message) -> None:
            nonlocal answered
            answered = True
            await send(message)

        token = current.set(self)
        try:
            await self.enter(self.route_state.during)
            await app(scope, receive, watch)
        except Exception as error:
            if not caused_by_overload(error):
                route.count("failed")
                raise
            failure = self.failure or Overloaded()
            await route.turn_away(scope, receive, send, failure, accepted=answered)
        else:
            route.count("served")
        finally:
            current.reset(token)
            self.move(None)
            self.tasks = None


class _Recorder:
    """Keeps a request's body, so that a fallback can read it after the app has."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._size = 0

    async def __call__(self) -> Message:
        message = await self._receive()
        self._size += 1 + len(message.get("body", b""))
        if self._size <= LARGEST_KEPT:
            self._messages.append(message)
        return message

    async def replay(self) -> Message:
        if self._size > LARGEST_KEPT:
            return {"type": "http.disconnect"}
        return self._messages.popleft() if self._messages else await self._receive()
