"""One engine's gate, which joins the forecast, the queue, reclaim, capacity and the breakers."""

import math
from collections import deque
from collections.abc import Hashable
from functools import partial
from typing import Protocol

from dbguard._admission import reclaim, refusals
from dbguard._admission.breaker import WINDOW, Breaker, State
from dbguard._admission.capacity import Capacity
from dbguard._admission.forecast import MEMORY
from dbguard._admission.hold import BATCH, LASTING, LATE, NOTICEABLE, RECENT, TICK, Hold, Lane
from dbguard._admission.queue import Queue
from dbguard._admission.room import Room
from dbguard._core.errors import Reason
from dbguard._core.policy import LONGEST_QUEUE, LaneSpec, Tier


class Effects(Protocol):
    """What a gate asks of its adapter. None of these may block, raise or call the gate."""

    def identify(self, hold: Hold) -> None:
        """Set the hold's `caller` and `keys`."""

    def wake(self, hold: Hold) -> None:
        """A waiter's stage has become "running" or "refused"."""

    def cancel(self, hold: Hold) -> None:
        """Stop the hold's statement on the server, and raise `hold.refusal` in its place."""

    def breaker_changed(self, lane: str, state: State, cause: str) -> None:
        """`lane` is empty for the engine's own breaker."""

    def budget_changed(self, budget: float, reason: str) -> None: ...


