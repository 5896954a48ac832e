"""`exists=` on a route."""

import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._adapters.asgi.route import FILTERED, Route, send_whole
from dbguard._cache.entry import MISSES
from dbguard._cache.filter.lookups import Existence, Filtered
from dbguard._core.errors import Overloaded
from dbguard._core.waiting import TaskParker


async def look_up(
    route: Route,
    existence: Existence,
    serve: ASGIApp,
    checked: bool,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """Serve the request unless it is the excess of a flood, and learn from its answer."""
    entering = existence.look_up(route.values(scope), TaskParker(), contextlib.nullcontext)
    async with contextlib.AsyncExitStack() as looking:
        try:
            lookup = await looking.enter_async_context(entering)
        except Filtered:
            route.count("filtered")
            return await send_whole(send, FILTERED.status, FILTERED.headers.copy(), FILTERED.body)
        except Overloaded as refusal:
            return await route.degrade(scope, receive, send, refusal, checked)

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                status = message["status"]
                degraded = any(name == b"x-dbguard" for name, _ in message.get("headers", ()))
                if not degraded and (status in MISSES or status < 300 or status == 304):
                    lookup.found = status not in MISSES
                await looking.aclose()  # A slow client must not hold up the others.
            await send(message)

        return await serve(scope, receive, watch)
