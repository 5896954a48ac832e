"""Waiting at a gate, from any thread or loop."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from dbguard._admission.breaker import State
from dbguard._admission.gate import Gate, OnChange
from dbguard._admission.lane import Permit, Waiter
from dbguard._admission.pooler import Survey
from dbguard._admission.stall import StallDetector
from dbguard._core.errors import Overloaded
from dbguard._core.log import logger
from dbguard._core.policy import LaneSpec
from dbguard._core.waiting import Parker

T = TypeVar("T")


class Admission:
    """A `Gate` behind a lock.

    The garbage collector returns connections on any thread, in the middle of any code, this
    class's included. So whatever gives a permit back never waits for the lock: if that is taken,
    the job is left for its holder, who looks for such jobs after letting go.
    """

    def __init__(
        self,
        name: str,
        capacity: int,
        pool_timeout: float,
        clock: Callable[[], float],
        on_change: OnChange,
    ) -> None:
        self.alone = True
        """Its guard has no other, so no request could have gone to another database."""
        self.clock = clock
        self._on_change = on_change
        self._new_gate = partial(Gate, name, capacity, pool_timeout)
        self._start()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._announcing = threading.Lock()
        self._jobs: deque[Callable[[float], None]] = deque()
        changes: deque[tuple[str, State, str]] = deque()
        self._changes = changes
        self.gate = self._new_gate(self.clock(), lambda *change: changes.append(change))
        self._stall = StallDetector(self.gate)

    def after_fork(self) -> None:
        """Forget the parent's permits and waiters. Their threads do not exist in the child."""
        scheduler = self.gate.scheduler
        self._start()
        self.divide(scheduler.reserve, scheduler.spare)

    def divide(self, reserve: int, spare: int) -> None:
        self._soon(partial(self.gate.divide, reserve, spare))

    def take(self, spec: LaneSpec, owner: int, task_id: int) -> Permit | None:
        self._lock.acquire()  # Half the cost of `with`.
        try:
            permit = self.gate.take(spec, owner, task_id, self.clock())
        finally:
            self._lock.release()
        if self._jobs or self._changes:
            self._settle()
        return permit

    async def wait(
        self,
        spec: LaneSpec,
        owner: int,
        task_id: int,
        parker: Parker | None,
        must_finish: bool = False,
        survey: Callable[[Survey], None] | None = None,
        waited: float = 0.0,
        behind: int = 0,
        while_waiting: contextlib.AbstractContextManager[None] | None = None,
    ) -> Permit:
        """Get a permit or raise `Overloaded`. Without a `parker` the answer comes at once.

        `survey` starts the pings of one, and hands each permit to `pinged` afterwards.
        """
        wake = None if parker is None else parker.wake
        with self._lock:
            gate, now = self.gate, self.clock()
            lane = gate.lane(spec)
            waiter = Waiter(lane, owner, task_id, now, now - waited, wake, must_finish, behind)
            gate.ask(waiter, now)
            poll_interval = gate.review(waiter, now)
        if self._jobs or self._changes:
            self._settle()
        if poll_interval is not None and parker is not None:
            try:
                with while_waiting or contextlib.nullcontext():
                    await self._sleep(waiter, parker, poll_interval, survey)
            except BaseException:
                self._soon(partial(self.gate.withdraw, waiter))
                raise
        if waiter.permit is not None:
            return waiter.permit
        raise Overloaded(*waiter.refusal or ())

    def has_room(self, spec: LaneSpec) -> bool:
        """It takes no lock, so the answer is only a forecast."""
        lane = self.gate.lanes.get(spec)
        return lane is None or self.gate.scheduler.has_room(lane, self.clock())

    def permits(self, owner: int) -> list[Permit]:
        return [permit for permit in self.gate.scheduler.permits.copy() if permit.owner == owner]

    def refuses(self, spec: LaneSpec) -> bool:
        with self._lock:
            refused = self.alone and self.gate.refuses(spec, self.clock())
        if self._jobs or self._changes:
            self._settle()
        return refused

    def observe(
        self, spec: LaneSpec, owner: int, task_id: int, *, must_finish: bool, can_wait: bool
    ) -> Permit:
        with self._locked() as now:
            wake = (lambda: True) if can_wait else None
            waiter = Waiter(self.gate.lane(spec), owner, task_id, now, now, wake, must_finish)
            return self.gate.observe(waiter, now)

    async def _sleep(
        self,
        waiter: Waiter,
        parker: Parker,
        poll_interval: float | None,
        survey: Callable[[Survey], None] | None,
    ) -> None:
        while poll_interval is not None:
            now = self.clock()
            due = now + poll_interval
            if survey is not None and self.gate.scheduler.unproven(waiter.lane, now):
                with self._locked() as now:
                    begun = self.gate.survey(waiter.lane, now)
                if begun is not None:
                    survey(begun)
            await parker.park(poll_interval)
            # Without the lock, since the worst that a race does is to lose one sample of lag.
            now, permit = self.clock(), waiter.permit
            self.gate.wait_policy.lag.woke(now - (min(due, permit.granted) if permit else due), now)
            if permit is not None:
                return
            with self._locked() as now:
                poll_interval = self.gate.review(waiter, now)

    def connected(self, permit: Permit) -> None:
        gate = self.gate
        gate.connected(permit, self.clock())
        breaker = gate.breaker
        if breaker.closed:
            breaker.successes += 1
        else:
            self._soon(partial(breaker.succeeded, permit.granted))

    def release(self, permit: Permit) -> None:
        # `_soon`, spelt out: this runs on every checkin.
        if self._lock.acquire(False):
            try:
                self.gate.release(permit, self.clock())
            finally:
                self._lock.release()
        else:
            self._jobs.append(partial(self.gate.release, permit))
        if self._jobs or self._changes:
            self._settle()

    def pinged(self, permit: Permit) -> None:
        """`release`, for a ping that had a connection to itself."""
        self._soon(partial(self.gate.surveyed, permit))

    def unused(self, permit: Permit, failure: Overloaded | None) -> None:
        self._soon(partial(self.gate.unused, permit, failure=failure))

    def server_full(self, permit: Permit, idle: int) -> bool:
        with self._locked() as now:
            return self.gate.server_full(permit, idle, now)

    @contextlib.contextmanager
    def pinging(self, permit: Permit) -> Iterator[None]:
        with self._locked() as now:
            self.gate.limits.pings[permit] = now
        try:
            yield
        finally:
            with self._locked() as now:
                self.gate.limits.pinged(permit, now)

    def overran(self, permit: Permit, failure: Overloaded) -> None:
        """The server stopped a statement on this permit's connection."""
        self._soon(partial(self.gate.overran, permit, cause=str(failure)))

    def bring_up_to_date(self) -> None:
        with self._locked() as now:
            self.gate.bring_up_to_date(now)

    def keep_up(self) -> Gate:
        """Shadow waiters have no timers of their own."""
        if self.gate.shadows:
            with self._locked() as now:
                self.gate.review_shadows(now)
        return self.gate

    def inspect(self, read: Callable[[Gate, float], T]) -> T:
        with self._locked() as now:
            self.gate.tick(now)
            self.gate.review_shadows(now)
            return read(self.gate, now)

    def calm(self, spec: LaneSpec, late: float, ping: Callable[[Permit], None]) -> bool:
        """Whether work of this lane can be waited for. `late` is how late the caller's timer was.

        `ping` starts a round trip under the permit that it is given, and then returns that.
        """
        permit = None
        with self._locked() as now:
            gate, stall = self.gate, self._stall
            gate.wait_policy.lag.woke(late, now)
            lane = gate.lanes.get(spec)
            if lane is None:
                return True
            calm = gate.calm(lane, now)
            if calm and stall.suspects(lane, now):
                permit = stall.start_ping(now)
                calm = not stall.confirmed(now)
        if permit is not None:
            ping(permit)
        return calm

    @contextlib.contextmanager
    def _locked(self) -> Iterator[float]:
        try:
            with self._lock:
                yield self.clock()
        finally:
            self._settle()

    def _soon(self, job: Callable[[float], None]) -> None:
        self._jobs.append(job)
        self._settle()

    def _settle(self) -> None:
        while self._jobs and self._lock.acquire(False):
            try:
                while self._jobs:
                    self._jobs.popleft()(self.clock())
            finally:
                self._lock.release()
        # Listeners run outside the gate's lock, one at a time, so they see changes in order.
        while self._changes and not self._lock.locked() and self._announcing.acquire(False):
            try:
                while self._changes:
                    self._on_change(*self._changes.popleft())
            except Exception:
                logger.exception("Could not report a breaker's change of state")
            finally:
                self._announcing.release()
