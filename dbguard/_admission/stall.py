"""Tells a slow statement from a database that has stopped answering."""

from dbguard._admission.gate import Gate
from dbguard._admission.lane import PING, Lane, Permit

SUSPICIOUS = 0.05
"""Seconds without any connection coming back, after which a stall is possible."""
OVERDUE = 4.0
"""A stall is suspected only if a hold has also lasted this many times its lane's mean."""
NO_HISTORY = 1.0
"""Seconds after which a hold is overdue if its lane has no mean yet."""
ANSWER_WITHIN = 0.1
"""Seconds after which an unanswered ping confirms a stall."""
LEAST_HUNG = 3
"""How many unanswered holds confirm a stall when no ping can be sent."""


class StallDetector:
    """A slow statement and a stall look alike on one connection, so this pings on another."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._ping: Permit | None = None

    def suspects(self, lane: Lane, now: float) -> bool:
        gate = self._gate
        if not lane.held or now - gate.returned_at < SUSPICIOUS:
            return False
        overdue = max(SUSPICIOUS, OVERDUE * lane.mean_hold) if lane.mean_hold else NO_HISTORY
        return any(now - permit.since > overdue for permit in lane.permits)

    def start_ping(self, now: float) -> Permit | None:
        """Return a permit for a ping, unless a ping is running or no connection is free."""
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
        elif len(permits) >= LEAST_HUNG:  # No connection is free for a ping, so judge by the holds.
            asked = sorted(permit.since for permit in permits)[LEAST_HUNG - 1]
        else:
            return False
        return now - max(asked, gate.returned_at) > ANSWER_WITHIN + gate.lag.slack(now)
