"""Adds the 503 to the OpenAPI schema of a FastAPI app."""

import copy
from collections.abc import Callable
from typing import Any

from dbguard._core.policy import METHODS

Schema = dict[str, Any]

_REFUSAL = {
    "description": "The service is busy. Nothing was stored, so the request can be sent again.",
    "headers": {
        "Retry-After": {
            "description": "Seconds to wait before the next attempt.",
            "schema": {"type": "integer"},
        }
    },
}


def with_refusals(openapi: Callable[[], Schema]) -> Schema:
    """The result of `openapi`, in which each operation has a 503. The original is not changed."""
    schema = openapi()
    paths = {
        path: {
            key: _described(each) if key.upper() in METHODS else each for key, each in at.items()
        }
        for path, at in schema.get("paths", {}).items()
    }
    return {**schema, "paths": paths} if paths else schema


def _described(operation: Schema) -> Schema:
    responses = operation.get("responses", {})
    if any(str(status).upper() in ("503", "5XX") for status in responses):
        return operation
    return {**operation, "responses": {**responses, "503": copy.deepcopy(_REFUSAL)}}
