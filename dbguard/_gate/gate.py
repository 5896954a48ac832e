"""One engine's gate, which joins the forecast, the queue, reclaim, capacity and the breakers."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Protocol

from dbguard._core.errors import Overloaded, Reason
from dbguard._core.policy import LaneSpec, Tier
from dbguard._gate.breaker import WINDOW, Breaker, State
from dbguard._gate.hold import LASTING, TICK, Hold, Lane


class Effects(Protocol):
    """What a gate asks of its adapter. None of these may block, raise or call the gate."""

    def identify(self, hold: Hold) -> None:
        """Set `caller` and `keys` on a running hold that came through `take`."""

    def wake(self, hold: Hold) -> None:
        """A waiter's stage has become "running" or "refused"."""

    def cancel(self, hold: Hold) -> None:
        """Stop the hold's statement on the server, and raise `hold.refusal` in its place."""

    def breaker_changed(self, lane: str, state: State, cause: str) -> None:
        """`lane` is empty for the engine's own breaker."""

    def budget_changed(self, budget: float, reason: str) -> None: ...


class Gate:
    def __init__(self, name: str, size: int, pool_timeout: float, effects: Effects) -> None:
        self.name = name
        self.size = self.capacity = size
        """The pool's size, and how much of it the server lets us have."""
        self.pool_timeout = pool_timeout
        self.observing = False
        self.reserve = 0
        self.reserve_is_fixed = False
        self.share = math.inf
        """How many connections the fleet lets this worker's costly work hold."""
        self.silent = False
        """The database answers nothing at all, so protected work is refused without waiting."""
        self.lanes: dict[LaneSpec, Lane] = {}
        self.running: dict[Hold, None] = {}
        self.waiting: dict[Hold, None] = {}
        self.breaker = Breaker(LASTING, partial(effects.breaker_changed, ""))
        self.pressed = self.overloaded = False
        self.due = -math.inf
        """When the next tick should run."""
        self._effects = effects

    def lane(self, spec: LaneSpec) -> Lane:
        if (lane := self.lanes.get(spec)) is None:
            breaker = Breaker(WINDOW, partial(self._effects.breaker_changed, spec.name))
            lane = self.lanes[spec] = Lane(spec, breaker)
        return lane

    def is_clear(self, lane: Lane) -> bool:
        """Whether any request of `lane` could have a connection now, whoever sent it."""
        room = self.capacity - (0 if lane.critical else self.reserve)
        return len(self.running) < room and lane.held < lane.limit and not self.waiting

    def take(self, hold: Hold) -> bool:
        """Start `hold` if its lane is clear. Otherwise the adapter must identify it and `ask`."""
        if not self.is_clear(hold.lane):
            return False
        self._start(hold, hold.asked)
        return True

    def ask(self, hold: Hold, now: float, *, can_wait: bool = True) -> None:
        """Start, refuse or queue `hold`, as its stage then shows."""
        hold.identified = True
        if hold.refusable and not self.breaker.closed and not self.observing:
            if not self.breaker.start_probe(hold.owner, now):
                return self._refuse(hold, "breaker", "met an open breaker", now)
        if self.is_clear(hold.lane) or (not can_wait and len(self.running) < self.capacity):
            return self._start(hold, now)
        if not (can_wait or self.observing):
            return self._refuse(hold, "full", "cannot block the event loop to wait", now)
        hold.stage = "waiting"
        self.waiting[hold] = None
        hold.lane.waiting += 1
        return self._dispatch(now, hold)

    def release(self, hold: Hold, now: float) -> None:
        """Take back a hold whose connection has returned. A second call does nothing."""
        self.leave(hold, now)

    def leave(self, hold: Hold, now: float) -> None:
        """Take back a hold that never used a connection, at any stage, and learn nothing."""
        if hold.stage == "waiting":
            self._dequeue(hold)
        elif hold.stage == "running":
            del self.running[hold]
            hold.lane.held -= 1
        else:
            return
        hold.stage, hold.ended = "ended", now
        self._dispatch(now)

    def abandon(self, hold: Hold, now: float) -> None:
        """Note that the hold's client has gone. A waiter that may be refused is refused."""
        hold.gone = True
        if hold.stage == "waiting" and hold.refusable and not self.observing:
            self._refuse(hold, "gone", "lost its client while it waited", now)
            self._effects.wake(hold)

    def connected(self, hold: Hold, now: float) -> None:
        """Note that the pool gave `hold` a connection.

        This is needed only in observe mode, and while the engine's breaker is not closed.
        """
        if hold.stage == "waiting":
            self._dequeue(hold)
            self._start(hold, now)
        self.breaker.succeeded(hold.started, now)

    def unreachable(self, began: float, cause: str, now: float) -> None:
        """Count a failure to reach the database, in an attempt that started at `began`."""
        self.breaker.failed(began, now, cause)

    def overran(self, hold: Hold, cause: str, now: float) -> None:
        """Count a deadline, or a timeout of the pool or a pooler, against the lane's breaker."""
        hold.lane.breaker.failed(hold.asked, now, cause)

    def server_full(self, connections: int, now: float) -> None:
        """Shrink to the `connections` that the server lets us have. Ticks grow the gate again."""

    def sample(self, kind: Hashable, seconds: float) -> None:
        """Record the time of a cheap statement. Those of one `kind` normally take about as long."""

    def tick(self, now: float) -> None:
        """Work out the forecasts and act on them. It does nothing before `due`."""
        if now < self.due:
            return
        self.due = now + TICK
        for hold in list(self.waiting):
            if now >= self.deadline(hold) and not self.observing:
                self._refuse(hold, "timeout", f"waited {now - hold.asked:.1f} s", now)
                self._effects.wake(hold)

    def deadline(self, hold: Hold) -> float:
        """When a tick will refuse this waiter, by what is known now."""
        spec = hold.lane.spec
        if hold.refusable and spec.tier is Tier.PROTECTED:
            return hold.asked + spec.max_wait
        return hold.asked + self.pool_timeout

    def sheds(self, lane: Lane, now: float) -> bool:
        """Whether the lane's work is being refused, so that a stale copy should stand in."""
        return now - lane.refused_at < LASTING or not self.breaker.closed

    @property
    def idle(self) -> bool:
        """Whether ticks may stop until the next hold."""
        return not (self.running or self.waiting)

    @property
    def wants_sample(self) -> bool:
        """Whether costly work is running, so that a ping on each tick or two would be of use."""
        return False

    @property
    def budget(self) -> float:
        """How many connections this worker has found that its costly work may hold."""
        return math.inf

    @property
    def costly(self) -> tuple[int, int]:
        """How many costly holds are running, and how many are waiting."""
        return 0, 0

    def cost(self, lane: Lane) -> tuple[float, float]:
        """The seconds that the lane's holds take now, blamed ones aside, and in calm times."""
        return 0.0, 0.0

    def limit(self, lane: Lane) -> int:
        """How many connections the lane's ordinary requests may hold now."""
        return int(min(lane.limit, self.capacity - (0 if lane.critical else self.reserve)))

    def blamed(self) -> dict[Hashable, float]:
        """The callers and keys that are to blame, with the seconds that each adds to a hold."""
        return {}

    def _start(self, hold: Hold, now: float) -> None:
        hold.stage, hold.started = "running", now
        self.running[hold] = None
        hold.lane.held += 1

    def _dequeue(self, hold: Hold) -> None:
        del self.waiting[hold]
        hold.lane.waiting -= 1

    def _refuse(self, hold: Hold, reason: Reason, event: str, now: float) -> None:
        if hold.stage == "waiting":
            self._dequeue(hold)
        lane = hold.lane
        message = f'{lane.spec.name} {event} for a connection to "{self.name}".'
        hold.stage, hold.refusal = "refused", Overloaded(message, reason)
        lane.refused, lane.refused_at = lane.refused + 1, now

    def _dispatch(self, now: float, asking: Hold | None = None) -> None:
        if self.observing:
            return
        for hold in sorted(self.waiting, key=lambda h: (not h.lane.critical, not h.underway)):
            lane = hold.lane
            room = self.capacity - (0 if lane.critical or hold.underway else self.reserve)
            if len(self.running) < room and lane.held < lane.limit:
                self._dequeue(hold)
                self._start(hold, now)
                if hold is not asking:
                    self._effects.wake(hold)
