"""Lets any thread or event loop use a gate: the lock, the tick and the waiting."""

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from dbguard._admission.breaker import State
from dbguard._admission.gate import Gate
from dbguard._admission.hold import BATCH, LASTING, TICK, TRACED
from dbguard._admission.permit import Permit, Slot
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.flags import RuntimeFlags
from dbguard._core.lateness import Lateness
from dbguard._core.log import LogOnce, logger
from dbguard._core.policy import SLOW, LaneSpec
from dbguard._core.waiting import Parker

T = TypeVar("T")

OnChange = Callable[[str, State, str], None]
"""Takes a lane's name (empty for the engine's breaker), the new state and its cause."""

POLL = 0.5
"""Seconds that a waiter sleeps before it looks at its request. Few clients leave any sooner."""
POLL_EACH = 0.002
"""Seconds that each waiter adds to the sleep of all, so that a long queue costs no more."""


class Admission:
    """A `Gate` behind a lock. It also carries out the gate's `Effects`.

    The garbage collector can return a connection on any thread, in the middle of any code, even
    this class's. So returning a slot never waits for the lock. If the lock is taken, the call is
    queued in `_jobs`, and the lock's holder runs it after releasing the lock.

    The tick has no thread. One of the waiters runs it, and so does a checkin that finds it due.
    """

    def __init__(
        self,
        name: str,
        capacity: int,
        pool_timeout: float,
        clock: Callable[[], float],
        flags: RuntimeFlags,
        on_change: OnChange,
    ) -> None:
        self.name, self.clock, self.flags = name, clock, flags
        self.start_cancel: Callable[[Permit], object] = bool
        """Starts to cancel the statement that is running under the given permit."""
        self._on_change = on_change
        self._new_gate = partial(Gate, name, capacity, pool_timeout)
        self._log = LogOnce(f'The gate of "{name}"')
        self._start()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._announcing = threading.Lock()
        self._jobs: deque[Callable[[float], object]] = deque()
        self._effects: deque[Callable[[], object]] = deque()
        self._ticker: Slot | None = None
        self.gate = self._new_gate(weakref.proxy(self))
        self.lateness = Lateness()
        self.kept: dict[int, Slot] = {}
        """By owner, the slots that wait for a checkout. Whoever pops one has it."""

    def after_fork(self) -> None:
        """Forget the parent's slots and waiters. Their threads do not exist in the child."""
        old = self.gate
        self._start()
        self.gate.reserve, self.gate.reserve_is_fixed = old.reserve, old.reserve_is_fixed

    def take(self, spec: LaneSpec, owner: int, request: RequestContext) -> Slot:
        """Make a slot. It is running if its lane was clear, and otherwise needs `wait`."""
        gate = self.gate
        self._lock.acquire()  # Explicit calls cost half as much as `with`.
        try:
            slot = Slot(gate.lanes.get(spec) or gate.lane(spec), owner, self.clock())
            slot.request, slot.earlier = weakref.ref(request), request.checkouts
            gate.take(slot)
        finally:
            self._lock.release()
        if self._jobs or self._effects:
            self._settle()
        return slot

    def release(self, slot: Slot) -> None:
        """Give a slot back, whether it is waiting, unused or done."""
        # This is `soon` inlined for speed, because it runs on every checkin.
        if self._lock.acquire(False):
            try:
                self._end(slot, self.clock())
            finally:
                self._lock.release()
        else:
            self._jobs.append(partial(self._end, slot))
        if self._jobs or self._effects:
            self._settle()

    def ask(self, slot: Slot, request: RequestContext) -> None:
        """Have the gate start, refuse or queue a slot that `take` could not start."""
        gate = self.gate
        slot.has_fallback = slot.lane.spec.has_fallback or request.has_substitute
        with self._lock:
            slot.nested = not slot.idle and any(each.owner == slot.owner for each in gate.running)
            self._tick(now := self.clock())
            gate.ask(slot, now)
        if self._jobs or self._effects:
            self._settle()

    async def wait(
        self, slot: Slot, request: RequestContext, parker: Parker, stay: Callable[[], bool]
    ) -> bool:
        """Ask and wait until `slot` runs, and return True, or raise `Overloaded`.

        If `stay` turns false meanwhile, the slot is given back and the result is False.
        """
        slot.parker = parker
        try:
            self.ask(slot, request)
            await self._sleep(slot, request, parker, stay)
        except BaseException:
            self.release(slot)  # It may have been started just as its task was cancelled.
            raise
        finally:
            slot.parker = None
            request.queued += self.clock() - slot.asked
            if self._ticker is slot:
                self.soon(self._pass_tick_on)
        if slot.stage == "refused":
            raise copy_of(slot.refusal or Overloaded())
        if slot.stage == "running" and stay():
            return True
        self.release(slot)
        return False

    async def _sleep(
        self, slot: Slot, request: RequestContext, parker: Parker, stay: Callable[[], bool]
    ) -> None:
        gate, pause = self.gate, POLL
        while slot.stage == "waiting" and self.flags.enforcing and stay():
            if self._ticker is None:
                self._ticker = slot
            seconds = TICK if self._ticker is slot else pause
            due = self.clock() + seconds
            await parker.park(seconds)
            # No lock is needed: at worst, a race loses one sample of lag.
            now = self.clock()
            self.lateness.woke(now - min(due, slot.started), now)
            if slot.stage != "waiting":
                return
            if slot.refusable and now - slot.asked >= POLL:
                request.watch_client()
            pause = max(POLL, POLL_EACH * len(gate.waiting))
            with self.locked() as now:
                self._tick(now)
                # The tick ends each wait in time, unless it has failed.
                if slot.stage == "waiting" and now > gate.deadline(slot) + LASTING:
                    raise Overloaded(
                        f"{slot.lane.spec.name} waited {now - slot.asked:.1f} s "
                        f'for a connection to "{self.name}".',
                        "timeout",
                    )

    def _pass_tick_on(self, _: float) -> None:
        """Wake the newest waiter to run the tick, since it is likely to stay the longest."""
        self._ticker = None
        if (newest := next(reversed(self.gate.waiting), None)) is not None:
            self.wake(newest)

    def slots(self) -> list[Slot]:
        """The slots that are running. This needs no lock."""
        return list(self.gate.running)  # type: ignore[arg-type]

    def waiters(self) -> list[Slot]:
        """The slots that are waiting. This needs no lock."""
        return list(self.gate.waiting)  # type: ignore[arg-type]

    def permits(self) -> list[Permit]:
        """The connections that are checked out. This needs no lock."""
        return [permit for slot in self.slots() if (permit := slot.permit) is not None]

    def patience(self, now: float) -> float:
        """The seconds within which a checkout counts as prompt, and for which a slot is kept."""
        return TICK + self.lateness.slack(now)

    def slow_after(self, now: float) -> float:
        """The seconds after which a hold is worth looking into."""
        return SLOW + self.lateness.slack(now)

    def refused_ago(self, now: float) -> float:
        lanes = list(self.gate.lanes.values())
        return now - max((lane.refused_at for lane in lanes), default=-math.inf)

    def sample(self, kind: Hashable, seconds: float) -> None:
        self.soon(lambda _: self.gate.sample(kind, seconds))

    def sheds(self, spec: LaneSpec, or_queues: bool) -> bool:
        """Whether the gate is refusing the lane's work, or with `or_queues`, holding it back."""
        with self.locked() as now:
            gate = self.gate
            if (lane := gate.lanes.get(spec)) is None:
                return False
            queues = or_queues and lane.waiting > 0 and gate.forecast.routes[lane].cost > SLOW
            return queues or gate.sheds(lane, now)

    def keep_up(self) -> Gate:
        """Bring the gate's figures up to date, for those who read them without the lock."""
        self.inspect(lambda gate, _: gate.catch_up())
        return self.gate

    def inspect(self, read: Callable[[Gate, float], T]) -> T:
        with self.locked() as now:
            self._tick(now)
            return read(self.gate, now)

    def identify(self, slot: Any) -> None:
        if (request := slot.request()) is not None:
            slot.caller, slot.keys = request.identity()

    def identify_again(self, owner: int) -> None:
        """The owner's caller has been named, which the next tick is to take into account."""
        for slot in (*self.slots(), self.kept.get(owner)):
            if slot is not None and slot.owner == owner:
                slot.identified = False

    def wake(self, slot: Any) -> None:
        if (parker := slot.parker) is not None and not parker.wake():
            self._jobs.append(partial(self._end, slot))  # Its event loop has been closed.

    def cancel(self, slot: Any) -> None:
        if slot.permit is not None:
            self._effects.append(partial(self.start_cancel, slot.permit))

    def breaker_changed(self, lane: str, state: State, cause: str) -> None:
        self._effects.append(partial(self._on_change, lane, state, cause))

    def budget_changed(self, budget: float, reason: str) -> None:
        amount = "not limited" if budget == math.inf else f"limited to {budget:.0f} at once"
        line = 'Slow work on "%s" is %s, since %s.'
        self._effects.append(partial(logger.info, line, self.name, amount, reason))

    def _end(self, slot: Slot, now: float) -> None:
        gate = self.gate
        if now >= gate.due:
            self._tick(now)
        # A slot from before a fork belongs to a gate that has been forgotten.
        if slot in gate.running or slot in gate.waiting:
            try:
                gate.release(slot, now, slot.used)
            except Exception as error:
                self._log.problem("it could not account for a connection", error)

    def _tick(self, now: float) -> None:
        gate = self.gate
        gate.observing = not self.flags.enforcing
        if now < gate.due:
            return
        try:
            gate.lag = self.lateness.slack(now)
            gate.tick(now)
            self._look_after_slots(now)
        except Exception as error:
            self._log.problem("its tick failed, so it acts as a plain pool", error)

    def _look_after_slots(self, now: float) -> None:
        lapsed, slow = now - self.patience(now), now - self.slow_after(now)
        for owner, slot in self.kept.copy().items():
            if slot.started < lapsed and (kept := self.kept.pop(owner, None)) is not None:
                self._jobs.append(partial(self._end, kept))
        slots = [permit.slot for permit in self.permits() if permit.since < slow]
        for slot in slots:
            slot.lane.to_trace = TRACED
        # Listening for a client costs a task, so it begins only once something is slow.
        waiters: Any = islice(reversed(self.gate.waiting), BATCH if slots else 0)
        for slot in (*slots, *waiters):
            if (request := slot.request()) is not None:
                request.watch_client()

    @contextlib.contextmanager
    def locked(self) -> Iterator[float]:
        """Hold the lock, for calls of the gate's own methods. Gives the time."""
        try:
            with self._lock:
                yield self.clock()
        finally:
            self._settle()

    def soon(self, job: Callable[[float], object]) -> None:
        """Call `job` with the time, under the lock, without ever waiting for that."""
        self._jobs.append(job)
        self._settle()

    def _settle(self) -> None:
        """Run the queued jobs and then the gate's effects, without ever waiting for a lock."""
        while self._jobs and self._lock.acquire(False):
            try:
                while self._jobs:
                    self._jobs.popleft()(self.clock())
            except Exception as error:
                self._log.problem("it could not take note of something", error)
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
