"""A guard's cache: its tiers, its cached functions and its filters."""

import asyncio
import contextlib
import inspect
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from sqlalchemy.engine import Engine

from dbguard._adapters.redis.filters import SharedFilter, parse
from dbguard._adapters.redis.store import RedisStore
from dbguard._adapters.sqlalchemy.columns import Column
from dbguard._adapters.sqlalchemy.engines import Engines
from dbguard._admission.lane import LaneSpec, Tier
from dbguard._cache.filter.known_keys import KeptFilter, KnownKeys
from dbguard._cache.filter.lookups import Existence, Filters, by_parameter
from dbguard._cache.functions.cached import CachedFunction
from dbguard._cache.functions.keys import Keys
from dbguard._cache.loads import Cache
from dbguard._cache.source import Source
from dbguard._core.context import RouteState
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import LogOnce
from dbguard._core.tags import Templates
from dbguard._core.waiting import TaskParker, spawn
from dbguard._monitoring import snapshot

CONNECTS_WITHIN = 1.0
ENDS_WITHIN = 5.0
KEEP_UP_EVERY = 0.25


class Caching:
    def __init__(
        self,
        engines: Engines,
        clock: Callable[[], float],
        flags: RuntimeFlags,
        shared: RedisStore | None,
        cache_bytes: int,
    ) -> None:
        self._engines = engines
        self._clock = clock
        self._flags = flags
        self._filters: dict[str, KeptFilter] = {}
        self._identities: set[str] = set()
        self._shared = shared
        if shared is not None:
            shared.on_invalidate = lambda tags: self.cache.store.invalidate(tags, clock())
            shared.on_gap = lambda: self.cache.store.distrust(clock())
            shared.listeners["keys"] = lambda words: self._receive_keys(words[0], words[1:])
        self.cache = Cache(cache_bytes, clock, engines, self._shared)

    def sizes(self) -> tuple[int, Mapping[str, int]]:
        return self.cache.store.size, {} if self._shared is None else self._shared.sizes

    @property
    def workers(self) -> int:
        return 1 if self._shared is None else self._shared.workers

    def summary(self, outcomes: dict[str, dict[str, int]]) -> snapshot.Cache:
        (size, in_redis), shared = self.sizes(), self._shared
        loading = sum(len(source.loads) for source in list(self.cache.sources))
        state: Any = "none" if shared is None else "away" if shared.connection.away else "up"
        return snapshot.Cache(size, loading, state, sum(in_redis.values()), outcomes)

    def function(
        self,
        function: Callable[..., Any],
        *,
        key: str | None,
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
        keys = Keys(function, key)
        tags.check(keys.names, f"{function.__qualname__}()")
        existence = None
        if exists is not None:
            filters = by_parameter(
                exists,
                keys.candidates if None in exists else keys.names,
                f"{function.__qualname__}()",
            )
            existence = Existence(name, filters, self._clock)
        identity = self._identity(name, key)
        route_state, made = source(f"{name}()")
        cached = CachedFunction(
            function,
            identity,
            keys,
            tags,
            fallback,
            existence,
            route_state,
            made,
            self.cache,
            self._engines,
            self._flags,
            counter(name),
        )
        return cached.wrapper()

    def known_keys(
        self, name: str, select: object, every: float, engine: Engine | None
    ) -> KnownKeys:
        if name in self._filters:
            raise ValueError(f"name {name!r} is taken by another filter")
        column = Column(select)
        identity = f"filter\n{name}"
        shared = None if self._shared is None else SharedFilter(self._shared, identity, every)
        route_state = RouteState(LaneSpec(f"filter {name}", Tier.BACKGROUND), self._clock)
        find_engine = self._engines.first if engine is None else lambda: engine
        self._filters[name] = KeptFilter(
            column, every, find_engine, route_state, shared, self._clock
        )
        return KnownKeys(self._filters[name])

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Connect and build ahead of the first request, and leave no task behind."""
        if self._shared is not None:
            self._shared.connection.start()
            await self._shared.connection.tried.wait(TaskParker(), CONNECTS_WITHIN)
        upkeep = spawn(self._keep_filters_up())
        try:
            yield
        finally:
            loop = asyncio.get_running_loop()
            builds = [kept.task for kept in self._filters.values() if kept.task is not None]
            tasks = [upkeep, *(task for task in builds if task.get_loop() is loop)]
            for task in tasks:
                task.cancel()
            await asyncio.wait([*tasks, *self.cache.cancel_loads()], timeout=ENDS_WITHIN)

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

    def _receive_keys(self, filter_id: str, words: Iterable[str]) -> None:
        for kept in list(self._filters.values()):
            if kept.shared is not None and kept.shared.id == filter_id:
                kept.take(parse(words))

    def _identity(self, name: str, key: str | None) -> str:
        identity = f"{name}\n{key or ''}"
        if identity not in self._identities:
            self._identities.add(identity)
            return identity
        if self._shared is not None:
            LogOnce(name).problem(
                "another cached function has this name, so this one shares no entry with other "
                "workers. Give each its own key="
            )
        return f"{identity}\n{secrets.token_hex(8)}"
