"""Where a request gets its slot before it starts, and how that slot reaches its checkouts."""

from collections.abc import Awaitable, Callable

from dbguard._admission.admission import Admission
from dbguard._admission.hold import TICK
from dbguard._admission.permit import Slot
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.policy import SLOW, LaneSpec, Tier
from dbguard._core.route_state import RouteState
from dbguard._core.waiting import Parker

MOST_AHEAD = 8
"""How many of a route's requests may be on their way to a sync engine without a slot.

Each may end up waiting in a worker thread, and Starlette has 40 of those for all routes.
"""
TRUSTED_AFTER = 20
"""In an app with several engines, the requests that show which engine a route's reads use."""
LEARNS = 1 / 8
"""The weight of one checkout in `RouteState.prompt`, so that a few late ones change nothing."""
PACE = 1 / 4
"""The part of its forecast for which a request that will not connect promptly holds its slot."""


class Door:
    """One engine's door. It implements `Entrance`.

    A slot that waits for its checkout keeps a connection from others. So a request keeps its slot
    only if its route has been seen to connect promptly, and the tick takes back any that stays
    idle.
    """

    def __init__(
        self, admission: Admission, try_to_connect: Callable[[], Awaitable[None]], *, blocking: bool
    ) -> None:
        """`try_to_connect` raises `Overloaded` unless the database can be reached."""
        self._admission, self._try_to_connect = admission, try_to_connect
        self.blocking = blocking
        self.alone = True
        """This is the guard's only engine, so no request can be meant for another."""
        self._states: set[RouteState] = set()

    def close(self) -> None:
        """The engine is no longer guarded, so no route may come here any more."""
        for state in self._states.copy():
            state.door = None if state.door is self else state.door

    def try_enter(self, request: RequestContext, state: RouteState, last_chance: bool) -> bool:
        admission, owner = self._admission, request.owner
        unsure = state.optional or state.in_doubt or state.door is None
        if unsure and not self._must_queue(state, last_chance):
            if self.blocking and request.task is not None:
                state.ahead.add(owner)
                request.door = self
            return True
        gate = admission.gate
        if gate.waiting or not gate.calm or (last_chance and not gate.breaker.closed):
            return False
        if state.prompt > 0.5:
            slot = admission.take(state.lane, owner, request)
            if slot.stage != "running":
                return False
            slot.idle, admission.kept[owner], request.door = True, slot, self
        else:
            request.idle_since = admission.clock()
        request.admitted = True
        return True

    async def enter(
        self, request: RequestContext, state: RouteState, last_chance: bool, parker: Parker
    ) -> None:
        admission, owner = self._admission, request.owner
        if request.checkouts and any(each.owner == owner for each in admission.permits()):
            return  # It would keep its connection from those who are ahead of it.
        if not (self.alone or admission.gate.breaker.closed):
            return  # The app may catch the error at its checkout, and turn to another engine.
        if last_chance and state.door is self and not admission.gate.breaker.closed:
            checkouts = request.checkouts
            await self._try_to_connect()
            self.leave(request, state)
            request.checkouts = checkouts
        slot = admission.take(state.lane, owner, request)
        slot.idle, slot.refusable = True, request.refusable
        slot.underway = not request.refusable and state.lane.tier is not Tier.BACKGROUND
        try:
            if slot.stage != "running" and not await admission.wait(
                slot, request, parker, lambda: self._must_queue(state, last_chance)
            ):
                return
        except Overloaded:
            if state.door is not None and request.refusable:
                raise
            return  # It may need no connection, or must not be refused.
        request.admitted = True
        if state.prompt > 0.5:
            admission.kept[owner], request.door = slot, self
        else:
            # If the slot went back at once, one free connection would let the whole queue start.
            try:
                await parker.park(min(PACE * slot.seconds, SLOW) * bool(admission.gate.waiting))
            finally:
                admission.release(slot)
        request.idle_since = admission.clock()

    def observe(self, request: RequestContext, state: RouteState) -> None:
        # Requests that the pool keeps waiting take every thread, so later ones never get to ask.
        admission, gate = self._admission, self._admission.gate
        full = gate.waiting and len(gate.running) >= gate.capacity
        if full and self.blocking and not (state.optional or state.in_doubt or request.door):
            slot = admission.take(state.lane, request.owner, request)
            slot.idle, slot.refusable = True, state.lane.tier is Tier.PROTECTED
            if slot.stage != "running":
                admission.ask(slot, request)
            admission.kept[request.owner], request.door = slot, self

    def is_shut(self, lane: LaneSpec) -> bool:
        # One request in each tick goes on to the gate, and its refusal stands for the others.
        gate = self._admission.gate
        known = gate.lanes.get(lane)
        if known is None or (known.breaker.closed and gate.breaker.closed):
            return False
        return self._admission.clock() - known.refused_at < TICK

    def _must_queue(self, state: RouteState, last_chance: bool) -> bool:
        """Whether to queue here. A request that may need no connection queues at its checkout."""
        if state.door is not None and not state.several_gates:
            if last_chance or state.blocks_loop or not (state.optional or state.in_doubt):
                return True
        elif state.optional and state.door is None:
            return False
        return len(state.ahead) >= MOST_AHEAD

    def claim(self, request: RequestContext, state: RouteState) -> Slot | None:
        """Note that a checkout begins, and return the slot that was kept for it, if any."""
        admission, gate = self._admission, self._admission.gate
        slot = admission.kept.pop(request.owner, None)
        if request.admitted and not request.checkouts:
            now = 0.0 if slot else admission.clock()
            prompt = slot is not None or now - request.idle_since < admission.patience(now)
            state.prompt += LEARNS * (prompt - state.prompt)
        if state.in_doubt and not request.checkouts:
            state.in_doubt -= 1
        if slot is None:
            return None
        # Sync code on the loop cannot wait, and may have taken this slot's connection.
        if slot.lane.spec is not state.lane or len(gate.running) > gate.capacity:
            admission.release(slot)
            return None
        if slot.stage != "running":
            slot.identified = False  # It was only observed at the door, before its body was read.
        slot.idle, request.door = False, None
        return slot

    def note_use(self, request: RequestContext, state: RouteState, *, on_loop: bool) -> None:
        """Remember that the route's requests come to this engine."""
        if state.door is None or not (request.checkouts or state.door is self):
            state.several_gates |= state.door not in (None, self)
            state.optional |= state.several_gates
            state.in_doubt = TRUSTED_AFTER * (not self.alone)
            state.door = self
            self._states.add(state)
        state.blocks_loop |= self.blocking and on_loop

    def leave(self, request: RequestContext, state: RouteState) -> None:
        request.door = None
        state.ahead.discard(request.owner)
        if (kept := self._admission.kept.pop(request.owner, None)) is not None:
            self._admission.release(kept)
