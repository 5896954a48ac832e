"""A function's results as bytes. Each caller gets its own copy, of the annotated type."""

import contextlib
import dataclasses
import datetime
import inspect
import sys
import typing
import uuid
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator
from decimal import Decimal
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import Any
from zoneinfo import ZoneInfo

import msgpack
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python
from starlette.exceptions import HTTPException

from dbguard._cache.entry import LARGEST_VALUE, Loaded
from dbguard._cache.functions.copies import Copiers
from dbguard._cache.keys import Uncacheable
from dbguard._core.values import SCALARS

PASS = b""
"""Stored in place of a result that cannot be cached. Each caller then runs the function itself."""
_VALUE, _HTTP_MISS = b"v", b"h"
_copiers = Copiers()


def _pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_extension, strict_types=True)
    return packed


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, ext_hook=_restore, strict_map_key=False)


# Types that keep their identity even where the annotation is only `dict` or `Any`. Each has its
# number in the stored format, a way to make it plain, and a way back.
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
}
_ZONED = 11
"""The extension number of a `datetime` in a named time zone."""
_RESTORERS = {number: restore for number, _, restore in _EXTENSIONS.values()} | {
    _ZONED: lambda parts: datetime.datetime.fromisoformat(parts[0]).astimezone(ZoneInfo(parts[1]))
}


def _extension(value: Any) -> Any:
    if isinstance(value, datetime.datetime) and isinstance(value.tzinfo, ZoneInfo):
        return msgpack.ExtType(_ZONED, _pack([value.isoformat(), value.tzinfo.key]))
    for kind in type(value).__mro__:
        if kind in _EXTENSIONS:
            number, simplify, _ = _EXTENSIONS[kind]
            return msgpack.ExtType(number, _pack(simplify(value)))
        if kind in (dict, list):
            return kind(value)
    return to_jsonable_python(value)  # An enum or a URL, say. The annotation restores it.


def _restore(number: int, packed: bytes) -> Any:
    return _RESTORERS[number](_unpack(packed))


class Live(Uncacheable):
    """A result belongs to the session, cursor or context that made it."""


class Results:
    """Encodes and decodes one function's results. Memory and Redis hold the same bytes."""

    def __init__(
        self, function: Callable[..., Any], is_mapped: Callable[[Any], bool], model: Any = None
    ) -> None:
        """Pass a response `model` if results go straight to FastAPI. Rows may then be copied."""
        self._function, self._model = function, model
        self._is_live = is_mapped if model is None else lambda _: False

    @cached_property
    def annotation(self) -> Any:
        if self._model is not None:
            return self._model
        # This runs at the first call, when names further down the module exist. Only the return
        # type is resolved, since parameters may use names that only type checkers import.
        function = inspect.unwrap(self._function)
        only = SimpleNamespace(
            __annotations__={"return": function.__annotations__.get("return", Any)}
        )
        try:
            return typing.get_type_hints(only, function.__globals__, include_extras=True)["return"]
        except NameError:
            return Any

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        with contextlib.suppress(Exception):
            return TypeAdapter(self.annotation)
        return None

    @cached_property
    def shape(self) -> str:
        """The result type as text. It is in every key, so a changed type starts afresh."""
        return shape_of(self.annotation) + " (response)" * (self._model is not None)

    def dump(self, result: Any) -> bytes:
        """Encode `result`. Raises `Uncacheable` unless decoding gives the same result back."""
        if result is None:
            return _VALUE + _pack(None)
        kind, adapter = type(result).__name__, self._adapter
        if any(
            isinstance(x, Iterable | AsyncIterable) and not isinstance(x, Collection | BaseModel)
            for x in _within(result)
        ):
            raise Live("it returns an iterator, which a copy would use up. Return a list")
        typed = result
        with contextlib.suppress(Exception):
            typed = adapter.validate_python(result, from_attributes=True) if adapter else result
        if any(map(self._is_live, _within(typed))):
            raise Live(
                "it returns mapped objects, which belong to a session. "
                "Annotate it to return a model of them"
            )
        if adapter is None:
            raise Uncacheable("Pydantic cannot handle its return annotation")
        expected = typed
        if self._model is None and not any(map(_is_model, _within(typed))):
            with contextlib.suppress(Exception):  # If it fits the type, it must not be coerced.
                adapter.validate_python(result, strict=True)
                expected = result
        try:
            # Leaving out unset fields keeps them unset, unless their defaults differ each time.
            for exclude_unset in (True, False):
                plain = adapter.dump_python(
                    typed,
                    by_alias=True,
                    round_trip=True,
                    exclude_unset=exclude_unset,
                    warnings=False,
                )
                payload = _VALUE + _pack(plain)
                if len(payload) > LARGEST_VALUE or _same(self.open(payload), expected):
                    break
            else:
                raise ValueError
        except Exception:
            raise Uncacheable(
                f"its {kind} would not come back the same. Check its return annotation"
            ) from None
        if len(payload) > LARGEST_VALUE:
            raise Uncacheable(f"its result is over {LARGEST_VALUE} bytes")
        return payload

    def dump_miss(self, error: HTTPException) -> bytes:
        """Encode a 404 or 410. Raises `Uncacheable` for a subclass, which cannot be rebuilt."""
        origin = type(error).__module__.partition(".")[0]
        if origin in ("fastapi", "starlette"):
            with contextlib.suppress(Exception):
                return _HTTP_MISS + _pack([origin, error.status_code, error.detail, error.headers])
        raise Uncacheable(f"its {type(error).__name__} cannot be raised again")

    def open(self, payload: bytes) -> Any:
        """Decode the result, or raise the 404 or 410 that the function raised."""
        plain = _unpack(payload[1:])
        if payload[:1] == _HTTP_MISS:
            origin, *details = plain
            kind = sys.modules["fastapi"].HTTPException if origin == "fastapi" else HTTPException
            raise kind(*details)
        return self._typed(plain)

    def _typed(self, plain: Any) -> Any:
        if plain is None or self._adapter is None:
            return None
        return self._adapter.validator.validate_python(plain, strict=False)

    def copy(self, payload: bytes) -> Any:
        """A quicker `open`, for hits. Copiers are keyed by payload, so they cannot go stale."""
        copier = _copiers.kept.get((self, payload))
        if copier is not None:
            return copier()
        if payload[:1] != _VALUE:
            return self.open(payload)
        unpack = partial(_unpack, payload[1:])
        return _copiers.first((self, payload), len(payload), unpack, self._typed)

    def check(self, payload: bytes) -> list[Any]:
        """Validate a payload from Redis. Returns `[result]`, or `[]` for a 404 or a `PASS`."""
        if payload[:1] not in (PASS, _VALUE, _HTTP_MISS):
            raise ValueError("unknown kind of entry")
        try:
            results = [self.open(payload)] if payload != PASS else []
        except HTTPException:
            return []
        if self.mentions_rows and any(map(self._is_live, _within(results))):
            raise ValueError("copies of mapped objects")
        return results

    @cached_property
    def mentions_rows(self) -> bool:
        """Whether its annotation names a mapped class."""
        return _names_table(self.annotation)


