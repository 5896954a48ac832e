"""Turns a call's arguments, and its function's closure, into their part of its key."""

import contextlib
import inspect
import re
import secrets
import string
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dbguard._cache.keys import Inputs, unkeyable
from dbguard._core.context import current
from dbguard._core.tags import check_names, fields, root_of
from dbguard._core.values import SCALARS, NotPlain, closure_of

_ID = re.compile(r"(^|_)id$")


class Arguments:
    """Turns the arguments of one function's calls into text for their keys.

    The `key=` template only names fields. It is never filled in, so a value that contains one of
    its separators cannot make two keys collide.
    """

    def __init__(
        self, function: Callable[..., Any], template: str | None, ignored: list[str]
    ) -> None:
        self._signature = inspect.signature(function)
        parameters, where = self._signature.parameters, f"{function.__qualname__}()"
        self.names = tuple(parameters)
        self._simple = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        self._name_set, self._ignored = frozenset(self.names), frozenset(ignored)
        in_key: list[str] = []
        if template is not None:
            check_names("key", template, self.names, where)
            in_key = fields("key", template)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in self._ignored - self._name_set:
                raise ValueError(
                    f"ignore names {name!r}, which is no parameter of {where}; "
                    f"it has {', '.join(self.names) or 'none'}"
                )
        self._gathers = next((n for n, p in parameters.items() if p.kind is p.VAR_KEYWORD), None)
        self._fields = [each for each in in_key if each not in self.names]
        """The fields of `key=` that reach into an argument, such as `user.id`."""
        named = [name for name in self.names if name in in_key]
        self.candidates = named or [name for name in self.names if name not in self._ignored]
        """The parameters that `exists=` may mean."""
        self.only_values = not self._ignored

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

    def text(self, values: tuple[Any, ...], inputs: Inputs) -> tuple[str, bool]:
        """The arguments as text, and whether any is an object that only this call may use."""
        if self.only_values and SCALARS.issuperset(map(type, values)):
            return repr(values), False
        parts, opaque, arguments = [], False, dict(zip(self.names, values, strict=True))
        for name, value in arguments.items():
            if name == self._gathers and not self._ignored.isdisjoint(value):
                value, opaque = {k: v for k, v in value.items() if k not in self._ignored}, True
            if name in self._ignored:
                parts.append("_")
                opaque = opaque or type(value) not in SCALARS
                continue
            named = [field for field in self._fields if root_of(field) == name]
            try:
                parts.append(inputs.text(value))
            except NotPlain:
                parts.append(self._by_fields(name, named, arguments, inputs))
                opaque = True
            else:
                # A row is keyed by its primary key, so add named fields such as its version.
                if named and type(value) not in SCALARS:
                    parts.append(self._by_fields(name, named, arguments, inputs))
        return ", ".join(parts), opaque

    def _by_fields(
        self, name: str, named: list[str], arguments: dict[str, Any], inputs: Inputs
    ) -> str:
        value = arguments[name]
        if not named and inputs.is_session(value):
            way_out = "Guard its engine, and give its listeners and `info` only plain values"
            raise unkeyable(f"its argument {name!r}", value, way_out)
        if not named:
            way_out = (
                f'Name the fields that identify it, as in key="{{{name}.id}}", '
                f'or if results do not depend on it, pass ignore="{name}"'
            )
            raise unkeyable(f"its argument {name!r}", value, way_out)
        try:
            found = [string.Formatter().get_field(field, (), arguments)[0] for field in named]
            kind = f"<{type(value).__module__}.{type(value).__qualname__}>"
            return kind + inputs.text(found) + inputs.sessions_in(value)
        except (NotPlain, AttributeError, LookupError):
            way_out = "In key=, name only plain fields that it has"
            raise unkeyable(f"its argument {name!r}", value, way_out) from None


def thread_locals(function: Callable[..., Any]) -> list[threading.local]:
    """The `threading.local` objects in the function's closure and its package's globals."""
    package = str(function.__module__).partition(".")[0]
    modules = (
        each for name, each in sys.modules.copy().items() if name.partition(".")[0] == package
    )
    spaces = [closure_of(function), *(getattr(each, "__dict__", {}).copy() for each in modules)]
    found = (each for space in spaces for each in space.values())
    return list(
        {id(each): each for each in found if threading.local in type(each).__mro__}.values()
    )


def closure_text(function: Callable[..., Any], inputs: Inputs) -> str:
    """The function's closure, and a bound method's object, as text at the time of decoration."""
    cells, texts = closure_of(function), []
    if inspect.ismethod(function):
        cells["self"] = function.__self__
    for name, value in cells.items():
        try:
            texts.append(f"\n{name}={inputs.text(value)}")
        except NotPlain:
            # A function that is made during a request may hold that request's own objects.
            if current.get() is not None:
                return secrets.token_hex(8)
            texts += (f"\n{name}{each}" for each in _identifying(value, inputs))
    return "".join(texts)


def _identifying(value: Any, inputs: Inputs, depth: int = 2) -> Iterator[str]:
    """Yield an object's strings, ids and engines. Other fields may differ between workers."""
    members = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(members, dict) or inspect.ismodule(value):
        return
    for name, member in list(members.items()):
        if not isinstance(name, str) or name.startswith("__"):
            continue
        with contextlib.suppress(NotPlain):
            text = inputs.text(member)
            if isinstance(member, str) or id(member) in inputs.lent or _ID.search(name):
                yield f".{name}={text}"
                continue
        if depth > 1:
            yield from (f".{name}{each}" for each in _identifying(member, inputs, depth - 1))
