"""Moves waiters between the queues, and out of them with a permit or a refusal."""

import math

from dbguard._admission.backlog import LASTING
from dbguard._admission.breaker import Breaker
from dbguard._admission.brief_queue import BRIEF, BriefQueue
from dbguard._admission.classifier import Classifier
from dbguard._admission.fleet import Fleet
from dbguard._admission.lane import POPULAR, QUICK, Permit, Waiter
from dbguard._admission.reclaim import Reclaimer
from dbguard._admission.scheduler import Scheduler, is_victim
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded, Reason
from dbguard._core.policy import SLOW


class Dispatcher:
    def __init__(
        self,
        scheduler: Scheduler,
        classifier: Classifier,
        reclaimer: Reclaimer,
        fleet: Fleet,
        breaker: Breaker,
        brief: BriefQueue,
    ) -> None:
        self.refused_at = -math.inf
        self.behind_at = -math.inf
        """When quick work was last falling behind: it waited long, in a queue that had grown."""
        self._scheduler, self._classifier, self._reclaimer = scheduler, classifier, reclaimer
        self._fleet, self._breaker, self._brief = fleet, breaker, brief

    def dispatch(self, now: float) -> None:
        scheduler, holds_back = self._scheduler, self._fleet.holds_back
        while scheduler.waiting and len(scheduler.permits) < scheduler.capacity:
            waiter = scheduler.next_in_line(now, holds_back)
            if waiter is not None and waiter.asked < now and self._refile(waiter, now):
                continue
            if (waiter := waiter or scheduler.deadlocked()) is None:
                return
            if self._dropped(waiter, waiter.request(), now):
                continue
            self._note_wait(waiter, now)
            scheduler.dequeue(waiter)
            if waiter.lane.breaker.closed:
                waiter.lane.breaker.successes += 1
            self.grant(waiter, now)
            if waiter.permit and waiter.wake is not None and not waiter.wake():
                scheduler.take_back(waiter.permit)

    def grant(self, waiter: Waiter, now: float) -> None:
        lane, scheduler = waiter.lane, self._scheduler
        lane.breaker.abandon_probe(waiter.owner)
        lane.backlog.moved_at = now
        permit = waiter.shadow_permit or Permit(
            lane, waiter.owner, waiter.task_id, waiter.rank, waiter.asked, now, now
        )
        permit.rank, permit.step = waiter.rank, waiter.step
        waiter.permit = scheduler.add(permit)
        permit.caller, permit.url = waiter.caller, waiter.url
        permit.flow, permit.blamed = waiter.key, waiter.blamed
        self._fleet.granted(waiter, permit)
        # Charge the hold as slow in advance, so that one lane cannot take every free permit.
        if scheduler.waiting:
            scheduler.charge(permit, scheduler.advance)
        if not lane.waiting:
            lane.backlog.note(0, now)
        if not scheduler.victims and is_victim(lane, waiter.rank) and waiter.asked < now:
            self._reclaimer.served(now)

    def pass_on(self, permit: Permit, now: float) -> None:
        """Charge for a hold that has ended while others wait, and serve the next of them."""
        self._scheduler.charge(permit, hold := now - permit.since)
        if (flow := permit.lane.flows.get(permit.flow)) is not None:
            flow.mean_hold += (hold - flow.mean_hold) / 2
        self.reclassify(permit, now)
        self.dispatch(now)

    def reclassify(self, permit: Permit, now: float) -> None:
        """Reclassify the flows whose rank may change now that `permit` is slow or has ended."""
        flows = permit.lane.flows
        for key in {permit.caller, permit.url, None} if flows else ():
            if (flow := flows.get(key)) is not None and (permit.slow or flow.rank > QUICK):
                self._refile(flow.oldest(), now)

    def _refile(self, waiter: Waiter, now: float) -> bool:
        """Classify a queued waiter again, move it if necessary, and return whether it moved."""
        if (flow := waiter.flow) is None:
            return False
        self._classifier.classify(waiter, now)
        if waiter.key != flow.key:
            self._scheduler.dequeue(waiter)
            self._scheduler.enqueue(waiter)
        elif waiter.rank is not flow.rank:
            self._scheduler.rerank(flow, waiter.rank)
        else:
            return False
        return True

    def look_after(self, waiter: Waiter, now: float) -> None:
        request = waiter.request()
        if request is None or self._dropped(waiter, request, now):
            return
        self._note_wait(waiter, now)
        if waiter.safe and not waiter.shadow:
            request.watch_client()
        if (queue := request.thread_queue) is not None and queue.queue and waiter.flow:
            self.note_queue(waiter, len(queue.queue), now)
        if self._refile(waiter, now):
            self.dispatch(now)

    def _note_wait(self, waiter: Waiter, now: float) -> None:
        if now - waiter.since < SLOW:
            return
        lane, rank = waiter.lane, waiter.rank
        if now - waiter.asked >= BRIEF:
            self._brief.long_wait_at = now
        if is_victim(lane, rank):
            self._reclaimer.late_at = now
        quick = is_victim(lane, QUICK if rank is POPULAR else rank)
        if quick and now - lane.backlog.grew_at < 2 * LASTING:
            self.behind_at = now

    def note_queue(self, waiter: Waiter, unseen: int, now: float) -> None:
        waiter.lane.backlog.note(waiter.lane.waiting + unseen, now)
        if is_victim(waiter.lane, waiter.rank):
            self._reclaimer.note_queue(now, unseen)

    def _dropped(self, waiter: Waiter, request: RequestContext | None, now: float) -> bool:
        if gone := waiter.safe and request is not None and request.gone:
            self.refuse(waiter, "gone", f"The client of {waiter.lane.spec.name} has gone.", now)
        return gone

    def refuse(self, waiter: Waiter, reason: Reason, message: str, now: float) -> None:
        waiter.refusal = Overloaded(message, reason)
        if reason != "gone" and not (waiter.provisional and reason != "breaker"):
            self.count_refusal(waiter, now)
        if self.leave(waiter, now) and waiter.wake is not None:
            if not waiter.shadow:  # A shadow's caller has gone ahead, and counts its own wait.
                waiter.lane.waits.add(now - waiter.asked)
            waiter.wake()

    def count_refusal(self, waiter: Waiter, now: float) -> None:
        lane = waiter.lane
        lane.would_refuse += waiter.shadow
        lane.refused += not waiter.shadow
        self.refused_at = lane.backlog.refused_at = now
        if waiter.flow is None and self._breaker.closed and is_victim(lane, waiter.rank):
            self._reclaimer.lost(now)

    def leave(self, waiter: Waiter, now: float) -> bool:
        lane, flow = waiter.lane, waiter.flow
        lane.breaker.abandon_probe(waiter.owner)
        self._breaker.abandon_probe(waiter.owner)
        if flow is not None and is_victim(lane, flow.rank):
            self._reclaimer.lost(now)
        left = self._scheduler.dequeue(waiter)
        if not lane.waiting:
            lane.backlog.note(0, now)
        return left
