"""Entries as values in the shared store. docs/architecture.md describes them.

Each tag has a random token. An entry is valid while its tags have the tokens that they had when it
was stored, so deleting a token invalidates the tag, and so does its eviction.
"""

import hashlib
import math
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dbguard._core.waiting import Parker
from dbguard._shared.store import COMPARED, EVERY_TAG, INVALIDATE, PAGE, Part, Store

CLOCK_SLACK = 0.05
"""Seconds by which an entry may seem to come from the future, and still count as fresh."""
STORED_WITHIN = 3.0
"""Seconds for which a new token waits for its entry."""
LONGEST_LIFE = 1e9
"""Seconds. The header has no room for more."""

_HEADER = re.compile(
    rb"(\d{1,15}) (\d{1,15}) (\d{1,15}) ([01]) ([0-9a-f]+)(?: ([0-9a-f]+) (\d{1,4}))?\n"
)
_TAG_LENGTH = 32


@dataclass(slots=True)
class Place:
    """Where an entry is kept."""

    id: str
    tags: tuple[str, ...] = ()
    version: bytes = b""
    seen: bytes = b""
    """The start of the value that `read` last found there."""


class Copy(NamedTuple):
    payload: bytes
    miss: bool
    age: float
    life: float
    tags: tuple[str, ...] = ()
    """Tags that the entry inherited from entries that its load used. Its place has the rest."""


class SharedEntries:
    def __init__(
        self, store: Store, clock: Callable[[], float], reader: Callable[[], bytes]
    ) -> None:
        """`reader` returns hex digits that a guard must have too, to use this one's entries."""
        self._store, self._clock, self._reader = store, clock, reader

    async def read(self, place: Place, parker: Parker) -> Copy | None:
        """The entry, fresh or stale, unless it has been invalidated."""
        store = self._store
        reply = store.get(f"entry:{place.id}", *(place.tags and _keys_of(place.tags)))
        value, *tokens = await reply.result(parker) or [None]
        place.seen = value[:COMPARED] if value else b""
        if not value or (header := _HEADER.match(value)) is None:
            return None
        created, life, _, miss, stamp, version, count = header.groups()
        start = header.end()
        end, inherited = start + int(count or 0) * _TAG_LENGTH, list[str]()
        if end > start:
            # No token is ever used again, so one that matches now has matched all along.
            inherited = re.findall(f".{{{_TAG_LENGTH}}}", value[start:end].decode("latin-1"))
            tokens = await store.get(*_keys_of((*place.tags, *inherited))).result(parker) or [None]
        if stamp != (_stamp_of(tokens, store.generation) if tokens else b"0"):
            return None
        # An entry by another version of the code is stale. One for another type or for another
        # reader of the database is ignored. Older entries name no reader, or no version at all.
        wanted = place.version + self._reader()
        version = version and version + wanted[len(version) :]
        outdated = version is not None and version != wanted
        if outdated and (version[8:] != wanted[8:] or not place.version):
            return None
        age = self._clock() + store.offset - int(created) / 1000
        doubtful = age < -CLOCK_SLACK or (tokens and store.settling)
        fresh_for = 0.0 if outdated or doubtful else int(life) / 1000
        return Copy(value[end:], miss == b"1", max(0.0, age), fresh_for, tuple(inherited))

    async def stamp(self, place: Place, lasts: float, parker: Parker) -> str:
        """Text that all workers agree on until one of the entry's tags is invalidated."""
        if not place.tags:
            return "0"
        tokens = await self._store.add(_keys_of(place.tags), _token(), lasts).result(parker)
        return _stamp_of(tokens or (), b"").decode()

    def mark(self) -> tuple[int, bytes]:
        """Say which invalidations this worker has applied so far, for `write`."""
        generation = self._store.generation
        self._store.catch_up()
        return self._store.position, generation

    async def write(
        self,
        place: Place,
        copy: Copy,
        parker: Parker,
        *,
        took: float,
        kept: float,
        mark: tuple[int, bytes] = (0, b""),
    ) -> None:
        """Store `copy`, unless a tag was invalidated after `mark` or a later load has stored one.

        Its load `took` so many seconds, and it is to be `kept` for so many.
        """
        store, key, (position, generation) = self._store, f"entry:{place.id}", mark
        now, tags = self._clock() + store.offset, (*place.tags, *copy.tags)
        if (tokens := await self._tokens(tags, position, parker)) is None:
            return
        stamp = _stamp_of(list(tokens.values()), generation)
        times = (now * 1000, min(copy.life, LONGEST_LIFE) * 1000, took * 1000)
        value = b"%d %d %d %d %s" % (*times, copy.miss, stamp)
        if version := place.version + self._reader():
            value += b" %s %d" % (version, len(copy.tags))
        value += b"\n" + "".join(copy.tags).encode() + copy.payload
        part: Part = "misses" if copy.miss else "forever" if kept == math.inf else "expiring"
        for _ in range(2):  # The second try is for an entry that was stored during the load.
            if _began_between(place.seen, now - took, self._clock() + store.offset):
                return
            reply = store.put(key, value, kept, expect={**tokens, key: place.seen}, part=part)
            if await reply.result(parker) is not False:
                return
            place.seen = ((await store.get(key).result(parker) or [None])[0] or b"")[:COMPARED]

    async def _tokens(
        self, tags: tuple[str, ...], position: int, parker: Parker
    ) -> dict[str, bytes] | None:
        """The tags' tokens by their keys. None if the log after `position` invalidates one."""
        if not tags:
            return {}
        adding = self._store.add(keys := _keys_of(tags), _token(), STORED_WITHIN)
        records = await self._store.records(position).result(parker)
        if adding.value is None or records is None or len(records) == PAGE:
            return None
        if records and records[0].after != position:
            return None
        named = {tag for each in records if each.kind == INVALIDATE for tag in each.body.split()}
        valid = named.isdisjoint((*tags, EVERY_TAG))
        return dict(zip(keys, adding.value, strict=True)) if valid else None


def keys_to_delete(tags: Sequence[str]) -> list[str]:
    """The values that an invalidation removes. An entry's own id counts as a tag."""
    return [f"{kind}:{tag}" for tag in tags for kind in ("tag", "entry")]


def _keys_of(tags: Sequence[str]) -> list[str]:
    return [f"tag:{tag}" for tag in (*tags, EVERY_TAG)] if tags else []


def _token() -> bytes:
    return secrets.token_hex(12).encode()


def _stamp_of(tokens: Sequence[bytes | None], generation: bytes) -> bytes:
    if not tokens:
        return b"0"
    if None in tokens:
        return b""
    text = b" ".join(filter(None, tokens)) + generation
    return hashlib.sha1(text, usedforsecurity=False).hexdigest()[:16].encode()


def _began_between(start: bytes, earliest: float, latest: float) -> bool:
    """Whether the value with this start is an entry whose load began between these times."""
    times = re.match(rb"(\d{1,15}) \d+ (\d{1,15}) ", start)
    return bool(times and earliest < (int(times[1]) - int(times[2])) / 1000 <= latest + CLOCK_SLACK)
