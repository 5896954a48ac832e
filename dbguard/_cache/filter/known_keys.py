"""A filter of the keys that exist, and its rebuilding."""

import asyncio
import contextvars
import math
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from dbguard._cache.filter.bloom import Bloom, hash_of
from dbguard._cache.filter.shared import SharedFilter
from dbguard._cache.shared_entries import Copy
from dbguard._core.context import RequestContext, current
from dbguard._core.log import LogOnce
from dbguard._core.route_state import RouteState
from dbguard._core.tasks import running_loop
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, spawn, spawn_thread

RECENT = 100_000
"""How many recently added keys are kept, to be added again to each rebuilt filter."""
LEAST_HEADROOM = 10_000
"""The fewest keys that a new filter has room for, beyond those that it is built with."""
RETRY_AFTER = 1.0
"""Seconds before a failed build is tried again. This doubles, up to `LONGEST_RETRY`."""
LONGEST_RETRY = 60.0


class KeySource(Protocol):
    """The column whose values a filter holds."""

    @property
    def is_async(self) -> bool | None:
        """None while there is no engine to read it from."""

    def convert(self, key: Any) -> Any: ...

    def watch(
        self, on_written: Callable[[list[Any]], None], log: LogOnce
    ) -> Callable[[], None]: ...

    async def read(
        self, counted: Callable[[int], None], add: Callable[[Sequence[Any]], None]
    ) -> None: ...


class KnownKeys:
    """Made by `Guard.known_keys`, for ``exists=``."""

    def __init__(self, kept: "KeptFilter") -> None:
        self._kept = kept

    @property
    def ready(self) -> bool:
        """Whether this process has the filter. Until then, every key may exist."""
        self._kept.keep_up()
        return self._kept.bloom is not None

    def add(self, *keys: Any) -> None:
        """Note rows that were inserted by SQL text, or by another program."""
        self._kept.add(keys)


class KeptFilter:
    """Implements `Filter`. One worker rebuilds it from the database, and the others copy it."""

    def __init__(
        self,
        column: KeySource,
        every: float,
        route_state: RouteState,
        shared: SharedFilter | None,
        clock: Callable[[], float],
    ) -> None:
        self._column = column
        self._every = every
        self._route_state = route_state
        self.shared = shared
        self._clock = clock
        self._log = LogOnce(route_state.lane.name)
        self.bloom: Bloom | None = None
        self._pointer = b""
        self._built_at = self._due = -math.inf
        self._retry_after = RETRY_AFTER
        self._headroom = math.inf
        # A build cannot see a row that is flushed before it and committed after it.
        self._recent: deque[int] = deque(maxlen=RECENT)
        self._renewing = threading.Lock()
        self.task: asyncio.Task[None] | None = None
        self._closed = False
        self._stop_watching = column.watch(self.add, self._log)
        if shared is not None:
            shared.follow(self._take)

    def add(self, keys: Iterable[Any]) -> None:
        self._add([hashed for key in keys if (hashed := self._hash(key)) is not None])

    def learn(self, hashed: int) -> None:
        self._add([hashed])

    def doubt(self, key: Any) -> int | None:
        self.keep_up()
        hashed = self._hash(key)
        return None if hashed is None or self.bloom is None or hashed in self.bloom else hashed

    def _hash(self, key: Any) -> int | None:
        try:
            return hash_of(self._column.convert(key))
        except ValueError:
            return None

    def _add(self, hashes: list[int]) -> None:
        self._take(hashes)
        if self.shared is not None:
            self.shared.add(hashes)

    def _take(self, hashes: list[int]) -> None:
        self._recent += hashes
        if self.bloom is not None:
            self.bloom.add(hashes)
        self._headroom -= len(hashes)
        if self._headroom < 0 and self._retry_after == RETRY_AFTER:
            self._due = min(self._due, self._built_at + LONGEST_RETRY)

    def keep_up(self) -> None:
        """Start a renewal in the background, if one is due."""
        if self._clock() < self._due or self._closed or (is_async := self._column.is_async) is None:
            return
        # An async engine's connections belong to the app's loop.
        if is_async and running_loop() is None:
            return
        if not self._renewing.acquire(blocking=False):
            return
        if is_async:
            self.task = spawn(self._renew(TaskParker()))
            self.task.add_done_callback(lambda _: self._renewing.release())
            return
        try:
            spawn_thread(self._renew_in_thread(), "dbguard-filter", contextvars.Context())
        except RuntimeError:  # No thread can be started now.
            self._due = self._clock() + RETRY_AFTER
            self._renewing.release()

    async def _renew_in_thread(self) -> None:
        try:
            await self._renew(ThreadParker())
        finally:
            self._renewing.release()

    async def _renew(self, parker: Parker) -> None:
        current.set(RequestContext(self._route_state))
        try:
            renewed = await self._fetch_or_build(parker)
        except Exception as error:
            if not self._closed:
                self._log.problem("it could not be built, and will be tried again", error)
            self._due = self._clock() + self._retry_after
            self._retry_after = min(2 * self._retry_after, LONGEST_RETRY)
            return
        self._retry_after = RETRY_AFTER
        # Jittered, so that workers without Redis do not all scan the table together.
        later = self._built_at + self._every * random.uniform(1, 1.1)
        self._due = later if renewed else self._clock() + RETRY_AFTER / 4

    async def _fetch_or_build(self, parker: Parker) -> bool:
        """Copy the fleet's filter or build a new one. False if another worker is building."""
        shared = self.shared
        if shared is None:
            await self._build([])
            return True
        try:
            # Take the turn first, or another worker could finish a build in between.
            turn, copy = await shared.take_turn(parker), await shared.read(parker)
            copied = copy is not None and await self._copy(shared, copy, parker)
            if copy is not None and copied and copy.age < min(copy.life, self._every):
                return True
            if turn:  # The copy is absent, old, lost or full.
                bloom = await self._build(await shared.added(parker))
                self._pointer = await shared.upload(bloom, copy.payload if copy else b"", parker)
            return turn
        finally:
            shared.end_turn()

    async def _copy(self, shared: SharedFilter, copy: Copy, parker: Parker) -> bool:
        """Adopt the shared filter. False if it is the one in use, or cannot be read."""
        if copy.payload == self._pointer or not (
            bloom := await shared.download(copy.payload, parker)
        ):
            return False
        self._install(bloom, await shared.added(parker))
        self._pointer, self._built_at = copy.payload, self._clock() - copy.age
        return True

    async def _build(self, added: list[int]) -> Bloom:
        extra = max(len(added), len(self._recent))
        bloom = Bloom.for_keys(0)

        def counted(rows: int) -> None:
            nonlocal bloom
            bloom = Bloom.for_keys(rows + extra + max(LEAST_HEADROOM, rows // 4))

        def add(keys: Sequence[Any]) -> None:
            if self._closed:
                raise RuntimeError("the guard is closed")
            bloom.add(map(hash_of, keys))

        await self._column.read(counted, add)
        self._install(bloom, added)
        self._built_at = self._clock()
        return bloom

    def _install(self, bloom: Bloom, added: Iterable[int]) -> None:
        bloom.add(added)
        recent = self._recent.copy()
        bloom.add(recent)
        self.bloom, self._headroom = bloom, max(LEAST_HEADROOM, bloom.capacity // 5)
        bloom.add(set(self._recent.copy()).difference(recent))  # Keys added in the meantime.

    def after_fork(self) -> None:
        self._renewing = threading.Lock()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._stop_watching()
