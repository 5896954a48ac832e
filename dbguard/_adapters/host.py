"""Invalidations and controls among the processes of one host, when there is no Redis."""

import contextlib
import json
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import IO

import portalocker

from dbguard._adapters.files import exclusive, folder, try_lock
from dbguard._cache.cache import Cache
from dbguard._core.log import LogOnce
from dbguard._core.waiting import Parker

SLOTS = 16_384
"""Tags in the ring. A process that falls further behind distrusts all its tagged entries."""
_TAG, _HEAD = 16, 16
"""The sizes in bytes of a tag, and of the two counters at the head of the file."""
_TAGS, _CONTROLS = 0, 1
"""The positions of the counters: one of the tags ever written, one of changes to the controls."""


class _Receipt:
    def __init__(self, shared: bool) -> None:
        self._shared = shared

    async def wait(self, parker: Parker) -> bool:
        return self._shared


class Host:
    """Implements `SharedControls`, and gives `Invalidations` its receipts.

    The latest tags are in a ring in a mapped file. Each process compares its counter before it
    serves a tagged entry, so an invalidation is in force everywhere once it is written.
    """

    on_change: Callable[[dict[str, str]], None]

    def __init__(self, identity: Callable[[], str], cache: Cache, first: dict[str, str]) -> None:
        """`first` has the values to store with the controls if no other process is running."""
        self._first = first
        self._identity, self._store, self._clock = identity, cache.store, cache.clock
        self._store.behind, self._store.catch_up = self._behind, self._catch_up
        self._counters: list[int] | memoryview = [0, 0]
        self._seen = [-1, -1]
        self._ring: mmap.mmap | None = None
        self._alive: IO[bytes] | None = None
        self._own: dict[str, str] = {}
        self._tried = False
        self.alone = False
        """No other process was using the file when this one opened it."""
        self.after_fork()

    def after_fork(self) -> None:
        self._lock, self._inside = threading.RLock(), False

    def close(self) -> None:
        with self._lock:
            self._counters, self._ring, self._tried = self._seen, None, True
            if self._alive is not None:
                self._alive.close()

    def publish(self, tags: tuple[str, ...]) -> _Receipt:
        with self._locked() as ring:
            self._catch_up()
            for tag in tags if ring is not None else ():
                at = _HEAD + self._counters[_TAGS] % SLOTS * _TAG
                ring[at : at + _TAG] = bytes.fromhex(tag)  # type: ignore[index]
                self._counters[_TAGS] = self._seen[_TAGS] = self._counters[_TAGS] + 1
        return _Receipt(ring is not None)

    def refresh(self) -> None:
        if self._counters[_CONTROLS] != self._seen[_CONTROLS]:
            with self._locked() as ring:
                self._seen[_CONTROLS] = self._counters[_CONTROLS]
                if ring is not None:
                    with contextlib.suppress(OSError, ValueError):
                        self._own = json.loads(self._path.with_suffix(".controls").read_text())
                self.on_change(self._own)

    def change(self, name: str, value: str, *, wait: bool) -> bool:
        with self._locked():
            self.refresh()
            return self._set({n: v for n, v in (self._own | {name: value}).items() if v})

    def knows_job(self, name: str) -> bool:
        return False

    def knows_tag(self, hashed: str) -> bool:
        return False

    def forget(self) -> None:
        with self._locked():
            self._set(self._first)

    def _set(self, controls: dict[str, str]) -> bool:
        self._own = controls
        self.on_change(controls)
        if self._ring is not None:
            with contextlib.suppress(OSError):
                self._path.with_suffix(".controls").write_text(json.dumps(controls))
                self._counters[_CONTROLS] += 1
                return True
        return False

    def _behind(self) -> bool:
        return self._counters[_TAGS] != self._seen[_TAGS]

    def _catch_up(self) -> None:
        if not self._behind():
            return
        with self._locked() as ring:
            seen, count = self._seen[_TAGS], self._counters[_TAGS]
            if ring is not None and 0 <= count - seen <= SLOTS:
                places = (_HEAD + each % SLOTS * _TAG for each in range(seen, count))
                self._store.invalidate([ring[at : at + _TAG].hex() for at in places], self._clock())
            elif ring is not None:
                self._store.distrust(self._clock())
            self._seen[_TAGS] = count

    @contextlib.contextmanager
    def _locked(self) -> Iterator[mmap.mmap | None]:
        """Lock out other threads and processes, and yield the ring, or None without a file."""
        with self._lock, contextlib.ExitStack() as locks:
            if not self._tried:
                self._tried = True
                try:
                    self._open()
                except OSError as error:
                    LogOnce("This worker").problem(
                        "it shares no invalidation or control with the others. "
                        f"Set DBGUARD_JOB_DIR. {error}"
                    )
            if self._ring is not None and not self._inside:
                with contextlib.suppress(OSError):
                    locks.enter_context(exclusive(self._path.with_suffix(".writing")))
                self._inside = True
                locks.callback(setattr, self, "_inside", False)
            yield self._ring

    def _open(self) -> None:
        """Map the ring. Each process holds a shared lock on its file for as long as it lives.

        Whoever can lock it exclusively is therefore alone, and clears the controls of the last run.
        """
        self._path = folder() / f"{self._identity()}.ring"
        with exclusive(self._path.with_suffix(".writing")):
            if (first := try_lock(self._path)) is not None:
                self.alone = True
                with first:
                    first.truncate(_HEAD + SLOTS * _TAG)
                    self._path.with_suffix(".controls").write_text(json.dumps(self._first))
                    portalocker.unlock(first)
            self._alive = self._path.open("r+b")
            weakref.finalize(self, self._alive.close)
            portalocker.lock(self._alive, portalocker.LOCK_SH)
            with self._path.open("r+b") as file:  # A map of `_alive` would keep its lock held.
                self._ring = mmap.mmap(file.fileno(), _HEAD + SLOTS * _TAG)
        self._counters = memoryview(self._ring)[:_HEAD].cast("Q")
        self._seen[_TAGS] = self._counters[_TAGS]
