"""A guard's jobs, and the loop that starts those with a period."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from dbguard._core import functions
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import LogOnce
from dbguard._core.route_state import RouteState
from dbguard._core.settings import Per
from dbguard._core.waiting import TaskParker, run_blocking, spawn
from dbguard._jobs.job import Job
from dbguard._jobs.lease import Lease

LOOK_EVERY = 0.25
"""The most seconds between looks at the jobs, which bounds how late a pause stops a run."""
ENDS_WITHIN = 5.0
"""Seconds that a run gets to end at shutdown, well before a supervisor would kill the process."""


class JobRunner:
    def __init__(
        self,
        new_lease: Callable[[str], Lease],
        clock: Callable[[], float],
        flags: RuntimeFlags,
        per: Per | None,
        on_call: Callable[[], None],
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self._new_lease = new_lease
        self._clock = clock
        self._flags = flags
        self._per, self._on_call = per, on_call
        self._log = LogOnce("Jobs")

    def add(
        self,
        name: str,
        function: Callable[..., Any],
        every: float | None,
        route_state: RouteState,
        count: Callable[[str], None],
    ) -> Callable[..., Any]:
        _check(function, every)
        if name in self.jobs:
            raise ValueError(f"name {name!r} is taken by another job")
        lease = self._new_lease(name)
        job = self.jobs[name] = Job(
            name, function, every, route_state, lease, self._clock, self._flags, count, self._per
        )

        def call(*args: Any, **kwargs: Any) -> Any:
            self._on_call()
            return run_blocking(job.call(args, kwargs))

        async def acall(*args: Any, **kwargs: Any) -> Any:
            self._on_call()
            return await job.call(args, kwargs)

        return functools.wraps(function)(acall if job.is_async else call)

    def up_to_date(self) -> list[Job]:
        jobs = list(self.jobs.values())
        for job in jobs:
            job.lease.poll()
            job.keep_accounts()
        return jobs

    def figures(self) -> list[tuple[str, float | None, bool, float]]:
        """Each job's name and period, whether it is running, and the age of its last success."""
        jobs, now = self.up_to_date(), self._clock()
        return [
            (job.name, job.every, bool(job.run), now - (job.lease.succeeded_at or job.known_since))
            for job in jobs
        ]

    def after_fork(self) -> None:
        for job in self.jobs.values():
            job.after_fork()

    def without_lifespan(self) -> None:
        if names := [name for name, job in self.jobs.items() if job.every is not None]:
            self._log.problem(
                f"{', '.join(names)} will not run, since GuardMiddleware saw no lifespan event. "
                "Turn the server's lifespan on, and add the middleware to the outermost app"
            )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        ticking = spawn(self._tick())
        try:
            yield
        finally:
            ticking.cancel()
            ending = [job.stop("is shutting down") for job in list(self.jobs.values())]
            await asyncio.wait([ticking])
            await asyncio.gather(*(end.wait(TaskParker(), ENDS_WITHIN) for end in ending if end))

    async def _tick(self) -> None:
        while True:
            wait = LOOK_EVERY
            for job in list(self.jobs.values()):
                try:
                    wait = min(wait, job.tick())
                except Exception as error:  # No thread could be started, say.
                    self._log.problem(f"{job.name} could not be started", error)
            await asyncio.sleep(wait)


def _check(function: Callable[..., Any], every: float | None) -> None:
    if not callable(function):
        raise TypeError(f"job decorates a function, not a {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name}() is a generator, which cannot be a job")
    if every is not None and not functions.takes(function):
        raise TypeError(f"{name}() needs arguments, which every= cannot give it")
