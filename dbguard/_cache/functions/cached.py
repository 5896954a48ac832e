"""A cached function: from its arguments to a fresh value, a stale one or its fallback."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from dbguard._cache.cache import Cache
from dbguard._cache.entry import LONGEST_KEY, MISSES, OUTAGES, Entry, Loaded
from dbguard._cache.filter.lookups import Existence, learn
from dbguard._cache.functions.arguments import Arguments
from dbguard._cache.functions.codec import PASS, CallCodec, Results
from dbguard._cache.functions.context import FunctionContext, priority_of
from dbguard._cache.keys import Databases, KeyWriter, Uncacheable
from dbguard._cache.load import Load
from dbguard._cache.source import Call, Source
from dbguard._core import functions
from dbguard._core.context import current
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import Tier
from dbguard._core.route_state import RouteState
from dbguard._core.settings import Per
from dbguard._core.tags import Templates
from dbguard._core.tasks import running_loop
from dbguard._core.values import SCALARS
from dbguard._core.waiting import run_blocking

NO_FALLBACK: Any = object()  # None is a value, so it cannot mean this.


class Asked(NamedTuple):
    """One call of the function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values: tuple[Any, ...]
    text: str | None
    """The call's part of the key, or None if the call must not be cached."""
    objects: list[Any]
    """The arguments and parts of arguments that may be sessions or mapped objects."""


