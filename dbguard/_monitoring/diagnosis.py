"""Finds the cause of an overload in the evidence of all workers."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from dbguard._admission.backlog import LASTING
from dbguard._admission.classifier import CROWD
from dbguard._admission.messages import silence
from dbguard._core.lag import TURNS_PER_HOLD
from dbguard._core.policy import SLOW
from dbguard._monitoring import advice
from dbguard._monitoring.evidence import (
    DOUBTFUL,
    LONGEST,
    MOST,
    SINGLED_OUT,
    EngineEvidence,
    Evidence,
    Use,
    Work,
)
from dbguard._monitoring.snapshot import Blocker, Diagnosis, Kind
from dbguard._monitoring.words import counted, duration, listed

K = TypeVar("K", bound=Hashable)

MANY_KEYS = 8
SHORTEST_QUEUE = 5
"""Fewer waiters come and go in a pool that is merely well used."""
LATE = 0.25
"""Seconds of delay that are trouble in themselves, in a ping or over a request's steps."""
STUCK, STUCK_IF_OWN = 0.3, 2.0
"""Seconds for which one transaction must block others to be the cause, and not just their turn."""
WIDER = 1.25
"""A statement is named instead of a lane if it explains this many times as much."""
UNSLOWED = 4.0
"""Other programs must outweigh the app by this factor, unless the whole server has slowed."""


@dataclass(slots=True)
class Finding:
    diagnosis: Diagnosis
    strength: float = 0.0
    """0 if this is only what is left when nothing else explains the trouble."""


def diagnose(evidence: Sequence[Evidence]) -> Finding | None:
    """None if there is no overload."""
    names = {engine.name: None for each in evidence for engine in each.engines}
    found = [finding for name in names if (finding := _Database(name, evidence).diagnose())]
    lag, worker = max((each.lag, each.worker) for each in evidence)
    found += [_busy(worker, lag)] * (TURNS_PER_HOLD * lag > LATE)
    for lane, (running_for, every) in (job for each in evidence for job in each.jobs.items()):
        if every is not None and running_for > every:
            sentence = f"J{lane[1:]} is overrunning: {_has_run(running_for, every)}."
            found.append(Finding(advice.given(Diagnosis("job", sentence, lane), [lane])))
    return max(found, key=lambda finding: finding.strength, default=None)


def calm(evidence: Sequence[Evidence]) -> Diagnosis:
    lanes = [item for each in evidence for engine in each.engines for item in engine.lanes.items()]
    names = sorted({name for name, lane in lanes if lane.waiting})
    waiting, found = sum(lane.waiting for _, lane in lanes), Diagnosis(workers=len(evidence))
    if waiting >= SHORTEST_QUEUE:
        found.sentence += (
            f" {waiting} requests of {listed(names)} wait, in a queue that is not growing."
        )
    return found


