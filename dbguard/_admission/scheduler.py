"""How one pool's connections are shared out."""

import math

from dbguard._admission.lane import EARLY, Lane, Permit, Waiter
from dbguard._core.lag import Lag
from dbguard._core.policy import Tier

# Among lanes that hold equally many, a lower tier ranks as if it had come this much later.
# So it goes after the higher tiers, but cannot be starved by them.
_HANDICAP = {Tier.CRITICAL: 0.0, Tier.NORMAL: 0.0, Tier.PROTECTED: 0.5, Tier.BACKGROUND: 1.0}


class Scheduler:
    """Counts permits and keeps the queues.

    The gate serves `next_in_line` after every change, so no waiter could use a free permit. That
    makes it fair to give one to a newcomer without looking at other lanes.
    """

    def __init__(self, capacity: int, lag: Lag) -> None:
        self.size = capacity
        self.reserve = 0
        self.capacity = capacity
        """The size, or less while the server allows no more connections."""
        self.shared = capacity
        """The capacity less the reserve."""
        self.spare = 0
        """Shared connections kept for lanes that hold none."""
        self.pooled = False
        """Whether the connections lead to a pooler, which may have fewer of its own."""
        self.permits: set[Permit] = set()
        self.queued: dict[Lane, None] = {}
        self._lent = 0
        self._lag = lag

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self.shared = max(1, capacity - math.ceil(self.reserve * capacity / self.size))

    def free(self) -> int:
        """Shared connections that nobody holds."""
        return min(self.capacity - len(self.permits), self.shared - self._lent)

    def in_use(self) -> int:
        return sum(permit.task_id != EARLY for permit in self.permits.copy())

    def has_room(self, lane: Lane, now: float) -> bool:
        if lane.critical:
            return len(self.permits) < self.capacity
        kept = self.spare if lane.held and now >= lane.spare_until else 0
        return (
            lane.held < lane.limit
            and self._lent + kept < self.shared
            and len(self.permits) + kept < self.capacity
            and not (self.pooled and self.unproven(lane, now))
        )

    def unproven(self, lane: Lane, now: float) -> bool:
        """Whether one more for `lane` might be the pooler's last, and be gone for long."""
        beyond = self.pooled and self.spare > 0 and lane.held >= lane.proven
        return beyond and lane.holds_long(now, self._lag.slack(now))

    def grant(self, lane: Lane, owner: int, task_id: int, asked: float, now: float) -> Permit:
        permit = Permit(lane, owner, task_id, asked, now, now)
        self.permits.add(permit)
        if not lane.held:
            lane.moved_at = now
        lane.held += 1
        if not lane.critical:
            self._lent += 1
        return permit

    def take_back(self, permit: Permit) -> bool:
        if permit not in self.permits:
            return False
        self.permits.remove(permit)
        lane = permit.lane
        lane.held -= 1
        if not lane.critical:
            self._lent -= 1
        return True

    def enqueue(self, waiter: Waiter) -> None:
        lane = waiter.lane
        (lane.first if waiter.nested or waiter.must_finish else lane.queue)[waiter] = None
        lane.waiting += 1
        self.queued[lane] = None

    def dequeue(self, waiter: Waiter) -> bool:
        lane = waiter.lane
        queue = lane.first if waiter in lane.first else lane.queue
        if waiter not in queue:
            return False
        del queue[waiter]
        lane.waiting -= 1
        if not lane.waiting:
            del self.queued[lane]
        return True

    def next_in_line(self, now: float) -> Waiter | None:
        """The waiter to which a free connection goes, if any may have one."""
        if not self.queued or len(self.permits) >= self.capacity:
            return None
        best, best_rank = None, None
        for lane in self.queued:
            waiter = lane.next_served() if self.has_room(lane, now) else self._deadlocked(lane)
            if waiter is None:
                continue
            rank = (not lane.critical, lane.held, lane.head().since + _HANDICAP[lane.spec.tier])
            if best_rank is None or rank < best_rank:
                best, best_rank = waiter, rank
        return best

    def _deadlocked(self, lane: Lane) -> Waiter | None:
        """A waiter that may pass its lane's limit, because every holder there waits for more.

        An owner whose connections are spread over several tasks that are not waiting is a
        fan-out. It will return some unaided, so it is held to the limit like anyone else.
        """
        if not lane.first or self.free() <= 0:
            return None
        permits = [permit for permit in self.permits if permit.lane is lane]
        owners = {permit.owner for permit in permits}
        blocked = [waiter for waiter in lane.first if waiter.owner in owners]
        if not blocked or len({waiter.owner for waiter in blocked}) < len(owners):
            return None
        waiting = {waiter.task_id for waiter in blocked} | {0, EARLY}
        running = {(p.owner, p.task_id) for p in permits if p.task_id not in waiting}
        return blocked[0] if len(running) == len({owner for owner, _ in running}) else None
