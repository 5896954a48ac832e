"""The primitives as statements on SQLite, run at once by their caller unless the file is locked."""

import contextlib
import math
import secrets
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from sqlite3 import Connection
from typing import IO, Any, TypeVar

from dbguard._core.clock import Clock
from dbguard._core.log import LogOnce
from dbguard._core.waiting import Parker, ThreadParker, run_blocking
from dbguard._shared.host import sql
from dbguard._shared.host.file import ALARM, BELL, File, using
from dbguard._shared.host.folder import folder, try_lock, unlock
from dbguard._shared.reply import Reply
from dbguard._shared.store import KEY_COST, PAGE, Field, Part, Record, Store

T = TypeVar("T")

LOCKED_WITHIN = 0.5
"""Seconds for which a write waits. A process that holds the lock for longer has been suspended."""
RETRY_AFTER = 0.001
TIDY_EVERY = 16
"""The values are tidied each time that one part in this many of the smallest bound is written."""


class HostStore(Store):
    """No thread follows the log. A worker looks at the bell before it serves a tagged entry.

    A slot of a lease is a lock on a file, which lasts exactly as long as its holder.
    """

    remote = False

    def __init__(self, bound: int, names: Callable[[], list[str]]) -> None:
        """`names` returns the name of the app's files, and then any that 0.4.0 may have used."""
        super().__init__(bound)
        self._names, self._clock = names, Clock().now
        self._file: File | None = None
        self._words: list[int] | memoryview = [0] * 4
        self._bell = self._alarm = -1
        """The words when the log was last followed to its end."""
        self._untidy = math.inf
        self._slots: dict[tuple[str, str], IO[bytes]] = {}
        self._closed = False
        self._log = LogOnce("A lock")
        self.after_fork()

    def after_fork(self) -> None:
        self.worker, self._stuck = secrets.token_hex(8), False
        self._following = threading.RLock()
        self._waiting: deque[tuple[Callable[[Connection], Any], Reply[Any], float]] = deque()
        while self._slots:
            self._slots.popitem()[1].close()

    def close(self) -> None:
        if waiting := self._waiting.copy():
            waiting[-1][1].wait()
        with using:
            self._closed, self._words, self._bell = True, [0] * 4, 0
            if self._file is not None:
                self._file.close()

    def renamed(self) -> None:
        """Have the next operation look for the file again, now that the database is known."""
        with using:
            if self._file is not None and not self._closed:
                self._file, self._bell, self._alarm = None, -1, -1

    @property
    def file(self) -> File:
        if (file := self._file) is None:
            name = self._names()[0]
            with using:
                file = self._file = self._file or File(name, self._names)
                self._words = self._words if self._closed else file.words
        return file

    @property
    def away(self) -> bool:
        return self._stuck

    @property
    def offset(self) -> float:  # type: ignore[override]
        return self.file.offset

    @property
    def generation(self) -> bytes:  # type: ignore[override]
        return b"%x" % self.file.words[ALARM]

    @property
    def reaches_others(self) -> bool:  # type: ignore[override]
        return self.file.path is not None

    def get(self, *keys: str) -> Reply[list[bytes | None]]:
        if self._waiting:  # A load is better than a wait, and a waiting write may delete the value.
            (reply := Reply[list[bytes | None]]()).end()
            return reply
        return self._run(partial(sql.get, keys, self._now()))

    def add(self, keys: Sequence[str], value: bytes, lasts: float) -> Reply[list[bytes]]:
        return self._run(partial(sql.add, keys, value, lasts, self._now()))

    def put(
        self,
        key: str,
        value: bytes,
        lasts: float,
        *,
        expect: Mapping[str, bytes] | None = None,
        part: Part | None = None,
    ) -> Reply[bool]:
        now = self._now()
        reply = self._run(partial(sql.put, key, value, lasts, expect or {}, part, now))
        self._untidy += len(value) + KEY_COST * (1 + len(expect or ()))
        if self._untidy > self.bounds["misses"] / TIDY_EVERY:
            self._untidy = 0
            self._run(partial(sql.tidy, self.bounds, now))
        return reply

    def delete(self, *keys: str) -> Reply[bool]:
        return self._run(partial(sql.delete, keys))

    def clear(self) -> None:
        self._run(lambda connection: connection.execute("DELETE FROM items")).wait()

    def acquire(self, lease: str, holder: str, lasts: float, slots: int = 1) -> Reply[list[str]]:
        reply = Reply[list[str]]()
        try:
            reply.end(self._take_slot(lease, holder, slots))
        except OSError as error:
            self._log.problem(f"it cannot be made. Set DBGUARD_JOB_DIR. {error}")
            reply.end()
        return reply

    def release(self, lease: str, holder: str) -> Reply[bool]:
        def let_go(_: object) -> None:
            if (slot := self._slots.pop((lease, holder), None)) is not None:
                with contextlib.suppress(OSError):
                    slot.truncate(0)
                unlock(slot)

        # The next holder must find what this one has written, so the release takes its turn.
        return self._run(lambda _: True).then(let_go)

    def post(
        self,
        board: str,
        fields: Mapping[str, bytes | None],
        lasts: float = math.inf,
        *,
        replace: bool = True,
    ) -> Reply[bool]:
        return self._run(partial(sql.post, board, fields, lasts, replace, self._now()))

    def read(self, board: str) -> Reply[dict[str, Field]]:
        return self._run(partial(sql.read, board, self._now()))

    def append(self, kind: str, body: str, deleting: Sequence[str] = ()) -> Reply[int]:
        reply = self._run(partial(sql.append, self.worker, kind, body, deleting))
        file = self.file
        return reply.then(lambda position: file.ring(BELL) if position else file.ring(ALARM, BELL))

    def records(self, after: int) -> Reply[list[Record]]:
        return self._run(partial(sql.records, after))

    async def heard(self, appended: Reply[int], parker: Parker) -> bool:
        return await appended.result(parker) is not None and self.reaches_others

    def behind(self) -> bool:
        return self._words[BELL] != self._bell

    def catch_up(self) -> None:
        if self._words[BELL] == self._bell:
            return
        with self._following:
            file = self.file
            bell, alarm = file.words[BELL], file.words[ALARM]
            if self._closed or bell == self._bell:
                return
            deaf = not self._follow(alarm)
            if deaf != self.deaf:
                self.deaf = deaf
                self.on_gap()
            self._bell = -1 if deaf else bell

    def _follow(self, alarm: int) -> bool:
        """Take in the new records. Reading needs no lock, so this does not wait behind writes."""
        if alarm != self._alarm:
            if (newest := self._attempt(sql.newest)[1]) is None:
                return False
            self.position, self._alarm = newest, alarm
            self.on_gap()
            for step in list(self.upkeep):
                step()
        while (page := self._attempt(partial(sql.records, self.position))[1]) is not None:
            self._receive(page)
            if len(page) < PAGE:
                return True
        return False

    def _now(self) -> float:
        return self._clock() + self.offset

    def _take_slot(self, lease: str, holder: str, slots: int) -> list[str]:
        if (lease, holder) in self._slots:
            return [holder]
        paths = [folder() / f"{lease}{f'-{slot}' if slot else ''}.lock" for slot in range(slots)]
        for path in paths:
            if (slot := try_lock(path)) is not None:
                slot.truncate(0)
                slot.write(holder.encode())
                self._slots[lease, holder] = slot
                return [holder]
        return [path.read_text(errors="replace") for path in paths]

    def _attempt(self, work: Callable[[Connection], T]) -> tuple[bool, T | None]:
        """Return whether the file was locked, and the result, which is None after any failure."""
        file = self.file
        with using:
            try:
                if self._closed:
                    return False, None
                changes = (connection := file.connection()).total_changes
                result = work(connection)
                self._stuck &= connection.total_changes == changes
                return False, result
            except (sqlite3.Error, OSError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                locked = isinstance(error, BlockingIOError) or code == sqlite3.SQLITE_BUSY
                if not locked:
                    file.failed(error)
                return locked, None

    def _run(self, work: Callable[[Connection], T]) -> Reply[T]:
        reply = Reply[T]()
        with using:
            locked, result = (True, None) if self._waiting else self._attempt(work)
            if locked and not self._stuck:
                with contextlib.suppress(RuntimeError):  # No thread can be started.
                    if not self._waiting:
                        # It is no daemon, so that a script's last write is not lost at its exit.
                        threading.Thread(
                            target=self._retry, name="dbguard-store", daemon=False
                        ).start()
                    self._waiting.append((work, reply, self._clock() + LOCKED_WITHIN))
                    return reply
        reply.end(result)
        return reply

    def _retry(self) -> None:
        """Run what has found the file locked, and what has queued behind that."""
        parker, more = ThreadParker(), True
        while more:
            with using:
                work, reply, deadline = self._waiting[0]
                locked, result = self._attempt(work)
                self._stuck |= locked and self._clock() >= deadline
                if ended := self._stuck or not locked:
                    self._waiting.popleft()
                more = bool(self._waiting)
            if ended:
                reply.end(result)
            else:
                run_blocking(parker.park(RETRY_AFTER))
