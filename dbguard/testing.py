"""For the tests of apps that use dbguard."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from dbguard import _settings
from dbguard._admission.work import current
from dbguard._errors import Overloaded, copy_of
from dbguard._guard import Guard
from dbguard._settings import Duration

__all__ = ["advance", "degraded", "exhausted", "reset"]

_SETTLES_WITHIN = 15.0


@contextlib.contextmanager
def degraded(guard: Guard, *patterns: str) -> Iterator[None]:
    """Have these routes answer without the app: from the cache, else the fallback, else 503."""
    with contextlib.ExitStack() as restoring:
        for pattern in patterns:
            guard.controls.degrade(pattern)
            restoring.callback(guard.controls.restore, pattern)
        yield


@contextlib.contextmanager
def exhausted(guard: Guard) -> Iterator[None]:
    """Refuse connections as a full pool would, but at once, and with any kind of pool.

    Critical routes, requests that have committed, jobs and the test's own queries get theirs.
    """

    def refusing(connect: Any) -> Any:
        work = current.get()
        entrance = None if work is None else work.entrance
        if work is not None and entrance and entrance.lane.sheddable and not work.committed:
            work.failure = Overloaded(f"{entrance.lane.name} found the pool exhausted.", "timeout")
            raise copy_of(work.failure)
        return connect()

    with contextlib.ExitStack() as undo:
        for hooks in guard._parts.engines.all():
            pool, connect = hooks.pool, hooks.pool.connect
            undo.callback(vars(pool).update, connect=connect)
            vars(pool).update(connect=partial(refusing, connect))
        yield


def advance(guard: Guard, seconds: Duration) -> None:
    """Move the guard's time on, so that entries expire, breakers probe and jobs fall due."""
    by = _settings.seconds("seconds", seconds, zero=True)
    clock: Any = guard._parts.clock
    true, (ahead, *_) = (clock.args[0], clock.args[1:]) if clock.args else (clock.func, (0.0,))
    clock.__setstate__((_ahead, (true, ahead + by), None, None))
    if (shared := guard._parts.shared) is not None:
        shared.age(by)


def reset(guard: Guard) -> None:
    """Forget entries, breakers, limits, controls, incidents and past runs, in Redis too."""
    parts = guard._parts
    parts.controls._forget()
    for job in parts.scheduling.jobs.values():
        job.lease.forget()
        job.counts.clear()
    if parts.shared is not None:
        parts.shared.forget_entries()
    parts.cache.store.clear()
    advance(guard, _SETTLES_WITHIN)
    for hooks in parts.engines.all():
        hooks.admission.after_fork()
        hooks.statements.ledger.clear()
    parts.observer.forget()


def _ahead(clock: Any, seconds: float) -> Any:
    return clock() + seconds
