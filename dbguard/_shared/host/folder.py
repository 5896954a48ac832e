"""dbguard's folder on this host, and locks on its files. Nothing here waits for a lock."""

import getpass
import os
import stat
import tempfile
from pathlib import Path
from typing import IO

import portalocker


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


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """Lock `path` until the result is closed or the process ends. None if another has it."""
    file = path.open("ab", buffering=0)
    kind = portalocker.LOCK_SH if shared else portalocker.LOCK_EX
    try:
        portalocker.lock(file, kind | portalocker.LOCK_NB)
    except portalocker.LockException:
        file.close()
        return None
    return file


def unlock(file: IO[bytes]) -> None:
    with file:
        portalocker.unlock(file)  # Closing would leave the lock to any child that was forked.


def boot() -> str:
    """Text that changes when the host restarts. Empty on a system that has none."""
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
