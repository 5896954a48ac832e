"""Copies hot results for their callers, which is quicker than decoding them each time."""

import contextlib
import enum
from collections.abc import Callable, Hashable
from typing import Any

from sqlalchemy import Row, RowMapping

from dbguard._core.values import SCALARS

KEPT_BYTES = 1 << 20
"""The most payload bytes that have copiers in a process. The objects take several times that."""
OVERHEAD = 200
"""Bytes that each copier is counted as taking, besides its payload."""
RENEWED_AFTER = 20_000
"""After this many results have found no room, all copiers are dropped so that hot ones get in."""


Copier = Callable[[], Any]


class _Unknown(Exception):
    pass


class Copiers:
    """Functions that each copy one result. There is no lock, as a race only adds a spare one."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Copier] = {}
        self._size = self._rejected = 0

    def first(self, key: Hashable, size: int, unpack: Copier, typed: Callable[[Any], Any]) -> Any:
        """Decode a result that has no copier yet, and keep a copier for it if there is room."""
        result = typed(unpack())
        if self._size + size > KEPT_BYTES or size > KEPT_BYTES // 8:
            self._rejected += 1
            if self._rejected > RENEWED_AFTER:
                self.kept.clear()
                self._size = self._rejected = 0
            return result
        self._size += size + OVERHEAD
        try:
            copier = _copier(result) or (lambda: result)
        except (_Unknown, RecursionError):  # Models, say, are validated from a copy of their data.
            with contextlib.suppress(_Unknown, RecursionError):
                unpack = _copier(unpack()) or unpack
            self.kept[key] = lambda: typed(unpack())
            return result
        self.kept[key] = copier
        return copier()


def _copier(value: Any) -> Copier | None:
    """A function that copies `value`, or None if it is immutable and so can be shared."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, enum.Enum):
        return None
    if kind is list or kind is dict:
        items = enumerate(value) if kind is list else value.items()
        changeable = [(at, copier) for at, item in items if (copier := _copier(item))]
        if kind is dict and any(map(_copier, value)):
            raise _Unknown

        def copy_container() -> Any:
            new = value.copy()
            for at, copier in changeable:
                new[at] = copier()
            return new

        return copy_container if changeable else value.copy
    members = value.values() if kind is RowMapping else value
    if kind in (tuple, frozenset, set, Row, RowMapping) and not any(map(_copier, members)):
        return value.copy if kind is set else None
    raise _Unknown
