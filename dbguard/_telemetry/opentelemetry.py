"""Tells OpenTelemetry's current span how a request was answered, how long it waited, and why."""

import contextlib
import sys
from collections.abc import Iterator

from starlette.types import Message, Send

from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded


def active() -> bool:
    """Whether the app traces. An import proves little, since FastAPI and redis-py import parts."""
    trace = sys.modules.get("opentelemetry.trace")
    installed = trace and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    return bool(installed or "opentelemetry.sdk.trace" in sys.modules)


@contextlib.contextmanager
def annotating(send: Send, request: RequestContext) -> Iterator[Send]:
    """Annotate the span when the response starts or an error comes out, as either may end it."""
    span = sys.modules["opentelemetry.trace"].get_current_span()

    def annotate(outcome: str) -> None:
        sender = current.get() or request  # A page's load has a context of its own.
        found = {"lane": request.route_state.lane.name, "outcome": outcome}
        if why := sender.why or sender.failure or request.why or request.failure:
            found |= {"reason": why.reason, "detail": str(why)}
        span.set_attributes({f"dbguard.{name}": value for name, value in found.items()})
        span.set_attribute("dbguard.wait", max(request.queued, sender.queued))

    async def send_annotated(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = dict(map(tuple, message.get("headers", ())))
            status, outcome = headers.get(b"cache-status", b""), "served"
            if status.startswith(b"dbguard") and b"bypass" not in status:
                outcome = "hit" if b"hit" in status else "loaded"
            annotate(headers.get(b"x-dbguard", b"").decode("latin-1") or outcome)
        await send(message)

    try:
        yield send_annotated if span.is_recording() else send
    except Exception as error:
        if span.is_recording():
            annotate("refused" if isinstance(error, Overloaded) else "failed")
        raise
