"""Keeps a worker thread that waits for another caller's load from starving the thread pool."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from anyio import from_thread, to_thread

from dbguard._core.errors import Overloaded

MOST_EXTRA = 1000
"""The most threads that are added to the pool, except for essential work."""

_extra: set[object] = set()


@contextlib.contextmanager
def replaced(lane: str, *, essential: bool) -> Iterator[None]:
    """Widen the pool by one thread for as long as the calling worker thread waits.

    The door keeps other waiting out of threads, but it cannot know which key a request wants.
    """
    if len(_extra) >= MOST_EXTRA and not essential:
        raise Overloaded(f"{lane} cannot wait: {MOST_EXTRA} threads already do.", "full")
    try:
        narrow = from_thread.run_sync(_widen)
    except RuntimeError:  # Not a thread of that pool, or its loop has ended.
        narrow = None
    try:
        yield
    finally:
        if narrow is not None:
            narrow()


def _widen() -> Callable[[], None]:
    loop = asyncio.get_running_loop()
    limiter = to_thread.current_default_thread_limiter()
    limiter.total_tokens += 1
    _extra.add(token := object())

    def shrink() -> None:
        limiter.total_tokens = max(1, limiter.total_tokens - 1)

    def narrow() -> None:
        _extra.discard(token)
        with contextlib.suppress(RuntimeError):  # The loop has ended, and the pool with it.
            loop.call_soon_threadsafe(shrink)

    return narrow
