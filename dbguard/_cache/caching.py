"""A guard's cached functions and filters."""

import asyncio
import contextlib
import inspect
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

from dbguard._cache.cache import Cache
from dbguard._cache.filter.known_keys import KeptFilter, KeySource
from dbguard._cache.filter.lookups import Existence, Filters, by_parameter
from dbguard._cache.filter.shared import SharedFilter
from dbguard._cache.functions.arguments import Arguments
from dbguard._cache.functions.cached import CachedFunction
from dbguard._cache.keys import Databases, KeyWriter, Uncacheable
from dbguard._cache.source import Source
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import LogOnce
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.route_state import RouteState
from dbguard._core.settings import NOT_GIVEN, Per
from dbguard._core.tags import Templates
from dbguard._core.values import code_version, unwrapped
from dbguard._core.waiting import spawn

ENDS_WITHIN = 5.0
"""Seconds for which shutdown waits for the cancelled loads and filter builds to end."""
KEEP_UP_EVERY = 0.25
"""Seconds between checks of whether a filter is due to be rebuilt."""


class Caching:
    def __init__(self, cache: Cache, databases: Databases, flags: RuntimeFlags) -> None:
        self.cache = cache
        self._databases = databases
        self._flags = flags
        self._filters: dict[str, KeptFilter] = {}
        self._first_of_name: dict[str, CachedFunction] = {}

    def function(
        self,
        function: Callable[..., Any],
        *,
        per: Per | None,
        key: str | None,
        ignore: list[str],
        tags: Templates,
        fallback: Any,
        exists: Filters | None,
        source: Callable[[str], tuple[RouteState, Source]],
        counter: Callable[[str], Callable[[str], None]],
    ) -> Callable[..., Any]:
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise TypeError(f"cached decorates a function, not a {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__name__}() is a generator, which cannot be cached")
        # A worker that was spawned runs the main module under another name.
        name = f"{function.__module__.replace('__mp_main__', '__main__')}.{function.__qualname__}"
        arguments = Arguments(function, key, ignore)
        where = f"{function.__qualname__}()"
        if per is NOT_GIVEN:
            raise TypeError(
                f"{where} is cached, but does not say whom its results are for. If they depend on "
                "nothing but its arguments, write @guard.cached(ttl=..., per=None). If they also "
                "depend on a tenant or a user, pass a function that returns which one, as in "
                "per=current_tenant.get. Guard(engine, per=...) says it once for all functions."
            )
        try:
            arguments.text(arguments.bound, KeyWriter(self._databases))
        except Uncacheable as reason:
            raise TypeError(f"{where} cannot be cached, since {reason}") from None
        tags.check(arguments.names, where)
        existence = None
        if exists is not None:
            names = arguments.candidates if None in exists else arguments.names
            existence = Existence(by_parameter(exists, names, where))
        route_state, made = source(f"{name}()")
        self.cache.sources.add(made)
        made.version = f"{code_version([function])}{0:08}".encode()
        cached = CachedFunction(
            function,
            f"{name}\n{key or ''}",
            arguments,
            per,
            tags,
            fallback,
            existence,
            route_state,
            made,
            self.cache,
            self._databases,
            self._flags,
            counter(name),
        )
        self._keep_apart(cached, name)
        return cached.wrapper()

    def known_keys(self, name: str, column: KeySource, every: float) -> KeptFilter:
        if name in self._filters:
            raise ValueError(f"name {name!r} is taken by another filter")
        route_state = RouteState(LaneSpec(f"filter {name}", Tier.BACKGROUND))
        store = self.cache.shared
        shared = SharedFilter(store, self.cache.fleet, name, every) if store.remote else None
        self._filters[name] = KeptFilter(column, every, route_state, shared, self.cache.clock)
        return self._filters[name]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the filters built while the app runs, and cancel builds and loads when it stops."""
        upkeep = spawn(self._keep_filters_up())
        try:
            yield
        finally:
            loop = asyncio.get_running_loop()
            builds = [kept.task for kept in self._filters.values() if kept.task is not None]
            tasks = [
                upkeep,
                *(task for task in (*builds, *self.cache.tasks) if task.get_loop() is loop),
            ]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=ENDS_WITHIN)

    def after_fork(self) -> None:
        self.cache.after_fork()
        for kept in self._filters.values():
            kept.after_fork()

    def close(self) -> None:
        for kept in self._filters.values():
            kept.close()

    async def _keep_filters_up(self) -> None:
        while True:
            for kept in list(self._filters.values()):
                kept.keep_up()
            await asyncio.sleep(KEEP_UP_EVERY)

    def _keep_apart(self, cached: CachedFunction, name: str) -> None:
        """Workers know a function by its name, so two that have one name can share no entry."""
        first = self._first_of_name.setdefault(cached.identity, cached)
        one, other = (getattr(x.function, "__func__", x.function) for x in (first, cached))
        if one is other and first.per == cached.per:  # The object of a bound method is in its keys.
            return
        cached.identity = secrets.token_hex(16)
        # Functions from one factory may be made in another order in each worker.
        if unwrapped(one)[-1].__code__ is unwrapped(other)[-1].__code__:
            first.identity = secrets.token_hex(16)
        if self.cache.shared.remote:
            LogOnce(name).problem(
                "another cached function has this name, so this one shares no entry with other "
                "workers. Give each its own key="
            )
