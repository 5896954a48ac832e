"""What the kernel knows of a thread's wait for a processor. Only Linux tells."""

import os
import threading
from pathlib import Path

from dbguard._core.context import Computation

_SCHEDULED = Path("/proc/thread-self/schedstat")
_last = threading.local()


def computation(seconds: float) -> Computation | None:
    """For the running thread, which has just computed for so long."""
    try:
        ran, queued = map(int, _SCHEDULED.read_text().split()[:2])
        cores = len(os.sched_getaffinity(0))
    except (OSError, ValueError, AttributeError):
        return None
    (ran_before, queued_before), _last.reading = getattr(_last, "reading", (0, 0)), (ran, queued)
    if ran <= ran_before:
        return None
    return Computation(seconds, seconds * (queued - queued_before) / (ran - ran_before), cores)
