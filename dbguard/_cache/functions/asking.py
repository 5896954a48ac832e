"""What one call of a cached function asks for, and the key that this gives it."""

import contextvars
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dbguard._admission.lane import Permit
from dbguard._cache.functions.arguments import Arguments, thread_locals
from dbguard._cache.functions.codec import Results
from dbguard._cache.keys import Inputs, KeyBuilder, Uncacheable
from dbguard._cache.source import Source
from dbguard._core.context import RouteState
from dbguard._core.values import SCALARS, NotPlain


class Asked(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values: tuple[Any, ...]
    results: Results
    text: str | None = None
    """The call's part of the key, or None if the call must not be cached."""
    surroundings: tuple[tuple[str, str], ...] = ()
    lent: list[Any] | None = None
    """The caller's own objects that the load would use, such as sessions. None if it uses none."""
    refresh: bool = False

    def copied(self) -> "Asked":
        """The same call with arguments of its own, which the caller's code can no longer change."""
        if SCALARS.issuperset(map(type, self.values)):
            return self
        args, kwargs, values = copy.deepcopy((self.args, self.kwargs, self.values))
        return self._replace(args=args, kwargs=kwargs, values=values)


class Asking:
    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, keys: KeyBuilder, source: Source
    ) -> None:
        self._function, self._arguments, self._keys, self._source = (
            function,
            arguments,
            keys,
            source,
        )
        self._databases = keys.databases
        self.results = Results(function, self._databases.is_mapped)
        self._by_route: dict[RouteState, Results] = {}

    @functools.cached_property
    def thread_locals(self) -> list[Any]:
        return thread_locals(self._function)  # At the first call, when the app has been imported.

    def results_for(self, state: RouteState) -> Results:
        """The codec for calls in this route. An endpoint may be typed by the response model."""
        if (results := self._by_route.get(state)) is None:
            (handlers, model), results = state.endpoint, self.results
            if (
                model is not None
                and self._function in handlers
                and (results.annotation is Any or results.mentions_rows)
            ):
                results = Results(self._function, self._databases.is_mapped, model)
            self._by_route[state] = results
        return results

    def ask(self, asked: Asked, held: list[Permit]) -> Asked:
        """Return `asked` with its key filled in, or unchanged if the call must not be cached."""
        inputs = Inputs(self._databases)
        try:
            text, opaque = self._arguments.text(asked.values, inputs)
            around = tuple(
                sorted(self._keys.surroundings(inputs, contextvars.copy_context(), held))
            )
            for local in filter(None, map(vars, self.thread_locals)):
                text, opaque = f"{text}\nthread={_of_thread(local, inputs)}", True
        except Uncacheable as reason:
            if not any(map(self._databases.has_changes, (*held, *asked.values))):
                self._source.report(reason)
            return asked
        lent = [value for value, _ in inputs.lent.values()]
        if any(map(self._databases.has_changes, (*held, *lent, *asked.values))):
            return asked  # The caller must see its uncommitted writes, and nobody else may.
        within = opaque or lent or any(permit.settings for permit in held)
        text += "".join(f"\n{name}={value}" for name, value in around)
        return asked._replace(
            text=text, surroundings=around, lent=[*lent, *asked.values] if within else None
        )

    def has_changed(self, asked: Asked) -> bool:
        """Whether other code has changed an argument since the key was made."""
        if SCALARS.issuperset(map(type, asked.values)):
            return False
        return self.ask(asked._replace(text=None), self._databases.held()).text != asked.text

    def uncommitted(self, asked: Asked, owner: int | None = None) -> bool:
        """Whether a load may have seen writes that can yet be rolled back."""
        return any(
            map(
                self._databases.has_changes,
                (*self._databases.held(owner), *(asked.lent or asked.values)),
            )
        )


def _of_thread(local: object, inputs: Inputs) -> str:
    try:
        return inputs.text(local)
    except NotPlain:
        raise Uncacheable(
            "a threading.local of its package holds what cannot be part of a key. "
            "Keep that in a context variable"
        ) from None
