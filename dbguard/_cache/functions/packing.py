"""Plain values as MessagePack, with extensions for the types that it lacks."""

import datetime
import enum
import functools
import uuid
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import msgpack
from pydantic_core import to_jsonable_python
from sqlalchemy import Row, RowMapping, result_tuple

_row_maker = functools.lru_cache(256)(result_tuple)


def _row(parts: list[Any]) -> Any:
    names, values = parts
    return _row_maker(tuple(names))(tuple(values))


# Each type has its number in the stored format, a way to make it plain, and a way back.
_EXTENSIONS: dict[type, tuple[int, Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: (1, list, tuple),
    set: (2, list, set),
    frozenset: (3, list, frozenset),
    Decimal: (4, str, Decimal),
    uuid.UUID: (5, str, uuid.UUID),
    datetime.datetime: (6, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (7, datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: (8, datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: (
        9,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    int: (10, lambda number: str(int(number)), int),  # One that does not fit in 64 bits.
    Row: (12, lambda row: [list(map(str, row._fields)), list(row)], _row),
    RowMapping: (
        13,
        lambda row: [list(map(str, row)), [*row.values()]],
        lambda x: _row(x)._mapping,
    ),
}
_ZONED = 11
"""The extension number of a `datetime` in a named time zone."""
_RESTORERS = {number: restore for number, _, restore in _EXTENSIONS.values()} | {
    _ZONED: lambda parts: datetime.datetime.fromisoformat(parts[0]).astimezone(ZoneInfo(parts[1]))
}


def pack(value: Any, *, typed: bool = False) -> bytes:
    """With `typed`, an enum or a URL, say, is made plain, since an annotation will restore it."""

    def extension(value: Any) -> Any:
        if isinstance(value, datetime.datetime) and isinstance(value.tzinfo, ZoneInfo):
            return msgpack.ExtType(_ZONED, pack([value.isoformat(), value.tzinfo.key]))
        for kind in type(value).__mro__:
            if kind in _EXTENSIONS:
                number, simplify, _ = _EXTENSIONS[kind]
                return msgpack.ExtType(number, pack(simplify(value), typed=typed))
        # Reading any other container may use up an iterator, or lose a setting such as `maxlen`.
        if not typed or (isinstance(value, Iterable) and not isinstance(value, str | enum.Enum)):
            raise TypeError
        return to_jsonable_python(value)

    packed: bytes = msgpack.packb(value, default=extension, strict_types=True)
    return packed


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, ext_hook=_restore, strict_map_key=False)


def _restore(number: int, packed: bytes) -> Any:
    return _RESTORERS[number](unpack(packed))
