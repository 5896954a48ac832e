"""One engine's gate, which joins the forecast, the queue, reclaim, capacity and the breakers."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Protocol

from dbguard._admission.breaker import WINDOW, Breaker, State
from dbguard._admission.capacity import Capacity
from dbguard._admission.demand import Demand
from dbguard._admission.forecast import Forecast
from dbguard._admission.hold import (
    BATCH,
    FAR,
    FOR_GOOD,
    LASTING,
    LATE,
    NOTICEABLE,
    TICK,
    Hold,
    Lane,
)
from dbguard._admission.queue import Queue
from dbguard._admission.room import Room, worth
from dbguard._core.errors import DatabaseOverloaded, Overloaded, Reason
from dbguard._core.policy import LONGEST_QUEUE, LaneSpec, Tier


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
        self.others = 0
        """How many connections costly work holds in other workers."""
        self.lag = 0.0
        """Seconds by which this process is running late."""
        self.silent = False
        """The database answers nothing at all, so protected work is refused without waiting."""
        self.due = -math.inf
        """When the next tick should run."""
        self.lanes: dict[LaneSpec, Lane] = {}
        self.breaker = Breaker(LASTING, partial(effects.breaker_changed, ""))
        self._effects = effects
        self._forecast = Forecast()
        self._demand = Demand(self._forecast)
        self._queue = Queue()
        self._room = Room(size, self._forecast, self._demand)
        self._capacity = Capacity(effects.budget_changed)
        self.running, self.waiting = self._room.running, self._queue.waiting
        self._ended: list[Hold] = []
        self._owners: dict[int, int] = {}
        self._wary = False
        """Who sent a request may decide whether it starts."""
        self._brisk = False
        """Requests come by the hundred and none is costly, so prices are revised less often."""
        self._tripped: set[Lane] = set()
        self._ticked_at = self._measured_at = self._returned_at = self._grows_at = -math.inf

    def lane(self, spec: LaneSpec) -> Lane:
        if (lane := self.lanes.get(spec)) is None:
            breaker = Breaker(WINDOW, partial(self._effects.breaker_changed, spec.name))
            lane = self.lanes[spec] = Lane(spec, breaker)
        return lane

    def is_clear(self, lane: Lane) -> bool:
        """Whether any request of `lane` could have a connection now, whoever sent it."""
        return (
            len(self.running) < self.capacity - self.reserve - 1
            and lane.held < lane.limit
            and self.breaker.closed
            and not lane.overruns
            and not (self.waiting or self._wary or self.silent)
            and self.share == self._capacity.budget == math.inf
        )

    def take(self, hold: Hold) -> bool:
        """Start `hold` if its lane is clear. Otherwise the adapter must identify it and `ask`."""
        if not self.is_clear(hold.lane):
            return False
        self.force(hold, hold.asked)
        self._demand.arrivals.append(hold)
        return True

    def force(self, hold: Hold, now: float) -> None:
        """Start `hold`, whatever the limits."""
        if hold.line is not None:
            self._queue.remove(hold, served=True)
            hold.lane.moved_at = now
        hold.stage, hold.started = "running", now
        self.running[hold] = None
        hold.lane.held += 1
        self._owners[hold.owner] = self._owners.get(hold.owner, 0) + 1

    def ask(self, hold: Hold, now: float, *, can_wait: bool = True) -> None:
        """Start, refuse or queue `hold`, as its stage then shows."""
        lane = hold.lane
        hold.stage, hold.nested = "waiting", hold.owner in self._owners
        self._forecast.mark(hold)
        self._line_up(hold)
        self._demand.arrivals.append(hold)
        sheddable = hold.refusable and lane.spec.sheddable
        tripped = sheddable and hold.costly and not (lane.breaker.closed or hold.nested)
        probing = not self.breaker.closed and self.breaker.start_probe(hold.owner, now)
        if sheddable and not (self.breaker.closed or probing):
            self._refuse(hold, "breaker", now)
        elif sheddable and self.silent and lane.spec.tier is Tier.PROTECTED:
            self._refuse(hold, "unreachable", now)
        elif sheddable and lane.overruns and lane.held and not (hold.nested or lane.breaker.closed):
            self._refuse(hold, "breaker", now)
        elif can_wait:
            if lane.critical or len(self.running) < self.capacity - self.reserve or not self._brisk:
                self._dispatch(now, hold)
        elif len(self.running) >= self.capacity or (sheddable and lane.held >= lane.limit):
            self._refuse(hold, "full", now)
        else:
            self.force(hold, now)
        if hold.stage != "waiting" or hold.refusal is not None:
            return
        if tripped:
            self._refuse(hold, "breaker", now)
        elif hold.refusable and len(self.waiting) > LONGEST_QUEUE * (1 if hold.costly else 2):
            self._refuse(hold, "full", now)
        elif now >= (deadline := self.deadline(hold)):
            self._refuse(hold, "timeout", now)
        else:
            self._plan_review(hold, deadline, now)

    def release(self, hold: Hold, now: float) -> None:
        """Take back a hold whose connection has returned. A second call does nothing."""
        if hold.stage == "running":
            self._ended.append(hold)
            self._returned_at = now
        self.leave(hold, now)

    def leave(self, hold: Hold, now: float) -> None:
        """Take back a hold that never used a connection, at any stage, and learn nothing."""
        if hold.stage == "running":
            del self.running[hold]
            hold.lane.held -= 1
            if left := self._owners.pop(hold.owner) - 1:
                self._owners[hold.owner] = left
        elif hold.stage == "waiting":
            self._queue.remove(hold)
        else:
            return
        hold.stage, hold.ended = "ended", now
        if not self.breaker.closed:
            self.breaker.abandon_probe(hold.owner)
        if self.waiting:
            self._dispatch(now)

    def connected(self, hold: Hold, now: float) -> None:
        """Note that the pool gave `hold` a connection.

        This is needed only in observe mode, and while the engine's breaker is not closed.
        """
        if hold.stage == "waiting":
            held_back = hold.lane.held >= hold.lane.limit or not self._may_start(hold, now)
            hold.shadow = held_back and hold.refusal is None
            self.force(hold, now)
        self.breaker.succeeded(hold.started, now)

    def unreachable(self, began: float, cause: str, now: float) -> None:
        """Count a failure to reach the database, in an attempt that started at `began`."""
        self.breaker.failed(began, now, cause)

    def overran(self, hold: Hold, cause: str, now: float) -> None:
        """Count a deadline, or a timeout of the pool or a pooler, against the lane's breaker."""
        self._count_failure(hold, cause, now)
        hold.lane.overruns = not hold.lane.breaker.closed

    def server_full(self, connections: int, now: float) -> None:
        """Shrink to the `connections` that the server lets us have. Ticks grow the gate again."""
        self.capacity, self._grows_at = max(1, min(self.capacity, connections)), now + LASTING

    def presume(self, is_costly: Callable[[Lane], bool | None] | None) -> None:
        """Take the fleet's word for whether a lane is costly, where `is_costly` gives one."""
        self._demand.presumes = is_costly

    def sample(self, kind: Hashable, seconds: float) -> None:
        """Record the time of a cheap statement. Those of one `kind` normally take about as long."""
        self._capacity.sample(kind, seconds)

    def tick(self, now: float) -> None:
        """Work out the forecasts and act on them. It does nothing before `due`."""
        if now < self.due:
            return
        self.due, self._ticked_at = now + TICK, -math.inf  # If this fails, the pool is plain.
        self._estimate(now)
        self._ticked_at = now
        used, queued = self.costly
        most = math.inf if self.others else self.capacity
        wanted = bool(queued or self.others)
        self._capacity.review(used + self.others, most, now, wanted=wanted, lag=self.lag)
        if self.capacity < self.size and now >= self._grows_at > -math.inf:
            self.capacity, self._grows_at = self.capacity + 1, now + LASTING
        for hold in self._queue.due(now):
            self._review(hold, now)
        for hold in self.running if self.observing else ():
            if hold.shadow and now >= self.deadline(hold):
                self._refuse(hold, "timeout", now)
        if self.waiting:
            self._dispatch(now)
            self._make_room(now)
        for lane in [lane for lane in self._tripped if now - lane.refused_at > LASTING]:
            self._tripped.remove(lane)
            lane.overruns = False
            if lane.breaker.start_probe(0, now):  # Listeners expect it to be half-open first.
                lane.breaker.close(now)

    def catch_up(self) -> None:
        """Count the holds that have ended since the last tick."""
        ended, self._ended = self._ended, []
        self.breaker.successes += len(ended)
        for hold in ended:
            lane, finished = hold.lane, hold.refusal is None or self.observing
            lane.waits.add(hold.started - hold.asked)
            lane.holds.add(hold.ended - hold.started)
            lane.breaker.successes += not hold.overran
            lane.overruns &= hold.overran or hold.costly
            self._forecast.learn(hold, calm=not self._demand.pressed, finished=finished)

    def deadline(self, hold: Hold) -> float:
        """When a tick will refuse this waiter, by what is known now."""
        lane, spec = hold.lane, hold.lane.spec
        if spec.tier is Tier.BACKGROUND and not hold.nested:
            return max(hold.asked, self._returned_at) + max(self.pool_timeout, FAR * FOR_GOOD)
        timeout = hold.asked + self.pool_timeout
        if not (hold.refusable and spec.tier is Tier.PROTECTED):
            return timeout
        soonest = hold.asked + spec.max_wait
        if spec.wait is not None:
            return soonest
        if hold.costly and (self.overloaded or lane.refused_at > hold.asked - LASTING):
            patience = soonest
        elif hold.has_fallback:
            patience = min(max(soonest, lane.moved_at + LATE), hold.asked + LASTING)
        else:
            patience = hold.asked + (LATE if self.overloaded else 2 * LASTING)
        return min(patience + self.lag, timeout)

    def sheds(self, lane: Lane, now: float) -> bool:
        """Whether the lane's work is being refused, so that a stale copy should stand in."""
        return now - lane.refused_at < LASTING or not self.breaker.closed or self.silent

    @property
    def pressed(self) -> bool:
        return self._demand.pressed

    @property
    def overloaded(self) -> bool:
        return self._demand.overloaded

    @property
    def delayed(self) -> bool:
        """Whether cheap statements are late by enough for users to notice."""
        return self._capacity.delay >= NOTICEABLE

    @property
    def idle(self) -> bool:
        """Whether ticks may stop until the next hold."""
        busy = self.running or self.waiting or self._ended or self._demand.arrivals
        return not (busy or self._tripped or self._wary or self.budget < math.inf)

    @property
    def wants_sample(self) -> bool:
        """Whether costly work is running, so that a ping on each tick or two would be of use."""
        return self.costly[0] + self.others > 1 or self.budget < math.inf

    @property
    def budget(self) -> float:
        """How many connections this worker has found that costly work may hold."""
        return self._capacity.budget

    @property
    def costly(self) -> tuple[int, int]:
        """How many costly holds are running, and how many are waiting."""
        now = self._ticked_at
        active = (
            hold for hold in list(self.running) if hold.executing or not hold.is_for_good(now)
        )
        return sum(worth(hold, now) > LATE for hold in active), self._queue.costly

    def cost(self, lane: Lane) -> tuple[float, float]:
        """The seconds that the lane's holds take now, blamed ones aside, and in calm times."""
        route = self._forecast.routes[lane]
        return route.cost, route.usual

    def limit(self, lane: Lane) -> int:
        """How many connections the lane's ordinary requests may hold now."""
        most = min(lane.limit, self.capacity - (0 if lane.critical else self.reserve))
        if (cost := self.cost(lane)[0]) > LATE and not lane.critical:
            most = min(most, self.budget, self._room.allowance(cost) if self.pressed else most)
        return max(1, int(most))

    def blamed(self) -> dict[Hashable, float]:
        """The callers and keys that are to blame, with the seconds that each adds to a hold."""
        return dict(self._forecast.blamed)

    def _estimate(self, now: float) -> None:
        forecast, demand = self._forecast, self._demand
        self.catch_up()
        for hold in self.running:
            if not hold.identified and now - hold.started >= TICK:
                self._effects.identify(hold)
                forecast.mark(hold)
        forecast.refit(self.running, self._queue.culprits, now)
        slow = any(worth(hold, now) > 2 * NOTICEABLE + self.lag for hold in self.running)
        busy = len(demand.arrivals) == BATCH
        self._brisk = busy and not (slow or forecast.blamed or self._queue.costly)
        if (passed := min(now - self._measured_at, FOR_GOOD)) >= LATE or not self._brisk:
            lost = sum(hold.is_for_good(now) for hold in self.running)
            demand.measure(max(self.capacity - lost, 1e-3), self._queue, passed, now)
            self._measured_at = now
        for hold in self.running:
            demand.appraise(hold)
        unusual = any(hold.unusual and hold.costly for hold in self.running)
        self._wary = unusual or demand.pressed or bool(forecast.blamed)

    def _line_up(self, hold: Hold) -> None:
        self._demand.appraise(hold)
        lane = hold.lane
        untried = lane.held > 0 and not self._forecast.routes[lane].count
        self._queue.put(hold, apart=untried or lane.limit < math.inf)

    def _review(self, hold: Hold, now: float) -> None:
        """Refuse a waiter, or price it again. The longer it has waited, the less often."""
        deadline = self.deadline(hold)
        if hold.refusable and hold.gone:
            self._refuse(hold, "gone", now, wake=True)
        elif hold.refusable and hold.lane.spec.sheddable and self.breaker.state == "open":
            self._refuse(hold, "breaker", now, wake=True)
        elif now >= deadline:
            self._refuse(hold, "timeout", now, wake=True)
        if hold.stage == "waiting":
            self._line_up(hold)
            self._plan_review(hold, deadline, now)

    def _plan_review(self, hold: Hold, deadline: float, now: float) -> None:
        pause = min(max(LATE if self._brisk else TICK / 2, (now - hold.asked) / 4), LASTING)
        self._queue.review_at(hold, min(now + pause, deadline if deadline > now else math.inf))

    def _dispatch(self, now: float, asking: Hold | None = None) -> None:
        """Start waiters while any may start."""
        room = self._room
        room.capacity, room.fixed = self.capacity, self.reserve_is_fixed
        room.reserve = min(self.reserve, self.capacity - 1)
        while self.waiting and len(self.running) < self.capacity and not self.observing:
            heads = self._queue.heads(now, overloaded=self._demand.overloaded)
            hold = next((head for head in heads if self._may_start(head, now)), None)
            if hold is None:
                return
            if hold.refusable and hold.gone and hold.refusal is None:
                self._refuse(hold, "gone", now)
            else:
                self.force(hold, now)
            if hold is not asking:
                self._effects.wake(hold)

    def _may_start(self, hold: Hold, now: float) -> bool:
        if now - self._ticked_at > LASTING:  # The forecasts are stale, so this is a plain pool.
            return True
        ordinary = hold.line and not (hold.line.lane or hold.costly or hold.lane.critical)
        if self._brisk and ordinary:
            if len(self.running) < self.capacity - self.reserve:
                return True
            if now - hold.asked < NOTICEABLE:
                return False
        if hold.costly:  # It is about to be compared with holds whose prices are newer.
            self._demand.appraise(hold)
        if hold.costly and not (hold.nested or hold.lane.critical):
            budget = min(self.budget, self.share)
            if budget < math.inf and self.costly[0] >= budget:
                return False
        last_chance = now - hold.asked > self.pool_timeout / 2
        return self._room.admits(hold, now, last_chance=last_chance)

    def _make_room(self, now: float) -> None:
        """End a deadlock that the gate itself has caused, or cancel a read."""
        stuck = self._room.deadlocked(self._queue.nested, now) if self._queue.nested else None
        if stuck is not None and not self.observing:
            self.force(stuck, now)
            self._effects.wake(stuck)
        elif hold := self._room.victim(self._queue.heads(now, overloaded=False), now):
            self._refuse(hold, "gone" if hold.gone else "cancelled", now)
            if not self.observing:
                self._effects.cancel(hold)

    def _refuse(self, hold: Hold, reason: Reason, now: float, *, wake: bool = False) -> None:
        if hold.refusal is not None:
            return
        lane = hold.lane
        # Without the gate, this work would have met the driver's error and not the pool's.
        failing = hold.stage == "running" or (
            reason == "breaker" and (lane.overruns or not self.breaker.closed)
        )
        kind = DatabaseOverloaded if failing else Overloaded
        hold.refusal = kind(self._explain(hold, reason, now), reason)
        if reason == "timeout":
            self._count_failure(hold, str(hold.refusal), now)
        elif reason != "gone":
            lane.refused_at = now
        lane.would_refuse += self.observing
        lane.refused += not self.observing
        if hold.stage == "waiting" and not self.observing:
            self._queue.remove(hold)
            hold.stage = "refused"
            lane.waits.add(now - hold.asked)
            if wake:
                self._effects.wake(hold)

    def _count_failure(self, hold: Hold, cause: str, now: float) -> None:
        lane, hold.overran = hold.lane, True
        lane.refused_at = now
        if lane.spec.sheddable:
            lane.breaker.failed(hold.asked, now, cause)
            self._tripped.add(lane)

    def _explain(self, hold: Hold, reason: Reason, now: float) -> str:
        name, database = hold.lane.spec.name, f'"{self.name}"'
        if reason == "breaker":
            breaker = hold.lane.breaker if self.breaker.closed else self.breaker
            return f"{name} met an open breaker. Last failure: {breaker.cause}"
        if reason == "unreachable":
            return f"Database {database} is unreachable: it has stopped answering."
        if reason == "gone":
            return f"The client of {name} has left."
        advice = ""
        if reason == "cancelled":
            event = f"was cancelled after {now - hold.started:.1f} s, to free its connection"
        elif reason == "timeout":
            event = f"waited {now - hold.asked:.1f} s for a connection"
        elif len(self.waiting) > LONGEST_QUEUE:
            event = "found a full queue for a connection"
        else:
            event = "cannot block the event loop to wait for a connection"
            advice = " Use `def`, or an AsyncEngine."
        text = f"{name} {event} to {database}: {len(self.running)} of {self.capacity} are held"
        for top, held in Counter(each.lane for each in self.running).most_common(1):
            oldest = now - next(each.started for each in self.running if each.lane is top)
            text += f", {held} of them by {top.spec.name} (oldest {oldest:.1f} s)"
        return f"{text}.{advice}"
