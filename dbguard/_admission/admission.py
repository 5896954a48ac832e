"""Waiting at a gate, from any thread or loop."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from dbguard._admission.gate import Gate, OnChange
from dbguard._admission.lane import LaneSpec, Permit, Waiter
from dbguard._admission.pooler import Survey
from dbguard._admission.silence import Silence
from dbguard._breakers.breaker import State
from dbguard._errors import Overloaded
from dbguard._log import logger
from dbguard._runtime import Parker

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
        self._clock = clock
        self._on_change = on_change
        self._new_gate = partial(Gate, name, capacity, pool_timeout)
        self._start()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._announcing = threading.Lock()
        self._jobs: deque[Callable[[float], None]] = deque()
        changes: deque[tuple[str, State, str]] = deque()
        self._changes = changes
        self.gate = self._new_gate(self._clock(), lambda *change: changes.append(change))
        self._silence = Silence(self.gate)

    def after_fork(self) -> None:
        """Forget the parent's permits and waiters. Their threads do not exist in the child."""
        shares = self.gate.shares
        self._start()
        self.divide(shares.reserve, shares.spare)

    def divide(self, reserve: int, spare: int) -> None:
        self._soon(partial(self.gate.divide, reserve, spare))

    def take(self, spec: LaneSpec, owner: int, taker: int) -> Permit | None:
        self._lock.acquire()  # Half the cost of `with`.
        try:
            permit = self.gate.take(spec, owner, taker, self._clock())
        finally:
            self._lock.release()
        if self._jobs or self._changes:
            self._settle()
        return permit

    async def wait(
        self,
        spec: LaneSpec,
        owner: int,
        taker: int,
        parker: Parker | None,
        committed: bool = False,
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
            gate, now = self.gate, self._clock()
            lane = gate.lane(spec)
            waiter = Waiter(lane, owner, taker, now, now - waited, wake, committed, behind)
            gate.ask(waiter, now)
            nap = gate.review(waiter, now)
        if self._jobs or self._changes:
            self._settle()
        if nap is not None and parker is not None:
            try:
                if while_waiting is None:
                    await self._sleep(waiter, parker, nap, survey)
                else:
                    with while_waiting:
                        await self._sleep(waiter, parker, nap, survey)
            except BaseException:
                self._soon(partial(self.gate.withdraw, waiter))
                raise
        if waiter.permit is not None:
            return waiter.permit
        raise Overloaded(*waiter.refusal or ())

    def turns_away(self, spec: LaneSpec) -> bool:
        with self._lock:
            refused = self.alone and self.gate.turns_away(spec, self._clock())
        if self._jobs or self._changes:
            self._settle()
        return refused

    def observe(
        self, spec: LaneSpec, owner: int, taker: int, *, committed: bool, can_wait: bool
    ) -> Permit:
        with self._locked() as now:
            wake = (lambda: True) if can_wait else None
            waiter = Waiter(self.gate.lane(spec), owner, taker, now, now, wake, committed)
            return self.gate.observe(waiter, now)

    async def _sleep(
        self,
        waiter: Waiter,
        parker: Parker,
        nap: float | None,
        survey: Callable[[Survey], None] | None,
    ) -> None:
        while nap is not None:
            now = self._clock()
            due = now + nap
            if survey is not None and self.gate.shares.unproven(waiter.lane, now):
                with self._locked() as now:
                    begun = self.gate.survey(waiter.lane, now)
                if begun is not None:
                    survey(begun)
            await parker.park(nap)
            # Without the lock, since the worst that a race does is to lose one sample of lag.
            now, permit = self._clock(), waiter.permit
            self.gate.patience.lag.woke(now - (min(due, permit.granted) if permit else due), now)
            if permit is not None:
                return
            with self._locked() as now:
                nap = self.gate.review(waiter, now)

    def connected(self, permit: Permit) -> None:
        gate = self.gate
        gate.connected(permit, self._clock())
        breaker = gate.breaker
        if breaker.closed:
            breaker.successes += 1
        else:
            self._soon(partial(breaker.succeeded, permit.granted))

    def release(self, permit: Permit) -> None:
        # `_soon`, spelt out: this runs on every checkin.
        if self._lock.acquire(False):
            try:
                self.gate.release(permit, self._clock())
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

    def crowded(self, permit: Permit, idle: int) -> bool:
        with self._locked() as now:
            return self.gate.crowded(permit, idle, now)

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
        """Ghosts have no timers of their own."""
        if self.gate.ghosts:
            with self._locked() as now:
                self.gate.review_ghosts(now)
        return self.gate

    def inspect(self, read: Callable[[Gate, float], T]) -> T:
        with self._locked() as now:
            self.gate.tick(now)
            self.gate.review_ghosts(now)
            return read(self.gate, now)

    def calm(self, spec: LaneSpec, late: float, ping: Callable[[Permit], None]) -> bool:
        """Whether work of this lane can be waited for. `late` is how late the caller's timer was.

        `ping` starts a round trip under the permit that it is given, and then returns that.
        """
        permit = None
        with self._locked() as now:
            gate, silence = self.gate, self._silence
            gate.patience.lag.woke(late, now)
            lane = gate.lanes.get(spec)
            if lane is None:
                return True
            calm = gate.calm(lane, now)
            if calm and silence.suspects(lane, now):
                permit = silence.start_ping(now)
                calm = not silence.confirmed(now)
        if permit is not None:
            ping(permit)
        return calm

    @contextlib.contextmanager
    def _locked(self) -> Iterator[float]:
        try:
            with self._lock:
                yield self._clock()
        finally:
            self._settle()

    def _soon(self, job: Callable[[float], None]) -> None:
        self._jobs.append(job)
        self._settle()

    def _settle(self) -> None:
        while self._jobs and self._lock.acquire(False):
            try:
                while self._jobs:
                    self._jobs.popleft()(self._clock())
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
