"""Keeps slow lanes from taking a pooler's last server connection."""

import math
from dataclasses import dataclass, field

from dbguard._admission.lane import CRITICAL, QUICK, Lane, Permit, Waiter
from dbguard._admission.scheduler import Scheduler
from dbguard._core.lag import Lag
from dbguard._core.policy import SLOW

WIDEST = 8
"""The most places that one survey can win for its lane."""
LEFT = 2
"""Places that stay free in a pooler that has been found full: any lane may take its first."""
OPENS_A_PLACE_WITHIN = 0.03
HAS_A_PLACE_WITHIN = 0.005
LONGEST_TIMEOUT = 0.05
STARTS_WITHIN = 0.05
"""Seconds from a permit to its first statement, if that is to come at once."""
ENDS_WITHIN = 0.3
GIVEN_UP_AFTER = 30.0
FIRST_PAUSE = 0.025
HOPELESS_PAUSE = 0.1
"""The pause doubles with each survey that finds no room. From here on, nobody waits for one."""
LONGEST_PAUSE = 1.0
PROOF_LASTS = 2.0
SCARCE_FOR = 10.0


@dataclass(eq=False, slots=True)
class Survey:
    """Pings that each keep their transaction open for a moment, and so count the free places."""

    lane: Lane
    permits: list[Permit]
    began: float
    wanted: int
    promised: int
    """Slow work that has its permit, but has yet to take its place."""
    timeout: float
    """Seconds that the pings wait for the next answer. Critical work may wait twice that."""
    answers: list[Permit] = field(default_factory=list)
    """The pings that were in a transaction at the same time."""


class Pooler:
    """A pooler says nothing until it is full, and then critical work waits behind slow statements.

    So a slow lane grows only by the places that a survey has just found free, and never by the
    last. That also allows for what other processes hold.
    """

    def __init__(self, scheduler: Scheduler, lag: Lag) -> None:
        self.present = False
        """Whether the connections lead to a pooler, which may have fewer of its own.

        Where there could be one, that is assumed until the first ping has been answered."""
        self._scheduler, self._lag = scheduler, lag
        self._survey: Survey | None = None
        self._proved_at: dict[Lane, float] = {}
        self._failed_at = self._full_at = self._due_from = -math.inf
        self._pause = 0.0

    def unproven(self, lane: Lane, now: float) -> bool:
        """Whether one more for `lane` might be the pooler's last, and be gone for long."""
        beyond = self.present and self._scheduler.spare > 0 and lane.held >= lane.proven
        return beyond and any(self._lasts(permit, now) for permit in lane.permits)

    def holds_back(self, waiter: Waiter, now: float) -> bool:
        if not self.present or waiter.rank is CRITICAL:
            return False
        innocent = waiter.rank is QUICK and all(permit.blamed for permit in waiter.lane.permits)
        return self.unproven(waiter.lane, now) and not innocent

    def begin(self, lane: Lane, pings: Lane, now: float) -> Survey | None:
        """A survey, if one is due and `lane` waits for nothing else."""
        wanted, scheduler = self._wanted(lane, now), self._scheduler
        running = self._survey is not None and now - self._survey.began < GIVEN_UP_AFTER
        if wanted <= 0 or running or now < self._due_from + self._pause:
            return None
        fresh = (p for p in scheduler.permits if now - p.granted < STARTS_WITHIN)
        promised = sum(self._lasts(p, now) and not (p.running or p.sql) for p in fresh)
        width = min(wanted + promised + LEFT, scheduler.free())
        permits = [scheduler.grant(pings, 0, 0, pings.rank, now, now) for _ in range(width)]
        lag = self._lag.seconds(now)
        timeout = HAS_A_PLACE_WITHIN if self._scarce(now) else OPENS_A_PLACE_WITHIN + lag
        self._survey = Survey(lane, permits, now, wanted, promised, min(timeout, LONGEST_TIMEOUT))
        return self._survey

    def conclude(self, now: float) -> Lane | None:
        """One of the survey's permits has come back. Returns the lane if that may grow."""
        survey = self._survey
        if survey is None or not self._scheduler.permits.isdisjoint(survey.permits):
            return None
        self._survey, lane = None, survey.lane
        since = (p for p in self._scheduler.permits if p.granted > survey.began)
        promised = survey.promised + sum(self._lasts(p, now) for p in since)
        if len(survey.answers) < len(survey.permits):
            self._full_at = now
        room = len(survey.answers) - promised - (LEFT if self._scarce(now) else 1)
        room = min(room, survey.wanted)
        if room > 0:
            lane.proven, self._proved_at[lane] = lane.held + room, now
        elif self._full_at == now:
            self._pause = min(max(FIRST_PAUSE, 2 * self._recent_pause(now)), LONGEST_PAUSE)
            self._failed_at = self._due_from = now
        return lane if room > 0 else None

    def returned(self, lane: Lane, now: float) -> None:
        """While places are scarce, another process may take the one that `lane` has left."""
        if self._scarce(now) and lane in self._proved_at and lane.mean_hold > SLOW:
            lane.proven, self._due_from = max(1, min(lane.proven - 1, lane.held)), -math.inf

    def promising(self, lane: Lane, now: float) -> bool:
        """Whether a survey is likely to let `lane` have more in a moment."""
        if self._survey is not None:
            waits = self.unproven(lane, now) and now - self._survey.began < ENDS_WITHIN
        else:
            waits = self._wanted(lane, now) > 0
        return waits and self._recent_pause(now) < HOPELESS_PAUSE

    def review(self, now: float) -> None:
        """A place that a lane has stopped using may have gone to another."""
        for lane, proved_at in list(self._proved_at.items()):
            lane.proven = min(lane.proven, self._scheduler.budget)
            if now - proved_at > PROOF_LASTS and not (lane.waiting or lane.backlog.shedding(now)):
                lane.proven = max(1, min(lane.proven, lane.held))
            if lane.proven == 1:
                del self._proved_at[lane]

    def _wanted(self, lane: Lane, now: float) -> int:
        if not self.unproven(lane, now):
            return 0
        # In small steps, since other processes may be about to take the same places.
        step = min(max(1, lane.held // 2), WIDEST)
        most, left = (1, LEFT) if self._scarce(now) else (step, 1)
        limit = min(lane.limit, self._scheduler.budget)
        return min(lane.waiting, limit - lane.held, self._scheduler.free() - left, most)

    def _lasts(self, permit: Permit, now: float) -> bool:
        """Whether it is unlikely to be back soon."""
        lane, slack = permit.lane, self._lag.slack(now)
        caller, verdicts = permit.caller or 0, lane.verdicts
        trusted = permit.rank is QUICK or (caller in verdicts and ~caller not in verdicts)
        quick = 0 < lane.mean_hold < SLOW + slack and trusted
        in_time = now - permit.since < SLOW / 4 + 2 * lane.mean_hold + slack
        return permit.rank is not CRITICAL and not (quick and in_time)

    def _scarce(self, now: float) -> bool:
        return now - self._full_at < SCARCE_FOR

    def _recent_pause(self, now: float) -> float:
        return self._pause if now - self._failed_at < 2 * LONGEST_PAUSE else 0.0
