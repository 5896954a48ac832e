"""How this worker's requests have been answered in the last few seconds."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from dbguard._core.policy import SLOW, Tier
from dbguard._monitoring.catalog import LaneCatalog
from dbguard._monitoring.gates import RECENT, GateSnapshot
from dbguard._monitoring.snapshot import Critical
from dbguard._monitoring.words import counted, listed

WINDOW = 5.0
"""Seconds over which critical requests are counted, so that a quiet route still shows some."""
TURNED_AWAY = ("refused", "fallback", "stale")
"""The outcomes in which a request got no real answer."""
STUCK = 1.0
"""Seconds after which a critical request's statement is late."""
MOST_ROUTES = 20
"""How many routes that turn requests away a worker reports, which keeps its note small."""

Totals = Mapping[str, Mapping[str, int]]
"""The number of requests since start-up, by route and outcome."""


@dataclass(slots=True)
class _Interval:
    """The requests that ended between two looks, as far as the diagnosis needs them."""

    at: float
    turned_away_by_route: Counter[str] = field(default_factory=Counter)
    turned_away_by_tier: Counter[str] = field(default_factory=Counter)
    critical_by_outcome: Counter[str] = field(default_factory=Counter)


class Outcomes:
    def __init__(self, totals: Callable[[], Totals], lanes: LaneCatalog) -> None:
        self._read, self._lanes = totals, lanes
        self._totals = self._read()
        self._intervals: deque[_Interval] = deque()
        self._turned_away_by_tier = Counter[str]()

    def look(self, now: float) -> None:
        intervals, critical = self._intervals, self._lanes.critical
        # Looks in quick succession share an interval, so eager readers cannot grow the queue.
        if not intervals or now - intervals[-1].at >= SLOW:
            intervals.append(_Interval(now))
        while now - intervals[0].at > WINDOW:
            intervals.popleft()
        before, self._totals = self._totals, self._read()
        for route, counts in self._totals.items():
            if route in critical or not counts.keys().isdisjoint(TURNED_AWAY):
                self._count(route, counts, before.get(route, {}))

    def turned_away(self, now: float) -> dict[str, float]:
        """Return how many requests a second each route has lately turned away."""
        counts = _total(x.turned_away_by_route for x in self._intervals if now - x.at <= RECENT)
        return {route: count / RECENT for route, count in counts.most_common(MOST_ROUTES)}

    def refused(self) -> dict[str, tuple[int, int]]:
        """Return how many requests each tier had turned away `WINDOW` ago, and has by now."""
        lately = _total(each.turned_away_by_tier for each in self._intervals)
        return {tier: (n - lately[tier], n) for tier, n in self._turned_away_by_tier.items()}

    def critical(self, gates: Iterable[GateSnapshot], degraded: list[str]) -> Critical:
        counts = _total(each.critical_by_outcome for each in self._intervals)
        late = sum(
            lane.late + sum(hold.running_for > STUCK for hold in lane.holds)
            for gate in gates
            for lane in gate.lanes
            if lane.spec.tier is Tier.CRITICAL
        )
        refused, failed = sum(counts[outcome] for outcome in TURNED_AWAY), counts["failed"]
        figures = counts.total() - refused - failed, refused, failed, late
        return summed(
            [Critical("idle" if self._lanes.critical else "none", "", *figures, degraded)]
        )

    def _count(self, route: str, counts: Mapping[str, int], before: Mapping[str, int]) -> None:
        interval, tier = self._intervals[-1], self._lanes.tiers.get(route, Tier.NORMAL)
        for outcome, count in counts.items():
            if (new := count - before.get(outcome, 0)) <= 0:
                continue
            if tier is Tier.CRITICAL:
                interval.critical_by_outcome[outcome] += new
            if outcome in TURNED_AWAY:
                interval.turned_away_by_route[route] += new
                interval.turned_away_by_tier[tier.value] += new
                self._turned_away_by_tier[tier.value] += new


def _total(counters: Iterable[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for counter in counters:
        total.update(counter)
    return total


def summed(parts: list[Critical]) -> Critical:
    """Add up the figures of several workers, and put the result into words."""
    if all(part.state == "none" for part in parts):
        return Critical()
    served, refused, failed, late = (
        sum(getattr(part, name) for part in parts)
        for name in ("served", "refused", "failed", "late")
    )
    degraded = sorted({name for part in parts for name in part.degraded})
    total = Critical("served", "", served, refused, failed, late, degraded)
    figures = [f"{counted(served, 'request')} answered"]
    figures += [f"{n} {how}" for n, how in ((refused, "refused"), (failed, "failed")) if n]
    account = f"{listed(figures)} in the last {WINDOW:.0f} s"
    if late:
        account += f", with {late} waiting for over {STUCK:.0f} s"
    if degraded:
        sentence = f"An operator has degraded {listed(degraded)}: {account}."
        return replace(total, state="down", sentence=sentence)
    if refused or failed or late:
        how = "served only in part" if served else "not being served"
        sentence = f"Critical routes are {how}: {account}."
        return replace(total, state="partly" if served else "down", sentence=sentence)
    if served:
        return replace(total, sentence=f"Critical routes are being served: {account}.")
    sentence = f"Critical routes have had no request in the last {WINDOW:.0f} s."
    return replace(total, state="idle", sentence=sentence)
