"""Workers with a real `Admission`, or with a bare pool, in front of a modelled database."""

import contextlib
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from dbguard._admission.admission import Admission
from dbguard._admission.ledger import Ledger
from dbguard._admission.room import OVERLAP
from dbguard._core.context import RequestContext, RouteState
from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec, Tier
from dbguard._monitoring.statements import OTHERS
from tests.admission.database import Database, Places
from tests.admission.events import Events, Task

PING_CPU = 0.0003
OPENING = 0.005
POOL_TIMEOUT = 30.0


def anyone(chance):
    return chance.randrange(1, 10**6)


@dataclass(eq=False)
class Stream:
    """Requests to one route. `rate` is for the whole fleet, and costs vary around their means."""

    route: str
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
    clients: int = 0
    """This many each send their next request when the last is answered."""
    mixed: float = 0.0
    """The share of requests that cost thirty times as much."""
    deadline: float = math.inf
    caller: Callable = anyone
    url: Callable = lambda _: 0
    row: Callable = lambda _: None
    table: str | None = None
    unsafe: bool = False
    sessions: int = 1
    """Connections that a request holds at once."""
    signs_in: bool = False
    """It first looks its user up, with a checkout of its own."""
    leaves_after: float = math.inf
    fallback: bool = True
    workers: slice = field(default_factory=lambda: slice(None))

    def __post_init__(self):
        self.requests = []

    def between(self, start, end=math.inf):
        return [request for request in self.requests if start <= request.came < end]


class Request(RequestContext):
    refusal = None
    started = ended = math.inf
    stopped = watched = False

    def __init__(self, world, stream):
        super().__init__(world.route_state(stream))
        chance, self.world, self.stream, self.came = world.chance, world, stream, world.now
        self.scale = chance.uniform(0.7, 1.3) * (30 if chance.random() < stream.mixed else 1)
        self.unsafe, self.row = stream.unsafe, stream.row(chance)
        self._identity = stream.caller(chance), -stream.url(chance)
        stream.requests.append(self)

    @property
    def took(self):
        return self.ended - self.came

    @property
    def gone(self):
        return self.watched and self.world.now >= self.came + self.stream.leaves_after

    def identity(self):
        return self._identity

    def watch_client(self):
        self.watched = not self.unsafe


class Worker:
    def __init__(self, world, size, reserve, guarded):
        self.world, self.database, self.idle = world, world.database, 0
        self.changes, self.budgets = [], []
        self.pool = None if guarded else Places(world, size)
        self.admission = admission = Admission(
            "shop",
            size,
            POOL_TIMEOUT,
            lambda: world.now,
            lambda *change: self.changes.append((world.now, *change[:2])),
        )
        admission.divide(reserve, fixed=False, spare=1)
        admission.start_count = self._count
        admission.start_ping = lambda permit: Task(world, self._own_ping, permit)
        admission.start_cancel = lambda permit: world.later(0, Task, world, self._cancel, permit)
        admission.processor_time = lambda: world.now * world.busy
        self.gate = admission.gate
        self.name, self.alive = str(next(world.order)), True
        if guarded:
            admission.join_fleet(self.name, pooled=world.pooled)
            admission.wake_fleet = lambda: self._supervisor.wake()
            world.later(0, lambda: setattr(self, "_supervisor", Task(world, self._supervise)))

    async def _supervise(self, task):
        world, admission, heard = self.world, self.admission, 0
        while self.alive and (
            world.now < world.ends or self.gate.scheduler.permits or self.gate.scheduler.waiting
        ):
            news, heard = world.ledger.news != heard, world.ledger.news
            if (ask := admission.ask_fleet(news=news)) is not None:
                world.exchanges.append(world.now)
                await task.sleep(0.001)
                reply = world.ledger.exchange(self.name, ask, world.now) if world.redis else None
                admission.hear_fleet(ask, reply)
            for permit in self.gate.scheduler.permits.copy():
                if permit.cancel and permit.running:
                    Task(world, self._cancel, permit)
            await task.park(0.025)

    async def serve(self, task, request):
        stream, database = request.stream, self.database
        with contextlib.ExitStack() as held:
            try:
                if stream.signs_in:
                    with contextlib.ExitStack() as first:
                        await self._check_out(task, request, first)
                        await database.run(task, 0.001)
                for _ in range(stream.sessions):
                    permit = await self._check_out(task, request, held)
                    request.started = min(request.started, self.world.now)
                    request.refusable = not request.unsafe
                    if permit:
                        permit.running, permit.runner = OTHERS, request
                    await (
                        self._ping(task, permit)
                        if permit and permit.ping
                        else database.pooler.take(task)
                    )
                    held.callback(database.pooler.give)
                    if (
                        permit
                        and permit.crowding
                        and (why := self.admission.reason_to_stop(permit))
                    ):
                        self.admission.stopped(permit)
                        raise why
                    await self._statement(task, request, permit, held)
                if stream.idle:
                    await task.sleep(stream.idle * request.scale)
            except Overloaded as refusal:
                request.refusal = refusal.reason
        request.ended = self.world.now

    async def _check_out(self, task, request, held):
        admission, database, permit = self.admission, self.database, None
        while True:
            if self.pool is None:
                permit = admission.take(request.lane, request.owner, 0) or await admission.wait(
                    request, request.owner, 0, task
                )
                permit.request = weakref.ref(request)
            elif not await self.pool.take(task, POOL_TIMEOUT):
                raise Overloaded(reason="timeout")
            if database.up and self.idle:
                self.idle -= 1
                break
            if database.up and database.room:
                database.room -= 1
                await task.sleep(OPENING + 4 * database.trip)
                break
            await task.sleep(0.001)
            if not (database.up and admission.server_full(permit, self.idle)):
                admission.unused(permit, failure := Overloaded("no answer", "unreachable"))
                raise failure
        held.callback(self._check_in, permit)
        if permit:
            admission.connected(permit)
            permit.step, request.checkouts = request.checkouts, request.checkouts + 1
        return permit

    def _check_in(self, permit):
        self.idle += 1
        self.admission.release(permit) if permit else self.pool.give()

    async def _ping(self, task, permit):
        database = self.database
        with contextlib.suppress(ConnectionError), self.admission.pinging(permit):
            await database.pooler.take(task)
            if database.failing_pings:
                database.failing_pings -= 1
                raise ConnectionError
            await database.run(task, PING_CPU)

    async def _statement(self, task, request, permit, held):
        stream, database, began = request.stream, self.database, self.world.now
        if request.row is not None and permit and permit.caller is not None:
            self.admission.locks(permit, request.row, refusable=True, observed=False)
        if permit:
            permit.running, permit.runner, permit.execution = OTHERS, request, task
            permit.wrote = request.wrote = request.unsafe
        if request.row is not None:
            await database.rows[request.row].take(task)
            held.callback(database.rows[request.row].give)
            if permit:
                permit.row = None
        sleep = stream.sleep * request.scale
        cpu, stopped = stream.cpu * request.scale, lambda: request.stopped
        await database.run(task, cpu, min(sleep, stream.deadline), stream.table, stopped)
        if permit:
            permit.running = permit.runner = permit.execution = None
            permit.sql += self.world.now - began
        if request.stopped:
            self.admission.stopped(permit)
            raise permit.cancel
        if sleep > stream.deadline:
            failure = Overloaded(reason="deadline")
            if permit:
                self.admission.overran(permit, failure)
            raise failure

    async def _cancel(self, task, permit):
        await task.sleep(OPENING + 2 * self.database.trip)
        permit.cancel = self.admission.reason_to_stop(permit) or (
            permit.cancel if permit.runner and permit.runner.stopped else None
        )
        if permit.cancel and permit.execution:  # A pooler drops it for a client that still queues.
            permit.runner.stopped = True
            permit.execution.wake()

    async def _own_ping(self, task, permit):
        await task.sleep(OPENING * (not self.idle))
        await self._ping(task, permit)
        self.database.pooler.give()
        permit.answered = True
        self.admission.pinged(permit)

    def _count(self, count):
        async def statement(task, permit):
            opening, self.idle = OPENING * (not self.idle), max(0, self.idle - 1)
            await task.sleep(OPENING + opening / 100)
            await self.database.pooler.take(task)
            count.sessions.add(session := self.world.sessions.pop())
            await self.database.run(task, 0, OVERLAP)
            self.world.sessions.append(session)
            self.idle, permit.answered = self.idle + 1, True
            self.database.pooler.give()
            self.admission.pinged(permit)

        for permit in count.permits:
            Task(self.world, statement, permit)


