"""Counts the requests that were late, held back, refused or cancelled."""

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from dbguard._admission.gate import Gate
from dbguard._admission.hold import LASTING, LATE, RECENT, Hold
from dbguard._core.policy import Tier
from dbguard._monitoring.report import Subject

WINDOW = 5.0
"""Seconds over which critical requests are counted, so that a quiet route still shows some."""
TURNED_AWAY = ("refused", "fallback", "stale")
"""The outcomes in which a request got no real answer."""

What = Literal["late", "slow", "held_back", "refused", "cancelled", "ended"]
"""Cheap work that has to wait is `late`, and costly work is `held_back`. `slow` work has its
connection, but takes far longer than usual."""


class Item(NamedTuple):
    """What has happened to a request."""

    what: What
    lane: str
    tier: Tier
    blamed: Subject | None = None
    """The caller or field that the forecast blames for it."""
    outcome: str = ""
    """How it has `ended`."""


class Harm:
    def __init__(self, totals: Mapping[str, Mapping[str, int]]) -> None:
        """`totals` has the requests so far, by route and outcome."""
        self._totals = totals
        self._counts: deque[tuple[float, Counter[Item]]] = deque()
        self._untaken: deque[tuple[float, Counter[Item]]] = deque()
        self._refused_at = weakref.WeakKeyDictionary[Gate, float]()

    def count_holds(self, gate: Gate, subject: Callable[[Hold], Subject], now: float) -> int:
        """Count what is new at this gate. Returns how many critical requests are stuck now."""
        counts, stuck = Counter[Item](), 0
        hindered = [gate.hindered.popleft() for _ in range(len(gate.hindered))]
        for hold in dict.fromkeys((*hindered, *list(gate.running), *list(gate.waiting))):
            if hold.counted and not (hold.lane.critical or hold.refusal):
                continue
            lane, waited = hold.lane, min(hold.started, hold.ended, now) - hold.asked
            slow = hold.stage == "running" and hold.overdue and hold.executing
            slow = slow and now - hold.started > gate.forecast.routes[lane].usual + LASTING
            found: list[What] = []
            if not hold.counted and (waited > LATE or slow):
                hold.counted = True
                found.append("slow" if waited <= LATE else "held_back" if hold.costly else "late")
            if hold.refusal is not None and not hold.refusal_counted:
                hold.refusal_counted = True
                found += self._refusal(gate, hold, hold.refusal.reason, now)
            if found or lane.critical:
                blamed = whose if (whose := subject(hold)).kind != "route" else None
                counts.update(Item(what, lane.spec.name, lane.spec.tier, blamed) for what in found)
                waits = slow or (hold.stage == "waiting" and waited > LASTING)
                stuck += lane.critical and waits and whose.kind != "caller"
        self._add(counts, now)
        return stuck

    def is_refusing(self, gate: Gate, now: float) -> bool:
        # A statement that passes its deadline is refused too, but not by the gate.
        lanes = [] if gate.observing else list(gate.lanes.values())
        latest = (lane.refused_at for lane in lanes)
        return now - max([self._refused_at.get(gate, -math.inf), *latest]) < LASTING

    def _refusal(self, gate: Gate, hold: Hold, reason: str, now: float) -> list[What]:
        lane, cancelled = hold.lane, hold.overdue and reason in ("cancelled", "gone")
        if reason == "gone" and not hold.costly:
            return []
        # That a hold which has started would have been held back for too long is only a guess.
        if reason == "timeout" and hold.held_back and lane.held <= lane.limit:
            return []
        self._refused_at[gate] = now
        # Cheap work times out in observe mode only because nothing was held back.
        if gate.observing and not (cancelled or hold.costly or lane.spec.tier is Tier.PROTECTED):
            return []
        return ["cancelled" if cancelled else "refused"]

    def count_outcomes(
        self, totals: Mapping[str, Mapping[str, int]], tiers: Mapping[str, Tier], now: float
    ) -> None:
        counts, before, self._totals = Counter[Item](), self._totals, totals
        for route, outcomes in totals.items():
            if outcomes != (old := before.get(route, {})):
                tier = tiers.get(route, Tier.NORMAL)
                for outcome, total in outcomes.items():
                    if (new := total - old.get(outcome, 0)) > 0:
                        counts[Item("ended", route, tier, None, outcome)] += new
        self._add(counts, now)

    def since(self, moment: float) -> Counter[Item]:
        total = Counter[Item]()
        for at, counts in self._counts:
            if at >= moment:
                total.update(counts)
        return total

    def take(self) -> Counter[Item]:
        """Return the last seconds' counts, but none twice. Harm begins before its diagnosis."""
        return sum((self._untaken.popleft()[1] for _ in range(len(self._untaken))), Counter())

    def _add(self, counts: Counter[Item], now: float) -> None:
        for queue, seconds in ((self._counts, WINDOW), (self._untaken, RECENT)):
            if counts:
                queue.append((now, counts))
            while queue and now - queue[0][0] > seconds:
                queue.popleft()
