"""One gate at one moment, copied under its lock so that it can be studied outside it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from dbguard._admission.admission import Admission
from dbguard._admission.gate import Gate
from dbguard._admission.lane import PING, Lane, Permit, Site
from dbguard._core.policy import LaneSpec
from dbguard._core.shape import Shape
from dbguard._monitoring.snapshot import Inside
from dbguard._monitoring.statements import StatementStats

LEAKED_AFTER = 1.0
SLOW = 0.05


@dataclass(frozen=True, slots=True)
class Hold:
    lane: LaneSpec
    age: float
    sql: float
    """The running statement included."""
    running: Shape | None
    running_for: float
    site: Site | None
    """None while the connection is being opened."""
    leaked: bool


@dataclass(frozen=True, slots=True)
class LaneSnapshot:
    spec: LaneSpec
    holds: list[Hold]
    waiting: int
    stuck_for: float
    """How long the first in its queue has waited, unless that is a burst of quick work."""
    refused_ago: float
    limit: int
    mean_hold: float
    mean_sql: float
    breaker: str
    refused: int
    would_refuse: int
    used: float
    """Seconds for which it has held connections, ever."""

    @property
    def longest(self) -> float:
        return max([self.mean_hold, *(hold.age for hold in self.holds)])

    @property
    def sql_share(self) -> float:
        held = self.mean_hold + sum(hold.age for hold in self.holds)
        return (self.mean_sql + sum(hold.sql for hold in self.holds)) / held if held else 0.0


@dataclass(frozen=True, slots=True)
class GateSnapshot:
    engine: str
    size: int
    capacity: int
    shared: int
    breaker: str
    cause: str
    lanes: list[LaneSnapshot]
    ping_out_for: float
    slow_ping: float
    """The seconds that pings take, if they keep being delayed."""
    server_full_ago: float
    silent_for: float
    """Since a statement last ended, or a connection came back."""
    silent: bool
    budget: int | None
    inside: Inside | None

    @property
    def holds(self) -> list[Hold]:
        return [hold for lane in self.lanes for hold in lane.holds]


class GuardedEngine(Protocol):
    admission: Admission
    stats: StatementStats[Lane]
    dialect: str

    @property
    def max_connections(self) -> int | None: ...

    @property
    def inside(self) -> Inside | None: ...


def snapshot_of(engine: GuardedEngine, *, enforcing: bool) -> GateSnapshot:
    answered_at, inside = engine.stats.answered_at, engine.inside
    return engine.admission.inspect(
        lambda gate, now: _copy(gate, answered_at, inside, now, enforcing=enforcing)
    )


def _copy(
    gate: Gate, answered_at: float, inside: Inside | None, now: float, *, enforcing: bool
) -> GateSnapshot:
    by_lane: dict[Lane, list[Hold]] = {}
    pings = [now - since for since in gate.controller.pings.values()]
    for permit in _real(gate):
        if permit.lane.spec is PING:
            pings.append(now - permit.asked)
        elif enforcing or permit.site is not None:  # Otherwise it may be waiting in the pool.
            by_lane.setdefault(permit.lane, []).append(_hold(permit, now))
    scheduler = gate.scheduler
    return GateSnapshot(
        gate.name,
        scheduler.size,
        scheduler.capacity,
        scheduler.shared,
        gate.breaker.state,
        gate.breaker.cause,
        [
            _lane_snapshot(gate, lane, by_lane.get(lane, []), now)
            for lane in gate.lanes.values()
            if lane.spec is not PING
        ],
        max(pings, default=0.0),
        gate.controller.slow_ping(now),
        now - gate.server_limit.reached_at,
        now - max(answered_at, gate.returned_at),
        # Slow work that has filled a pooler makes it silent too.
        gate.silent and not (gate.fleet.room.pooled and any(p.proved for p in scheduler.permits)),
        int(gate.fleet.limit) if gate.fleet.binds else None,
        inside,
    )


def _real(gate: Gate) -> Iterable[Permit]:
    imagined = {waiter.permit for waiter in gate.shadows.values()}
    return (gate.scheduler.permits - imagined) | gate.shadows.keys()


def _hold(permit: Permit, now: float) -> Hold:
    running, began = permit.running, max(permit.began, permit.since)
    running_for = 0.0 if running is None else now - began
    request = None if permit.request is None else permit.request()
    ended = permit.request is not None and (request is None or request.thread_queue is None)
    leaked = ended and running is None and now - began > LEAKED_AFTER
    age, sql = now - permit.since, permit.sql + running_for
    return Hold(permit.lane.spec, age, min(sql, age), running, running_for, permit.site, leaked)


def _lane_snapshot(gate: Gate, lane: Lane, holds: list[Hold], now: float) -> LaneSnapshot:
    slow = lane.mean_hold > SLOW + gate.lag.slack(now)
    backlog = lane.backlog
    stuck = slow or backlog.keeps_growing(now) or now - backlog.moved_at > gate.scheduler.threshold
    since = min((flow.oldest().since for flow in lane.flows.values()), default=now)
    return LaneSnapshot(
        lane.spec,
        holds,
        lane.waiting,
        now - since if stuck else 0.0,
        now - max(backlog.refused_at, lane.stopped_at),
        gate.scheduler.limit_of(lane),
        lane.mean_hold,
        lane.mean_sql,
        lane.breaker.state,
        lane.refused,
        lane.would_refuse,
        lane.holds.total + sum(hold.age for hold in holds),
    )
