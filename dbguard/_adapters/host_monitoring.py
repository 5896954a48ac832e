"""Snapshots and incidents among the processes of one host, when there is no Redis."""

import contextlib
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import IO

from dbguard._adapters.files import exclusive, folder, try_lock

ANSWERED_WITHIN = 1.0
"""Seconds after which a worker is left out, so that a stuck one does not hold up the page."""
POLL = 0.02
"""Seconds between checks for the answers."""


def _folder(identity: Callable[[], str], suffix: str) -> Path:
    (path := folder() / f"{identity()}.{suffix}").mkdir(0o700, exist_ok=True)
    return path


def _replace(path: Path, text: bytes) -> None:
    """Write a file atomically, so that no reader finds half of it."""
    (new := path.with_suffix(f".{secrets.token_hex(4)}")).write_bytes(text)
    new.replace(path)


class FileArchive:
    """Implements `Archive`."""

    def __init__(self, identity: Callable[[], str]) -> None:
        self._identity = cache(identity)

    def read(self) -> dict[str, bytes] | None:
        with contextlib.suppress(OSError):
            files = _folder(self._identity, "incidents").glob("*.json")
            return {path.stem: path.read_bytes() for path in files}
        return None

    def write(self, changes: Mapping[str, bytes]) -> bool:
        with contextlib.suppress(OSError):
            for key, text in changes.items():
                path = _folder(self._identity, "incidents") / f"{key}.json"
                if text:
                    _replace(path, text)
                else:
                    path.unlink(missing_ok=True)
            return True
        return False


class FileReports:
    """Implements `Reports`.

    A worker is alive while it holds the lock of its own file. The asker touches the file `asked`,
    and each worker that sees its time change writes a snapshot.
    """

    def __init__(self, identity: Callable[[], str], own: Callable[[], bytes]) -> None:
        self._identity, self._own = cache(identity), own
        self._alive: IO[bytes] | None = None
        self.after_fork()

    def after_fork(self) -> None:
        self._name, self._answered = secrets.token_hex(8), 0
        self.close()

    def close(self) -> None:
        alive, self._alive = self._alive, None
        if alive is not None:
            alive.close()

    def answer(self) -> None:
        with contextlib.suppress(OSError):
            if self._alive is None:
                self._join()
            if (asked := (self._folder / "asked").stat().st_mtime_ns) != self._answered:
                self._answered = asked
                _replace(self._folder / f"{self._name}.json", self._own())

    def of_others(self) -> tuple[list[bytes], int]:
        try:
            others = [path.with_suffix(".json") for path in self._others()]
            (question := _folder(self._identity, "workers") / "asked").touch()
            asked = question.stat().st_mtime_ns
        except OSError:
            return [], 1
        reports: dict[Path, bytes] = {}
        ends = time.monotonic() + ANSWERED_WITHIN
        while len(reports) < len(others) and time.monotonic() < ends:
            threading.Event().wait(POLL)
            for path in others:
                with contextlib.suppress(OSError):
                    if path not in reports and path.stat().st_mtime_ns >= asked:
                        reports[path] = path.read_bytes()
        return list(reports.values()), len(others) + 1

    def _join(self) -> None:
        self._others()
        self._folder = _folder(self._identity, "workers")
        with exclusive(self._folder / "listing"):
            self._alive = try_lock(self._folder / f"{self._name}.alive")
        if self._alive is not None:
            weakref.finalize(self, self._alive.close)

    def _others(self) -> list[Path]:
        """List the other living workers, and remove the files of those that have ended."""
        workers, found = _folder(self._identity, "workers"), []
        with exclusive(workers / "listing"):
            for path in workers.glob("*.alive"):
                if (lock := try_lock(path)) is not None:
                    lock.close()
                    path.with_suffix(".json").unlink(missing_ok=True)
                    path.unlink()
                elif path.stem != self._name:
                    found.append(path)
        return found
