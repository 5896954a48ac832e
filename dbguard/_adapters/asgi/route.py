"""One method of one route: its lanes, its policy and its degraded answers."""

import contextlib
from collections.abc import Callable, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from dbguard._adapters.asgi.answers import PROBLEM, Answer, Headers, marked, retry_after, through
from dbguard._adapters.asgi.parameters import Parameters
from dbguard._cache.filter.lookups import Existence
from dbguard._core.context import RequestContext, RouteState, current
from dbguard._core.errors import Overloaded, caused_by_overload
from dbguard._core.log import LogOnce

DEFAULT_REFUSAL = Answer("refusal", PROBLEM)
REFUSED = Overloaded()
"""Stands for a refusal that was made before the app could ask."""
_NOT_FOUND = JSONResponse({"detail": "Not Found"}, 404)
_FILTERED = marked(_NOT_FOUND.raw_headers, "filtered")


async def _send_not_found(scope: Scope, receive: Receive, send: Send) -> None:
    await send({"type": "http.response.start", "status": 404, "headers": _FILTERED.copy()})
    await send({"type": "http.response.body", "body": _NOT_FOUND.body})


class Route:
    def __init__(
        self,
        route_state: RouteState,
        count: Callable[[str], None],
        refusal: Answer,
        *,
        fallback: Answer | None = None,
        parameters: Parameters | None = None,
        existence: Existence | None = None,
        cors: Sequence[CORSMiddleware] = (),
    ) -> None:
        self.name = route_state.lane.name
        self.route_state = route_state
        self.count = count
        """Counts one request under an outcome."""
        self.cors = cors
        self.fallback = fallback
        self._refusal = refusal
        self._adds_retry_after = b"retry-after" not in dict(
            refusal.ready.headers if refusal.ready else ()
        )
        self.parameters = parameters
        self.existence = existence
        self.log = LogOnce(self.name)
        self.fixed = None if cors else (fallback or refusal).ready
        """The degraded answer, if it is always the same."""

    async def degrade(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        failure: Overloaded,
        headers: Headers | None = None,
    ) -> None:
        """Send the fallback, else a refusal."""
        if (ready := self.fixed) is not None:
            status, own = ready.status, ready.headers + (headers or [])
            if self.fallback is None:
                status = 503
                if self._adds_retry_after:
                    own.append((b"retry-after", b"%d" % retry_after(failure)))
            self.count("refused" if self.fallback is None else "fallback")
            await send({"type": "http.response.start", "status": status, "headers": own})
            await send({"type": "http.response.body", "body": ready.body})
            return
        if self.parameters is not None:
            scope = {**scope, "path_params": self.parameters.as_routed(scope)}
        request = Request(scope, receive)
        response = await self._make(self.fallback, request, "fallback")
        how = "refused" if response is None else "fallback"
        if response is None:
            response = await self._make(self._refusal, request, "refusal")
            response = response or await DEFAULT_REFUSAL.make(request)
            response.status_code = 503
            response.headers.setdefault("retry-after", str(retry_after(failure)))
        response.raw_headers = marked(response.raw_headers, how) + (headers or [])
        self.count(how)
        await through(self.cors, response)(scope, receive, send)

    async def filter_out(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.count("filtered")
        await through(self.cors, _send_not_found)(scope, receive, send)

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

    async def _make(self, answer: Answer | None, request: Request, what: str) -> Response | None:
        if answer is None:
            return None
        # A function that queries does so in this route's lane, and is refused as promptly.
        token = current.set(context := RequestContext(self.route_state, unsafe=False))
        try:
            return await answer.make(request)
        except Exception as error:
            if not caused_by_overload(error):
                self.log.problem(f"its {what} function failed", error)
            return None
        finally:
            current.reset(token)
            context.move(None)