class World(Events):
    def __init__(
        self,
        seed,
        streams,
        *,
        pool=10,
        workers=1,
        cores=2,
        slots=10**9,
        connections=10**9,
        trip=0.0003,
        guarded=True,
        recognised=True,
        busy=0.0,
    ):
        super().__init__(seed)
        self.busy = busy
        """The fraction of a core that each worker seems to use."""
        self.streams, self.pooled, self._states = streams, slots < 10**9 and recognised, {}
        self.ledger, self.redis, self.exchanges = Ledger(), True, []
        self.sessions, self.ends = list(range(100)), math.inf
        self.database = Database(self, cores, slots, connections, trip)
        self.reserve = min(int(any(s.tier is Tier.CRITICAL for s in streams)), pool - 1)
        self.workers = [Worker(self, pool, self.reserve, guarded) for _ in range(workers)]

    def route_state(self, stream):
        if stream.route not in self._states:
            spec = LaneSpec(
                stream.route,
                stream.tier,
                has_fallback=stream.fallback,
                tasks=stream.tier is Tier.BACKGROUND,
            )
            self._states[stream.route] = RouteState(spec, float)
        return self._states[stream.route]

    def run(self, seconds):
        """Traffic for `seconds`, and then until all of it has been answered."""
        self.ends = seconds
        for stream in self.streams:
            at, end = stream.start, min(seconds, stream.end)
            for _ in range(stream.burst):
                self.later(at, Task, self, self._send, stream)
            for _ in range(stream.clients):
                self.later(at, Task, self, self._keep_sending, stream, end)
            while stream.rate and (at := at + self.chance.expovariate(stream.rate)) < end:
                self.later(at, Task, self, self._send, stream)
        for step in range(int(seconds * 4)):
            self.later(step / 4, self._observe)
        self.play()
        for worker in self.workers:
            assert (worker.gate.scheduler.permits, worker.gate.scheduler.waiting) == (set(), 0)
        return self

    def budgets(self, start, end=math.inf):
        """The fleet's mean budget for slow work, four times a second."""
        own = [[b for at, b in worker.budgets if start <= at < end] for worker in self.workers]
        return [sum(each) / len(each) for each in zip(*own, strict=True)]

    def _observe(self):
        for worker in self.workers:
            worker.budgets.append((self.now, worker.admission.keep_up().scheduler.budget))

    async def _send(self, task, stream):
        workers = self.workers[stream.workers]
        await self.chance.choice(workers).serve(task, Request(self, stream))

    async def _keep_sending(self, task, stream, end):
        while self.now < end:
            await self._send(task, stream)
            await task.sleep(0.001)