class Gate(Room):
    def __init__(self, name: str, size: int, pool_timeout: float, effects: Effects) -> None:
        super().__init__(name, size, pool_timeout)
        self.observing = False
        self.share = math.inf
        """How many connections the fleet lets this worker's costly work hold."""
        self.pooler_share = math.inf
        """The same behind a pooler, for work that can yield."""
        self.others = 0
        """How many connections costly work holds in other workers."""
        self.lag = 0.0
        """Seconds by which this process is running late."""
        self.silent = False
        """The database answers nothing at all, so protected work is refused without waiting."""
        self.calm = True
        """Nothing is unusually slow, so it does not matter who has sent a request."""
        self.due = -math.inf
        """When the next tick should run."""
        self.lanes: dict[LaneSpec, Lane] = {}
        self.breaker = Breaker(LASTING, partial(effects.breaker_changed, ""))
        self.hindered: deque[Hold] = deque(maxlen=16 * BATCH)
        """The holds that have lately waited for long or been refused, for monitoring to count."""
        self._effects = effects
        self._queue = Queue()
        self._capacity = Capacity(effects.budget_changed)
        self.waiting = self._queue.waiting
        self._ended: list[Hold] = []
        self._tripped: set[Lane] = set()
        self._ticked_at = self._grows_at = -math.inf
        self._deserted_at = -math.inf
        """When a client last gave up in an overload. Its retry must not join the same backlog."""

    def lane(self, spec: LaneSpec) -> Lane:
        if (lane := self.lanes.get(spec)) is None:
            breaker = Breaker(WINDOW, partial(self._effects.breaker_changed, spec.name))
            lane = self.lanes[spec] = Lane(spec, breaker)
        return lane

    def take(self, hold: Hold) -> bool:
        """Start `hold` if any request of its lane could start now. Otherwise it must `ask`."""
        lane, running = hold.lane, self.running
        if (
            len(running) < self.capacity - self.reserve - 1
            and lane.held < lane.limit
            and self.calm
            and self.breaker.closed
            and not (self.waiting or self.silent or lane.overruns)
            and self.share == math.inf
            and not (lane.yields and self.pooler_share < math.inf)
        ):
            # This is `force` inlined for speed, because it runs on every calm request.
            hold.stage, hold.started, running[hold] = "running", hold.asked, None
            lane.held += 1
            self.demand.arrivals.append(hold)
            return True
        return False

    def force(self, hold: Hold, now: float) -> None:
        """Start `hold`, whatever the limits."""
        if hold.line is not None:
            self._queue.remove(hold)
            self.demand.served.append(hold)
            hold.lane.moved_at = now
            if now - hold.asked > LATE:
                self.hindered.append(hold)
        hold.stage, hold.started, self.running[hold] = "running", now, None
        hold.lane.held += 1

    def ask(self, hold: Hold, now: float) -> None:
        """Start, refuse or queue `hold`, as its stage then shows."""
        lane, hold.stage = hold.lane, "waiting"
        lane.nests |= hold.nested
        sheddable = hold.refusable and lane.spec.sheddable
        if reason := self._breaker_objects(hold, sheddable, now):
            self._refuse(hold, reason, now)
            if not self.observing:
                return
        self._line_up(hold)
        self.demand.arrivals.append(hold)
        self.demand.joined.append(hold)
        if hold.can_wait:
            self._dispatch(now, hold)
        elif len(self.running) >= self.capacity or (sheddable and lane.held >= lane.limit):
            self._refuse(hold, "full", now)
        else:
            self.force(hold, now)
        if hold.stage != "waiting" or hold.refusal is not None:
            return
        if sheddable and hold.costly and not (lane.breaker.closed or hold.nested):
            self._refuse(hold, "breaker", now)
        elif hold.refusable and len(self.waiting) > LONGEST_QUEUE * (1 if hold.costly else 2):
            self._refuse(hold, "full", now)
        else:
            self._follow_up(hold, now)

    def release(self, hold: Hold, now: float, used: bool = True) -> None:
        """Take back a hold at any stage. It is learned from if it has `used` a connection."""
        if hold.stage == "running":
            del self.running[hold]
            hold.lane.held -= 1
            if used:
                self._ended.append(hold)
                self.returned_at = now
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
            hold.held_back = held_back and hold.refusal is None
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
        self._capacity.may_cut = not self.demand.behind_pooler
        self._capacity.review(used + self.others, most, now, wanted=wanted, lag=self.lag)
        if self.capacity < self.size and now >= self._grows_at:
            self.capacity, self._grows_at = self.capacity + 1, now + LASTING
        for hold in self._queue.due(now):
            self._review(hold, now)
        for hold in self.running if self.observing else ():
            if hold.held_back and now >= self.deadline(hold):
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
        # In calm times a few holds from each tick show as much as hundreds.
        step = 1 + len(ended) // MEMORY if self.calm else 1
        for number, hold in enumerate(ended):
            lane = hold.lane
            lane.waits.add(hold.started - hold.asked)
            lane.holds.add(hold.ended - hold.started)
            lane.breaker.successes += not hold.overran
            lane.overruns &= hold.overran or hold.costly
            if not (number % step and self.forecast.routes[lane].count):
                finished = hold.refusal is None or self.observing
                self.forecast.learn(hold, calm=not self.demand.overloaded, finished=finished)

    def deadline(self, hold: Hold) -> float:
        return refusals.deadline(self, hold, self.lag)

    def sheds(self, lane: Lane, now: float) -> bool:
        """Whether the lane's work is being refused, so that a stale copy should stand in."""
        return now - lane.refused_at < LASTING or not self.breaker.closed or self.silent

    @property
    def delayed(self) -> bool:
        """Whether cheap statements are late by enough for users to notice."""
        return self._capacity.delay >= NOTICEABLE

    @property
    def idle(self) -> bool:
        """Whether ticks may stop until the next hold."""
        busy = self.running or self.waiting or self._ended or self.demand.arrivals or self._tripped
        return self.calm and not busy

    @property
    def wants_sample(self) -> bool:
        """Whether costly work could be cut, so that a ping on each tick or two would be of use."""
        running = self._capacity.may_cut and self.costly[0] + self.others > 1
        return running or self.budget < math.inf

    @property
    def budget(self) -> float:
        """How many connections this worker has found that costly work may hold."""
        return self._capacity.budget

    @property
    def costly(self) -> tuple[int, int]:
        """How many costly holds are running, and how many are waiting."""
        now = self._ticked_at
        active = (h for h in list(self.running) if h.executing or not h.is_for_good(now))
        return sum(hold.worth(now) > LATE for hold in active), self._queue.costly

    def limit(self, lane: Lane) -> int:
        """How many connections the lane's ordinary requests may hold now."""
        most = min(lane.limit, self.capacity - (0 if lane.critical else self.reserve))
        if (cost := self.forecast.routes[lane].cost) > LATE and not lane.critical:
            most = min(most, self.budget, most if self.calm else self.allowance(cost))
        return max(1, int(most))

    def _breaker_objects(self, hold: Hold, sheddable: bool, now: float) -> Reason | None:
        lane = hold.lane
        if not (self.breaker.closed or self.breaker.start_probe(hold.owner, now)) and sheddable:
            return "breaker"
        if sheddable and self.silent and lane.spec.tier is Tier.PROTECTED:
            return "unreachable"
        if sheddable and lane.overruns and lane.held and not (hold.nested or lane.breaker.closed):
            return "breaker"
        return None

    def _estimate(self, now: float) -> None:
        forecast, demand = self.forecast, self.demand
        self.catch_up()
        for hold in self.running:
            self._identify(hold)
        forecast.refit(self.running, self._queue.culprits, now)
        every = 2 * NOTICEABLE if not self.calm else LATE if demand.joined else LASTING
        if now - demand.measured_at >= every:
            lost = sum(hold.is_for_good(now) for hold in self.running)
            demand.measure(max(self.capacity - lost, 1e-3), now, queueing=bool(self.waiting))
        for hold in self.running:
            demand.appraise(hold)
        slow = any((h.unusual or h.overdue) and not h.is_for_good(now) for h in self.running)
        self.calm = not (slow or forecast.blamed or demand.overloaded or self.budget < math.inf)

    def _identify(self, hold: Hold) -> None:
        if not hold.identified:
            self._effects.identify(hold)
            self.forecast.mark(hold)

    def _line_up(self, hold: Hold) -> None:
        if not self.calm:
            self._identify(hold)
        self.demand.appraise(hold)
        lane = hold.lane
        untried = lane.held > 0 and not self.forecast.routes[lane].count
        self._queue.put(hold, apart=untried or lane.nests or lane.limit < math.inf)

    def _review(self, hold: Hold, now: float) -> None:
        """Refuse a waiter, or price it again."""
        if hold.refusable and hold.gone:
            self._refuse(hold, "gone", now)
        elif hold.refusable and hold.lane.spec.sheddable and self.breaker.state == "open":
            self._refuse(hold, "breaker", now)
        if hold.stage == "waiting":
            self._line_up(hold)
            self._follow_up(hold, now)
        if hold.stage == "refused":
            self._effects.wake(hold)

    def _follow_up(self, hold: Hold, now: float) -> None:
        """Refuse a waiter whose time is up. The longer another has waited, the later its review."""
        if now >= (deadline := self.deadline(hold)):
            self._refuse(hold, "timeout", now)
        if hold.stage == "waiting":
            pause = min(max(LATE if self.calm else TICK / 2, (now - hold.asked) / 4), LASTING)
            self._queue.review_at(hold, min(now + pause, deadline if deadline > now else math.inf))

    def _dispatch(self, now: float, asking: Hold | None = None) -> None:
        """Start waiters while any may start."""
        while self.waiting and len(self.running) < self.capacity and not self.observing:
            only_reserve = len(self.running) >= self.capacity - self.reserve > 0
            plain = now - self._ticked_at > LASTING  # The forecasts are stale.
            if only_reserve and not (plain or self._queue.has_claim_to_reserve(now)):
                return
            overloaded = self.demand.overloaded or now - self._deserted_at < RECENT
            for hold in self._queue.heads(now, overloaded=overloaded):
                if plain or self._may_start(hold, now):
                    break
            else:
                return
            if hold.refusable and hold.gone and hold.refusal is None:
                self._refuse(hold, "gone", now)
            else:
                self.force(hold, now)
            if hold is not asking:
                self._effects.wake(hold)

    def _may_start(self, hold: Hold, now: float) -> bool:
        if not self.calm:  # It is about to be compared with holds whose prices are newer.
            self._identify(hold)
            self.demand.appraise(hold)
        if hold.costly and not (hold.nested or hold.lane.critical):
            in_pooler = self.pooler_share if hold.lane.yields else math.inf
            budget = min(self.budget, self.share, in_pooler)
            if budget < math.inf and self.costly[0] >= budget:
                return False
        return self.admits(hold, now)

    def _make_room(self, now: float) -> None:
        """End a deadlock that the gate itself has caused, or cancel a read."""
        stuck = self.deadlocked(self._queue.nested, now) if self._queue.nested else None
        if stuck is not None and not self.observing:
            self.force(stuck, now)
            self._effects.wake(stuck)
        elif hold := reclaim.victim(self, self._queue.heads(now, overloaded=False), now):
            self._refuse(hold, "gone" if hold.gone else "cancelled", now)
            if not self.observing:
                self._effects.cancel(hold)

    def _refuse(self, hold: Hold, reason: Reason, now: float) -> None:
        if hold.refusal is not None:
            return
        lane, hold.refusal = hold.lane, refusals.refusal(self, self.breaker, hold, reason, now)
        if reason == "timeout":
            self._count_failure(hold, str(hold.refusal), now)
        elif reason != "gone":
            lane.refused_at = now
        elif self.demand.overloaded:
            self._deserted_at = now
        self.hindered.append(hold)
        lane.would_refuse += self.observing
        lane.refused += not self.observing
        if hold.stage == "waiting" and not self.observing:
            self._queue.remove(hold)
            hold.stage = "refused"
            lane.waits.add(now - hold.asked)

    def _count_failure(self, hold: Hold, cause: str, now: float) -> None:
        lane, hold.overran = hold.lane, True
        lane.refused_at = now
        if lane.spec.sheddable:
            lane.breaker.failed(hold.asked, now, cause)
            self._tripped.add(lane)
