"""Turns a call's arguments into its key."""

import inspect
import string
from collections.abc import Callable, Iterator
from typing import Any, get_args

from dbguard._cache.values import SCALARS, NotPlain, text_of
from dbguard._core.tags import check_names, fields

_CARRY_STATE = ("Session", "AsyncSession", "Connection", "AsyncConnection", "Request")


def scalars(values: tuple[Any, ...]) -> bool:
    return SCALARS.issuperset(map(type, values))


class Keys:
    """A key is made of every plain argument, and of the fields of the `key=` template.

    The template stands for the arguments that are not plain. It is never filled in, so no value
    can pass for its separators.
    """

    def __init__(self, function: Callable[..., Any], template: str | None) -> None:
        self._where = f"{function.__qualname__}()"
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        self.names = tuple(parameters)
        self._simple = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        self._name_set = frozenset(self.names)
        self._template = template
        self._fields: list[str] = []
        if template is None:
            for name in self._known_not_plain():
                raise self._needs_key(name, "can carry a tenant or a user")
        else:
            check_names("key", template, self.names, self._where)
            self._fields = fields("key", template)
        named = [name for name in self.names if name in self._fields]
        self.candidates = named if template is not None else list(self.names)
        """The parameters that `exists=` may mean."""
        self._only_names = self._name_set.issuperset(self._fields)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments in the order of `names`, however they were passed."""
        if self._simple:
            if not kwargs and len(args) == len(self.names):
                return args
            if not args and kwargs.keys() == self._name_set:
                return tuple(map(kwargs.__getitem__, self.names))
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def key(self, values: tuple[Any, ...]) -> tuple[str, bool]:
        """The key, and whether any argument is borrowed: not plain, so the call's alone."""
        if self._only_names and SCALARS.issuperset(map(type, values)):
            return repr(values), False
        parts, borrowed = [], False
        for name, value in zip(self.names, values, strict=True):
            try:
                parts.append(text_of(value))
            except NotPlain:
                if self._template is None or name in self._fields:
                    raise self._needs_key(name, f"is a {type(value).__name__}") from None
                parts.append("_")
                borrowed = True
        if not self._only_names:
            parts += self._attributes(dict(zip(self.names, values, strict=True)))
        return ", ".join(parts), borrowed

    def _attributes(self, arguments: dict[str, Any]) -> Iterator[str]:
        for field in self._fields:
            value = string.Formatter().get_field(field, (), arguments)[0]
            try:
                yield text_of(value)
            except NotPlain:
                raise self._needs_key(field, f"is a {type(value).__name__}") from None

    def _known_not_plain(self) -> Iterator[str]:
        for name, parameter in self._signature.parameters.items():
            kinds = (parameter.annotation, *get_args(parameter.annotation))
            stateful = any(
                each.__name__ in _CARRY_STATE
                and each.__module__.startswith(("sqlalchemy.", "starlette."))
                for kind in kinds
                for each in getattr(kind, "__mro__", ())
            )
            if stateful or (name in ("self", "cls") and name == self.names[0]):
                yield name

    def _needs_key(self, name: str, why: str) -> TypeError:
        return TypeError(
            f"{self._where} cannot be cached by its argument {name!r}, which {why}. Pass key= with "
            'the plain values that identify its result, such as key="{user.id}:{page}".'
        )
