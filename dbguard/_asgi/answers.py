"""The answers that dbguard gives in the app's place."""

import copy
import inspect
import math
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Scope, Send

from dbguard._asgi.frameworks import copy_of_response
from dbguard._core import functions
from dbguard._core.errors import Overloaded

Headers = list[tuple[bytes, bytes]]

_INVITE_STORING = frozenset(
    {b"cache-control", b"cdn-cache-control", b"surrogate-control", b"expires", b"etag"}
    | {b"last-modified", b"x-dbguard"}
)
"""Headers that are removed from a degraded response, mostly so that no cache stores it."""
MOST_HELD = 8
"""The most messages of an error response that are held back. A longer one is sent as it is."""

PROBLEM = Response(
    to_json(
        {
            "type": "about:blank",
            "title": "Service Unavailable",
            "status": 503,
            "detail": "The service is busy. Please try again shortly.",
        }
    ),
    503,
    media_type="application/problem+json",
)


class Answer:
    """A JSON value, a `Response`, or a sync or async function of the request that gives either."""

    def __init__(self, setting: str, value: Any) -> None:
        self._setting = setting
        self._function = None
        if isinstance(value, Response) and not hasattr(value, "body"):
            raise TypeError(
                f"{setting} cannot be a {type(value).__name__}, which can be sent only once. "
                "Pass a function that makes one."
            )
        if isinstance(value, Response) or not callable(value):
            self._fixed = self._response(value)
        elif functions.takes(value, None):
            self._function = value
        else:
            raise TypeError(f"{setting} must take one argument, the request")

    @property
    def reads_request(self) -> bool:
        return self._function is not None

    async def make(self, request: Request) -> Response:
        """A response that the caller is free to change."""
        if self._function is None:
            return copy_of_response(self._fixed)
        return copy_of_response(self._response(await called(self._function, request)))

    def _response(self, value: Any) -> Response:
        if isinstance(value, Response):
            return value
        try:
            return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")
        except ValueError:
            raise TypeError(
                f"{self._setting} must be a JSON value, a Response or a function of the request, "
                f"and this {type(value).__name__} cannot be written as JSON"
            ) from None


class Held:
    """Stands for `send` while an error response may yet be replaced.

    That is known only when the app has returned, since a dependency may commit on its way out.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._messages: list[Message] = []
        self.released = False

    async def __call__(self, message: Message) -> None:
        self._messages.append(message)
        if self.released or len(self._messages) > MOST_HELD:
            await self.release()

    async def release(self) -> None:
        self.released = True
        while self._messages:
            await self._send(self._messages.pop(0))


async def called(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call one of the app's sync or async functions, without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    value = await run_in_threadpool(function, *arguments)
    return await value if inspect.isawaitable(value) else value


async def send_whole(send: Send, status: int, headers: Headers, body: bytes) -> None:
    """Send a whole response. Pass a new list of `headers`, as middleware changes it in place."""
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def marked(headers: Iterable[Sequence[bytes]], how: str) -> Headers:
    """The headers of a degraded response, which nobody may store."""
    kept = [(name, value) for name, value in headers if name.lower() not in _INVITE_STORING]
    return [*kept, (b"x-dbguard", how.encode()), (b"cache-control", b"no-store")]


def retry_after(failure: Overloaded) -> int:
    """Seconds for Retry-After, jittered so that refused clients do not all come back together."""
    return math.ceil(failure.retry_after * (0.5 + 2.5 * random.random()))


def through(cors: Sequence[CORSMiddleware], app: ASGIApp) -> ASGIApp:
    """Put `app` behind CORS middleware, or a browser would hide its answer from the page."""
    for middleware in reversed(cors):
        outer = copy.copy(middleware)
        outer.app, app = app, outer
    return app


def handlers_of(scope: Scope) -> dict[Any, Any]:
    return dict(getattr(scope.get("app"), "exception_handlers", {}))


def with_handlers(app: ASGIApp, handlers: dict[Any, Any]) -> ASGIApp:
    """Put `app` behind exception handlers. One for any exception runs outside all middleware."""
    return ExceptionMiddleware(
        app, {k: v for k, v in handlers.items() if k not in (500, Exception)}
    )
