"""One method of one route: its lanes, its policy and its degraded answers."""

import contextlib
import logging
from collections.abc import Callable, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from dbguard._admission.work import Course, Work, current
from dbguard._asgi.answers import PROBLEM, Answer, Headers, marked, retry_after, through
from dbguard._asgi.index import Matcher
from dbguard._errors import Overloaded, caused_by_overload

logger = logging.getLogger("dbguard")

DEFAULT_REFUSAL = Answer("refusal", PROBLEM)


class Route:
    def __init__(
        self,
        course: Course,
        count: Callable[[str], None],
        refusal: Answer,
        *,
        fallback: Answer | None = None,
        matcher: Matcher | None = None,
        cors: Sequence[CORSMiddleware] = (),
    ) -> None:
        self.name = course.lane.name
        self.course = course
        self.count = count
        """Counts one request under an outcome."""
        self.cors = cors
        self.fallback = fallback
        self._refusal = refusal
        self._matcher = matcher
        self._logged: set[str] = set()

    async def degrade(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        failure: Overloaded,
        headers: Headers | None = None,
    ) -> None:
        """Send the fallback, else a refusal."""
        if self._matcher is not None:
            scope = {**scope, "path_params": self._matcher.parameters(scope)}
        request = Request(scope, receive)
        response = await self._make(self.fallback, request, "fallback")
        how = "refused" if response is None else "fallback"
        if response is None:
            response = await self._make(self._refusal, request, "refusal")
            response = response or await DEFAULT_REFUSAL.make(request)
            response.status_code = 503
            response.headers.setdefault("retry-after", retry_after(failure))
        response.raw_headers = marked(response.raw_headers, how) + (headers or [])
        self.count(how)
        await through(self.cors, response)(scope, receive, send)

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

    def log_once(self, problem: str, error: BaseException | None = None) -> None:
        """Log a problem that would otherwise repeat with every request."""
        if problem not in self._logged:
            self._logged.add(problem)
            logger.warning("%s: %s%s", self.name, problem, _origin(error))

    async def _make(self, answer: Answer | None, request: Request, what: str) -> Response | None:
        if answer is None:
            return None
        # A function that queries does so in this route's lane, and is refused as promptly.
        token = current.set(work := Work(self.course, unsafe=False))
        try:
            return await answer.make(request)
        except Exception as error:
            if not caused_by_overload(error):
                self.log_once(f"its {what} function failed", error)
            return None
        finally:
            current.reset(token)
            work.move(None)


def _origin(error: BaseException | None) -> str:
    """An exception's type and place. Its text is left out: it may quote SQL parameters."""
    if error is None or (link := error.__traceback__) is None:
        return ""
    while link.tb_next is not None:
        link = link.tb_next
    return f" ({type(error).__name__} at {link.tb_frame.f_code.co_filename}:{link.tb_lineno})"
