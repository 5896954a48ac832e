"""The middleware, which opens each request's record before all other middleware."""

import contextlib
import inspect
import threading
from collections.abc import Awaitable
from typing import Any, Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi import frameworks
from dbguard._asgi.answers import Answer
from dbguard._asgi.discovery import router_of
from dbguard._asgi.frameworks import REQUEST
from dbguard._asgi.public import PublicRoute
from dbguard._asgi.request import HttpRequest
from dbguard._asgi.route import DEFAULT_REFUSAL
from dbguard._asgi.services import Services
from dbguard._asgi.table import Site, Table
from dbguard._core.log import logger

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
        self._site = Site(app, router := router_of(app), "", self._refusal, self._latest)
        # Wrapped around a FastAPI app, this runs before the app has applied its own root path.
        self._root_path: str = getattr(router, "root_path", "")
        self._started = False
        self._table: Table | None = None
        """The table whose hooks are in place. There is none while the guard has only been off."""
        self._changes = contextlib.ExitStack()
        self._lock = threading.RLock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._enter(self.app, scope, receive, send)

    def _enter(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        # Not a coroutine, since every request would pay for its frame.
        if scope["type"] != "http" and scope["type"] != "websocket":
            first = scope["type"] == "lifespan" and scope.get(_LIFESPAN) is not self._services
            return self._lifespan(app, scope, receive, send) if first else app(scope, receive, send)
        table, flags, method = self._table, self._flags, scope.get("method")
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
            table = self._latest(table)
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
        table = self._latest(public.table)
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
            outer.table = self._start(scope, lifespan=True, needed=True)
        if outer is not None and outer.table.services is services:
            if self._refusal is not DEFAULT_REFUSAL:
                outer.refusal = self._refusal  # A mounted app may have its own.
            return None
        if (table := self._table or self._start(scope)) is None or self._flags.mode == "off":
            return None
        if outer is not None:
            outer.final = True  # The other guard will not see the handler start.
        return self._latest(table)

    async def _lifespan(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        running, services = contextlib.AsyncExitStack(), self._services
        scope[_LIFESPAN] = services
        services.targets.setdefault(self, [])  # From now on, this process serves an app.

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
                self._start(scope, lifespan=True)
                await running.enter_async_context(services.lifecycle.lifespan())
            await send(message)

        async with running:
            await app(scope, receive_event, send_event)

    def _start(self, scope: Scope, *, lifespan: bool = False, needed: bool = False) -> Table | None:
        """Check the rules the first time, and put the hooks in place unless the guard is off."""
        services = self._services
        with self._lock:
            self._flags.refresh()
            wanted, first = needed or self._flags.mode != "off", not self._started
            if self._table is None and (first or wanted):
                with contextlib.ExitStack() as changes:
                    changes.callback(self._unhook)
                    self._settle_in(scope, changes)
                    self._table = self.build()
                    if wanted:
                        self._changes = changes.pop_all()
            if first:
                self._started = True
                services.rules.watchers.append(self._rebuild)
                services.lifecycle.on_close.append(lambda: self._changes.close())
                services.lifecycle.start()
                if not lifespan:
                    services.without_lifespan()
        return self._table

    def _settle_in(self, scope: Scope, changes: contextlib.ExitStack) -> None:
        """Find the app's router. If this was added to an app, move outside all its middleware."""
        app, stack, router = scope.get("app"), self.app, router_of(self.app)
        given = (x for entry in entries_of(app) for x in (*entry.args, *entry.kwargs.values()))
        added = any(getattr(each, "_services", None) is self._services for each in given)
        # A middleware that is a closure hides the router.
        router = router or getattr(app, "router", None)
        if added and router is getattr(app, "router", None):
            try:
                stack = frameworks.move_outside(app, self, self._enter, changes)
            except frameworks.CHANGED as error:
                problem = "dbguard cannot get outside other middleware, so add GuardMiddleware last"
                frameworks.log.problem(problem, error)
        # Nothing leads from a mounted app to the one that it is mounted in.
        mounted = scope["type"] != "lifespan" and "router" in scope
        outside = "of the app that this one is mounted in" if mounted else ""
        self._site = Site(stack, router, outside, self._refusal, self._latest)

    def build(self) -> Table:
        services = self._services
        table = Table(services, self._site, running=self._started)
        if services.rules.need_engine and not services.engines.expected:
            table.unhook()
            raise ValueError(
                "This Guard has declared routes but no engine, so it can protect nothing. Pass "
                "the engine to Guard(...), or call guard.attach(engine) or guard.attach_all() "
                "before start-up ends."
            )
        services.targets[self] = [row.target for row in table.rows]
        return table

    def _rebuild(self) -> None:
        with self._lock:
            old, new = self._table, self.build()
            self._table = old and new
            (old or new).unhook()

    def _unhook(self) -> None:
        if self._table is not None:
            self._table.unhook()
        self._table = None

    def _latest(self, table: Table) -> Table:
        """Take in routes that have changed since start-up. An error must not fail a request."""
        if (present := self._table) is not None and present.is_outdated():
            try:
                self._rebuild()
            except (TypeError, ValueError) as error:
                present.note_routes()
                logger.error("The routes have changed, but dbguard keeps the old ones: %s", error)
        return self._table or table


def entries_of(app: Any) -> list[Any]:
    """The app's `add_middleware` entries that are dbguard's."""
    entries = (each for each in frameworks.added_to(app) if inspect.isclass(each.cls))
    return [each for each in entries if issubclass(each.cls, GuardMiddleware)]
