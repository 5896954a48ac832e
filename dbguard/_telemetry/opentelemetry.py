"""Adds the outcome and the wait to OpenTelemetry's current span."""

import sys

from starlette.types import Message, Send

from dbguard._core.context import RequestContext


def active() -> bool:
    """Whether the app traces. An import proves little, since FastAPI and redis-py import parts."""
    trace = sys.modules.get("opentelemetry.trace")
    installed = trace and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    return bool(installed or "opentelemetry.sdk.trace" in sys.modules)


def annotating(send: Send, request: RequestContext) -> Send:
    """Wrap `send` to annotate the span when the response starts, as its end may end the span."""
    span = sys.modules["opentelemetry.trace"].get_current_span()
    if not span.is_recording():
        return send

    async def send_annotated(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = dict(map(tuple, message.get("headers", ())))
            status = headers.get(b"cache-status", b"")
            outcome = "served"
            if status.startswith(b"dbguard") and b"bypass" not in status:
                outcome = "hit" if b"hit" in status else "loaded"
            span.set_attributes(
                {
                    "dbguard.lane": request.route_state.lane.name,
                    "dbguard.outcome": headers.get(b"x-dbguard", b"").decode("latin-1") or outcome,
                    "dbguard.wait": request.queued,
                }
            )
        await send(message)

    return send_annotated
