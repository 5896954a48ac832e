"""Plays a generated case against a modelled database, through the real gate or a bare pool."""

import heapq
import itertools
import math
from collections import defaultdict, deque

from benchmarks.generator import ORDERS, Answer, score, writes
from dbguard._admission.gate import Gate
from dbguard._admission.hold import Hold
from dbguard._core.context import BodyField
from dbguard._core.policy import LaneSpec, Tier

ROUND_TRIP = 0.001
CANCEL = 0.02
"""Seconds to cancel a statement and replace its connection."""


class Attempt(Hold):
    refusable = True
    step = 0
    """Changes when the attempt is cancelled, which voids what was planned for it."""


class Simulation:
    """The clients and the database. A subclass decides who gets a connection."""

    def __init__(self, case):
        self.case, self.now, self.answers = case, 0.0, []
        self.cancels = 0
        self._events, self._numbers = [], itertools.count(1)
        self._open = {}
        self._rows, self._computing, self._computed_at = defaultdict(deque), {}, 0.0

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._numbers), action, arguments))

    def run(self):
        for request in self.case.requests:
            self.at(request.due, self.send, request, request.due, request.tries)
        while self._events and self._events[0][0] < self.case.ends:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.answers += [Answer(attempt.request, math.inf) for attempt in self._open]
        return score(self.case, self.answers)

    def send(self, request, since, tries):
        attempt = Attempt(self.lane(request.route), next(self._numbers), self.now)
        attempt.request, attempt.since, attempt.tries = request, since, tries
        self._open[attempt] = None
        if request.patience < math.inf:
            self.at(self.now + request.patience, self._hang_up, attempt)
        self.arrive(attempt)

    def answer(self, attempt, *, served, refused=False):
        if attempt not in self._open:
            return
        del self._open[attempt]
        request = attempt.request
        if not served and attempt.tries > 1:
            self.at(self.now, self.send, request, attempt.since, attempt.tries - 1)
            return
        self.answers.append(
            Answer(request, self.now - attempt.since if served else math.inf, refused)
        )
        if request.then is not None:
            self.at(self.now, self.send, request.then, self.now, request.then.tries)

    def _hang_up(self, attempt):
        if attempt in self._open:
            self.answer(attempt, served=False)
            self.abandon(attempt)

    def begin(self, attempt):
        attempt.executing, attempt.cancellable = True, not writes(attempt.request.route)
        if row := attempt.request.row:
            self._rows[row].append(attempt)
        if not row or len(self._rows[row]) == 1:
            self._query(attempt)

    def _then(self, seconds, action, attempt):
        step = attempt.step
        self.at(self.now + seconds, lambda: attempt.step == step and action(attempt))

    def _query(self, attempt):
        request = attempt.request
        locks = [lock for lock in self.case.locks if request.route in lock.routes]
        wait = max((k.end - self.now for k in locks if k.start <= self.now < k.end), default=0)
        trips = (request.statements + 2) * ROUND_TRIP * (1 + len(self._computing) / 2)
        self._then(
            wait + request.sql + trips, self._compute if request.cpu else self._idle, attempt
        )

    def _compute(self, attempt=None):
        """Share the server's one core equally between the statements that use it."""
        for each in self._computing:
            self._computing[each] -= (self.now - self._computed_at) / len(self._computing)
        self._computed_at = self.now
        if attempt is not None:
            self._computing[attempt] = attempt.request.cpu
        for each in [each for each, left in self._computing.items() if left < 1e-9]:
            del self._computing[each]
            self._idle(each)
        if self._computing:
            self.at(self.now + min(self._computing.values()) * len(self._computing), self._compute)

    def _idle(self, attempt):
        attempt.executing = False
        self._then(attempt.request.idle, self._finish, attempt)

    def _finish(self, attempt):
        if row := attempt.request.row:
            self._rows[row].popleft()
            if self._rows[row]:
                self._query(self._rows[row][0])
        cancelled = attempt.step > 0
        self.answer(attempt, served=not cancelled, refused=cancelled)
        self.release(attempt)

    def cancel(self, attempt):
        self.cancels += 1
        attempt.step += 1
        self._computing.pop(attempt, None)
        self._then(CANCEL, self._finish, attempt)


class Bare(Simulation):
    def __init__(self, case):
        super().__init__(case)
        self.free, self.queue = sum(case.pool), {}

    def lane(self, _):
        return None

    def arrive(self, attempt):
        self.queue[attempt] = None
        self.at(self.now + self.case.pool_timeout, self._time_out, attempt)
        self._serve()

    def abandon(self, _):
        """The pool knows nothing of clients."""

    def release(self, _):
        self.free += 1
        self._serve()

    def _serve(self):
        if self.free and self.queue:
            self.free -= 1
            del self.queue[attempt := next(iter(self.queue))]
            self.begin(attempt)

    def _time_out(self, attempt):
        if attempt in self.queue:
            del self.queue[attempt]
            self.answer(attempt, served=False, refused=True)


class Guarded(Simulation):
    """Also the gate's `Effects`."""

    def __init__(self, case):
        super().__init__(case)
        self.gate = Gate("shop", sum(case.pool), case.pool_timeout, self)
        self.gate.reserve = int(any(each.route == ORDERS for each in case.requests))
        tiers = [Tier.NORMAL] * ORDERS + [Tier.CRITICAL]
        self.specs = [LaneSpec(f"/{route}", tier) for route, tier in enumerate(tiers)]
        self.at(0, self.tick)

    def lane(self, route):
        return self.gate.lane(self.specs[route])

    def tick(self):
        self.gate.tick(self.now)
        if self._events or self.gate.waiting:
            self.at(self.gate.due, self.tick)

    def arrive(self, attempt):
        if not self.gate.take(attempt):
            self.gate.ask(attempt, self.now)
        if attempt.stage != "waiting":
            self.wake(attempt)

    def abandon(self, attempt):
        attempt.gone = True

    def release(self, attempt):
        self.gate.release(attempt, self.now)

    def identify(self, hold):
        request = hold.request
        hold.caller, hold.keys = request.caller, (("url", request.route, request.item),)
        if writes(request.route):
            hold.keys += (BodyField(-1 - request.row),)

    def wake(self, hold):
        if hold.stage == "running":
            self.begin(hold)
        else:
            self.answer(hold, served=False, refused=True)

    def breaker_changed(self, lane, state, cause):
        pass

    def budget_changed(self, budget, reason):
        pass
