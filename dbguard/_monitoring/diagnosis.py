"""Finds the cause of an overload in the evidence of all workers."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from dbguard._admission.hold import LASTING
from dbguard._core.lag import TURNS_PER_HOLD
from dbguard._core.policy import SLOW
from dbguard._jobs.job import LANE_PREFIX
from dbguard._monitoring import advice
from dbguard._monitoring.advice import with_advice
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
from dbguard._monitoring.snapshot import Blocker, Diagnosis, Kind, Remedy
from dbguard._monitoring.words import counted, duration, listed, silence

K = TypeVar("K", bound=Hashable)

CROWD = 2
"""More long statements than this at once may be what slows a server down."""
MANY_KEYS = 8
"""A cached lane that loads this many keys at once is in an avalanche, and not just slow."""
SHORTEST_QUEUE = 5
"""The fewest waiters that count as a queue. Shorter ones come and go in any well-used pool."""
LATE = 0.25
"""Seconds of delay that are trouble in themselves, in a ping or over a request's steps."""
STUCK, STUCK_IF_OWN = 0.3, 2.0
"""Seconds for which one transaction must block others before it is named as a lock's holder.

The app's own transactions get longer, since they may only be taking turns on a hot row.
"""
WIDER = 1.25
"""A statement is named instead of a lane if it explains this many times as much."""
UNSLOWED = 4.0
"""Other programs must outweigh the app by this factor, unless the whole server has slowed."""
EXPLAINS = 1 / 3
"""The least share of the connections that slow work, or a lock's queue, must have to be blamed."""

# The strength of a finding is usually the weight of the slow work behind it, plus `_FOUND`.
_UNREACHABLE, _FOUND, _BUSY_PROCESS = 1e9, 0.1, 0.01


@dataclass(slots=True)
class Finding:
    diagnosis: Diagnosis
    strength: float = 0.0
    """The strongest finding wins. One with 0 is only what is left when nothing else explains."""


