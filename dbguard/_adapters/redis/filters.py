"""A filter's copy in Redis: its bits, a pointer to them, and the keys added lately."""

from collections.abc import Callable, Iterable

from dbguard._adapters.redis.store import RedisStore
from dbguard._cache.filter.bloom import Bloom
from dbguard._cache.remote import NO_CAP, Claim, Copy, Verdict
from dbguard._core.tags import digest
from dbguard._core.waiting import Parker

CHUNK = 1 << 18
"""Bytes of a filter's bits that one command carries."""
PAGE = 2000
"""Hashes of added keys that one command carries."""
REPLACED_LASTS = 60_000
"""Milliseconds for which replaced bits stay, for workers that are still reading them."""


class RedisFilter:
    """Implements `SharedFilter`.

    The pointer is an ordinary cache entry, so its lease lets only one worker build at a time. The
    pointer changes only when all the new bits are stored.
    """

    def __init__(self, store: RedisStore, identity: str, every: float) -> None:
        self._store = store
        self.id = digest(identity)
        self._every = every

    def follow(self, take: Callable[[list[int]], None]) -> None:
        """Pass on the keys that other workers add."""

        def receive(words: list[str]) -> None:
            if words[0] == self.id:
                take(_parse(words[1:]))

        self._store.listeners.append(("keys", receive))

    def claim(self) -> Claim:
        return Claim(self.id, self.id)

    async def read(self, claim: Claim, parker: Parker) -> Copy | None:
        return await self._store.read(claim, parker)

    async def begin(self, claim: Claim, parker: Parker) -> Verdict | None:
        return await self._store.begin(claim, parker, NO_CAP)

    def release(self, claim: Claim) -> None:
        self._store.release(claim)

    async def download(self, pointer: bytes, parker: Parker) -> Bloom | None:
        send, key = self._store.send, self._bits(pointer)
        size = await send("STRLEN", key).result(parker)
        if not size or size % 8 or not pointer.endswith(b"-%d" % size):
            return None
        bloom = Bloom(size)
        for start in range(0, size, CHUNK):
            chunk = await send("GETRANGE", key, start, start + CHUNK - 1).result(parker)
            if chunk is None or len(chunk) != min(CHUNK, size - start):
                return None
            bloom.data[start : start + len(chunk)] = chunk
        return bloom

    async def upload(self, claim: Claim, bloom: Bloom, old: bytes, parker: Parker) -> bytes:
        """Store the filter. Returns the new pointer, or b"" if Redis did not take the bits."""
        send, data = self._store.send, bloom.data
        pointer = f"{claim.token}-{len(data)}".encode()
        key, kept = self._bits(pointer), 2 * self._every
        send("SET", key, b"", "PX", REPLACED_LASTS)
        for start in range(0, len(data), CHUNK):
            length = await send("APPEND", key, bytes(data[start : start + CHUNK])).result(parker)
            send("PEXPIRE", key, REPLACED_LASTS)
            if length != min(len(data), start + CHUNK):
                return b""
        send("PEXPIRE", key, int(kept * 1000) + REPLACED_LASTS)
        copy = Copy(pointer, False, 0.0, self._every)
        await self._store.finish(claim, parker, copy, took=0.0, kept=kept)
        if old:
            send("PEXPIRE", self._bits(old), REPLACED_LASTS)
        return pointer

    def add(self, hashes: list[int]) -> None:
        for start in range(0, len(hashes), PAGE):
            self._store.add_keys(self.id, (f"{each:x}" for each in hashes[start : start + PAGE]))

    async def added(self, parker: Parker) -> list[int]:
        key, hashes = f"{self._store.prefix}added:{self.id}", list[int]()
        while page := await self._store.send(
            "LRANGE", key, len(hashes), len(hashes) + PAGE - 1
        ).result(parker):
            hashes += _parse(page)
        return hashes

    def _bits(self, pointer: bytes) -> bytes:
        return f"{self._store.prefix}bits:{self.id}:".encode() + pointer


def _parse(words: Iterable[str | bytes]) -> list[int]:
    return [int(word, 16) for word in words]
