"""Workers with real gates, on a modelled database and a clock that jumps from event to event."""

import gc
import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from dbguard._admission.gate import Gate
from dbguard._admission.lane import LaneSpec, Tier, Waiter
from dbguard._core.errors import Overloaded
from dbguard._monitoring.statements import OTHERS

TRIP = 0.0003
PING_CPU = 0.0003


@dataclass(eq=False)
class Route:
    """`rate` is for the whole fleet. Each request draws its costs around these means."""

    name: str
    tier: Tier
    rate: float
    cpu: float = 0.001
    sleep: float = 0.0
    """Time in the database that takes no processor."""
    idle: float = 0.0
    start: float = 0.0
    end: float = math.inf
    burst: int = 0
    """This many come at once, at `start`."""
    mixed: float = 0.0
    """The share of requests that cost thirty times as much."""
    deadline: float = math.inf

    def __post_init__(self):
        self.spec = LaneSpec(self.name, self.tier)
        self.requests = []

    def between(self, start, end=math.inf):
        return [request for request in self.requests if start <= request.came < end]


@dataclass(eq=False, slots=True)
class Request:
    route: Route
    worker: "Worker"
    came: float
    scale: float
    waited: float = 0.0
    """At the gate."""
    ended: float = math.inf
    refused: bool = False
    permit: object = None

    @property
    def took(self):
        return self.ended - self.came


@dataclass(eq=False)
class Worker:
    gate: Gate
    changes: list
    idle: int = 0
    limits: dict = field(default_factory=dict)
    """For each lane, its limit five times a second."""


class Database:
    """Statements share `cores` evenly. A pooler lets `slots` transactions in at a time."""

    def __init__(self, world, cores, slots, connections):
        self.world, self.cores, self.slots, self.room = world, cores, slots, connections
        self.others = 0
        """Statements of another service that never end."""
        self.up = True
        self._running, self._queue = [], deque()
        self._done = self._at = 0.0
        self._version = 0

    def enter(self, then):
        if self.slots:
            self.slots -= 1
            then()
        else:
            self._queue.append(then)

    def leave(self):
        self.slots += 1
        if self._queue:
            self.enter(self._queue.popleft())

    def compute(self, cpu, then):
        self._catch_up()
        heapq.heappush(self._running, (self._done + cpu, next(self.world.order), then))
        self._plan()

    def load(self, others):
        self._catch_up()
        self.others = others
        self._plan()

    def _speed(self):
        return min(1, self.cores / max(1, len(self._running) + self.others))

    def _catch_up(self):
        self._done += (self.world.now - self._at) * self._speed()
        self._at = self.world.now

    def _plan(self):
        self._version += 1
        if self._running:
            left = max(0, self._running[0][0] - self._done)
            self.world.later(left / self._speed(), self._finish, self._version)

    def _finish(self, version):
        if version == self._version:
            self._catch_up()
            then = heapq.heappop(self._running)[2]
            self._plan()
            then()


