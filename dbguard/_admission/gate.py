"""The decisions of one engine's gate. Not thread-safe: `Admission` holds the lock."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from dbguard._admission.breaker import FIRST_PAUSE, WINDOW, Breaker, State
from dbguard._admission.lane import PING, Lane, Permit, Waiter
from dbguard._admission.limits import Limits
from dbguard._admission.messages import breaker_open, explain
from dbguard._admission.pooler import Pooler, Survey
from dbguard._admission.scheduler import Scheduler
from dbguard._admission.server_limit import ServerLimit
from dbguard._admission.wait_policy import LONGEST_WAIT, SHEDDING_LASTS, SHORTEST_POLL, WaitPolicy
from dbguard._core.errors import Overloaded, Reason
from dbguard._core.policy import LONGEST_QUEUE, PROTECTED_WAIT, LaneSpec, Tier

CONNECT_PROBE_DEADLINE = 1.0
FOLD_AT = 512
OPENS_WITHIN = 0.15
SPARE_LENT_FOR = 0.025

_owner = attrgetter("owner")

OnChange = Callable[[str, State, str], None]
"""Takes a lane's name (empty for the engine's breaker), the new state and its cause."""


class Gate:
    def __init__(
        self, name: str, capacity: int, pool_timeout: float, now: float, on_change: OnChange
    ) -> None:
        self.name = name
        self.lanes: dict[LaneSpec, Lane] = {}
        self.wait_policy = WaitPolicy(pool_timeout)
        self.scheduler = Scheduler(capacity, self.wait_policy.lag)
        self.limits = Limits(self.scheduler, now)
        self.server_limit = ServerLimit(self.scheduler)
        self.pooler = Pooler(self.scheduler)
        self.breaker = Breaker(CONNECT_PROBE_DEADLINE, partial(on_change, ""))
        self.returned_at = -math.inf
        self.shadows: dict[Permit, Waiter] = {}
        """Permits that were not granted, and what would be happening to their holders."""
        self._on_change = on_change
        self._tripped: set[Lane] = set()

    def divide(self, reserve: int, spare: int, now: float) -> None:
        self.scheduler.reserve, self.scheduler.spare = reserve, spare
        self.scheduler.resize(self.scheduler.capacity)
        self._dispatch(now)

    def lane(self, spec: LaneSpec) -> Lane:
        if spec not in self.lanes:
            capacity = self.scheduler.size
            ceiling = min(spec.limit or capacity, capacity)
            limit = ceiling if spec.tier is Tier.CRITICAL else self.limits.first(ceiling)
            breaker = Breaker(LONGEST_WAIT, partial(self._on_change, spec.name))
            self.lanes[spec] = Lane(spec, limit, ceiling, breaker)
        return self.lanes[spec]

    def take(self, spec: LaneSpec, owner: int, task_id: int, now: float) -> Permit | None:
        """A permit, if nothing at all stands in the way. Otherwise the caller must `ask`."""
        lane = self.lanes.get(spec) or self.lane(spec)
        breaker = lane.breaker
        if breaker.closed and self.breaker.closed and self.scheduler.has_room(lane, now):
            breaker.successes += 1
            return self.scheduler.grant(lane, owner, task_id, now, now)
        return None

    def ask(self, waiter: Waiter, now: float) -> None:
        """Grant, refuse or queue `waiter`."""
        self.tick(now)
        lane, scheduler = waiter.lane, self.scheduler
        unreachable = not self.breaker.closed and not self.breaker.start_probe(waiter.owner, now)
        if unreachable and waiter.sheddable:
            self._refuse(waiter, "breaker", breaker_open(lane, self.breaker), now)
            return
        probing = lane.breaker.start_probe(waiter.owner, now)
        if scheduler.has_room(lane, now):
            # An open lane breaker stops queueing, not work: a free permit is always used. But a
            # slow lane that turned work away a moment ago has not recovered, it is between turns.
            recovered = self.wait_policy.moving(lane, now) or now - lane.refused_at > FIRST_PAUSE
            if recovered and not lane.stopped:
                lane.breaker.succeeded(now, now)
            self._grant(waiter, now)
            return
        self.limits.pressed[lane] = None
        waiter.nested = waiter.owner in map(_owner, scheduler.permits)
        if waiter.nested:
            lane.nests, lane.spare_until = True, -math.inf
        if waiter.wake is None:
            self._grant_or_refuse(waiter, now)
        elif not (lane.breaker.closed or probing or waiter.nested) and waiter.sheddable:
            self._refuse(waiter, "breaker", breaker_open(lane, lane.breaker), now)
        elif lane.waiting >= LONGEST_QUEUE and not waiter.must_finish:
            self._refuse(
                waiter,
                "full",
                explain(self.name, self.scheduler, lane, "found a full queue", now),
                now,
            )
        else:
            self.wait_policy.joining(waiter, now)
            scheduler.enqueue(waiter)
            if lane.first:  # It may have closed a deadlock.
                self._dispatch(now)

    def refuses(self, spec: LaneSpec, now: float) -> bool:
        """Refuse a request ahead of its checkout, if a breaker would refuse that."""
        self.tick(now)
        lane = self.lanes.get(spec)
        if lane is None:
            return False
        breaker = lane.breaker if self.breaker.closed else self.breaker
        if breaker.closed or breaker.probe_due(now):
            return False
        if breaker is lane.breaker:
            if self.scheduler.has_room(lane, now):
                return False
            self.limits.pressed[lane] = None
        lane.refused += 1
        self.wait_policy.refused(lane, now)
        return True

    def observe(self, waiter: Waiter, now: float) -> Permit:
        """Let the caller go ahead at once, and queue a shadow waiter in its place."""
        waiter.shadow, self.scheduler.pooled = True, False  # It can start no survey.
        self.ask(waiter, now)
        if waiter.permit is not None:
            return waiter.permit
        permit = Permit(waiter.lane, waiter.owner, waiter.task_id, now, now, now)
        self.shadows[permit] = waiter
        return permit

    def review_shadows(self, now: float) -> None:
        for waiter in self.shadows.values():
            if not (waiter.permit or waiter.refusal):
                self.review(waiter, now)

    def _end_shadow(self, permit: Permit, now: float) -> bool:
        waiter = self.shadows.pop(permit, None)
        if waiter is not None:
            self.review(waiter, now)
            self.withdraw(waiter, now)
        return waiter is not None

    def review(self, waiter: Waiter, now: float) -> float | None:
        """Seconds that `waiter` should sleep, or None once it has its permit or refusal."""
        lane = waiter.lane
        if not (waiter.permit or waiter.refusal) and self.wait_policy.just_came(waiter, now):
            return SHORTEST_POLL
        self.tick(now)
        self._allow_for_opening(lane, now)
        deadline = self.wait_policy.deadline(waiter, now)
        if now >= min(deadline, waiter.asked + PROTECTED_WAIT):
            self.limits.fit(lane, now, self.wait_policy.lag)
            self._dispatch(now)
            if self.pooler.promising(lane, now):
                lane.moving_until = max(lane.moving_until, now + SHORTEST_POLL)
                deadline = self.wait_policy.deadline(waiter, now)
        if waiter.permit or waiter.refusal:
            return None
        if now < deadline:
            return self.wait_policy.poll_interval(waiter, deadline, now)
        kept = self.scheduler.spare if lane.held and not waiter.nested else 0
        if waiter.must_finish and self.scheduler.free() > kept and lane.held < lane.ceiling:
            self.scheduler.dequeue(waiter)  # The pool would not have timed it out.
            self._grant(waiter, now)
            return None
        message = explain(
            self.name, self.scheduler, lane, f"waited {now - waiter.since:.1f} s", now
        )
        self._lane_failed(lane, waiter.asked, now, message)
        self._refuse(waiter, "timeout", message, now)
        self._dispatch(now)
        return None

    def survey(self, lane: Lane, now: float) -> Survey | None:
        """What a waiter that is `unproven` is to start before each sleep."""
        return self.pooler.begin(lane, self.lane(PING), now, self.wait_policy.lag.seconds(now))

    def surveyed(self, permit: Permit, now: float) -> None:
        """The connection of a ping has come back."""
        self.release(permit, now)
        grown = self.pooler.conclude(now)
        self._dispatch(now)
        if grown is not None and grown.waiting and (wake := grown.head().wake):
            wake()  # To start the next survey.

    def withdraw(self, waiter: Waiter, now: float) -> None:
        """`waiter` was cancelled, perhaps just after it was granted a permit."""
        self._leave(waiter)
        if waiter.permit is not None:
            self.scheduler.take_back(waiter.permit)
        self._dispatch(now)

    def connected(self, permit: Permit, now: float) -> None:
        """It needs no lock: a race makes one ping too many, no more."""
        permit.since = now
        if now >= self.limits.ping_at:
            self.limits.assign_ping(permit, now)

    def release(self, permit: Permit, now: float) -> None:
        """The connection has come back."""
        scheduler = self.scheduler
        if not (scheduler.take_back(permit) or self._end_shadow(permit, now)):
            return
        lane = permit.lane
        hold = now - permit.since
        lane.holds.recent.append(hold)
        (waits := lane.waits.recent).append(permit.since - permit.asked)
        if len(waits) > FOLD_AT:
            lane.fold()
        weight = 0.2 if lane.mean_hold else 1.0
        lane.mean_hold += (hold - lane.mean_hold) * weight
        lane.mean_sql += (permit.sql - lane.mean_sql) * weight
        self.returned_at = lane.moved_at = now
        if lane.critical:
            self.limits.critical.samples.append((lane, hold))
        else:
            self.wait_policy.shared_returned_at = now
        if lane.proven > 1:
            self.pooler.returned(lane, now)
        if now >= self.limits.due:
            self.tick(now)
        if scheduler.queued:
            for other in scheduler.queued:
                # A lane that holds nothing is next in line, so any lane's progress is its own.
                if other is lane or not (other.held or lane.critical):
                    self.wait_policy.returned(other, hold, now)
            if lane.waiting and hold < PROTECTED_WAIT:
                self.limits.reward(lane, hold, now)
                if lane.sheddable and lane.mean_hold < PROTECTED_WAIT and now >= lane.spare_until:
                    self._lend_spare(lane, now)
            self._dispatch(now)
        if not lane.breaker.closed:
            if permit.sql and not permit.overran:
                lane.stopped = False
            if not lane.waiting:
                self.wait_policy.returned(lane, hold, now)

    def unused(self, permit: Permit, now: float, failure: Overloaded | None) -> None:
        """No connection came of `permit`. Without a `failure` that counts as nothing."""
        if not (self.scheduler.take_back(permit) or self._end_shadow(permit, now)):
            return
        if failure is not None and failure.reason == "timeout":
            self.overran(permit, now, str(failure))
        elif failure is not None:
            self.breaker.failed(permit.granted, now, str(failure))
            if self.breaker.state == "open":
                for lane in list(self.scheduler.queued):
                    self._flush(lane, self.breaker, now)
        self.breaker.abandon_probe(permit.owner)
        self._dispatch(now)

    def server_full(self, permit: Permit, idle: int, now: float) -> bool:
        """The server allows no more connections. True if there are others to wait for."""
        open_ = len(self.scheduler.permits) - 1 + idle
        if not open_ or not self.scheduler.take_back(permit):
            return False
        self.server_limit.reached(open_, now, victim=permit.lane.critical or not permit.lane.held)
        self.breaker.abandon_probe(permit.owner)
        return True

    def overran(self, permit: Permit, now: float, cause: str) -> None:
        """The pool or a pooler timed out, or the server stopped a statement."""
        lane, breaker = permit.lane, permit.lane.breaker
        if breaker.closed and not permit.overran:
            breaker.successes = max(0, breaker.successes - 1)  # Its grant was counted as one.
        permit.overran = True
        self.wait_policy.refused(lane, now)
        self._lane_failed(lane, permit.granted, now, cause)
        if not breaker.closed:
            lane.stopped, lane.limit = True, 1

    def _lane_failed(self, lane: Lane, began: float, now: float, cause: str) -> None:
        if not lane.sheddable:
            return
        was_closed = lane.breaker.closed
        lane.breaker.failed(began, now, cause)
        if was_closed and not lane.breaker.closed:
            self._tripped.add(lane)
            self._flush(lane, lane.breaker, now)

    def calm(self, lane: Lane, now: float) -> bool:
        """Whether `lane` is shedding nothing, and is not about to."""
        if not (self.breaker.closed and lane.breaker.closed):
            return False
        if self.wait_policy.shedding(lane, now) or now - lane.cut_at < SHEDDING_LASTS:
            return False
        self._allow_for_opening(lane, now)
        beyond_reach = lane.waiting > max(0, self.scheduler.free() - self.scheduler.spare)
        return not beyond_reach or self.wait_policy.moving(lane, now)

    def bring_up_to_date(self, now: float) -> None:
        """Before the gate's figures are read."""
        self.tick(now)
        for lane in self.lanes.values():
            lane.fold()

    def tick(self, now: float) -> None:
        """Periodic upkeep. Whoever comes by does it, so the gate needs no timer."""
        if now < self.limits.due:
            return
        self.server_limit.review(now)
        self.pooler.review(self.limits.pressed, now)
        self.limits.review(now, self.wait_policy.lag)
        for lane in list(self._tripped):
            # A lane whose traffic has stopped sends no probe, and would look broken for ever.
            if not lane.breaker.closed and now - lane.refused_at > WINDOW:
                lane.breaker.close(now)
            if lane.breaker.closed:
                lane.stopped = False
                self._tripped.remove(lane)
        self._dispatch(now)

    def _lend_spare(self, lane: Lane, now: float) -> None:
        """For a moment only, so that a lane whose work turns slow is unlikely to have it."""
        young = (now - p.since < PROTECTED_WAIT or p.lane.critical for p in self.scheduler.permits)
        if not lane.nests and all(young):
            lane.spare_until = now + SPARE_LENT_FOR

    def _allow_for_opening(self, lane: Lane, now: float) -> None:
        """A queue that waits for new connections to be opened has not stopped."""
        if lane.waiting and lane.moving_until <= now:
            for permit in self.scheduler.permits:
                if permit.lane is lane and permit.since == permit.granted:
                    lane.moving_until = max(lane.moving_until, permit.granted + OPENS_WITHIN)

    def _dispatch(self, now: float) -> None:
        while (waiter := self.scheduler.next_in_line(now)) is not None:
            self.scheduler.dequeue(waiter)
            if waiter.lane.breaker.closed:
                waiter.lane.breaker.successes += 1
            permit = self._grant(waiter, now)
            if waiter.wake is not None and not waiter.wake():
                self.scheduler.take_back(permit)

    def _grant(self, waiter: Waiter, now: float) -> Permit:
        waiter.lane.breaker.abandon_probe(waiter.owner)
        waiter.permit = self.scheduler.grant(
            waiter.lane, waiter.owner, waiter.task_id, waiter.asked, now
        )
        return waiter.permit

    def _grant_or_refuse(self, waiter: Waiter, now: float) -> None:
        """A caller that cannot wait may pass the moving limit. If it cannot be shed either, it
        takes any connection that is not in use."""
        lane, scheduler = waiter.lane, self.scheduler
        if not waiter.sheddable:
            # One too many, if a thread may return its own while the caller blocks.
            room = scheduler.in_use() < scheduler.capacity + any(
                not p.task_id for p in scheduler.permits
            )
        elif waiter.nested:
            room = scheduler.free() > 0
        else:
            room = scheduler.free() > scheduler.spare and lane.held < lane.ceiling
        if room:
            self._grant(waiter, now)
            return
        message = explain(
            self.name, self.scheduler, lane, "cannot block the event loop to wait", now
        )
        self._lane_failed(lane, waiter.asked, now, message)
        self._refuse(waiter, "full", f"{message} Use `def`, or an AsyncEngine.", now)

    def _flush(self, lane: Lane, breaker: Breaker, now: float) -> None:
        message = breaker_open(lane, breaker)
        if lane.sheddable:
            for waiter in list(lane.queue):
                self._refuse(waiter, "breaker", message, now)

    def _refuse(self, waiter: Waiter, reason: Reason, message: str, now: float) -> None:
        if waiter.refusal is not None:
            return
        waiter.refusal = (message, reason)
        waiter.lane.would_refuse += waiter.shadow
        waiter.lane.refused += not waiter.shadow
        self.wait_policy.refused(waiter.lane, now)
        if self._leave(waiter) and waiter.wake is not None:
            (waits := waiter.lane.waits.recent).append(now - waiter.asked)
            if len(waits) > FOLD_AT:
                waiter.lane.fold()
            waiter.wake()

    def _leave(self, waiter: Waiter) -> bool:
        waiter.lane.breaker.abandon_probe(waiter.owner)
        self.breaker.abandon_probe(waiter.owner)
        return self.scheduler.dequeue(waiter)
