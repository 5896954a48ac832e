"""Tells from work of a known cost whether the database has slowed down."""

import math
from collections.abc import Hashable, Iterable
from statistics import median

SLOWDOWN = 2.0
"""Work is slow at this multiple of its calm baseline..."""
NOISE = 0.002
"""...if that is also this many seconds more, so that scheduling jitter does not count."""
SEVERE = 0.02
"""Milder slowness is common in healthy apps."""
LEAST_SAMPLES = 3
FEWER_AFTER = 0.6
"""Seconds after which fewer samples will do, if they agree."""
VERDICT_LASTS = 2.0
DOUBLING = 1800.0
"""Under lasting slowness a baseline doubles in this many seconds, so that a database that has
become slower for good is accepted in the end, and an outage is not."""


class LatencySignal:
    def __init__(self, severe_after: int) -> None:
        """Slowness is severe after that many verdicts in a row of over `SEVERE`."""
        self.samples: list[tuple[Hashable, float]] = []
        """A kind of work and the seconds that it took, since the last verdict."""
        self.took = 0.0
        """The seconds that slow work took, by the last verdict."""
        self.repeats = 0
        """How many verdicts in a row have found slowness."""
        self._baselines: dict[Hashable, float] = {}
        self._severe_after = severe_after
        self._severe_verdicts = 0
        self.since = self._judged_at = self._slow_until = -math.inf
        """The last verdict rests on work that ended after this."""

    def slow(self, now: float) -> bool:
        return now < self._slow_until

    def severe(self, now: float) -> bool:
        return self._severe_verdicts >= self._severe_after and now < self._slow_until

    def calm_since(self, now: float) -> float:
        """For one that is not `slow`. Long silence counts as calm."""
        return now if now - self._judged_at > VERDICT_LASTS else self.since

    def doubts(self, request: Iterable[tuple[Hashable, float]], slack: float) -> bool:
        """Whether any of `request` is slow, though it may be too little for a verdict."""
        return any(self._late(kind, took - slack) for kind, took in request)

    def judge(
        self, running: Iterable[tuple[Hashable, float]], now: float, *, quiet: bool, slack: float
    ) -> bool:
        """Whether fresh evidence shows slowness. `slack` is the seconds that are not to count."""
        # Work that hangs yields no sample, so work that is already late counts too.
        late = [age for kind, age in running if self._late(kind, age - slack)]
        samples = self.samples
        total = len(samples) + len(late)
        slow = late + [took for kind, took in samples if self._late(kind, took - slack)]
        agreed = (total and not slow) or len(slow) == total > 1
        if total < LEAST_SAMPLES and not (agreed and now - self._judged_at >= FEWER_AFTER):
            return False
        self.samples = []
        congested = 2 * len(slow) > total
        self.repeats = self.repeats * self.slow(now) + 1 if congested else 0
        self._slow_until = now + VERDICT_LASTS if congested else -math.inf
        by_kind: dict[Hashable, list[float]] = {}
        for kind, took in samples:
            by_kind.setdefault(kind, []).append(took)
        for kind, own in by_kind.items():
            self._learn(kind, median(own), now, calm=quiet and not congested)
        self.since, self._judged_at = self._judged_at, now
        self.took = median(slow) if congested else 0.0
        self._severe_verdicts = self._severe_verdicts + 1 if self.took > SEVERE else 0
        return congested

    def expect(self, kind: Hashable, took: float) -> None:
        """`took` is possible, so the baseline is no higher, even if it was taken under load."""
        self._baselines[kind] = min(took, self._baselines.get(kind, math.inf))

    def _late(self, kind: Hashable, took: float) -> bool:
        baseline = self._baselines.get(kind, math.inf)
        return took > SLOWDOWN * baseline and took > baseline + NOISE

    def _learn(self, kind: Hashable, took: float, now: float, *, calm: bool) -> None:
        baseline = self._baselines.get(kind, took)
        if took < baseline:
            baseline += (took - baseline) * 0.3
        elif calm:
            baseline += (took - baseline) * 0.1
        else:
            since = min(now - self._judged_at, VERDICT_LASTS)
            baseline = min(took, baseline * 2 ** (since / DOUBLING))
        self._baselines[kind] = baseline
