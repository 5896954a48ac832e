"""One method of one route: its lanes, its policy and its degraded answers."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from dbguard._asgi import dependencies, frameworks
from dbguard._asgi.answers import (
    PROBLEM,
    Answer,
    Headers,
    Ready,
    marked,
    retry_after,
    send_whole,
)
from dbguard._asgi.discovery import Endpoint
from dbguard._cache.filter.lookups import Existence
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, caused_by_overload
from dbguard._core.log import LogOnce
from dbguard._core.route_state import RouteState

if TYPE_CHECKING:
    from dbguard._asgi.public import PublicRoute

DEFAULT_REFUSAL = Answer("refusal", PROBLEM)
REFUSED = Overloaded()
"""Stands for a refusal that was made before the app asked for a connection."""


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
        self.hook: Any = None
        """The `Hook` in front of its endpoint."""
        self.inside = True
        """False if the hook could not be put inside middleware of the route's own."""
        self.direct: bool | None = False
        """Whether no middleware precedes the endpoint. None until the first request shows that."""
        self.fallback: Answer | None = None
        self.public: PublicRoute | None = None
        self.existence: Existence | None = None
        self.middleware = ""
        """The name of a middleware before the endpoint that runs the app's own code, if any."""
        self.invalidates = False
        """A successful request to it invalidates the cached page at the same URL."""
        self.exempt = False
        """The operator's controls do not apply to it."""
        self.reads = False
        """Its requests count as safe until they write, whatever their method."""
        self._refusal = refusal

    def links(self) -> Iterator[Any]:
        """Everything that a request passes on its way to the route."""
        return (link for app in self.endpoint.apps for link in frameworks.chain(app))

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
        return {n: TypeAdapter(kind) for n, kind in dependencies.path_types(self.endpoint).items()}

    @cached_property
    def fixed(self) -> Ready | None:
        """The degraded answer, if it is always the same."""
        return (self.fallback or self._refusal).ready

    async def degrade(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        failure: Overloaded = REFUSED,
        headers: Headers | None = None,
        *,
        arrived: bool = True,
    ) -> None:
        """Send the fallback or else a 503.

        A fallback function runs only if the request has `arrived`, having passed all middleware.
        """
        if scope["type"] == "websocket":
            return await self.turn_away(scope, receive, send, failure, accepted=False)
        if (ready := self.fixed) is not None:
            status, own = ready.status, ready.headers + (headers or [])
            if self.fallback is None:
                status = 503
                if not ready.has_retry_after:
                    own.append((b"retry-after", b"%d" % retry_after(failure)))
            self.count("refused" if self.fallback is None else "fallback")
            return await send_whole(
                send, status, own, b"" if scope["method"] == "HEAD" else ready.body
            )
        request, how, response = Request(scope, receive), "fallback", None
        if self.fallback is not None and (
            (arrived and self.inside) or not self.fallback.reads_request
        ):
            response = await self._make(self.fallback, request, "fallback")
        if response is None:
            how, response = "refused", await self._make(self._refusal, request, "refusal")
            response = response or await DEFAULT_REFUSAL.make(request)
            response.status_code = 503
            response.headers.setdefault("retry-after", str(retry_after(failure)))
        response.raw_headers = marked(response.raw_headers, how) + (headers or [])
        self.count(how)
        if scope["method"] == "HEAD":
            return await send_whole(send, response.status_code, response.raw_headers, b"")
        return await response(scope, receive, send)

    async def turn_away(
        self, scope: Scope, receive: Receive, send: Send, failure: Overloaded, *, accepted: bool
    ) -> None:
        """Refuse a websocket: with a 503 if that is still possible, else with "try again later"."""
        with contextlib.suppress(RuntimeError, OSError):  # It is closed already.
            if not accepted and "websocket.http.response" in scope.get("extensions", {}):

                async def deny(message: Message) -> None:
                    await send({**message, "type": f"websocket.{message['type']}"})

                await self.degrade(
                    {**scope, "type": "http", "method": "GET"}, receive, deny, failure
                )
            else:
                self.count("refused")
                await send({"type": "websocket.close", "code": 1013})

    async def _make(self, answer: Answer, request: Request, what: str) -> Response | None:
        # If the function queries, it does so in this route's lane, and is refused just as quickly.
        token = current.set(context := RequestContext(self.state))
        try:
            return await answer.make(request)
        except Exception as error:
            if not caused_by_overload(error):
                self.log.problem(f"its {what} function failed", error)
            return None
        finally:
            current.reset(token)
            context.move(None)
