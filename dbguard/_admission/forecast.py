"""How long a hold will last: what its route takes, plus what its caller or one of its keys adds."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Set
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from dbguard._admission.hold import (
    BATCH,
    FAR,
    FOR_GOOD,
    LASTING,
    NOTICEABLE,
    RECENT,
    TICK,
    Hold,
    Lane,
)
from dbguard._core.context import BodyField

MEMORY = 8
"""Ended holds that are remembered for each route and key. More would be slower to show a change."""
LONG_MEMORY = 32
"""Holds from which the usual is learned. The first holds of a fault are too few to change that."""
SEVERAL = 3
"""How many holds must agree before they count as more than chance."""
MOST_KEYS = 4096
"""How many keys are remembered, which bounds memory to a few megabytes."""

_start = attrgetter("started")


class Sample(NamedTuple):
    """One hold, so far."""

    started: float
    seconds: float
    finished: bool
    """It ran to its end. Otherwise it is running or was cancelled, and would have taken longer."""
    marks: tuple[Hashable, ...]
    caller: Hashable
    lane: Lane

    @staticmethod
    def of(hold: Hold, until: float, *, finished: bool) -> "Sample":
        seconds = max(until - hold.started, 1e-4)
        return Sample(hold.started, seconds, finished, hold.marks, hold.caller, hold.lane)


class Blame(NamedTuple):
    seconds: float
    """What the key adds to a hold."""
    lanes: set[Lane]
    """The routes on which it has been slow."""


def _part(hold: Hold) -> int:
    return min(hold.earlier, SEVERAL)


def far_above(seconds: float) -> float:
    return max(FAR * seconds, seconds + NOTICEABLE)


@dataclass(slots=True)
class Route:
    usual: float = TICK
    """Its mean hold in calm times, over `count` holds."""
    count: int = 0
    sampled: float = -math.inf
    """When a hold was last taken as a sample of calm times."""
    overdue_after: float = far_above(TICK)
    cost: float = TICK
    """Its mean hold now, without those that a key is blamed for."""
    at_worst: float = 0.0
    """How long its holds may turn out to be, if it has just turned slow."""
    quick: deque[tuple[Hashable, ...]] = field(default_factory=lambda: deque(maxlen=LONG_MEMORY))
    """The marks of a sample of its holds that ended before they were overdue."""
    quick_start: float = -math.inf
    """When its last such hold began."""
    past: deque[Sample] = field(default_factory=lambda: deque(maxlen=MEMORY))
    ended: float = -math.inf
    parts: list[float] = field(default_factory=lambda: [0.0] * (SEVERAL + 1))
    """The recent seconds of its requests' first holds, of their second, third, and later ones."""

    def weight(self, hold: Hold) -> float:
        """1, or far less for a minor hold, such as a sign-in beside a request's real work."""
        own, most = self.parts[_part(hold)], max(self.parts)
        return own / most if 0 < own < most / FAR else 1

    def is_common(self, key: Hashable) -> bool:
        """Whether most of its quick holds have the key, which therefore explains no slow one."""
        quick = list(self.quick)
        if isinstance(key, BodyField):  # A hold whose body was not seen may have had it too.
            quick = [marks for marks in quick if BodyField in map(type, marks)]
        return 2 * sum(key in marks for marks in quick) >= len(quick)


