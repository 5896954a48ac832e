"""When a waiter is refused, and what it is told."""

from collections import Counter

from dbguard._admission.breaker import Breaker
from dbguard._admission.hold import FAR, FOR_GOOD, LASTING, LATE, Hold
from dbguard._admission.room import Room
from dbguard._core.errors import DatabaseOverloaded, Overloaded, Reason
from dbguard._core.policy import Tier


def deadline(room: Room, hold: Hold, lag: float) -> float:
    """When this waiter is to be refused, by what is known now."""
    lane, spec = hold.lane, hold.lane.spec
    if lane.background and not hold.nested:
        return max(hold.asked, room.returned_at) + max(room.pool_timeout, FAR * FOR_GOOD)
    timeout = hold.asked + room.pool_timeout
    if not (hold.refusable and spec.tier is Tier.PROTECTED):
        return timeout
    soonest, overloaded = hold.asked + spec.max_wait, room.demand.overloaded
    if spec.wait is not None:
        return soonest
    if hold.costly and (overloaded or lane.refused_at > hold.asked - LASTING):
        patience = soonest
    elif hold.has_fallback:
        patience = min(max(soonest, lane.moved_at + LATE), hold.asked + LASTING)
    else:
        patience = hold.asked + (LATE if overloaded else 2 * LASTING)
    return min(patience + lag, timeout)


def refusal(room: Room, breaker: Breaker, hold: Hold, reason: Reason, now: float) -> Overloaded:
    """The error for `hold`, of the kind that it would have met without the gate."""
    lane, name = hold.lane, hold.lane.spec.name
    if reason == "breaker":
        cause = lane.breaker.cause if breaker.closed else breaker.cause
        text = f"{name} met an open breaker. Last failure: {cause}"
    elif reason == "unreachable":
        text = f'Database "{room.name}" is unreachable: it has stopped answering.'
    elif reason == "gone":
        text = f"The client of {name} has left."
    elif reason == "cancelled":
        text = f"{name} was cancelled after {now - hold.started:.1f} s, to free its connection"
        text += _holders(room, now)
    elif reason == "timeout":
        text = f"{name} waited {now - hold.asked:.1f} s for a connection{_holders(room, now)}"
    elif hold.can_wait:
        text = f"{name} found a full queue for a connection{_holders(room, now)}"
    else:
        text = f"{name} cannot block the event loop to wait for a connection{_holders(room, now)}"
        text += " Use `def`, or an AsyncEngine."
    broken = reason == "breaker" and (lane.overruns or not breaker.closed)
    return (DatabaseOverloaded if broken or hold.stage == "running" else Overloaded)(text, reason)


def _holders(room: Room, now: float) -> str:
    text = f' to "{room.name}": {len(room.running)} of {room.capacity} are held'
    for top, held in Counter(each.lane for each in room.running).most_common(1):
        oldest = now - next(each.started for each in room.running if each.lane is top)
        text += f", {held} of them by {top.spec.name} (oldest {oldest:.1f} s)"
    return f"{text}."
