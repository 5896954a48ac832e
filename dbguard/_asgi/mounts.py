"""Keeps the status app within reach, wherever it was mounted."""

from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Match, Mount, Route

from dbguard._core.rules import Exempt


def uncover(routes: list[Any]) -> None:
    """Move the status app ahead of a route that would take its requests, such as a mount at `/`."""
    for mount in [x for x in routes if isinstance(x, Mount) and isinstance(x.app, Exempt)]:
        scope = {"type": "http", "method": "GET", "path": f"{mount.path}/snapshot", "headers": []}
        first = next((x for x in routes if x.matches({**scope})[0] is Match.FULL), mount)
        if first is not mount and mount.path:
            # The router adds a missing slash only when nothing else matches.
            slash = Route(mount.path, _AddSlash(), methods=["GET"], include_in_schema=False)
            routes[:] = [slash, mount, *(each for each in routes if each is not mount)]


class _AddSlash(Exempt):
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        name = Request(scope).url.path.rpartition("/")[2]
        response: Response = RedirectResponse(f"./{name}/")
        await response(scope, receive, send)
