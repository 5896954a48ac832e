"""Tells a slow statement from a database that has stopped answering."""

from dbguard._admission.gate import Gate
from dbguard._admission.lane import PING, Lane, Permit

SUSPICIOUS = 0.05
"""Seconds without any connection coming back..."""
OVERDUE = 4.0
"""...while a lane holds one for this many times longer than it usually does."""
NO_HISTORY = 1.0
ANSWER_WITHIN = 0.1
LEAST_HUNG = 3


class StallDetector:
    """Both look the same from one connection, so the question is put to another one."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._ping: Permit | None = None

    def suspects(self, lane: Lane, now: float) -> bool:
        gate = self._gate
        if not lane.held or now - gate.returned_at < SUSPICIOUS:
            return False
        overdue = max(SUSPICIOUS, OVERDUE * lane.mean_hold) if lane.mean_hold else NO_HISTORY
        return any(p.lane is lane and now - p.since > overdue for p in gate.scheduler.permits)

    def start_ping(self, now: float) -> Permit | None:
        """The permit for a ping, unless one is under way or no connection is free."""
        if self._ping in self._gate.scheduler.permits:
            return None
        scheduler, lane = self._gate.scheduler, self._gate.lane(PING)
        free = scheduler.free() > 0
        self._ping = scheduler.grant(lane, 0, 0, lane.rank, now, now) if free else None
        return self._ping

    def confirmed(self, now: float) -> bool:
        gate = self._gate
        permits = gate.scheduler.permits
        if self._ping in permits:
            asked = self._ping.asked
        elif len(permits) >= LEAST_HUNG:  # None is free for a ping, so they stand in for it.
            asked = sorted(permit.since for permit in permits)[LEAST_HUNG - 1]
        else:
            return False
        return now - max(asked, gate.returned_at) > ANSWER_WITHIN + gate.lag.slack(now)
