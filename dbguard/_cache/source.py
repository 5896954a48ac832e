"""A `Source` is a cached route or function. A `Call` is one caller's request for an entry."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable
from contextvars import Context
from dataclasses import InitVar, dataclass, field
from typing import Any, Protocol

from dbguard._admission.backlog import Backlog
from dbguard._cache.entry import Entry, Loaded
from dbguard._cache.keys import NOT_IN_CONTEXT
from dbguard._cache.remote import Claim
from dbguard._core.context import RouteState
from dbguard._core.errors import Overloaded
from dbguard._core.log import logger
from dbguard._core.policy import LaneSpec
from dbguard._core.tags import digest
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, WaitQueue

HUNG_AFTER = 5.0
"""Seconds after which a load counts as hung, unless its source is known to be slow."""
HUNG_FACTOR = 4.0
"""A load is not hung until it has run this many times as long as its source's slowest load."""
FIRST_HUNG_AFTER = 30.0
"""Seconds after which a load counts as hung, if no load of its source has finished yet."""
QUICK = 0.05
"""Seconds within which a load counts as quick. No load is overdue sooner than this."""
SEVERAL = 3
"""How many loads must be overdue at once to show that their source has turned slow."""
NEW_VALUES = 20
"""How many values an input may take without a single hit, before that is reported."""


class Gates(Protocol):
    """What the cache asks of a guard's gates."""

    def answers(self, lane: LaneSpec, late: float) -> bool:
        """Whether the lane's work is worth waiting for. The caller's timer fired `late` s late."""

    def prompt(self, lane: LaneSpec) -> bool:
        """Whether the lane has no queue of slow work."""


class Codec(Protocol):
    """Turns values into what Redis keeps, and back."""

    def encode(self, value: Any) -> bytes: ...

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        """Rebuild a value from `payload`. If this raises, the entry counts as absent."""


class Degraded(Overloaded):
    """A load made `value`, but not from fresh data. Its callers may have it; the cache may not."""

    def __init__(self, value: Any, how: str) -> None:
        super().__init__("A load was answered without the database.")
        self.value = value
        self.how = how


class Outage(Exception):
    """The app itself answered 502, 503 or 504, so a stale copy may be served instead."""


class KeyChanged(Exception):
    """A load read an input that its key lacked, so its callers must build their keys again."""


class NotForOthers(Exception):
    """A load has no result to share, so one of the callers who joined it must start another."""


@dataclass(eq=False)
class Source:
    """One cached route or function."""

    lane: LaneSpec
    ttl: float
    stale: float
    version: bytes = b""
    """Eight hex digits that identify its code, then eight for the type of its values."""
    uncached: str = ""
    """The reason why one of its calls could not be cached, or empty if all could."""
    has_hit: bool = False
    new_values: dict[str, set[int]] = field(default_factory=dict)
    slowest: float | None = None
    loads: set[object] = field(default_factory=set)
    working: dict[object, float] = field(default_factory=dict)
    """The loads that are running the app's code, each with the time at which it is overdue."""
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
        """Report an input that has a new value at every load, since that prevents all hits."""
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
        """Whether several loads, `load` among them, were overdue at `before` with none finishing.

        The lane is then about to shed load. A single slow load would be no evidence of that.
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
    """Its first fields are enough for a look-up. Those from `loader` on describe its load."""

    source: Source
    key: Hashable
    name: InitVar[str]
    """The key as text, which is the same in every process."""
    key_size: int
    tags: tuple[str, ...]
    codec: Codec
    threaded: bool = False
    refresh: bool = False
    claim: Claim = field(init=False)
    loader: Callable[[], Coroutine[Any, Any, Loaded]] = field(init=False)
    context: Context | None = None
    """The context for a load that runs in its own task or thread. None to run it inline."""
    urgent: bool = False
    """The caller is critical or must finish, so it is never shed and joins only urgent loads."""
    alone: bool = False
    """The caller is sync code on the event loop, so it must not wait for another's load."""
    capped: bool = True
    unknown_keys: RouteState | None = None
    """If a filter lacks the key, the lane in which the load runs instead of its source's."""
    reads_from: float = math.inf
    """When the transaction that the load will use began. Infinite if none is open yet."""
    waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """A context manager that is entered around any long wait."""

    def __post_init__(self, name: str) -> None:
        self.claim = Claim(digest(name), self.source.lane.name, self.tags, self.source.version)

    def entry(self, loaded: Loaded, created: float, life: float, took: float) -> Entry:
        tags = tuple(dict.fromkeys(self.tags + loaded.tags)) if loaded.tags else self.tags
        entry = Entry(loaded, created, min(life, loaded.ttl), self.source.stale, tags)
        entry.size += self.key_size
        entry.took = took
        return entry

    def parker(self) -> Parker:
        return ThreadParker() if self.threaded else TaskParker()
