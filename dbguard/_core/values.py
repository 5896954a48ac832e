"""Turns values and functions into the text that represents them in a cache key."""

import datetime
import enum
import uuid
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import PurePath
from types import CodeType
from typing import Any

from dbguard._core.tags import digest

SCALARS = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, uuid.UUID}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
_DEEPEST = 20
"""Levels of nesting beyond which a value cannot be part of a key. This also ends cycles."""


class NotPlain(Exception):
    pass


def text_of(value: Any, simplify: Callable[[Any], Any] | None = None, depth: int = 0) -> str:
    """Return text that no different value shares. For example, 1, 1.0, True and "1" all differ.

    `simplify` gives plain values that identify an object of another type, or raises `NotPlain`.
    """
    kind = type(value)
    if kind in SCALARS or isinstance(value, PurePath):
        return repr(value)
    if isinstance(value, uuid.UUID):  # A driver's own subclass.
        return repr(uuid.UUID(int=value.int))
    if depth > _DEEPEST:
        raise NotPlain
    if kind in (tuple, list, dict, set, frozenset):
        items = [
            text_of(x, simplify, depth + 1) for x in (value.items() if kind is dict else value)
        ]
        return f"{kind.__name__}({', '.join(sorted(items) if kind in (set, frozenset) else items)})"
    if isinstance(value, enum.Enum):
        value = value.value
    elif simplify is None:
        raise NotPlain
    else:
        value = simplify(value)
    return f"{kind.__module__}.{kind.__qualname__}({text_of(value, simplify, depth + 1)})"


def unwrapped(function: Any) -> list[Any]:
    layers: list[Any] = []
    while hasattr(function, "__code__") and function not in layers:
        layers.append(function)
        function = getattr(function, "__wrapped__", None)
    return layers


def code_version(functions: Iterable[Any]) -> str:
    """Hash the functions' code. Their comments and their place in a file do not affect the hash."""

    def parts(code: Any) -> object:
        if isinstance(code, CodeType):
            return code.co_code, code.co_names, tuple(map(parts, code.co_consts))
        return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)

    return digest(repr([parts(x.__code__) for each in functions for x in unwrapped(each)]))[:8]
