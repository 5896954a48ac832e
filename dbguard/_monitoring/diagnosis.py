"""Names the cause of an overload in one sentence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dbguard._admission.messages import silence
from dbguard._admission.stall import OVERDUE
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.shape import Shape
from dbguard._monitoring.gates import SLOW, GateSnapshot, Hold, LaneSnapshot
from dbguard._monitoring.snapshot import Diagnosis

RECENT = 1.5
STUCK = 0.5
SILENT = 0.7
MANY_KEYS = 8
QUOTED = 160


@dataclass(frozen=True, slots=True)
class Context:
    """What a gate cannot know."""

    shedding: set[LaneSpec]
    """Cached routes and functions that have just turned callers away."""
    keys: Mapping[LaneSpec, int]
    """How many different keys each has just tried to load."""
    jobs: Mapping[LaneSpec, tuple[float, float | None]]
    """For each running job, how long it has run, and its period."""
    fingerprint: Callable[[Shape], str]
    costliest: Callable[[LaneSpec], Shape | None]
    place: Callable[[Hold], str | None]


def diagnose(gate: GateSnapshot, context: Context) -> Diagnosis:
    database = f'Database "{gate.engine}"'
    if gate.breaker != "closed":
        return Diagnosis("unreachable", gate.cause, gate.engine)
    if _frozen(gate):
        return Diagnosis("unreachable", silence(gate.engine), gate.engine)
    pressed = [lane for lane in gate.lanes if _pressed(lane, context)]
    leaked = [hold for hold in gate.holds if hold.leaked]
    if leaked and len(leaked) >= gate.shared / (3 if pressed else 2):
        return _leak(gate, leaked, context)
    if gate.server_full_ago < RECENT or (pressed and gate.capacity < gate.size):
        sentence = (
            f"{database} allows no more connections: this worker has {gate.capacity} of the "
            f"{gate.size} that its pool may open."
        )
        return Diagnosis("saturated", sentence, gate.engine)
    stalled = gate.slow_ping > SLOW
    if not (pressed or stalled):
        return Diagnosis()
    lane = _heaviest(gate, pressed)
    if stalled and (lane is None or len(lane.holds) <= 1 or lane.longest < 1.5 * gate.slow_ping):
        sentence = (
            f"{database} is saturated by other workers or services: a trivial statement takes "
            f"{duration(gate.slow_ping)}, while this worker holds {len(gate.holds)} connections."
        )
        return Diagnosis("saturated", sentence, gate.engine)
    if lane is None:
        lane = max(pressed, key=lambda lane: (len(lane.holds), lane.waiting))
        sentence = (
            f"{lane.spec.name} has more traffic than the pool can carry: it {_holds(gate, lane)}, "
            f"for only {duration(lane.mean_hold)} each."
        )
        return Diagnosis("traffic", sentence, lane.spec.name)
    return _blame(gate, lane, context)


def overrun(name: str, running_for: float, every: float) -> Diagnosis:
    sentence = f"{name} is overrunning: {_has_run(running_for, every)}."
    return Diagnosis("job", sentence[0].upper() + sentence[1:], name)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _pressed(lane: LaneSnapshot, context: Context) -> bool:
    return lane.refused_ago < RECENT or lane.stuck_for > STUCK or lane.spec in context.shedding


def _frozen(gate: GateSnapshot) -> bool:
    if gate.silent:
        return True
    if gate.silent_for < SILENT or gate.inside is not None:
        return False
    hung, runaways = set(), 0
    for lane in gate.lanes:
        for hold in lane.holds:
            if hold.site is None and hold.age > SILENT:
                return True
            if hold.running_for > max(SILENT, OVERDUE * lane.mean_hold) and lane.mean_hold:
                hung.add(lane.spec)
            # Overdue while others were still answered, so it may be filling a pooler.
            runaways += hold.running_for - gate.silent_for > max(SLOW, OVERDUE * lane.mean_hold)
    return runaways < 2 and (gate.ping_out_for > SILENT or len(hung) > 1)


def _heaviest(gate: GateSnapshot, pressed: list[LaneSnapshot]) -> LaneSnapshot | None:
    """Victims queue too, but hold briefly. And a lane that was cut holds few, but wants more."""
    slow = [lane for lane in gate.lanes if lane.longest >= SLOW and (lane.holds or lane in pressed)]
    suspects = [lane for lane in slow if lane in pressed or len(lane.holds) >= gate.shared / 3]
    if not suspects and sum(len(lane.holds) for lane in slow) >= gate.shared / 2:
        suspects = slow
    return max(
        suspects,
        key=lambda lane: max(lane.mean_hold, sum(max(h.age, lane.mean_hold) for h in lane.holds)),
        default=None,
    )


def _blame(gate: GateSnapshot, lane: LaneSnapshot, context: Context) -> Diagnosis:
    name, holds = lane.spec.name, _holds(gate, lane)
    oldest = max(lane.holds, key=lambda hold: hold.age, default=None)
    place = None if oldest is None else context.place(oldest)
    taken = f", taken at {place}" if place else ""
    in_sql = lane.sql_share >= 0.5
    shape = max(lane.holds, key=lambda hold: hold.running_for).running if lane.holds else None
    shape = shape or context.costliest(lane.spec)
    text = context.fingerprint(shape) if shape and in_sql else ""
    quoted = f", in: {text[:QUOTED]}{'…' * (len(text) > QUOTED)}" if text else "."
    for_ = f"for up to {duration(lane.longest)}"
    if lane.spec in context.jobs:
        has_run = _has_run(*context.jobs[lane.spec])
        sentence = f"J{name[1:]} is overrunning: {has_run}, and {holds}{quoted}"
        return Diagnosis("job", sentence, name)
    if (keys := context.keys.get(lane.spec, 0)) >= MANY_KEYS:
        sentence = (
            f"Cache avalanche in {name}: {keys} or more keys need loading at once, and it {holds}, "
            f"{for_} each{quoted}"
        )
        return Diagnosis("avalanche", sentence, name)
    subject = (
        "Background work" if name == "background" and lane.spec.tier is Tier.BACKGROUND else name
    )
    if in_sql:
        return Diagnosis(
            "slow-sql", f"{subject} runs slow SQL: it {holds} {for_}{taken}{quoted}", name
        )
    sentence = (
        f"{subject} holds connections idle: it {holds} {for_}, {lane.sql_share:.0%} of that in "
        f"SQL{taken}."
    )
    return Diagnosis("idle", sentence, name)


def _leak(gate: GateSnapshot, leaked: list[Hold], context: Context) -> Diagnosis:
    lane = max(gate.lanes, key=lambda lane: sum(hold.leaked for hold in lane.holds))
    own = [hold for hold in leaked if hold.lane is lane.spec]
    oldest = max(own, key=lambda hold: hold.age)
    place = context.place(oldest)
    sentence = (
        f"{lane.spec.name} leaks connections: {len(own)} of {gate.capacity} were never returned, "
        f"the oldest for {duration(oldest.age)}{f', taken at {place}' if place else ''}."
    )
    return Diagnosis("leak", sentence, lane.spec.name)


def _holds(gate: GateSnapshot, lane: LaneSnapshot) -> str:
    held_back = f" (limited to {lane.limit})" if lane.limit < gate.shared - 1 else ""
    return f"holds {len(lane.holds)} of {gate.capacity} connections{held_back}"


def _has_run(running_for: float, every: float | None) -> str:
    period = "" if every is None else f" with a period of {duration(every)}"
    return f"it has run for {duration(running_for)}{period}"
