"""One load per key, and how long callers wait for it."""

import asyncio
import math
import random
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping

from dbguard._admission.backlog import LASTING
from dbguard._admission.stall import OVERDUE
from dbguard._cache.entry import Entry, Loaded, lifetime
from dbguard._cache.fleet import Fleet, FleetLoad
from dbguard._cache.remote import Remote
from dbguard._cache.source import (
    QUICK,
    Call,
    Degraded,
    Gates,
    KeyChanged,
    NotForOthers,
    Outage,
    Source,
)
from dbguard._cache.store import Store
from dbguard._core.errors import Overloaded
from dbguard._core.lag import Lag
from dbguard._core.waiting import Parker, Signal, WaitQueue, spawn, spawn_thread

SHORT_WAIT = 0.005
"""Seconds for which a thread simply waits for a load, before it starts to watch the lane."""
LOOK_EVERY = 0.025
"""Seconds between checks of whether a load is still worth waiting for."""
LOOK_UP_WAIT = 0.25
"""The most seconds to wait for another caller's look-up in Redis."""
MOST_LOADS = 2000
"""The most loads that one source may run at once. More are refused, whatever the gate says."""
CANCEL_AFTER = 300.0
"""Seconds after which a load that runs in its own task is cancelled."""


class Load:
    """One load of a key. Once `answered` is set, it has either an `entry` or an `error`."""

    __slots__ = ("answered", "call", "entry", "error", "ran", "started", "watcher")

    def __init__(self, call: Call, started: float) -> None:
        self.call = call
        self.started = started
        self.answered = Signal()
        self.watcher: Parker | None = None
        self.entry: Entry | None = None
        self.ran = False
        """Whether the entry was made here, rather than found."""
        self.error: Exception | None = None

    @property
    def began(self) -> float:
        """The earliest time at which it may have read its rows."""
        return min(self.started, self.call.reads_from)

    def give_up(self, error: Exception) -> None:
        self.error = error
        self.answered.set()


