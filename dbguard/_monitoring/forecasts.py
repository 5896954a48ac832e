"""Reads from a gate's forecast whether its pool is overloaded, and what asks for the most."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from heapq import nlargest
from operator import itemgetter
from statistics import median
from typing import Any

from dbguard._admission.gate import Gate
from dbguard._admission.hold import BATCH, FAR, LASTING, LATE, NOTICEABLE, RECENT, Hold, Lane
from dbguard._core.policy import PING
from dbguard._monitoring.report import Doing, EngineView, Subject, Work

SPAN = 2.0
"""Seconds of arrivals from which demand is read, and for which trouble is remembered."""
FADES = 0.5
"""Seconds over which a subject's demand is averaged, since one tick may miss a culprit."""
SLOWED = 1.3
"""At this multiple of their usual time, most routes together count as slowed."""
BASELINE = 60.0
"""Seconds over which a route's usual time is averaged. The gate's own follows within a few."""
MOST_WORKS = 12
"""How many subjects a worker reports for one engine, which keeps its report small."""
QUEUE = 5
"""The fewest waiters that count as a queue. Shorter ones come and go in any well-used pool."""


class Forecasts:
    """It takes no lock and does no I/O. What it reads of a gate is at most one tick old."""

    def __init__(
        self, doing: Callable[[Any, float], Doing | None], name: Callable[[Any], str | None]
    ) -> None:
        """Given a hold, these say what its connection is doing and who its caller is."""
        self._doing, self._name = doing, name
        self._works: dict[Subject, Work] = {}
        self._doings: dict[Subject, dict[Doing, float]] = {}
        """What the connections of each subject have lately done, weighed by their age."""
        self._names: dict[Hashable, str] = {}
        self._overtaken: set[Lane] = set()
        """The slow lanes that have had a hold overtaken by quick work."""
        self._usual: dict[Lane, tuple[float, float]] = {}
        """Each route's usual time, and the seconds for which it has been watched."""
        self._read_at = self._pressed_at = self._prompt_at = -math.inf

    def read(
        self, gate: Gate, now: float, loading: Mapping[str, int], *, refusing: bool
    ) -> EngineView:
        """`refusing` says that the gate or a cache has just turned work away.

        `loading` has the keys that each cached lane wants, since few of those come to the gate.
        """
        every = list(gate.demand.arrivals)
        span = min(SPAN, max(now - every[0].asked, NOTICEABLE)) if len(every) == BATCH else SPAN
        arrivals = [h for h in every if h.asked >= now - span and h.lane.spec is not PING]
        running = [hold for hold in list(gate.running) if hold.lane.spec is not PING]
        doings = {hold: doing for hold in running if (doing := self._doing(hold, now))}
        forecast = gate.forecast
        stalled = now - forecast.answered > LASTING / 2 or now - forecast.resumed < RECENT
        ratios = {x: self._ratio(gate, x, now) for x in {h.lane for h in (*arrivals, *running)}}
        slowdown = _slowdown(gate, arrivals, ratios)
        slow, victims = self._sort_lanes(gate, ratios, doings, slowdown, now, stalled=stalled)

        works: dict[Subject, Work] = {}
        # A tick on another thread may change a hold's subject, so each is read once.
        subjects = {hold: self.subject(hold) for hold in (*running, *arrivals)}
        for hold, subject in subjects.items():
            work = works.get(subject) or works.setdefault(subject, Work(subject, []))
            if hold.lane.spec.name not in work.lanes:
                work.lanes.append(hold.lane.spec.name)
            work.slow |= subject.kind != "route" or hold.lane in slow or hold.culprit is not None
            work.raised |= ratios[hold.lane] > FAR * slowdown or hold.culprit is not None
        for hold in arrivals:
            subject, route = subjects[hold], forecast.routes[hold.lane]
            only_stuck = hold.lane in victims and subject.kind == "route"
            works[subject].demand += (route.usual if only_stuck else _cost(gate, hold)) / span
        for hold in running:
            work = works[subjects[hold]]
            work.held, work.longest = work.held + 1, max(work.longest, now - hold.started)
            wanted = loading.get(hold.lane.spec.name, 0) * _cost(gate, hold) / SPAN
            work.demand = max(work.demand, work.held, wanted) if work.slow else work.demand
        self._average(works, [(subjects[h], x, now - h.started) for h, x in doings.items()], now)

        leaked = sum(doing.activity == "leak" for doing in doings.values())
        pressed = refusing or leaked > (gate.capacity - gate.reserve) / 2
        if pressed := self._is_pressed(gate, arrivals, running, span, now) or pressed:
            self._pressed_at = now
        largest = sorted(self._works.values(), key=lambda work: -work.demand)
        return EngineView(
            engine=gate.name,
            size=gate.size,
            capacity=gate.capacity,
            reserve=gate.reserve,
            waiting=len(gate.waiting),
            works=[replace(work, lanes=sorted(work.lanes)[:25]) for work in largest[:MOST_WORKS]],
            demand=sum(work.demand for work in largest),
            pressed=pressed,
            recent=now - self._pressed_at < SPAN,
            slowdown=slowdown,
            stalled=stalled and len(victims) > 1,
            stuck=pressed and bool(gate.waiting) and now - forecast.answered > LASTING,
            delayed=gate.delayed,
        )

    def subject(self, hold: Hold) -> Subject:
        lane, key = hold.lane, hold.culprit
        # A lane stands for its new callers, who have nothing else in common.
        if key is lane or (key is None and not hold.singled_out):
            return Subject("route", lane.spec.name)
        if key not in (None, hold.caller):
            return Subject("field", lane.spec.name)
        if (name := self._names.get(hold.caller) or self._name(hold)) is None:
            return Subject("route", lane.spec.name)
        if len(self._names) > BATCH:
            self._names.clear()
        self._names[hold.caller] = name  # Most of its requests will have ended when they are read.
        return Subject("caller", name)

    def _ratio(self, gate: Gate, lane: Lane, now: float) -> float:
        """How many times as long as usual the lane's holds take now."""
        route, passed = gate.forecast.routes[lane], min(now - self._read_at, LASTING)
        usual, watched = self._usual.get(lane, (route.usual, 0.0))
        if route.count and not gate.waiting and now - self._pressed_at > SPAN:
            watched = min(watched + passed, BASELINE)
            usual += (route.usual - usual) * passed / max(watched, 1e-9)
            self._usual[lane] = usual, watched
        return route.cost / usual

    def _sort_lanes(
        self,
        gate: Gate,
        ratios: dict[Lane, float],
        doings: dict[Hold, Doing],
        slowdown: float,
        now: float,
        *,
        stalled: bool,
    ) -> tuple[set[Lane], set[Lane]]:
        """Divide the slow lanes into those that are slow in themselves, and their victims."""
        forecast = gate.forecast
        routes = {lane: forecast.routes[lane] for lane in ratios}
        slow = {x for x, route in routes.items() if route.cost > min(LATE, route.overdue_after)}
        slow |= {h.lane for h, x in doings.items() if x.activity == "leak" or h.is_for_good(now)}
        passed = max((route.quick_start for route in routes.values()), default=-math.inf)
        self._overtaken |= {
            hold.lane
            for hold in doings
            if forecast.resumed < hold.started < passed - NOTICEABLE and now - hold.started > LATE
        }
        self._overtaken &= slow
        if stalled and len(slow) > 1:
            # Work that is stuck behind other work is never overtaken, and is not idle.
            idle = {hold.lane for hold, doing in doings.items() if doing.activity != "sql"}
            guilty = self._overtaken or slow & idle
        elif slowdown >= SLOWED:
            guilty = {lane for lane in slow if not SLOWED <= ratios[lane] < 2 * FAR * slowdown}
        else:
            guilty = slow
        return set(guilty), slow - guilty if stalled else set()

    def _average(
        self, works: dict[Subject, Work], doings: list[tuple[Subject, Doing, float]], now: float
    ) -> None:
        """Blend this reading into the earlier ones."""
        kept, self._read_at = math.exp((self._read_at - now) / FADES), now
        seen = defaultdict[Subject, dict[Doing, float]](lambda: defaultdict(float))
        for subject, old in self._works.items():
            work = works.setdefault(subject, replace(old, demand=0, held=0))
            # A rise counts at once, since the operator is waiting for the cause.
            work.demand += kept * max(0, old.demand - work.demand)
            work.longest = work.longest or old.longest
            seen[subject] |= {x: kept * weight for x, weight in self._doings[subject].items()}
        for subject, doing, age in doings:
            seen[subject][doing] += (1 - kept) * min(age, SPAN)
        self._works = {x: work for x, work in works.items() if max(work.demand, work.held) > 0.01}
        self._doings = {
            x: dict(nlargest(QUEUE, seen[x].items(), itemgetter(1))) for x in self._works
        }
        for subject, work in self._works.items():
            work.doing = next(iter(self._doings[subject]), work.doing)

    def _is_pressed(
        self, gate: Gate, arrivals: list[Hold], running: list[Hold], span: float, now: float
    ) -> bool:
        """The gate acts on a suspicion, which costs little. The operator is told only when sure."""
        demand, waiting = gate.demand, list(gate.waiting)
        if not gate.delayed:
            self._prompt_at = now
        if demand.proved or -math.inf < self._prompt_at < now - LASTING:
            return True
        if demand.overloaded and (
            now - self._pressed_at < SPAN or _sure(gate, arrivals, span, now) > gate.capacity
        ):
            return True
        if not waiting or now - waiting[0].asked < LATE:
            return False
        # Clients that wait for their answers make no queue grow, however slow their requests are.
        unusual = [h for h in arrivals if h.unusual and (demand.overloaded or not _is_greedy(h))]
        # A caller who is named only once it has started is not seen among the arrivals.
        taken = [h for h in running if h.is_for_good(now) or h.culprit not in (None, h.lane)]
        return (
            _sure(gate, unusual, span, now) > gate.capacity / 4
            or len(taken) > gate.capacity / 2
            or (
                min(gate.budget, gate.share, gate.pooler_share) < math.inf and len(waiting) >= QUEUE
            )
        )


def _cost(gate: Gate, hold: Hold) -> float:
    return hold.seconds or gate.forecast.routes[hold.lane].cost  # It may not be appraised yet.


def _is_greedy(hold: Hold) -> bool:
    return hold.singled_out and hold.culprit is None


def _sure(gate: Gate, holds: list[Hold], span: float, now: float) -> float:
    """The demand of these arrivals that neither a burst nor chance explains."""
    costs = [_cost(gate, hold) for hold in holds]
    newer = sum(
        cost for hold, cost in zip(holds, costs, strict=True) if hold.asked > now - span / 2
    )
    steady = min(sum(costs), 3 * min(newer, sum(costs) - newer))
    return (steady - 2 * math.hypot(*costs)) / span


def _slowdown(gate: Gate, arrivals: list[Hold], ratios: dict[Lane, float]) -> float:
    """The median over the requests of all routes but the one that asks for the most."""
    asked = defaultdict[Lane, float](float)
    for hold in arrivals:
        asked[hold.lane] += gate.forecast.routes[hold.lane].cost
    others = asked.keys() - {max(asked, key=asked.__getitem__, default=None)}
    return median(ratios[h.lane] for h in arrivals if h.lane in others) if len(others) > 1 else 1.0