class _Database:
    def __init__(self, name: str, evidence: Sequence[Evidence]) -> None:
        self._name, self._title = name, f'Database "{name}"'
        self._parts = [(each, x) for each in evidence for x in each.engines if x.name == name]
        self._engines = engines = [engine for _, engine in self._parts]
        self._uses = [use for engine in engines for use in engine.uses]
        self._slow = [use for use in self._uses if use.weight]
        self._inside = next((engine.inside for engine in engines if engine.inside), None)
        self._capacity = sum(engine.capacity for engine in engines)
        piling = sum(engine.piling for engine in engines) >= SHORTEST_QUEUE
        self._pressed = piling or any(engine.refusing for engine in engines)
        self._proved = any(use.proved for use in self._slow)
        self._in_sql = _held(use for use in self._slow if use.work.activity == "sql")
        unnamed = max(0, max(e.unclaimed for e in engines) - sum(e.sent for e in engines))
        self._others = max(engine.others for engine in engines) + unnamed
        """The sessions that other programs keep busy."""
        self._slowed = self._victims()
        self._slow = [
            replace(use, weight=use.weight * DOUBTFUL) if use.work.lane in self._slowed else use
            for use in self._slow
        ]

    def diagnose(self) -> Finding | None:
        if (diagnosis := self._unreachable()) is not None:
            return self._finding(diagnosis, 1e9)
        blocker = self._blocker()
        if not (
            self._pressed
            or any(e.recovering or e.full or e.ping > LATE or _leaks(e) for e in self._engines)
            or self._slowed
            or (self._others > CROWD and any(engine.delayed for engine in self._engines))
            or self._is_over_budget()
            or (blocker and self._holds_up(blocker))
        ):
            return None
        strength = _weight(self._slow) + 0.1
        if (diagnosis := (blocker and self._lock(blocker)) or self._saturated()) is not None:
            return self._finding(diagnosis, strength)
        # One long report is not to blame for a pool that quick work has filled.
        slow = sum(use.held + use.wanted for use in self._slow)
        if slow > _held(self._uses) / 3:
            return self._finding(self._blame(), strength)
        lag, worker = max((engine.lag, each.worker) for each, engine in self._parts)
        if self._pressed and TURNS_PER_HOLD * lag > SLOW / 2:
            return _busy(worker, lag)
        return self._finding(self._traffic(), 0)

    def _victims(self) -> set[str]:
        """The lanes that long statements have slowed down, if there are many of those."""
        slowed = {lane for engine in self._engines for lane in engine.slowed}
        slowed -= {use.work.lane for use in self._slow if use.longest > LONGEST}
        long = (x for x in self._slow if x.work.activity == "sql" and x.work.lane not in slowed)
        return slowed if _held(long) + self._others > CROWD else set()

    def _is_over_budget(self) -> bool:
        """A task worker's queue is in its broker, so no gate sees it grow."""
        budget = max((e.budget for e in self._engines if e.budget is not None), default=None)
        tasks = [item for e in self._engines for item in e.lanes.items() if item[1].background]
        names = {name for name, _ in tasks}
        held = _held(x for x in self._slow if x.work.activity == "sql" and x.work.lane in names)
        wanted = held + sum(lane.waiting for _, lane in tasks)
        return budget is not None and bool(held) and wanted >= budget + SHORTEST_QUEUE

    def _finding(self, diagnosis: Diagnosis, strength: float) -> Finding:
        return Finding(replace(diagnosis, doing=advice.doing(diagnosis, self._parts)), strength)

    def _unreachable(self) -> Diagnosis | None:
        engines = self._engines
        # Slow work can silence a pooler, or make one worker's new connection very slow.
        explained = self._proved and any(e.pooled or not e.silent_for for e in engines)
        silent = any(engine.silent for engine in engines) and not explained
        causes = [engine.unreachable for engine in engines if engine.unreachable]
        causes += [silence(self._name)] * silent
        if any(engine.lost and not engine.full for engine in engines) and not self._proved:
            causes.append(f"{self._title} is dropping connections, or refusing new ones.")
        return advice.given(Diagnosis("unreachable", causes[0], self._name)) if causes else None

    def _blocker(self) -> Blocker | None:
        """One for which many of the app's slow statements wait."""
        if (inside := self._inside) is None:
            return None
        found = max(inside.blockers, key=lambda each: each.own_waiting, default=None)
        explains = found and found.own_waiting > min(self._in_sql, inside.own_active) / 3
        return found if explains else None

    def _holds_up(self, blocker: Blocker) -> bool:
        """Whether its queue is trouble in itself."""
        critical = {name for each, _ in self._parts for name in each.critical}
        urgent = any(use.work.lane in critical and use.work.statement for use in self._slow)
        return blocker.longest_wait > LASTING and (urgent or blocker.own_waiting > 1)

    def _lock(self, blocker: Blocker) -> Diagnosis | None:
        sessions = {n: work for e in self._engines for n, work in e.sessions.items()}
        own = sessions.get(blocker.session or 0)
        waiting = [use for use in self._slow if use.work.activity == "sql"]
        seen_for = max(engine.blocking.get(blocker.session or 0, 0) for engine in self._engines)
        if seen_for < (STUCK_IF_OWN if own else STUCK):
            lane, uses = _heaviest(waiting, lambda work: work.lane)
            if not (own and uses) or any(use.work.caller for use in uses):
                return None
            return self._hot("row", lane, uses)
        table = f" on {blocker.table}" if blocker.table else ""
        sentence = (
            f"A lock{table} has {counted(blocker.waiting, 'session')} waiting, for up to "
            f"{duration(blocker.longest_wait)}. {advice.holder(blocker, own and own.lane)}"
        )
        session = None if blocker.session is None else f"session {blocker.session}"
        culprit = own.lane if own else session or blocker.table or self._name
        diagnosis = _with_lines(Diagnosis("lock", sentence, culprit), waiting)
        diagnosis.taken_at = own and own.taken_at
        return advice.for_lock(diagnosis, blocker, self._inside.hidden if self._inside else "")

    def _saturated(self) -> Diagnosis | None:
        engines, inside = self._engines, self._inside
        if any(e.full or (self._pressed and e.capacity < e.size) for e in engines):
            sentence = (
                f"{self._title} allows no more connections: the app has {self._capacity} of the "
                f"{sum(engine.size for engine in engines)} that its pools may open."
            )
            return advice.given(Diagnosis("saturated", sentence, self._name))
        others, ping = self._others, max(engine.ping for engine in engines)
        slowed, own = any(e.slowed or e.delayed for e in engines), _weight(self._slow)
        outweighs = others * SINGLED_OUT > (own if slowed else UNSLOWED * own or math.inf)
        if others > CROWD / 2 and outweighs:
            programs = [x.application or x.user for x in inside.programs] if inside else []
            named = list(filter(None, programs))
            sentence = (
                f"{self._title} is loaded by {listed(named) or 'another program'}, which keeps "
                f"{counted(others, 'session')} busy. The app's own statements only suffer from it."
            )
            return advice.given(Diagnosis("saturated", sentence, next(iter(named), self._name)))
        silent_for = min(engine.silent_for for engine in engines)
        if silent_for and not (self._proved or inside):
            sentence = f"{self._title} has answered nothing for {duration(silent_for)}."
            return Diagnosis("saturated", f"{sentence} The reason is not known yet.", self._name)
        if ping > SLOW and not self._proved and all(u.longest < 3 * ping for u in self._slow):
            sentence = (
                f"{self._title} is slow as a whole: a trivial statement takes {duration(ping)}."
            )
            return advice.given(Diagnosis("saturated", sentence, self._name))
        return None

    def _blame(self) -> Diagnosis:
        """The narrowest thing that explains most of the slow work."""
        lane, uses = _heaviest(self._slow, lambda work: work.lane)
        shared, alike = _heaviest(self._slow, _place)
        several = _weight(alike) > WIDER * _weight(uses)
        whole = _weight(alike if several else uses)
        caller, own = _heaviest(self._slow, lambda work: work.caller)
        if _weight(own) > MOST * whole:
            sentence = f"Caller {caller} {self._holds(own)}, in {listed(_lanes(own))}."
            return self._about("caller", sentence, caller, own)
        spot, hot = _heaviest(self._slow, lambda work: work.spot)
        if _weight(hot) > MOST * whole:
            return self._hot(str(spot), _heaviest(hot, lambda work: work.lane)[0], hot)
        uses = alike if several else uses
        activity, uses = _heaviest(uses, lambda work: work.activity)
        holds, subject = self._holds(uses), self._subject(lane)
        jobs = {name: job for each, _ in self._parts for name, job in each.jobs.items()}
        keys = sum(e.lanes[lane].keys for e in self._engines if lane in e.lanes)
        if several:
            subject = (
                f"One {'statement' if activity == 'sql' else 'line'} of {listed(_lanes(uses))}"
            )
        elif lane in jobs:
            sentence = f"{subject} {holds}, and {_has_run(*jobs[lane])}."
            return self._about("job", sentence, lane, uses)
        elif keys >= MANY_KEYS and activity != "leak":
            sentence = f"{subject} has {keys} or more cache keys to load at once. It {holds}."
            return self._about("avalanche", sentence, lane, uses)
        kind, does = _ACTIVITIES[activity]
        does = "is slow" if several and activity == "sql" else does
        return self._about(
            kind, f"{subject} {does}. It {holds}.", shared if several else lane, uses
        )

    def _hot(self, spot: str, lane: str, uses: list[Use]) -> Diagnosis:
        sentence = f"Requests to {lane} queue for one {spot}, which {self._holds(uses)}."
        return self._about("hot-spot", sentence, lane, uses)

    def _traffic(self) -> Diagnosis:
        lanes = {name: x for engine in self._engines for name, x in engine.lanes.items()}
        uses = [replace(use, weight=use.held) for use in self._uses]
        if not self._pressed or not uses:
            open_ = sorted(name for name, lane in lanes.items() if lane.open)
            state = f"The breaker of {listed(open_)} is open" if open_ else "Work has had to wait"
            sentence = (
                f"{state}, but nothing is slow in {self._title[0].lower()}{self._title[1:]} now."
            )
            return Diagnosis("traffic", sentence, self._name)
        lane, own = _heaviest(uses, lambda work: work.lane)
        sentence = f"{self._subject(lane)} has more quick work than it has connections for."
        return advice.given(Diagnosis("traffic", f"{sentence} It {self._holds(own)}.", lane))

    def _about(self, kind: Kind, sentence: str, culprit: str | None, uses: list[Use]) -> Diagnosis:
        critical = {name for each, _ in self._parts for name in each.critical}
        named = {name for each, _ in self._parts for name in each.named}
        diagnosis = _with_lines(Diagnosis(kind, sentence, culprit), uses)
        return advice.given(diagnosis, _lanes(uses), critical, named)

    def _subject(self, lane: str) -> str:
        if lane != "background":
            return f"J{lane[1:]}" if lane.startswith("job ") else lane
        workers = [
            each.worker
            for each, engine in self._parts
            if any(use.weight and use.work.lane == lane for use in engine.uses)
        ]
        return f"Background work in {listed(sorted(workers))}" if workers else "Background work"

    def _holds(self, uses: list[Use]) -> str:
        return (
            f"holds {max(1, round(_held(uses)))} of {counted(self._capacity, 'connection')}, "
            f"for up to {duration(max(use.longest for use in uses))} each"
        )


