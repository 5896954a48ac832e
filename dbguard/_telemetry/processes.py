"""Metrics under several workers. A scrape reaches only one of them, so each writes to files."""

import atexit
import contextlib
import itertools
import os
import threading
import time
import weakref
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.multiprocess import mark_process_dead

from dbguard._admission.counts import BUCKETS
from dbguard._core.lifecycle import no_fork
from dbguard._shared.host.folder import try_lock
from dbguard._telemetry.families import BOUNDS, FAMILIES, Rows

PUBLISH_EVERY = 0.25
"""Seconds between copies of this worker's counts to the files that a scrape reads."""
DROP_DEAD_EVERY = 4
"""Dead workers are looked for once in this many rounds of publishing."""
_THREAD = "dbguard-metrics"
_publishers = weakref.WeakSet[Any]()


def folder() -> str | None:
    return os.environ.get("PROMETHEUS_MULTIPROC_DIR")


class Files:
    """Passes the changes in a guard's rows to prometheus-client's metrics, which own the files."""

    def __init__(self, guard: str) -> None:
        self._guard, self._lock = guard, threading.Lock()
        self.written: dict[str, Rows] = {}

    def write(self, sources: dict[str, Rows], *, gauges: bool) -> None:
        with self._lock:
            for source, all_rows in sources.items():
                rows = {k: v for k, v in all_rows.items() if gauges or not _is_gauge(k)}
                before = self.written.pop(source, {})
                # The files cannot forget a series, so a gauge that has gone reads zero.
                for key, value in (dict.fromkeys(filter(_is_gauge, before), 0) | rows).items():
                    if value != before.get(key):
                        _change(
                            _metric(key[0]).labels(self._guard, *key[1:]), before.get(key), value
                        )
                if rows:
                    self.written[source] = rows


def _is_gauge(key: tuple[str, ...]) -> bool:
    return FAMILIES[key[0]][0].startswith("live")


@cache
def _metric(name: str) -> Any:
    kind, labels, about = FAMILIES[name]
    name, names = f"dbguard_{name}", ["guard", *labels.split()]
    if kind == "histogram":
        return Histogram(name, about, names, registry=None, buckets=BUCKETS)
    if kind == "counter":
        return Counter(name, about, names, registry=None)
    return Gauge(name, about, names, registry=None, multiprocess_mode=kind)  # type: ignore[arg-type]


def _change(series: Any, before: Any, value: Any) -> None:
    if isinstance(series, Gauge):
        series.set(value)
    elif isinstance(series, Counter):
        series.inc(max(0, value - (before or 0)))
    else:  # Only `observe` writes a histogram's files, so each bucket's mean is repeated.
        new = [a - b for a, b in zip(value, before or itertools.repeat(0), strict=False)]
        for count, seconds in zip(new, new[len(BOUNDS) :], strict=False):
            for _ in range(round(count)):
                series.observe(seconds / count)


def keep_publishing(metrics: object) -> None:
    if folder() is not None:
        _publishers.add(metrics)
        if not any(thread.name == _THREAD for thread in threading.enumerate()):
            threading.Thread(target=_run, name=_THREAD, daemon=True).start()
            atexit.register(_publish)


def _publish() -> None:
    # If a guard is added meanwhile, or the disk is full, the next round tries again.
    with no_fork, contextlib.suppress(RuntimeError, OSError):
        for metrics in list(_publishers):
            metrics.publish()


def _run() -> None:
    """Keep publishing. A lock shows that this worker lives, as a pid cannot across containers."""
    own, lock = Path(folder() or "", f"dbguard_{os.getpid()}.lock"), None
    for turn in itertools.count():
        if turn % DROP_DEAD_EVERY == 0:
            with no_fork, contextlib.suppress(OSError):
                if lock is None or not own.exists():
                    lock = try_lock(own)
                _drop_dead_workers(own)
        time.sleep(PUBLISH_EVERY)
        _publish()


def _drop_dead_workers(own: Path) -> None:
    """Drop the gauges of dead workers. Their counters stay."""
    for path in own.parent.glob("dbguard_*.lock"):
        if path != own and time.time() - path.stat().st_mtime > 1 and (lock := try_lock(path)):
            with lock:
                mark_process_dead(path.stem.removeprefix("dbguard_"), str(own.parent))  # type: ignore[no-untyped-call]
                path.unlink()
