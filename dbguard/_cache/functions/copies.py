"""Copies of hot results, which are quicker to make than to decode."""

import contextlib
import enum
from collections.abc import Callable, Hashable
from typing import Any

from dbguard._core.values import SCALARS

KEPT_BYTES = 1 << 20
"""Of payloads, for the whole process. As objects they take several times that."""
OVERHEAD = 200
RENEWED_AFTER = 20_000
"""Results that found no room, after which the hot ones are picked afresh."""


Copier = Callable[[], Any]


class _Unknown(Exception):
    pass


class Copiers:
    """It has no lock: a race makes one too many, no more."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Copier] = {}
        self._size = self._rejected = 0

    def first(self, key: Hashable, size: int, unpack: Copier, typed: Callable[[Any], Any]) -> Any:
        """A result that has no copier yet. If there is room, it gets one."""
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
    """None for a value that nobody can change, and that all may therefore share."""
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
    if kind in (tuple, frozenset, set) and not any(map(_copier, value)):
        return value.copy if kind is set else None
    raise _Unknown
