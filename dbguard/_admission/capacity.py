"""Lowers what costly work may hold while it slows the whole database down."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from statistics import median

from dbguard._admission.hold import BATCH, FOR_GOOD, LASTING, LATE, NOTICEABLE


class Capacity:
    """A cut is an experiment: it stands only if the delay falls once it has taken effect."""

    def __init__(self, record: Callable[[float, str], None]) -> None:
        """`record` is called with each new budget and the reason for it."""
        self.budget = math.inf
        self.delay = 0.0
        """The seconds by which cheap statements have been late in both of the last two readings."""
        self.may_cut = True
        """False behind a pooler, whose brief queue makes all work look costly."""
        self._record = record
        self._usual: dict[Hashable, float] = {}
        self._samples: defaultdict[Hashable, deque[float]] = defaultdict(
            lambda: deque(maxlen=BATCH)
        )
        self._last = 0.0
        self._trial: tuple[float, float] | None = None
        """The delay that prompted a cut which has yet to be judged, and the budget before it."""
        self._read_at = self._sampled_at = self._still_until = -math.inf

    def sample(self, kind: Hashable, seconds: float) -> None:
        self._samples[kind].append(seconds)

    def review(self, used: int, most: float, now: float, *, wanted: bool, lag: float) -> None:
        """Costly work holds `used` connections, could hold `most`, and more may be `wanted`."""
        if now - self._read_at < LATE:
            return
        self._read(now, lag, calm=used <= 1)
        if self._trial is not None and used > self.budget:
            # The cut has yet to take effect, and statements will show that only after their delay.
            self._trial = max(self._trial[0], self._last), self._trial[1]
            self._still_until = now + 2 * LATE + self._last
        if now < self._still_until:
            return
        trial, self._trial = self._trial, None
        if trial is not None and self.delay > max(NOTICEABLE, trial[0] * 3 / 4):
            self._set(trial[1], "the cut did not shorten the delay", now + FOR_GOOD)
        elif self.delay >= NOTICEABLE:
            if self.may_cut and 1 < used <= self.budget:
                self._trial = self.delay, self.budget
                reason = f"cheap statements are {self.delay * 1000:.0f} ms late"
                self._set(used // 2, reason, now + 2 * LATE)
        elif self.budget < math.inf and self._last < NOTICEABLE / 2:
            higher = self.budget + max(1, self.budget // 4)
            budget = higher if wanted and higher < most else math.inf
            self._set(budget, "the database is calm", now + LASTING)

    def _read(self, now: float, lag: float, *, calm: bool) -> None:
        self._read_at = now
        delays = []
        for kind, samples in self._samples.items():
            seconds = median(samples)
            usual = self._usual.setdefault(kind, seconds)
            delays.append(seconds - usual - lag)
            if calm or seconds < usual:
                self._usual[kind] += (seconds - usual) / 4
        self._samples.clear()
        if delays:
            # Delay that only one kind shows is its own, and not the database's.
            self.delay, self._last = min(self._last, *delays), min(delays)
            self._sampled_at = now
        elif now - self._sampled_at > LASTING:
            self.delay = self._last = 0.0

    def _set(self, budget: float, reason: str, until: float) -> None:
        self.budget, self._still_until = budget, until
        self._record(budget, reason)
