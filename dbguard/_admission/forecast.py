"""How long a hold will last: what its route takes, plus what its caller or one of its keys adds."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from dbguard._admission.hold import FAR, FOR_GOOD, LASTING, LATE, NOTICEABLE, TICK, Hold, Lane
from dbguard._core.policy import Tier

MEMORY = 8
"""Ended holds that are remembered for each route and key. More would be slower to show a change."""
SEVERAL = 3
"""How many holds must agree before they count as more than chance."""
RECENT = 3.0
"""Seconds for which a hold or a cancel counts as evidence of how things stand."""
MOST_KEYS = 4096
"""How many keys are remembered, which bounds memory to a few megabytes."""


class Sample(NamedTuple):
    """One hold, so far."""

    started: float
    seconds: float
    seen: float
    finished: bool
    """It ran to its end. Otherwise it is running or was cancelled, and would have taken longer."""
    lane: Lane
    marks: tuple[Hashable, ...]


@dataclass(slots=True)
class Route:
    usual: float = TICK
    """Its mean hold in calm times, over `count` holds."""
    count: int = 0
    cost: float = TICK
    """Its mean hold now, without those that a key is blamed for."""
    feared: float = 0.0
    """How long its holds may turn out to be, if it has just turned slow."""
    identified: bool = False
    common: set[Hashable] = field(default_factory=set)
    """The keys that all of its requests have had, and that therefore explain nothing."""
    past: deque[Sample] = field(default_factory=lambda: deque(maxlen=MEMORY))
    cancelled: Sample | None = None
    ended: float = -math.inf


def far_above(seconds: float) -> float:
    return max(FAR * seconds, seconds + NOTICEABLE)


class Forecast:
    def __init__(self) -> None:
        self.routes: defaultdict[Lane, Route] = defaultdict(Route)
        self.blamed: dict[Hashable, float] = {}
        """The keys that are to blame, oldest first, with the seconds that each adds to a hold."""
        self.answered = self.answering_since = -math.inf
        """When a hold last ended in its usual time, and since when such holds have kept ending."""
        self._keys: OrderedDict[Hashable, tuple[Sample, ...]] = OrderedDict()
        self._blamed_on_critical: list[Hashable] = []
        self._latest: deque[Sample] = deque(maxlen=MEMORY)
        self._changed: dict[Lane, None] = {}
        self._suspects: list[Sample] = []
        self._running: dict[Hashable, list[Sample]] = {}
        self._overdue: dict[Lane, list[Sample]] = {}

    def mark(self, hold: Hold) -> None:
        """List what may be blamed for the hold. A route's new callers count as one."""
        marks = hold.keys
        if hold.caller is not None:
            new = () if hold.caller in self._keys else (hold.lane,)
            marks = (hold.caller, *marks, *new)
        route = self.routes[hold.lane]
        if not route.identified:
            route.common, route.identified = set(marks), True
        elif route.common:
            route.common.intersection_update(marks)
        hold.marks, hold.identified = marks, True

    def predict(self, hold: Hold) -> Route:
        route = self.routes[hold.lane]
        hold.seconds, hold.culprit = route.cost, None
        blamed = self._blamed_on_critical if hold.lane.critical else self.blamed
        if blamed and (keys := [key for key in blamed if key in hold.marks]):
            hold.seconds, hold.culprit = route.cost + max(self.blamed[key] for key in keys), keys[0]
        return route

    def at_best(self, hold: Hold) -> float:
        """What a waiter may cost if it is like the last of its route to end."""
        route = self.routes[hold.lane]
        if hold.singled_out or not (route.past and route.past[-1].finished):
            return hold.price
        return min(hold.price, max(route.usual, route.past[-1].seconds))

    def overdue_after(self, lane: Lane) -> float:
        return far_above(self.routes[lane].usual)

    def chance_of_staying(self, lane: Lane, age: float) -> float:
        """The chance that a hold of this age outlasts another `LATE`, by its route's last holds."""
        past = list(self.routes[lane].past)
        if not lane.held:  # A route with a short record is taken to be like the others.
            past = [*self._latest, *past][-MEMORY:]
        longer = [each for each in past if each.seconds > age]
        staying = sum(not each.finished or each.seconds > age + LATE for each in longer)
        return (MEMORY * staying + 1) / (MEMORY * len(longer) + 1)

    def learn(self, hold: Hold, *, calm: bool, finished: bool) -> None:
        lane, seconds = hold.lane, max(hold.ended - hold.started, 1e-4)
        sample = Sample(hold.started, seconds, hold.ended, finished, lane, hold.marks)
        route = self.routes[lane]
        route.ended = hold.ended
        if seconds > far_above(route.usual):
            self._suspects.append(sample)
        else:
            if hold.ended - self.answered > LASTING:
                self.answering_since = hold.ended
            self.answered = hold.ended
        for key in hold.marks:
            self._keys[key] = (*self._keys.pop(key, ())[1 - MEMORY :], sample)
        while len(self._keys) > MOST_KEYS:
            self._keys.popitem(last=False)
        if self.blamed and not self.blamed.keys().isdisjoint(hold.marks):
            return
        route.past.append(sample)
        self._latest.append(sample)
        self._changed[lane] = None
        if not sample.finished:
            route.cancelled = sample
        elif calm or route.count < SEVERAL:
            route.count = min(route.count + 1, 4 * MEMORY)
            route.usual += (seconds - route.usual) / route.count

    def refit(self, running: Iterable[Hold], queued: Mapping[Hashable, int], now: float) -> None:
        """Estimate again each route and key of which there is news."""
        self._running, self._overdue = defaultdict(list), defaultdict(list)
        for hold in running:
            if hold.lane.spec.tier is Tier.BACKGROUND and hold.is_for_good(now):
                continue
            age = min(now - hold.started, FOR_GOOD)
            sample = Sample(hold.started, age, now, False, hold.lane, hold.marks)
            for key in hold.marks:
                self._running[key].append(sample)
            if age > self.overdue_after(hold.lane):
                self._overdue[hold.lane].append(sample)
                self._suspects.append(sample)
        suspects = dict.fromkeys(key for sample in self._suspects for key in sample.marks)
        before, self.blamed, self._suspects = self.blamed, {}, []
        for key in before | suspects:
            if len(self.blamed) == 2 * MEMORY:  # More culprits than this are no explanation.
                break
            if (extra := self._added_by(key, now)) is not None:
                self.blamed[key] = extra
            elif key in before and queued.get(key, 0) > MEMORY:
                self.blamed[key] = before[key]  # A hot row is quick only while it is held back.
        # Critical work is held back only for what its key has done on a critical route.
        self._blamed_on_critical = [
            key
            for key in self.blamed
            if key in self._blamed_on_critical
            or any(
                each.lane.critical and each.seconds > self.overdue_after(each.lane)
                for each in (*self._keys.get(key, ()), *self._running.get(key, ()))
            )
        ]
        changed, self._changed = self._changed | dict.fromkeys(self._overdue), {}
        for lane in changed:
            route = self.routes[lane]
            route.cost, route.feared = self._estimate(lane, self.blamed.keys(), now)
            if route.feared or route.cost > far_above(route.usual):
                self._changed[lane] = None  # The evidence will fade, even without news.

    def _added_by(self, key: Hashable, now: float) -> float | None:
        """What the key adds, if most of its latest holds took far longer than others' did."""
        past = [each for each in self._keys.get(key, ()) if each.seen > now - RECENT]
        # A hold that one key explains is no evidence against another.
        explained = self.blamed.keys()
        samples = [
            each
            for each in past + self._running.get(key, [])
            if explained.isdisjoint(each.marks) and key not in self.routes[each.lane].common
        ]
        if len(samples) < SEVERAL:
            return None
        without, lanes = {key, *explained}, {each.lane for each in samples}
        others = {lane: max(self._estimate(lane, without, now)) for lane in lanes}
        verdicts = [
            slow
            for each in sorted(samples, key=attrgetter("started"))
            if (slow := each.seconds > far_above(others[each.lane])) or each.finished
        ][-MEMORY:]
        if sum(verdicts) < max(SEVERAL, len(verdicts) / 2):
            return None
        added = sum(each.seconds - others[each.lane] for each in samples)
        return max(0.0, added) / max(1, sum(each.finished for each in samples))

    def _estimate(self, lane: Lane, without: Set[Hashable], now: float) -> tuple[float, float]:
        """The route's `cost` and `feared`, from its holds that have none of these keys."""
        route, far = self.routes[lane], self.overdue_after(lane)
        # A route that is being held back makes no new evidence, so its old evidence stands.
        past = [each for each in route.past if lane.waiting or each.seen > now - RECENT]
        samples = [s for s in past + self._overdue.get(lane, []) if without.isdisjoint(s.marks)]
        samples.sort(key=attrgetter("started"))
        if (last := route.cancelled) is not None and last.seen > now - RECENT:
            quick = [each for each in samples if each.finished and each.seconds <= far]
            if quick and quick[-1].started > last.started:
                # Only some of its requests are slow, and those get cancelled.
                return route.usual, 0.0
        held = sum(each.seconds for each in samples if each.finished or each.seconds < FOR_GOOD)
        mean = (route.usual + held) / (1 + sum(each.finished for each in samples))
        # It has turned slow if its last three holds are overdue, or fewer are so by more.
        run = list(takewhile(lambda each: each.seconds > far, reversed(samples[-SEVERAL:])))
        if math.prod(2 * each.seconds / far for each in run) < 2 * FAR:
            return mean, 0.0
        held, finished = sum(each.seconds for each in run), sum(each.finished for each in run)
        return max(mean, held / max(2, len(run))), max(mean, held / max(0.5, finished))
