"""Reads a pool's size and timeout, and closes its idle connections."""

import contextlib
import math

from sqlalchemy.pool import AssertionPool, Pool, QueuePool, SingletonThreadPool, StaticPool

from dbguard._database import private

DEFAULT_TIMEOUT = 30.0
"""Seconds to wait where a pool has no timeout setting. It is `QueuePool`'s default."""


def can_run_out(pool: Pool) -> bool:
    """False for pools that hand the same connection to overlapping callers, or allow none."""
    return not isinstance(pool, StaticPool | SingletonThreadPool | AssertionPool)


def bound(pool: Pool) -> int | None:
    """The most connections that the pool will have open, if it has such a bound."""
    if isinstance(pool, QueuePool) and private.max_overflow(pool) >= 0:
        return pool.size() + private.max_overflow(pool)
    return None


def close_idle(pool: Pool) -> None:
    """Unlike `dispose`, this leaves the pool's count of the connections in use as it is."""
    with contextlib.ExitStack() as taken, contextlib.suppress(Exception):  # Until it is empty.
        while True:
            entry = private.take_idle(pool)
            taken.callback(getattr(pool, private.RETURN), entry)
            entry.close()


def timeout(pool: Pool) -> float:
    if not isinstance(pool, QueuePool):
        return DEFAULT_TIMEOUT
    seconds: float | None = pool.timeout()
    return math.inf if seconds is None else seconds
