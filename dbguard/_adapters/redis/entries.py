"""Reads an entry from Redis with plain commands, which are much quicker than the script."""

import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from dbguard._adapters.redis.connection import Command, RedisConnection
from dbguard._cache.remote import Claim, Copy
from dbguard._core.waiting import Parker

EVERY_TAG = "all"
"""Every tagged entry has this tag too, so invalidating it invalidates them all."""
CLOCK_SLACK = 0.05
"""Seconds by which an entry may seem to come from the future, and still count as fresh."""

_HEADER = re.compile(
    rb"(\d{1,15}) (\d{1,15}) (\d{1,15}) ([01]) ([0-9a-f]+)(?: ([0-9a-f]+) (\d{1,4}))?\n"
)
_START = 64
"""Bytes of an entry that the script compares, to see whether it has changed."""
_TAG_LENGTH = 32


class Entries:
    def __init__(
        self,
        connection: RedisConnection,
        prefix: str,
        order: "threading.RLock",
        reader: Callable[[], bytes],
    ) -> None:
        self.reader = reader
        self._connection, self._prefix, self._order = connection, prefix, order
        self.clock_ahead = 0.0
        """Seconds by which the server's clock is ahead of `monotonic`, as of the last heartbeat."""

    async def read(self, claim: Claim, parker: Parker) -> Copy | None:
        keys = [f"{self._prefix}entry:{claim.key}"]
        if claim.tags:
            keys += self._keys_of(claim.tags)
        value, *tokens = await self._get(keys, parker)
        claim.seen = value[:_START] if value else b""
        if not value or (header := _HEADER.match(value)) is None:
            return None
        created, life, _, miss, stamp, version, count = header.groups()
        start = header.end()
        end, inherited = start + int(count or 0) * _TAG_LENGTH, list[str]()
        if end > start:
            # No token is ever used again, so one that matches now has matched all along.
            inherited = re.findall(f".{{{_TAG_LENGTH}}}", value[start:end].decode("latin-1"))
            tokens = await self._get(self._keys_of((*claim.tags, *inherited)), parker)
        if stamp != (_stamp_of(tokens) if tokens else b"0"):
            return None
        # An entry by another version of the code is stale. One for another type or for another
        # reader of the database is ignored. Older entries name no reader, or no version at all.
        wanted = claim.version + self.reader()
        version = version and version + wanted[len(version) :]
        outdated = version is not None and version != wanted
        if outdated and (version[8:] != wanted[8:] or not claim.version):
            return None
        age = monotonic() + self.clock_ahead - int(created) / 1000
        fresh_for = 0.0 if outdated or age < -CLOCK_SLACK else int(life) / 1000
        return Copy(value[end:], miss == b"1", max(0.0, age), fresh_for, tuple(inherited))

    def _keys_of(self, tags: Sequence[str]) -> list[str]:
        return [f"{self._prefix}tag:{tag}" for tag in (*tags, EVERY_TAG)]

    async def _get(self, keys: list[str], parker: Parker) -> list[Any]:
        command = Command("MGET", *keys)
        with self._order:
            self._connection.enqueue(command)
        return await self._connection.result(command, parker) or [None]


def _stamp_of(tokens: list[Any]) -> bytes | None:
    """The stamp that the script gives an entry whose tags have these tokens."""
    if None in tokens:
        return None
    return hashlib.sha1(b" ".join(tokens), usedforsecurity=False).hexdigest()[:16].encode()
