"""For the tests of apps that use dbguard."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from dbguard._core import settings
from dbguard._core.context import current
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.settings import Duration
from dbguard._guard import Guard

__all__ = ["advance", "degraded", "exhausted", "reset"]

_SETTLES_WITHIN = 15.0
"""Seconds after which no recent refusal, load or failure affects a decision any more."""


@contextlib.contextmanager
def degraded(guard: Guard, *patterns: str) -> Iterator[None]:
    """Have these routes answer without the app: from the cache, else the fallback, else 503."""
    controls = guard._components.controls
    with contextlib.ExitStack() as restoring:
        for pattern in patterns:
            name = controls.to_degrade(pattern, None, controls.lanes.named_tiers())
            controls.impose_here(name)
            restoring.callback(controls.impose_here, name, "")
        yield


@contextlib.contextmanager
def exhausted(guard: Guard) -> Iterator[None]:
    """Refuse connections as a full pool would, but at once, and with any kind of pool.

    Critical routes, requests that have committed, jobs and the test's own queries get theirs. An
    unsafe request is refused before its handler starts.
    """

    def refusing(connect: Any) -> Any:
        request = current.get()
        if request and request.refusable and request.lane.sheddable and not request.patient:
            refusal = Overloaded(f"{request.lane.name} found the pool exhausted.", "timeout")
            request.fail(copy_of(refusal))
            raise refusal
        return connect()

    flags = guard._components.flags
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, flags, "exhausted", flags.exhausted)
        flags.exhausted = True
        guard._components.engines.install()
        for engine in filter(None, (each.engine() for each in guard._components.engines.all())):
            pool, connect = engine.pool, engine.pool.connect
            undo.callback(vars(pool).update, connect=connect)
            vars(pool).update(connect=partial(refusing, connect))
        yield


def advance(guard: Guard, seconds: Duration) -> None:
    """Move the guard's time on, so that entries expire, breakers probe and jobs fall due."""
    by = settings.seconds("seconds", seconds, zero=True)
    guard._components.time.ahead += by


def reset(guard: Guard) -> None:
    """Forget entries, breakers, limits, controls, incidents and past runs, in Redis too."""
    components = guard._components
    components.controls.forget()
    for job in components.job_runner.jobs.values():
        job.lease.forget()
        job.counts.clear()
    components.store.clear()
    components.cache.memory.clear()
    advance(guard, _SETTLES_WITHIN)
    for hooks in components.engines.all():
        hooks.forget()
    components.monitor.observer.forget()
