"""Where entries come from, and one caller's wish for one."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Protocol

from dbguard._admission.backlog import Backlog
from dbguard._cache.entry import Entry, Loaded
from dbguard._cache.keys import NOT_IN_CONTEXT
from dbguard._core.context import RouteState
from dbguard._core.errors import Overloaded
from dbguard._core.log import logger
from dbguard._core.policy import LaneSpec
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, WaitQueue

HUNG_AFTER = 5.0
HUNG_FACTOR = 4.0
"""A load has hung after `HUNG_AFTER`, or this many times its source's slowest if that is more..."""
FIRST_HUNG_AFTER = 30.0
"""...or after this many seconds while none of its source's loads has finished."""
QUICK = 0.05
SEVERAL = 3
NEW_VALUES = 20


class Gates(Protocol):
    """What the cache asks of a guard's gates."""

    def answers(self, lane: LaneSpec, late: float) -> bool:
        """Whether the lane's work can be waited for. `late` is how late the asker's timer was."""

    def prompt(self, lane: LaneSpec) -> bool:
        """Whether the lane has no queue of slow work."""


class Codec(Protocol):
    """Turns values into what Redis keeps, and back."""

    def encode(self, value: Any) -> bytes: ...

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        """Any exception makes the entry count as absent."""


class Degraded(Overloaded):
    """A load made `value`, but not from fresh data. Its callers may have it; the cache may not."""

    def __init__(self, value: Any, how: str) -> None:
        super().__init__("A load was answered without the database.")
        self.value = value
        self.how = how


class Outage(Exception):
    """The app itself answered 502, 503 or 504, which a stale copy may stand in for."""


class KeyChanged(Exception):
    """A load read something that its key lacked. Its callers are to make their keys again."""


class NotForOthers(Exception):
    """A load has nothing for the callers who joined it, so one of them must make another."""


@dataclass(eq=False)
class Source:
    """One cached route or function."""

    lane: LaneSpec
    ttl: float
    stale: float
    version: str = ""
    """Eight digits for its code, and eight for the type of its values."""
    uncached: str = ""
    """Why, if any of its calls could not be cached."""
    has_hit: bool = False
    new_values: dict[str, set[int]] = field(default_factory=dict)
    slowest: float | None = None
    loads: set[object] = field(default_factory=set)
    working: dict[object, float] = field(default_factory=dict)
    """The loads that are in the app's code, and when each is overdue by its key's last load."""
    finished_at: float = -math.inf
    in_time_at: float = -math.inf
    """When a load last finished within the lane's `max_wait`."""
    line: WaitQueue = field(default_factory=WaitQueue)
    """The loads that wait for a place under the fleet's cap."""
    backlog: Backlog = field(default_factory=Backlog)
    moving_until: float = -math.inf
    shedding_until: float = -math.inf
    announced_at: float = -math.inf
    shed_at: float = -math.inf
    started: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=32))
    """When its latest loads began, and their keys' hashes."""

    def report(self, reason: object) -> None:
        if not self.uncached:
            self.uncached = str(reason)
            logger.warning("%s is not cached when %s", self.lane.name, reason)

    def note_inputs(self, inputs: Iterable[tuple[str, object]]) -> None:
        """Of a load. One that is new each time keeps the source from ever hitting."""
        for name, value in () if self.has_hit else inputs:
            values = self.new_values.setdefault(name, set())
            if len(values) < NEW_VALUES:
                values.add(hash(value))
            elif hash(value) not in values:
                self.report(
                    f"{name} is new, as it was in {NEW_VALUES} loads without a hit. "
                    f"{NOT_IN_CONTEXT}"
                )

    def keys_since(self, since: float) -> int:
        return max(len(self.loads), len({key for at, key in self.started.copy() if at > since}))

    def turned_slow(self, load: object, before: float) -> bool:
        """Whether `load` and several others were overdue at `before`, with none finishing since.

        A lane that this happens to will be shedding in a moment. One slow load says nothing.
        """
        if self.working.get(load, math.inf) > before or self.finished_at > before - QUICK:
            return False
        return sum(due <= before for due in list(self.working.values())) >= SEVERAL

    @property
    def hung_after(self) -> float:
        if self.slowest is None:
            return FIRST_HUNG_AFTER
        return max(HUNG_AFTER, HUNG_FACTOR * self.slowest)


@dataclass(slots=True)
class Call:
    source: Source
    key: Hashable
    name: str
    """The key as text, alike in every process."""
    key_size: int
    tags: tuple[str, ...]
    loader: Callable[[], Coroutine[Any, Any, Loaded]]
    codec: Codec
    context: Context | None
    """What the load runs in, apart from its caller. None to run it as part of the call."""
    threaded: bool = False
    urgent: bool = False
    """For critical work, which is neither shed nor made to wait for work that may be."""
    alone: bool = False
    """The caller cannot wait for anybody, being sync code on the event loop."""
    capped: bool = True
    unknown_keys: RouteState | None = None
    """Where the load runs, if that is not its source's lane because a filter lacks its key."""
    refresh: bool = False
    reads_from: float = math.inf
    """When the transaction that the load will use began, if it has."""
    waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Brackets any long wait."""

    def entry(self, loaded: Loaded, created: float, life: float, took: float) -> Entry:
        tags = tuple(dict.fromkeys(self.tags + loaded.tags))
        entry = Entry(loaded, created, min(life, loaded.ttl), self.source.stale, tags)
        entry.size += self.key_size
        entry.took = took
        return entry

    def parker(self) -> Parker:
        return ThreadParker() if self.threaded else TaskParker()
