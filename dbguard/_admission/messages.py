"""What a refusal says."""

from collections import Counter

from dbguard._admission.breaker import Breaker
from dbguard._admission.lane import CRITICAL, Lane
from dbguard._admission.scheduler import Scheduler


def breaker_open(lane: Lane, breaker: Breaker) -> str:
    return f"{lane.spec.name} met an open breaker. Last failure: {breaker.cause}"


def silence(engine: str) -> str:
    return f'Database "{engine}" is unreachable: it has stopped answering, even trivial statements.'


def explain(engine: str, scheduler: Scheduler, lane: Lane, event: str, now: float) -> str:
    permits = [p for p in scheduler.permits if lane.critical or p.rank is not CRITICAL]
    bound = f"{scheduler.capacity}" if lane.critical else f"{scheduler.shared} shared"
    text = (
        f'{lane.spec.name} {event} for a connection to "{engine}": '
        f"{len(permits)} of {bound} connections are held"
    )
    if scheduler.permits:
        top, held = Counter(p.lane for p in scheduler.permits).most_common(1)[0]
        oldest = now - min(p.since for p in scheduler.permits if p.lane is top)
        text += f"; {top.spec.name} holds {held} (oldest {oldest:.1f} s)"
    return f"{text}."
