"""How this worker's requests have been answered in the last few seconds."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from dbguard._core.policy import SLOW, Tier
from dbguard._monitoring.gates import RECENT, GateSnapshot
from dbguard._monitoring.snapshot import Critical
from dbguard._monitoring.words import counted, listed

WINDOW = 5.0
TURNED_AWAY = ("refused", "fallback", "stale")
STUCK = 1.0
"""Seconds after which a critical request's statement is late."""

Totals = Mapping[str, Mapping[str, int]]
"""By route and outcome, since start-up."""


class Outcomes:
    def __init__(self, totals: Callable[[], Totals], tiers: Callable[[], dict[str, Tier]]) -> None:
        self._read, self._read_tiers = totals, tiers
        self._tiers: dict[str, Tier] = {}
        self._totals = self._read()
        self._recent: deque[tuple[float, Counter[tuple[str, str]]]] = deque()
        self._refused = Counter[str]()

    def look(self, now: float) -> None:
        before, self._totals, recent = self._totals, self._read(), self._recent
        new = Counter(
            {
                (name, outcome): count - before.get(name, {}).get(outcome, 0)
                for name, counts in self._totals.items()
                if counts != before.get(name)
                for outcome, count in counts.items()
            }
        )
        if any(name not in self._tiers for name, _ in new):
            self._tiers = self._read_tiers()
        self._refused += self._by_tier(new)
        if recent and now - recent[-1][0] < SLOW:
            recent[-1][1].update(new)
        else:
            recent.append((now, new))
        while now - recent[0][0] > WINDOW:
            recent.popleft()

    def turned_away(self, now: float) -> dict[str, float]:
        """By route, the requests a second."""
        rates = Counter[str]()
        for (name, outcome), count in self._since(now - RECENT).items():
            rates[name] += count * (outcome in TURNED_AWAY)
        return {name: count / RECENT for name, count in (+rates).most_common(20)}

    def refused(self, now: float) -> dict[str, tuple[int, int]]:
        """By tier, the totals a few seconds ago and now."""
        lately = self._by_tier(self._since(now - WINDOW))
        return {tier: (total - lately[tier], total) for tier, total in self._refused.items()}

    def critical(self, gates: Iterable[GateSnapshot], degraded: list[str], now: float) -> Critical:
        counts, declared = Counter[str](), Tier.CRITICAL in self._read_tiers().values()
        for (name, outcome), count in self._since(now - WINDOW).items():
            counts[outcome] += count * (self._tiers.get(name) is Tier.CRITICAL)
        late = sum(
            lane.late + sum(hold.running_for > STUCK for hold in lane.holds)
            for gate in gates
            for lane in gate.lanes
            if lane.spec.tier is Tier.CRITICAL
        )
        refused, failed = sum(counts[outcome] for outcome in TURNED_AWAY), counts["failed"]
        figures = counts.total() - refused - failed, refused, failed, late
        return summed([Critical("idle" if declared else "none", "", *figures, degraded)])

    def _since(self, since: float) -> Counter[tuple[str, str]]:
        total = Counter[tuple[str, str]]()
        for at, counts in self._recent:
            total.update(counts if at >= since else ())
        return total

    def _by_tier(self, counts: Counter[tuple[str, str]]) -> Counter[str]:
        found = Counter[str]()
        for (name, outcome), count in counts.items():
            found[self._tiers.get(name, Tier.NORMAL).value] += count * (outcome in TURNED_AWAY)
        return +found


def summed(parts: list[Critical]) -> Critical:
    """Of several workers, with its state and sentence."""
    if all(part.state == "none" for part in parts):
        return Critical()
    served, refused, failed, late = (
        sum(getattr(part, name) for part in parts)
        for name in ("served", "refused", "failed", "late")
    )
    degraded = sorted({name for part in parts for name in part.degraded})
    total = Critical("served", "", served, refused, failed, late, degraded)
    figures = [f"{counted(served, 'request')} answered"]
    figures += [f"{refused} refused"] * bool(refused) + [f"{failed} failed"] * bool(failed)
    account = f"{listed(figures)} in the last {WINDOW:.0f} s"
    account += f", with {late} waiting for over {STUCK:.0f} s" * bool(late)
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
