"""The primitives as commands to Redis, and the heartbeat that keeps a worker in its fleet."""

import contextlib
import hashlib
import math
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from importlib import resources
from itertools import chain
from time import monotonic
from typing import Any, TypeVar

from redis.exceptions import ResponseError

from dbguard._admission.breaker import State
from dbguard._core.log import LogOnce, logger
from dbguard._core.waiting import Parker, TaskParker
from dbguard._shared import store
from dbguard._shared.redis import link
from dbguard._shared.redis.address import Address, command
from dbguard._shared.redis.follower import NOTICED_WITHIN, Follower, id_of, position_of, records_of
from dbguard._shared.reply import Reply
from dbguard._shared.store import EVERY_TAG, INVALIDATE, PARTS, Field, Part, Record, Store

T = TypeVar("T")

FORMAT = 1
ALIVE_FOR = 5.0
"""Seconds for which a worker counts as alive after its last heartbeat."""
START_UP_WAIT = 1.0
"""Seconds for which start-up waits for the first connection."""
MOST_UNSENT = 1000
"""The most records that are kept while Redis is away. Beyond that, the others get a gap."""
FOLLOWERS = "followers"
"""The board on which each worker says how far it has followed the log."""

_SCRIPT = (
    f"local KEY_COST, COMPARED, BRIEF = {store.KEY_COST}, {store.COMPARED}, {store.BRIEF * 1000}\n"
    f"local RECORDS_KEPT, PARTS = {store.RECORDS_KEPT}, {{ {', '.join(map(repr, PARTS))} }}\n"
) + (resources.files(__package__) / "store.lua").read_text()
_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()


def key_prefix(name: str) -> str:
    return f"{{dbguard:{name}}}:{FORMAT}:"


