"""Small middleware that dbguard adds around an app's own, so that their order does not matter."""

from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._adapters.asgi.answers import marked
from dbguard._adapters.asgi.exchange import SAFE, Exchange
from dbguard._adapters.asgi.route import REFUSED, Route
from dbguard._adapters.asgi.table import Services
from dbguard._core.context import OUTSIDE, RequestContext, current
from dbguard._core.flags import RuntimeFlags

EXCHANGE = "dbguard.exchange"
"""In the scope of a request whose exchange began outside `GuardMiddleware`."""
FOUND = "dbguard.found"
"""A request's entry in the table, on its way from `front` to `GuardMiddleware`."""

Find = Callable[[Scope], Route]


def front(app: ASGIApp, services: Services, middleware: object) -> ASGIApp:
    """Sends what is ready ahead of the framework's error handling, a tenth of a hit's cost."""
    tables, flags, current_work = services.tables, services.flags, current.get

    # A closure, and no coroutine, since every request pays for it.
    def ready_or_on(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http" or flags.overridden or current_work() is not None:
            return app(scope, receive, send)
        entry = tables[middleware].find(scope["method"], scope)
        if entry is not None:
            route, public = entry
            if public is not None:
                if (replay := public.replay(scope, receive, send)) is not None:
                    return replay
            elif route.route_state.refusals and route.fixed and route.route_state.shut():
                return route.degrade(scope, receive, send, REFUSED)
            scope[FOUND] = entry
        return app(scope, receive, send)

    vars(ready_or_on)["app"] = app  # For whoever walks the stack.
    return ready_or_on


class Outer:
    """Outside middleware that was added after dbguard's.

    Such middleware usually just wants to see every answer, degraded ones too. But once it is seen
    to query or to commit, it is part of the request's work, and the exchange has to begin here.
    """

    def __init__(self, app: ASGIApp, find: Find, flags: RuntimeFlags) -> None:
        self.app = app
        self._find = find
        self._flags = flags
        self._queries = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A server may start a request in a copy of the context of one that has ended.
        nested = (parent := current.get()) is not None and parent.thread_queue is not None
        if scope["type"] != "http" or nested or not self._flags.enforcing:
            return await self.app(scope, receive, send)

        def send_marked(message: Message) -> Awaitable[None]:
            for name, value in message.get("headers", ()):
                if name == b"x-dbguard":  # Its `no-store` may have been overwritten.
                    return send({**message, "headers": marked(message["headers"], value.decode())})
            return send(message)

        if self._queries:
            route = self._find(scope)
            exchange = scope[EXCHANGE] = Exchange(route.route_state, scope["method"] not in SAFE)
            return await exchange.run(route, self.app, scope, receive, send_marked)
        token = current.set(request := RequestContext(OUTSIDE.route_state, unsafe=False))
        try:
            return await self.app(scope, receive, send_marked)
        finally:
            current.reset(token)
            request.move(None)
            self._queries = self._queries or request.connected or request.committed


class Inner:
    """Just ahead of the router, where a path that middleware has rewritten is final."""

    def __init__(self, app: ASGIApp, find: Find) -> None:
        self.app = app
        self._find = find

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        request = current.get()
        if type(request) is Exchange and scope.get("path") != request.path:
            request.reroute(self._find(scope), scope)
        return self.app(scope, receive, send)
