"""A `Source` is a cached route or function. A `Call` is one caller's request for an entry."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import InitVar, dataclass, field
from typing import Any, Protocol

from dbguard._cache.entry import Entry, Loaded
from dbguard._cache.shared_entries import Place
from dbguard._core.log import logger
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.tags import digest
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, WaitQueue

SOFT_TIMEOUT = 5.0
"""Seconds after which a load counts as hung. It goes on, but nobody has to wait for it."""
SLOWEST_FACTOR = 4.0
"""The soft timeout is at least this many times as long as the source's slowest load."""
FIRST_SOFT_TIMEOUT = 30.0
"""The soft timeout of a source that has yet to finish a load."""


class Codec(Protocol):
    """Turns values into what the shared store keeps, and back."""

    def encode(self, value: Any) -> bytes: ...

    def decode(self, payload: bytes, miss: bool) -> Loaded:
        """Rebuild a value from `payload`. If this raises, the entry counts as absent."""


@dataclass(eq=False)
class Source:
    """One cached route or function."""

    lane: LaneSpec
    ttl: float
    stale: float
    tagged: bool
    version: bytes = b""
    """Eight hex digits that identify its code, then eight for the type of its values."""
    uncached: str = ""
    """The reason why one of its calls could not be cached, or empty if all could."""
    slowest: float | None = None
    loads: set[object] = field(default_factory=set)
    """The loads that are running the app's code."""
    line: WaitQueue = field(default_factory=WaitQueue)
    """The loads that wait for a place under the fleet's `limit`."""
    moved_at: float = -math.inf
    """When that line last moved."""
    refused_at: float = -math.inf
    wanted: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=32))
    """When its latest loads were asked for, and their keys' hashes. The diagnosis counts them."""

    @property
    def soft_timeout(self) -> float:
        if self.slowest is None:
            return FIRST_SOFT_TIMEOUT
        return max(SOFT_TIMEOUT, SLOWEST_FACTOR * self.slowest)

    def report(self, reason: object) -> None:
        if not self.uncached:
            self.uncached = str(reason)
            logger.warning("%s is not cached when %s", self.lane.name, reason)

    def keys_since(self, since: float) -> int:
        return max(len(self.loads), len({key for at, key in self.wanted.copy() if at > since}))


@dataclass(eq=False, slots=True)
class Call:
    """Its first fields are enough for a look-up. Those from `unchanged` on are for a load."""

    source: Source
    key: Hashable
    name: InitVar[str]
    """The key as text, which is the same in every process."""
    key_size: int
    tags: tuple[str, ...]
    codec: Codec
    threaded: bool = False
    place: Place = field(init=False)
    unchanged: Callable[[], bool] = field(init=False)
    """Whether the caller would still get this key. Its arguments or its tenant may change."""
    priority: Tier = Tier.PROTECTED
    """Callers share a load only with their equals, so none waits or is refused for another.

    `PROTECTED` callers can be refused, and `NORMAL` ones can only be made to wait. `CRITICAL` ones
    are critical, or must finish a write.
    """
    has_substitute: bool = False
    """The caller can be given a stale copy or a fallback."""
    refresh: bool = False
    """The entry is to be loaded again although it is fresh."""
    alone: bool = False
    """The caller must not wait for another's load, as sync code on the event loop must not."""
    capped: bool = True
    """The load needs a place under the fleet's `limit`."""
    reads_from: float = math.inf
    """When the transaction that the load will use began. Infinite if none is open yet."""

    def __post_init__(self, name: str) -> None:
        self.place = Place(digest(name), self.tags, self.source.version)

    @property
    def must_run(self) -> bool:
        return self.priority in (Tier.CRITICAL, Tier.NORMAL)

    def entry(self, loaded: Loaded, created: float, life: float) -> Entry:
        tags = tuple(dict.fromkeys(self.tags + loaded.tags)) if loaded.tags else self.tags
        life = min(life, loaded.ttl)
        entry = Entry(loaded, created, life, self.source.stale, tags, self.place.id)
        entry.size += self.key_size
        return entry

    def parker(self) -> Parker:
        return ThreadParker() if self.threaded else TaskParker()