@dataclass(eq=False)
class CachedFunction:
    """The function always runs within its call, so it sees whatever it would see uncached."""

    function: Callable[..., Any]
    identity: str
    """A name for the function that is the same in every process."""
    arguments: Arguments
    per: Per | None
    tags: Templates
    fallback: Any
    existence: Existence | None
    route_state: RouteState
    source: Source
    cache: Cache
    databases: Databases
    flags: RuntimeFlags
    count: Callable[[str], None]

    def __post_init__(self) -> None:
        self._async = inspect.iscoroutinefunction(self.function)
        self._results = Results(self.function)
        if inspect.iscoroutinefunction(self.fallback) and not self._async:
            raise TypeError(f"fallback cannot be async, since {self.function.__name__}() is not")

    def wrapper(self) -> Callable[..., Any]:
        look_up, resolve, function, flags = self._look_up, self._resolve, self.function, self.flags

        def call(*args: Any, **kwargs: Any) -> Any:
            if not flags.enforcing:
                return function(*args, **kwargs)
            found = look_up(args, kwargs)
            return run_blocking(resolve(found)) if type(found) is Asked else found

        async def acall(*args: Any, **kwargs: Any) -> Any:
            if not flags.enforcing:
                return await function(*args, **kwargs)
            found = look_up(args, kwargs)
            return await resolve(found) if type(found) is Asked else found

        def refresh(*args: Any, **kwargs: Any) -> Any:
            """Load now, however fresh the entry is. If that fails, the old copy stays."""
            return run_blocking(self._refresh(args, kwargs))

        async def arefresh(*args: Any, **kwargs: Any) -> Any:
            return await self._refresh(args, kwargs)

        wrapper = functions.wrapped(function, acall if self._async else call)
        wrapper.refresh = arefresh if self._async else refresh
        return wrapper  # type: ignore[no-any-return]

    def _key(self, values: tuple[Any, ...]) -> tuple[str | None, list[Any]]:
        """Return the `text` and the `objects` of a call with these arguments."""
        scalars = not self.arguments.ignored and SCALARS.issuperset(map(type, values))
        if scalars and self.per is None:
            return repr(values), []
        writer = KeyWriter(self.databases)
        try:
            text = repr(values) if scalars else self.arguments.text(values, writer)
            if self.per is not None:
                text = f"{text}\nper={writer.owner(self.per)}"
        except Uncacheable as reason:
            self.source.report(reason)
            return None, []
        return text, writer.objects

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a fresh entry, or else an `Asked` for `_resolve`."""
        text, objects = self._key(values := self.arguments.bind(args, kwargs))
        if self.databases.has_changes(objects) or (objects and self._is_unwatched(objects)):
            text = None  # The caller must see its uncommitted writes, and nobody else may.
        entry = self.cache.memory.get((self, text), now := self.cache.clock())
        if entry is None or now >= entry.fresh_until or not entry.value:
            return Asked(args, kwargs, values, text, objects)
        try:
            result = self._results.copy(entry.value)
        except ValidationError:  # A validator that goes by the time may reject what it once passed.
            return Asked(args, kwargs, values, None, objects)
        self.count("hit")
        if entry.tags:
            _pass_on(entry.tags)
        return result

    def _is_unwatched(self, objects: list[Any]) -> bool:
        if unwatched := self.databases.is_unwatched(objects):
            self.source.report("its session may have uncommitted changes. Guard its engine")
        return unwatched

    async def _resolve(self, asked: Asked) -> Any:
        if (caller := current.get()) is not None and caller.job is not None:
            caller.job.check_connection()
        call, codec = self._call(asked)
        cacheable = asked.text is not None and len(asked.text) <= LONGEST_KEY
        found: Entry | Load | None = await self.cache.look_up(call) if cacheable else None
        try:
            if found is None:
                context = self._prepare(call, asked)
                found = await self.cache.find(call) if cacheable else None
            if not isinstance(found, Entry):
                return await self._run(asked, context, found)
        except (Overloaded, _Outage) as failure:
            return await self._instead(asked, call, failure)
        finally:
            _pass_on(found.tags if isinstance(found, Entry) else call.tags)
        self.count("hit")
        return codec.result(found.value)

    async def _refresh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, name = self.arguments.bind(args, kwargs), self.route_state.lane.name
        asked = Asked(args, kwargs, values, *self._key(values))
        if asked.text is None:
            raise RuntimeError(f"{name} cannot be refreshed, since {self.source.uncached}")
        if self.databases.has_changes(asked.objects) or self._is_unwatched(asked.objects):
            raise RuntimeError(
                f"{name} cannot be refreshed from a transaction that has written and may yet roll "
                "back. Commit first."
            )
        context = self._prepare(call := self._call(asked)[0], asked, refresh=True)
        load = await self.cache.replacement(call) if len(asked.text) <= LONGEST_KEY else None
        try:
            return await self._run(asked, context, load)
        except (Overloaded, _Outage) as failure:
            self._raise(failure)

    def _call(self, asked: Asked) -> tuple[Call, CallCodec]:
        text, codec = asked.text or "", CallCodec(self._results)
        name = f"{self.identity}\n{self._results.shape}\n{text}"
        tags = self.tags.fill(self.arguments.named(asked.values)) if self.tags.all else ()
        size = len(text.encode(errors="replace"))
        return Call(
            self.source, (self, asked.text), name, size, tags, codec, not self._async
        ), codec

    def _prepare(self, call: Call, asked: Asked, *, refresh: bool = False) -> FunctionContext:
        """Complete `call` for a load, and return the context in which that would run."""
        caller, state, kept = current.get(), self.route_state, self.cache.copy_of(call.key)
        markable = caller is not None and caller.markable and not refresh
        call.has_substitute = markable and (kept is not None or self.fallback is not NO_FALLBACK)
        call.priority = priority_of(caller, call.has_substitute)
        call.unchanged = lambda: self._key(asked.values)[0] == asked.text
        call.reads_from = self.databases.reads_from(asked.objects)
        # A function that calls itself must not wait for the load or the place that it has.
        within = isinstance(caller, FunctionContext) and caller.is_within(self)
        call.capped, call.alone = not within, within or (call.threaded and bool(running_loop()))
        named = self.arguments.named(asked.values)
        doubts = self.existence.doubts(named) if self.existence and not kept else []
        if doubts and call.priority in (Tier.PROTECTED, Tier.NORMAL):
            state, call.capped = state.unknown_keys, False
        context = FunctionContext(self, state, caller, call.priority)
        context.markable, context.has_substitute = markable, call.has_substitute
        context.doubts = doubts
        return context

    async def _run(self, asked: Asked, context: FunctionContext, load: Load | None) -> Any:
        """Run the function, and return its own result. That is stored if there is a `load`."""
        result, error, failed = None, None, False
        with load.running() if load else contextlib.nullcontext():
            try:
                with context.entered():
                    returned = self.function(*asked.args, **asked.kwargs)
                    result = await returned if self._async else returned
            except Overloaded:
                raise
            except Exception as raised:
                status = raised.status_code if isinstance(raised, HTTPException) else None
                if status in OUTAGES:
                    raise _Outage(raised) from None
                error, failed = raised, status not in MISSES
            _pass_on(context.tags or ())
            # The app itself may have caught a refusal, and gone on without the database.
            if degraded := context.degraded or (context.failure and "fallback"):
                self._mark(degraded)
            elif failed:
                self.count("failed")
                if load is not None:
                    load.fail()
            elif load is None or self.databases.has_changes(asked.objects):
                self.count("served")
            else:
                await self._keep(load, context, result, error)
        if error is not None:
            raise error
        return result

    async def _keep(self, load: Load, context: FunctionContext, result: Any, error: Any) -> None:
        payload = PASS  # This replaces the old copy, and spares other callers the wait for a load.
        try:
            payload = self._results.dump_miss(error) if error else self._results.dump(result)
        except Uncacheable as reason:
            self.source.report(reason)
        miss, load.sees_until = result is None or payload == PASS, context.sees_until
        try:
            await load.keep(Loaded(payload, len(payload), miss, tuple(context.tags or ())))
        except Uncacheable as reason:
            self.source.report(reason)
        if result is not None:
            learn(context.doubts)
        self.count("loaded" if payload and load.entry else "served")

    async def _instead(self, asked: Asked, call: Call, failure: Exception) -> Any:
        """Give the stale copy or the fallback, if the caller's response can still be marked."""
        if (caller := current.get()) is not None and caller.markable:
            caller.why = copy_of(failure) if isinstance(failure, Overloaded) else None
            if (kept := self.cache.copy_of(call.key)) is not None:
                _pass_on(kept.tags)
                if self.cache.clock() < kept.fresh_until:
                    self.count("hit")
                else:
                    self._mark("stale")
                return self._results.copy(kept.value)
            if self.fallback is not NO_FALLBACK and isinstance(failure, Overloaded):
                self._mark("fallback")
                return await self._fall_back(asked)
        return self._raise(failure)

    async def _fall_back(self, asked: Asked) -> Any:
        if not callable(self.fallback):
            return copy.deepcopy(self.fallback)
        if isinstance(self.fallback, type) or not inspect.signature(self.fallback).parameters:
            value = self.fallback()
        else:
            value = self.fallback(*asked.args, **asked.kwargs)
        return await value if self._async and inspect.isawaitable(value) else value

    def _raise(self, failure: Exception) -> NoReturn:
        if not isinstance(failure, Overloaded):
            self.count("failed")
            raise failure.args[0]
        self.count("refused")
        if (caller := current.get()) is not None:
            caller.fail(copy_of(failure))
        raise copy_of(failure) from failure.__cause__

    def _mark(self, how: str) -> None:
        self.count(how)
        if (caller := current.get()) is not None:
            caller.degraded = how


class _Outage(Exception):
    """Holds the function's own 502, 503 or 504, for which a stale copy may be served."""


def _pass_on(tags: Iterable[str]) -> None:
    """Pass `tags` to the enclosing load, so that its entry is invalidated with this one."""
    if (caller := current.get()) is not None and caller.tags is not None:
        caller.tags.update(tags)
