"""Waiting for a permit before the handler starts."""

import contextlib
import contextvars
from collections.abc import Awaitable, Callable

from dbguard._admission.admission import Admission
from dbguard._admission.lane import EARLY, Permit
from dbguard._admission.messages import breaker_open
from dbguard._core.context import Computation, RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec
from dbguard._core.tasks import running_loop
from dbguard._core.waiting import TaskParker, ThreadParker, spawn_thread

KEPT_FOR = 0.1
"""The most seconds for which an early permit is kept for its request's first checkout."""
IDLE_SHARE = 0.25
"""The fraction of its lane's mean hold for which an early permit is kept.

It is small, so that a handler that does something else first wastes little. Sync code on the loop
gets the whole of `KEPT_FOR` instead.
"""
FUTILE_FOR = 10.0
"""Seconds for which a lane with sync code on the loop needs no early permit, after one lapsed."""


class EarlyPermits:
    """Implements `EarlyGate`, for requests that could not be made to wait or refused later.

    Sync code on the event loop cannot wait, so it always gets a permit first. An unsafe request
    cannot be refused once it has started, and sync code would wait in a thread, so these wait
    here when there is no room for them.
    """

    def __init__(
        self,
        admission: Admission,
        connect: Callable[[], Awaitable[None]],
    ) -> None:
        self._admission = admission
        self._connect = connect
        self.kept: dict[int, Permit] = {}
        """Permits that are waiting for their request's checkout, by owner."""
        self._futile_until: dict[LaneSpec, float] = {}

    async def admit(self, request: RequestContext, refuse: bool) -> None:
        admission, state, owner = self._admission, request.route_state, request.owner
        lane, on_loop = state.lane, running_loop() is not None
        blocks = on_loop and state.blocks_loop
        needed = blocks and self._futile_until.get(lane, 0) <= admission.clock()
        # With several databases, this request may be for one that has room.
        last_chance = refuse and not state.several_gates
        if last_chance and not admission.gate.breaker.closed:
            if on_loop:
                await self._connect()
            elif admission.refuses(lane, True):
                raise Overloaded(
                    breaker_open(admission.gate.lanes[lane], admission.gate.breaker), "breaker"
                )
        if owner in self.kept:
            return
        if not (needed or self._must_wait(request, last_chance)):
            return
        began, before = admission.clock(), request.waited
        # Give up the turn in the thread queue, since waiting here takes no thread.
        if request.inside:
            request.leave()
        request.waited = before
        parker = TaskParker() if on_loop else ThreadParker()
        try:
            permit = admission.take(lane, owner, EARLY) or await admission.wait(
                request, owner, EARLY, parker, provisional=not last_chance
            )
        except Overloaded as refusal:
            if last_chance or refusal.reason == "gone":
                state.breaker = admission.refuses
                raise
            # Let the request start, since it may need no connection. If it does need one, the time
            # spent here counts towards its wait.
            request.waited += admission.clock() - began
        else:
            # In a process that runs late, even the way to a worker thread takes a while.
            slack = admission.gate.lag.slack(admission.clock())
            idle = min(KEPT_FOR, IDLE_SHARE * permit.lane.mean_hold + slack)
            self._keep(permit, KEPT_FOR if needed else idle, for_loop=needed)
        finally:
            request.queued += admission.clock() - began

    def is_clear(self, lane: LaneSpec) -> bool:
        gate = self._admission.gate
        known = gate.lanes.get(lane)
        return known is None or gate.is_clear(known, self._admission.clock())

    def _must_wait(self, request: RequestContext, last_chance: bool) -> bool:
        state = request.route_state
        if state.several_gates or not (last_chance or state.during.threaded):
            return False
        waiter = self._admission.held_back(request)
        if waiter is None or self._admission.permits(request.owner):
            return False
        # A read that may need no connection waits here only if its caller or URL is a suspect.
        return last_chance or not state.optional or waiter.blamed is not None

    def claim(self, owner: int, task_id: int) -> Permit | None:
        permit = self.kept.pop(owner, None)
        if permit is not None:
            scheduler = self._admission.gate.scheduler
            if len(scheduler.permits) > scheduler.capacity:  # Other work has taken the connection.
                self._admission.unused(permit, None)
                return None
            permit.task_id, permit.returned = task_id, False
        return permit

    def hold_over(self, permit: Permit) -> None:
        """Keep a permit briefly after a commit, since a `session.refresh` may follow at once."""
        permit.request, permit.bounded, permit.link, permit.task_id = None, None, None, EARLY
        self._keep(permit, 0)

    def drop(self, owner: int) -> None:
        permit = self.kept.pop(owner, None)
        if permit is not None and permit.sql:
            self._admission.release(permit)
        elif permit is not None:
            self._admission.unused(permit, None)

    def computed(self, lane: LaneSpec, computation: Computation) -> None:
        self._admission.computed(lane, computation)

    def _keep(self, permit: Permit, seconds: float, *, for_loop: bool = False) -> None:
        self.drop(permit.owner)
        self.kept[permit.owner] = permit
        if (loop := running_loop()) is not None:
            loop.call_later(seconds, self._lapse, permit, for_loop)
        else:
            # If no thread can be started, the permit is dropped when its work ends.
            with contextlib.suppress(RuntimeError):
                spawn_thread(
                    self._lapse_after(permit, seconds), "dbguard-permit", contextvars.Context()
                )

    async def _lapse_after(self, permit: Permit, seconds: float) -> None:
        await ThreadParker().park(seconds)
        self._lapse(permit, for_loop=False)

    def _lapse(self, permit: Permit, for_loop: bool) -> None:
        if self.kept.get(permit.owner) is permit:
            self.drop(permit.owner)
            if for_loop:
                self._futile_until[permit.lane.spec] = self._admission.clock() + FUTILE_FOR
