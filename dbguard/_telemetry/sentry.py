"""Keeps an overload from sending Sentry an event for each request.

Sentry reports any exception that leaves a Starlette app, even a mounted or a wrapped one, and so
before dbguard has turned a refusal into a 503.
"""

import sys
from typing import Any

from dbguard._core.context import current
from dbguard._core.errors import caused_by_overload


def install() -> None:
    """Sentry cannot remove a processor, but this one acts only inside a guarded request."""
    scope = sys.modules.get("sentry_sdk.scope")
    processors = getattr(scope, "global_event_processors", None)
    if scope and processors is not None and _unless_refusal not in processors:
        scope.add_global_event_processor(_unless_refusal)


def _unless_refusal(event: Any, hint: dict[str, Any]) -> Any:
    _, error, _ = hint.get("exc_info") or (None, None, None)
    harmless = getattr(current.get(), "replaceable", False)
    return None if harmless and error is not None and caused_by_overload(error) else event
