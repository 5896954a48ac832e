"""Turns a call's arguments into their part of its key."""

import inspect
import string
from collections.abc import Callable
from typing import Any

from dbguard._cache.keys import KeyWriter, Uncacheable
from dbguard._core.tags import check_names, fields, root_of
from dbguard._core.values import SCALARS, NotPlain


class Arguments:
    """Turns the arguments of one function's calls into text for their keys.

    The `key=` template only names fields. It is never filled in, so a value that contains one of
    its separators cannot make two keys collide.
    """

    def __init__(
        self, function: Callable[..., Any], template: str | None, ignored: list[str]
    ) -> None:
        # A bound method's object is an argument like any other, which every call has.
        self.bound = (function.__self__,) if inspect.ismethod(function) else ()
        self._signature = inspect.signature(getattr(function, "__func__", function))
        parameters, where = self._signature.parameters, f"{function.__qualname__}()"
        self.names = tuple(parameters)
        self._simple = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        self._name_set, self.ignored = frozenset(self.names), frozenset(ignored)
        in_key: list[str] = []
        if template is not None:
            check_names("key", template, self.names, where)
            in_key = fields("key", template)
        self._gathers = next((n for n, p in parameters.items() if p.kind is p.VAR_KEYWORD), None)
        for name in () if self._gathers else self.ignored - self._name_set:
            raise ValueError(
                f"ignore names {name!r}, which is no parameter of {where}; "
                f"it has {', '.join(self.names) or 'none'}"
            )
        self._fields = [each for each in in_key if each not in self.names]
        """The fields of `key=` that reach into an argument, such as `user.id`."""
        passed = [name for name in self.names[len(self.bound) :] if name not in self.ignored]
        self.candidates = [name for name in self.names if name in in_key] or passed
        """The parameters that `exists=` may mean."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments in the order of `names`, however they were passed."""
        args = self.bound + args
        if self._simple:
            if not kwargs and len(args) == len(self.names):
                return args
            if not args and kwargs.keys() == self._name_set:
                return tuple(map(kwargs.__getitem__, self.names))
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def named(self, values: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=False))

    def text(self, values: tuple[Any, ...], writer: KeyWriter) -> str:
        """The text of arguments that are not all scalars. Raises `Uncacheable`."""
        return ", ".join(self._text(*each, writer) for each in self.named(values).items())

    def _text(self, name: str, value: Any, writer: KeyWriter) -> str:
        if name in self.ignored:
            writer.objects.append(value)  # It may be a session with uncommitted changes.
            return "_"
        if name == self._gathers:
            value = {k: v for k, v in value.items() if k not in self.ignored}
        named = [field for field in self._fields if root_of(field) == name]
        try:
            text = writer.text(value)
        except NotPlain:
            if named:
                return _by_fields(name, value, named, writer)
            raise Uncacheable(
                f"its argument {name!r} is this {type(value).__name__}, which cannot be part of a "
                f'key. Name the fields that identify it, as in key="{{{name}.id}}", or if results '
                f'do not depend on it, pass ignore="{name}"'
            ) from None
        # A named field may be a property or a relationship, which the value's own text lacks.
        if named and type(value) not in SCALARS:
            return f"{text}, {_by_fields(name, value, named, writer)}"
        return text


def _by_fields(name: str, value: Any, named: list[str], writer: KeyWriter) -> str:
    try:
        found = [string.Formatter().get_field(field, (), {name: value})[0] for field in named]
        kind = f"<{type(value).__module__}.{type(value).__qualname__}>"
        return f"{kind}{writer.text(found)}list()"  # Stored keys have that empty list.
    except (NotPlain, AttributeError, LookupError):
        raise Uncacheable(
            f"key= names a field that its argument {name!r} lacks, or that is not a plain value"
        ) from None
