"""Moves each lane's limit by how critical work and pings are faring."""

import math

from dbguard._admission.lane import Lane, Permit
from dbguard._admission.shares import Shares
from dbguard._admission.witness import SEVERE, Witness
from dbguard._lag import Lag

PERIOD = 0.2
LAGGING = 0.01
CUT_LASTS = 2.0
"""Seconds after a cut in which a slow lane's limit grows by one at a time."""
CULPRIT = 4.0
"""A lane is cut only if it holds this many times longer than slow work does. A busy process
slows every lane alike, and no cut would help with that."""
STALLED_CULPRIT = 1.5
"""Behind a pooler everybody waits in one queue, so the culprit stands out less."""
LONGEST_CAUTION = 120.0
CAUTIOUS_STEP = 1.0
PING_EVERY = 0.04
CALM_PING_EVERY = 2.0
PING_SPREAD = 3.0
"""A ping is one to three round trips."""


class Limits:
    """Critical work is the best witness, since it is what the limits are for. Pings testify
    where there is none, and tell a stalled database from a critical route of mixed cost."""

    def __init__(self, shares: Shares, now: float) -> None:
        self.due = now + PERIOD
        self.pressed: dict[Lane, None] = {}
        """Lanes that wanted more than they got, since the last review."""
        self.critical = Witness(severe_after=3)
        self.ping = Witness(severe_after=2)
        self.pings: dict[Permit, float] = {}
        """Those under way, and since when."""
        self.ping_at = -math.inf
        self._ping_every = CALM_PING_EVERY
        self._shares = shares

    def first(self, ceiling: int) -> int:
        """A new lane's limit."""
        return min(ceiling, max(2, self._shares.size // 4))

    def assign_ping(self, permit: Permit, now: float) -> None:
        if not permit.lane.critical:
            permit.ping, self.ping_at = True, now + self._ping_every

    def pinged(self, permit: Permit, now: float) -> None:
        took = now - self.pings.pop(permit, now)
        self.ping.samples.append((None, took))
        self.ping.expect(None, PING_SPREAD * took)

    def reward(self, lane: Lane, hold: float, now: float) -> None:
        """A lane with a queue has returned a connection quickly."""
        suspect = any(w.slow(now) and hold > CULPRIT * w.took for w in (self.critical, self.ping))
        if not (suspect or self._severe(now)) and now - lane.cut_at >= CUT_LASTS:
            self._raise(lane, lane.limit + 1, now)

    def fit(self, lane: Lane, now: float) -> None:
        """Lift the limit of a lane that the bare pool would have served at once."""
        if not self._excessive(lane, now) and now - lane.cut_at >= CUT_LASTS:
            self._raise(lane, lane.held + lane.waiting, now)

    def review(self, now: float, lag: Lag) -> None:
        self.due = now + PERIOD
        pressed = self.pressed | self._shares.queued
        self.pressed = {}
        self._pace_pings(pressed, now)
        self._hear_witnesses(pressed, now, lag)
        if self.critical.slow(now) or self.ping.slow(now):
            return
        for lane in pressed:
            if lane.held >= lane.limit or not lane.waiting:
                recovering = now - lane.cut_at < CUT_LASTS and lane.usual >= lane.quick
                self._raise(lane, lane.limit + 1 if recovering else 2 * lane.limit, now)

    def _pace_pings(self, pressed: dict[Lane, None], now: float) -> None:
        lingering = sum(now - p.since > SEVERE for p in self._shares.permits if not p.lane.critical)
        self._ping_every = PING_EVERY if pressed or lingering > 1 else CALM_PING_EVERY
        self.ping_at = min(self.ping_at, now + self._ping_every)

    def _hear_witnesses(self, pressed: dict[Lane, None], now: float, lag: Lag) -> None:
        if lag.seconds(now) > LAGGING:  # The times measure this process, not the database.
            self.critical.samples.clear()
            self.ping.samples.clear()
            return
        holds = ((p.lane, now - p.since) for p in self._shares.permits if p.lane.critical)
        pings = ((None, now - since) for since in self.pings.values())
        critical = self.critical.judge(holds, now, quiet=not pressed, slack=0.0)
        ping = self.ping.judge(pings, now, quiet=not pressed, slack=lag.slack(now))
        if (ping or critical) and self.ping.severe(now):
            self._cut_stalling(now)
        elif critical or ping:
            self._cut(pressed, (self.critical if critical else self.ping).took, now)

    def _cut(self, pressed: dict[Lane, None], slow: float, now: float) -> None:
        """Halve the heaviest lane. A lane that gets all it asks for is not overloading anything."""
        longest = self._longest_holds(now)
        suspects = [
            lane
            for lane in pressed
            if longest.get(lane, lane.usual) > CULPRIT * slow
            and not lane.critical
            and lane.limit > 1
            and self._excessive(lane, now)
        ]
        if suspects:
            _halve(max(suspects, key=lambda lane: (lane.held, longest.get(lane, lane.usual))), now)

    def _cut_stalling(self, now: float) -> None:
        """Even a ping waits, so any lane that adds to the queue is doing harm."""
        longest = self._longest_holds(now)
        if any(lane.held > lane.limit for lane in longest):
            return  # The last cut has yet to take effect, and the others may be its victims.
        for lane in longest:
            if lane.limit == 1:  # It can do no less, so the stall is not of its making.
                lane.harmful = 0
        heavy = [lane for lane, hold in longest.items() if hold > STALLED_CULPRIT * self.ping.took]
        greedy = [lane for lane in longest if lane.demand(now) > self._shares.capacity]
        suspects = [lane for lane in heavy if lane.held > 1] or [x for x in greedy if x.held > 1]
        if suspects:
            lane = max(suspects, key=lambda lane: (longest[lane], lane.held))
            relapse = lane.harmful and lane.raised_at > lane.cut_at > now - 2 * LONGEST_CAUTION
            lane.caution = min(4 * lane.caution, LONGEST_CAUTION) if relapse else CUT_LASTS
            lane.harmful = lane.held
            _halve(lane, now)

    def _longest_holds(self, now: float) -> dict[Lane, float]:
        longest: dict[Lane, float] = {}
        for permit in self._shares.permits:
            if not (lane := permit.lane).critical:
                longest[lane] = max(longest.get(lane, lane.usual), now - permit.since)
        return longest

    def _severe(self, now: float) -> bool:
        return self.critical.severe(now) or self.ping.severe(now)

    def _excessive(self, lane: Lane, now: float) -> bool:
        return self._severe(now) or lane.demand(now) > self._shares.capacity

    def _raise(self, lane: Lane, limit: int, now: float) -> None:
        if lane.stopped:
            return
        if lane.harmful and lane.usual >= lane.quick / 2:
            # Each step may stall everybody for as long as one of its holds.
            if now - lane.raised_at < CAUTIOUS_STEP:
                return
            limit = min(limit, lane.limit + 1)
            if now - lane.cut_at < lane.caution:
                limit = min(limit, lane.harmful - 1)
        limit = min(limit, lane.ceiling, self._shares.shared)
        if limit > lane.limit:
            lane.limit, lane.raised_at = limit, now
            if limit > lane.harmful + 1:
                lane.harmful = 0


def _halve(lane: Lane, now: float) -> None:
    lane.limit = max(1, min(lane.limit, lane.held) // 2)
    lane.cut_at = now
