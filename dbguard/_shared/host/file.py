"""The SQLite file of a host's workers, and the few mapped words by which they signal each other."""

import contextlib
import math
import mmap
import os
import random
import sqlite3
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from dbguard._core.log import LogOnce
from dbguard._shared.host import former
from dbguard._shared.host.folder import boot, folder, try_lock, unlock
from dbguard._shared.store import RECORDS_KEPT

BELL, ALARM, _BOOT, _OFFSET, _RUN = range(5)
"""The mapped words. The bell changes with each record, and the alarm when a record is lost."""
_WORDS = 40
"""Bytes."""

# Each write is a single statement, so no worker holds the file's lock while it runs Python.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS items (key TEXT PRIMARY KEY, expires, part, rank, value);
CREATE TABLE IF NOT EXISTS fields (board, name, expires, value, PRIMARY KEY (board, name));
CREATE TABLE IF NOT EXISTS records (position INTEGER PRIMARY KEY, worker, kind, body, deleting);
CREATE TRIGGER IF NOT EXISTS appended AFTER INSERT ON records BEGIN
    DELETE FROM items WHERE key IN (SELECT value FROM json_each(NEW.deleting));
    DELETE FROM records WHERE position <= NEW.position - {RECORDS_KEPT};
END;
"""

using = threading.RLock()
"""Held while a connection is in use. No statement waits for the file, so that is never long."""
_files: "weakref.WeakSet[File]" = weakref.WeakSet()
_random = random.SystemRandom()


class File:
    """Opens when it is first used. Where the folder cannot be used, it is in memory instead."""

    def __init__(self, name: str, former_names: Callable[[], list[str]]) -> None:
        self.name, self._former_names = name, former_names
        self.words: list[int] | memoryview = [0] * 5
        self.alone = False
        """No other process was using the file when this one opened it."""
        self.path: Path | None = None
        self._connection: sqlite3.Connection | None = None
        self._alive: IO[bytes] | None = None
        self._alarm = 0
        self._log = LogOnce("This worker")
        try:
            self._map(folder() / f"{name}.sqlite")
        except OSError as error:
            self._log.problem(
                f"it shares no invalidation or control with others. Set DBGUARD_JOB_DIR. {error}"
            )
        self.offset = self._offset()
        _files.add(self)

    def connection(self) -> sqlite3.Connection:
        """Raises `BlockingIOError` or SQLite's own error while another process is in the way."""
        if self._alarm != self.words[ALARM]:  # The file may have been replaced.
            self._alarm = self.words[ALARM]
            self.disconnect()
        if self._connection is None:
            if self.path is not None and not self.path.exists():
                self.path.touch(0o660)  # It may hold the app's data, so not everybody may read it.
            new = sqlite3.connect(
                self.path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False
            )
            try:
                new.executescript(_SCHEMA)
                if self.path is not None:
                    self._begin_run(self.path, new)
            except BaseException:
                new.close()
                raise
            self._connection = new
        return self._connection

    def ring(self, *words: int) -> None:
        for word in words:
            self.words[word] = _random.getrandbits(62)

    def failed(self, error: Exception) -> None:
        self._log.problem("its shared store failed", error)
        damaged = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        if self.path is not None and getattr(error, "sqlite_errorcode", 0) & 0xFF in damaged:
            self.disconnect()
            for suffix in ("", "-wal", "-shm"):
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.path}{suffix}")
            self.ring(ALARM, BELL)

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        self.disconnect()
        if self._alive is not None:
            self._alive.close()

    def __del__(self) -> None:
        self.close()

    def _map(self, path: Path) -> None:
        with path.with_suffix(".signals").open("a+b") as file:
            file.truncate(_WORDS)
            words = memoryview(mmap.mmap(file.fileno(), _WORDS)).cast("q")
        if path.exists() and not os.access(path, os.R_OK | os.W_OK):
            raise PermissionError(f"{path} belongs to another user")
        self.words, self.path = words, path

    def _offset(self) -> float:
        """Within one boot the monotonic clock is common to all, and nobody can step it."""
        offset, this_boot = time.time() - time.monotonic(), zlib.crc32(boot().encode())
        if not this_boot:
            return offset
        if self.words[_BOOT] != this_boot:
            self.words[_OFFSET], self.words[_BOOT] = round(offset * 1e6), this_boot
        return self.words[_OFFSET] / 1e6

    def _join(self, path: Path) -> None:
        """Each process holds a shared lock for as long as it lives.

        Whoever can take that lock exclusively is therefore alone, and gives the run a new number.
        """
        if (first := try_lock(path)) is not None:
            self.words[_RUN], self.alone = _random.randrange(1, 1 << 31), True
            unlock(first)
        self._alive = try_lock(path, shared=True)
        if self._alive is None:
            raise BlockingIOError

    def _begin_run(self, path: Path, connection: sqlite3.Connection) -> None:
        """End the last run's controls, or fill a new file. Several workers may do so at once."""
        if self._alive is None:
            self._join(path.with_suffix(".alive"))
        run, last = self.words[_RUN], connection.execute("PRAGMA user_version").fetchall()[0][0]
        if last == run:
            return
        connection.execute(
            "DELETE FROM fields WHERE board = 'controls' "
            "AND (SELECT user_version FROM pragma_user_version) NOT IN (0, ?)",
            (run,),
        )
        for board, name, value in () if last else former.fields(path.parent, self._former_names()):
            row = (board, name, math.inf, value)
            connection.execute("INSERT OR IGNORE INTO fields VALUES (?, ?, ?, ?)", row)
        connection.execute(f"PRAGMA user_version = {run}")


def _before_fork() -> None:
    """SQLite's locks do not survive a fork, so no connection may be open during one."""
    using.acquire()
    for file in list(_files):
        file.disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=using.release, after_in_child=using.release
    )
