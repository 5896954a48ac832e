"""One gate at one moment, copied under its lock so that it can be studied outside it."""

from collections import Counter
from collections.abc import Collection, Hashable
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
"""Idle seconds after which a hold that has outlived its request is a leak, and not just late."""
RECENT = 2.0
"""Seconds for which a refusal or a failure still describes the present."""


@dataclass(frozen=True, slots=True)
class Hold:
    """One connection that is checked out. Durations are seconds."""

    lane: LaneSpec
    age: float
    sql: float
    """The part of `age` that was spent in SQL, the running statement included."""
    running: Shape | None
    running_for: float
    line: Site | None
    """Where the app sent the running statement."""
    site: Site | None
    """Where the app took the connection."""
    leaked: bool
    slow: bool
    proved: bool
    """Later work has overtaken it, so it is slow in itself and no victim of a stall."""
    blamed: int
    """The key that the gate holds responsible: positive for a caller, negative for a URL, or 0."""
    on_hot_row: bool
    blocks_loop: bool
    session: int | None
    """The server's number for the connection."""
    request: Any
    """A weak reference to its request, or None."""


@dataclass(frozen=True, slots=True)
class LaneSnapshot:
    spec: LaneSpec
    holds: list[Hold]
    waiting: int
    late: int
    """How many waiters have waited for `LASTING`. Only critical lanes count them."""
    backed_up: bool
    """The queue keeps growing, or is long and old."""
    newest: float
    """A mark of the latest arrival. Only a new request raises it, not a second checkout."""
    refused_ago: float
    all_slow: bool
    """The last few holds were all slow, and no caller or URL explains that."""
    proved: bool
    """One of those holds was slow in itself."""
    quick_at: float
    """When the last quick hold ended."""
    quick_callers: set[int]
    """The callers of the recent quick holds. The gate notes them only under contention."""
    limit: int
    mean_hold: float
    breaker: str
    refused: int
    would_refuse: int


@dataclass(frozen=True, slots=True)
class GateSnapshot:
    engine: str
    size: int
    capacity: int
    reserve: int
    allowed: int
    """The connections that slow work may hold in this worker."""
    budget: int | None
    """The connections that slow work may hold in the fleet, while that is limited."""
    breaker: str
    cause: str
    """Why the engine's breaker last opened."""
    lanes: list[LaneSnapshot]
    sql: dict[LaneSpec, float]
    """For each lane in use, the mean seconds of SQL in its recent holds."""
    in_pool: int
    """Callers who were let through while the guard only observed, and wait in the pool itself."""
    overloaded: bool
    refused_ago: float
    lost_ago: float
    """Seconds since a connection failed or could not be opened."""
    server_full_ago: float
    silent: bool
    """Nothing gets an answer from the database."""
    silent_for: float
    """Seconds for which statements have had no answer, or 0 if the server is known to be up."""
    pooled: bool
    """A pooler, such as PgBouncer, stands before the database."""
    delayed: bool
    """Work of a known cost takes longer than it should."""
    ping: float
    """The seconds that a recent ping took, or 0 if there was none."""
    lag: float
    inside: Inside | None

    @property
    def holds(self) -> list[Hold]:
        return [hold for lane in self.lanes for hold in lane.holds]


class GuardedEngine(Protocol):
    """What monitoring needs of the SQLAlchemy adapter."""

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
    # An app may have thousands of lanes, so they are sifted outside the lock that requests need.
    lanes, now = _lanes(engine)
    sql = {x.spec: x.mean_sql for x in lanes if now - x.backlog.moved_at < LASTING and x.mean_sql}
    chosen = lanes if idle_lanes else _busy(lanes, now)
    return engine.admission.inspect(lambda gate, now: _copy(engine, gate, chosen, sql, now))


def hold_times(
    engine: GuardedEngine, since: float, also: Collection[LaneSpec]
) -> list[tuple[LaneSpec, float, bool]]:
    """Return lanes with the seconds that they have ever held connections, and whether they do now.

    The lanes are those that have taken a connection `since` that time, and those in `also`.
    """
    lanes = [x for x in _lanes(engine)[0] if x.backlog.moved_at >= since or x.spec in also]

    def read(gate: Gate, now: float) -> list[tuple[LaneSpec, float, bool]]:
        ages: dict[Lane, float] = {}
        for permit in _connected(gate):
            ages[permit.lane] = ages.get(permit.lane, 0.0) + now - permit.since
        return [
            (x.spec, x.holds.total + ages.get(x, 0.0), x in ages or bool(x.permits)) for x in lanes
        ]

    return engine.admission.inspect(read)


def _lanes(engine: GuardedEngine) -> tuple[list[Lane], float]:
    lanes, now = engine.admission.inspect(lambda gate, now: (list(gate.lanes.values()), now))
    return [lane for lane in lanes if lane.spec is not PING], now


def _busy(lanes: list[Lane], now: float) -> list[Lane]:
    since = now - RECENT
    return [
        lane
        for lane in lanes
        if lane.permits
        or lane.waiting
        or lane.slow_run
        or lane.backlog.refused_at > since
        or lane.stopped_at > since
        or not lane.breaker.closed
    ]


