"""One job: its runs, and the periods that they belong to."""

import asyncio
import contextlib
import contextvars
import inspect
import math
import secrets
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from dbguard._core.context import current
from dbguard._core.errors import Overloaded
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import logger, trace_of
from dbguard._core.route_state import RouteState
from dbguard._core.settings import Per
from dbguard._core.tags import digest
from dbguard._core.tasks import current_task
from dbguard._core.values import text_of
from dbguard._core.waiting import Parker, Signal, TaskParker, ThreadParker, spawn, spawn_thread
from dbguard._jobs.lease import Lease
from dbguard._lanes.contexts import LaneContext

LANE_PREFIX = "job "
"""A job's lane is called by this and the job's name."""
RETRY_AFTER = 1.0
"""The most seconds between attempts to start a run that is due."""
PUNCTUAL = 1.0
"""A run at most this many seconds late counts as on time, so that the schedule does not drift."""
_INTERRUPTED = ("is shutting down", "was cancelled")
_NOT_RUN = {
    "busy": "a run is alive that may not do this call's work",
    "paused": "it is paused",
    "away": "its lease cannot be reached",
}


class JobRun:
    """Implements `Run`."""

    def __init__(self, job: "Job", began: float) -> None:
        self.began = began
        self.period: float | None = None
        """The start of the latest period that this run stands for. It is saved when it ends."""
        self.overran = False
        self.stopped = ""
        """Why the run gets no further connections. It is empty while it may go on."""
        self.over = False
        self._job = job

    def check_connection(self) -> None:
        self._job.flags.refresh()
        if not (self.over or self.stopped):
            if self._job.paused:
                self.stopped = "is paused"
            elif self._job.lease.lost:
                self.stopped = "has lost its lease"
        if self.stopped:
            raise Overloaded(f"{self._job.route_state.lane.name} {self.stopped}.", "stopped")

    async def check_commit(self, parker: Parker) -> None:
        """Refuse a commit once the lease is lost, since another run may have started."""
        if not self.over:
            await self._job.lease.confirm(parker)
            if self._job.lease.lost:
                self.stopped = "has lost its lease"
        if self.stopped and (self.over or self._job.lease.lost):
            raise Overloaded(f"{self._job.route_state.lane.name} {self.stopped}.", "stopped")

    def check_statement(self) -> None:
        if self._job.paused and not self.over:
            self.check_connection()


class Job:
    """A function whose runs are kept apart by a lease.

    The holder of the lease counts the periods that pass during its run as skipped. So each is
    counted once in the fleet, and none is made up for afterwards.
    """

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
        per: Per | None,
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
        self.flags = flags
        self._count, self._per = count, per
        self._skipped_at = self._retry_at = -math.inf
        self.after_fork()

    @property
    def paused(self) -> bool:
        return self.name in self.flags.paused

    def after_fork(self) -> None:
        self.run = None
        self._call = ""
        self._task: asyncio.Task[None] | None = None
        self._attempt: Signal | None = None
        self._alone = threading.Lock()
        self._accounting = threading.Lock()
        self.lease.after_fork()

    async def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, due: bool = False
    ) -> Any:
        """Run now, unless this very call is running. With `due`, only if a period has passed."""
        parker, call = self._parker(), self._identify(args, kwargs)
        self.flags.refresh()
        with self._accounting:
            running, taken = self._call, self._alone.acquire(blocking=False)
            self._call = call if taken else running
        if not taken:
            return self._skip("busy", due, same=running == call)
        try:
            try:
                verdict = await self.lease.take(parker, call)
                if verdict != "taken" or self.paused:
                    same = verdict == "busy" and self.lease.holder.startswith(call)
                    return self._skip("paused" if verdict == "taken" else verdict, due, same=same)
                if due and self.due_in() > 0:
                    return None
                return await self._run(args, kwargs, self._period() if due else None)
            finally:
                released = self.lease.release()
                if released is not None and not _cancelling():
                    await released.result(parker)  # The process may exit next.
        finally:
            self._alone.release()

    def tick(self) -> float:
        """Start a run if one is due, and return the seconds until the next look."""
        self.flags.refresh()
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
        """Stop the scheduled run, if there is one, and return the signal of its end.

        A task is cancelled. A thread cannot be, so it only gets no further connections.
        """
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
        """Count an overrun of the live run, and the periods that have been skipped for it."""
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
            began = self.lease.period_began if run.period is None else run.period
            if began is not None and now >= began + every and not self.lease.lost:
                run.period = now - (now - began) % every
                # A direct call may come long after the last period. Those between do not count.
                for _ in range(int((now - max(began, run.began - every)) // every)):
                    self._note("skipped")

    async def _try_due(self, ended: Signal) -> None:
        try:
            # Look before taking the lease, since holding it for nothing could skip a real call.
            if not await self.lease.look(self._parker()):
                self._skip("away", due=True)
            elif self.due_in() <= 0:
                await self.call((), {}, due=True)
        except Exception as error:
            logger.error("Job %s failed with %s", self.name, trace_of(error))
        finally:
            ended.set()

    def _period(self) -> float:
        """Return the start of a due run's period: when it fell due, or now if it is too late."""
        late = -self.due_in()
        return self._clock() - (late if late < min(PUNCTUAL, (self.every or 0) / 2) else 0.0)

    def _identify(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Return a key that is equal in every process for equal plain arguments and `per=`.

        A call that cannot be compared gets a random key, so it is never taken for a duplicate.
        The same goes for a call by the live run itself, which is asking for further work.
        """
        request = current.get()
        if not (request and request.job and request.job is self.run):
            with contextlib.suppress(Exception):  # `per` is the app's code.
                bound = inspect.signature(self._function).bind(*args, **kwargs)
                bound.apply_defaults()
                return digest(text_of([dict(bound.arguments), self._per and self._per()]))[:16]
        return secrets.token_hex(8)

    async def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], period: float | None
    ) -> Any:
        request = LaneContext(self.route_state)
        request.parent, request.unsafe = current.get(), True
        self.run = run = JobRun(self, self._clock())
        run.period = period
        request.join(run)
        request.open()
        outcome = "failed"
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
            run.stopped = run.stopped or "was cancelled"  # Its threads may go on, so stop them.
            raise
        finally:
            request.close()
            self.keep_accounts()
            if run.stopped in _INTERRUPTED and outcome == "failed":
                logger.warning(
                    "Job %s %s before it had finished%s",
                    self.name,
                    run.stopped,
                    ", and is still due" * (period is not None),
                )
            elif run.period is not None:
                self.lease.period_began = run.period
                self.lease.save()
            run.over, self.run = True, None
            self._note("skipped" if run.stopped == "is paused" else outcome)

    def _skip(self, why: str, due: bool, *, same: bool = False) -> None:
        """Count a skipped run. Raise if a caller would lose work that no live run is doing."""
        now = self._clock()
        if due and (why == "busy" or now < self._skipped_at + (self.every or 0)):
            return
        self._skipped_at = now
        self._note("skipped")
        if why == "away":
            logger.warning("Job %s is skipped, since its lease cannot be reached", self.name)
        else:
            logger.info("Job %s is skipped, being %s", self.name, why)
        if not (due or same):
            raise Overloaded(f"Job {self.name} was not run, since {_NOT_RUN[why]}.", "skipped")

    def _note(self, event: str) -> None:
        self.counts[event] += 1
        self._count(event)

    def _parker(self) -> Parker:
        return TaskParker() if self.is_async else ThreadParker()


def _cancelling() -> bool:
    return (task := current_task()) is not None and task.cancelling() > 0
