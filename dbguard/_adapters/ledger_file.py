"""The ledger of the processes of one host, when there is no Redis."""

import contextlib
import os
import time
from functools import cache
from pathlib import Path

import portalocker
from pydantic import TypeAdapter, ValidationError

from dbguard._core.ledger import Ask, Ledger, Reply
from dbguard._shared.host.folder import folder

LOCKED_WITHIN = 0.1
"""Seconds to wait for the lock. A process that holds it for longer has probably been suspended."""


@cache
def _ledgers() -> TypeAdapter[tuple[float, Ledger]]:
    return TypeAdapter(tuple[float, Ledger])


class FileLedger:
    """Implements `SharedLedger`. Within one boot, the monotonic clock is common to all."""

    def __init__(self, identity: str) -> None:
        self._path: Path | None = None
        with contextlib.suppress(OSError):
            self._path = folder() / f"{identity}.ledger"
        self._news = f"{self._path}-news"

    def news(self) -> object:
        try:
            return os.stat(self._news).st_mtime_ns
        except OSError:
            return None

    def exchange(self, worker: str, ask: Ask) -> Reply | None:
        if self._path is None:
            return None
        lock = portalocker.Lock(self._path, "ab+", LOCKED_WITHIN, check_interval=0.001)
        with contextlib.suppress(OSError, portalocker.LockException), lock as file:
            file.seek(0)
            now, ledger = time.monotonic(), Ledger()
            with contextlib.suppress(ValidationError):
                written, stored = _ledgers().validate_json(file.read())
                if written <= now:  # Otherwise it was written before a reboot.
                    ledger = stored
            news, reply = ledger.news, ledger.exchange(worker, ask, now)
            file.truncate(0)
            file.write(_ledgers().dump_json((now, ledger)))
            file.flush()
            if ledger.news != news:
                Path(self._news).touch()
                os.utime(self._news, ns=(time.time_ns(),) * 2)
            return reply
        return None
