"""Dataclasses as JSON, for the other workers, the archive and the status app."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")

# An adapter takes milliseconds to build, so none is built at import.
_adapter: Any = cache(TypeAdapter)


def dump(value: object, *, exclude: set[str] | None = None) -> bytes:
    text: bytes = _adapter(type(value)).dump_json(value, exclude=exclude)
    return text


def load(kind: type[T], text: str | bytes) -> T | None:
    """Return None for text that is no `kind`, such as what another release has written."""
    try:
        value: T = _adapter(kind).validate_json(text)
    except ValueError:
        return None
    return value
