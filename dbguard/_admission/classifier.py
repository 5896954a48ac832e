"""Predicts which requests will be slow, and finds the caller, URL or route that explains it.

All evidence is kept in the lanes and their permits, so callers cost no memory of their own.
Scanning a lane's permits is cheap, because the size of the pool bounds their number.
"""

import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from dbguard._admission.backlog import LASTING
from dbguard._admission.lane import (
    CRITICAL_SUSPECT,
    POPULAR,
    SUSPECT,
    VERDICTS,
    Lane,
    Permit,
    Rank,
    Waiter,
)
from dbguard._admission.scheduler import Scheduler
from dbguard._core.policy import SLOW

REPEATED = 2
"""How many slow holds make a pattern. A single one may be an accident."""
CROWD = 3
"""How many holds at once make a URL or row hot. Two may meet by chance."""
CONVINCING = 8
"""How many recent holds must all be from one caller before it counts as the lane's only caller."""
BRIEF = 2
"""A slow hold is still brief up to this many times the threshold."""
LAST_STEP = 3
"""A request's checkouts are numbered from 0. All from this number on are treated alike."""
MIX_LASTS = 10.0
"""Seconds for which a lane is known to mix quick and slow work, and the longest trial pause."""
TRIAL, EARLIER = "trial", "earlier"
"""Flows that are quick even in a suspect lane: trials, and checkouts before the slow one."""

_caller_of, _blame_of = attrgetter("caller"), attrgetter("blamed")


