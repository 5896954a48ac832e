"""The in-process tier."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from dbguard._cache.entry import Entry

MISS_SHARE = 8
"""Misses have one part in this many of the memory, and can only evict each other."""


class _Shelf:
    def __init__(self, bound: int) -> None:
        self.entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self.bound = bound
        self.size = 0

    def add(self, key: Hashable, entry: Entry) -> None:
        if entry.size > self.bound:
            return
        self.entries[key] = entry
        self.size += entry.size
        while self.size > self.bound:
            self.size -= self.entries.popitem(last=False)[1].size

    def remove(self, key: Hashable) -> None:
        if (entry := self.entries.pop(key, None)) is not None:
            self.size -= entry.size


class Store:
    """Entries within a bound in bytes. The least recently used go first."""

    def __init__(self, bound: int) -> None:
        self._misses = _Shelf(bound // MISS_SHARE)
        self._values = _Shelf(bound - self._misses.bound)
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._values.size + self._misses.size

    def get(self, key: Hashable, now: float) -> Entry | None:
        """The fresh or stale entry."""
        with self._lock:
            shelf = self._values
            entry = shelf.entries.get(key)
            if entry is None:
                shelf = self._misses
                entry = shelf.entries.get(key)
                if entry is None:
                    return None
            if now >= entry.kept_until:
                shelf.remove(key)
                return None
            shelf.entries.move_to_end(key)
            return entry

    def put(self, key: Hashable, entry: Entry) -> None:
        with self._lock:
            self._values.remove(key)
            self._misses.remove(key)
            (self._misses if entry.miss else self._values).add(key, entry)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
