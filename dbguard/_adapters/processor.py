"""Reads how long a thread has waited for a processor. Only Linux reports this."""

import os
import threading
from pathlib import Path

from dbguard._core.context import Computation

_SCHEDULED = Path("/proc/thread-self/schedstat")
_last = threading.local()


def computation(seconds: float) -> Computation | None:
    """Estimate how long this thread waited for a core while it computed for `seconds`."""
    try:
        ran, queued = map(int, _SCHEDULED.read_text().split()[:2])
        cores = len(os.sched_getaffinity(0))
    except (OSError, ValueError, AttributeError):
        return None
    (ran_before, queued_before), _last.reading = getattr(_last, "reading", (0, 0)), (ran, queued)
    if ran <= ran_before:
        return None
    return Computation(seconds, seconds * (queued - queued_before) / (ran - ran_before), cores)
