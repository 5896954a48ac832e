"""One gate at one moment, in the terms that the diagnosis and the snapshot use."""

import math
from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import dataclass
from typing import Any, Protocol

from dbguard._admission.admission import Admission
from dbguard._admission.gate import Gate
from dbguard._admission.hold import LASTING, Lane
from dbguard._admission.permit import Permit, Site, Slot
from dbguard._core.policy import PING, SLOW, LaneSpec, Tier
from dbguard._core.shape import Shape
from dbguard._monitoring.health import Health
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
    caller: Hashable
    keys: tuple[Hashable, ...]
    """The numbers by which the gate knows its caller, and its path and fields."""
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
    """The queue is old, and it is long or the gate sees more demand than the pool can meet."""
    newest: float
    """A mark of the latest arrival. Only a new request raises it, not a second checkout."""
    refused_ago: float
    all_slow: bool
    """Its holds are slow, and no caller or URL explains that."""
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
    totals: dict[LaneSpec, tuple[int, float]]
    """For each lane, how many holds it has ended, and the seconds that they took."""
    blamed: Set[Hashable]
    """The callers and keys that the forecast blames."""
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
    health: Health
    stats: StatementStats[Lane]
    dialect: str
    blocking: bool

    @property
    def max_connections(self) -> int | None: ...

    @property
    def fleet_budget(self) -> float: ...

    @property
    def pooled(self) -> bool: ...

    @property
    def inside(self) -> Inside | None: ...

    @property
    def answers(self) -> bool | None:
        """Whether the last look into its server got an answer. None if there has been none."""


def snapshot_of(engine: GuardedEngine, *, idle_lanes: bool) -> GateSnapshot:
    # An app may have thousands of lanes and waiters, so they are sifted outside the lock.
    admission, health = engine.admission, engine.health
    gate, now = admission.keep_up(), admission.clock()
    lanes, permits = _lanes(gate), admission.permits()
    holds, waiters = defaultdict[Lane, list[Hold]](list), defaultdict[Lane, list[Slot]](list)
    for permit in permits:
        holds[permit.lane].append(_hold(engine, permit, now))
    for slot in admission.waiters():
        waiters[slot.lane].append(slot)
    shown = [x for x in lanes if idle_lanes or x in holds or _is_troubled(x, now)]
    with admission.locked():
        figures = [(gate.limit(lane), gate.forecast.routes[lane].cost) for lane in shown]
        costly, blamed = gate.costly[0], set(gate.forecast.blamed)
    budget, overloaded = min(gate.budget, engine.fleet_budget), gate.demand.overloaded
    engine.stats.catch_up()
    silent_for = now - max(engine.stats.answered_at, health.answered_at)
    awaits_answer = gate.silent or any(permit.running for permit in permits)
    return GateSnapshot(
        engine=gate.name,
        size=gate.size,
        capacity=gate.capacity,
        reserve=gate.reserve,
        allowed=max(1, costly) if overloaded else gate.capacity - gate.reserve,
        budget=int(budget) if budget < math.inf else None,
        breaker=gate.breaker.state,
        cause=gate.breaker.cause,
        lanes=[
            _lane(gate, lane, holds[lane], waiters[lane], limit, cost, now)
            for lane, (limit, cost) in zip(shown, figures, strict=True)
        ],
        totals={x.spec: (sum(x.holds.counts), x.holds.total) for x in lanes},
        blamed=blamed,
        in_pool=len(gate.waiting) * gate.observing,
        overloaded=overloaded,
        refused_ago=admission.refused_ago(now),
        lost_ago=now - health.lost_at,
        server_full_ago=now - health.full_at,
        silent=gate.silent or (engine.answers is False and silent_for > LASTING),
        silent_for=silent_for if awaits_answer and silent_for > SLOW and not engine.answers else 0,
        pooled=engine.pooled,
        delayed=gate.delayed,
        ping=health.ping if now - health.pinged_at < RECENT else 0,
        lag=admission.lag.seconds(now),
        inside=engine.inside,
    )


def hold_times(engine: GuardedEngine) -> dict[LaneSpec, float]:
    """Return the seconds for which each lane has ever held connections."""
    admission = engine.admission
    gate, now = admission.keep_up(), admission.clock()
    seconds = {lane.spec: lane.holds.total for lane in _lanes(gate)}
    for permit in admission.permits():
        spec = permit.lane.spec
        seconds[spec] = seconds.get(spec, 0.0) + now - permit.slot.started
    return seconds


def _lanes(gate: Gate) -> list[Lane]:
    return [lane for lane in list(gate.lanes.values()) if lane.spec is not PING]


def _is_troubled(lane: Lane, now: float) -> bool:
    return bool(lane.waiting) or now - lane.refused_at < RECENT or not lane.breaker.closed


def _hold(engine: GuardedEngine, permit: Permit, now: float) -> Hold:
    running, began = permit.running, max(permit.began, permit.since)
    running_for = now - began if running or permit.ending else 0.0
    request = None if permit.request is None else permit.request()
    ended = permit.request is not None and (request is None or request.stage is None)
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
        slow=age > min(engine.admission.slow_after(now), LASTING),
        proved=engine.health.has_overtaken(permit, now),
        caller=permit.slot.caller,
        keys=permit.slot.keys,
        blocks_loop=engine.blocking and bool(permit.task_id),
        session=None if engine.pooled else permit.link.session,
        request=permit.request,
    )


def _lane(
    gate: Gate,
    lane: Lane,
    holds: list[Hold],
    waiters: list[Slot],
    limit: int,
    cost: float,
    now: float,
) -> LaneSnapshot:
    waited = now - min((slot.asked for slot in waiters), default=now)
    long = waited > 2 * LASTING and len(waiters) >= gate.size
    background = lane.spec.tier is Tier.BACKGROUND
    return LaneSnapshot(
        spec=lane.spec,
        holds=holds,
        waiting=len(waiters),
        late=sum(now - slot.asked > LASTING for slot in waiters) if lane.critical else 0,
        backed_up=long or (waited > LASTING and gate.demand.overloaded),
        newest=max((slot.asked if background else slot.owner for slot in waiters), default=0),
        refused_ago=now - lane.refused_at,
        all_slow=cost > SLOW,
        limit=limit,
        mean_hold=cost,
        breaker=lane.breaker.state,
        refused=lane.refused,
        would_refuse=lane.would_refuse,
    )
