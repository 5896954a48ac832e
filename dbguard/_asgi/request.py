"""One request, and the inner piece of the middleware, which stands in for its endpoint."""

import contextlib
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._adapters import opentelemetry
from dbguard._asgi.bodies import Recorder
from dbguard._asgi.callers import default_caller, is_secret, keys_of, number_of
from dbguard._asgi.hangups import Inbox
from dbguard._asgi.public import url_tag
from dbguard._asgi.responder import Responder
from dbguard._asgi.route import Route
from dbguard._asgi.table import Hook, Table
from dbguard._cache.filter.lookups import Doubts, learn
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.route_state import RouteState
from dbguard._core.waiting import TaskParker

_SAFE = frozenset({"GET", "HEAD", "OPTIONS", "QUERY"})


class HttpRequest(RequestContext):
    """The context of an HTTP request, or of a websocket, whose handshake counts as a GET."""

    degrade: Callable[[Scope, Receive, Send, Overloaded], Awaitable[None]] | None = None
    """For a page's load: what answers after a refusal, in place of `Route.degrade`."""
    _watched = False
    _caller: int | None = None
    _body = b""
    """The start of a JSON body, if the request had to queue at the door."""
    _given: str | None = None
    """The caller's name according to `Guard(caller=)`, if that gave one."""

    def __init__(self, table: Table, route: Route, scope: Scope) -> None:
        RequestContext.__init__(self, route.state)
        self.table, self.route = table, route
        self.path, self._method = scope["path"], scope.get("method", "GET")
        self.unsafe = self._method not in _SAFE
        self.opened = self.started = False
        """Its context has been opened, and its handler has started."""
        self.scope: Scope | None = None
        """Set only while the request is open, since the scope refers back to this object."""
        self.from_server: Receive | None = None
        self._inbox: Inbox | None = None
        self.outcome = "served"
        """The outcome to count at the end. Empty if dbguard has answered, and counted that."""

    def arrive(self, hook: Hook, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Take over from the endpoint's hook, once the request has passed all middleware."""
        route, table = self.route, self.table
        if hook is not route.hook or (
            self.opened
            and (scope["path"] != self.path or scope.get("method", "GET") != self._method)
        ):
            route = self._reroute(hook, scope)
        if route.direct is None:
            route.direct = table.is_direct(route)
        if table.services.callers is not None:
            self._given, self._caller = table.services.callers.of(scope), None
        if table.traced:
            send = opentelemetry.annotating(send, self)
        if self.stored and route.fallback is not None and not self.unsafe:
            self._forget_commits()
        if route.public is None and route.existence is None and not table.flags.overridden:
            return Responder(self, True).run(hook.app, scope, receive, send)
        stand_in = partial(self._stand_in, hook.app)
        if self.opened:
            return stand_in(scope, receive, send)
        return Responder(self, False).run(stand_in, scope, receive, send)

    @property
    def replaceable(self) -> bool:
        """Whether dbguard may still answer "try again", since nothing can have been done."""
        stored = self.stored or (self.unsafe and self.committed_call)
        return not (stored or self.started) and self.table.flags.enforcing

    @property
    def is_head(self) -> bool:
        return bool(self._method == "HEAD")

    def for_load(self, scope: Scope) -> "HttpRequest":
        """A context for the same request, in which a page's load may outlast the response."""
        twin = HttpRequest(self.table, self.route, scope)
        twin._given = self._given
        twin.divert(self.route_state)
        return twin

    def identity(self) -> tuple[int | None, tuple[int, ...]]:
        if (scope := self.scope) is None:
            return self._caller, ()
        if self._caller is None:
            self._caller = number_of(
                default_caller(scope)[0] if self._given is None else self._given
            )
        return self._caller, keys_of(scope, self._body)

    def caller_name(self) -> str | None:
        if (scope := self.scope) is None:
            return None
        given = self._given
        who, secret = default_caller(scope) if given is None else (given, is_secret(given, scope))
        return self.table.flags.name_of(who, secret=secret) if who else None

    async def receive(self) -> Message:
        return await self._open_inbox().receive()

    def watch_client(self) -> None:
        shared = self.tags is not None  # Other clients may be waiting for a page's load.
        if (
            not (self._watched or self.unsafe or shared)
            and self.from_server
            and (task := self.task)
        ):
            self._watched = True
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                task.get_loop().call_soon_threadsafe(self._listen)

    def divert(self, state: RouteState) -> None:
        """Move the request to the lane of `state`, unless its response has ended."""
        if self.stage is self.route_state:
            self.route_state, self.stage = state, state

    @property
    def is_last_chance(self) -> bool:
        """Whether the request cannot be refused once it has passed the door."""
        return self.unsafe and self.refusable and not self.route.reads

    async def admit(self, scope: Scope, receive: Receive) -> None:
        """Queue at the door, or raise `Overloaded`."""
        if self.table.flags.exhausted:
            if self.is_last_chance:
                self.refuse_as_exhausted()
            return
        if isinstance(receive, Recorder):
            self._body = await receive.peek(scope)
        await self.queue_up(self.is_last_chance, TaskParker())

    def start(self) -> None:
        if not self.route.reads and self.table.flags.enforcing:
            self.started, self.refusable = True, False

    def outdate_page(self) -> None:
        self.table.services.invalidations.invalidate((url_tag(self.path),))

    def end(self) -> None:
        if (stage := self.stage) is not self.route_state and stage is not None:
            stage.optional = True  # Few requests have anything to do after their response.
        self.move(None)
        self.scope = None
        if self._inbox is not None:
            self._inbox.close()
        if self.failure is not None and self.outcome == "served" and not self.recovered:
            self.outcome = "failed"  # The app caught the error and answered by itself.
        if self.outcome:
            self.route.count(self.outcome)

    def _forget_commits(self) -> None:
        """What middleware has committed, as a sign-in may, does not cost a read its fallback."""
        if not self.table.services.databases.has_changes():
            self.wrote, self.stored, self.refusable = False, False, True

    def _open_inbox(self) -> Inbox:
        if self._inbox is None:
            self._inbox = Inbox(cast(Receive, self.from_server), partial(_left, weakref.ref(self)))
        return self._inbox

    def _listen(self) -> None:
        if self.scope is not None and self.refusable and self.table.flags.enforcing:
            self._open_inbox().listen()

    def _is_shut_out(self) -> bool:
        flags = self.table.flags
        applies = bool(flags.degraded_callers) and not self.route.exempt
        return applies and flags.shuts_out(self.caller_name())

    def _reroute(self, hook: Hook, scope: Scope) -> Route:
        """Switch to the route that the router picked, after middleware rewrote the request."""
        self.route = route = self.table.at(hook, scope)
        self.path, self.unsafe = scope["path"], scope.get("method", "GET") not in _SAFE
        if self.stage is self.route_state:
            self.move(route.state)
            self.started, self.refusable = False, not self.stored
            self.route_state, self.deadline = route.state, route.state.deadline
            self.supervised |= self.deadline is not None
        return route

    async def _stand_in(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        route, public = self.route, self.route.public
        if not self.table.flags.enforcing:
            return await Responder(self, True).run(app, scope, receive, send)
        if self.table.degraded(route) or self._is_shut_out():
            self.outcome, self.refusable = "", False
            if public is None or not await public.without_load(scope, send):
                await route.degrade(scope, receive, send)
            return None
        if public is not None and (replay := public.replay(scope, send, self)) is not None:
            self.outcome, self.refusable = "", False
            return await replay
        parameters = scope.get("path_params", {})
        if route.existence and (doubts := route.existence.doubts(route.values(parameters))):
            self.divert(route.state.unknown_keys)
            send = _learning(doubts, send)
        if public is not None:
            return await public.serve(self, scope, receive, send)
        return await Responder(self, True).run(app, scope, receive, send)


def _left(reference: "weakref.ref[HttpRequest]") -> None:
    if (request := reference()) is not None and request.refusable:
        request.gone = True


def _learning(doubts: Doubts, send: Send) -> Send:
    async def send_watched(message: Message) -> None:
        if message["type"] == "http.response.start":
            degraded = any(name == b"x-dbguard" for name, _ in message.get("headers", ()))
            if not degraded and (message["status"] < 300 or message["status"] == 304):
                learn(doubts)
        await send(message)

    return send_watched
