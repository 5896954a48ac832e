"""Without a fresh entry, a caller gets the result of a load, else a stale copy, else a refusal."""

from typing import Any, Literal, NamedTuple

from dbguard._cache.entry import Entry
from dbguard._cache.filter.lookups import Doubts, learn
from dbguard._cache.loads import Cache, Load
from dbguard._cache.source import Call, Degraded, NotForOthers, Outage
from dbguard._core.errors import Overloaded


class Outcome(NamedTuple):
    how: Literal["hit", "loaded", "stale", "degraded", "refused", "failed", "own"]
    """After `refused` the caller uses its fallback. After `own` it goes without the cache."""
    entry: Entry | None = None
    error: Any = None
    load: Load | None = None


async def resolve(cache: Cache, call: Call, doubts: Doubts) -> Outcome:
    before = cache.store.get(call.key, cache.clock())
    if before is not None and not before.value:
        return Outcome("own")
    state = call.unknown_keys
    if state and state.breaker and not cache.loading(call.key) and state.breaker(state.lane, True):
        refusal = Overloaded(f"{state.lane.name} met an open breaker.", "breaker")
        return Outcome("refused", None, refusal)
    load = await cache.fetch(call)
    error = load.error
    if load.entry is not None and not load.entry.miss:
        learn(doubts)
    if load.entry is not None:
        how: Any = "own" if not load.entry.value else "loaded" if load.ran else "hit"
        return Outcome(how, load.entry, None, load)
    if isinstance(error, Overloaded | Outage) and (kept := kept_copy(cache, call.key)) is not None:
        return kept._replace(error=error, load=load)
    if isinstance(error, Overloaded):
        return Outcome("degraded" if isinstance(error, Degraded) else "refused", None, error, load)
    return Outcome("own" if isinstance(error, NotForOthers) else "failed", None, error, load)


def kept_copy(cache: Cache, key: Any) -> Outcome | None:
    """The fresh or stale entry that may be served instead of a load, if there is one."""
    entry = cache.store.get(key, now := cache.clock())
    if entry is None or not entry.value or (entry.miss and now >= entry.fresh_until):
        return None
    return Outcome("hit" if now < entry.fresh_until else "stale", entry)
