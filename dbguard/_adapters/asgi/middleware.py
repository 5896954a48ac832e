"""The ASGI middleware."""

import asyncio
import contextlib
from collections.abc import Awaitable
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._adapters import opentelemetry as tracing
from dbguard._adapters.asgi import stack
from dbguard._adapters.asgi.anonymous import AnonymousRequest
from dbguard._adapters.asgi.answers import Answer
from dbguard._adapters.asgi.discovery import router_of
from dbguard._adapters.asgi.exchange import SAFE, Exchange, SocketExchange, Watched
from dbguard._adapters.asgi.executors import follow_requests
from dbguard._adapters.asgi.existence import look_up
from dbguard._adapters.asgi.outposts import EXCHANGE, FOUND, Inner, Outer, front
from dbguard._adapters.asgi.public import PublicRoute
from dbguard._adapters.asgi.route import DEFAULT_REFUSAL, REFUSED, Route
from dbguard._adapters.asgi.table import Row, Table
from dbguard._adapters.asgi.warming import Warming
from dbguard._core.context import current
from dbguard._core.policy import WEBSOCKET

_BYPASS = (b"cache-status", b"dbguard; fwd=bypass")


class GuardMiddleware:
    """Gives each request its route's lane, and answers for it when the database cannot.

    Args:
        app: The app, as passed by ``add_middleware``.
        guard: The guard of the app's engines.
        refusal: Replaces the body of the 503: a JSON value, a `Response`, or a sync or async
            function of the request. The status stays 503.
    """

    def __init__(self, app: ASGIApp, guard: Any, *, refusal: Any = None) -> None:
        if not hasattr(guard, "_components"):
            raise TypeError(f"guard must be a Guard, not {type(guard).__name__}")
        self.app = app
        self._services = guard._components.services
        self._flags = self._services.flags
        self._traced = False
        self._refusal = DEFAULT_REFUSAL if refusal is None else Answer("refusal", refusal)
        self._table: Table | None = None
        self._wrapper: ASGIApp | None = None
        self._outermost: dict[int, ASGIApp | None] = {}
        self._router, self._cors = router_of(app)
        # Wrapped around a FastAPI app, this runs before the app has applied its own root path.
        self._root_path: str = getattr(self._router, "root_path", "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope["type"]
        if kind == "http":
            method = scope["method"]
        elif kind == "websocket":
            method = WEBSOCKET
        else:
            await (self._lifespan if kind == "lifespan" else self.app)(scope, receive, send)
            return
        request = current.get()
        if request is not None and scope.get("dbguard") is self._services:
            await self.app(scope, receive, send)  # The same guard again, on a mounted app.
            return
        scope["dbguard"] = self._services
        table = self._table or self._start(scope)
        if self._root_path:
            scope["root_path"] = self._root_path
        unready = scope.pop(FOUND, None)
        entry = unready or table.find(method, scope)
        if entry is None and table.outdated:
            entry = self._build().find(method, scope)
        route, public = entry or table.unmatched
        if self._traced and not isinstance(request, AnonymousRequest):
            send = tracing.annotating(send, route.name, self._services.cache.clock)
        if (
            request is not None
            and isinstance(request, AnonymousRequest)
            and request.expected_at is self
        ):
            key = None if public is None else public.key(scope)
            await self.app(scope, receive, request.arrive(key, send))
        elif request is not None and isinstance(request, Warming):
            await request.arrive(route.name, public, scope, receive, send)
        elif (
            request is not None and scope.get(EXCHANGE) is request and isinstance(request, Exchange)
        ):
            await self._within(request, table, route, public, scope, receive, send)
        elif self._flags.overridden and (not self._flags.enforcing or table.degraded(route)):
            await self._as_switched(route, public, scope, receive, send)
        elif kind == "websocket":
            await SocketExchange(route.route_state, True).run(route, self.app, scope, receive, send)
        elif public is None and route.existence is None:
            route_state = route.route_state
            if route_state.refusals and route_state.shut():
                await route.degrade(scope, receive, send, REFUSED)
                return
            if unsafe := method not in SAFE:
                follow_requests(asyncio.get_running_loop())
            await Exchange(route_state, unsafe).run(route, self.app, scope, receive, send)
        elif public and not unready and (replay := public.replay(scope, receive, send)):
            await replay
        elif route.existence is not None and not (public is not None and public.knows(scope)):
            await look_up(route, partial(self._serve, route, public), scope, receive, send)
        else:
            await self._serve(route, public, scope, receive, send)

    async def _within(
        self, outer: Exchange, table: Table, route: Route, public: PublicRoute | None, *call: Any
    ) -> None:
        """The exchange began further out, so only what dbguard answers itself is left to do."""
        scope, receive, send = call
        outer.reroute(route, scope)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if public is not None:
                if (replay := public.replay(scope, receive, send)) is not None:
                    return await replay
                if await public.load(scope, receive, send):
                    return None
                send = _bypassing(send)
            outer.outcome = "served"
            return await self.app(scope, receive, send)

        outer.outcome = ""  # Whatever answers counts it.
        if table.degraded(route):
            await self._as_switched(route, public, scope, receive, send)
        elif route.existence is not None and not (public is not None and public.knows(scope)):
            await look_up(route, app, scope, receive, send)
        else:
            await app(scope, receive, send)

    def _rows(self) -> list[Row]:
        """Each route with its policy, for `dbguard routes`."""
        return self._build().rows

    async def _as_switched(
        self, route: Route, public: PublicRoute | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._flags.mode == "off":
            await self.app(scope, receive, send)
        elif self._flags.mode == "observe":
            watched = Watched(route.route_state, scope.get("method") not in SAFE)
            await watched.run(route, self.app, scope, receive, send)
        elif scope["type"] == "websocket":
            await route.turn_away(scope, receive, send, REFUSED, accepted=False)
        elif public is None or not await public.without_load(scope, receive, send):
            await route.degrade(scope, receive, send, REFUSED)

    def _serve(
        self, route: Route, public: PublicRoute | None, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        if public is not None:
            return self._load(route, public, scope, receive, send)
        exchange = Exchange(route.route_state, scope["method"] not in SAFE)
        return exchange.run(route, self.app, scope, receive, send)

    async def _load(
        self, route: Route, public: PublicRoute, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if not await public.load(scope, receive, send):
            await self._serve(route, None, scope, receive, _bypassing(send))

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        running = contextlib.AsyncExitStack()

        async def receive_event() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await running.aclose()  # Before the app closes its engines.
            return message

        async def send_event(message: Message) -> None:
            # Only now, since the app's own start-up may add routes and rules. An exception
            # unwinds that start-up, and the app reports it to the server as a failure.
            if message["type"] == "lifespan.startup.complete":
                self._services.state = scope.get("state", {})
                self._start(scope)
                await running.enter_async_context(self._services.running())
            await send(message)

        async with running:
            await self.app(scope, receive_event, send_event)

    def _start(self, scope: Scope) -> Table:
        if self._router is None:  # Hidden behind middleware that is a closure.
            self._router = getattr(scope.get("app"), "router", None)
        first, self._traced = self._table is None, tracing.active()
        self._wrapper = stack.outermost_caller() or self._wrapper
        table = self._build()
        if first:
            self._services.rules.watchers.append(self._build)
            self._post_outposts(scope)
            # A warming may come before the lifespan, or from a process that serves nobody.
            self._services.serving(scope["type"] == "lifespan" or type(current.get()) is Warming)
        return table

    def _post_outposts(self, scope: Scope) -> None:
        def find(scope: Scope) -> Route:
            table = self._table or self._build()
            return (table.find(scope["method"], scope) or table.unmatched)[0]

        follow_requests(asyncio.get_running_loop())
        app = self._router if hasattr(self._router, "user_middleware") else scope.get("app")
        outside, inside = stack.neighbours(app, type(self))
        if outside and (link := stack.ahead_of_custom(app)) is not None:
            link.app = Outer(link.app, find, self._flags)
        if not self._traced and stack.only_errors_ahead(scope.get("app"), self):
            owner = scope["app"]
            owner.middleware_stack = front(owner.middleware_stack, self._services, self)
        if inside and (router := getattr(app, "router", None)) is not None:
            router.middleware_stack = Inner(router.middleware_stack, find)

    def _build(self) -> Table:
        self._table = Table(
            self._services, self._router, self._cors, self._refusal, top=self._top, middleware=self
        )
        return self._table

    def _top(self, scope: Scope) -> tuple[ASGIApp, dict[str, Any]] | None:
        """The outermost app, which may be a wrapper, or one that this one is mounted on."""
        top = self._wrapper
        if top is None and "router" in scope:
            if id(router := scope["router"]) not in self._outermost:
                self._outermost[id(router)] = stack.app_of(router)
            top = self._outermost[id(router)]
        elif top is None:
            top = scope.get("app", self)
        return None if top is None else (top, self._services.state)


def _bypassing(send: Send) -> Send:
    async def send_marked(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), _BYPASS]}
        await send(message)

    return send_marked
