"""What a pool can give."""

import math

from sqlalchemy.pool import AssertionPool, Pool, QueuePool, SingletonThreadPool, StaticPool

DEFAULT_TIMEOUT = 30.0


def can_run_out(pool: Pool) -> bool:
    """False for pools that hand the same connection to overlapping callers, or allow none."""
    return not isinstance(pool, StaticPool | SingletonThreadPool | AssertionPool)


def bound(pool: Pool) -> int | None:
    """The most connections that the pool will have open, if it has such a bound."""
    # SQLAlchemy offers no public way to read `max_overflow`.
    if isinstance(pool, QueuePool) and pool._max_overflow >= 0:
        return pool.size() + pool._max_overflow
    return None


def idle(pool: Pool) -> int:
    return pool.checkedin() if isinstance(pool, QueuePool) else 0


def top_up(pool: Pool, keep: int, most: int) -> None:
    """Open one more connection, up to `most`, if taking one would leave under `keep` idle."""
    if not isinstance(pool, QueuePool) or not 0 < pool.checkedin() <= min(keep, pool.size() // 2):
        return
    # No public method opens a connection while others are idle.
    if pool.size() + pool.overflow() < most and pool._inc_overflow():
        try:
            record = pool._create_connection()
        except BaseException:
            pool._dec_overflow()
            raise
        pool._do_return_conn(record)


def timeout(pool: Pool) -> float:
    if not isinstance(pool, QueuePool):
        return DEFAULT_TIMEOUT
    seconds: float | None = pool.timeout()
    return math.inf if seconds is None else seconds
