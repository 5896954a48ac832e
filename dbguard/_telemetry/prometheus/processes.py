"""Metrics under several workers, where a scrape reaches only one of them."""

import atexit
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from dbguard._core.lifecycle import no_fork
from dbguard._shared.host.folder import try_lock

PUBLISH_EVERY = 0.25
"""Seconds between copies of this worker's counts to the files that a scrape reads."""
DROP_DEAD_EVERY = 4
"""Dead workers are looked for once in this many rounds of publishing."""
_THREAD = "dbguard-metrics"


def folder() -> str | None:
    return os.environ.get("PROMETHEUS_MULTIPROC_DIR")


def keep_publishing(publish: Callable[[], None]) -> None:
    if not any(thread.name == _THREAD for thread in threading.enumerate()):
        threading.Thread(target=_run, args=(publish,), name=_THREAD, daemon=True).start()
        atexit.register(_once, publish)


def _once(publish: Callable[[], None]) -> None:
    # If a guard is added or removed during the iteration, the next round publishes it.
    with no_fork, contextlib.suppress(RuntimeError):
        publish()


def _run(publish: Callable[[], None]) -> None:
    """Keep publishing. A lock shows that this worker lives, as a pid cannot across containers."""
    own, lock = Path(folder() or "", f"dbguard_{os.getpid()}.lock"), None
    for turn in itertools.count():
        if turn % DROP_DEAD_EVERY == 0:
            with no_fork, contextlib.suppress(OSError):
                if lock is None or not own.exists():
                    lock = try_lock(own)
                _drop_dead_workers(own)
        time.sleep(PUBLISH_EVERY)
        _once(publish)


def _drop_dead_workers(own: Path) -> None:
    """Drop the gauges of dead workers. Their counters stay."""
    for path in own.parent.glob("dbguard_*.lock"):
        if path != own and time.time() - path.stat().st_mtime > 1 and (lock := try_lock(path)):
            with lock:
                mark_process_dead(path.stem.removeprefix("dbguard_"), str(own.parent))  # type: ignore[no-untyped-call]
                path.unlink()