class Classifier:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._trial_at = -math.inf
        self.presumes: Callable[[Lane], bool] = lambda _: False
        """Whether to treat the lane as slow on little evidence, as the fleet's budget binds."""

    def classify(self, waiter: Waiter, now: float) -> None:
        """Set the waiter's key, rank and blame, and blame the holds that have the same cause."""
        lane, caller, url = waiter.lane, waiter.caller, waiter.url
        if (step := min(waiter.step, LAST_STEP)) == lane.step:
            lane.step_at = now if step or lane.slow_run else lane.step_at
        elif step > lane.step and not self._keeps_step(lane, now):
            self._judge_by(lane, step, now)
        if waiter.trial:
            waiter.key, waiter.rank = TRIAL, lane.rank
            return None
        callers = list(map(_caller_of, lane.permits))
        if None in callers:
            callers = list(map(_identify, lane.permits))
        verdicts = lane.verdicts
        quick, slow = verdicts.count(caller), verdicts.count(~caller)
        # Blaming a caller who makes all of a lane's requests, such as a proxy, explains nothing.
        alone = not caller or quick + slow == len(verdicts) >= CONVINCING
        waiter.key = caller if alone or caller in callers or caller in lane.flows else None
        if alone:
            for permit in lane.permits if caller in map(_blame_of, lane.permits) else ():
                if permit.blamed == caller:
                    permit.blamed, lane.slow_run = None, lane.slow_run + permit.slow
        elif slow > quick or not quick:
            # Critical work is a suspect only for its caller's current holds, never for past ones.
            known = slow >= REPEATED and not lane.critical
            own = [p for p in lane.permits if p.caller == caller] if caller in callers else []
            if known or (own and any(p.owner != waiter.owner or p.blamed for p in own)):
                return self._blame(waiter, caller, own, _suspect_rank(lane))
        if url:
            same = [p for p in lane.permits if p.url == url and p.blamed in (None, url)]
            if len(same) >= CROWD:
                return self._blame(waiter, url, same, self._rank_of_url(lane, url, same, now))
            if url in lane.flows:
                waiter.key = url
        # If one other caller made all the lane's recent holds, they say nothing about this request.
        suspect = self._all_slow(lane, now) and (
            alone or len(verdicts) < CONVINCING or len(set(verdicts)) > 1
        )
        if suspect and step < lane.step:
            waiter.key, suspect = EARLIER, False
        elif suspect and not lane.permits and self._is_light(lane):
            suspect = False
        waiter.rank, waiter.blamed = max(lane.rank, SUSPECT) if suspect else lane.rank, None
        return None

    def _all_slow(self, lane: Lane, now: float) -> bool:
        needed = VERDICTS if self.is_mixed(lane, now) else REPEATED
        return (lane.slow_run >= needed and not lane.critical) or self.presumes(lane)

    def is_mixed(self, lane: Lane, now: float) -> bool:
        return now - lane.mixed_at < MIX_LASTS

    def offer_trial(self, waiter: Waiter, now: float) -> None:
        """In an overload, let a suspect run as quick work, to see whether its lane has recovered.

        At other times a slow trial could not be cancelled, and suspects get their turns anyway.
        """
        lane = waiter.lane
        due = now >= max(lane.trial_at, self._trial_at)
        if due and waiter.rank is SUSPECT and waiter.blamed is None and waiter.safe:
            waiter.trial, self._trial_at = True, now + LASTING / 2
            lane.trial_at = now + min(lane.slow_run * LASTING / 4, MIX_LASTS)
            self.classify(waiter, now)

    def was_quick(self, permit: Permit, now: float) -> None:
        """Record a quick hold, which clears the lane only if it is the checkout being judged.

        A quick look-up of the user, for example, says nothing about the query that follows it.
        """
        lane, step = permit.lane, permit.step if permit.step < LAST_STEP else LAST_STEP
        if step != lane.step:
            if self._keeps_step(lane, now) or any(p.step == lane.step for p in lane.permits):
                return
            lane.step = step
        if lane.slow_run >= REPEATED and now - permit.since > SLOW:
            # This hold was quick only thanks to the allowance for delay. Clearing the lane would
            # let its whole queue rush in, so that takes several such holds.
            lane.slow_run = min(lane.slow_run, CONVINCING) - 1
            return
        lane.slow_run, lane.quick_granted, lane.quick_at = 0, permit.granted, now
        lane.proved = False
        if permit.caller is not None:
            lane.verdicts.append(permit.caller)

    def was_slow(self, permit: Permit, now: float) -> None:
        lane, permit.slow = permit.lane, True
        self._judge_by(lane, min(permit.step, lane.step if lane.slow_run else LAST_STEP), now)
        if permit.caller is not None:
            lane.verdicts.append(~permit.caller)
        if permit.blamed is None and permit.granted < lane.quick_granted:
            lane.mixed_at = now
        elif permit.blamed is None:
            lane.slow_run += 1

    def slow_ended(self, permit: Permit, hold: float, now: float) -> None:
        lane = permit.lane
        cut_short = permit.overran or permit.cancelled or permit.chosen_at > -math.inf
        earlier = 0 if lane.slow_hold == math.inf else lane.slow_hold
        lane.slow_hold, lane.step_at = math.inf if cut_short else max(hold, earlier / 2), now

    def _is_light(self, lane: Lane) -> bool:
        """Whether one connection would soon clear the lane's queue, so that it can go as quick."""
        return is_brief(lane, self._scheduler) and lane.waiting * lane.slow_hold < LASTING

    def _keeps_step(self, lane: Lane, now: float) -> bool:
        recent = now - lane.step_at < (MIX_LASTS if lane.slow_run else 2 * SLOW)
        return recent or any(permit.slow for permit in lane.permits)

    def _judge_by(self, lane: Lane, step: int, now: float) -> None:
        """Set the checkout that the lane is judged by: its first slow one, else its last one."""
        lane.step_at = now
        if lane.step != step:
            lane.step, lane.quick_granted, lane.quick_at = step, -math.inf, -math.inf
            lane.verdicts = deque((each for each in lane.verdicts if each < 0), VERDICTS)

    def _rank_of_url(self, lane: Lane, url: int, holds: list[Permit], now: float) -> Rank:
        """Many requests for one page are ordinary traffic, for as long as they stay quick."""
        quick = 0 < lane.flows.get(url, lane).mean_hold < self._scheduler.threshold
        if quick and not (any(permit.slow for permit in holds) or self._all_slow(lane, now)):
            return max(lane.rank, POPULAR)
        return _suspect_rank(lane)

    def _blame(self, waiter: Waiter, key: int, holds: list[Permit], rank: Rank) -> None:
        """Put the waiter and the `holds` of its caller or URL behind the lane's other work."""
        waiter.key = waiter.blamed = key
        waiter.rank = rank
        for permit in holds:
            permit.blamed = permit.flow = key
            if permit.rank < rank:
                self._scheduler.demote(permit, rank)


def _identify(permit: Permit) -> int | None:
    """Return the permit's caller. Look it up first if the permit was granted without."""
    if permit.caller is None and permit.request and (request := permit.request()):
        permit.caller, permit.url = request.identity()
    return permit.caller


def _suspect_rank(lane: Lane) -> Rank:
    return CRITICAL_SUSPECT if lane.critical else max(lane.rank, SUSPECT)


def is_brief(lane: Lane, scheduler: Scheduler, held_for: float = 0.0) -> bool:
    return max(lane.slow_hold, held_for) < BRIEF * scheduler.threshold