class Cache:
    def __init__(
        self, bound: int, clock: Callable[[], float], gates: Gates, remote: Remote | None
    ) -> None:
        self.store = Store(bound)
        self.clock = clock
        self.remote = remote
        self.sources = weakref.WeakSet[Source]()
        self.shed_at = -math.inf
        self._gates = gates
        self._lag = Lag()
        self._fleet = None if remote is None else Fleet(remote, self.store, gates, clock, self._lag)
        self._lock = threading.Lock()
        self._lookups: dict[Hashable, Signal] = {}
        self._loads: dict[Hashable, Load] = {}
        self._running: dict[Load, asyncio.Task[None] | None] = {}

    async def look_up(self, call: Call) -> Entry | None:
        """Copy the key's entry from Redis, and return it if it is a fresh value.

        One caller at a time asks for a key. The others wait, and will find its copy in the store.
        """
        if self._fleet is None or self.loading(call.key):
            return None
        ended = self._lookups.setdefault(call.key, own := Signal())
        if ended is not own:
            await ended.wait(call.parker(), LOOK_UP_WAIT)
            return None
        try:
            entry = await self._fleet.read(call)
        finally:
            self._lookups.pop(call.key, None)
            own.set()
        return entry if entry is not None and entry.value else None

    async def fetch(self, call: Call) -> Load:
        """Join the key's load or start it, and wait for as long as that makes sense."""
        came = self.clock()
        while True:
            self.store.catch_up()
            load = self._join(call)
            # A load's inherited tags are known only at its end, so that is when to check them.
            doubted = load.call is not call and load.began <= min(came, self.store.invalidated_at)
            if load.call is call and not load.answered.is_set:
                if call.context is None:
                    await self._run(load)
                else:
                    self._detach(load)
            if not load.answered.is_set and self._not_worth_waiting(load):
                self._look(load, 0.0, patient=False)
            if not load.answered.is_set:
                await self._wait(load, call)
            tags = load.entry.tags if doubted and load.entry is not None else ()
            outdated = self.store.invalidated_since(tags, load.began)
            if load.call is call or not (outdated or isinstance(load.error, NotForOthers)):
                return load

    def refresh(self, call: Call) -> None:
        """Start a load in the background, unless the key is being loaded already."""
        load = self._join(call)
        if load.call is call and not load.answered.is_set:
            self._detach(load)

    async def replace(self, call: Call) -> Entry:
        """Run a load within this call, however fresh the entry is, and raise if it fails.

        Other callers do not join this load, since it may be a job's, and jobs wait behind requests.
        """
        fleet_load = None
        try:
            if self._fleet is not None:
                fleet_load = FleetLoad(self._fleet, call, self.clock())
                await fleet_load.take_unlisted()
            began = self.clock()
            entry, wanted = self._keep(call, await call.loader(), began)
            if wanted and fleet_load is not None:
                await fleet_load.share(entry, quick=False)
            return entry
        finally:
            if self.remote is not None:
                self.remote.release(call.claim)

    def sizes(self) -> tuple[int, Mapping[str, int]]:
        """Bytes that the cache takes in this process, and in each partition in Redis."""
        return self.store.size, {} if self.remote is None else self.remote.sizes

    def wanted(self, source: Source, key: Hashable, now: float) -> None:
        source.started.append((now, hash(key)))

    def loading(self, key: Hashable) -> bool:
        return (key, False) in self._loads

    def cancel_loads(self) -> list[asyncio.Task[None]]:
        """Cancel the loads on the running loop, and return their tasks."""
        loop = asyncio.get_running_loop()
        tasks = [t for t in list(self._running.values()) if t and t.get_loop() is loop]
        for task in tasks:
            task.cancel()
        return tasks

    def after_fork(self) -> None:
        self.store.after_fork()
        self._lock = threading.Lock()
        for load in self._running:
            source = load.call.source
            source.loads, source.working, source.line = set(), {}, WaitQueue()
        self._lookups, self._loads, self._running = {}, {}, {}

    def _join(self, call: Call) -> Load:
        now, source, flight = self.clock(), call.source, (call.key, call.urgent)
        with self._lock:
            load = self._loads.get(flight)
            if load is not None and not call.alone and self._worth_joining(load, now):
                return load
            load = Load(call, now)
            entry = self.store.get(call.key, now)
            if entry is not None and now < entry.fresh_until and not call.refresh:
                load.entry = entry  # A load has ended since the caller looked.
                load.answered.set()
            elif len(source.loads) >= MOST_LOADS and not call.urgent:
                message = f"{source.lane.name} has {MOST_LOADS} loads running."
                load.give_up(Overloaded(message, "full"))
            else:
                self._loads[flight] = load
                self._running[load] = None
                source.loads.add(load)
                self.wanted(source, call.key, now)
        return load

    def _worth_joining(self, load: Load, now: float) -> bool:
        hung = now - load.started >= load.call.source.hung_after
        tags = (load.entry or load.call).tags
        return not (hung or self.store.invalidated_since(tags, load.began))

    def _detach(self, load: Load) -> None:
        call = load.call
        if call.threaded and call.context is not None:
            try:
                spawn_thread(self._run(load), "dbguard-load", call.context)
            except RuntimeError:
                load.error = Overloaded("No thread could be started for a load.", "full")
                self._end(load)
            return
        task = self._running[load] = spawn(self._run(load), call.context)
        timer = task.get_loop().call_later(CANCEL_AFTER, task.cancel)

        def ended(_: object) -> None:  # A task that is cancelled before it starts runs no code.
            timer.cancel()
            self._end(load)

        task.add_done_callback(ended)

    async def _run(self, load: Load) -> None:
        call, fleet, fleet_load = load.call, self._fleet, None
        try:
            if fleet is not None:
                fleet_load = FleetLoad(fleet, call, load.started)
                await fleet_load.take()
            if fleet_load is not None and fleet_load.fresh is not None:
                load.entry = fleet_load.fresh
            else:
                await self._work(load, fleet_load)
        except Exception as error:
            load.error = error
            if not isinstance(error, Overloaded | Outage | KeyChanged | NotForOthers):
                self._remove(call)  # The row may be gone, or the right to it revoked.
            elif isinstance(error, Overloaded) and not isinstance(error, Degraded):
                self._shed(call, own=fleet_load is None or not fleet_load.waited_for_others)
        finally:
            self._end(load)

    async def _work(self, load: Load, fleet_load: FleetLoad | None) -> None:
        call, source = load.call, load.call.source
        load.ran = True
        began = self.clock()
        last = self.store.get(call.key, began)
        last_took = math.inf if last is None or last.miss else last.took
        source.working[load] = began + max(QUICK, OVERDUE * last_took)
        loaded = await call.loader()
        source.finished_at = source.backlog.moved_at = now = self.clock()
        if now - load.started < source.lane.max_wait:
            source.in_time_at = now
        source.slowest = max(source.slowest or 0.0, now - began)
        load.entry, wanted = self._keep(call, loaded, began)
        if wanted and fleet_load is not None and self._fleet is not None:
            await fleet_load.share(load.entry, self._fleet.finished(source, now - began, now))

    def _remove(self, call: Call) -> None:
        self.store.remove(call.key)
        if self.remote is not None:
            self.remote.remove(call.claim.key)

    def _keep(self, call: Call, loaded: Loaded, began: float) -> tuple[Entry, bool]:
        """Make the entry and store it unless it is out of date. Also returns False if it is."""
        now = self.clock()
        life = lifetime(call.source.ttl, loaded.miss, random.random())
        entry = call.entry(loaded, now, life, now - began)
        stored = self.store.get(call.key, now)
        if stored is not None and stored.created > began:
            return entry, False  # A newer entry was stored while this load ran.
        return entry, self.store.put(call.key, entry, min(began, call.reads_from))

    def _end(self, load: Load) -> None:
        call, flight = load.call, (load.call.key, load.call.urgent)
        if self.remote is not None:
            self.remote.release(call.claim)
        with self._lock:
            if self._loads.get(flight) is load:
                del self._loads[flight]
            self._running.pop(load, None)
        call.source.loads.discard(load)
        call.source.working.pop(load, None)
        call.source.line.wake_first()
        if load.entry is None and load.error is None:
            load.error = NotForOthers()
        load.answered.set()

    async def _wait(self, load: Load, call: Call) -> None:
        """Wait for `load`. One waiter watches the lane for all, and ends the wait if it sheds."""
        parker = call.parker()
        if call.threaded and await load.answered.wait(parker, SHORT_WAIT):
            return
        try:
            with call.waiting():
                while not load.answered.is_set:
                    load.watcher = load.watcher or parker
                    poll_interval = LOOK_EVERY if load.watcher is parker else 1.0
                    due = self.clock() + poll_interval
                    if (
                        not await load.answered.wait(parker, poll_interval)
                        and poll_interval == LOOK_EVERY
                    ):
                        self._look(load, self.clock() - due)
        finally:
            if load.watcher is parker:
                load.watcher = None
                if not load.answered.is_set:
                    load.answered.nudge()

    def _not_worth_waiting(self, load: Load) -> bool:
        """Whether to try the stale copy at once, since recent loads were all shed or late."""
        source, now = load.call.source, self.clock()
        if not source.in_time_at < now - LASTING < source.shed_at:
            return False
        return self._has_copy(load, now) and load.call.context is not None

    def _look(self, load: Load, late: float, *, patient: bool = True) -> None:
        """Give up on `load` if it has hung, or its lane is shedding and it has had its time."""
        source, now = load.call.source, self.clock()
        age, lane = now - load.started, source.lane
        self._lag.woke(late, now)
        if age >= source.hung_after:
            load.give_up(Overloaded(f"A load of {lane.name} has hung.", "deadline"))
        elif not load.call.urgent and load.entry is None:
            unknown = load.call.unknown_keys
            answers = self._gates.answers(unknown.lane if unknown else lane, late)
            has_copy = self._has_copy(load, now)
            queued = has_copy and not (
                self._fleet.prompt(source) if self._fleet else self._gates.prompt(lane)
            )
            # Allow less slack for lag than usual, since a wrong guess only serves a stale copy.
            slow = source.turned_slow(load, now - 2 * self._lag.seconds(now))
            shedding = not answers or queued or (slow and has_copy) or now < source.shedding_until
            waited = age >= lane.max_wait or not patient
            if waited and shedding:
                self._shed(load.call, own=not answers)
                load.give_up(Overloaded(f"{lane.name} is shedding load.", "timeout"))

    def _has_copy(self, load: Load, now: float) -> bool:
        entry = self.store.get(load.call.key, now)
        return entry is not None and not entry.miss

    def _shed(self, call: Call, *, own: bool) -> None:
        """Note that the source is shedding, and tell the fleet if this worker measured that.

        If workers repeated each other's reports, the state would never clear.
        """
        if call.unknown_keys is not None:
            return
        source = call.source
        self.shed_at = source.shed_at = self.clock()
        if own and self._fleet is not None:
            self._fleet.shed(source, self.clock())
