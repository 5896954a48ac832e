"""The decisions of one engine's gate. Not thread-safe: `Admission` holds the lock."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from dbguard._admission.crowding import Crowding
from dbguard._admission.lane import PING, PROTECTED_WAIT, Lane, LaneSpec, Permit, Tier, Waiter
from dbguard._admission.limits import Limits
from dbguard._admission.messages import explain, turned_away
from dbguard._admission.patience import LONGEST_WAIT, SHEDDING_LASTS, SHORTEST_NAP, Patience
from dbguard._admission.pooler import Pooler, Survey
from dbguard._admission.shares import Shares
from dbguard._breakers.breaker import FIRST_PAUSE, WINDOW, Breaker, State
from dbguard._errors import Overloaded, Reason

LONGEST_QUEUE = 10_000
CONNECT_PROBE_DEADLINE = 1.0
FOLD_AT = 128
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
        self.patience = Patience(pool_timeout)
        self.shares = Shares(capacity, self.patience.lag)
        self.limits = Limits(self.shares, now)
        self.crowding = Crowding(self.shares)
        self.pooler = Pooler(self.shares)
        self.breaker = Breaker(CONNECT_PROBE_DEADLINE, partial(on_change, ""))
        self.returned_at = -math.inf
        self.ghosts: dict[Permit, Waiter] = {}
        """Permits that were not granted, and what would be happening to their holders."""
        self._on_change = on_change
        self._tripped: set[Lane] = set()

    def divide(self, reserve: int, spare: int, now: float) -> None:
        self.shares.reserve, self.shares.spare = reserve, spare
        self.shares.resize(self.shares.capacity)
        self._dispatch(now)

    def lane(self, spec: LaneSpec) -> Lane:
        if spec not in self.lanes:
            capacity = self.shares.size
            ceiling = min(spec.limit or capacity, capacity)
            limit = ceiling if spec.tier is Tier.CRITICAL else self.limits.first(ceiling)
            breaker = Breaker(LONGEST_WAIT, partial(self._on_change, spec.name))
            self.lanes[spec] = Lane(spec, limit, ceiling, breaker)
        return self.lanes[spec]

    def take(self, spec: LaneSpec, owner: int, taker: int, now: float) -> Permit | None:
        """A permit, if nothing at all stands in the way. Otherwise the caller must `ask`."""
        lane = self.lanes.get(spec) or self.lane(spec)
        breaker = lane.breaker
        if breaker.closed and self.breaker.closed and self.shares.has_room(lane, now):
            breaker.successes += 1
            return self.shares.grant(lane, owner, taker, now, now)
        return None

    def ask(self, waiter: Waiter, now: float) -> None:
        """Grant, refuse or queue `waiter`."""
        self.tick(now)
        lane, shares = waiter.lane, self.shares
        unreachable = not self.breaker.closed and not self.breaker.start_probe(waiter.owner, now)
        if unreachable and waiter.sheddable:
            self._refuse(waiter, "breaker", turned_away(lane, self.breaker), now)
            return
        probing = lane.breaker.start_probe(waiter.owner, now)
        if shares.has_room(lane, now):
            # An open lane breaker stops queueing, not work: a free permit is always used. But a
            # slow lane that turned work away a moment ago has not recovered, it is between turns.
            recovered = self.patience.moving(lane, now) or now - lane.refused_at > FIRST_PAUSE
            if recovered and not lane.stopped:
                lane.breaker.succeeded(now, now)
            self._grant(waiter, now)
            return
        self.limits.pressed[lane] = None
        waiter.nested = waiter.owner in map(_owner, shares.permits)
        if waiter.nested:
            lane.nests, lane.brisk_until = True, -math.inf
        if waiter.wake is None:
            self._grant_or_refuse(waiter, now)
        elif not (lane.breaker.closed or probing or waiter.nested) and waiter.sheddable:
            self._refuse(waiter, "breaker", turned_away(lane, lane.breaker), now)
        elif lane.waiting >= LONGEST_QUEUE and not waiter.committed:
            self._refuse(
                waiter,
                "full",
                explain(self.name, self.shares, lane, "found a full queue", now),
                now,
            )
        else:
            self.patience.joining(waiter, now)
            shares.enqueue(waiter)
            if lane.first:  # It may have closed a deadlock.
                self._dispatch(now)

    def turns_away(self, spec: LaneSpec, now: float) -> bool:
        """Refuse a request ahead of its checkout, if a breaker would refuse that."""
        self.tick(now)
        lane = self.lanes.get(spec)
        if lane is None:
            return False
        breaker = lane.breaker if self.breaker.closed else self.breaker
        if breaker.closed or breaker.probe_due(now):
            return False
        if breaker is lane.breaker:
            if self.shares.has_room(lane, now):
                return False
            self.limits.pressed[lane] = None
        lane.refused += 1
        self.patience.refused(lane, now)
        return True

    def observe(self, waiter: Waiter, now: float) -> Permit:
        """Let the caller go ahead at once, and queue a ghost in its place."""
        waiter.ghost, self.shares.pooled = True, False  # A ghost can start no survey.
        self.ask(waiter, now)
        if waiter.permit is not None:
            return waiter.permit
        permit = Permit(waiter.lane, waiter.owner, waiter.taker, now, now)
        self.ghosts[permit] = waiter
        return permit

    def review_ghosts(self, now: float) -> None:
        for waiter in self.ghosts.values():
            if not (waiter.permit or waiter.refusal):
                self.review(waiter, now)

    def _lay_ghost(self, permit: Permit, now: float) -> bool:
        waiter = self.ghosts.pop(permit, None)
        if waiter is not None:
            self.review(waiter, now)
            self.withdraw(waiter, now)
        return waiter is not None

    def review(self, waiter: Waiter, now: float) -> float | None:
        """Seconds that `waiter` should sleep, or None once it has its permit or refusal."""
        lane = waiter.lane
        if not (waiter.permit or waiter.refusal) and self.patience.just_came(waiter, now):
            return SHORTEST_NAP
        self.tick(now)
        self._excuse_opening(lane, now)
        deadline = self.patience.deadline(waiter, now)
        if now >= min(deadline, waiter.asked + PROTECTED_WAIT):
            self.limits.fit(lane, now, self.patience.lag)
            self._dispatch(now)
            if self.pooler.promising(lane, now):
                lane.moving_until = max(lane.moving_until, now + SHORTEST_NAP)
                deadline = self.patience.deadline(waiter, now)
        if waiter.permit or waiter.refusal:
            return None
        if now < deadline:
            return self.patience.nap(waiter, deadline, now)
        message = explain(self.name, self.shares, lane, f"waited {now - waiter.since:.1f} s", now)
        self._lane_failed(lane, waiter.asked, now, message)
        self._refuse(waiter, "timeout", message, now)
        self._dispatch(now)
        return None

    def survey(self, lane: Lane, now: float) -> Survey | None:
        """What a waiter that is `unproven` is to start before each nap."""
        return self.pooler.begin(lane, self.lane(PING), now, self.patience.lag.seconds(now))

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
            self.shares.take_back(waiter.permit)
        self._dispatch(now)

    def connected(self, permit: Permit, now: float) -> None:
        """It needs no lock: a race makes one ping too many, no more."""
        permit.since = now
        if now >= self.limits.ping_at:
            self.limits.assign_ping(permit, now)

    def release(self, permit: Permit, now: float) -> None:
        """The connection has come back."""
        shares = self.shares
        if not (shares.take_back(permit) or self._lay_ghost(permit, now)):
            return
        lane = permit.lane
        hold = now - permit.since
        lane.holds.recent.append(hold)
        (waits := lane.waits.recent).append(permit.since - permit.asked)
        if len(waits) > FOLD_AT:
            lane.fold()
        weight = 0.2 if lane.usual else 1.0
        lane.usual += (hold - lane.usual) * weight
        lane.usual_sql += (permit.sql - lane.usual_sql) * weight
        self.returned_at = lane.moved_at = now
        if lane.critical:
            self.limits.critical.samples.append((lane, hold))
        else:
            self.patience.shared_returned_at = now
        if lane.proven > 1:
            self.pooler.returned(lane, now)
        if now >= self.limits.due:
            self.tick(now)
        if shares.queued:
            for other in shares.queued:
                # A lane that holds nothing is next in line, so any lane's progress is its own.
                if other is lane or not (other.held or lane.critical):
                    self.patience.returned(other, hold, now)
            if lane.waiting and hold < PROTECTED_WAIT:
                self.limits.reward(lane, hold, now)
                if lane.sheddable and lane.usual < PROTECTED_WAIT and now >= lane.brisk_until:
                    self._lend_spare(lane, now)
            self._dispatch(now)
        if not lane.breaker.closed:
            if permit.sql and not permit.overran:
                lane.stopped = False
            if not lane.waiting:
                self.patience.returned(lane, hold, now)

    def unused(self, permit: Permit, now: float, failure: Overloaded | None) -> None:
        """No connection came of `permit`. Without a `failure` that counts as nothing."""
        if not (self.shares.take_back(permit) or self._lay_ghost(permit, now)):
            return
        if failure is not None and failure.reason == "timeout":
            self.overran(permit, now, str(failure))
        elif failure is not None:
            self.breaker.failed(permit.granted, now, str(failure))
            if self.breaker.state == "open":
                for lane in list(self.shares.queued):
                    self._flush(lane, self.breaker, now)
        self.breaker.abandon_probe(permit.owner)
        self._dispatch(now)

    def crowded(self, permit: Permit, idle: int, now: float) -> bool:
        """The server allows no more connections. True if there are others to wait for."""
        open_ = len(self.shares.permits) - 1 + idle
        if not open_ or not self.shares.take_back(permit):
            return False
        self.crowding.reached(open_, now, victim=permit.lane.critical or not permit.lane.held)
        self.breaker.abandon_probe(permit.owner)
        return True

    def overran(self, permit: Permit, now: float, cause: str) -> None:
        """The pool or a pooler timed out, or the server stopped a statement."""
        lane, breaker = permit.lane, permit.lane.breaker
        if breaker.closed and not permit.overran:
            breaker.successes = max(0, breaker.successes - 1)  # Its grant was counted as one.
        permit.overran = True
        self.patience.refused(lane, now)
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
        if self.patience.shedding(lane, now) or now - lane.cut_at < SHEDDING_LASTS:
            return False
        self._excuse_opening(lane, now)
        beyond_reach = lane.waiting > max(0, self.shares.free() - self.shares.spare)
        return not beyond_reach or self.patience.moving(lane, now)

    def bring_up_to_date(self, now: float) -> None:
        """Before the gate's figures are read."""
        self.tick(now)
        for lane in self.lanes.values():
            lane.fold()

    def tick(self, now: float) -> None:
        """Periodic upkeep. Whoever comes by does it, so the gate needs no timer."""
        if now < self.limits.due:
            return
        self.crowding.review(now)
        self.pooler.review(self.limits.pressed, now)
        self.limits.review(now, self.patience.lag)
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
        young = (now - p.since < PROTECTED_WAIT or p.lane.critical for p in self.shares.permits)
        if not lane.nests and all(young):
            lane.brisk_until = now + SPARE_LENT_FOR

    def _excuse_opening(self, lane: Lane, now: float) -> None:
        """A queue that waits for new connections to be opened has not stopped."""
        if lane.waiting and lane.moving_until <= now:
            for permit in self.shares.permits:
                if permit.lane is lane and permit.since == permit.granted:
                    lane.moving_until = max(lane.moving_until, permit.granted + OPENS_WITHIN)

    def _dispatch(self, now: float) -> None:
        while (waiter := self.shares.next_in_line(now)) is not None:
            self.shares.dequeue(waiter)
            if waiter.lane.breaker.closed:
                waiter.lane.breaker.successes += 1
            permit = self._grant(waiter, now)
            if waiter.wake is not None and not waiter.wake():
                self.shares.take_back(permit)

    def _grant(self, waiter: Waiter, now: float) -> Permit:
        waiter.lane.breaker.abandon_probe(waiter.owner)
        waiter.permit = self.shares.grant(
            waiter.lane, waiter.owner, waiter.taker, waiter.asked, now
        )
        return waiter.permit

    def _grant_or_refuse(self, waiter: Waiter, now: float) -> None:
        """A caller that cannot wait may pass the moving limit, but no other bound."""
        lane, shares = waiter.lane, self.shares
        spare = 0 if waiter.committed or waiter.nested else shares.spare
        if shares.free() > spare and (lane.held < lane.ceiling or waiter.nested):
            self._grant(waiter, now)
            return
        message = explain(self.name, self.shares, lane, "cannot block the event loop to wait", now)
        self._lane_failed(lane, waiter.asked, now, message)
        self._refuse(waiter, "full", f"{message} Use `def`, or an AsyncEngine.", now)

    def _flush(self, lane: Lane, breaker: Breaker, now: float) -> None:
        message = turned_away(lane, breaker)
        if lane.sheddable:
            for waiter in list(lane.queue):
                self._refuse(waiter, "breaker", message, now)

    def _refuse(self, waiter: Waiter, reason: Reason, message: str, now: float) -> None:
        if waiter.refusal is not None:
            return
        waiter.refusal = (message, reason)
        waiter.lane.would_refuse += waiter.ghost
        waiter.lane.refused += not waiter.ghost
        self.patience.refused(waiter.lane, now)
        if self._leave(waiter) and waiter.wake is not None:
            (waits := waiter.lane.waits.recent).append(now - waiter.asked)
            if len(waits) > FOLD_AT:
                waiter.lane.fold()
            waiter.wake()

    def _leave(self, waiter: Waiter) -> bool:
        waiter.lane.breaker.abandon_probe(waiter.owner)
        self.breaker.abandon_probe(waiter.owner)
        return self.shares.dequeue(waiter)
