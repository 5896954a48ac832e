"""A filter's copy in the shared store: its bits, a pointer to them, and the keys added lately."""

import math
import secrets
from collections.abc import Callable, Iterable

from dbguard._cache.filter.bloom import Bloom
from dbguard._cache.fleet import Fleet
from dbguard._cache.shared_entries import Copy, Place
from dbguard._core.tags import digest
from dbguard._core.waiting import Parker
from dbguard._shared.store import Store

KEYS = "keys"
"""The kind of the records that list a filter's id, and the hashes of keys that were added to it."""
CHUNK = 1 << 18
"""Bytes of a filter's bits that one value holds."""
HASHES_PER_RECORD = 2000
BITS_OUTLAST = 60.0
"""Seconds by which the bits outlast their pointer, for workers that are still reading them."""


class SharedFilter:
    """The pointer is an ordinary entry, which changes only when all the new bits are stored."""

    def __init__(self, store: Store, fleet: Fleet, name: str, every: float) -> None:
        self._store, self._entries, self._leases = store, fleet.entries, fleet.leases
        self._place, self._every = Place(digest(f"filter\n{name}")), every

    def follow(self, take: Callable[[list[int]], None]) -> None:
        """Pass on the keys that other workers add."""
        self._store.listeners[KEYS].append(lambda words: take(self._own(words)))

    async def read(self, parker: Parker) -> Copy | None:
        return await self._entries.read(self._place, parker)

    async def take_turn(self, parker: Parker) -> bool:
        """Whether this worker may build the filter. Call `end_turn` in either case."""
        lease = f"lease:{self._place.id}:0"
        return await self._leases.take(self, lease, 1, math.inf)(parker) is not False

    def end_turn(self) -> None:
        self._leases.release(self)

    async def download(self, pointer: bytes, parker: Parker) -> Bloom | None:
        data, size = bytearray(), _size_of(pointer)
        while len(data) < size:
            found = await self._store.get(self._key(pointer, len(data))).result(parker)
            if not (found and found[0]):
                return None
            data += found[0]
        if not size or size % 8 or len(data) != size:
            return None
        (bloom := Bloom(size)).data[:] = data
        return bloom

    async def upload(self, bloom: Bloom, old: bytes, parker: Parker) -> bytes:
        """Store the filter. Returns the new pointer, or b"" if the store did not take the bits."""
        data, kept = bloom.data, 2 * self._every
        pointer = f"{secrets.token_hex(8)}-{len(data)}".encode()
        for start in range(0, len(data), CHUNK):
            key, chunk = self._key(pointer, start), bytes(data[start : start + CHUNK])
            if not await self._store.put(key, chunk, kept + BITS_OUTLAST).result(parker):
                self._remove(pointer)
                return b""
        copy = Copy(pointer, False, 0.0, self._every)
        await self._entries.write(self._place, copy, parker, took=0.0, kept=kept)
        self._remove(old)
        return pointer

    def add(self, hashes: list[int]) -> None:
        for start in range(0, len(hashes), HASHES_PER_RECORD):
            some = (f"{each:x}" for each in hashes[start : start + HASHES_PER_RECORD])
            self._store.append(KEYS, " ".join((self._place.id, *some)))

    async def added(self, parker: Parker) -> list[int]:
        """The keys that the log still has, and those that 0.4.0 listed."""
        listed = await self._store.former_list(f"added:{self._place.id}").result(parker)
        hashes, position = _parse(listed or ()), 0
        while page := await self._store.records(position).result(parker):
            position = page[-1].position
            hashes += (
                n for each in page if each.kind == KEYS for n in self._own(each.body.split())
            )
        return hashes

    def _own(self, words: list[str]) -> list[int]:
        return _parse(words[1:]) if words[0] == self._place.id else []

    def _key(self, pointer: bytes, start: int) -> str:
        return f"bits:{self._place.id}:{pointer.decode('latin-1')}" + f":{start}" * bool(start)

    def _remove(self, pointer: bytes) -> None:
        if keys := [self._key(pointer, start) for start in range(0, _size_of(pointer), CHUNK)]:
            self._store.delete(*keys)


def _size_of(pointer: bytes) -> int:
    size = pointer.rpartition(b"-")[2]
    return int(size) if size.isdigit() and len(size) <= 10 else 0


def _parse(words: Iterable[str | bytes]) -> list[int]:
    return [int(word, 16) for word in words]
