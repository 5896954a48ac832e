"""A cached function: from its arguments to a fresh value, a stale one or its fallback."""

import contextlib
import contextvars
import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from dbguard._admission import refusals, threads
from dbguard._cache.entry import LONGEST_KEY, Entry
from dbguard._cache.filter.lookups import Existence, Filtered
from dbguard._cache.functions.codec import PASS, Results
from dbguard._cache.functions.keys import Keys, scalars
from dbguard._cache.functions.load import FunctionLoad
from dbguard._cache.loads import Cache, Load
from dbguard._cache.source import Call, Degraded, NotForOthers, Source
from dbguard._core.context import (
    OUTSIDE,
    RequestContext,
    RouteState,
    current,
    for_refresh,
)
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import LogOnce
from dbguard._core.policy import Tier
from dbguard._core.tags import Templates
from dbguard._core.tasks import own_number, running_loop
from dbguard._core.waiting import run_blocking

NO_FALLBACK: Any = object()  # None is a value, so it cannot mean this.
_FINAL = ("deadline", "unreachable")
"""Waiting would not help with these."""


class Transactions(Protocol):
    """What a caller's own connections mean for a load that borrows them."""

    def began(self, owner: int) -> float:
        """When `owner` took its oldest connection, or infinity if it holds none."""

    def uncommitted(self, owner: int, arguments: tuple[Any, ...]) -> bool: ...


class _Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values: tuple[Any, ...]
    key: tuple[object, str]
    borrowed: bool
    refresh: bool = False


