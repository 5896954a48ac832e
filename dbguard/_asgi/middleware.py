"""The middleware, which opens each request's record before all other middleware."""

import contextlib
from collections.abc import Awaitable
from typing import Any, Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi.answers import Answer
from dbguard._asgi.frameworks import REQUEST
from dbguard._asgi.public import PublicRoute
from dbguard._asgi.request import HttpRequest
from dbguard._asgi.route import DEFAULT_REFUSAL
from dbguard._asgi.services import Services
from dbguard._asgi.site import Site
from dbguard._asgi.table import Table

_LIFESPAN = "dbguard.lifespan"


class _Guard(Protocol):
    _services: Services


class GuardMiddleware:
    """Gives each request its route's lane, and answers for its endpoint when the database cannot.

    Args:
        app: The app, as passed by ``add_middleware``.
        guard: The guard of the app's engines.
        refusal: Replaces the body of the 503: a JSON value, a `Response`, or a sync or async
            function of the request. The status stays 503.
    """

    def __init__(self, app: ASGIApp, guard: _Guard, *, refusal: Any = None) -> None:
        if not isinstance(getattr(guard, "_services", None), Services):
            raise TypeError(f"guard must be a Guard, not {type(guard).__name__}")
        self.app = app
        self._services, self._flags = guard._services, guard._services.flags
        self._services.has_middleware = True
        self._refusal = DEFAULT_REFUSAL if refusal is None else Answer("refusal", refusal)
        self._site = Site(self._services, self, self._enter, self._refusal)
        # Wrapped around a FastAPI app, this runs before the app has applied its own root path.
        self._root_path: str = getattr(self._site.router, "root_path", "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._enter(self.app, scope, receive, send)

    def _enter(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        # Not a coroutine, since every request would pay for its frame.
        if scope["type"] != "http" and scope["type"] != "websocket":
            first = scope["type"] == "lifespan" and scope.get(_LIFESPAN) is not self._services
            return self._lifespan(app, scope, receive, send) if first else app(scope, receive, send)
        table, flags, method = self._site.table, self._flags, scope.get("method")
        if table is not None:
            flags.refresh()
        if self._root_path:
            scope["root_path"] = self._root_path
        if not table or flags.overridden or scope.get(REQUEST) or len(table.routes) != table.length:
            if (table := self._table_for(scope)) is None:
                return app(scope, receive, send)
        elif table.shortcuts and (page := table.shortcuts.get((scope["path"], method))):
            if (replay := page[0].replay(scope, send)) is not None:
                return replay
            if page[0].shared:
                return self._ask_redis_first(*page, app, scope, receive, send)
            table = self._site.latest(table)
        return HttpRequest(table, scope).run(app, scope, receive, send)

    async def _ask_redis_first(
        self,
        public: PublicRoute,
        tags: tuple[str, ...],
        app: ASGIApp,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        table = self._site.latest(public.table)
        if table is not public.table or not await public.replay_shared(tags, scope, send):
            await HttpRequest(table, scope).run(app, scope, receive, send)

    def _table_for(self, scope: Scope) -> Table | None:
        """The table for a request, or None if this middleware is only to pass that on."""
        services, outer = self._services, scope.get(REQUEST)
        if outer is not None and outer.scope is None:
            outer = None  # It has ended, and a copy of its scope is being used again.
        if services.lifecycle.closed:
            return None
        if outer is not None and outer.table is None:  # The request comes from `warm`.
            outer.table = self._site.start(scope, warming=True)
        if outer is not None and outer.table.services is services:
            if self._refusal is not DEFAULT_REFUSAL:
                outer.refusal = self._refusal  # A mounted app may have its own.
            return None
        table = self._site.table or self._site.start(scope)
        if table is None or self._flags.mode == "off":
            return None
        if outer is not None:
            outer.final = True  # The other guard will not see the handler start.
        return self._site.latest(table)

    async def _lifespan(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        running, services = contextlib.AsyncExitStack(), self._services
        scope[_LIFESPAN] = services
        services.targets.setdefault(self._site, [])  # From now on, this process serves an app.

        async def receive_event() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await running.aclose()  # Before the app closes its engines.
            return message

        async def send_event(message: Message) -> None:
            # Start only now, since the app's own start-up may add routes, rules and engines. An
            # exception here unwinds that start-up, and the app reports it to the server.
            if message["type"] == "lifespan.startup.complete" and not services.lifecycle.closed:
                services.state = scope.get("state", {})
                self._site.start(scope)
                await running.enter_async_context(services.lifecycle.lifespan())
            await send(message)

        async with running:
            await app(scope, receive_event, send_event)