class Forecast:
    def __init__(self) -> None:
        self.routes: defaultdict[Lane, Route] = defaultdict(Route)
        self.blamed: dict[Hashable, Blame] = {}
        """The keys that are to blame, oldest first."""
        self.overdue: dict[Lane, list[Sample]] = {}
        """The running holds that have lasted far longer than their route's usually do."""
        self.answered = self.resumed = -math.inf
        """When a hold last ended in its usual time, and when such holds last began to end again."""
        self._outliers = deque([0.0] * SEVERAL, maxlen=BATCH)
        """For each of the latest holds in calm times, its seconds if it was far overdue, else 0."""
        self._keys: OrderedDict[Hashable, tuple[Sample, ...]] = OrderedDict()
        self._changed: dict[Lane, None] = {}
        self._suspects: dict[Hashable, None] = {}

    def mark(self, hold: Hold) -> None:
        """List what may be blamed for the hold. A route's new callers count as one."""
        hold.marks, hold.identified = hold.keys, True
        if hold.caller is not None:
            new = () if hold.caller in self._keys else (hold.lane,)
            hold.marks = (hold.caller, *hold.keys, *new)

    def culprit(self, hold: Hold | Sample) -> Hashable:
        """The blamed key that explains the hold, if any."""
        for key, blame in self.blamed.items():
            # Blame applies where the key was slow. A caller's also applies to non-critical routes.
            reaches = hold.lane in blame.lanes or (key == hold.caller and not hold.lane.critical)
            if reaches and key in hold.marks:
                return key
        return None

    def is_mixed(self, lane: Lane) -> bool:
        """Whether only some of the route's holds are slow: a quick one has overtaken a slow one."""
        overdue = self.overdue.get(lane)
        return overdue is not None and overdue[0].started < self.routes[lane].quick_start

    def learn(self, hold: Hold, *, calm: bool, finished: bool) -> None:
        sample = Sample.of(hold, hold.ended, finished=finished)
        lane, seconds, route = hold.lane, sample.seconds, self.routes[hold.lane]
        route.ended = hold.ended
        if overdue := seconds > route.overdue_after:
            self._suspect(hold)
        else:
            if hold.ended - self.answered > LASTING:
                self.resumed = hold.ended
            self.answered = hold.ended
        route.parts = [each * (1 - 1 / LONG_MEMORY) for each in route.parts]
        route.parts[_part(hold)] += seconds
        if route.weight(hold) < 1 and not overdue:
            return  # A slow request's sign-in is quick too, so this says nothing of its cost.
        for key in hold.marks:
            self._keys[key] = (*self._keys.pop(key, ())[1 - MEMORY :], sample)
        while len(self._keys) > MOST_KEYS:
            self._keys.popitem(last=False)
        if self.culprit(sample) is not None:
            return
        route.past.append(sample)
        self._changed[lane] = None
        # On a busy route the first holds of a fault are many, so the usual takes time to change.
        typical = calm and hold.ended - route.sampled > RECENT / LONG_MEMORY
        if typical:
            route.sampled = hold.ended
        if not overdue:
            route.quick_start = hold.started
            if hold.identified and (typical or len(route.quick) < MEMORY):
                route.quick.append(hold.marks)
        if finished and (calm or route.count < SEVERAL):
            outlier = route.count > 0 and seconds > 2 * far_above(route.usual)
            self._outliers.append(seconds * outlier)
            if typical or route.count < LONG_MEMORY:
                route.count = min(route.count + 1, LONG_MEMORY)
                route.usual += (seconds - route.usual) / route.count

    def refit(self, holds: Iterable[Hold], held_back: Set[Hashable], now: float) -> None:
        """Estimate again each route and key of which there is news, given the running `holds`."""
        running, self.overdue = [], {}
        for hold in holds:
            if not (hold.lane.background and hold.is_for_good(now)):
                running.append(sample := Sample.of(hold, now, finished=False))
                if sample.seconds > (route := self.routes[hold.lane]).overdue_after:
                    part = _part(hold)
                    route.parts[part] = max(route.parts[part], min(sample.seconds, FOR_GOOD))
                    self.overdue.setdefault(hold.lane, []).append(sample)
                    self._suspect(hold)
        self._refit_keys(running, held_back, now)
        changed, self._changed = self._changed | dict.fromkeys(self.overdue), {}
        # In an app where one hold in thirty is an outlier, a hold of that length shows nothing.
        tail = 1.25 * sorted(self._outliers)[-max(SEVERAL, len(self._outliers) // LONG_MEMORY)]
        for lane in changed:
            route = self.routes[lane]
            route.overdue_after = max(far_above(route.usual), tail)
            route.cost, route.at_worst = self._estimate(lane, now)
            if route.at_worst or route.cost > route.overdue_after:
                self._changed[lane] = None  # The evidence will fade, even without news.

    def _suspect(self, hold: Hold) -> None:
        self._suspects.update(dict.fromkeys(hold.marks))
        hold.overdue = True

    def _refit_keys(self, running: list[Sample], held_back: Set[Hashable], now: float) -> None:
        before, self.blamed = self.blamed, {}
        suspects: dict[Hashable, list[Sample]] = {key: [] for key in before | self._suspects}
        self._suspects = {}
        for sample in running:
            for key in suspects.keys() & sample.marks:
                suspects[key].append(sample)
        for key, own in suspects.items():
            past = [s for s in self._keys.get(key, ()) if s.started + s.seconds > now - RECENT]
            blame = self._blame(key, past + own, now)
            # A hot row is quick only while it is held back, so on its route its blame stands.
            if not blame and key in held_back and key in before:
                blame = before[key] if {s.lane for s in past} <= before[key].lanes else None
            if blame and len(self.blamed) < 2 * MEMORY:  # More culprits are no explanation.
                self.blamed[key] = blame

    def _blame(self, key: Hashable, samples: list[Sample], now: float) -> Blame | None:
        """Blame the key if most of its latest holds took far longer than others' did."""
        if sum(each.seconds > self.routes[each.lane].overdue_after for each in samples) < SEVERAL:
            return None
        others = {
            lane: max(self._estimate(lane, now, without=key))
            for lane in {each.lane for each in samples}
            if not self.routes[lane].is_common(key)
        }
        # A hold that one key explains is no evidence against another.
        samples = [each for each in samples if each.lane in others and self.culprit(each) is None]
        slow = {each for each in samples if each.seconds > far_above(others[each.lane])}
        latest = [s for s in sorted(samples, key=_start) if s.finished or s in slow][-MEMORY:]
        if sum(each in slow for each in latest) < max(SEVERAL, len(latest) / 2):
            return None
        added = sum(min(each.seconds, FOR_GOOD) - others[each.lane] for each in samples)
        finished = sum(each.finished for each in samples)
        return Blame(max(0.0, added) / max(1, finished), {each.lane for each in slow})

    def _estimate(self, lane: Lane, now: float, without: Hashable = None) -> tuple[float, float]:
        """The route's `cost` and `at_worst`, from the holds that no key explains."""
        route, far = self.routes[lane], self.routes[lane].overdue_after
        past = [s for s in route.past if s.started + s.seconds > now - RECENT]
        samples = sorted(past + self.overdue.get(lane, []), key=_start)
        if self.blamed or without is not None:
            samples = [s for s in samples if without not in s.marks and self.culprit(s) is None]
        held = sum(each.seconds for each in samples if each.finished or each.seconds < FOR_GOOD)
        mean = (route.usual + held) / (1 + sum(each.finished for each in samples))
        # It has turned slow if its last three holds are overdue, or fewer are so by more.
        run = list(takewhile(lambda each: each.seconds > far, reversed(samples[-SEVERAL:])))
        if math.prod(2 * each.seconds / far for each in run) < 2 * FAR:
            return mean, 0.0
        held, finished = sum(each.seconds for each in run), sum(each.finished for each in run)
        return max(mean, held / max(2, len(run))), max(mean, held / max(0.5, finished))