@dataclass(eq=False)
class CachedFunction:
    function: Callable[..., Any]
    identity: str
    """Names the function alike in every process."""
    keys: Keys
    tags: Templates
    fallback: Any
    existence: Existence | None
    route_state: RouteState
    source: Source
    cache: Cache
    transactions: Transactions
    flags: RuntimeFlags
    count: Callable[[str], None]

    def __post_init__(self) -> None:
        self._async = inspect.iscoroutinefunction(self.function)
        self._results = Results(self.function)
        self._log = LogOnce(self.route_state.lane.name)
        self._last_miss: bytes | None = None
        """Shows whether the function returns None for what is missing, or raises a 404."""
        if inspect.iscoroutinefunction(self.fallback) and not self._async:
            raise TypeError(f"fallback cannot be async, since {self.function.__name__}() is not")

    def wrapper(self) -> Callable[..., Any]:
        look_up, resolve, open_ = self._look_up, self._resolve, self._results.copy
        function, flags = self.function, self.flags

        def call(*args: Any, **kwargs: Any) -> Any:
            if not flags.enforcing:
                return function(*args, **kwargs)
            found = look_up(args, kwargs)
            return open_(found) if type(found) is bytes else run_blocking(resolve(found))

        async def acall(*args: Any, **kwargs: Any) -> Any:
            if not flags.enforcing:
                return await function(*args, **kwargs)
            found = look_up(args, kwargs)
            return open_(found) if type(found) is bytes else await resolve(found)

        def refresh(*args: Any, **kwargs: Any) -> Any:
            """Load now, however fresh the entry is. If that fails, the old copy stays."""
            return run_blocking(self._refresh(args, kwargs))

        async def arefresh(*args: Any, **kwargs: Any) -> Any:
            return await self._refresh(args, kwargs)

        wrapper: Any = functools.wraps(self.function)(acall if self._async else call)
        wrapper.refresh = arefresh if self._async else refresh
        # Older FastAPI looks postponed annotations up in the wrapper's module.
        with contextlib.suppress(NameError):
            wrapper.__signature__ = inspect.signature(self.function, eval_str=True)
        return wrapper  # type: ignore[no-any-return]

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The payload of a fresh entry, or else the `_Arguments` to resolve."""
        values = self.keys.bind(args, kwargs)
        text, borrowed = self.keys.key(values)
        key, now = (self, text), self.cache.clock()
        entry = self.cache.store.get(key, now)
        if entry is None or now >= entry.fresh_until or not entry.value:
            return _Arguments(args, kwargs, values, key, borrowed)
        if entry.hit(now) and not self.cache.loading(key):
            arguments = _Arguments(args, kwargs, values, key, borrowed, refresh=True)
            if borrowed:  # Then it can be refreshed only during a call, so this caller does it.
                return arguments
            self.cache.refresh(self._call(arguments, detached=True)[0])
        self.count("hit")
        return entry.value

    async def _refresh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self.keys.bind(args, kwargs)
        text, borrowed = self.keys.key(values)
        arguments = _Arguments(args, kwargs, values, (self, text), borrowed)
        if len(text) > LONGEST_KEY:
            return await self._bypass(arguments)
        parent = current.get()
        call, run = self._call(
            arguments, detached=False, route_state=for_refresh(parent, self.route_state)
        )
        try:
            if self._uncommitted(arguments):
                raise NotForOthers
            entry = await self.cache.replace(call)
        except NotForOthers:
            raise RuntimeError(
                f"{self.route_state.lane.name} cannot be refreshed from a transaction that has "
                "written and may yet roll back. Commit first."
            ) from None
        except Overloaded as refusal:
            self.count("refused")
            raise _refused(refusal) from refusal.__cause__
        self.count("loaded")
        return run.own() if entry.value == PASS else self._results.open(entry.value)

    async def _resolve(self, arguments: _Arguments) -> Any:
        if (parent := current.get()) is not None and parent.job is not None:
            parent.job.check_connection()
        entry, _ = self._stored(arguments)
        if (
            len(arguments.key[1]) > LONGEST_KEY
            or (entry is not None and entry.value == PASS)
            or self._uncommitted(arguments)
        ):
            return await self._bypass(arguments)
        # A thread is worth starting only if there is something to give a caller who leaves.
        can_leave = entry is not None or self.fallback is not NO_FALLBACK or bool(self.cache.remote)
        detached = not arguments.borrowed and (self._async or can_leave)
        call, run = self._call(arguments, detached=detached)
        try:
            load = await self._fetch(call, arguments, known=entry is not None)
        except Filtered:
            if self._last_miss is None:
                flood = Overloaded(f"{self.route_state.lane.name} is flooded with unknown keys.")
                return await self._instead(arguments, call, flood)
            return self._degraded(self._results.generic_miss(self._last_miss), "filtered")
        except Overloaded as refusal:
            return await self._instead(arguments, call, refusal)
        if load.entry is not None and load.entry.value != PASS:
            self.count("loaded" if load.ran else "hit")
            if load.entry.miss:
                self._last_miss = load.entry.value
            return (self._results.open if load.ran else run.found)(load.entry.value)
        error = load.error
        # The app's own error may come of what another caller lent, so this one tries its own.
        anothers = arguments.borrowed and load.call is not call and entry is None
        if isinstance(error, NotForOthers) or (anothers and not isinstance(error, Overloaded)):
            error = None
        if error is not None:
            return await self._instead(arguments, call, error, run)
        if not run.ran:
            return await self._bypass(arguments)
        self.count("served")
        return run.own()

    async def _fetch(self, call: Call, arguments: _Arguments, *, known: bool) -> Load:
        if self.existence is None or known or call.urgent or self.cache.loading(call.key):
            return await self.cache.fetch(call)
        parker = None if call.alone else call.parker()
        async with self.existence.look_up(self._named(arguments), parker, call.waiting) as lookup:
            load = await self.cache.fetch(call)
            if load.entry is not None and load.entry.value != PASS:
                lookup.found = not load.entry.miss
            return load

    async def _instead(
        self, arguments: _Arguments, call: Call, error: Exception, run: FunctionLoad | None = None
    ) -> Any:
        """There is no fresh value."""
        entry, fresh = self._stored(arguments)
        if not isinstance(error, Overloaded) and entry is not None:
            self._log.problem("a load failed", error)
        if entry is not None and not entry.miss:
            return self._degraded(entry.value, "" if fresh else "stale")
        if isinstance(error, Degraded) and error.value != PASS:
            return self._degraded(error.value, error.how)
        if isinstance(error, Degraded) and run is not None and run.ran:
            self._mark(error.how)
            return run.own()
        if not isinstance(error, Overloaded):
            self.count("failed")
            raise error
        if self.fallback is not NO_FALLBACK:
            self._mark("fallback")
            return await self._fall_back(arguments)
        parent, parker = current.get(), None if call.alone else call.parker()
        shed = (
            parent is not None
            and not call.urgent
            and error.reason not in _FINAL
            and not refusals.abandoned(parent)
        )
        if (
            shed
            and parent
            and not (parent.refusable and await refusals.deliver(parent, error, parker))
        ):
            return await self._resolve(arguments)  # Nobody awaits it, so it must finish.
        self.count("refused")
        raise _refused(error) from error.__cause__

    async def _fall_back(self, arguments: _Arguments) -> Any:
        if not callable(self.fallback):
            return copy.deepcopy(self.fallback)
        if isinstance(self.fallback, type) or not inspect.signature(self.fallback).parameters:
            value = self.fallback()
        else:
            value = self.fallback(*arguments.args, **arguments.kwargs)
        return await value if self._async and inspect.isawaitable(value) else value

    def _degraded(self, payload: bytes, how: str) -> Any:
        self._mark(how)
        return self._results.open(payload)

    def _mark(self, how: str) -> None:
        self.count(how or "hit")
        if how and (parent := current.get()) is not None:
            parent.degraded = how

    async def _bypass(self, arguments: _Arguments) -> Any:
        self.count("served")
        return await self._invoke(arguments.args, arguments.kwargs)

    async def _invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.function(*args, **kwargs)
        return await result if self._async else result

    def _stored(self, arguments: _Arguments) -> tuple[Entry | None, bool]:
        now = self.cache.clock()
        entry = self.cache.store.get(arguments.key, now)
        return entry, entry is not None and now < entry.fresh_until

    def _named(self, arguments: _Arguments) -> dict[str, Any]:
        return dict(zip(self.keys.names, arguments.values, strict=True))

    def _uncommitted(self, arguments: _Arguments) -> bool:
        """Whether a load might see writes of its caller's that may yet be rolled back.

        Plain arguments do not rule that out: a scoped session needs none.
        """
        return self.transactions.uncommitted(_owner(), arguments.values)

    def _call(
        self, arguments: _Arguments, *, detached: bool, route_state: RouteState | None = None
    ) -> tuple[Call, FunctionLoad]:
        parent, refresh = current.get(), arguments.refresh
        waits = None if refresh and detached else parent
        critical = waits is not None and waits.lane.tier is Tier.CRITICAL
        must_finish = waits is not None and not waits.refusable
        urgent = critical or must_finish
        alone = not self._async and running_loop() is not None
        detached = detached and (refresh or not (alone or (urgent and not self._async)))
        route_state = parent.route_state if critical and parent else route_state
        request = RequestContext(route_state or self.route_state)
        request.parent, request.refusable = waits, not must_finish
        args, kwargs = arguments.args, arguments.kwargs
        if detached:
            if not scalars(arguments.values):  # The caller may change its lists once it has left.
                args, kwargs = copy.deepcopy((args, kwargs))
        else:
            request.owner = _owner()
            request.holder = parent.holder or parent if parent and parent.thread_queue else OUTSIDE
            request.wrote = parent is not None and parent.wrote
            request.join(None if parent is None else parent.job, self.route_state.deadline)
        run = FunctionLoad(
            partial(self._invoke, args, kwargs),
            request,
            self._results,
            uncommitted=lambda: not detached and self._uncommitted(arguments),
            log_problem=self._log.problem,
        )
        call = Call(
            self.source,
            arguments.key,
            f"{self.identity}\n{self._results.shape}\n{arguments.key[1]}",
            len(arguments.key[1].encode(errors="replace")),
            self.tags.fill(self._named(arguments)),
            run.load,
            run,
            contextvars.copy_context() if detached else None,
            threaded=not self._async,
            urgent=urgent,
            alone=alone and not detached,
            # A function that calls itself must not wait for the place that it holds.
            capped=not urgent and (parent is None or parent.route_state is not self.route_state),
            refresh=refresh,
        )
        if arguments.borrowed:
            call.reads_from = self.transactions.began(request.owner)
        if not self._async:
            call.waiting = partial(threads.replaced, self.route_state.lane.name, essential=urgent)
        return call, run


def _refused(refusal: Overloaded) -> Overloaded:
    if (parent := current.get()) is not None:
        parent.fail(copy_of(refusal))
    return copy_of(refusal)


def _owner() -> int:
    request = current.get()
    return own_number() if request is None or request.thread_queue is None else request.owner
