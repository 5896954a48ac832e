"""Values as they stand in a key."""

import datetime
import enum
import uuid
from collections.abc import Callable
from decimal import Decimal
from pathlib import PurePath
from typing import Any

SCALARS = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, uuid.UUID}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
_DEEPEST = 20


class NotPlain(Exception):
    pass


def text_of(value: Any, simplify: Callable[[Any], Any] | None = None, depth: int = 0) -> str:
    """Text that no different value has. So 1, 1.0, True and "1" all differ.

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