class RedisStore(Store):
    remote = True

    def __init__(
        self,
        target: Any,
        name: str,
        bound: int,
        on_change: Callable[[State, str], None],
        database: Callable[[], str],
    ) -> None:
        """`database` returns the database that all guards of this name must use, or "" for any."""
        super().__init__(bound)
        self.prefix, self.conflict, self.offset = key_prefix(name), "", 0.0
        self.sizes = dict.fromkeys(PARTS, 0)
        self._address, self._on_change, self._database = Address(target), on_change, database
        self._log = LogOnce("Redis")
        self.after_fork()

    def after_fork(self) -> None:
        if self.position or self.deaf:
            self.deaf = False
            self.on_gap()  # The child has the parent's entries, but no records until it starts.
        self.worker, self.position = secrets.token_hex(8), 0
        self.link = link.Link(self._connect, self._beat, self._changed, _SCRIPT)
        self._follower = Follower(
            self._address,
            self.prefix + "news",
            self.link.closed,
            lambda: self.position,
            self._take_in,
            self._note_deaf,
        )
        self._unsent: deque[tuple[str, str, Sequence[str]]] = deque(maxlen=MOST_UNSENT)

    @property
    def away(self) -> bool:
        return self.link.away

    @property
    def settling(self) -> bool:
        return monotonic() < self.link.back_at + link.ALL_BACK_WITHIN

    async def started(self, parker: Parker) -> None:
        """Wait briefly for the first connection, which brings the controls."""
        self.link.start()
        await self.link.tried.wait(parker, START_UP_WAIT)

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        await self.started(TaskParker())
        if self.conflict:
            raise ValueError(self.conflict)
        yield

    def close(self) -> None:
        if self.position:
            self.post(FOLLOWERS, {self.worker: None})
        self.link.close()
        if lost := sum(kind == INVALIDATE for kind, _, _ in self._unsent.copy()):
            logger.error("Redis is unavailable, so %d invalidations never reached it", lost)
        self._unsent.clear()

    def get(self, *keys: str) -> Reply[list[bytes | None]]:
        return self.link.enqueue(list, "MGET", *[self.prefix + key for key in keys])

    def add(self, keys: Sequence[str], value: bytes, lasts: float) -> Reply[list[bytes]]:
        return self._run(list, "add", value, _ms(lasts), *keys)

    def put(
        self,
        key: str,
        value: bytes,
        lasts: float,
        *,
        expect: Mapping[str, bytes] | None = None,
        part: Part | None = None,
    ) -> Reply[bool]:
        starts = chain(*((name, each[: store.COMPARED]) for name, each in (expect or {}).items()))
        bound = (part, self.bounds[part]) if part else ("", 0)
        return self._run(bool, "put", key, value, _ms(lasts), *bound, *starts)

    def delete(self, *keys: str) -> Reply[bool]:
        return self.link.send(lambda _: True, "DEL", *[self.prefix + key for key in keys])

    def clear(self) -> None:
        cursor, literal = b"0", re.sub(r"([][*?\\])", r"\\\1", self.prefix)
        scan = ("MATCH", literal + "*", "COUNT", 1000)
        while page := self.link.send(list[Any], "SCAN", cursor, *scan).wait():
            cursor, names = page[0], (key.decode().removeprefix(self.prefix) for key in page[1])
            if keys := [x for x in names if x.startswith(("entry:", "tag:", "shelf:", "sizes:"))]:
                self.delete(*keys).wait()
            if cursor == b"0":
                return

    def former_list(self, key: str) -> Reply[list[bytes]]:
        return self.link.send(list, "LRANGE", self.prefix + key, 0, -1)

    def acquire(self, lease: str, holder: str, lasts: float, slots: int = 1) -> Reply[list[str]]:
        return self._run(_texts, "acquire", lease, holder, _ms(lasts), slots)

    def release(self, lease: str, holder: str) -> Reply[bool]:
        return self._run(bool, "release", lease, holder)

    def post(
        self,
        board: str,
        fields: Mapping[str, bytes | None],
        lasts: float = math.inf,
        *,
        replace: bool = True,
    ) -> Reply[bool]:
        words = chain(*((name, int(each is None), each or b"") for name, each in fields.items()))
        return self._run(bool, "post", board, _ms(lasts), int(replace), *words)

    def read(self, board: str) -> Reply[dict[str, Field]]:
        return self._run(_fields, "read", board)

    def append(self, kind: str, body: str, deleting: Sequence[str] = ()) -> Reply[int]:
        def repeat_if_lost(position: int | None) -> None:
            if position is None:
                self._unsent.append((kind, body, deleting))

        reply = self._run(position_of, "append", self.worker, kind, body, *deleting)
        return reply.then(repeat_if_lost)

    def records(self, after: int) -> Reply[list[Record]]:
        page = ("(" + id_of(after), "+", "COUNT", store.PAGE)
        return self.link.send(records_of, "XRANGE", self.prefix + "news", *page)

    async def heard(self, appended: Reply[int], parker: Parker) -> bool:
        within = NOTICED_WITHIN + self._address.timeout
        if (position := await appended.result(parker)) is None:
            # Once the others notice that Redis is away, they stop trusting their tagged entries.
            await parker.park(max(0.0, self.link.failed_at + within - monotonic()))
            return False
        # A worker that has missed a heartbeat is not waited for.
        began, healthy = monotonic(), ALIVE_FOR - 1.5 * link.HEARTBEAT_EVERY
        while (waited := monotonic() - began) < within and any(
            left > healthy and value.isdigit() and int(value) < position
            for value, left in (await self.read(FOLLOWERS).result(parker) or {}).values()
        ):
            await parker.park(max(0.001, waited / 4))
        return True

    def _run(self, parse: Callable[[Any], T], *arguments: Any) -> Reply[T]:
        return self.link.send(parse, "EVALSHA", _SHA, 1, self.prefix, *arguments)

    def _connect(self) -> Any:
        """Return a new connection, once the server has been made safe to use."""
        connection = self._address.connect(self.prefix)
        try:
            self._prepare(connection)
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def _prepare(self, connection: Any) -> None:
        def run(*arguments: Any) -> Any:
            return command(connection, "EVALSHA", _SHA, 1, self.prefix, *arguments)

        command(connection, "SCRIPT", "LOAD", _SCRIPT)
        if own := self._database():
            self._check_claim(own, *_texts(run("add", own, -1, "database")))
        # A server that was away may have missed an invalidation, and another process than the last
        # worker met may have forgotten one. Deleting the tag `all` removes every tagged entry.
        process = self._process_of(connection)
        if self.away or not process or run("add", process, -1, "server") != [process]:
            command(connection, "DEL", f"{self.prefix}tag:{EVERY_TAG}", self.prefix + "server")
            run("add", process, -1, "server")
        self._set_clock(monotonic(), command(connection, "TIME"))
        if not self._follower.started:
            self.position = position_of(run("newest", self.worker, "start", ""))
            self.on_gap()
            self._follower.start()

    def _process_of(self, connection: Any) -> bytes:
        with contextlib.suppress(ResponseError):
            if found := re.search(rb"run_id:(\w+)", command(connection, "INFO", "server")):
                return found[1]
        self._log.problem(
            "its user may not run INFO, so a restart cannot be ruled out, and each new "
            "connection removes the entries that have tags"
        )
        return b""

    def _check_claim(self, own: str, first: str) -> None:
        """Raise if another database's guard has this name, since the two would share entries."""
        known, self.conflict = self.conflict, ""
        if first != own:
            self.conflict = (
                f'This Redis already serves a guard of the database "{first}", and this one is '
                f'for "{own}". Give each its own name=, as in Guard(engine, name="staging"). If '
                'they are one database, pass name="default".'
            )
            if not known:
                logger.error("%s", self.conflict)
            raise ValueError

    def _beat(self) -> None:
        sent, position = monotonic(), self.position
        if own := self._database():  # A flush drops the claim, and an engine may be attached late.
            self._run(lambda x: self._check_claim(own, *_texts(x)), "add", own, -1, "database")
        self.link.send(partial(self._set_clock, sent), "TIME")
        self._run(partial(self._note_newest, position), "newest", self.worker, "start", "")
        self._run(lambda sizes: self.sizes.update(zip(PARTS, sizes, strict=True)), "sizes")
        self._acknowledge()
        self._run(lambda alive: setattr(self, "workers", max(1, len(alive))), "read", FOLLOWERS)
        if len(self._unsent) == MOST_UNSENT:
            self._unsent.clear()
            self.append(INVALIDATE, EVERY_TAG, [f"tag:{EVERY_TAG}"])
        for _ in range(len(self._unsent)):
            self.append(*self._unsent.popleft())
        for step in list(self.upkeep):
            step()

    def _set_clock(self, sent: float, time: list[bytes]) -> None:
        """The server read its clock between `sent` and now. An offset that fits that stays."""
        read = int(time[0]) + int(time[1]) / 1e6
        self.offset = min(max(self.offset, read - monotonic()), read - sent)

    def _note_newest(self, followed: int, newest: bytes) -> None:
        if followed > position_of(newest):  # The server has gone back in time.
            self.position = position_of(newest)
            self.on_gap()

    def _take_in(self, records: list[Record]) -> None:
        self._receive(records)
        self._acknowledge()

    def _note_deaf(self, deaf: bool) -> None:
        self.deaf = deaf
        self.on_gap()
        self._acknowledge()

    def _acknowledge(self) -> None:
        position = b"deaf" if self.deaf else b"%d" % self.position
        self.post(FOLLOWERS, {self.worker: position}, ALIVE_FOR)

    def _changed(self, state: State, cause: str) -> None:
        if state == "open" and not self._follower.started:
            self._follower.fail(cause)
        self._on_change(state, cause)


def _texts(words: list[bytes]) -> list[str]:
    return [word.decode(errors="replace") for word in words]


def _fields(found: list[Any]) -> dict[str, Field]:
    return {
        name.decode(errors="replace"): Field(value, math.inf if left < 0 else left / 1000)
        for name, value, left in found
    }


def _ms(seconds: float) -> int:
    return -1 if seconds == math.inf else max(1, round(min(seconds, 1e9) * 1000))
