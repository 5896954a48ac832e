"""`exists=` on a request that does not go through the cache."""

import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dbguard._adapters.asgi.route import Route
from dbguard._cache.filter.lookups import Existence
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
    """Serve the request when there is room, and learn from its answer."""
    entering = existence.look_up(route.values(scope), TaskParker(), contextlib.nullcontext)
    async with contextlib.AsyncExitStack() as looking:
        try:
            lookup = await looking.enter_async_context(entering)
        except Overloaded as refusal:
            return await route.degrade(scope, receive, send, refusal, checked)

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                status = message["status"]
                degraded = any(name == b"x-dbguard" for name, _ in message.get("headers", ()))
                lookup.found = not degraded and (status < 300 or status == 304)
                await looking.aclose()  # A slow client must not hold up the others.
            await send(message)

        return await serve(scope, receive, watch)