def diagnose(evidence: Sequence[Evidence]) -> Finding | None:
    """Return the likeliest cause, or None if there is no overload."""
    names = {engine.name: None for each in evidence for engine in each.engines}
    found = [finding for name in names if (finding := _Database(name, evidence).diagnose())]
    lag, worker = max((each.lag, each.worker) for each in evidence)
    if TURNS_PER_HOLD * lag > LATE:
        found.append(_busy(worker, lag))
    for lane, (running_for, every) in (job for each in evidence for job in each.jobs.items()):
        if every is not None and running_for > every:
            sentence = f"{_as_subject(lane)} is overrunning: {_has_run(running_for, every)}."
            remedies = _remedies(evidence, [lane])
            found.append(Finding(with_advice(Diagnosis("job", sentence, lane), remedies)))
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
    """What all workers know about one database. `diagnose` tries the causes in order."""

    def __init__(self, name: str, evidence: Sequence[Evidence]) -> None:
        self._name, self._title = name, f'Database "{name}"'
        self._parts = [(each, x) for each in evidence for x in each.engines if x.name == name]
        self._engines = engines = [engine for _, engine in self._parts]
        self._workers = [each for each, _ in self._parts]
        self._uses = [use for engine in engines for use in engine.uses]
        self._slow = [use for use in self._uses if use.weight]
        self._inside = next((engine.inside for engine in engines if engine.inside), None)
        self._capacity = sum(engine.capacity for engine in engines)
        piling = sum(engine.piling for engine in engines) >= SHORTEST_QUEUE
        self._pressed = piling or any(engine.refusing for engine in engines)
        """Work is being refused, or piles up."""
        self._proved = any(use.proved for use in self._slow)
        self._in_sql = _held(use for use in self._slow if use.work.activity == "sql")
        # Long statements under the app's role that no worker has sent are another program's.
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
            return self._finding(diagnosis, _UNREACHABLE)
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
        strength = _weight(self._slow) + _FOUND
        if (diagnosis := (blocker and self._lock(blocker)) or self._saturated()) is not None:
            return self._finding(diagnosis, strength)
        # One long report is not to blame for a pool that quick work has filled.
        slow = sum(use.held + use.wanted for use in self._slow)
        if slow > EXPLAINS * _held(self._uses):
            return self._finding(self._blame(), strength)
        lag, worker = max((engine.lag, each.worker) for each, engine in self._parts)
        if self._pressed and TURNS_PER_HOLD * lag > SLOW / 2:
            return _busy(worker, lag)
        return self._finding(self._traffic(), 0)

    def _victims(self) -> set[str]:
        """Return the lanes that have slowed down, if enough long statements run to explain it."""
        slowed = {lane for engine in self._engines for lane in engine.slowed}
        slowed -= {use.work.lane for use in self._slow if use.longest > LONGEST}
        long = (x for x in self._slow if x.work.activity == "sql" and x.work.lane not in slowed)
        return slowed if _held(long) + self._others > CROWD else set()

    def _is_over_budget(self) -> bool:
        """Whether background work wants far more connections than the budget allows.

        A task worker's queue is in its broker, so no gate would see that queue grow.
        """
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
        causes = [engine.unreachable for engine in engines if engine.unreachable]
        if any(engine.silent for engine in engines) and not explained:
            causes.append(silence(self._name))
        if any(engine.lost and not engine.full for engine in engines) and not self._proved:
            causes.append(f"{self._title} is dropping connections, or refusing new ones.")
        return with_advice(Diagnosis("unreachable", causes[0], self._name)) if causes else None

    def _blocker(self) -> Blocker | None:
        """Return the session for which many of the app's slow statements wait, if there is one."""
        if (inside := self._inside) is None:
            return None
        found = max(inside.blockers, key=lambda each: each.own_waiting, default=None)
        explains = found and found.own_waiting > EXPLAINS * min(self._in_sql, inside.own_active)
        return found if explains else None

    def _holds_up(self, blocker: Blocker) -> bool:
        """Whether the queue behind `blocker` is trouble even though the pool still has room."""
        critical = _critical(self._workers)
        urgent = any(use.work.lane in critical and use.work.statement for use in self._slow)
        return blocker.longest_wait > LASTING and (urgent or blocker.own_waiting > 1)

    def _lock(self, blocker: Blocker) -> Diagnosis | None:
        """Blame the lock's holder, or a hot row if the app's own sessions take turns holding it."""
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
        """Blame the server if it is full, loaded by another program, silent, or slow as a whole."""
        engines, inside = self._engines, self._inside
        if any(e.full or (self._pressed and e.capacity < e.size) for e in engines):
            sentence = (
                f"{self._title} allows no more connections: the app has {self._capacity} of the "
                f"{sum(engine.size for engine in engines)} that its pools may open."
            )
            return with_advice(Diagnosis("saturated", sentence, self._name))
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
            return with_advice(Diagnosis("saturated", sentence, next(iter(named), self._name)))
        silent_for = min(engine.silent_for for engine in engines)
        if silent_for and not (self._proved or inside):
            sentence = f"{self._title} has answered nothing for {duration(silent_for)}."
            return Diagnosis("saturated", f"{sentence} The reason is not known yet.", self._name)
        if ping > SLOW and not self._proved and all(u.longest < 3 * ping for u in self._slow):
            sentence = (
                f"{self._title} is slow as a whole: a trivial statement takes {duration(ping)}."
            )
            return with_advice(Diagnosis("saturated", sentence, self._name))
        return None

    def _blame(self) -> Diagnosis:
        """Blame the narrowest thing that explains most slow work: caller, spot, line or lane."""
        lane, uses = _heaviest(self._slow, lambda work: work.lane)
        shared, alike = _heaviest(self._slow, _place)
        several = _weight(alike) > WIDER * _weight(uses)
        whole = _weight(alike if several else uses)
        caller, own = _heaviest(self._slow, lambda work: work.caller)
        if _weight(own) > MOST * whole:
            sentence = f"Caller {caller} {self._holds(own)}, in {listed(_lanes(own))}."
            diagnosis = _with_lines(Diagnosis("caller", sentence, caller), own)
            return with_advice(diagnosis, [advice.remedy("degrade-caller", caller)])
        spot, hot = _heaviest(self._slow, lambda work: work.spot)
        if _weight(hot) > MOST * whole:
            return self._hot(str(spot), _heaviest(hot, lambda work: work.lane)[0], hot)
        uses = alike if several else uses
        activity, uses = _heaviest(uses, lambda work: work.activity)
        holds, subject = self._holds(uses), self._subject(lane)
        jobs = {name: job for each in self._workers for name, job in each.jobs.items()}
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
            sentence = f'{state}, but nothing is slow in database "{self._name}" now.'
            return Diagnosis("traffic", sentence, self._name)
        lane, own = _heaviest(uses, lambda work: work.lane)
        sentence = f"{self._subject(lane)} has more quick work than it has connections for."
        return with_advice(Diagnosis("traffic", f"{sentence} It {self._holds(own)}.", lane))

    def _about(self, kind: Kind, sentence: str, culprit: str | None, uses: list[Use]) -> Diagnosis:
        diagnosis = _with_lines(Diagnosis(kind, sentence, culprit), uses)
        return with_advice(diagnosis, _remedies(self._workers, _lanes(uses)))

    def _subject(self, lane: str) -> str:
        if lane != "background":
            return _as_subject(lane)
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
    diagnosis = Diagnosis("busy-process", sentence, worker.partition("@")[0])
    return Finding(with_advice(diagnosis), _BUSY_PROCESS)


def _critical(evidence: Sequence[Evidence]) -> set[str]:
    return {name for each in evidence for name in each.critical}


def _remedies(evidence: Sequence[Evidence], lanes: list[str]) -> list[Remedy]:
    """Return the controls that would stop `lanes`, but none for what any worker calls critical."""
    known = {lane: remedy for each in evidence for lane, remedy in each.remedies.items()}
    critical = _critical(evidence)
    return [known[x] for x in lanes if x in known and known[x].target not in critical]


def _as_subject(lane: str) -> str:
    """Write a lane's name at the start of a sentence."""
    return lane[0].upper() + lane[1:] if lane.startswith(LANE_PREFIX) else lane


def _leaks(engine: EngineEvidence) -> bool:
    """Whether over half of the shared connections have leaked."""
    leaked = _held(use for use in engine.uses if use.work.activity == "leak")
    return leaked > (engine.capacity - engine.reserve) / 2


def _place(work: Work) -> str | None:
    return work.statement if work.activity == "sql" else work.taken_at


def _heaviest(uses: list[Use], key: Callable[[Work], K | None]) -> tuple[K, list[Use]]:
    """Group `uses` by `key`, and return the heaviest group's key and uses, or `(None, [])`."""
    groups = defaultdict(list)
    for use in uses:
        if (value := key(use.work)) is not None:
            groups[value].append(use)
    return max(groups.items(), key=lambda group: _weight(group[1]), default=(None, []))  # type: ignore[return-value]


def _with_lines(diagnosis: Diagnosis, uses: list[Use]) -> Diagnosis:
    """Fill in the statement and the lines of code that weigh most in `uses`."""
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