_ACTIVITIES: dict[str, tuple[Kind, str]] = {
    "sql": ("slow-sql", "runs slow SQL"),
    "idle": ("idle", "holds connections idle, outside SQL"),
    "leak": ("leak", "leaks connections"),
}


def _busy(worker: str, lag: float) -> Finding:
    sentence = (
        f"The app's own process is the bottleneck, not the database: in {worker}, each step of a "
        f"request waits {duration(lag)} for its turn."
    )
    return Finding(
        advice.given(Diagnosis("busy-process", sentence, worker.partition("@")[0])), 0.01
    )


def _leaks(engine: EngineEvidence) -> bool:
    leaked = _held(use for use in engine.uses if use.work.activity == "leak")
    return leaked > (engine.capacity - engine.reserve) / 2


def _place(work: Work) -> str | None:
    return work.statement if work.activity == "sql" else work.taken_at


def _heaviest(uses: list[Use], key: Callable[[Work], K | None]) -> tuple[K, list[Use]]:
    """The value of `key` whose uses weigh most, and those. Without any, None and none."""
    groups = defaultdict(list)
    for use in uses:
        if (value := key(use.work)) is not None:
            groups[value].append(use)
    return max(groups.items(), key=lambda group: _weight(group[1]), default=(None, []))  # type: ignore[return-value]


def _with_lines(diagnosis: Diagnosis, uses: list[Use]) -> Diagnosis:
    diagnosis.statement, sending = _heaviest(uses, lambda work: work.statement)
    diagnosis.line = _heaviest(sending, lambda work: work.line)[0]
    diagnosis.taken_at = _heaviest(sending or uses, lambda work: work.taken_at)[0]
    return diagnosis


def _lanes(uses: list[Use]) -> list[str]:
    return sorted({use.work.lane for use in uses})


def _weight(uses: Iterable[Use]) -> float:
    return sum(use.weight for use in uses)


def _held(uses: Iterable[Use]) -> float:
    return sum(use.held for use in uses)


def _has_run(running_for: float, every: float | None) -> str:
    period = "" if every is None else f", with a period of {duration(every)}"
    return f"it has run for {duration(running_for)}{period}"
