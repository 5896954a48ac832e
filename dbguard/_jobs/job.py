"""One job: its runs, and the periods that they belong to."""

import asyncio
import contextvars
import inspect
import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from dbguard._core.context import RequestContext, RouteState, current
from dbguard._core.errors import Overloaded
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import logger, trace_of
from dbguard._core.tasks import cancelled, current_task
from dbguard._core.waiting import Parker, Signal, TaskParker, ThreadParker, spawn, spawn_thread
from dbguard._jobs.lease import Lease

RETRY_AFTER = 1.0
PUNCTUAL = 1.0
"""A run that starts no later than this keeps the schedule's rhythm. A later one starts another."""
RELEASED_WITHIN = 1.0


class JobRun:
    """Implements `Run`."""

    def __init__(self, job: "Job", began: float) -> None:
        self.began = began
        self.overran = False
        self.stopped = ""
        """Why it gets no further connections."""
        self.over = False
        self._job = job

    def check_connection(self) -> None:
        if not (self.over or self.stopped):
            if self._job.paused:
                self.stopped = "is paused"
            elif self._job.lease.lost:
                self.stopped = "has lost its lease"
        if self.stopped:
            raise Overloaded(f"{self._job.route_state.lane.name} {self.stopped}.", "stopped")

    def check_statement(self) -> None:
        if self._job.paused and not self.over:
            self.check_connection()


class Job:
    """The holder of the lease accounts for the periods that pass during its run. So each is
    counted once in the fleet, and none is made up for afterwards."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        every: float | None,
        route_state: RouteState,
        lease: Lease,
        clock: Callable[[], float],
        flags: RuntimeFlags,
        count: Callable[[str], None],
    ) -> None:
        self.name = name
        self.every = every
        self.route_state = route_state
        self.lease = lease
        self.run: JobRun | None = None
        self.counts: Counter[str] = Counter()
        self.known_since = clock()
        self.is_async = inspect.iscoroutinefunction(function)
        self._function = function
        self._clock = clock
        self._flags = flags
        self._count = count
        self._skipped_at = self._retry_at = -math.inf
        self.after_fork()

    @property
    def paused(self) -> bool:
        return self.name in self._flags.paused

    def after_fork(self) -> None:
        self.run = None
        self._task: asyncio.Task[None] | None = None
        self._attempt: Signal | None = None
        self._alone = threading.Lock()
        self._accounting = threading.Lock()
        self.lease.after_fork()

    async def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, due: bool = False
    ) -> Any:
        """Run now, or return None. With `due`, only if a period has passed."""
        parker = self._parker()
        if not self._alone.acquire(blocking=False):
            return self._skip("busy", due)
        try:
            try:
                verdict = await self.lease.take(parker)
                if verdict != "taken" or self.paused:
                    return self._skip("paused" if verdict == "taken" else verdict, due)
                if due and not self._begin_period():
                    return None
                return await self._run(args, kwargs)
            finally:
                released = self.lease.release()
                if released is not None and not _cancelling():
                    await released.wait(parker, RELEASED_WITHIN)  # The process may exit next.
        finally:
            self._alone.release()

    def tick(self) -> float:
        """Start a run if one is due, and return the seconds until the next look."""
        self.keep_accounts()
        if self.paused and self.run is not None and self._task is not None:
            self.stop("is paused")
        if self.every is None or (self._attempt is not None and not self._attempt.is_set):
            return math.inf
        wait = max(self.due_in(), self._retry_at - self._clock())
        if wait > 0:
            return wait
        self._retry_at = self._clock() + min(RETRY_AFTER, self.every / 4)
        self._attempt = ended = Signal()
        if self.is_async:
            self._task = spawn(self._try_due(ended))
            self._task.add_done_callback(lambda _: ended.set())
        else:
            spawn_thread(self._try_due(ended), "dbguard-job", contextvars.Context())
        return min(RETRY_AFTER, self.every / 4)

    def stop(self, why: str) -> Signal | None:
        """End the scheduled run, if there is one. A thread cannot be made to, only starved."""
        if self._attempt is None or self._attempt.is_set:
            return None
        if self.run is not None:
            self.run.stopped = why
        if self._task is not None:
            self._task.cancel()
            self._task = None
        return self._attempt

    def due_in(self) -> float:
        began = self.lease.period_began
        return 0.0 if began is None or self.every is None else began + self.every - self._clock()

    def keep_accounts(self) -> None:
        with self._accounting:
            run, every, now = self.run, self.every, self._clock()
            if run is None or every is None:
                return
            if now - run.began > every and not run.overran:
                run.overran = True
                self._note("overran")
                logger.warning(
                    "Job %s has run for longer than its period of %g s", self.name, every
                )
            began = self.lease.period_began
            if began is not None and now >= began + every and not self.lease.lost:
                self.lease.period_began = now - (now - began) % every
                self.lease.save()
                # Periods that ended before a run by hand began were missed, not skipped.
                for _ in range(int((now - max(began, run.began - every)) // every)):
                    self._note("skipped")

    async def _try_due(self, ended: Signal) -> None:
        try:
            # A look first, since taking the lease for nothing could make a call be skipped.
            if not await self.lease.look(self._parker()):
                self._skip("away", due=True)
            elif self.due_in() <= 0:
                await self.call((), {}, due=True)
        except Exception as error:
            logger.error("Job %s failed with %s", self.name, trace_of(error))
        finally:
            ended.set()

    def _begin_period(self) -> bool:
        late = -self.due_in()
        if late >= 0 and self.every is not None:
            punctual = late < min(PUNCTUAL, self.every / 2)
            self.lease.period_began = self._clock() - (late if punctual else 0.0)
            self.lease.save()
        return late >= 0

    async def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request = RequestContext(self.route_state)
        request.parent, request.unsafe = current.get(), True
        self.run = run = JobRun(self, self._clock())
        request.join(run)
        token, outcome = current.set(request), "failed"
        try:
            result = self._function(*args, **kwargs)
            if self.is_async:
                result = await result
            elif inspect.iscoroutine(result):
                result.close()
                raise TypeError(f"job {self.name} returned a coroutine, so make it `async def`")
            if not run.stopped:
                outcome = "succeeded"
                self.lease.succeeded_at = self._clock()
                self.lease.save()
            return result
        except asyncio.CancelledError:
            run.stopped = run.stopped or "was cancelled"  # Its threads are still running.
            raise
        finally:
            current.reset(token)
            request.move(None)
            self.keep_accounts()
            run.over, self.run = True, None
            self._note(outcome)

    def _skip(self, why: str, due: bool) -> None:
        now = self._clock()
        if due and (why == "busy" or now < self._skipped_at + (self.every or 0)):
            return
        self._skipped_at = now
        self._note("skipped")
        if why == "away":
            logger.warning("Job %s is skipped, since its lease cannot be reached", self.name)
        else:
            logger.info("Job %s is skipped, being %s", self.name, why)

    def _note(self, event: str) -> None:
        self.counts[event] += 1
        self._count(event)

    def _parker(self) -> Parker:
        return TaskParker() if self.is_async else ThreadParker()


def _cancelling() -> bool:
    return (task := current_task()) is not None and cancelled(task)
