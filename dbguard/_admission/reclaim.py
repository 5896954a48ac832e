"""Which read to cancel, when the forecast has let in work that it should not have."""

from collections.abc import Iterable

from dbguard._admission.hold import FAR, LASTING, LATE, NOTICEABLE, RECENT, Hold
from dbguard._admission.room import Room


def victim(room: Room, waiters: Iterable[Hold], now: float) -> Hold | None:
    """A read whose client has gone, or one that far outruns its route and keeps others waiting."""
    late = [hold for hold in waiters if now - hold.asked > NOTICEABLE]
    running = [hold for hold in room.running if hold.refusal is None] if late else []
    reads = [
        hold
        for hold in running
        if now - hold.started > LATE
        if hold.cancellable and hold.executing and not hold.lane.critical
    ]
    if gone := [hold for hold in reads if hold.gone]:
        return gone[0]
    if not (room.demand.proved and _database_answers(room, now)):
        return None
    hold = max((h for h in reads if h.overdue), key=lambda h: h.worth(now), default=None)
    if hold is None or now - hold.started <= FAR * min(_at_best(room, each) for each in late):
        return None
    if sum(each.overdue for each in running) <= max(1, room.capacity / FAR):
        return None  # Slow work keeps a part of the pool, so that some of it gets done.
    room.demand.cancelled[hold.lane] = now
    return hold


def _at_best(room: Room, waiter: Hold) -> float:
    may_be_quick = room.forecast.is_mixed(waiter.lane) and not waiter.singled_out
    return room.forecast.routes[waiter.lane].usual if may_be_quick else waiter.price


def _database_answers(room: Room, now: float) -> bool:
    """Whether a cancel would let other work through, which in and just after a stall it would not.

    If nothing at all has ended for long, only a cancel can tell a stall from a full pool.
    """
    if (silent := now - room.forecast.answered) < LATE:
        return now - room.forecast.resumed > LASTING or bool(room.demand.cancelled)
    return silent > RECENT and not room.demand.cancelled
