"""Which requests are likely to be slow, and which caller, URL or route explains that.

All that is known lives in the lanes and their permits, so callers cost no memory of their own.
A look at a lane's permits is bounded by the size of the pool.
"""

import math

from dbguard._admission.backlog import LASTING
from dbguard._admission.lane import CRITICAL_SUSPECT, SUSPECT, Lane, Permit, Waiter
from dbguard._admission.scheduler import Scheduler

REPEATED = 2
"""Slow holds that make a pattern. One may be an accident."""
CROWD = 3
"""Holds for one URL that make it hot. Two may meet by chance."""
CONVINCING = 8
"""Holds in a row that outweigh a lane's usual mix, of costs or of callers."""
MIX_LASTS = 10.0
"""Seconds for which a lane is known to mix quick and slow work, and the longest trial pause."""
TRIAL = "trial"


class Classifier:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._trial_at = -math.inf

    def classify(self, waiter: Waiter, now: float) -> None:
        """Set its key, rank and blame, and blame the holds that have the same cause."""
        lane, caller, url = waiter.lane, waiter.caller, waiter.url
        if waiter.trial:
            waiter.key, waiter.rank = TRIAL, lane.rank
            return None
        for permit in lane.permits:
            if permit.caller is None and permit.request and (request := permit.request()):
                permit.caller, permit.url = request.identity()
        verdicts = lane.verdicts
        quick, slow = verdicts.count(caller), verdicts.count(~caller)
        # One who makes all of a lane's requests, such as a proxy, is no narrower than the lane.
        alone = not caller or quick + slow == len(verdicts) >= CONVINCING
        for permit in lane.permits if alone and caller else ():
            if permit.blamed == caller:
                permit.blamed, lane.slow_run = None, lane.slow_run + permit.slow
        own = [] if alone else [permit for permit in lane.permits if permit.caller == caller]
        waiter.key = caller if alone or own or caller in lane.flows else None
        busy = any(permit.owner != waiter.owner or permit.blamed for permit in own)
        # Critical work is never held back for what is past.
        known = not (alone or lane.critical) and slow >= REPEATED
        if (busy or known) and (slow > quick or not quick):
            return self._blame(waiter, caller, own)
        if url:
            same = [p for p in lane.permits if p.url == url and p.blamed in (None, url)]
            if len(same) >= CROWD:
                return self._blame(waiter, url, same)
            if url in lane.flows:
                waiter.key = url
        by_another = not alone and len(verdicts) >= CONVINCING and len(set(verdicts)) == 1
        suspect = lane.slow_run > 0 and self.all_slow(lane, now) and not by_another
        waiter.rank, waiter.blamed = max(lane.rank, SUSPECT) if suspect else lane.rank, None
        return None

    def all_slow(self, lane: Lane, now: float) -> bool:
        needed = CONVINCING if now - lane.mixed_at < MIX_LASTS else REPEATED
        return lane.slow_run >= needed and not lane.critical

    def offer_trial(self, waiter: Waiter, now: float) -> None:
        """In an overload, let a suspect show that its lane has turned quick.

        At other times a slow trial could not be cancelled, and suspects get their turns anyway.
        """
        lane = waiter.lane
        due = now >= max(lane.trial_at, self._trial_at)
        if due and waiter.rank is SUSPECT and waiter.blamed is None and waiter.safe:
            waiter.trial, self._trial_at = True, now + LASTING / 2
            lane.trial_at = now + min(lane.slow_run * LASTING / 4, MIX_LASTS)
            self.classify(waiter, now)

    def was_quick(self, permit: Permit, now: float) -> None:
        lane = permit.lane
        lane.slow_run, lane.quick_granted, lane.quick_at = 0, permit.granted, now
        if permit.caller is not None:
            lane.verdicts.append(permit.caller)

    def was_slow(self, permit: Permit, now: float) -> None:
        lane, permit.slow = permit.lane, True
        if permit.caller is not None:
            lane.verdicts.append(~permit.caller)
        if permit.blamed is None and permit.granted < lane.quick_granted:
            lane.mixed_at = now
        elif permit.blamed is None:
            lane.slow_run += 1

    def _blame(self, waiter: Waiter, key: int, holds: list[Permit]) -> None:
        lane = waiter.lane
        waiter.key = waiter.blamed = key
        waiter.rank = CRITICAL_SUSPECT if lane.critical else max(lane.rank, SUSPECT)
        for permit in holds:
            if permit.blamed != key:
                permit.blamed = permit.flow = key
                self._scheduler.demote(permit, waiter.rank)