def _copy(
    engine: GuardedEngine, gate: Gate, lanes: list[Lane], sql: dict[LaneSpec, float], now: float
) -> GateSnapshot:
    scheduler, ping, permits = gate.scheduler, gate.controller.ping, _connected(gate)
    rows = Counter(row for permit in permits for row in permit.rows)
    hot = {row for row, count in rows.items() if count >= CROWD} | gate.reclaimer.hot.keys()
    holds: dict[Lane, list[Hold]] = {lane: [] for lane in lanes}
    for permit in permits:
        holds.setdefault(permit.lane, []).append(_hold(permit, hot, engine.blocking, now))
    briefly = gate.brief.counts()
    silent_for = now - max(engine.stats.answered_at, gate.returned_at)
    awaits_answer = gate.silent or any(permit.running for permit in permits)
    return GateSnapshot(
        engine=gate.name,
        size=scheduler.size,
        capacity=scheduler.capacity,
        reserve=scheduler.capacity - scheduler.shared,
        allowed=scheduler.budget,
        budget=int(gate.fleet.limit) if gate.fleet.binds else None,
        breaker=gate.breaker.state,
        cause=gate.breaker.cause,
        lanes=[
            _lane(gate, x, own, briefly[x], now) for x, own in holds.items() if x.spec is not PING
        ],
        sql=sql,
        in_pool=sum(p.site is None and waiter.flow is None for p, waiter in gate.shadows.items()),
        overloaded=scheduler.overloaded,
        refused_ago=now - gate.dispatcher.refused_at,
        lost_ago=now - gate.lost_at,
        server_full_ago=now - gate.server_limit.reached_at,
        silent=gate.silent or (engine.answers is False and silent_for > LASTING),
        silent_for=silent_for if awaits_answer and silent_for > SLOW and not engine.answers else 0,
        pooled=gate.fleet.room.pooled,
        delayed=gate.controller.delayed(now),
        ping=ping.delay if now - ping.read_at < RECENT else 0,
        lag=gate.lag.seconds(now),
        inside=engine.inside,
    )


def _connected(gate: Gate) -> list[Permit]:
    """Return the permits that have a real connection, in `observe` mode too."""
    imagined = {waiter.permit for waiter in gate.shadows.values()}
    real = (gate.scheduler.permits - imagined) | gate.shadows.keys()
    return [permit for permit in real if permit.site is not None]


def _hold(permit: Permit, hot: set[Hashable], blocking: bool, now: float) -> Hold:
    running, began = permit.running, max(permit.began, permit.since)
    running_for = now - began if running or permit.ending else 0.0
    request = None if permit.request is None else permit.request()
    ended = permit.request is not None and (request is None or request.thread_queue is None)
    age, spec = now - permit.since, permit.lane.spec
    return Hold(
        lane=spec,
        age=age,
        sql=min(permit.sql + running_for, age),
        running=running,
        running_for=running_for,
        line=None if running is None else permit.line or running.sites.get(spec),
        site=permit.site,
        leaked=ended and running is None and now - began > LEAKED_AFTER,
        # In `observe` mode the gate never marks a hold that it would have kept waiting.
        slow=permit.slow or age > LASTING,
        proved=permit.proved,
        blamed=permit.blamed or 0,
        on_hot_row=not hot.isdisjoint(permit.rows),
        blocks_loop=blocking and bool(permit.task_id),
        session=permit.link.session if permit.link and permit.link.server else None,
        request=permit.request,
    )


def _lane(gate: Gate, lane: Lane, holds: list[Hold], briefly: int, now: float) -> LaneSnapshot:
    queues = [queue for flow in lane.flows.values() for queue in (flow.first, flow.queue) if queue]
    oldest = min((next(iter(queue)).since for queue in queues), default=now)
    last = [next(reversed(queue)) for queue in queues]
    long = now - oldest > 2 * LASTING and lane.waiting >= gate.scheduler.size
    waiters = (waiter for queue in queues if lane.critical for waiter in queue)
    background = lane.spec.tier is Tier.BACKGROUND
    return LaneSnapshot(
        spec=lane.spec,
        holds=holds,
        waiting=lane.waiting + briefly,
        late=sum(now - waiter.since > LASTING for waiter in waiters),
        backed_up=lane.backlog.keeps_growing(now) or long,
        newest=max((waiter.asked if background else waiter.owner for waiter in last), default=0),
        refused_ago=now - max(lane.backlog.refused_at, lane.stopped_at),
        all_slow=lane.slow_run >= REPEATED,
        proved=lane.proved,
        quick_at=lane.quick_at,
        quick_callers={caller for caller in lane.verdicts if caller > 0} if holds else set(),
        limit=gate.scheduler.limit_of(lane),
        mean_hold=lane.mean_hold,
        breaker=lane.breaker.state,
        refused=lane.refused,
        would_refuse=lane.would_refuse,
    )
