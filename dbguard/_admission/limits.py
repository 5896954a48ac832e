"""Moves each lane's limit by how critical work and pings are faring."""

import math
from collections.abc import Hashable

from dbguard._admission.lane import Lane, Permit
from dbguard._admission.latency import SEVERE, LatencySignal
from dbguard._admission.recovery import Recovery
from dbguard._admission.scheduler import Scheduler
from dbguard._core.lag import Lag
from dbguard._core.policy import PROTECTED_WAIT

PERIOD = 0.2
LAGGING = 0.01
CUT_LASTS = 2.0
"""Seconds after a cut in which only a review raises the limit."""
CULPRIT = 4.0
"""A lane is cut only if it holds this many times longer than slow work does. A busy process
slows every lane alike, and no cut would help with that."""
STALLED_CULPRIT = 1.5
"""Behind a pooler everybody waits in one queue, so the culprit stands out less."""
MODEST = 8
"""Under mild slowness a limit still grows to this, or a third of a large pool."""
MARKED = 0.005
"""While pings are slow and take this long, no limit grows at all."""
DOUBT_LASTS = 1.0
PING_EVERY = 0.04
CALM_PING_EVERY = 2.0
PING_SPREAD = 3.0
"""A ping is one to three round trips."""


class Limits:
    """Critical work is the best signal, since it is what the limits are for. Pings stand in
    where there is none, and tell a stalled database from a critical route of mixed cost."""

    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self.due = now + PERIOD
        self.pressed: dict[Lane, None] = {}
        """Lanes that wanted more than they got, since the last review."""
        self.critical = LatencySignal(severe_after=3)
        self.ping = LatencySignal(severe_after=2)
        self.pings: dict[Permit, float] = {}
        """Those under way, and since when."""
        self.ping_at = self._pinged_at = self._slow_at = -math.inf
        self._ping_every = CALM_PING_EVERY
        self._scheduler = scheduler

    def first(self, ceiling: int) -> int:
        """A new lane's limit."""
        return min(ceiling, max(2, self._scheduler.size // 4))

    def assign_ping(self, permit: Permit, now: float) -> None:
        if not permit.lane.critical:
            permit.ping, self.ping_at = True, now + self._ping_every

    def pinged(self, permit: Permit, now: float) -> None:
        took = now - self.pings.pop(permit, now)
        self._pinged_at = now
        self.ping.samples.append((None, took))
        self.ping.expect(None, PING_SPREAD * took)

    def reward(self, lane: Lane, hold: float, now: float) -> None:
        """A lane with a queue has returned a connection quickly."""
        if lane.limit >= self._scheduler.shared:
            return
        suspect = any(w.slow(now) and hold > CULPRIT * w.took for w in (self.critical, self.ping))
        if not (suspect or self._severe(now) or self._recovering(lane, now)):
            self._raise(lane, lane.limit + 1)

    def fit(self, lane: Lane, now: float, lag: Lag) -> None:
        """Lift the limit of a lane that the bare pool would have served at once."""
        stalling = self.ping.doubts(self._latest_pings(now), SEVERE + lag.slack(now))
        stalling = stalling or (self.ping.slow(now) and self.ping.took > MARKED)
        recovery = self._recovering(lane, now)
        if stalling or (recovery and (recovery.stalled or now - lane.cut_at < CUT_LASTS)):
            return
        if not self._excessive(lane, self._longest_holds(now), now):
            slow = self.critical.slow(now) or self.ping.slow(now)
            most = max(MODEST, self._scheduler.shared // 3) if slow else self._scheduler.shared
            self._raise(lane, min(lane.held + lane.waiting, most))

    def review(self, now: float, lag: Lag) -> None:
        self.due = now + PERIOD
        pressed = self.pressed | self._scheduler.queued
        self.pressed = {}
        self._pace_pings(pressed, now)
        self._read_signals(pressed, now, lag)
        if self.critical.slow(now) or self.ping.slow(now):
            return
        if self.ping.doubts(self._latest_pings(now), lag.slack(now)):
            return
        calm_since = min(self.critical.calm_since(now), self.ping.calm_since(now))
        for lane in pressed:
            if (lane.held >= lane.limit or not lane.waiting) and lane.limit < self._most(lane):
                wanted = 2 * lane.limit
                if recovery := self._recovering(lane, now):
                    wanted = recovery.raised(lane.limit, calm_since, now)
                self._raise(lane, wanted)

    def _pace_pings(self, pressed: dict[Lane, None], now: float) -> None:
        long_holds = sum(
            now - p.since > SEVERE for p in self._scheduler.permits if not p.lane.critical
        )
        self._ping_every = PING_EVERY if pressed or long_holds > 1 else CALM_PING_EVERY
        self.ping_at = min(self.ping_at, now + self._ping_every)

    def _read_signals(self, pressed: dict[Lane, None], now: float, lag: Lag) -> None:
        if lag.seconds(now) > LAGGING:  # The times measure this process, not the database.
            self.critical.samples.clear()
            self.ping.samples.clear()
            return
        holds = ((p.lane, now - p.since) for p in self._scheduler.permits if p.lane.critical)
        critical = self.critical.judge(holds, now, quiet=not pressed, slack=0.0)
        ping = self.ping.judge(self._pinging(now), now, quiet=not pressed, slack=lag.slack(now))
        for permit in self._scheduler.permits:
            if (lane := permit.lane).recovery and lane.held > lane.limit:
                lane.recovery.over_at = now
        # The start of any burst delays a few pings a little, as the process gets through it.
        ping = ping and (self.ping.repeats > 1 or self.ping.took > SEVERE)
        if not (ping or critical):
            return
        longest = self._longest_holds(now)
        signal = self.critical if critical else self.ping
        for lane in longest:
            if lane.recovery and lane.limit == 1 and not _unsettled(lane, signal, CUT_LASTS):
                lane.recovery.pause = 0.0  # It can do no less, so the cause is another.
        stalled = self.ping.slow(now) and self.ping.took > SEVERE
        if ping and self.ping.severe(now):
            culprit = self._stalling(longest, now)
        else:
            culprit = self._heaviest(pressed, longest, signal, now)
        if culprit is not None:
            recovery = culprit.recovery = self._recovering(culprit, now) or Recovery()
            used, hold = min(culprit.limit, culprit.held), culprit.mean_hold or math.inf
            culprit.limit, culprit.cut_at = recovery.cut(used, hold, now, stalled=stalled), now
        self._slow_at = now

    def _heaviest(
        self,
        pressed: dict[Lane, None],
        longest: dict[Lane, float],
        signal: LatencySignal,
        now: float,
    ) -> Lane | None:
        """A lane that gets all it asks for is not overloading anything."""
        suspects = [
            lane
            for lane, hold in longest.items()
            if lane in pressed
            and hold > CULPRIT * signal.took
            and lane.limit > 1
            and not (lane.recovery and lane.recovery.pause and _unsettled(lane, signal))
            and self._excessive(lane, longest, now)
        ]
        return max(suspects, key=lambda lane: (lane.held, longest[lane]), default=None)

    def _stalling(self, longest: dict[Lane, float], now: float) -> Lane | None:
        """Even a ping waits, so any lane that adds to the queue is doing harm."""
        if any(_unsettled(lane, self.ping) for lane in longest):
            return None  # The last cut has yet to take effect, and the others may be its victims.
        lanes = [lane for lane in longest if min(lane.held, lane.limit) > 1]
        heavy = [lane for lane in lanes if longest[lane] > STALLED_CULPRIT * self.ping.took]
        greedy = [
            lane for lane in lanes if lane.demand(longest[lane], now) > self._scheduler.capacity
        ]
        return max(heavy or greedy, key=lambda lane: (longest[lane], lane.held), default=None)

    def _pinging(self, now: float) -> list[tuple[None, float]]:
        return [(None, now - since) for since in self.pings.values()]

    def _latest_pings(self, now: float) -> list[tuple[Hashable, float]]:
        """One that has ended counts only briefly, as no checkout may come to carry another."""
        ended = self.ping.samples[-1:] if now - self._pinged_at < DOUBT_LASTS else []
        return [*self._pinging(now), *ended]

    def _longest_holds(self, now: float) -> dict[Lane, float]:
        longest: dict[Lane, float] = {}
        for permit in self._scheduler.permits:
            if not (lane := permit.lane).critical:
                longest[lane] = max(longest.get(lane, lane.mean_hold), now - permit.since)
        return longest

    def _severe(self, now: float) -> bool:
        return self.critical.severe(now) or self.ping.severe(now)

    def _excessive(self, lane: Lane, longest: dict[Lane, float], now: float) -> bool:
        demand = lane.demand(longest.get(lane, lane.mean_hold), now)
        return self._severe(now) or demand > self._scheduler.capacity

    def _recovering(self, lane: Lane, now: float) -> Recovery | None:
        recovery = lane.recovery
        if recovery is not None:
            turned_quick = 0 < lane.mean_hold < min(recovery.hold, PROTECTED_WAIT) / 2
            if turned_quick or recovery.outlived(now - max(self._slow_at, lane.cut_at)):
                lane.recovery = None
        return lane.recovery

    def _most(self, lane: Lane) -> int:
        return 1 if lane.stopped else min(lane.ceiling, self._scheduler.shared)

    def _raise(self, lane: Lane, limit: int) -> None:
        lane.limit = max(lane.limit, min(limit, self._most(lane)))


def _unsettled(lane: Lane, signal: LatencySignal, margin: float = PERIOD) -> bool:
    """Whether the verdict dates from before the lane's last cut had taken effect."""
    recovery = lane.recovery
    return recovery is not None and signal.since <= recovery.over_at + margin + signal.took
