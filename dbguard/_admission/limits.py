"""Moves each lane's limit by how critical work is faring."""

import math
from statistics import median

from dbguard._admission.lane import Lane
from dbguard._admission.shares import Shares

PERIOD = 0.2
SLOWDOWN = 2.0
"""Critical work is slow at this multiple of its calm baseline..."""
NOISE = 0.002
"""...if that is also this many seconds more, so that scheduling jitter does not count."""
SEVERE = 0.02
SEVERE_VERDICTS = 3
"""Only critical work that is `SEVERE` seconds slow, this many times in a row, holds back a lane
whose demand the pool could meet. Milder slowness is common in healthy apps."""
LEAST_SAMPLES = 3
VERDICT_LASTS = 1.0
CUT_LASTS = 2.0
"""Seconds after a cut in which a slow lane's limit grows by one at a time."""
CULPRIT = 4.0
"""A lane is cut only if it holds this many times longer than critical work does. A busy process
slows every lane alike, and no cut would help with that."""
DOUBLING = 1800.0
"""Under lasting slowness a baseline doubles in this many seconds, so that a database that has
become slower for good is accepted in the end, and an outage is not."""


class Limits:
    def __init__(self, shares: Shares, now: float) -> None:
        self.due = now + PERIOD
        self.pressed: dict[Lane, None] = {}
        """Lanes that wanted more than they got, since the last review."""
        self.samples: list[tuple[Lane, float]] = []
        """Holds of critical connections, since the last verdict."""
        self._shares = shares
        self._baselines: dict[Lane, float] = {}
        self._congested_until = -math.inf
        self._slow_hold = 0.0
        self._severe_verdicts = 0

    def first(self, ceiling: int) -> int:
        """A new lane's limit."""
        return min(ceiling, max(2, self._shares.capacity // 4))

    def reward(self, lane: Lane, hold: float, now: float) -> None:
        """A lane with a queue has returned a connection quickly."""
        suspect = now < self._congested_until and hold > CULPRIT * self._slow_hold
        if not (suspect or self._severe(now)) and now - lane.cut_at >= CUT_LASTS:
            self._raise(lane, lane.limit + 1)

    def fit(self, lane: Lane, now: float) -> None:
        """Lift the limit of a lane that the bare pool would have served at once."""
        if not self._excessive(lane, now) and now - lane.cut_at >= CUT_LASTS:
            self._raise(lane, lane.held + lane.waiting)

    def review(self, now: float, *, lagging: bool) -> None:
        self.due = now + PERIOD
        pressed = self.pressed | self._shares.queued
        self.pressed = {}
        if lagging:  # The holds measure this process, not the database.
            self.samples.clear()
        elif self._judge(now, quiet=not pressed):
            self._cut(pressed, now)
        if now < self._congested_until:
            return
        for lane in pressed:
            if lane.held >= lane.limit or not lane.waiting:
                recovering = now - lane.cut_at < CUT_LASTS and lane.usual >= lane.quick
                self._raise(lane, lane.limit + 1 if recovering else 2 * lane.limit)

    def _judge(self, now: float, *, quiet: bool) -> bool:
        """Whether fresh evidence shows that critical work has slowed down."""
        # Work that hangs yields no sample, so connections that are already late count too.
        late = [
            age
            for permit in self._shares.permits
            if permit.lane.critical and self._slow(permit.lane, age := now - permit.since)
        ]
        samples = self.samples
        total = len(samples) + len(late)
        if total < LEAST_SAMPLES:
            return False
        self.samples = []
        slow = late + [hold for lane, hold in samples if self._slow(lane, hold)]
        congested = 2 * len(slow) > total
        self._congested_until = now + VERDICT_LASTS if congested else -math.inf
        holds: dict[Lane, list[float]] = {}
        for lane, hold in samples:
            holds.setdefault(lane, []).append(hold)
        for lane, own in holds.items():
            self._learn(lane, median(own), calm=quiet and not congested)
        self._slow_hold = median(slow) if congested else 0.0
        self._severe_verdicts = self._severe_verdicts + 1 if self._slow_hold > SEVERE else 0
        return congested

    def _slow(self, lane: Lane, hold: float) -> bool:
        baseline = self._baselines.get(lane, math.inf)
        return hold > SLOWDOWN * baseline and hold > baseline + NOISE

    def _learn(self, lane: Lane, hold: float, *, calm: bool) -> None:
        baseline = self._baselines.get(lane, hold)
        if hold < baseline:
            baseline += (hold - baseline) * 0.3
        elif calm:
            baseline += (hold - baseline) * 0.1
        else:
            baseline = min(hold, baseline * 2 ** (PERIOD / DOUBLING))
        self._baselines[lane] = baseline

    def _cut(self, pressed: dict[Lane, None], now: float) -> None:
        """Halve the heaviest lane. A lane that gets all it asks for is not overloading anything."""
        longest = {
            lane: lane.usual
            for lane in pressed
            if not lane.critical and lane.limit > 1 and self._excessive(lane, now)
        }
        for permit in self._shares.permits:
            if permit.lane in longest:
                longest[permit.lane] = max(longest[permit.lane], now - permit.since)
        suspects = [lane for lane, hold in longest.items() if hold > CULPRIT * self._slow_hold]
        if suspects:
            lane = max(suspects, key=lambda lane: (lane.held, longest[lane]))
            lane.limit = max(1, min(lane.limit, lane.held) // 2)
            lane.cut_at = now

    def _severe(self, now: float) -> bool:
        return self._severe_verdicts >= SEVERE_VERDICTS and now < self._congested_until

    def _excessive(self, lane: Lane, now: float) -> bool:
        return self._severe(now) or lane.demand(now) > self._shares.capacity

    def _raise(self, lane: Lane, limit: int) -> None:
        lane.limit = max(lane.limit, min(limit, lane.ceiling, self._shares.shared))
