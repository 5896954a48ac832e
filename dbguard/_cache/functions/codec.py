"""A function's results as bytes. Each caller gets its own copy, equal to what it returned."""

import contextlib
import dataclasses
import inspect
import sys
import typing
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from datetime import datetime, time
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import Any

from pydantic import BaseModel, TypeAdapter
from starlette.exceptions import HTTPException

from dbguard._cache.entry import LARGEST_VALUE, Loaded
from dbguard._cache.functions.copies import Copiers
from dbguard._cache.functions.packing import pack, unpack
from dbguard._cache.keys import Uncacheable
from dbguard._core.values import SCALARS

PASS = b""
"""Stored in place of a result that cannot be cached. Each caller then runs the function itself."""
_PLAIN, _TYPED, _HTTP_MISS = b"p", b"v", b"h"
"""The first byte of a payload. A typed result is rebuilt by its function's return annotation."""
_copiers = Copiers()


class Results:
    """Encodes and decodes one function's results. Memory and Redis hold the same bytes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _annotation(self) -> Any:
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
    def _adapter(self) -> TypeAdapter[Any]:
        with contextlib.suppress(Exception):
            if not _names_table(self._annotation):  # A mapped object belongs to its session.
                return TypeAdapter(self._annotation)
        return TypeAdapter(None)

    @cached_property
    def shape(self) -> str:
        """The result type as text. It is in every key, so a changed type starts afresh."""
        return shape_of(self._annotation)

    def dump(self, result: Any) -> bytes:
        """Encode `result`. Raises `Uncacheable` unless decoding gives the same result back."""
        for encode in self._encodings(result):
            try:
                payload = encode()
                if len(payload) > LARGEST_VALUE:
                    raise Uncacheable(f"its result is over {LARGEST_VALUE} bytes")
                if _same(self.open(payload), result):
                    return payload
            except Uncacheable:
                raise
            except Exception:
                continue
        raise Uncacheable(
            f"its {type(result).__name__} would not come back the same. Return plain values, rows "
            "of columns, or models that its return annotation names, and no mapped objects or "
            "iterators"
        )

    def _encodings(self, result: Any) -> Iterator[Callable[[], bytes]]:
        def typed(exclude_unset: bool) -> bytes:
            plain = self._adapter.dump_python(
                result, by_alias=True, round_trip=True, exclude_unset=exclude_unset, warnings=False
            )
            return _TYPED + pack(plain, typed=True)

        yield lambda: _PLAIN + pack(result)
        # Leaving out unset fields keeps them unset, unless their defaults differ each time.
        yield partial(typed, exclude_unset=True)
        yield partial(typed, exclude_unset=False)

    def dump_miss(self, error: HTTPException) -> bytes:
        """Encode a 404 or 410. Raises `Uncacheable` for a subclass, which cannot be rebuilt."""
        origin = type(error).__module__.partition(".")[0]
        if origin in ("fastapi", "starlette"):
            with contextlib.suppress(Exception):
                return _HTTP_MISS + pack([origin, error.status_code, error.detail, error.headers])
        raise Uncacheable(f"its {type(error).__name__} cannot be raised again")

    def open(self, payload: bytes) -> Any:
        """Decode the result, or raise the 404 or 410 that the function raised."""
        return self._rebuild(payload[:1], unpack(payload[1:]))

    def copy(self, payload: bytes) -> Any:
        """A quicker `open`, for hits. Copiers are keyed by payload, so they cannot go stale."""
        if (copier := _copiers.kept.get((self, payload))) is not None:
            return copier()
        plain, rebuild = partial(unpack, payload[1:]), partial(self._rebuild, payload[:1])
        return _copiers.first((self, payload), len(payload), plain, rebuild)

    def _rebuild(self, kind: bytes, plain: Any) -> Any:
        if kind == _PLAIN or plain is None:
            return plain
        if kind == _TYPED:
            return self._adapter.validator.validate_python(plain, strict=False)
        origin, *details = plain
        error = sys.modules["fastapi"].HTTPException if origin == "fastapi" else HTTPException
        raise error(*details)


class CallCodec:
    """The `Codec` of one call. It keeps what it has decoded, so that this is done only once."""

    __slots__ = ("_decoded", "_results")

    def __init__(self, results: Results) -> None:
        self._results = results
        self._decoded: tuple[bytes, Any] = PASS, None

    def encode(self, value: bytes) -> bytes:
        return value

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        if payload[:1] not in (PASS, _PLAIN, _TYPED, _HTTP_MISS):
            raise ValueError("unknown kind of entry")
        try:  # noqa: SIM105, since this is on the path of every hit from Redis
            self._decoded = payload, payload and self._results.open(payload)
        except HTTPException:
            pass
        return Loaded(payload, len(payload), miss)

    def result(self, payload: bytes) -> Any:
        """The caller's own copy of a cached result."""
        decoded, result = self._decoded
        return result if decoded is payload else self._results.copy(payload)


def _names_table(kind: Any) -> bool:
    return hasattr(kind, "__table__") or any(map(_names_table, typing.get_args(kind)))


def _same(copy: Any, original: Any) -> bool:
    """Compare types as well as values, at every depth, since 1 equals True, for example."""
    kind = type(copy)
    if kind is not type(original):
        return kind is uuid.UUID and copy == original  # A driver may have its own subclass.
    if isinstance(copy, datetime | time):
        zones = {(x.fold, x.tzinfo and x.tzinfo.utcoffset(None)) for x in (copy, original)}
        return len(zones) == 1 and copy == original
    if kind in SCALARS:
        return bool(copy == original)
    if isinstance(copy, Mapping):
        return _same(list(copy.items()), list(original.items()))
    if isinstance(copy, Sequence) and not isinstance(copy, str):
        return len(copy) == len(original) and all(map(_same, copy, original))
    if isinstance(copy, Set):
        return {(type(x), x) for x in copy} == {(type(x), x) for x in original}
    if isinstance(copy, BaseModel) and _has_made_defaults(copy):
        return False
    fields = (sorted(getattr(each, "__dict__", {}).items()) for each in (copy, original))
    is_model = isinstance(copy, BaseModel) or dataclasses.is_dataclass(kind)
    return (not is_model or _same(*fields)) and bool(copy == original)


def _has_made_defaults(model: BaseModel) -> bool:
    """Whether a field was left to a factory, which may make another value for a later copy."""
    return any(
        field.default_factory not in (None, list, dict, set) and name not in model.model_fields_set
        for name, field in type(model).model_fields.items()
    )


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