class CallCodec:
    """The `Codec` of one call. It keeps what it has decoded, so that this is done only once."""

    __slots__ = ("_decoded", "_payload", "_results")

    def __init__(self, results: Results) -> None:
        self._results, self._payload = results, PASS
        self._decoded: list[Any] = []

    def encode(self, value: bytes) -> bytes:
        return value

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        self._decoded, self._payload = self._results.check(payload), payload
        return Loaded(payload, len(payload), miss)

    def result(self, payload: bytes) -> Any:
        """The caller's own copy of a cached result."""
        reusable = self._decoded and self._payload is payload
        return self._decoded.pop() if reusable else self._results.copy(payload)


def _names_table(kind: Any) -> bool:
    return hasattr(kind, "__table__") or any(map(_names_table, typing.get_args(kind)))


def _is_model(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def _within(value: Any, depth: int = 0) -> Iterator[Any]:
    """`value` and the objects in it, other than scalars."""
    if type(value) in SCALARS or depth > 50:
        return
    yield value
    if isinstance(value, dict):
        members: Iterable[Any] = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple):
        members = value
    elif _is_model(value):
        members = (
            []
            if hasattr(value, "__table__")
            else [v for _, v in sorted(getattr(value, "__dict__", {}).items())]
        )
    else:
        return
    for member in members:
        yield from _within(member, depth + 1)


def _same(one: Any, other: Any) -> bool:
    """Compare types as well as values, since a `defaultdict` equals a `dict`, for example."""
    kinds = (
        [type(x) for x in _within(each) if not isinstance(x, uuid.UUID)] for each in (one, other)
    )
    return bool(one == other) and next(kinds) == next(kinds)


def shape_of(kind: Any, within: tuple[Any, ...] = ()) -> str:
    """Describe a type by its names and fields. Pydantic's schema would vary with its version."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return shape_of(arguments[0], within)
    if origin is not None:
        name = "Union" if origin is UnionType else shape_of(origin, within)
        return f"{name}[{', '.join(shape_of(each, within) for each in arguments)}]"
    if not isinstance(kind, type):
        return getattr(kind, "__name__", None) or repr(kind)
    fields: dict[str, Any] = {}
    if issubclass(kind, BaseModel):
        fields = {name: field.annotation for name, field in kind.model_fields.items()}
    elif dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple):
        fields = dict(getattr(kind, "__annotations__", {}))
        with contextlib.suppress(NameError):
            fields = typing.get_type_hints(kind)
    if not fields or kind in within:
        return kind.__name__
    described = (f"{name}: {shape_of(each, (*within, kind))}" for name, each in fields.items())
    return f"{kind.__name__}({', '.join(sorted(described))})"
