"""What a caller gets when there is no fresh entry: a load's, else a stale copy, else a refusal."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from dbguard._cache.entry import Entry
from dbguard._cache.filter.lookups import Existence
from dbguard._cache.loads import Cache, Load
from dbguard._cache.source import Call, Degraded, NotForOthers, Outage
from dbguard._core.errors import Overloaded


class Outcome(NamedTuple):
    how: Literal["hit", "loaded", "stale", "degraded", "refused", "failed", "own"]
    """`refused` calls for the fallback, and `own` for the caller to go without the cache."""
    entry: Entry | None = None
    error: Any = None
    load: Load | None = None


async def resolve(
    cache: Cache,
    call: Call,
    existence: Existence | None = None,
    values: Mapping[str, Any] | None = None,
) -> Outcome:
    before, load = cache.store.get(call.key, cache.clock()), None
    if before is not None and not before.value:
        return Outcome("own")
    try:
        async with contextlib.AsyncExitStack() as looking:
            if existence is None or before or call.urgent or cache.loading(call.key):
                load = await cache.fetch(call)
            else:
                parker = None if call.alone else call.parker()
                lookup = await looking.enter_async_context(
                    existence.look_up(values or {}, parker, call.waiting)
                )
                load = await cache.fetch(call)
                lookup.found = load.entry is not None and not load.entry.miss
                lookup.refused = isinstance(load.error, Overloaded)
        error = load.error
    except Overloaded as refusal:
        error = refusal
    if load is not None and load.entry is not None:
        how: Any = "own" if not load.entry.value else "loaded" if load.ran else "hit"
        return Outcome(how, load.entry, None, load)
    if isinstance(error, Overloaded | Outage) and (kept := kept_copy(cache, call.key)) is not None:
        return kept._replace(error=error, load=load)
    if isinstance(error, Overloaded):
        return Outcome("degraded" if isinstance(error, Degraded) else "refused", None, error, load)
    return Outcome("own" if isinstance(error, NotForOthers) else "failed", None, error, load)


def kept_copy(cache: Cache, key: Any) -> Outcome | None:
    """Whatever may stand in for a load."""
    entry = cache.store.get(key, now := cache.clock())
    if entry is None or not entry.value or (entry.miss and now >= entry.fresh_until):
        return None
    return Outcome("hit" if now < entry.fresh_until else "stale", entry)
