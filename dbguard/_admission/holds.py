"""Tells the parts of a gate what each hold has shown, when it turns slow and when it ends."""

import math
from collections import defaultdict
from dataclasses import dataclass

from dbguard._admission.backlog import LASTING
from dbguard._admission.breaker import Breaker
from dbguard._admission.classifier import Classifier
from dbguard._admission.controller import Controller
from dbguard._admission.fleet import Fleet
from dbguard._admission.lane import CRITICAL, POPULAR, QUICK, Lane, Permit
from dbguard._admission.proofs import Proofs
from dbguard._admission.reclaim import Reclaimer
from dbguard._admission.scheduler import Scheduler
from dbguard._admission.wait_policy import WaitPolicy
from dbguard._core.policy import SLOW


@dataclass(eq=False)
class Holds:
    scheduler: Scheduler
    classifier: Classifier
    controller: Controller
    reclaimer: Reclaimer
    wait_policy: WaitPolicy
    proofs: Proofs
    fleet: Fleet
    breaker: Breaker

    def __post_init__(self) -> None:
        self.busy = [0.0, 0.0]
        """Seconds that critical and other quick work have held since `update_need`."""
        self.uneventful = defaultdict[Lane, list[Permit]](list)
        """Quick holds that nothing depends on yet. They must be counted before any classifying."""

    def catch_up(self) -> None:
        """Count the uneventful holds. They are alike, so each lane learns only from its last."""
        batches = sorted(self.uneventful.values(), key=lambda permits: permits[-1].ended)
        self.uneventful.clear()
        for *earlier, last in batches:
            lane = last.lane
            if earlier:
                lane.waits.add_all([permit.since - permit.asked for permit in earlier])
                lane.holds.add_all(holds := [permit.ended - permit.since for permit in earlier])
                if lane.rank <= QUICK:
                    self.busy[lane.rank] += sum(holds)
            self.learn(last)

    def learn(self, permit: Permit) -> None:
        scheduler, lane, rank, now = self.scheduler, permit.lane, permit.rank, permit.ended
        lane.holds.add(hold := now - permit.since)
        lane.waits.add(wait := permit.since - permit.asked)
        weight = 0.2 if lane.mean_hold else 1.0
        lane.mean_hold += (hold - lane.mean_hold) * weight
        lane.mean_sql += (permit.sql - lane.mean_sql) * weight
        if lane in scheduler.computing and not scheduler.computing[lane].released(hold):
            del scheduler.computing[lane]
        if hold < scheduler.threshold and not (permit.slow or permit.overran or permit.cancelled):
            self.classifier.was_quick(permit, now)
            self.reclaimer.answered_at = now
            if permit.sql and permit.granted > self.proofs.answered_began:
                self.proofs.answered_began = permit.granted
            if rank <= POPULAR:
                self.busy[QUICK if rank else CRITICAL] += hold
            if rank is not CRITICAL:
                scheduler.quick_at = now
            if (wait > SLOW or scheduler.overloaded) and not permit.contended:
                self.reclaimer.bystander_at = now
        else:
            if not permit.slow:
                self.turned_slow(permit, now)
            self.classifier.slow_ended(permit, hold, now)
        if rank is CRITICAL:
            self.controller.sample(lane, permit.sql)
        else:
            self.wait_policy.shared_returned_at = now
        if permit.shared:
            self.fleet.returned(permit, now)
        if not self.breaker.closed and permit.sql and not permit.lost:
            self.breaker.succeeded(permit.granted, now)
        if lane.overruns and permit.sql and not permit.overran:
            lane.overruns = False

    def turned_slow(self, permit: Permit, now: float) -> None:
        scheduler = self.scheduler
        self.classifier.was_slow(permit, now)
        if permit.rank <= QUICK:
            self.busy[permit.rank] += scheduler.threshold
        if permit in scheduler.permits and permit.rank is not CRITICAL:
            scheduler.slow.add(permit)
            if permit.request is not None and (request := permit.request()) is not None:
                request.watch_client()
        scheduler.charge(permit, scheduler.threshold)

    def update_need(self, passed: float) -> None:
        """Tell the scheduler how many connections were in quick use for the `passed` seconds."""
        need, kept = self.scheduler.need, math.exp(-passed / LASTING)
        for rank, busy in enumerate(self.busy):
            need[rank] = need[rank] * kept + busy / passed * (1 - kept)
        self.busy = [0.0, 0.0]
