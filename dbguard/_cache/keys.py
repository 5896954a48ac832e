"""Turns arguments, and what `per=` returns, into the text of a key."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol

from pydantic import BaseModel

from dbguard._core.settings import Per
from dbguard._core.values import NotPlain, text_of


class Uncacheable(Exception):
    """A call cannot be cached. The message says why and what to do, and never quotes a value."""


class Databases(Protocol):
    """What keys and loads need to know of sessions, mapped objects and open transactions."""

    def identify(self, value: Any) -> object:
        """Plain values that identify a session, connection, engine or mapped object, or None."""

    def has_changes(self, objects: Iterable[Any] = ()) -> bool:
        """Whether the running code, or a session among `objects`, has uncommitted writes."""

    def is_unwatched(self, objects: Iterable[Any]) -> bool:
        """Whether one of these is in a transaction whose writes no guard would see."""

    def reads_from(self, objects: Iterable[Any] = ()) -> float:
        """The earliest time at which those may have read the rows that they would now see."""


class KeyWriter:
    """Writes the parts of one key."""

    def __init__(self, databases: Databases) -> None:
        self._databases = databases
        self.objects: list[Any] = []
        """The sessions, connections and mapped objects that it has met, and ignored arguments."""

    def text(self, value: Any) -> str:
        """Raises `NotPlain` for a value that has no place in a key."""
        try:
            return text_of(value, self._simplify)
        except Exception:  # Reading a field may run the app's code.
            raise NotPlain from None

    def owner(self, per: Per) -> str:
        """Whom the entry is for, according to the app's `per=` function."""
        try:
            owner = per()
        except Exception as error:
            raise Uncacheable(f"its per= function raises {type(error).__name__}") from None
        try:
            return self.text(owner)
        except NotPlain:
            raise Uncacheable(
                f"its per= function returns a {type(owner).__name__}, which cannot be part of a "
                "key. Return an id, or a tuple of ids"
            ) from None

    def _simplify(self, value: Any) -> object:
        if (identity := self._databases.identify(value)) is not None:
            self.objects.append(value)
            return identity
        kind = type(value)
        if isinstance(value, BaseModel) and not value.__private_attributes__:
            return {**dict(value), **vars(value)}, value.model_fields_set
        if dataclasses.is_dataclass(kind):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
            return fields | getattr(value, "__dict__", {})
        if isinstance(value, type) and "<" not in value.__qualname__:
            return value.__module__, value.__qualname__
        raise NotPlain
