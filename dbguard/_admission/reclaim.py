"""Takes connections back from work that nobody could tell would be slow."""

import math
from collections.abc import Hashable, Iterator

from dbguard._admission.backlog import LASTING, Backlog
from dbguard._admission.classifier import CROWD, is_brief
from dbguard._admission.lane import CRITICAL, Permit
from dbguard._admission.scheduler import Scheduler
from dbguard._core.errors import Overloaded
from dbguard._core.policy import Tier

STALL = 3.0
"""Seconds for which a queue with no answers at all counts as a stall, and not as an overload."""
OVERLOAD_LASTS = 5.0
"""Seconds that an overload outlasts its last sign, to span lulls between waves of slow holds."""
MOST_ROWS = 16
"""How many of a transaction's earlier locked rows are remembered."""


class Reclaimer:
    """Decides whether there is an overload, and what is to be stopped then."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.answered_at = -math.inf
        """When a quick hold last ended."""
        self.bystander_at = -math.inf
        """When a quick hold last ended that was queued or in an overload, and met no row queue."""
        self.queued_at = -math.inf
        """When a victim (see `is_victim`) last waited."""
        self.late_at = -math.inf
        """When a victim was last lost, or seen to have waited for as long as a slow hold lasts."""
        self._scheduler = scheduler
        self._backlog = Backlog()
        self._lost = 0
        self._last_answer = -math.inf
        self._flowing = False
        """The last two answers came close together, so a silence after them may be a stall."""
        self.hot: dict[Hashable, float] = {}
        """When each row last had a statement refused."""
        self._answering_since = self._lasts_until = self._standing_since = -math.inf

    def note_queue(self, now: float, unseen: int = 0) -> None:
        """Note that a victim is queueing, with `unseen` more behind it in a thread queue."""
        if now - self.queued_at > LASTING:
            self.served(now)
        self.queued_at = now
        self._standing_since = min(self._standing_since, now)
        self._backlog.note(self._scheduler.victims + self._lost + unseen, now)

    def lost(self, now: float) -> None:
        """Note that a victim left without a connection. It still counts as part of the queue."""
        self.note_queue(now)
        self._lost, self.late_at = self._lost + 1, now

    def served(self, now: float) -> None:
        """Note that the last waiting victim has got its connection."""
        self._lost, self._standing_since = 0, math.inf
        self._backlog.note(0, now)

    def review(self, now: float) -> None:
        scheduler = self._scheduler
        if now - self.answered_at > LASTING:
            self._answering_since = now
        if self.answered_at > self._last_answer:
            self._flowing = self.answered_at - self._last_answer < LASTING / 4
            self._last_answer = self.answered_at
        if scheduler.victims:
            self.queued_at = now
        answers = now - self._answering_since > LASTING / 2 or now - self._standing_since > STALL
        late = now - self.late_at < LASTING
        begins = (
            late and answers and not self._interrupted(now) and self._backlog.keeps_growing(now)
        )
        goes_on = (
            scheduler.overloaded and scheduler.waiting and len(scheduler.slow) >= scheduler.budget
        )
        if begins or goes_on:
            self._lasts_until = now + OVERLOAD_LASTS
        if self.hot:
            self.hot = {row: at for row, at in self.hot.items() if now - at < 2 * LASTING}
        scheduler.overloaded = now < self._lasts_until

    def choose(self, now: float) -> Iterator[Permit]:
        """Yield holds to cancel: reads whose clients have gone, then the youngest over budget."""
        scheduler = self._scheduler
        slow = [p for p in scheduler.slow if p.slow and p.rank is not CRITICAL]
        # A hold that was chosen a moment ago is about to end, so it is not counted.
        staying = [p for p in slow if now - p.chosen_at > 2 * scheduler.threshold]
        wanted = 0
        if scheduler.overloaded and scheduler.free() <= scheduler.spare:
            wanted = min(
                len(staying) - scheduler.budget, scheduler.victims + len(staying) - len(slow)
            )
        for permit in sorted(staying, key=lambda p: (not _abandoned(p), -p.since)):
            worth_it = wanted > 0 and not is_brief(permit.lane, scheduler, now - permit.since)
            if (worth_it or permit.crowding or self._in_vain(permit)) and can_stop(permit):
                permit.survived = permit.chosen_at > -math.inf
                permit.chosen_at, wanted = now, wanted - 1
                yield permit

    def refusal(self, permit: Permit) -> Overloaded | None:
        """Return the refusal for a permit that was chosen, or None if it may now go on."""
        scheduler, name = self._scheduler, permit.lane.spec.name
        if permit not in scheduler.permits or not can_stop(permit):
            return None
        if _abandoned(permit):
            return Overloaded(f"{name} was cancelled, since its client has gone.", "gone")
        if permit.crowding:
            return Overloaded(f"{name} was cancelled to make room in the pooler.", "cancelled")
        if scheduler.overloaded and sum(p.slow for p in scheduler.slow) > scheduler.budget:
            return Overloaded(
                f"{name} was cancelled to make room: slow work holds {len(scheduler.slow)} "
                f"connections, and its budget is {scheduler.budget}.",
                "cancelled",
            )
        return None

    def locks(self, permit: Permit, row: Hashable, now: float) -> bool:
        """Note that a statement is about to lock `row`, and return whether to refuse it."""
        if row in permit.rows:
            return False
        scheduler = self._scheduler
        others = [each for each in scheduler.permits if row in each.rows]
        permit.row, permit.rows = row, (*permit.rows[-MOST_ROWS:], row)
        permit.row_busy_since = min((each.row_busy_since for each in others), default=now)
        if len(others) < CROWD or sum(each.row == row for each in others) < CROWD - 1:
            return False
        permit.contended = True
        needed = (
            now - self.queued_at < scheduler.threshold and now - self.bystander_at < 2 * LASTING
        )
        # Any popular row has a short queue when a backlog is let through.
        hot = now - permit.row_busy_since > LASTING / 2 or row in self.hot
        return scheduler.overloaded and needed and hot

    def refused_row(self, permit: Permit, now: float) -> None:
        """Keep the row hot and the overload going, since refusals hide the queue behind both."""
        self.hot[permit.row] = now
        permit.row, permit.rows = None, ()
        self._lasts_until = now + OVERLOAD_LASTS

    def _interrupted(self, now: float) -> bool:
        """Whether the queue grew only after a steady flow of answers stopped, as in a stall."""
        silent = self.answered_at < self._backlog.grew_at and now - self.answered_at < STALL
        return self._flowing and silent

    def _in_vain(self, permit: Permit) -> bool:
        needed = self._scheduler.waiting or permit.lane.spec.tier is Tier.PROTECTED
        return bool(needed) and _abandoned(permit)


def can_stop(permit: Permit) -> bool:
    """Whether a statement is running that can be stopped with nothing left half done."""
    request = permit.runner
    own = request is not None and request.owner == permit.owner and not permit.wrote
    return own and request is not None and request.can_stop(permit.task_id)


def _abandoned(permit: Permit) -> bool:
    return (request := permit.runner) is not None and request.gone
