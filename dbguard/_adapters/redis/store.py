"""The cache that all workers share, in Redis."""

import contextlib
import hashlib
import itertools
import math
import re
import secrets
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from importlib import resources
from time import monotonic
from typing import Any, cast

from redis.exceptions import ResponseError

from dbguard._adapters.redis.address import Address
from dbguard._adapters.redis.connection import Command, RedisConnection, SendBatch
from dbguard._adapters.redis.entries import Entries
from dbguard._adapters.redis.events import EventStream, rank
from dbguard._admission.breaker import State
from dbguard._cache.remote import Claim, Copy, Verdict
from dbguard._cache.store import MISS_SHARE
from dbguard._core.log import LogOnce, logger
from dbguard._core.waiting import Parker, TaskParker

FORMAT = 1
PARTITIONS = ("expiring", "forever", "misses")
ALIVE_FOR = 5.0
"""Seconds for which a worker counts as alive after its last heartbeat."""
START_UP_WAIT = 1.0
"""Seconds for which start-up waits for the first connection."""

# Lua defines functions anew on each call, so the script returns after the part with the operation.
_DISPATCH = b"if operations[ARGV[1]] then return operations[ARGV[1]](unpack(ARGV, 2)) end\n"
_SCRIPT = b"".join(
    (resources.files(__package__) / f"{part}.lua").read_bytes() + _DISPATCH
    for part in ("common", "claims", "cache", "jobs", "fleet", "budget")
)
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()


def key_prefix(name: str) -> str:
    return f"{{dbguard:{name}}}:{FORMAT}:"


