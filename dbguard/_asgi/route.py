"""One method of one route: its lane, what was declared about it, and its degraded answers."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from dbguard._asgi import frameworks
from dbguard._asgi.answers import (
    PROBLEM,
    Answer,
    Headers,
    handlers_of,
    marked,
    retry_after,
    send_whole,
    with_handlers,
)
from dbguard._asgi.discovery import Endpoint
from dbguard._asgi.frameworks import REQUEST, Hook
from dbguard._cache.filter.lookups import Existence
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, caused_by_overload, copy_of
from dbguard._core.log import LogOnce
from dbguard._core.route_state import RouteState

if TYPE_CHECKING:
    from dbguard._asgi.public import PublicRoute

DEFAULT_REFUSAL = Answer("refusal", PROBLEM)


class Route:
    def __init__(
        self, state: RouteState, count: Callable[[str], None], refusal: Answer, endpoint: Endpoint
    ) -> None:
        self.name = state.lane.name
        self.state = state
        self.count = count
        """Counts one request under an outcome."""
        self.endpoint = endpoint
        self.log = LogOnce(self.name)
        self.number: int | None = None
        """Tells it from other routes that the same URL may lead to, if there are any."""
        self.hook: Hook | None = None
        self.own_middleware: list[Any] = []
        self.inside = False
        """Its hook comes after all middleware. That is not so if the route's own hides its app."""
        self.middleware = ""
        """The name of a middleware before the endpoint that runs the app's own code, if any."""
        self.simple = False
        """A request that need not queue can go straight to the endpoint."""
        self.fallback: Answer | None = None
        self.public: PublicRoute | None = None
        self.existence: Existence | None = None
        self.invalidates = False
        """A successful request to it invalidates the cached page at the same URL."""
        self.exempt = False
        """The operator's controls do not apply to it."""
        self.retryable = False
        self.repeatable = False
        """It is retryable, or is protected as a read. See `RequestContext.repeatable`."""
        self._refusal = refusal

    def links(self) -> Iterator[Any]:
        """Everything that a request passes on its way to the endpoint."""
        for app in self.endpoint.apps:
            yield from frameworks.chain(app)
        yield from self.own_middleware

    @property
    def parameters(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\{(\w+)", self.endpoint.template)))

    def values(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The converted path parameters, so that /items/007 and /items/7 are the same item."""
        values = dict(parameters)
        for name, adapter in self._adapters.items():
            with contextlib.suppress(ValueError, KeyError):  # The app will say what is wrong.
                values[name] = adapter.validate_python(values[name])
        return values

    @cached_property
    def _adapters(self) -> dict[str, TypeAdapter[Any]]:
        found = frameworks.dependencies(self.endpoint.route)
        return {n: TypeAdapter(info.annotation) for each in found for n, info in each.path.items()}

    def note_answer(self, scope: Scope, how: str) -> None:
        """Note that dbguard answers in the endpoint's place."""
        if (request := scope.get(REQUEST)) is None:
            return self.count(how)
        request.outcome, request.markable = how, False
        # The answer is marked already, but middleware may overwrite its `no-store`.
        request.degraded = how if how != "hit" and self.middleware else ""
        return None

    async def refuse(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        refusal: Overloaded,
        headers: Headers | None = None,
    ) -> None:
        """Answer at the door, or raise `refusal` if the app may have an answer of its own."""
        request, handlers = scope.get(REQUEST), handlers_of(scope)
        handled = any(key == 500 or key in type(refusal).__mro__ for key in handlers)
        if request is None or self.fallback or not (handled or self.middleware):
            return await self.degrade(scope, receive, send, refusal, headers)

        async def fail(*_: object) -> None:
            raise refusal

        request.fail(copy_of(refusal))
        request.outcome = "refused"
        # The handlers run from here, since only this `receive` has what the door has read.
        return await with_handlers(fail, handlers)(scope, receive, send)

    async def degrade(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        failure: Overloaded,
        headers: Headers | None = None,
        *,
        arrived: bool = True,
    ) -> None:
        """Send the fallback or else a 503.

        A fallback function runs only if the request has `arrived`, having passed all middleware.
        """
        if scope["type"] == "websocket":
            return await self.turn_away(scope, receive, send, failure, accepted=False)
        request, how, response = Request(scope, receive), "fallback", None
        if self.fallback is not None and (
            (arrived and self.inside) or not self.fallback.reads_request
        ):
            response = await self._make(self.fallback, request, "fallback")
        if response is None:
            refusal = getattr(scope.get(REQUEST), "refusal", None) or self._refusal
            how, response = "refused", await self._make(refusal, request, "refusal")
            response = response or await DEFAULT_REFUSAL.make(request)
            response.status_code = 503
            if b"retry-after" not in dict(response.raw_headers):
                response.raw_headers.append((b"retry-after", b"%d" % retry_after(failure)))
        response.raw_headers = marked(response.raw_headers, how) + (headers or [])
        self.note_answer(scope, how)
        if scope["method"] == "HEAD":
            return await send_whole(send, response.status_code, response.raw_headers, b"")
        return await response(scope, receive, send)

    async def turn_away(
        self, scope: Scope, receive: Receive, send: Send, failure: Overloaded, *, accepted: bool
    ) -> None:
        """Refuse a websocket: with a 503 if that is still possible, else with "try again later"."""

        async def deny(message: Message) -> None:
            await send({**message, "type": f"websocket.{message['type']}"})

        with contextlib.suppress(RuntimeError, OSError):  # It is closed already.
            if not accepted and "websocket.http.response" in scope.get("extensions", {}):
                handshake = {**scope, "type": "http", "method": "GET"}
                await self.degrade(handshake, receive, deny, failure)
            else:
                self.note_answer(scope, "refused")
                await send({"type": "websocket.close", "code": 1013})

    async def _make(self, answer: Answer, request: Request, what: str) -> Response | None:
        if not answer.reads_request:
            return await answer.make(request)
        # If the function queries, it does so in this route's lane, and is refused just as quickly.
        token = current.set(context := RequestContext(self.state))
        context.retryable = True
        try:
            return await answer.make(request)
        except Exception as error:
            if not caused_by_overload(error):
                self.log.problem(f"its {what} function failed", error)
            return None
        finally:
            current.reset(token)
            context.move(None)
