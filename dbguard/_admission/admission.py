"""Lets any thread or event loop use a gate, and wait at it."""

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TypeVar

from dbguard._admission.breaker import State
from dbguard._admission.brief_queue import BRIEF
from dbguard._admission.gate import Gate, OnChange
from dbguard._admission.lane import EARLY, PING, Permit, Waiter
from dbguard._admission.ledger import Ask, Reply
from dbguard._admission.messages import silence
from dbguard._admission.room import Count
from dbguard._core.context import OUTSIDE, Computation, RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.log import logger
from dbguard._core.policy import LaneSpec
from dbguard._core.waiting import Parker

T = TypeVar("T")


class Admission:
    """A `Gate` behind a lock.

    The garbage collector can return a connection on any thread, in the middle of any code, even
    this class's. So returning a permit never waits for the lock. If the lock is taken, the call is
    queued in `_jobs`, and the lock's holder runs it after releasing the lock.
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
        """This is the guard's only engine, so no request can be meant for another database."""
        self.clock = clock
        self.start_ping: Callable[[Permit], object] = bool
        """Sends a ping with the given permit, and then passes the permit to `pinged`."""
        self.start_count: Callable[[Count], object] = bool
        """Sends the statements of a `Count`, and then passes each permit to `pinged`."""
        self.wake_fleet: Callable[[], object] = bool
        """Asks the supervisor to call `ask_fleet` soon. It must not block."""
        self.start_cancel: Callable[[Permit], object] = bool
        """Starts to cancel the statement that is running under the given permit."""
        self.processor_time: Callable[[], float] = float
        """The seconds for which this process has computed."""
        self._on_change = on_change
        self._new_gate = partial(Gate, name, capacity, pool_timeout)
        self._start()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._announcing = threading.Lock()
        self._jobs: deque[Callable[[float], object]] = deque()
        self._effects: deque[Callable[[], object]] = deque()
        self.gate = self._new_gate(self.clock(), weakref.proxy(self))
        self._ping: Permit | None = None

    def breaker_changed(self, lane: str, state: State, cause: str) -> None:
        self._effects.append(partial(self._on_change, lane, state, cause))

    def budget_changed(self, budget: float, reason: str) -> None:
        amount = "not limited" if budget == math.inf else f"limited to {budget:.0f} at once"
        line = 'Slow work on "%s" is %s, since %s.'
        self._effects.append(partial(logger.info, line, self.gate.name, amount, reason))

    def cancel(self, permit: Permit) -> None:
        self._effects.append(partial(self.start_cancel, permit))

    def ping(self) -> None:
        """Start a ping, unless one is running or no connection is free. Needs the lock."""
        scheduler, lane, now = self.gate.scheduler, self.gate.lane(PING), self.clock()
        if self._ping not in scheduler.permits and scheduler.free() > 0:
            self._ping = scheduler.grant(lane, 0, 0, lane.rank, now, now)
            self._effects.append(partial(self.start_ping, self._ping))

    def count(self, count: Count) -> None:
        self._effects.append(partial(self.start_count, count))

    def join_fleet(self, worker: str, *, pooled: bool) -> None:
        """Join the fleet under the name `worker`, or leave the fleet if the name is empty."""
        with self._locked() as now:
            self.gate.fleet.join(worker, pooled=pooled)
            self.gate.dispatcher.dispatch(now)

    def ask_fleet(self, *, news: bool) -> Ask | None:
        with self._locked() as now:
            self.gate.keep_up(now)
            return self.gate.fleet.ask(now, news=news)

    def hear_fleet(self, ask: Ask, reply: Reply | None) -> None:
        with self._locked() as now:
            self.gate.hear(ask, reply, now)

    def after_fork(self) -> None:
        """Forget the parent's permits and waiters. Their threads do not exist in the child."""
        scheduler = self.gate.scheduler
        self._start()
        self.divide(scheduler.reserve, scheduler.fixed, scheduler.spare)

    def divide(self, reserve: int, fixed: bool, spare: int) -> None:
        self._soon(partial(self.gate.divide, reserve, fixed, spare))

    def take(self, spec: LaneSpec, owner: int, task_id: int) -> Permit | None:
        self._lock.acquire()  # Explicit calls cost half as much as `with`.
        try:
            permit = self.gate.take(spec, owner, task_id, self.clock())
        finally:
            self._lock.release()
        if self._jobs or self._effects:
            self._settle()
        return permit

    def take_shared(self, spec: LaneSpec, owner: int, task_id: int) -> Permit | None:
        """Return a permit if quick work of this lane could have one at once."""
        with self._locked() as now:
            lane, scheduler = self.gate.lane(spec), self.gate.scheduler
            waiter = Waiter(lane, owner, task_id, now, now, None, weakref.ref(OUTSIDE))
            waiter.step = lane.step
            if not self.gate.has_room(waiter, now):
                return None
            return scheduler.grant(lane, owner, task_id, waiter.rank, now, now)

    async def wait(
        self,
        request: RequestContext,
        owner: int,
        task_id: int,
        parker: Parker | None,
        *,
        provisional: bool = False,
        while_waiting: Callable[[Waiter], contextlib.AbstractContextManager[None]] | None = None,
    ) -> Permit:
        """Get a permit or raise `Overloaded`. Without a `parker` the answer comes at once."""
        with self._lock:
            now = self.clock()
            waiter = self._waiter(request, owner, task_id, parker.wake if parker else None, now)
            waiter.provisional = provisional
            # Keeping a worker thread waiting costs more than classifying its request does.
            if parker is not None and while_waiting is None and self.gate.brief.takes(waiter, now):
                self.gate.brief.join(waiter)
                poll_interval: float | None = BRIEF
            else:
                poll_interval = self._ask(waiter, request, now)
        if self._jobs or self._effects:
            self._settle()
        if poll_interval is not None and parker is not None:
            try:
                with while_waiting(waiter) if while_waiting else contextlib.nullcontext():
                    await self._sleep(waiter, request, parker, poll_interval)
            except BaseException:
                self._soon(partial(self.gate.withdraw, waiter))
                raise
        if waiter.permit is not None:
            return waiter.permit
        raise copy_of(waiter.refusal or Overloaded())

    def held_back(self, request: RequestContext) -> Waiter | None:
        """Return a waiter if `request` would have to queue. Unless briefly, it is classified."""
        lane = self.gate.lanes.get(request.lane)
        if lane is None or self.gate.is_clear(lane, self.clock()):
            return None
        with self._locked() as now:
            waiter = self._waiter(request, request.owner, EARLY, None, now)
            if self.gate.brief.takes(waiter, now):
                return waiter
            _describe(waiter, request)
            return None if self.gate.has_room(waiter, now) else waiter

    def permits(self, owner: int) -> list[Permit]:
        return [permit for permit in self.gate.scheduler.permits.copy() if permit.owner == owner]

    def refuses(self, spec: LaneSpec, last: bool) -> bool:
        """Whether an open breaker refuses the lane's next request, whoever the caller is."""
        with self._lock:
            gate, now = self.gate, self.clock()
            waiter = Waiter(gate.lane(spec), 0, EARLY, now, now, None, weakref.ref(OUTSIDE))
            refused = self.alone and gate.refuses(waiter, now, last=last)
        if self._jobs or self._effects:
            self._settle()
        return refused

    def observe(self, request: RequestContext, owner: int, task_id: int, can_wait: bool) -> Permit:
        with self._locked() as now:
            wake = (lambda: True) if can_wait else None
            _describe(waiter := self._waiter(request, owner, task_id, wake, now), request)
            return self.gate.observe(waiter, now)

    def _waiter(
        self,
        request: RequestContext,
        owner: int,
        task_id: int,
        wake: Callable[[], bool] | None,
        now: float,
    ) -> Waiter:
        lane, since = self.gate.lane(request.lane), now - request.waited
        return Waiter(lane, owner, task_id, now, since, wake, weakref.ref(request))

    def _ask(self, waiter: Waiter, request: RequestContext, now: float) -> float | None:
        _describe(waiter, request)
        self.gate.ask(waiter, now)
        return self.gate.review(waiter, now)

    async def _sleep(
        self, waiter: Waiter, request: RequestContext, parker: Parker, poll_interval: float | None
    ) -> None:
        while poll_interval is not None:
            due = self.clock() + poll_interval
            await parker.park(poll_interval)
            # No lock is needed: at worst, a race loses one sample of lag.
            now, permit = self.clock(), waiter.permit
            self.gate.lag.woke(now - (min(due, permit.granted) if permit else due), now)
            if permit is not None:
                return
            poll_interval = self._review(waiter, request)

    def _review(self, waiter: Waiter, request: RequestContext) -> float | None:
        with self._locked() as now:
            if self.gate.brief.leave(waiter, now):
                return self._ask(waiter, request, now)
            return self.gate.review(waiter, now)

    def connected(self, permit: Permit) -> None:
        gate = self.gate
        gate.connected(permit, self.clock())
        if gate.shadows:
            self._soon(partial(gate.shadow_connected, permit))
        breaker = gate.breaker
        if breaker.closed:
            breaker.successes += 1
        elif not gate.fleet.room.pooled:  # A pooler accepts connections even if its server is down.
            self._soon(partial(breaker.succeeded, permit.granted))

    def release(self, permit: Permit) -> None:
        # This is `_soon` inlined for speed, because it runs on every checkin.
        if self._lock.acquire(False):
            try:
                self.gate.release(permit, self.clock())
            finally:
                self._lock.release()
        else:
            self._jobs.append(partial(self.gate.release, permit))
        if self._jobs or self._effects:
            self._settle()

    def pinged(self, permit: Permit) -> None:
        """Release the permit of a ping that had a connection to itself."""
        self._soon(partial(self.gate.pinged, permit))

    def unused(self, permit: Permit, failure: Overloaded | None) -> None:
        self._soon(partial(self.gate.unused, permit, failure=failure))

    def server_full(self, permit: Permit, idle: int) -> bool:
        with self._locked() as now:
            return self.gate.server_full(permit, idle, now)

    @contextlib.contextmanager
    def pinging(self, permit: Permit) -> Iterator[None]:
        answered = False
        with self._locked() as now:
            self.gate.controller.pings[permit] = began = now
        try:
            yield
            answered = True
        finally:
            with self._locked() as now:
                self.gate.controller.pinged(permit, now, answered=answered)
                if answered:
                    self.gate.proofs.ping_answered(permit, began, now)

    def unreachable(self, permit: Permit, failure: Overloaded) -> None:
        """Count a failure for a checkout that seemed to succeed, but had reached only a pooler."""
        self.gate.breaker.successes = max(0, self.gate.breaker.successes - 2)
        self._soon(partial(self.gate.unreachable, permit.granted, str(failure)))

    def set_silent(self, silent: bool, *, lasting: bool) -> None:
        with self._locked() as now:
            self.gate.silent = silent
            if lasting:
                self.gate.breaker.open(now, silence(self.gate.name))

    def send_ping(self) -> None:
        with self._locked():
            self.ping()

    def reason_to_stop(self, permit: Permit) -> Overloaded | None:
        """Return the refusal for a permit that was chosen for cancelling, if it still applies."""
        with self._locked():
            return self.gate.reclaimer.refusal(permit)

    def locks(self, permit: Permit, row: Hashable, *, refusable: bool, observed: bool) -> None:
        """Note that a statement is about to lock `row`. Raises `Overloaded` for a hot row."""
        with self._locked() as now:
            if not (self.gate.reclaimer.locks(permit, row, now) and refusable):
                return
            self.gate.stopped(permit, now, observed=observed)
            if observed:
                return
            self.gate.reclaimer.refused_row(permit, now)
        raise Overloaded(
            f"{permit.lane.spec.name} would have queued for a row that others already wait for.",
            "hot-row",
        )

    def stopped(self, permit: Permit, *, observed: bool = False) -> None:
        permit.cancelled = not observed
        self._soon(partial(self.gate.stopped, permit, observed=observed))

    def overran(self, permit: Permit, failure: Overloaded) -> None:
        """Note that the server stopped a statement on this permit's connection."""
        self._soon(partial(self.gate.overran, permit, cause=str(failure)))

    def computed(self, spec: LaneSpec, computation: Computation) -> None:
        self._soon(lambda _: self.gate.scheduler.computed(self.gate.lane(spec), computation))

    def keep_up(self) -> Gate:
        with self._locked() as now:
            self.gate.keep_up(now)
        return self.gate

    def inspect(self, read: Callable[[Gate, float], T]) -> T:
        with self._locked() as now:
            self.gate.keep_up(now)
            return read(self.gate, now)

    def sheds(self, spec: LaneSpec) -> bool:
        """Whether the gate is refusing the lane's work."""
        with self._locked() as now:
            gate, lane = self.gate, self.gate.lanes.get(spec)
            if lane is None:
                return False
            closed = gate.breaker.closed and lane.breaker.closed
            refusing = lane.backlog.shedding(now) and not gate.is_clear(lane, now)
            return refusing or gate.silent or not closed

    @contextlib.contextmanager
    def _locked(self) -> Iterator[float]:
        try:
            with self._lock:
                yield self.clock()
        finally:
            self._settle()

    def _soon(self, job: Callable[[float], object]) -> None:
        self._jobs.append(job)
        self._settle()

    def _settle(self) -> None:
        """Run the queued jobs and then the gate's effects, without ever waiting for a lock."""
        while self._jobs and self._lock.acquire(False):
            try:
                while self._jobs:
                    self._jobs.popleft()(self.clock())
            finally:
                self._lock.release()
        # Listeners run outside the gate's lock, one at a time, so they see changes in order.
        while self._effects and not self._lock.locked() and self._announcing.acquire(False):
            try:
                while self._effects:
                    self._effects.popleft()()
            except Exception:
                logger.exception("Could not act on a decision of the gate's")
            finally:
                self._announcing.release()


def _describe(waiter: Waiter, request: RequestContext) -> None:
    """Fill in what the gate needs to know in order to classify and refuse a waiter."""
    lane = waiter.lane
    waiter.caller, waiter.url = request.identity()
    waiter.step, waiter.has_substitute = request.checkouts, request.has_substitute
    waiter.sheddable = lane.sheddable and request.refusable
    waiter.must_finish = not request.refusable and (lane.sheddable or lane.critical)
    waiter.safe = waiter.sheddable and not request.unsafe
