"""The cache in this process's memory."""

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter

from dbguard._cache.entry import Entry, TagMark
from dbguard._shared.store import MISS_SHARE

REMEMBERED_INVALIDATIONS = 10_000
"""How many tags' invalidation times are kept. Older ones are folded into `_forgotten_at`."""

_is_valid = attrgetter("valid")


class _Partition:
    def __init__(self, bound: int) -> None:
        self.entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self.bound = bound
        self.size = 0


class Memory:
    """Entries within a bound in bytes. The least recently used go first.

    An invalidated entry is never served again. Its memory is freed when its key is next asked
    for, or when it is evicted.
    """

    def __init__(self, bound: int) -> None:
        self._misses = _Partition(bound // MISS_SHARE)
        self._values = _Partition(bound - self._misses.bound)
        self._marks = weakref.WeakValueDictionary[str, TagMark]()
        self._invalidated: OrderedDict[str, float] = OrderedDict()
        self._forgotten_at = -math.inf
        """Every tag is assumed to have been invalidated at this time, as earlier ones are lost."""
        self._changes = 0
        self.behind: Callable[[], bool] = bool
        """Whether other processes have invalidated something that `catch_up` would apply."""
        self.catch_up: Callable[[], object] = bool
        self.deaf = False
        """True while other workers' invalidations cannot arrive. No tagged entry is fresh then."""
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._values.size + self._misses.size

    def get(self, key: Hashable, now: float) -> Entry | None:
        """The entry for `key`, fresh or stale. None if it is absent, expired or invalidated."""
        entry = self._values.entries.get(key)
        if entry is None:
            if key not in self._misses.entries:
                return None
        # Until the store next changes, the entry stays valid and keeps its place in the order.
        elif (
            entry.checked_at == self._changes
            and now < entry.kept_until
            and not (entry.tags and self.behind())
        ):
            return entry
        self.catch_up()
        with self._lock:
            for partition in (self._values, self._misses):
                if (entry := partition.entries.get(key)) is not None:
                    if now >= entry.kept_until or not all(map(_is_valid, entry.marks)):
                        self._remove(key)
                        return None
                    partition.entries.move_to_end(key)
                    entry.checked_at = self._changes
                    return entry
        return None

    def put(self, key: Hashable, entry: Entry, began: float) -> bool:
        """Store an entry whose load started at `began`. False if it has been invalidated since."""
        self.catch_up()
        with self._lock:
            if self.invalidated_since(entry.tags, began):
                return False
            self._changes += 1
            self._remove(key)
            if self.deaf and entry.tags:
                entry.fresh_until = min(entry.fresh_until, entry.created)
            partition = self._misses if entry.miss else self._values
            if entry.size <= partition.bound:
                names = (entry.name, *entry.tags)
                entry.marks = [self._marks.setdefault(name, TagMark()) for name in names]
                partition.entries[key] = entry
                partition.size += entry.size
                while partition.size > partition.bound:
                    self._remove(next(iter(partition.entries)))
            return True

    def invalidated_since(self, tags: Iterable[str], began: float) -> bool:
        forgotten = self._forgotten_at
        return any(max(self._invalidated.get(tag, forgotten), forgotten) >= began for tag in tags)

    def has_tag(self, tag: str) -> bool:
        return tag in self._marks

    def invalidate(self, tags: Iterable[str], now: float) -> None:
        with self._lock:
            for tag in tags:
                self._invalidated[tag] = now
                self._invalidated.move_to_end(tag)
                if len(self._invalidated) > REMEMBERED_INVALIDATIONS:
                    oldest = next(iter(self._invalidated.values()))
                    self._forgotten_at = max(self._forgotten_at, oldest)
                    self._invalidated.popitem(last=False)
                if (mark := self._marks.pop(tag, None)) is not None:
                    mark.valid = False
                    self._changes += 1

    def distrust(self, now: float) -> None:
        """Make every tagged entry stale, because invalidations may have been missed.

        The entries are not removed, or a restart of Redis would leave no stale copies to serve.
        """
        with self._lock:
            self._forgotten_at = now
            for partition in (self._values, self._misses):
                for entry in partition.entries.values():
                    if entry.tags:
                        entry.fresh_until = min(entry.fresh_until, entry.created)

    def clear(self) -> None:
        with self._lock:
            for key in [*self._values.entries, *self._misses.entries]:
                self._remove(key)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _remove(self, key: Hashable) -> None:
        for partition in (self._values, self._misses):
            if (entry := partition.entries.pop(key, None)) is not None:
                partition.size -= entry.size
