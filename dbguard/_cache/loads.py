"""One load per key, and how long callers wait for it."""

import asyncio
import random
import threading
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dbguard._cache.entry import Entry, Loaded
from dbguard._cache.store import Store
from dbguard._errors import Overloaded
from dbguard._runtime import Signal, TaskParker, spawn

LOOK_EVERY = 0.025
MOST_LOADS = 2000
"""Per source. More than this at once is a flood, whatever the gate thinks."""
HUNG_AFTER = 5.0
HUNG_FACTOR = 4.0
"""A load has hung after `HUNG_AFTER`, or this many times its source's slowest if that is more..."""
FIRST_HUNG_AFTER = 30.0
"""...or after this many seconds while none of its source's loads has finished."""
CANCEL_AFTER = 300.0

Loader = Callable[[], Coroutine[Any, Any, Loaded]]


@dataclass(eq=False, slots=True)
class Source:
    """Where entries come from: one cached route."""

    name: str
    ttl: float
    stale: float
    wait: float
    calm: Callable[[float], bool]
    """Whether its lane is calm. Takes the seconds by which the asker's timer was late."""
    slowest: float | None = None

    @property
    def hung_after(self) -> float:
        if self.slowest is None:
            return FIRST_HUNG_AFTER
        return max(HUNG_AFTER, HUNG_FACTOR * self.slowest)


class Load:
    """Callers wait for `answered`. Then there is an `entry`, or else an `error` that says why."""

    __slots__ = ("answered", "ended", "entry", "error", "started")

    def __init__(self, started: float) -> None:
        self.started = started
        self.answered = Signal()
        self.ended = Signal()
        self.entry: Entry | None = None
        self.error: BaseException | None = None

    def give_up(self, error: BaseException) -> None:
        self.error = error
        self.answered.set()


class Cache:
    def __init__(self, bound: int, clock: Callable[[], float]) -> None:
        self.store = Store(bound)
        self.clock = clock
        self._lock = threading.Lock()
        self._loads: dict[Hashable, Load] = {}
        self._running: dict[Source, set[asyncio.Task[Loaded]]] = {}

    def load(self, key: Hashable, source: Source, loader: Loader) -> tuple[Load, bool]:
        """The key's load, and whether this call started it. No caller can cancel it."""
        with self._lock:
            if (load := self._loads.get(key)) is not None:
                return load, False
            load = Load(self.clock())
            running = self._running.setdefault(source, set())
            if len(running) >= MOST_LOADS:
                load.give_up(Overloaded(f"{source.name} has {MOST_LOADS} loads running.", "full"))
                return load, False
            self._loads[key] = load
            running.add(task := spawn(loader()))
        task.add_done_callback(partial(self._end, key, source, load))
        spawn(self._watch(key, source, load, task))
        return load, True

    def after_fork(self) -> None:
        self.store.after_fork()
        self._lock = threading.Lock()
        self._loads = {}
        self._running = {}

    def cancel_loads(self) -> list[asyncio.Task[Loaded]]:
        """Cancel the loads on the running loop, and return their tasks."""
        loop = asyncio.get_running_loop()
        with self._lock:
            tasks = [t for tasks in self._running.values() for t in tasks if t.get_loop() is loop]
        for task in tasks:
            task.cancel()
        return tasks

    def _end(self, key: Hashable, source: Source, load: Load, task: asyncio.Task[Loaded]) -> None:
        now = self.clock()
        load.error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if load.error is None:
            source.slowest = max(source.slowest or 0.0, now - load.started)
            load.entry = Entry.of(task.result(), source.ttl, source.stale, now, random.random())
            stored = self.store.get(key, now)
            if stored is None or stored.created <= load.started or self._loads.get(key) is load:
                self.store.put(key, load.entry)
        with self._lock:
            self._running.get(source, set()).discard(task)
        self._free(key, load)
        load.answered.set()
        load.ended.set()

    async def _watch(
        self, key: Hashable, source: Source, load: Load, task: asyncio.Task[Loaded]
    ) -> None:
        """Let the callers go when waiting stops making sense. The load itself runs on."""
        parker, clock = TaskParker(), self.clock
        while True:
            nap = 1.0 if load.answered.is_set else LOOK_EVERY
            due = clock() + nap
            if await load.ended.wait(parker, nap):
                return
            now = clock()
            age = now - load.started
            if age >= CANCEL_AFTER:
                task.cancel()
                return
            if age >= source.hung_after:
                self._free(key, load)
                load.give_up(Overloaded(f"A load of {source.name} has hung.", "deadline"))
            elif not load.answered.is_set and not source.calm(now - due) and age >= source.wait:
                load.give_up(Overloaded(f"{source.name} is shedding load.", "timeout"))

    def _free(self, key: Hashable, load: Load) -> None:
        with self._lock:
            if self._loads.get(key) is load:
                del self._loads[key]
