"""Files by which the processes of one host agree."""

import contextlib
import functools
import getpass
import json
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import portalocker

from dbguard._core.log import LogOnce
from dbguard._core.waiting import Parker
from dbguard._jobs.lease import Verdict

FORMAT = 1
"""The version of a job's state file."""
_TIMES = ("period_began", "succeeded_at")


def try_lock(path: Path) -> IO[bytes] | None:
    """Lock `path` until the result is closed or the process ends. None if another has it."""
    file = path.open("ab")
    try:
        portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.LockException:
        file.close()
        return None
    return file


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the lock of `path`, waiting for it if need be. Nobody holds it for long."""
    with path.open("ab") as file:
        portalocker.lock(file, portalocker.LOCK_EX)
        try:
            yield
        finally:
            portalocker.unlock(file)


class FileLease:
    """Implements `Lease` for the processes of one user on one host."""

    lost = False

    def __init__(
        self, identity: Callable[[], str], former: str, label: str, clock: Callable[[], float]
    ) -> None:
        """`former` is the identity under which an earlier release may have kept the times."""
        self.holder = ""
        self._former = former
        self.period_began: float | None = None
        self.succeeded_at: float | None = None
        self._identity = functools.cache(identity)
        self._clock = clock
        self._log = LogOnce(label)
        self._lock: IO[bytes] | None = None
        self._seen = ""

    async def look(self, parker: Parker) -> bool:
        self.poll()
        return True

    def poll(self) -> None:
        if self._lock is None:
            self._read()

    async def take(self, parker: Parker, call: str) -> Verdict:
        try:
            with exclusive(self._path("taking")):
                self._lock = try_lock(path := self._path("lock"))
                if self._lock is not None:
                    path.write_text(call)
                self.holder = path.read_text()
        except OSError as error:
            self._log.problem(f"its lock cannot be made; set DBGUARD_JOB_DIR. {error}")
            return "away"
        self._read()
        return "busy" if self._lock is None else "taken"

    async def confirm(self, parker: Parker) -> None:
        """Do nothing, since a living process cannot lose a file lock."""

    def save(self) -> None:
        now = self._clock()
        ages = {name: now - at for name in _TIMES if (at := getattr(self, name)) is not None}
        state = {"format": FORMAT, "boot": _boot(), "monotonic": now, "time": time.time()}
        text = json.dumps({**state, "ages": ages})
        try:
            self._path("new").write_text(text)
            self._path("new").replace(self._path("json"))
            self._seen = text
        except OSError as error:
            self._log.problem("its state could not be saved", error)

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with lock:
                portalocker.unlock(lock)  # Closing would leave it to any child that the run forked.

    def forget(self) -> None:
        for path in (self._path("json"), self._path("json").with_stem(self._former)):
            path.unlink(missing_ok=True)
        self.period_began = self.succeeded_at = None

    def after_fork(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.close()

    def _read(self) -> None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            path = self._path("json")
            text = (path if path.exists() else path.with_stem(self._former)).read_text()
            if text == self._seen:
                return
            state, now = json.loads(text), self._clock()
            # Within one boot the monotonic clock is common to all, and nobody can step it.
            same_boot = state["boot"] and state["boot"] == _boot()
            since = now - state["monotonic"] if same_boot else time.time() - state["time"]
            for name in _TIMES:
                if (age := state["ages"].get(name)) is not None:
                    setattr(self, name, now - max(0.0, since) - age)
            self._seen = text

    def _path(self, suffix: str) -> Path:
        return folder() / f"{self._identity()}.{suffix}"


def folder() -> Path:
    """Return the folder that the workers share. Refuse a default one that another user has made."""
    if chosen := os.environ.get("DBGUARD_JOB_DIR", "").strip():
        (path := Path(chosen)).mkdir(parents=True, exist_ok=True)
        return path
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    (path := Path(tempfile.gettempdir(), f"dbguard-{user}")).mkdir(0o700, exist_ok=True)
    found = path.lstat()
    if isinstance(user, int) and not (stat.S_ISDIR(found.st_mode) and found.st_uid == user):
        raise PermissionError(f"{path} belongs to another user")
    return path


def _boot() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
