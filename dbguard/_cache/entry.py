"""An entry and its lifetime."""

import math
from dataclasses import dataclass
from typing import Any

JITTER = 0.1
"""The largest share of `ttl` that is taken off, so that entries made together expire apart."""
REFRESH_AFTER = 0.8
"""The share of its life after which a hot entry is refreshed ahead of its expiry."""
MISS_TTL = 5.0
"""The most seconds for which a "not found" result is fresh."""
OUTAGES = frozenset({502, 503, 504})
MISSES = frozenset({404, 410})
LARGEST_VALUE = 1 << 20
"""Bytes. A larger result or response body is not cached."""
LONGEST_KEY = 8192
"""Characters. A call with a longer key bypasses the cache."""
MOST_TAGS = 500
"""The most tags that an entry may inherit from the entries that its load used."""
OVERHEAD = 1300
"""Bytes that the objects around an entry take, whatever its content."""
TAG_OVERHEAD = 450
"""Bytes that each of an entry's tags is counted as taking."""


@dataclass(slots=True)
class Loaded:
    """What a load found."""

    value: Any
    size: int
    miss: bool = False
    tags: tuple[str, ...] = ()
    """Tags that the load itself found, in addition to those of its `Call`."""
    ttl: float = math.inf
    stale: float = math.inf
    """Limits in seconds that the value itself sets on `ttl` and `stale`, as Cache-Control does."""


def lifetime(ttl: float, miss: bool, jitter: float) -> float:
    """Seconds of freshness. `jitter` is a random number from 0 to 1."""
    return (min(ttl, MISS_TTL) if miss else ttl) * (1 - JITTER * jitter)


class TagMark:
    """Shared by the entries that have one tag, so that one step invalidates them all."""

    __slots__ = ("__weakref__", "valid")

    def __init__(self) -> None:
        self.valid = True


class Entry:
    def __init__(
        self,
        loaded: Loaded,
        created: float,
        life: float,
        stale: float,
        tags: tuple[str, ...] = (),
        name: str = "",
    ) -> None:
        self.name = name
        """The digest of its key. Invalidating that, as if it were a tag, removes this entry."""
        self.value = loaded.value
        self.miss = loaded.miss
        self.size = OVERHEAD + loaded.size + TAG_OVERHEAD * len(tags)
        self.tags = tags
        self.marks: list[TagMark] = []
        """One mark for its name and for each of its tags. The store fills this in."""
        self.created = self.began = created
        """When its load ended, and when that began, as far as this worker knows."""
        self.life = life
        self.fresh_until = created + life
        self.kept_until = created + (life if self.miss else max(life, min(stale, loaded.stale)))
        self.refresh_at = math.inf if self.miss else created + life * REFRESH_AFTER
        self.hit_before = False
        self.checked_at = -1
        """The store's count of changes when it last found this entry valid."""
        self.replay: Any = None
        """For a page, the response to send on a hit, headers included. Valid to `replay_until`."""
        self.replay_until = -math.inf

    def hit(self, now: float) -> bool:
        """Note a fresh hit. True if the entry is hot and should be refreshed ahead of time."""
        if self.hit_before and now >= self.refresh_at:
            # Should this refresh fail, the next comes halfway to expiry, not at the next hit.
            self.refresh_at = (now + self.fresh_until) / 2
            return True
        self.hit_before = True
        return False