class World:
    def __init__(
        self, seed, routes, *, pool=10, workers=1, cores=2, slots=10**9, connections=10**9
    ):
        self.now, self.chance, self.routes = 0.0, random.Random(seed), routes
        self.pooled = slots < 10**9
        self.order, self._events = itertools.count(), []
        self.database = Database(self, cores, slots, connections)
        critical = any(route.tier is Tier.CRITICAL for route in routes)
        self.reserve = min(max(1, round(pool / 5)), pool - 1) if critical else 0
        self.workers = [self._worker(pool) for _ in range(workers)]

    def _worker(self, pool):
        changes = []
        gate = Gate(
            "shop", pool, 30.0, 0.0, lambda *change: changes.append((self.now, *change[:2]))
        )
        gate.divide(self.reserve, 1, 0.0)
        return Worker(gate, changes)

    def later(self, seconds, act, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self.order), act, arguments))

    def run(self, seconds):
        """Traffic for `seconds`, and then until all of it has been answered."""
        for route in self.routes:
            for _ in range(route.burst):
                self.later(route.start, self._arrive, route)
            at = route.start
            while route.rate and (at := at + self.chance.expovariate(route.rate)) < min(
                seconds, route.end
            ):
                self.later(at, self._arrive, route)
        for step in range(int(seconds * 5)):
            self.later(step / 5, self._note_limits, step)
        gc.disable()  # Nearly everything that a run makes is kept until its end.
        try:
            self._play()
        finally:
            gc.enable()
        for worker in self.workers:
            assert (worker.gate.scheduler.permits, worker.gate.scheduler.queued) == (set(), {})
        return self

    def _play(self):
        """What was planned beforehand stays out of the heap, which is then small and quick."""
        planned, events = sorted(self._events, reverse=True), []
        self._events = events
        while planned or events:
            planned_first = planned and not (events and events[0] < planned[-1])
            self.now, _, act, arguments = planned.pop() if planned_first else heapq.heappop(events)
            act(*arguments)

    def limits(self, route, start, end=math.inf):
        """The fleet's mean limit for `route`, five times a second."""
        noted = [worker.limits.get(route.spec, {}) for worker in self.workers]
        steps = sorted({step for own in noted for step in own if start <= step / 5 < end})
        at = ([own[step] for own in noted if step in own] for step in steps)
        return [sum(limits) / len(limits) for limits in at]

    def _note_limits(self, step):
        for worker in self.workers:
            for spec, lane in worker.gate.lanes.items():
                worker.limits.setdefault(spec, {})[step] = lane.limit

    def _arrive(self, route):
        scale = self.chance.uniform(0.7, 1.3) * (30 if self.chance.random() < route.mixed else 1)
        request = Request(route, self.chance.choice(self.workers), self.now, scale)
        route.requests.append(request)
        self._ask(request)

    def _ask(self, request):
        gate, owner = request.worker.gate, id(request)
        if permit := gate.take(request.route.spec, owner, 0, self.now):
            return self._connect(request, permit)
        settled = []

        def look():
            if settled:
                return None
            if (nap := gate.review(waiter, self.now)) is not None:
                if survey := gate.scheduler.pooled and gate.survey(waiter.lane, self.now):
                    self._survey(request.worker, survey)
                return self.later(nap + 1e-9, look)
            settled.append(True)
            if waiter.permit:
                return self._connect(request, waiter.permit)
            request.refused, request.ended = True, self.now
            return None

        def wake():
            self.later(0, look)
            return True

        waiter = Waiter(gate.lane(request.route.spec), owner, 0, self.now, self.now, wake)
        gate.ask(waiter, self.now)
        return look()

    def _survey(self, worker, survey):
        placed, over = [], []

        def end():
            over.append(True)
            while placed:
                worker.idle += 1
                self.database.leave()
                worker.gate.surveyed(placed.pop(), self.now)

        def answered(permit):
            placed.append(permit)
            if not over:
                survey.answers.append(permit)
            last = over or len(survey.answers) == len(survey.permits)
            self.later(TRIP if last else survey.timeout, end)

        for permit in survey.permits:
            opening, worker.idle = 0.005 * (not worker.idle), max(0, worker.idle - 1)
            self.later(opening, self.database.enter, partial(self.later, TRIP, answered, permit))

    def _connect(self, request, permit):
        worker, database = request.worker, self.database
        request.permit, request.waited = permit, self.now - request.came
        if database.up and worker.idle:
            worker.idle -= 1
            self.later(1e-5, self._connected, request)
        elif database.up and database.room:
            database.room -= 1
            self.later(0.005, self._connected, request)
        else:
            self.later(0.001, self._not_connected, request)

    def _not_connected(self, request):
        gate = request.worker.gate
        if self.database.up and gate.server_full(request.permit, request.worker.idle, self.now):
            return self._ask(request)
        gate.unused(request.permit, self.now, Overloaded("no answer", "unreachable"))
        request.refused, request.ended = True, self.now
        return None

    def _connected(self, request):
        gate, permit, database = request.worker.gate, request.permit, self.database
        gate.connected(permit, self.now)
        gate.breaker.succeeded(permit.granted, self.now)
        permit.running = OTHERS

        def pinged():
            gate.limits.pinged(permit, self.now)
            gate.scheduler.pooled = self.pooled
            self._work(request)

        if permit.ping:
            gate.limits.pings[permit] = self.now
            database.enter(lambda: database.compute(PING_CPU, lambda: self.later(TRIP, pinged)))
        else:
            database.enter(lambda: self._work(request))

    def _work(self, request):
        route = request.route
        rest = TRIP + (route.sleep + route.idle) * request.scale
        if route.sleep * request.scale > route.deadline:
            return self.later(route.deadline, self._end, request, True)
        then = lambda: self.later(rest, self._end, request, False)  # noqa: E731
        return self.database.compute(route.cpu * request.scale, then)

    def _end(self, request, stopped):
        gate, permit = request.worker.gate, request.permit
        permit.sql = self.now - permit.since
        if stopped:
            gate.overran(permit, self.now, "deadline")
        request.refused, request.ended = stopped, self.now
        request.worker.idle += 1
        self.database.leave()
        gate.release(permit, self.now)
