"""A cached function: from its arguments to a fresh value, a stale one or its fallback."""

import contextlib
import contextvars
import copy
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dbguard._admission import refusals, threads
from dbguard._cache import ladder
from dbguard._cache.entry import LONGEST_KEY, Entry
from dbguard._cache.filter.lookups import Existence
from dbguard._cache.functions.arguments import Arguments
from dbguard._cache.functions.asking import Asked, Asking
from dbguard._cache.functions.codec import PASS, CallCodec
from dbguard._cache.functions.load import FunctionLoad
from dbguard._cache.keys import KeyBuilder
from dbguard._cache.loads import Cache
from dbguard._cache.source import Call, NotForOthers, Outage, Source
from dbguard._core.context import (
    OUTSIDE,
    RequestContext,
    RouteState,
    current,
    for_refresh,
    own_owner,
)
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import Tier
from dbguard._core.tags import Templates
from dbguard._core.tasks import running_loop
from dbguard._core.values import SCALARS
from dbguard._core.waiting import run_blocking

NO_FALLBACK: Any = object()  # None is a value, so it cannot mean this.
_FINAL = ("deadline", "unreachable")
"""Reasons for a refusal that waiting longer would not overcome."""


@dataclass(eq=False)
class CachedFunction:
    function: Callable[..., Any]
    identity: str
    """A name for the function that is the same in every process."""
    arguments: Arguments
    tags: Templates
    fallback: Any
    existence: Existence | None
    route_state: RouteState
    source: Source
    cache: Cache
    keys: KeyBuilder
    flags: RuntimeFlags
    count: Callable[[str], None]

    def __post_init__(self) -> None:
        self._async = inspect.iscoroutinefunction(self.function)
        self._databases = self.keys.databases
        self._asking = Asking(self.function, self.arguments, self.keys, self.source)
        self._results = self._asking.results
        self._live = False
        """True once a result has belonged to a session. From then on its loads run inline."""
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

        wrapper: Any = functools.wraps(self.function)(acall if self._async else call)
        wrapper.refresh = arefresh if self._async else refresh
        # Older FastAPI looks postponed annotations up in the wrapper's module.
        with contextlib.suppress(NameError):
            wrapper.__signature__ = inspect.signature(self.function, eval_str=True)
        return wrapper  # type: ignore[no-any-return]

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a fresh entry, or else an `Asked` for `_resolve`."""
        values, request, asked = self.arguments.bind(args, kwargs), current.get(), None
        results = (
            self._results if request is None else self._asking.results_for(request.route_state)
        )
        held, context = self._databases.held(), contextvars.copy_context()
        if (
            held
            or self._databases.registries
            or self._asking.thread_locals
            or (context and self.keys.any_variable(context))
            or not (self.arguments.only_values and SCALARS.issuperset(map(type, values)))
        ):
            asked = self._asking.ask(Asked(args, kwargs, values, results), held)
            text = asked.text
        else:
            text = repr(values)
        key, now = (results, text), self.cache.clock()
        entry = self.cache.store.get(key, now)
        if entry is None or now >= entry.fresh_until or not entry.value:
            return asked or Asked(args, kwargs, values, results, text)
        if entry.hit(now) and not self.cache.loading(key):
            asked = (asked or Asked(args, kwargs, values, results, text))._replace(refresh=True)
            if asked.lent is not None:  # The load needs the caller's objects, so run it inline.
                return asked
            self._prepare(call := self._call(asked), asked, detached=True)
            self.cache.refresh(call)
        self.count("hit")
        self.source.has_hit = True
        if entry.tags and request is not None and request.tags is not None:
            request.tags.update(entry.tags)
        return results.copy(entry.value)

    async def _refresh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked = Asked(args, kwargs, self.arguments.bind(args, kwargs), self._results)
        asked, name = self._asking.ask(asked, self._databases.held()), self.route_state.lane.name
        try:
            if self._asking.uncommitted(asked):
                raise NotForOthers
            if asked.text is None:
                raise RuntimeError(f"{name} cannot be refreshed, since {self.source.uncached}")
            if len(asked.text) > LONGEST_KEY:
                return await self._bypass(asked)
            own = for_refresh(current.get(), self.route_state)
            run = self._prepare(call := self._call(asked), asked, detached=False, route_state=own)
            entry = await self.cache.replace(call)
        except NotForOthers:
            raise RuntimeError(
                f"{name} cannot be refreshed from a transaction that has written and may yet roll "
                "back. Commit first."
            ) from None
        except Outage as outage:
            raise outage.__cause__ or outage from None
        except Overloaded as refusal:
            self.count("refused")
            raise _refused(refusal) from refusal.__cause__
        self.count("loaded")
        return run.own() if entry.value == PASS else self._results.open(entry.value)

    async def _resolve(self, asked: Asked) -> Any:
        if (parent := current.get()) is not None and parent.job is not None:
            parent.job.check_connection()
        if asked.text is None or len(asked.text) > LONGEST_KEY:
            return await self._bypass(asked)
        call = self._call(asked)
        if self.cache.remote is not None and self._async and asked.lent is None:
            asked = asked.copied()
        if (entry := await self.cache.look_up(call)) is not None:
            _inherit(parent, entry.tags)
            return self._from_entry("hit", entry, call.codec)
        if self.cache.remote is not None and self._asking.has_changed(asked):
            return await self._bypass(asked)
        return await self._load(asked, call, parent)

    async def _load(self, asked: Asked, call: Call, parent: RequestContext | None) -> Any:
        # A load gets its own thread only if a caller who stops waiting could be given something.
        kept = self.cache.store.get(call.key, self.cache.clock())
        can_leave = kept is not None or self.fallback is not NO_FALLBACK
        doubts = self.existence.doubts(self._named(asked)) if self.existence and not kept else []
        unknown = (
            self.route_state.unknown_keys if doubts and not (parent and parent.urgent) else None
        )
        detached = asked.lent is None and not self._live and (self._async or can_leave)
        run = self._prepare(call, asked, detached=detached, route_state=unknown)
        call.unknown_keys = unknown
        self.source.note_inputs(asked.surroundings)
        how, entry, error, load = await ladder.resolve(self.cache, call, doubts)
        _inherit(parent, call.tags if entry is None else entry.tags)
        self._live |= run.live
        if entry is not None and how != "own":
            return self._from_entry(how, entry, call.codec)
        if how == "refused":
            return await self._instead(asked, call, error)
        if how == "degraded":
            self._mark(error.how)
            if error.value != PASS:
                return asked.results.open(error.value)
        # A shared load may have failed on another caller's objects, so then this one runs its own.
        if how == "failed" and (asked.lent is None or (load is not None and load.call is call)):
            self.count("failed")
            raise (error.__cause__ if isinstance(error, Outage) else None) or error
        # A live result from another thread or task may belong to a session there, so run again.
        if not run.ran or (run.live and call.context is not None):
            return await self._bypass(asked)
        self.count("served")
        _inherit(parent, run.request.tags or ())
        return run.own()

    def _from_entry(self, how: str, entry: Entry, codec: Any) -> Any:
        if how == "stale":
            self._mark(how)
        else:
            self.count(how)
            self.source.has_hit |= how == "hit"
        return codec.result(entry.value)

    async def _instead(self, asked: Asked, call: Call, error: Overloaded) -> Any:
        if self.fallback is not NO_FALLBACK:
            self._mark("fallback")
            return await self._fall_back(asked)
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
            return await self._resolve(asked)  # The request does not await this, so it must finish.
        self.count("refused")
        raise _refused(error) from error.__cause__

    async def _fall_back(self, asked: Asked) -> Any:
        if not callable(self.fallback):
            return copy.deepcopy(self.fallback)
        if isinstance(self.fallback, type) or not inspect.signature(self.fallback).parameters:
            value = self.fallback()
        else:
            value = self.fallback(*asked.args, **asked.kwargs)
        return await value if self._async and inspect.isawaitable(value) else value

    def _mark(self, how: str) -> None:
        self.count(how)
        if (parent := current.get()) is not None:
            parent.degraded = how

    async def _bypass(self, asked: Asked) -> Any:
        """Run the function uncached, but within its limit and deadline, and with its fallback."""
        run = self._prepare(call := self._call(asked), asked, detached=False)
        try:
            await run.run()
        except Overloaded as refusal:
            return await self._instead(asked, call, refusal)
        except Outage as outage:
            raise outage.__cause__ or outage from None
        _inherit(current.get(), (*call.tags, *(run.request.tags or ())))
        self._mark(run.degraded) if run.degraded else self.count("served")
        return run.own()

    async def _invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.function(*args, **kwargs)
        return await result if self._async else result

    def _named(self, asked: Asked) -> dict[str, Any]:
        return dict(zip(self.arguments.names, asked.values, strict=True))

    def _call(self, asked: Asked) -> Call:
        text, results = asked.text or "", asked.results
        return Call(
            self.source,
            (results, text),
            f"{self.identity}\n{results.shape}\n{text}",
            len(text.encode(errors="replace")),
            self.tags.fill(self._named(asked)) if self.tags.all else (),
            CallCodec(results),
            not self._async,
            asked.refresh,
        )

    def _prepare(
        self, call: Call, asked: Asked, *, detached: bool, route_state: RouteState | None = None
    ) -> FunctionLoad:
        """Give `call` a load, which runs in its own task or thread if `detached` allows that."""
        parent, refresh = current.get(), asked.refresh
        waits = None if refresh and detached else parent
        critical = waits is not None and waits.lane.tier is Tier.CRITICAL
        must_finish = waits is not None and not waits.refusable
        urgent = waits is not None and waits.urgent
        alone = not self._async and running_loop() is not None
        detached = detached and (refresh or not (alone or (urgent and not self._async)))
        route_state = parent.route_state if critical and parent else route_state
        request = RequestContext(route_state or self.route_state)
        request.parent, request.refusable = waits, not must_finish
        asked, began = asked.copied() if detached else asked, math.inf
        if not detached:
            request.owner, request.wrote = own_owner(), parent is not None and parent.wrote
            request.holder = parent.holder or parent if parent and parent.thread_queue else OUTSIDE
            request.join(None if parent is None else parent.job, self.route_state.deadline)
        request.scopes = self._databases.new_scopes() if detached else parent and parent.scopes
        if asked.lent is not None:
            granted = (permit.granted for permit in self._databases.held())
            began = min([began, *granted, *map(self._databases.reads_from, asked.lent)])
        run = FunctionLoad(
            partial(self._invoke, asked.args, asked.kwargs),
            request,
            asked.results,
            uncommitted=partial(self._asking.uncommitted, asked, request.owner),
            variables=self.keys.variables,
            report=self.source.report,
            detached=detached,
        )
        call.loader, call.context = run.load, contextvars.copy_context() if detached else None
        call.urgent, call.alone, call.reads_from = urgent, alone and not detached, began
        # A function that calls itself must not wait for the place that it holds.
        call.capped = not urgent and (parent is None or parent.route_state is not self.route_state)
        if not self._async:
            call.waiting = partial(threads.replaced, self.route_state.lane.name, essential=urgent)
        return run


def _inherit(parent: RequestContext | None, tags: Any) -> None:
    """Pass `tags` to the enclosing load, so that its entry is invalidated with this one."""
    if parent is not None and parent.tags is not None:
        parent.tags.update(tags)


def _refused(refusal: Overloaded) -> Overloaded:
    if (parent := current.get()) is not None:
        parent.fail(copy_of(refusal))
    return copy_of(refusal)
