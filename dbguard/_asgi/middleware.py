"""The outer piece of the middleware. It runs before all other middleware, wherever it is added."""

import contextlib
import inspect
from collections.abc import Awaitable
from functools import partial
from typing import Any, Protocol

from starlette.applications import Starlette
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._asgi import frameworks
from dbguard._asgi.answers import Answer
from dbguard._asgi.discovery import Endpoint, discover, router_of
from dbguard._asgi.public import PublicRoute
from dbguard._asgi.request import HttpRequest
from dbguard._asgi.responder import Responder
from dbguard._asgi.route import DEFAULT_REFUSAL, Route
from dbguard._asgi.services import REQUEST, Services, without_middleware
from dbguard._asgi.table import Table, targets_of
from dbguard._core.log import logger
from dbguard._core.policy import WEBSOCKET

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
        frameworks.check()
        self.app = app
        self._services, self._flags = guard._services, guard._services.flags
        without_middleware.discard(self._services)
        self._refusal = DEFAULT_REFUSAL if refusal is None else Answer("refusal", refusal)
        self._table: Table | None = None
        self._router = router_of(app)
        self._outside = ""
        # Wrapped around a FastAPI app, this runs before the app has applied its own root path.
        self._root_path: str = getattr(self._router, "root_path", "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._enter(scope, receive, send)

    def _enter(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        # Not a coroutine, since every request would pay for that.
        kind, flags = scope["type"], self._flags
        if kind != "http" and kind != "websocket":
            first = kind == "lifespan" and scope.get(_LIFESPAN) is not self._services
            return (self._lifespan if first else self.app)(scope, receive, send)
        if self._root_path:
            scope["root_path"] = self._root_path
        if REQUEST in scope and self._passes_on(scope):
            return self.app(scope, receive, send)
        table, method = self._table or self._start(scope), scope.get("method", WEBSOCKET)
        route = table.find(method, scope)
        if route is None or len(table.routes) != table.length or table.clock() >= table.check_at:
            table = self._rebuild(table) if table.is_outdated() else table
            route = table.find(method, scope) or table.unmatched
        flags.refresh()
        if flags.overridden:
            if flags.mode == "off":
                return self.app(scope, receive, send)
        elif route.direct and route.public is not None:
            if (replay := route.public.replay(scope, send)) is not None:
                return replay
            if route.public.shared:
                return self._ask_redis_first(route.public, table, route, scope, receive, send)
        request = scope[REQUEST] = HttpRequest(table, route, scope)
        if route.direct:  # No middleware is in between, so the endpoint's hook does it all.
            return self.app(scope, receive, send)
        if route.hook is None and request.unsafe:  # No hook will say when its handler starts.
            request.start()
        return Responder(request, False).run(self.app, scope, receive, send)

    async def _ask_redis_first(
        self,
        public: PublicRoute,
        table: Table,
        route: Route,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        if not await public.replay_shared(scope, send):
            scope[REQUEST] = HttpRequest(table, route, scope)
            await self.app(scope, receive, send)

    def _passes_on(self, scope: Scope) -> bool:
        """Whether the request has already passed this guard's middleware further out."""
        request = scope[REQUEST]
        if request.stage is None:  # That request has ended, and its scope is being reused.
            return False
        if request.table is None:  # The request comes from `warm`.
            request.table = self._table or self._start(scope, lifespan=True)
        elif request.table.services is not self._services and request.unsafe:
            request.start()  # The outer guard will not see the handler start.
        return request.table.services is self._services

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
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
            if message["type"] == "lifespan.startup.complete":
                services.state = scope.get("state", {})
                self._start(scope, lifespan=True)
                await running.enter_async_context(services.lifecycle.lifespan())
            await send(message)

        async with running:
            await self.app(scope, receive_event, send_event)

    def _start(self, scope: Scope, *, lifespan: bool = False) -> Table:
        services, first = self._services, self._table is None
        if self._router is None:  # A middleware that is a closure hides the router.
            self._router = getattr(scope.get("app"), "router", None)
        if "router" in scope:  # This app is mounted in one that has no `GuardMiddleware`.
            self._outside = _middleware_around(scope["router"])
        table = self._build()
        if first:
            services.rules.watchers.append(self._build)
            services.lifecycle.start()
            if not lifespan:
                services.without_lifespan()
        return table

    def _refusal_for(self, endpoint: Endpoint) -> Answer:
        """The innermost `refusal` on the way to `endpoint`, as a mounted app may have its own."""
        found = self._refusal
        for link in (link for app in endpoint.apps[1:] for link in frameworks.chain(app)):
            if isinstance(link, GuardMiddleware) and link._refusal is not DEFAULT_REFUSAL:
                found = link._refusal
            for entry in added_to(link) if isinstance(link, Starlette) else ():
                if (given := entry.kwargs.get("refusal")) is not None:
                    found = Answer("refusal", given)
        return found

    def _rebuild(self, old: Table) -> Table:
        """Take in routes that have changed since start-up. An error must not fail a request."""
        try:
            return self._build()
        except (TypeError, ValueError) as error:
            old.note_routes()
            logger.error("The routes have changed, but dbguard must keep the old ones: %s", error)
            return old

    def _build(self) -> Table:
        services, running = self._services, self._table is not None
        table = Table(
            services,
            self.app,
            self._router,
            self._refusal_for,
            GuardMiddleware,
            running=running,
            outside=self._outside,
        )
        if services.rules.need_engine and not services.engines.expected:
            raise ValueError(
                "This Guard has declared routes but no engine, so it can protect nothing. Pass "
                "the engine to Guard(...), or call guard.attach(engine) or guard.attach_all() "
                "before start-up ends."
            )
        self._table, services.targets[self] = table, [row.target for row in table.rows]
        return table


def added_to(app: Starlette) -> list[Any]:
    """The app's `add_middleware` entries that are dbguard's."""
    entries = (each for each in app.user_middleware if inspect.isclass(each.cls))
    return [each for each in entries if issubclass(each.cls, GuardMiddleware)]  # type: ignore[arg-type]


def _middleware_around(router: Any) -> str:
    """The name of a custom middleware in the app of `router`, or in any that it mounts."""
    top = Endpoint(
        apps=(router, *(each for each in list(frameworks.apps) if each.router is router))
    )
    apps = (app for each in discover(router.routes, top) for app in each.apps)
    return frameworks.custom_middleware(link for app in apps for link in frameworks.chain(app))


def _around(app: Starlette, stack: ASGIApp) -> ASGIApp:
    """Wrap the app's whole stack in each `GuardMiddleware` that was added to it.

    The instance inside the stack would only pass requests on, so it is removed if it can be found.
    """
    for link in frameworks.chain(stack):
        while type(inner := getattr(link, "app", None)) is GuardMiddleware and added_to(app):
            link.app = inner.app
    for entry in added_to(app):
        outer = entry.cls(stack, *entry.args, **entry.kwargs)
        outer._router = app.router
        stack = partial(outer._enter)
        vars(stack)["app"] = outer.app  # Lets other code follow `.app` down the stack.
    return _refuse_to_start if any(_forgot(app, each) for each in without_middleware) else stack


def _forgot(app: Starlette, services: Services) -> bool:
    """Whether a guard has declared this app's routes, and no app has its middleware."""
    if services.lifecycle.closed or services.flags.mode == "off" or not services.rules.declared:
        return False
    given = (
        x
        for each in list(frameworks.apps)
        for e in added_to(each)
        for x in (*e.args, *e.kwargs.values())
    )
    if any(getattr(each, "_services", None) is services for each in given):
        return False
    return services.rules.all_match(targets_of(list(discover(app.routes, Endpoint()))))


async def _refuse_to_start(scope: Scope, receive: Receive, send: Send) -> None:
    message = (
        "A Guard has declared this app's routes, but the app has no GuardMiddleware, so they are "
        "not protected. Call app.add_middleware(GuardMiddleware, guard=guard)."
    )
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": message})
    raise RuntimeError(message)


frameworks.on_build(_around)