class RedisStore:
    """Implements `Remote`. Set the `on_` attributes before using it."""

    on_gap: Callable[[], None]
    """Called when some events may have been missed."""
    on_read: Callable[[str, bool], None]
    on_resume: Callable[[], None]
    """Called each second, and on a new connection before any other command."""

    def __init__(
        self,
        target: Any,
        name: str,
        budget: int,
        clock: Callable[[], float],
        on_change: Callable[[State, str], None],
        database: Callable[[], str],
        reader: Callable[[], bytes],
    ) -> None:
        """`database` returns the database that all guards of this name must use, or "" for any.

        `reader` returns hex digits that a guard must have too, in order to use this one's entries.
        """
        self._database, self._reader = database, reader
        self.conflict = ""
        self.prefix = key_prefix(name)
        self.workers = 1
        self.ledger_news = 0
        self.sizes = dict.fromkeys(PARTITIONS, 0)
        self.heartbeats: list[Callable[[SendBatch], None]] = []
        """Functions that send commands each second, and ahead of all others on a new connection."""
        self.listeners: list[tuple[str, Callable[[list[str]], None]]] = []
        """Pairs of an event kind and the function that is called with such an event's words."""
        self._address = Address(target)
        self._budget = budget
        self._clock = clock
        self._on_change = on_change
        self._log = LogOnce("Redis")
        self._reset()

    def _reset(self) -> None:
        self.worker = secrets.token_hex(8)
        self._serials = itertools.count()
        self.connection = RedisConnection(
            lambda: self._address.connect(self.prefix), self._upkeep, self._changed, _explain
        )
        self._events = EventStream(
            self._address,
            self.prefix + "news",
            self.connection.closed,
            self._receive,
            lambda: self.on_gap(),
            lambda *read: self.on_read(*read),
        )
        self.order = threading.RLock()
        """Keeps a look-up from overtaking invalidations that are being repeated."""
        self._entries = Entries(self.connection, self.prefix, self.order, self._reader)
        self._claims: set[Claim] = set()
        """The claims that Redis has granted, or may have."""
        self._unreleased: deque[Command] = deque(maxlen=1000)

    @property
    def away(self) -> bool:
        return self.connection.away

    @property
    def position(self) -> bytes:
        return self._events.position

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Connect ahead of the first request."""
        self.connection.start()
        await self.connection.tried.wait(TaskParker(), START_UP_WAIT)
        if self.conflict:
            raise ValueError(self.conflict)
        yield

    def after_fork(self) -> None:
        if self._events.position:
            self.on_gap()  # The child has the parent's entries, but gets no events until it starts.
        self._reset()

    def close(self) -> None:
        if self._events.position:
            self.send("ZREM", self.prefix + "workers", self.worker)
        self.connection.close()

    def send(self, *arguments: Any) -> Command:
        return self.connection.send(Command(*arguments))

    def read(self, claim: Claim, parker: Parker) -> Awaitable[Copy | None]:
        return self._entries.read(claim, parker)

    async def begin(self, claim: Claim, parker: Parker, cap: int) -> Verdict | None:
        if self.connection.away:
            return None
        claim.position = self.position
        claim.token = claim.token or f"{self.worker}{next(self._serials):x}"
        named = (claim.key, claim.token, claim.lane)
        command = self.script("begin", *named, cap, claim.seen, *claim.tags)
        with self.order:
            self._claims.add(claim)
            self.connection.enqueue(command)
        found = await self.connection.result(command, parker)
        if found is None:
            self.release(claim)  # A frozen server will grant the claim once it recovers.
            return None
        verdict, stamp = found
        if verdict == b"go":
            claim.stamp = stamp.decode()
        else:
            self._claims.discard(claim)
        return cast(Verdict, verdict.decode())

    async def finish(
        self, claim: Claim, parker: Parker, copy: Copy, *, took: float, kept: float
    ) -> None:
        misses = self._budget // MISS_SHARE
        budget = misses if copy.miss else (self._budget - misses) // 2
        times = (int(took * 1000), _ms(copy.life), -1 if kept == math.inf else _ms(kept))
        details = (*times, int(copy.miss), budget, copy.payload)
        more = (claim.version + self._reader(), "".join(copy.tags), claim.position)
        command = self.script("finish", *_named(claim), *details, *more, *claim.tags)
        with self.order:  # No renewal of the claim may be queued after this command.
            self._claims.discard(claim)
            self.connection.enqueue(command)
        await self.connection.result(command, parker)
        if not command.answered:
            self._release(claim)

    def release(self, claim: Claim) -> None:
        with self.order:
            if claim in self._claims:
                self._claims.remove(claim)
                self._release(claim)

    def _release(self, claim: Claim) -> None:
        with self.order:
            self._unreleased.append(self.connection.send(self.script("release", *_named(claim))))

    def add_keys(self, name: str, hashes: Iterable[str]) -> None:
        self.connection.send(self.script("add_keys", self.worker, name, " ".join(hashes)))

    def keys(self, pattern: str) -> Iterator[list[bytes]]:
        """Yield the keys that match `pattern` below the prefix, a page at a time. This blocks."""
        cursor, literal = b"0", re.sub(r"([][*?\\])", r"\\\1", self.prefix)
        while page := self.ask("SCAN", cursor, "MATCH", literal + pattern, "COUNT", 1000):
            cursor, keys = page
            if keys:
                yield keys
            if cursor == b"0":
                return

    def ask(self, *arguments: Any) -> Any:
        """Send a command and block for its reply. None if there was none."""
        return self.send(*arguments).wait()

    def age(self, seconds: float) -> None:
        """Make entries and jobs older, as the server's clock cannot be moved."""
        for pattern in ("entry:*", "job:*"):
            for keys in self.keys(pattern):
                self.connection.send(self.script("age", round(seconds * 1000), *keys)).wait()

    def forget_entries(self) -> None:
        for pattern in ("entry:*", "tag:*", "shelf:*", "sizes:*"):
            for keys in self.keys(pattern):
                self.ask("DEL", *keys)

    def script(self, *arguments: Any) -> Command:
        return Command("EVALSHA", _SHA, 1, self.prefix, *arguments)

    def _changed(self, state: State, cause: str) -> None:
        if state == "open" and not self.position:  # Once the stream's reader runs, it reports this.
            self.on_read(cause, False)
        self._on_change(state, cause)

    def _upkeep(self, send_batch: SendBatch, new: bool) -> None:
        position = self._events.position
        beat = self.script("beat", self.worker, _ms(ALIVE_FOR))
        send_batch([Command("SCRIPT", "LOAD", _SCRIPT)] * new)
        self._claim_name(send_batch)
        if new:
            self._drop_doubtful_entries(send_batch)
        sent = monotonic()
        send_batch([beat])
        server_time, self.workers, newest, *sizes = beat.value
        # Both the delay and the added millisecond can only make an entry seem older than it is.
        self._entries.clock_ahead = (server_time + 1) / 1000 - sent
        self.sizes = dict(zip(PARTITIONS, sizes, strict=True))
        if not position:
            if self.connection.away:
                self.on_gap()
            self._events.start(newest)
        elif rank(position) > rank(newest):
            self._events.position = newest  # The server has gone back in time.
            self.on_gap()
        for other in list(self.heartbeats):
            other(send_batch)
        with self.order:
            self._unreleased = deque((c for c in self._unreleased if not c.answered), maxlen=1000)
            if new:
                self.connection.resume()
            self._repeat_lost()
            now = self._clock()
            for claim in list(self._claims):
                if claim.stamp:
                    with_lease = int(now < claim.lease_until)
                    self.connection.send(
                        self.script("renew", *_named(claim), with_lease, *claim.tags)
                    )

    def _drop_doubtful_entries(self, send_batch: SendBatch) -> None:
        """Remove all tagged entries from a Redis that may have missed an invalidation.

        That is one which this worker could not reach, or another process than the last worker met.
        """
        send_batch([info := Command("INFO", "server")])
        process = re.search(rb"run_id:(\w+)", info.value or b"")
        if process is None:
            self._log.problem(
                "its user may not run INFO, so a restart cannot be ruled out, and each new "
                "connection removes the entries that have tags"
            )
        known = process is not None and not self.connection.away
        send_batch([self.script("connected", process[1] if process else "", int(known))])

    def _claim_name(self, send_batch: SendBatch) -> None:
        """Raise if another database's guard has this name, since the two would share entries."""
        if own := self._database():
            send_batch([claim := self.script("claim", own)])
            first, known = claim.value.decode(errors="replace"), self.conflict
            self.conflict = (first != own) * (
                f'This Redis already serves a guard of the database "{first}", and this one is '
                f'for "{own}". Give each its own name=, as in Guard(engine, name="staging"). If '
                'they are one database, pass name="default".'
            )
            if self.conflict:
                if not known:
                    logger.error("%s", self.conflict)
                raise ValueError

    def _repeat_lost(self) -> None:
        """Resend lost releases and invalidations. No other command is safe to run twice."""
        self.on_resume()
        for _ in range(len(self._unreleased)):
            release = self._unreleased.popleft()
            self._unreleased.append(self.send(*release.arguments) if release.lost else release)

    def _receive(self, worker: str, kind: str, body: str) -> None:
        if worker == self.worker:
            return
        words = body.split()
        self.ledger_news += kind == "ledger"
        for wanted, listener in self.listeners:
            if kind == wanted:
                listener(words)


def _explain(error: Exception) -> str:
    """Describe an error without its text, which can quote a command's arguments or an address."""
    text = str(error)
    if not isinstance(error, ResponseError) or not re.search("permission|The user executing", text):
        return type(error).__name__
    if re.search(r"access .*\bkeys?\b", text):
        return "its user may not use the keys {dbguard:*"
    named = re.search(r"run the '([\w|]+)' command", text)
    if named is None and (line := re.search(r"user_script:(\d+)", text)):  # Before Redis 7.2.
        named = re.search(r"call\('(\w+)'", _SCRIPT.decode().splitlines()[int(line[1]) - 1])
    return f"its user may not run {named[1].upper().replace('|', ' ') if named else 'a command'}"


def _named(claim: Claim) -> tuple[str, ...]:
    return claim.key, claim.token, claim.lane, claim.stamp


def _ms(seconds: float) -> int:
    return max(1, round(min(seconds, 1e9) * 1000))
