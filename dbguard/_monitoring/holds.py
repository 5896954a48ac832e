"""What the connections of an engine are being held for."""

from typing import Protocol

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING, NOTICEABLE, TRACED, Lane
from dbguard._admission.permit import Permit, Slot
from dbguard._core.policy import PING
from dbguard._monitoring.costs import StatementStats
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.health import Health
from dbguard._monitoring.report import Doing
from dbguard._monitoring.snapshot import Holder, Inside, Lag
from dbguard._monitoring.words import place

LEAKED_AFTER = 0.5
"""Idle seconds after which a hold that has outlived its request is a leak, and not just late."""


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
    def lag(self) -> Lag | None: ...

    @property
    def fleet_budget(self) -> float: ...

    @property
    def pooled(self) -> bool: ...

    @property
    def inside(self) -> Inside | None: ...

    @property
    def answers(self) -> bool | None:
        """Whether the last look into its server got an answer. None if there has been none."""


def lanes_of(engine: GuardedEngine) -> list[Lane]:
    return [x for x in list(engine.admission.keep_up().lanes.values()) if x.spec is not PING]


def holder(engine: GuardedEngine, permit: Permit, now: float, worker: str = "") -> Holder:
    running, spec, age = permit.running, permit.lane.spec, max(now - permit.since, 1e-9)
    since_statement = now - max(permit.began, permit.since)
    request = None if permit.request is None else permit.request()
    ended = permit.request is not None and (request is None or request.stage is None)
    return Holder(
        engine=engine.admission.name,
        lane=spec.name,
        age=age,
        sql_share=min(1, (permit.sql + since_statement * bool(running or permit.ending)) / age),
        statement=fingerprint(running, engine.dialect) if running else None,
        taken_at=place(permit.site),
        leaked=ended and running is None and since_statement > LEAKED_AFTER,
        worker=worker,
        line=place(permit.line or running.sites.get(spec)) if running else None,
    )


def doing(engine: GuardedEngine, slot: Slot, now: float) -> Doing | None:
    """None for a hold that is too short to be of interest."""
    if (permit := slot.permit) is None or not (slot.singled_out or now - permit.since > NOTICEABLE):
        return None
    held, running = holder(engine, permit, now), permit.running
    blocks_loop = engine.blocking and bool(permit.task_id)
    if held.leaked or (held.sql_share < 1 / 2 and not (running and now - permit.began > LASTING)):
        return Doing("leak" if held.leaked else "idle", None, None, held.taken_at, blocks_loop)
    if running and held.age > engine.admission.slow_after(now):
        running.to_trace = TRACED
    return Doing("sql", held.statement, held.line, held.taken_at, blocks_loop)


def caller(slot: Slot) -> str | None:
    return None if (request := slot.request()) is None else request.caller_name()
