"""Finds a caller's entry, or lets one caller load it while the others wait."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextvars import Context
from typing import Any

from dbguard._cache import threads
from dbguard._cache.entry import Entry
from dbguard._cache.fleet import Fleet
from dbguard._cache.load import Load
from dbguard._cache.memory import Memory
from dbguard._cache.source import Call, Source
from dbguard._core.context import current
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.waiting import Signal, WaitQueue, spawn
from dbguard._shared.store import Store

SHORTEST_POLL, LONGEST_POLL = 0.02, 0.25
"""Seconds between checks of whether a load is worth waiting for. They grow as it gets older."""
LOOK_UP_WAIT = 0.25
"""The most seconds to wait for another caller's look-up in the shared store."""


class Cache:
    def __init__(
        self,
        bound: int,
        clock: Callable[[], float],
        shared: Store,
        reader: Callable[[], bytes],
        sheds: Callable[[LaneSpec, bool], bool],
        announce: Callable[[tuple[str, ...]], object],
    ) -> None:
        """`sheds` asks the gates whether they refuse a lane. `announce` sends an invalidation."""
        self.memory = Memory(bound)
        self.memory.behind, self.memory.catch_up = shared.behind, shared.catch_up
        self.clock = clock
        self.shared = shared
        """Redis gets every entry. A host's file gets only those that were warmed or refreshed."""
        self.fleet = Fleet(shared, self.memory, clock, reader)
        self.announce = announce
        self.sources = weakref.WeakSet[Source]()
        self._sheds = sheds
        self.after_fork()

    def after_fork(self) -> None:
        self.memory.after_fork()
        self.fleet.leases.after_fork()
        self._lock = threading.Lock()
        self._lookups: dict[Hashable, Signal] = {}
        self._loads: dict[tuple[Hashable, Tier], Load] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        """The loads that may outlast their callers."""
        for source in self.sources:
            source.loads, source.line = set(), WaitQueue()

    def sizes(self) -> tuple[int, Mapping[str, int]]:
        """Bytes that the cache takes in this process, and in each partition in Redis."""
        return self.memory.size, self.shared.sizes

    def copy_of(self, key: Hashable) -> Entry | None:
        """The fresh or stale entry that may be served instead of a load, if there is one."""
        self.memory.catch_up()
        entry = self.memory.get(key, now := self.clock())
        if entry is None or not entry.value or (entry.miss and now >= entry.fresh_until):
            return None
        return entry

    async def look_up(self, call: Call) -> Entry | None:
        """Copy the key's entry from the shared store, and return it if it is a fresh value.

        One caller at a time asks for a key. The others wait, and will find its copy in the store.
        """
        if (call.key, call.priority) in self._loads:
            return None
        ended = self._lookups.setdefault(call.key, own := Signal())
        if ended is not own:
            await ended.wait(call.parker(), LOOK_UP_WAIT)
            return None
        try:
            entry = await self.fleet.read(call)
        finally:
            self._lookups.pop(call.key, None)
            own.set()
        return entry if entry is not None and entry.value else None

    async def find(self, call: Call) -> Entry | Load:
        """Return a fresh entry, or a load that the caller must now run and then end.

        Raises `Overloaded` if the load that the caller waited for was refused, or if the caller
        should take its stale copy or fallback.
        """
        came = self.clock()
        while True:
            found = self._join(call)
            if isinstance(found, Load) and found.call is not call:
                load = found
                await self.wait(load, call)
                if load.refusal is not None:
                    raise copy_of(load.refusal)
                if load.entry is None and not load.ran:
                    continue  # The load has hung, or its caller was cancelled.
                if load.entry is None:
                    return Load(self, call)
                # A load's inherited tags are known only at its end, so that is when to check them.
                if load.reads_from < came and self._is_outdated(load):
                    continue
                if (caller := current.get()) is not None:
                    caller.note_read(load.sees_until)  # The caller may itself be a load.
                found = load.entry
            elif isinstance(found, Load):
                found = await self._take_turn(found)
            # After a result that could not be shared, callers need not wait for each other.
            return found if isinstance(found, Load) or found.value else Load(self, call)

    async def replacement(self, call: Call) -> Load:
        """Return a load that replaces the entry however fresh it is, and leaves it if it fails.

        Other callers do not join this load, since it may be a job's, and jobs wait behind requests.
        """
        call.refresh = True
        # A script has yet to follow the log, and must do so from before the load.
        await self.fleet.entries.read(call.place, call.parker())
        self.memory.catch_up()
        return Load(self, call, replaces=True)

    async def wait(self, load: Load, call: Call) -> None:
        """Wait until `load` has ended or hung. Raises `Overloaded` if the caller should not."""
        parker = call.parker()
        with self._waiting(call):
            while not load.ended.is_set:
                pause = self._pause(call, load.started)
                if self._has_hung(load):
                    return
                await load.ended.wait(parker, pause)

    def spawn(self, load: Coroutine[Any, Any, None], context: Context) -> asyncio.Task[None]:
        """Run a load in a task that shutdown cancels."""
        self.tasks.add(task := spawn(load, context))
        task.add_done_callback(self.tasks.discard)
        return task

    def forget(self, load: Load) -> None:
        """Let no further caller join a load, which has ended."""
        with self._lock:
            if self._loads.get(flight := (load.call.key, load.call.priority)) is load:
                del self._loads[flight]

    def _join(self, call: Call) -> Entry | Load:
        self.memory.catch_up()
        now, flight = self.clock(), (call.key, call.priority)
        with self._lock:
            entry = self.memory.get(call.key, now)
            if entry is not None and now < entry.fresh_until and not call.refresh:
                return entry
            load = self._loads.get(flight)
            if load is None or self._has_hung(load) or self._is_outdated(load) or call.alone:
                load = self._loads[flight] = Load(self, call)
            return load

    async def _take_turn(self, load: Load) -> Entry | Load:
        """Wait for the key's lease and for a place, unless another worker stores the entry."""
        call, fleet = load.call, self.fleet
        if not self.shared.remote:
            return load
        with load.ending_on_error():
            found = await fleet.ask(call)
            if isinstance(found, str) and not call.alone:
                with self._waiting(call):
                    found = await fleet.wait(call, found, lambda: self._pause(call, load.started))
        if not isinstance(found, Entry):
            return load
        load.entry = found
        load.end()
        return found

    def _pause(self, call: Call, started: float) -> float:
        """Seconds to wait on for a load. Raises `Overloaded` if the caller should not wait."""
        source, now = call.source, self.clock()
        lane, age = source.lane, now - started
        if call.has_substitute and age >= source.soft_timeout:
            raise Overloaded(f"A load of {lane.name} has hung.", "deadline")
        refusable = call.has_substitute and call.priority is Tier.PROTECTED
        # A stale copy is nearly as good as the answer, so it is not worth a wait in a slow queue.
        if refusable and age >= lane.max_wait and self._sheds(lane, bool(self.copy_of(call.key))):
            source.refused_at = now
            raise Overloaded(f"{lane.name} is shedding load.", "timeout")
        return min(max(SHORTEST_POLL, age / 4), LONGEST_POLL)

    def _has_hung(self, load: Load) -> bool:
        return self.clock() - load.started >= load.call.source.soft_timeout

    def _is_outdated(self, load: Load) -> bool:
        return self.memory.invalidated_since((load.entry or load.call).tags, load.reads_from)

    def _waiting(self, call: Call) -> contextlib.AbstractContextManager[None]:
        """Keep a thread that waits for a load from starving the thread pool."""
        if not call.threaded:
            return contextlib.nullcontext()
        return threads.replaced(call.source.lane.name, essential=call.must_run)
