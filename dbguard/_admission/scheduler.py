"""Who may have a connection, and who is next."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import compress
from operator import attrgetter

from dbguard._admission.backlog import LASTING
from dbguard._admission.computing import Computing
from dbguard._admission.fair_queue import FairQueue
from dbguard._admission.lane import (
    CRITICAL,
    CRITICAL_SUSPECT,
    EARLY,
    POPULAR,
    QUICK,
    SUSPECT,
    Flow,
    Lane,
    Permit,
    Rank,
    Waiter,
)
from dbguard._core.context import Computation
from dbguard._core.policy import SLOW, Tier

RANKS = tuple(Rank)
MOMENT = SLOW / 4
"""Seconds. A younger hold is taken to be quick, and so is a lane whose quick hold just ended."""

_owner_of = attrgetter("owner")

HeldBack = Callable[[Waiter, float], bool]


class Scheduler:
    """Counts permits and keeps the queues: by rank, then by lane, then by key.

    The gate serves `next_in_line` after every change, so a permit is free only if no waiter may use
    it. A newcomer can therefore fairly have it without a look at the queues.
    """

    def __init__(self, capacity: int) -> None:
        self.size = capacity
        self.capacity = capacity
        """The pool's size, or less while the server allows no more connections."""
        self.reserve = 0
        """The fewest connections that are kept for critical work."""
        self.fixed = False
        """The user has set the reserve, so it neither grows nor is lent."""
        self.spare = 0
        """The fewest connections that are kept for other quick work: the minimum headroom."""
        self.need = [0.0, 0.0]
        """The connections that critical work and other quick work have lately used."""
        self.allowed = math.inf
        """How many connections the controller allows slow work."""
        self.shared = self.budget = capacity
        """How many connections non-critical work may hold, and how many slow work may hold."""
        self.assured = 1
        """How many connections slow work gets even ahead of quick work, and beyond the budget."""
        self.clear_limit = capacity
        """While no hold is slow, this many permits are granted without classifying the request."""
        self.threshold = SLOW
        """Seconds after which a hold is slow."""
        self.advance = SLOW
        """What a hold is charged as it begins: `threshold`, without the allowance for lag.

        That allowance comes and goes, and its refunds would put a busy lane ahead of all others.
        """
        self.overloaded = False
        self.permits: set[Permit] = set()
        self.slow: set[Permit] = set()
        """The permits that count against the budget: suspects, and slow non-critical holds."""
        self.held = [0] * len(Rank)
        self.waiting = 0
        self.waiting_by_rank = [0] * len(Rank)
        self.victims = 0
        """How many waiters are victims (see `is_victim`)."""
        self.quick_at = -math.inf
        """When a shared connection last came back from a quick hold."""
        self.computing: dict[Lane, Computing] = {}
        """The lanes that have lately kept a processor busy."""
        self._queues = [FairQueue[Lane]() for _ in Rank]
        self._nested: dict[int, OrderedDict[Waiter, None]] = {}

    def divide(self) -> None:
        """Recompute the reserve, headroom and budget from what critical and quick work need."""
        capacity, (critical, quick) = self.capacity, self.need
        reserve = math.ceil(self.reserve * capacity / self.size)
        if reserve and not self.fixed:
            reserve = max(reserve, min(reserve + int(critical), capacity // 2))
        self.shared = max(1, capacity - reserve)
        # Add a margin for bursts of arrivals, since nothing else absorbs them now.
        if self.overloaded:
            quick += math.sqrt(quick)
        beyond_reserve = max(0, critical + 1 - reserve) if reserve else 0
        headroom = self.spare and self.spare + int(beyond_reserve + quick)
        self.budget = int(max(1, min(self.shared - headroom, self.allowed)))
        most = 1 if self.overloaded else min(self.shared // 2, self.allowed)
        self.assured = int(max(1, min(self.assured, most)))
        calm = self.allowed == math.inf and not self.overloaded
        self.clear_limit = max(1, self.shared - self.spare) if calm else self.budget

    def assure(self, *, more: bool, harmless: bool) -> None:
        """Assure slow work of one more connection, up to half, while that is `harmless`.

        Clients that send quick requests as fast as they are answered fill any number of
        connections. The headroom follows that use, so by itself it would starve slow work.
        `divide` applies the limits.
        """
        self.assured = self.assured + more if harmless else 1

    def free(self) -> int:
        """Return how many connections outside the reserve are free."""
        taken = len(self.permits)
        return min(self.capacity - taken, self.shared - taken + self.held[CRITICAL])

    def is_holder(self, owner: int) -> bool:
        return owner in map(_owner_of, self.permits)

    def runs_quickly(self, lane: Lane, now: float) -> bool:
        """Whether nothing is slow, and a quick hold of `lane` has only just ended."""
        return not self.slow and now - lane.quick_at < MOMENT

    def limit_of(self, lane: Lane) -> int:
        """Return how many connections `lane` may hold, given how slow it is at present."""
        slow = lane.slow_run and not lane.critical
        return min(lane.limit, max(self.budget, self.assured)) if slow else lane.limit

    def computed(self, lane: Lane, computation: Computation) -> None:
        self.computing.setdefault(lane, Computing(computation.cores)).computed(computation)

    def in_use(self) -> int:
        return sum(permit.task_id != EARLY for permit in self.permits.copy())

    def has_room(self, waiter: Waiter, now: float) -> bool:
        lane, rank = waiter.lane, waiter.rank
        if len(lane.permits) >= lane.limit:
            return False
        if lane in self.computing and not self.computing[lane].has_room(waiter, now):
            return False
        if rank is CRITICAL:
            # One lane never gets the whole pool, since its requests may each need a second
            # connection.
            whole = len(lane.permits) == self.capacity - 1 > 1
            return len(self.permits) < self.capacity and not (whole or self._would_lock_out(lane))
        if (free := self.free()) <= 0:
            return False
        if rank > POPULAR:
            return self._suspects_have_room() and not (lane.overruns and lane.permits)
        return free > self.spare or self._may_take_the_last(waiter, now)

    def grant(
        self, lane: Lane, owner: int, task_id: int, rank: Rank, asked: float, now: float
    ) -> Permit:
        return self.add(Permit(lane, owner, task_id, rank, asked, now, now))

    def add(self, permit: Permit) -> Permit:
        self.permits.add(permit)
        permit.lane.permits.add(permit)
        self.held[rank := permit.rank] += 1
        if rank > POPULAR:
            self.slow.add(permit)
        return permit

    def take_back(self, permit: Permit) -> bool:
        if permit not in self.permits:
            return False
        self.permits.remove(permit)
        permit.lane.permits.remove(permit)
        self.held[permit.rank] -= 1
        if self.slow:
            self.slow.discard(permit)
        return True

    def demote(self, permit: Permit, rank: Rank) -> None:
        self.held[permit.rank] -= 1
        self.held[rank] += 1
        permit.rank = rank
        if rank > POPULAR or permit.slow:
            self.slow.add(permit)

    def charge(self, permit: Permit, seconds: float) -> None:
        """Set the total that the permit's lane and flow are charged for this hold to `seconds`."""
        lane, rank = permit.lane, permit.rank
        seconds, permit.charged = seconds - permit.charged, seconds
        self._queues[rank].charge(lane, seconds)
        if (flow := lane.flows.get(permit.flow)) is not None:
            lane.queues[flow.rank].charge(flow, seconds)

    def enqueue(self, waiter: Waiter) -> None:
        lane = waiter.lane
        if (flow := lane.flows.get(waiter.key)) is None:
            flow = lane.flows[waiter.key] = Flow(lane, waiter.key, waiter.rank, lane.mean_hold)
            self._list(flow)
        else:
            self.rerank(flow, waiter.rank)
        (flow.first if waiter.nested or waiter.must_finish else flow.queue)[waiter] = None
        if waiter.nested:
            self._nested.setdefault(waiter.owner, OrderedDict())[waiter] = None
        waiter.flow = flow
        self._count(flow, 1)

    def dequeue(self, waiter: Waiter) -> bool:
        if (flow := waiter.flow) is None:
            return False
        waiter.flow = None
        del (flow.first if waiter in flow.first else flow.queue)[waiter]
        if waiter.nested:
            del self._nested[waiter.owner][waiter]
            if not self._nested[waiter.owner]:
                del self._nested[waiter.owner]
        self._count(flow, -1)
        if not (flow.queue or flow.first):
            del flow.lane.flows[flow.key]
            self._unlist(flow)
        return True

    def rerank(self, flow: Flow, rank: Rank) -> None:
        if rank is not flow.rank:
            self._count(flow, -len(flow))
            self._unlist(flow)
            flow.rank = rank
            self._list(flow)
            self._count(flow, len(flow))

    def next_in_line(self, now: float, held_back: HeldBack) -> Waiter | None:
        """Return the waiter that gets the next free connection, if any may have one.

        The search is short, because a lane is usually skipped only if it holds a connection.
        """
        ranks = list(compress(RANKS, self.waiting_by_rank))
        if len(ranks) > 1:  # A rank that holds too little goes first, so that none starves.
            ranks.sort(key=self._holds_enough)
        for rank in ranks:
            if rank is CRITICAL or (
                self.free() > 0 if rank <= POPULAR else self._suspects_have_room()
            ):
                pick = partial(self._next_of, rank, now, held_back)
                if (waiter := self._queues[rank].find(pick)) is not None:
                    return waiter
        return None

    def deadlocked(self) -> Waiter | None:
        """Return a waiter that may take any free connection, as all its lane's holders want more.

        The waiter whose request holds the most is picked, since it is nearest to finishing. A
        request is skipped if several of its tasks hold connections and are not waiting, because
        they will return some without help.
        """
        best, most = None, 0
        for owner, waiters in self._nested.items():
            lane = (waiter := next(iter(waiters))).lane
            own = [permit for permit in self.permits if permit.owner == owner]
            blocked = (0, EARLY, waiter.task_id, next(reversed(waiters)).task_id)
            if (
                len(own) > most
                and (lane.critical or not self.fixed or self.free() > 0)
                and all(permit.owner in self._nested for permit in lane.permits)
                and len({p.task_id for p in own if p.task_id not in blocked}) <= 1
            ):
                best, most = waiter, len(own)
        return best

    def _holds_enough(self, rank: Rank) -> bool:
        """Whether `rank` holds enough connections that it need not go ahead of the others.

        One is enough. Suspects need `assured`, unless critical work is waiting.
        """
        if rank is SUSPECT and len(self.slow) < self.assured:
            critical = self.waiting_by_rank[CRITICAL] + self.waiting_by_rank[CRITICAL_SUSPECT]
            return critical > 0 and self.held[rank] > 0
        return self.held[rank] > 0 or rank > SUSPECT

    def _may_take_the_last(self, waiter: Waiter, now: float) -> bool:
        """Whether a quick waiter may use the minimum headroom.

        If its lane may be turning slow, it may do so only if the hold could be cancelled.
        """
        lane = waiter.lane
        untried = lane.spec.tier is Tier.BACKGROUND and not lane.mean_hold
        if untried and self.slow and now - waiter.asked < 2 * LASTING:
            return False  # New background work can afford to wait for an ordinary turn.
        if self.runs_quickly(lane, now):
            return True
        if waiter.rank is POPULAR:
            return False  # Its URL holds several connections already, and may be turning slow.
        callers = [permit.caller for permit in lane.permits if not permit.blamed]
        one = callers[0] if len(callers) > 1 and len(set(callers)) == 1 else None
        another = one and waiter.caller and one != waiter.caller
        if not callers or another:
            return True
        in_sql = lane.mean_hold < max(self.threshold, 2 * lane.mean_sql)
        stays = any(p.slow and (p.running is None or p.survived) for p in lane.permits)
        return self.overloaded and waiter.safe and in_sql and not stays

    def _would_lock_out(self, lane: Lane) -> bool:
        """Whether a critical lane that has turned slow would leave nothing to quick work."""
        stuck = lane.slow_run > 1 and len(lane.permits) > 1
        has_headroom = stuck and self.spare > 0 and self.free() > 0
        return has_headroom and len(self.slow) + self.held[CRITICAL] >= self.capacity - 1

    def _suspects_have_room(self) -> bool:
        """Whatever the budget, one suspect may run, and slow work may hold up to `assured`."""
        if len(self.slow) < self.assured:
            return self.free() > 0
        within = len(self.slow) < self.budget or not sum(self.held[CRITICAL_SUSPECT:])
        return within and self.free() > self.spare

    def _next_of(self, rank: Rank, now: float, held_back: HeldBack, lane: Lane) -> Waiter | None:
        flow = lane.queues[rank].first()
        waiter = flow.oldest()
        if not flow.first and self._newest_first(flow, now - waiter.since):
            waiter = next(reversed(flow.queue))
        waiter.rank = rank
        return waiter if self.has_room(waiter, now) and not held_back(waiter, now) else None

    def _newest_first(self, flow: Flow, longest_wait: float) -> bool:
        """Whether to serve the newest waiter first, because the oldest's clients may have gone.

        Outside an overload, this is done only while the newest would otherwise wait longer than the
        oldest already has, so that the longest wait does not grow.
        """
        if self.overloaded:
            return longest_wait > self.threshold
        hold = flow.mean_hold or flow.lane.mean_hold
        drains_in = len(flow.queue) * hold / max(1, len(flow.lane.permits))
        return LASTING < longest_wait < drains_in

    def _count(self, flow: Flow, change: int) -> None:
        lane = flow.lane
        self.waiting += change
        lane.waiting += change
        self.waiting_by_rank[flow.rank] += change
        if is_victim(lane, flow.rank):
            self.victims += change

    def _list(self, flow: Flow) -> None:
        if (queue := flow.lane.queues.get(flow.rank)) is None:
            queue = flow.lane.queues[flow.rank] = FairQueue()
        queue.add(flow)
        self._queues[flow.rank].add(flow.lane, ahead=flow.rank <= QUICK and not flow.lane.slow_run)

    def _unlist(self, flow: Flow) -> None:
        (queue := flow.lane.queues[flow.rank]).remove(flow)
        if not queue.members:
            self._queues[flow.rank].remove(flow.lane)


def is_victim(lane: Lane, rank: Rank) -> bool:
    """Whether a waiter is a victim: critical or quick foreground work with no `limit` set."""
    return lane.spec.limit is None and (rank is CRITICAL or (rank is QUICK and lane.sheddable))
