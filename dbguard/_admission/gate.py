"""One engine's gate, which joins the parts of admission. `Admission` holds its lock."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

from dbguard._admission.backlog import LASTING
from dbguard._admission.breaker import WINDOW, Breaker, State
from dbguard._admission.brief_queue import BriefQueue
from dbguard._admission.classifier import Classifier
from dbguard._admission.controller import Controller
from dbguard._admission.dispatcher import Dispatcher
from dbguard._admission.fleet import Fleet
from dbguard._admission.holds import Holds
from dbguard._admission.lane import (
    CRITICAL,
    PING,
    POPULAR,
    QUICK,
    UNKNOWN_KEY,
    Lane,
    Permit,
    Waiter,
)
from dbguard._admission.ledger import Ask, Reply
from dbguard._admission.messages import breaker_open, explain, silence
from dbguard._admission.proofs import Proofs
from dbguard._admission.reclaim import Reclaimer
from dbguard._admission.room import Count
from dbguard._admission.scheduler import MOMENT, Scheduler
from dbguard._admission.server_limit import ServerLimit
from dbguard._admission.wait_policy import WaitPolicy
from dbguard._core.errors import Overloaded
from dbguard._core.lag import Lag
from dbguard._core.policy import LONGEST_QUEUE, SLOW, LaneSpec, Tier

TICK = 0.01
"""Seconds between checks of the holds, which bounds how late a slow one is noticed."""

OnChange = Callable[[str, State, str], None]
"""Takes a lane's name (empty for the engine's breaker), the new state and its cause."""


class Effects(Protocol):
    """Actions that a gate asks for. They are called under its lock, so must only queue work."""

    def breaker_changed(self, lane: str, state: State, cause: str) -> None: ...

    def budget_changed(self, budget: float, reason: str) -> None: ...

    def cancel(self, permit: Permit) -> None: ...

    def ping(self) -> None: ...

    def count(self, count: Count) -> None: ...

    @property
    def wake_fleet(self) -> Callable[[], object]: ...

    @property
    def processor_time(self) -> Callable[[], float]: ...


class Gate:
    def __init__(
        self, name: str, capacity: int, pool_timeout: float, now: float, effects: Effects
    ) -> None:
        self.name = name
        self.lanes: dict[LaneSpec, Lane] = {}
        self.lag = Lag()
        self.scheduler = scheduler = Scheduler(capacity)
        self.brief = BriefQueue(scheduler, lambda: effects.processor_time())
        self.classifier = Classifier(scheduler)
        self.controller = Controller(now, effects.budget_changed)
        self.reclaimer = Reclaimer(scheduler)
        self.wait_policy = WaitPolicy(scheduler, pool_timeout, self.lag)
        self.server_limit = ServerLimit(scheduler)
        self.fleet = fleet = Fleet(
            scheduler, self.classifier, self.controller, lambda: effects.wake_fleet()
        )
        self.classifier.presumes = lambda lane: fleet.binds and fleet.lanes.presumes(lane)
        self.proofs = Proofs(scheduler, fleet, lambda: effects.ping(), lambda: effects.wake_fleet())
        self.silent = False
        """The database answers nothing at all, so protected work is refused without waiting."""
        self.breaker = Breaker(LASTING, partial(effects.breaker_changed, ""))
        self.dispatcher = Dispatcher(
            scheduler, self.classifier, self.reclaimer, fleet, self.breaker, self.brief
        )
        self.holds = Holds(
            scheduler,
            self.classifier,
            self.controller,
            self.reclaimer,
            self.wait_policy,
            self.proofs,
            fleet,
            self.breaker,
        )
        self.returned_at = self.contended_at = self._pressed_at = -math.inf
        self.lost_at = -math.inf
        """When a connection last failed, or could not be opened."""
        self.shadows: dict[Permit, Waiter] = {}
        """In observe mode: each permit that would not have been granted, and its shadow waiter."""
        self._effects = effects
        self._ticked_at = now
        self._watched: set[Lane] = set()
        """Lanes that have verdicts to forget or a breaker to close."""

    def divide(self, reserve: int, fixed: bool, spare: int, now: float) -> None:
        scheduler = self.scheduler
        scheduler.reserve, scheduler.fixed, scheduler.spare = reserve, fixed, spare
        scheduler.divide()
        self.dispatcher.dispatch(now)

    def lane(self, spec: LaneSpec) -> Lane:
        if (lane := self.lanes.get(spec)) is None:
            breaker = Breaker(WINDOW, partial(self._effects.breaker_changed, spec.name))
            size = self.scheduler.size
            lane = self.lanes[spec] = Lane(spec, min(spec.limit or size, size), breaker)
        return lane

    def is_clear(self, lane: Lane, now: float) -> bool:
        """Whether there is room for any request of `lane`, so that who sent it does not matter."""
        scheduler = self.scheduler
        return (
            len(scheduler.permits) < (scheduler.budget if scheduler.slow else scheduler.clear_limit)
            and len(lane.permits) < lane.limit
            and lane.breaker.closed
            and self.breaker.closed
            and not (lane.slow_run or scheduler.waiting or self.silent)
            and not (self.fleet.binds and self.fleet.lanes.presumes(lane))
        )

    def take(self, spec: LaneSpec, owner: int, task_id: int, now: float) -> Permit | None:
        """Return a permit if the lane is clear. Otherwise the caller must use `ask`."""
        lane = self.lanes.get(spec) or self.lane(spec)
        if not self.is_clear(lane, now):
            return None
        lane.breaker.successes += 1
        return self.scheduler.add(Permit(lane, owner, task_id, lane.rank, now, now, now))

    def has_room(self, waiter: Waiter, now: float) -> bool:
        """Classify `waiter`, and say whether it could have a permit at once."""
        self.tick(now)
        self.contended_at = now
        self._watched.add(waiter.lane)
        self.classifier.classify(waiter, now)
        return self.scheduler.has_room(waiter, now) and not self.fleet.holds_back(waiter, now)

    def ask(self, waiter: Waiter, now: float) -> None:
        """Grant, refuse or queue `waiter`."""
        lane, scheduler = waiter.lane, self.scheduler
        unreachable = not self.breaker.closed and not self.breaker.start_probe(waiter.owner, now)
        if unreachable and waiter.sheddable:
            return self.dispatcher.refuse(waiter, "breaker", breaker_open(lane, self.breaker), now)
        if self.silent and waiter.sheddable and lane.spec.tier is Tier.PROTECTED:
            return self.dispatcher.refuse(waiter, "unreachable", silence(self.name), now)
        probing = not lane.breaker.closed and lane.breaker.start_probe(waiter.owner, now)
        room = self.has_room(waiter, now)
        if not room and scheduler.overloaded and self.fleet.last.members <= 1:
            self.classifier.offer_trial(waiter, now)
            room = waiter.trial and self.has_room(waiter, now)
        if room:
            # An open lane breaker only stops queueing, so a free permit is always used. But if a
            # slow lane refused work a moment ago, a free permit does not show recovery.
            between_turns = waiter.rank > QUICK and now - lane.backlog.refused_at < LASTING / 4
            if not (between_turns or lane.overruns):
                lane.breaker.succeeded(now, now)
            return self.dispatcher.grant(waiter, now)
        if waiter.rank > POPULAR:
            self._pressed_at = now
        waiter.nested = scheduler.is_holder(waiter.owner)
        if waiter.wake is None:
            return self._grant_or_refuse(waiter, now)
        if waiter.sheddable and not (probing or waiter.nested) and self._tripped(waiter, now):
            return self.dispatcher.refuse(waiter, "breaker", breaker_open(lane, lane.breaker), now)
        if scheduler.waiting_by_rank[waiter.rank] >= LONGEST_QUEUE and not waiter.must_finish:
            flow = lane.flows.get(waiter.key)
            # Refuse only the flow that filled the queue. Others may queue up to twice the limit.
            if (flow and len(flow) > lane.limit) or scheduler.waiting >= 2 * LONGEST_QUEUE:
                return self.dispatcher.refuse(
                    waiter, "full", self._explain(lane, "found a full queue", now), now
                )
        scheduler.enqueue(waiter)
        self.dispatcher.note_queue(waiter, 0, now)
        if waiter.nested:  # This waiter may have completed a deadlock.
            self.dispatcher.dispatch(now)
        return None

    def refuses(self, waiter: Waiter, now: float, *, last: bool = True) -> bool:
        """Whether a breaker would refuse this request's checkout. If so, count the refusal now."""
        lane = waiter.lane
        breaker = lane.breaker if self.breaker.closed else self.breaker
        if breaker is lane.breaker and not breaker.closed:
            room = self.has_room(waiter, now)
            if not self._tripped(waiter, now):
                return False
            # Space out the requests that pass. Until one reaches its checkout, all that follow
            # would see the same free permit.
            if (room or breaker.probe_due(now)) and now >= lane.next_passes_at:
                if last:
                    lane.next_passes_at = now + min(lane.mean_hold / lane.limit / 2, SLOW)
                return False
            self._pressed_at = now
        elif breaker.closed or breaker.probe_due(now):
            return False
        self.dispatcher.count_refusal(waiter, now)
        return True

    def observe(self, waiter: Waiter, now: float) -> Permit:
        """Let the caller go ahead at once, and queue a shadow waiter in its place."""
        waiter.shadow = True
        self.ask(waiter, now)
        if waiter.permit is not None:
            return waiter.permit
        permit = Permit(waiter.lane, waiter.owner, waiter.task_id, waiter.rank, now, now, now)
        permit.caller, permit.url = waiter.caller, waiter.url
        self.shadows[permit], waiter.shadow_permit = waiter, permit
        return permit

    def review(self, waiter: Waiter, now: float) -> float | None:
        """Seconds that `waiter` should sleep, or None once it has its permit or refusal."""
        lane = waiter.lane
        if now > waiter.asked and waiter.flow is not None:
            self.tick(now)
            self.dispatcher.look_after(waiter, now)
        if waiter.flow is None:
            return None
        deadline = self.wait_policy.deadline(waiter, now)
        if now >= deadline and self.fleet.promising(waiter, now) and lane.spec.wait is None:
            deadline = now + SLOW / 2
        if now < deadline:
            return self.wait_policy.poll_interval(waiter, deadline, now)
        if self.wait_policy.may_use_headroom(waiter, self.reclaimer.answered_at, now):
            self.scheduler.dequeue(waiter)
            self.dispatcher.grant(waiter, now)
            return None
        message = self._explain(lane, f"waited {now - waiter.since:.1f} s", now)
        if not waiter.provisional:
            self._lane_failed(lane, waiter.since, now, message)
        self.wait_policy.timed_out(lane, now)
        self.dispatcher.refuse(waiter, "timeout", message, now)
        self.dispatcher.dispatch(now)
        return None

    def hear(self, ask: Ask, reply: Reply | None, now: float) -> None:
        """Apply the ledger's reply to `fleet.ask`. It is None if the ledger was unreachable."""
        fleet, policy = self.fleet, self.wait_policy
        fleet.hear(ask, reply, now)
        if fleet.last.queued:
            policy.shared_returned_at = max(policy.shared_returned_at, fleet.moved_at)
        self.scheduler.allowed = self.controller.budget
        self.scheduler.divide()
        self.dispatcher.dispatch(now)
        if fleet.room.pooled:
            count = fleet.room.begin(
                fleet.last, fleet.worker, fleet.counted(), self.lane(PING), now
            )
            if count is not None:
                self._effects.count(count)

    def pinged(self, permit: Permit, now: float) -> None:
        """Take back the permit of a ping whose connection has been returned."""
        self.scheduler.take_back(permit)
        self.dispatcher.dispatch(now)
        self._effects.wake_fleet()
        if permit.answered:
            self.returned_at = now

    def withdraw(self, waiter: Waiter, now: float) -> None:
        """Remove a cancelled waiter, and take back any permit that it had just been granted."""
        self.brief.waiters.pop(waiter, None)
        self.dispatcher.leave(waiter, now)
        if waiter.permit is not None:
            self.scheduler.take_back(waiter.permit)
        self.dispatcher.dispatch(now)
        self.brief.serve(now)

    def connected(self, permit: Permit, now: float) -> None:
        """Note that `permit` has its connection. Needs no lock: a race only adds one ping."""
        permit.since = permit.lane.backlog.moved_at = now
        if now >= self.controller.ping_at:
            self.controller.assign_ping(permit, now)
        elif self.fleet.binds and self.fleet.room.explains_delay(now):
            permit.ping |= not permit.lane.critical

    def shadow_connected(self, permit: Permit, now: float) -> None:
        """Grant a quick shadow waiter whose caller queued in the pool, which decides the order."""
        waiter = self.shadows.get(permit)
        if waiter is None or now - waiter.asked < self.scheduler.threshold:
            return
        if self.review(waiter, now) is not None and waiter.rank <= QUICK:
            self.scheduler.dequeue(waiter)
            self.dispatcher.grant(waiter, now)

    def release(self, permit: Permit, now: float) -> None:
        """Take back a permit whose connection has been returned, and learn from its hold."""
        scheduler, lane, holds = self.scheduler, permit.lane, self.holds
        if not ((self.shadows and self._end_shadow(permit, now)) or scheduler.take_back(permit)):
            return
        permit.ended = self.returned_at = now
        if (
            permit.caller is None
            and now - permit.since < SLOW
            and not (scheduler.waiting or lane.slow_run or permit.overran)
            and lane not in scheduler.computing
        ):
            holds.uneventful[lane].append(permit)
        else:
            if holds.uneventful:
                holds.catch_up()
            holds.learn(permit)
            if scheduler.waiting:
                self.dispatcher.pass_on(permit, now)
        if now - self._ticked_at >= TICK:
            self.tick(now)
        elif self.brief.waiters:
            self.brief.serve(now)

    def unused(self, permit: Permit, now: float, failure: Overloaded | None) -> None:
        """Take back a permit that got no connection. A `failure` counts against a breaker."""
        if not (self._end_shadow(permit, now) or self.scheduler.take_back(permit)):
            return
        if failure is not None and failure.reason == "timeout":
            self.overran(permit, now, str(failure))
        elif failure is not None:
            self.unreachable(permit.granted, str(failure), now)
        self.breaker.abandon_probe(permit.owner)
        self.dispatcher.reclassify(permit, now)
        self.dispatcher.dispatch(now)
        self.brief.serve(now)

    def unreachable(self, began: float, cause: str, now: float) -> None:
        self.breaker.failed(began, now, cause)
        for lane in self.lanes.values() if self.breaker.state == "open" else ():
            for waiter in [w for flow in lane.flows.values() for w in flow.queue if w.sheddable]:
                self.dispatcher.refuse(waiter, "breaker", breaker_open(lane, self.breaker), now)

    def server_full(self, permit: Permit, idle: int, now: float) -> bool:
        """Shrink to the server's connection limit. True if there are open ones to wait for."""
        open_ = len(self.scheduler.permits) - 1 + idle
        if not open_ or not self.scheduler.take_back(permit):
            return False
        self.server_limit.reached(open_, now, victim=permit.lane.critical or not permit.lane.held)
        self.breaker.abandon_probe(permit.owner)
        return True

    def overran(self, permit: Permit, now: float, cause: str) -> None:
        """Count a timeout of the pool or a pooler, or a statement that the server stopped."""
        self.holds.catch_up()
        lane, breaker = permit.lane, permit.lane.breaker
        if breaker.closed and not permit.overran:
            breaker.successes = max(0, breaker.successes - 1)  # The grant was counted as a success.
        permit.overran, lane.backlog.refused_at, self.dispatcher.refused_at = True, now, now
        self._lane_failed(lane, permit.granted, now, cause)
        lane.overruns = not breaker.closed

    def stopped(self, permit: Permit, now: float, *, observed: bool) -> None:
        """Count a statement that was cancelled or kept from a hot row, or would have been."""
        permit.lane.would_refuse += observed
        permit.lane.refused += not observed
        self.dispatcher.refused_at = permit.lane.stopped_at = now

    def keep_up(self, now: float) -> None:
        """Do the upkeep for shadow waiters and for holds, which have no timers of their own."""
        self.tick(now)
        for waiter in self.shadows.values():
            self.review(waiter, now)

    def tick(self, now: float) -> None:
        """Do the periodic upkeep. Any call into the gate may run this, so it needs no timer."""
        if self.holds.uneventful:
            self.holds.catch_up()
        scheduler, passed = self.scheduler, now - self._ticked_at
        if passed < TICK:
            return
        self._ticked_at = now
        overhead = self.controller.overhead(now, pooled=self.fleet.room.pooled)
        scheduler.advance = SLOW + overhead
        scheduler.threshold = scheduler.advance + self.lag.slack(now)
        for permit in list(scheduler.permits):
            if not permit.slow and now - permit.since > scheduler.threshold and permit.owner:
                self.holds.turned_slow(permit, now)
                self.dispatcher.reclassify(permit, now)
            elif permit.slow and permit.rank is CRITICAL:
                self.holds.busy[CRITICAL] += passed
            unproved = permit.owner and not permit.proved and now - permit.since > MOMENT
            if unproved and permit not in self.controller.pings:
                self.proofs.review(permit, now)
        if self.fleet.room.pooled and (scheduler.slow or self.fleet.others(now)):
            counted = self.fleet.counted()
            crowded = self.fleet.room.is_crowded(self.fleet.last, counted, now)
            for permit in counted:
                permit.crowding = crowded and not permit.shared
        self.holds.update_need(passed)
        if now >= self.controller.due:
            self._control(now)
        scheduler.divide()
        self.reclaimer.review(now)
        if scheduler.waiting:
            self.dispatcher.dispatch(now)
        troubled = self.silent or scheduler.overloaded or self.fleet.binds or scheduler.slow
        self.brief.review(now, passed, calm=self.breaker.closed and not troubled)
        for permit in self.reclaimer.choose(now) if scheduler.slow else ():
            self._effects.cancel(permit)

    def _control(self, now: float) -> None:
        scheduler, controller = self.scheduler, self.controller
        others, last = self.fleet.others(now), self.fleet.last
        queued = any(scheduler.waiting_by_rank[POPULAR + 1 :])
        controller.review(
            now,
            sum(permit.rank is not UNKNOWN_KEY for permit in scheduler.slow) + others,
            (scheduler.shared - scheduler.spare) * max(1, last.members),
            pressed=queued or now - self._pressed_at < LASTING / 2 or bool(others and last.queued),
            lagging=self.lag.slack(now) > SLOW / 2 or self.fleet.room.explains_delay(now),
            readings=max(1, last.members).bit_length(),
        )
        scheduler.allowed = controller.budget
        scheduler.assure(more=queued, harmless=now - self.dispatcher.behind_at > 2 * LASTING)
        if others and controller.wants_ping():
            self._effects.ping()
        self.server_limit.review(now)
        for lane in list(self._watched):
            # A lane whose traffic has stopped sends no probe, and would look broken for ever.
            if not lane.breaker.closed and now - lane.backlog.refused_at > WINDOW:
                lane.breaker.close(now)
            if lane.breaker.closed:
                lane.overruns = False
                if now - self.contended_at > WINDOW and not lane.waiting:
                    lane.verdicts.clear()
                    self._watched.remove(lane)

    def _tripped(self, waiter: Waiter, now: float) -> bool:
        """Whether an open lane breaker stops `waiter`: it is a suspect, or protected and stuck."""
        lane = waiter.lane
        stuck = lane.spec.tier is Tier.PROTECTED and now - self.scheduler.quick_at > 2 * SLOW
        return not lane.breaker.closed and (waiter.rank > QUICK or stuck)

    def _lane_failed(self, lane: Lane, began: float, now: float, cause: str) -> None:
        if lane.sheddable:
            lane.breaker.failed(began, now, cause)
            self._watched.add(lane)

    def _grant_or_refuse(self, waiter: Waiter, now: float) -> None:
        """Grant or refuse at once, for a caller that cannot wait.

        The caller may exceed the budget. If it must not be refused, it takes any unused connection.
        """
        lane, scheduler = waiter.lane, self.scheduler
        if waiter.sheddable:
            room = scheduler.free() > 0 and (waiter.nested or lane.held < lane.limit)
        else:
            # Allow one extra permit if a thread may return a connection while the caller blocks.
            threads = any(not permit.task_id for permit in scheduler.permits)
            room = scheduler.in_use() < scheduler.capacity + threads
        if room:
            return self.dispatcher.grant(waiter, now)
        message = self._explain(lane, "cannot block the event loop to wait", now)
        self._lane_failed(lane, waiter.asked, now, message)
        return self.dispatcher.refuse(
            waiter, "full", f"{message} Use `def`, or an AsyncEngine.", now
        )

    def _end_shadow(self, permit: Permit, now: float) -> bool:
        waiter = self.shadows.pop(permit, None)
        if waiter is not None:
            self.review(waiter, now)
            self.withdraw(waiter, now)
        return waiter is not None

    def _explain(self, lane: Lane, event: str, now: float) -> str:
        return explain(self.name, self.scheduler, lane, event, now)
