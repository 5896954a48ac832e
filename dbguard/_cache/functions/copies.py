"""Copies of hot results, which are quicker to make than to decode."""

import datetime
import enum
import uuid
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

KEPT_BYTES = 1 << 20
"""Of payloads, for the whole process. As objects they take several times that."""
OVERHEAD = 200
RENEWED_AFTER = 20_000
"""Results that found no room, after which the hot ones are picked afresh."""

SCALARS = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, uuid.UUID}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
_set = object.__setattr__

Copier = Callable[[], Any]


class _Unknown(Exception):
    pass


class Copiers:
    """It has no lock: a race makes one too many, no more."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Copier] = {}
        self._size = self._rejected = 0

    def first(self, key: Hashable, size: int, decode: Copier) -> Any:
        """A result that has no copier yet. If there is room, it gets one."""
        original = decode()
        if self._size + size > KEPT_BYTES or size > KEPT_BYTES // 8:
            self._rejected += 1
            if self._rejected > RENEWED_AFTER:
                self.kept.clear()
                self._size = self._rejected = 0
            return original
        self._size += size + OVERHEAD
        try:
            copier = self.kept[key] = _copier(original) or (lambda: original)
        except (_Unknown, RecursionError):
            self.kept[key] = decode
            return original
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
    if isinstance(value, BaseModel) and _plain(value):
        fields, names = _copier(value.__dict__) or dict, value.model_fields_set

        def copy_model() -> Any:
            new = object.__new__(kind)
            _set(new, "__dict__", fields())
            _set(new, "__pydantic_fields_set__", names.copy())
            _set(new, "__pydantic_extra__", None)
            _set(new, "__pydantic_private__", None)
            return new

        return copy_model
    raise _Unknown


def _plain(model: BaseModel) -> bool:
    """Whether its fields are all that there is to it."""
    kind = type(model)
    own = kind.__pydantic_post_init__ or model.__pydantic_private__ is not None
    return (
        not own and model.model_extra is None and model.__dict__.keys() == kind.model_fields.keys()
    )
