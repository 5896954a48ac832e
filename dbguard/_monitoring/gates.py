"""One gate at one moment, copied under its lock so that it can be studied outside it."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from dbguard._admission.admission import Admission
from dbguard._admission.backlog import LASTING
from dbguard._admission.classifier import CROWD, REPEATED
from dbguard._admission.gate import Gate
from dbguard._admission.lane import PING, Lane, Permit, Site
from dbguard._core.policy import SLOW, LaneSpec, Tier
from dbguard._core.shape import Shape
from dbguard._monitoring.snapshot import Inside
from dbguard._monitoring.statements import StatementStats

LEAKED_AFTER = 0.5
RECENT = 2.0
"""Seconds for which a refusal or a failure still describes the present."""


@dataclass(frozen=True, slots=True)
class Hold:
    lane: LaneSpec
    age: float
    sql: float
    """The running statement included."""
    running: Shape | None
    running_for: float
    line: Site | None
    site: Site | None
    leaked: bool
    slow: bool
    proved: bool
    blamed: int
    """Above 0 for a caller and below for a URL, if the gate holds one responsible."""
    on_hot_row: bool
    blocks_loop: bool
    session: int | None
    request: Any
    """A weak reference, or None."""


@dataclass(frozen=True, slots=True)
class LaneSnapshot:
    spec: LaneSpec
    holds: list[Hold]
    waiting: int
    late: int
    """The waiters that have waited for `LASTING`. It is counted for critical lanes alone."""
    backed_up: bool
    """Its queue keeps growing, or is long and old."""
    newest: float
    """It rises when a new request joins the queue, and not when an old one comes back."""
    refused_ago: float
    all_slow: bool
    proved: bool
    quick_at: float
    quick_callers: set[int]
    """Those of its recent quick holds, while the pool was contended."""
    limit: int
    mean_hold: float
    breaker: str
    refused: int
    would_refuse: int
    used: float
    """Seconds for which it has held connections, ever."""


@dataclass(frozen=True, slots=True)
class GateSnapshot:
    engine: str
    size: int
    capacity: int
    shared: int
    allowed: int
    """What slow work may hold in this worker."""
    budget: int | None
    breaker: str
    cause: str
    lanes: list[LaneSnapshot]
    sql: dict[LaneSpec, float]
    """For each lane in use, the seconds of SQL in one of its recent holds."""
    in_pool: int
    """Callers who were let through while the guard only observed, and wait in the pool itself."""
    overloaded: bool
    refused_ago: float
    lost_ago: float
    server_full_ago: float
    silent: bool
    silent_for: float
    """For how long statements have had no answer. 0 if the server is known to be up."""
    pooled: bool
    delayed: bool
    ping: float
    """The seconds that one has lately taken, or 0."""
    lag: float
    inside: Inside | None

    @property
    def holds(self) -> list[Hold]:
        return [hold for lane in self.lanes for hold in lane.holds]


class GuardedEngine(Protocol):
    admission: Admission
    stats: StatementStats[Lane]
    dialect: str
    blocking: bool

    @property
    def max_connections(self) -> int | None: ...

    @property
    def inside(self) -> Inside | None: ...

    @property
    def answers(self) -> bool | None:
        """Whether the last look into its server got an answer. None if there has been none."""


def snapshot_of(engine: GuardedEngine, *, idle_lanes: bool) -> GateSnapshot:
    return engine.admission.inspect(lambda gate, now: _copy(engine, gate, now, idle_lanes))


def _copy(engine: GuardedEngine, gate: Gate, now: float, idle_lanes: bool) -> GateSnapshot:
    scheduler, ping = gate.scheduler, gate.controller.ping
    # A permit has its site once it has its connection.
    permits = [permit for permit in _real(gate) if permit.site is not None]
    rows = Counter(row for permit in permits for row in permit.rows)
    hot = {row for row, count in rows.items() if count >= CROWD} | gate.reclaimer.hot.keys()
    holds: dict[Lane, list[Hold]] = {}
    for permit in permits:
        holds.setdefault(permit.lane, []).append(_hold(permit, hot, engine.blocking, now))
    lanes = [lane for lane in gate.lanes.values() if lane.spec is not PING]
    silent_for = now - max(engine.stats.answered_at, gate.returned_at)
    waits = gate.silent or any(permit.running for permit in permits)
    return GateSnapshot(
        gate.name,
        scheduler.size,
        scheduler.capacity,
        scheduler.shared,
        scheduler.budget,
        int(gate.fleet.limit) if gate.fleet.binds else None,
        gate.breaker.state,
        gate.breaker.cause,
        [
            _lane(gate, lane, holds.get(lane, []), now)
            for lane in lanes
            if idle_lanes or lane in holds or _is_busy(lane, now)
        ],
        {x.spec: x.mean_sql for x in lanes if x.mean_sql and now - x.backlog.moved_at < LASTING},
        sum(p.site is None and waiter.flow is None for p, waiter in gate.shadows.items()),
        scheduler.overloaded,
        now - gate.dispatcher.refused_at,
        now - gate.lost_at,
        now - gate.server_limit.reached_at,
        gate.silent or (engine.answers is False and silent_for > LASTING),
        silent_for * (silent_for > SLOW and not engine.answers and waits),
        gate.fleet.room.pooled,
        gate.controller.delayed(now),
        ping.delay * (now - ping.read_at < RECENT),
        gate.lag.seconds(now),
        engine.inside,
    )


def _real(gate: Gate) -> Iterable[Permit]:
    imagined = {waiter.permit for waiter in gate.shadows.values()}
    return (gate.scheduler.permits - imagined) | gate.shadows.keys()


def _is_busy(lane: Lane, now: float) -> bool:
    refused = now - lane.backlog.refused_at < RECENT or now - lane.stopped_at < RECENT
    return bool(lane.waiting or lane.slow_run or refused or not lane.breaker.closed)


def _hold(permit: Permit, hot: set[Hashable], blocking: bool, now: float) -> Hold:
    running, began = permit.running, max(permit.began, permit.since)
    running_for = now - began if running or permit.ending else 0.0
    request = None if permit.request is None else permit.request()
    ended = permit.request is not None and (request is None or request.thread_queue is None)
    age, spec = now - permit.since, permit.lane.spec
    return Hold(
        spec,
        age,
        min(permit.sql + running_for, age),
        running,
        running_for,
        None if running is None else permit.line or running.sites.get(spec),
        permit.site,
        ended and running is None and now - began > LEAKED_AFTER,
        permit.slow or age > LASTING,  # The gate does not judge those that it only imagines queued.
        permit.proved,
        permit.blamed or 0,
        not hot.isdisjoint(permit.rows),
        blocking and bool(permit.task_id),
        permit.link.session if permit.link and permit.link.server else None,
        permit.request,
    )


def _lane(gate: Gate, lane: Lane, holds: list[Hold], now: float) -> LaneSnapshot:
    queues = [queue for flow in lane.flows.values() for queue in (flow.first, flow.queue) if queue]
    oldest = min((next(iter(queue)).since for queue in queues), default=now)
    last = [next(reversed(queue)) for queue in queues]
    long = now - oldest > 2 * LASTING and lane.waiting >= gate.scheduler.size
    waiters = (waiter for queue in queues if lane.critical for waiter in queue)
    return LaneSnapshot(
        lane.spec,
        holds,
        lane.waiting,
        sum(now - waiter.since > LASTING for waiter in waiters),
        lane.backlog.keeps_growing(now) or long,
        max((x.asked if lane.spec.tier is Tier.BACKGROUND else x.owner for x in last), default=0),
        now - max(lane.backlog.refused_at, lane.stopped_at),
        lane.slow_run >= REPEATED,
        lane.proved,
        lane.quick_at,
        {caller for caller in lane.verdicts if caller > 0} if holds else set(),
        gate.scheduler.limit_of(lane),
        lane.mean_hold,
        lane.breaker.state,
        lane.refused,
        lane.would_refuse,
        lane.holds.total + sum(hold.age for hold in holds),
    )
