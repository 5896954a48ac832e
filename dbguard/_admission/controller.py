"""Sizes the budget for slow work by the delay that the database itself shows."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from statistics import median

from dbguard._admission.backlog import LASTING
from dbguard._admission.lane import Permit
from dbguard._core.policy import SLOW

PERIOD = 0.2
"""Seconds between reviews of the budget."""
SAMPLES = 3
"""The fewest samples that make a reading, so that one late statement cannot cause a cut."""
WINDOW = 256
"""How many calm samples are kept to compute a baseline."""
FIRST_SAMPLES = 4 * SAMPLES
"""Until a baseline has this many samples, it takes any, calm or not."""
SLOWDOWN = 2.0
"""Work counts as delayed above this multiple of its baseline, if it also exceeds `NOISE`."""
NOISE = 0.002
"""Seconds above the baseline that are put down to scheduling jitter."""
SEVERE = SLOW / 5
"""Seconds above the baseline that justify a cut even while slow work has no queue."""
LONGEST_PAUSE = 16.0
"""The most seconds to wait before a budget that proved too high is tried again."""
PING_TRIPS = 3
"""The most round trips that a ping takes. The number depends on the driver and the transaction."""
TRIPS = 8
"""Round trips that a quick hold may need: a few statements, a begin and a commit."""
MOST_EXCUSED = 2 * SLOW
"""The most seconds of delay added to the slow threshold. More would hide the delay's cause."""


@dataclass(eq=False, slots=True)
class Signal:
    """Timings of work whose normal cost is known: pings, or the SQL of one critical lane."""

    samples: list[float] = field(default_factory=list)
    calm: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))
    baseline: float = math.inf
    delay: float = 0.0
    read_at: float = -math.inf
    repeats: int = 0
    """How many readings in a row were delayed."""

    def late(self, seconds: float) -> bool:
        return seconds > max(SLOWDOWN * self.baseline, self.baseline + NOISE)


@dataclass(slots=True)
class Experiment:
    """A cut on trial, with the `delay` that prompted it and the budget `before` it."""

    signal: Signal
    delay: float
    before: float
    effective_at: float = math.inf
    """When slow work came down to the new budget."""


