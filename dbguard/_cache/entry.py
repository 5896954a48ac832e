"""An entry and its lifetime."""

import math
from dataclasses import dataclass
from typing import Any

JITTER = 0.1
"""The largest share of `ttl` that is taken off, so that entries made together expire apart."""
REFRESH_AFTER = 0.8
MISS_TTL = 5.0


@dataclass(frozen=True, slots=True)
class Loaded:
    """What a load found."""

    value: Any
    size: int
    miss: bool = False


@dataclass(slots=True)
class Entry:
    value: Any
    size: int
    miss: bool
    created: float
    fresh_until: float
    kept_until: float
    refresh_at: float
    hit_before: bool = False

    @classmethod
    def of(cls, loaded: Loaded, ttl: float, stale: float, now: float, luck: float) -> "Entry":
        """`luck` is a random number from 0 to 1."""
        life = (min(ttl, MISS_TTL) if loaded.miss else ttl) * (1 - JITTER * luck)
        kept = life if loaded.miss else max(life, stale)
        refresh = math.inf if loaded.miss else life * REFRESH_AFTER
        return cls(
            loaded.value, loaded.size, loaded.miss, now, now + life, now + kept, now + refresh
        )

    def hit(self, now: float) -> bool:
        """Note a fresh hit. True if the entry is hot and should be refreshed ahead of time."""
        if self.hit_before and now >= self.refresh_at:
            # Should this refresh fail, the next comes halfway to expiry, not at the next hit.
            self.refresh_at = (now + self.fresh_until) / 2
            return True
        self.hit_before = True
        return False
