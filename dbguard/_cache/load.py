"""One caller's turn to make an entry, and what the callers who wait for it learn."""

import asyncio
import contextlib
import math
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dbguard._cache.entry import MOST_TAGS, Entry, Loaded, lifetime
from dbguard._cache.keys import Uncacheable
from dbguard._cache.source import Call
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.waiting import Signal

if TYPE_CHECKING:
    from dbguard._cache.cache import Cache


class Load:
    """The caller runs the app's code itself, within `running`, and then says how that went."""

    def __init__(self, cache: "Cache", call: Call, *, replaces: bool = False) -> None:
        self.call = call
        self.started = self._began = cache.clock()
        self.ended = Signal()
        self.entry: Entry | None = None
        self.refusal: Overloaded | None = None
        self.ran = False
        """The app's code has run to its end. With no `entry`, each waiter then runs it too."""
        self.replaces = replaces
        """It was asked for ahead of any caller, so the old entry stays if it fails."""
        self.sees_until = math.inf
        """It has read from a replica, which may have lacked what was committed after this time."""
        self._cache = cache
        self._keyed = True
        call.source.wanted.append((self.started, hash(call.key)))

    @property
    def reads_from(self) -> float:
        """The earliest time at which it may have read its rows."""
        return min(self._began, self.call.reads_from)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        call = self.call
        call.source.loads.add(self)
        self._began, self._keyed = self._cache.clock(), call.unchanged()
        with self.ending_on_error():
            yield
        self.end()

    @contextlib.contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Overloaded as refusal:
            self.refuse(refusal)
            raise
        except BaseException as error:
            self.end(ran=not isinstance(error, asyncio.CancelledError))
            raise

    async def keep(self, loaded: Loaded) -> None:
        """Store the result and share it, unless it is already out of date. Raises `Uncacheable`."""
        cache, call, now = self._cache, self.call, self._cache.clock()
        call.source.slowest = max(call.source.slowest or 0.0, took := now - self._began)
        if not (self._keyed and call.unchanged()):
            raise Uncacheable("its arguments, or what its per= returns, change while it is loaded")
        if len(loaded.tags) > MOST_TAGS:
            raise Uncacheable(f"it uses entries with over {MOST_TAGS} tags")
        if loaded.miss:
            self._remove_copies(unseen_too=not loaded.value)
        life = lifetime(call.source.ttl, loaded.miss, random.random())
        self.entry = entry = call.entry(loaded, now, life)
        entry.began = self._began
        if (stored := cache.memory.get(call.key, now)) is not None and stored.began > self._began:
            return  # A load that began later has already ended.
        mark, as_of = cache.fleet.entries.mark(), min(self.reads_from, self.sees_until)
        if cache.memory.put(call.key, entry, as_of) and (cache.shared.remote or self.replaces):
            await cache.fleet.share(call, entry, took, mark)

    def fail(self) -> None:
        """The app's own error ends the old entry too, as the row may be gone or a right revoked."""
        if not (self.replaces or self.ended.is_set):
            self._remove_copies(unseen_too=True)
        self.end()

    def refuse(self, refusal: Overloaded) -> None:
        if not self.ended.is_set:
            self.refusal, self.call.source.refused_at = copy_of(refusal), self._cache.clock()
        self.end()

    def end(self, *, ran: bool = True) -> None:
        """Release the load's lease and its waiters. Only the first call counts."""
        if self.ended.is_set:
            return
        cache, source = self._cache, self.call.source
        cache.fleet.leases.release(self.call)
        cache.forget(self)
        source.loads.discard(self)
        source.line.wake_first()
        self.ran = ran
        self.ended.set()

    def _remove_copies(self, *, unseen_too: bool) -> None:
        """Remove the old value from every worker, or they would serve it as a stale copy.

        Without Redis, another worker may have a copy that this one has not seen. Telling them of
        each id that does not exist would be too costly.
        """
        cache, call = self._cache, self.call
        old = cache.memory.get(call.key, cache.clock())
        unseen = unseen_too and not cache.shared.remote and call.source.stale > 0
        if unseen if old is None else not old.miss:
            cache.announce((call.place.id,))