class Controller:
    """A cut is an experiment: it stands only if the delay falls once it has taken effect."""

    def __init__(self, now: float, record: Callable[[float, str], None]) -> None:
        """`record` is called with each new budget and the reason for it."""
        self.budget = math.inf
        """How many connections slow work may hold in the whole fleet."""
        self.foreign = False
        """Another worker has set the budget, and only that worker may raise it."""
        self.undone_at = -math.inf
        self.tasks_until = 0.0
        """Until this time some worker runs slow background work, so a cut needs no queue."""
        self.due = now + PERIOD
        self.ping = Signal()
        self.pings: dict[Permit, float] = {}
        """The pings that are running, each with its start time."""
        self.ping_at = self._pressed_at = self._set_at = -math.inf
        self._too_much, self._pause = math.inf, LASTING
        self._ping_every = 2 * LASTING
        self._signals: dict[Hashable, Signal] = {"ping": self.ping}
        self._experiment: Experiment | None = None
        self._record = record

    def overhead(self, now: float, *, pooled: bool) -> float:
        """Return the seconds that round trips and the present delay add to even a quick hold."""
        round_trip = self.ping.baseline / PING_TRIPS if self.ping.calm else 0.0
        delay = (
            self.ping.delay if self.ping.repeats and now - self.ping.read_at < 5 * LASTING else 0
        )
        # A hold waits in a pooler's queue only once, not on every round trip.
        excused = min(delay, SLOW / 2) if pooled else min(TRIPS * delay, MOST_EXCUSED)
        return TRIPS * round_trip + excused

    def assign_ping(self, permit: Permit, now: float) -> None:
        """Have a ping sent on this connection before its first query, unless it is critical."""
        if not permit.lane.critical:
            permit.ping, self.ping_at = True, now + self._ping_every

    def pinged(self, permit: Permit, now: float, *, answered: bool) -> None:
        took = now - self.pings.pop(permit, now)
        if answered:
            self.ping.samples.append(took)
            if PING_TRIPS * took < self.ping.baseline:
                self._learn(self.ping, [took])

    def sample(self, kind: Hashable, seconds: float) -> None:
        if (signal := self._signals.get(kind)) is None:
            signal = self._signals[kind] = Signal()
        signal.samples.append(seconds)

    def review(
        self, now: float, used: int, most: int, *, pressed: bool, lagging: bool, readings: int = 1
    ) -> None:
        """Take readings, and then cut, keep or raise the budget.

        Slow work holds `used` connections, could hold `most` without a cut, and is `pressed` if it
        waits for more. Any worker may cut, so a larger fleet needs more `readings` to be as sure.
        """
        self.due = now + PERIOD
        if pressed:
            self._pressed_at = now
        # Ping every 2 s when calm. When in doubt, ping up to 30 times a second, which is twice what
        # a reading in every period needs.
        doubt = pressed or used > 1 or any(map(self.ping.late, self.ping.samples[-1:]))
        self._ping_every = PERIOD / (2 * SAMPLES) if doubt or self.slow_ping(now) else 2 * LASTING
        self.ping_at = min(self.ping_at, now + self._ping_every)
        for signal in self._signals.values():
            if lagging:  # The samples measure this process's lag, not the database.
                signal.samples.clear()
            else:
                self._read(signal, now, idle=used <= 1, pressed=pressed)
        fresh = [signal for signal in self._signals.values() if now - signal.read_at < LASTING]
        worst = max(fresh, key=lambda s: (s.repeats > 0) * s.delay / s.baseline, default=None)
        if self._experiment is not None:
            self._conclude(self._experiment, used, now)
        elif worst is not None and worst.repeats:
            severe = worst.delay > worst.baseline + SEVERE and worst.repeats >= min(readings, 2)
            settled = not self.foreign or (used <= self.budget and now - self._set_at > LASTING)
            lasting = (pressed or now < self.tasks_until) and worst.repeats > readings
            if worst.read_at == now and settled and (severe or lasting):
                self._cut(worst, int(min(used, self.budget)), now)
        elif self.budget < math.inf and not self.foreign:
            self._raise(most, now, clear=all(s.delay < s.baseline + NOISE / 2 for s in fresh))

    def follow(self, budget: float, now: float) -> None:
        self.foreign, self._experiment = budget < math.inf, None
        if budget != self.budget:
            self._set(budget, "another worker has found that right", now)

    def accept_delays(self) -> None:
        for signal in self._signals.values():
            if signal.repeats:
                self._accept(signal)

    def wants_ping(self) -> bool:
        """Whether to send an extra ping, since too little traffic has come to make a reading."""
        samples = self.ping.samples
        needed = self.budget < math.inf or any(map(self.ping.late, samples[-1:]))
        return needed and len(samples) < SAMPLES and not self.foreign

    def delayed(self, now: float) -> bool:
        return any(s.repeats and now - s.read_at < LASTING for s in self._signals.values())

    def slow_ping(self, now: float) -> float:
        """Return the seconds that pings take if they keep being delayed, else 0."""
        return self.ping.delay * (self.ping.repeats > 1 and now - self.ping.read_at < 2 * LASTING)

    def _read(self, signal: Signal, now: float, *, idle: bool, pressed: bool) -> None:
        samples = signal.samples
        # A ping that hangs yields no sample, so running pings count too once they are late.
        running = (now - since for since in self.pings.values()) if signal is self.ping else ()
        seen = [*samples, *filter(signal.late, running)]
        if len(seen) < SAMPLES:
            return
        signal.samples, signal.delay, signal.read_at = [], median(seen), now
        signal.repeats = signal.repeats + 1 if signal.late(signal.delay) else 0
        calm = not pressed and self.budget == math.inf and (idle or not signal.repeats)
        if samples and (calm or len(signal.calm) < FIRST_SAMPLES):
            self._learn(signal, [min(samples)] if signal is self.ping else samples[-WINDOW // 16 :])

    def _learn(self, signal: Signal, samples: list[float]) -> None:
        """Update the baseline from calm samples.

        Pings all cost the same, so theirs follows the quickest. A route's costs may be mixed, so
        its baseline is their 90th percentile.
        """
        signal.calm.extend(samples)
        calm = sorted(signal.calm)
        usual = PING_TRIPS * calm[0] if signal is self.ping else calm[len(calm) * 9 // 10]
        # The baseline is used as a divisor, so it must stay above zero.
        signal.baseline = max(usual, NOISE / 100)

    def _accept(self, signal: Signal) -> None:
        """Make the present delay the new baseline, because no cut removes it."""
        signal.calm.clear()
        self._learn(
            signal, [signal.delay / (PING_TRIPS if signal is self.ping else 1)] * FIRST_SAMPLES
        )
        signal.repeats = 0

    def _raise(self, most: int, now: float, *, clear: bool) -> None:
        """Raise the budget by one step, and do so quickly only while readings are `clear` of delay.

        A step up to a budget that has proved too high waits longer.
        """
        higher, passed = self.budget + max(1, self.budget // 4), now - self._set_at
        if now - self._pressed_at > LASTING:
            self._set(math.inf, "nothing waits for it", now)
        elif passed > (self._pause if higher >= self._too_much else 0) and (
            passed > 2 * LASTING or (clear and self.ping.read_at > self._set_at + PERIOD)
        ):
            self._set(higher if higher < most else math.inf, "the database is calm", now)

    def _cut(self, signal: Signal, used: int, now: float) -> None:
        if used > 1:
            again = now - self._set_at < LONGEST_PAUSE
            self._too_much, self._pause = (
                used,
                min(2 * (self._pause if again else LASTING), LONGEST_PAUSE),
            )
            self._experiment, self.foreign = Experiment(signal, signal.delay, self.budget), False
            # On a shared processor, the delay is proportional to the amount of work that runs.
            self._set(
                max(1, int(used * signal.baseline / signal.delay)),
                f"{'pings take' if signal is self.ping else 'critical SQL takes'} "
                f"{signal.delay * 1000:.1f} ms instead of {signal.baseline * 1000:.1f} ms",
                now,
            )
        elif self.budget == 1:
            self._accept(signal)

    def _conclude(self, experiment: Experiment, used: int, now: float) -> None:
        """Judge a cut once it has taken effect, and undo it if the delay has not fallen enough."""
        signal = experiment.signal
        if now - self._pressed_at > LASTING and used <= self.budget and not signal.repeats:
            self._experiment = None
        elif experiment.effective_at == math.inf:
            experiment.delay = max(experiment.delay, signal.delay)
            if used <= self.budget:
                experiment.effective_at = now
                signal.samples.clear()
        elif signal.read_at > experiment.effective_at:
            self._experiment = None
            if signal.repeats and signal.delay > experiment.delay / math.sqrt(SLOWDOWN):
                self._accept(signal)
                self._too_much, self.undone_at = math.inf, now
                self._set(experiment.before, "the cut did not shorten the delay", now)
        elif now - experiment.effective_at > 2 * LASTING:
            self._experiment = None  # The signal has no more traffic, so the cut cannot be judged.

    def _set(self, budget: float, reason: str, now: float) -> None:
        self.budget, self._set_at = budget, now
        self._record(budget, reason)
