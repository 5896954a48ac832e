"""What a refusal says."""

from collections import Counter

from dbguard._admission.lane import Lane
from dbguard._admission.shares import Shares
from dbguard._breakers.breaker import Breaker


def turned_away(lane: Lane, breaker: Breaker) -> str:
    return f"{lane.spec.name} met an open breaker. Last failure: {breaker.cause}"


def explain(engine: str, shares: Shares, lane: Lane, event: str, now: float) -> str:
    permits = [p for p in shares.permits if lane.critical or not p.lane.critical]
    bound = f"{shares.capacity}" if lane.critical else f"{shares.shared} shared"
    text = (
        f'{lane.spec.name} {event} for a connection to "{engine}": '
        f"{len(permits)} of {bound} connections are held"
    )
    if shares.permits:
        top, held = Counter(p.lane for p in shares.permits).most_common(1)[0]
        oldest = now - min(p.since for p in shares.permits if p.lane is top)
        text += f"; {top.spec.name} holds {held} (oldest {oldest:.1f} s, limit {top.limit})"
    return f"{text}."
