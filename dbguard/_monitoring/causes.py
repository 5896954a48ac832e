"""Each cause that the reports about one database bear out, in words."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dbguard._admission.hold import FAR, LASTING, LATE
from dbguard._core.lateness import TURNS_PER_HOLD
from dbguard._jobs.job import LANE_PREFIX
from dbguard._monitoring import advice
from dbguard._monitoring.forecasts import QUEUE, SLOWED, SPAN
from dbguard._monitoring.report import Report, Subject, Work
from dbguard._monitoring.snapshot import Blocker, Diagnosis, Kind, Remedy
from dbguard._monitoring.words import counted, duration, listed

KEY_EXPLAINS, ROUTES_EXPLAIN = 1 / 4, 1 / 2
"""The least share of all demand that is put down to a blamed key, and to slow routes."""
WIDER = 1.5
"""A statement is named instead of a route if it explains this many times as much."""
MANY_KEYS = 8
"""A cached lane that loads this many keys at once is in an avalanche, and not just slow."""
STUCK, STUCK_IF_OWN = 0.3, 2.0
"""Seconds for which one transaction must block others before it is named as a lock's holder.

The app's own transactions get longer, since they may only be taking turns on a hot row.
"""
_ACTIVITIES: dict[str, tuple[Kind, str]] = {
    "sql": ("slow-sql", "runs slow SQL"),
    "idle": ("idle", "holds connections idle, outside SQL"),
    "leak": ("leak", "leaks connections"),
}


class Rank(enum.IntEnum):
    """Where two causes are true, the earlier one explains the later."""

    UNREACHABLE = enum.auto()
    READ_ONLY = enum.auto()
    LOCK = enum.auto()
    PASSED = enum.auto()
    SERVER_FULL = enum.auto()
    KEY = enum.auto()
    ROW = enum.auto()
    OTHER_PROGRAM = enum.auto()
    STATEMENT = enum.auto()
    ROUTE = enum.auto()
    STUCK = enum.auto()
    PROCESS = enum.auto()
    SERVER_SLOW = enum.auto()
    TRAFFIC = enum.auto()
    LAG = enum.auto()
    JOB = enum.auto()
    DEGRADED = enum.auto()
    CALM = enum.auto()


@dataclass(slots=True)
class Finding:
    rank: Rank
    diagnosis: Diagnosis
    share: float = 1.0
    least: float = 0.0
    """How much it explains, and how much it must."""
    lanes: list[str] | None = None
    """If the guard can contain it, the lanes whose own requests then still suffer."""
    passing: bool = False
    """The trouble seems to be over, so this may stand, but is no news."""

    @property
    def answer(self) -> tuple[Kind, str | None]:
        return self.diagnosis.kind, self.diagnosis.culprit


class Database:
    """What all workers know about one database."""

    def __init__(self, name: str, reports: Sequence[Report]) -> None:
        self._name, self._title, self._reports = name, f'Database "{name}"', reports
        self._views = views = [x for each in reports for x in each.views if x.engine == name]
        self._capacity = sum(view.capacity for view in views)
        self._demand = max(sum(view.demand for view in views), 1e-9)
        parts = defaultdict[Subject, list[Work]](list)
        for work in (work for view in views for work in view.works):
            parts[work.subject].append(work)
        self._works = sorted(map(_together, parts.values()), key=lambda work: -work.demand)
        self._seen = max(views, key=lambda view: (view.inside is not None, view.blocked_for))

    def findings(self, *, busy: bool) -> Iterator[Finding]:
        """`busy` says that a worker's event loop runs late, which its gate may not notice."""
        views, inside = self._views, self._seen.inside
        causes = [view.unreachable for view in views]
        causes += [] if any(view.fills_pooler for view in views) else [x.silent for x in views]
        if cause := next(filter(None, causes), None):
            found = Diagnosis("unreachable", cause, self._name)
            found.doing = "Protected routes give their stale copy or fallback."
            yield Finding(Rank.UNREACHABLE, found)
        if any(view.read_only for view in views):
            sentence = f"{self._title} has just refused a write, since it was read-only."
            found = Diagnosis("read-only", sentence, self._name)
            found.doing = "It replaces the connections, in case the address leads elsewhere by now."
            yield Finding(Rank.READ_ONLY, found)
        yield from self._lags()
        troubled = busy or any(view.recent or view.full for view in views)
        findings = [*self._blockers(troubled=troubled), *self._other_program()]
        if troubled:
            passing = not (busy or any(view.pressed or view.full for view in views))
            findings += [replace(x, passing=passing) for x in (*self._server(), *self._culprits())]
        for finding in findings:
            finding.diagnosis.doing = self._doing(finding)
            if inside and inside.hidden and finding.diagnosis.kind in ("lock", "saturated"):
                said = finding.diagnosis.advice or advice.ADVICE[finding.diagnosis.kind]
                finding.diagnosis.advice = f"{said} {inside.hidden}"
            yield finding

    def _lags(self) -> Iterator[Finding]:
        """Blame each worker's main writer. One that is being held back comes first."""
        lags = [view.lag for view in self._views if view.lag]
        for lag in [each for each in lags if each.waiting or each.writers] or lags:
            seconds = lag.seconds or 0
            behind = f'Replica "{self._name}" is {duration(seconds)} behind "{lag.primary}".'
            found = Diagnosis("lag", f"{behind} Another program is writing.", self._name)
            if lag.stuck:
                found.sentence = f"{behind} It replays nothing."
                found.advice = "Repair the replica."
            elif writers := lag.waiting or lag.writers:
                found.sentence = f"{behind} {_as_subject(writers[0])} writes the most."
                found.culprit, found.remedies = writers[0], self._remedies(writers[:1])
            if held := bool(lag.waiting) and not lag.stuck:
                found.doing = f"It holds back {listed(lag.waiting)} until the replica catches up."
                found.advice = "Write less at a time, or give the replica more capacity."
            contained = held and seconds < 2 * lag.max_lag
            yield Finding(Rank.LAG, found, 1 + held, lanes=lag.waiting if contained else None)

    def _remedies(self, lanes: list[str]) -> list[Remedy]:
        known = {lane: x for each in self._reports for lane, x in each.remedies.items()}
        return list({known[lane].command: known[lane] for lane in lanes if lane in known}.values())

    def _blockers(self, *, troubled: bool) -> Iterator[Finding]:
        """Blame a lock's holder, or a hot row if the app's own sessions take turns holding it."""
        seen, in_sql = self._seen, [x for x in self._works if x.doing.statement and x.longest]
        if not (seen.inside and seen.inside.blockers and in_sql):
            return
        blocker = seen.inside.blockers[0]
        share = blocker.own_waiting / max(1, seen.inside.own_active)
        sessions = {n: whose for view in self._views for n, whose in view.sessions.items()}
        lane, taken_at = sessions.get(blocker.session or 0, (None, None))
        if seen.blocked_for >= (STUCK_IF_OWN if lane else STUCK):
            urgent = blocker.own_waiting > 1 or any(each.critical.late for each in self._reports)
            # The server's answer may be seconds old, so some statement must still be waiting.
            in_sql = [work for work in in_sql if work.held and work.longest > LATE]
            if in_sql and (troubled or (urgent and blocker.longest_wait > LASTING)):
                found = _located(self._lock(blocker, lane), in_sql[0])
                yield Finding(Rank.LOCK, replace(found, taken_at=taken_at), share, 1 / 3)
        elif troubled and seen.takes_turns and not blocker.user:
            finding = self._hot(in_sql[0], "one row")
            yield replace(finding, rank=Rank.ROW, share=share, least=1 / 3)

    def _lock(self, blocker: Blocker, lane: str | None) -> Diagnosis:
        table = f" on {blocker.table}" if blocker.table else ""
        sentence = (
            f"A lock{table} has {counted(blocker.waiting, 'session')} waiting, for up to "
            f"{duration(blocker.longest_wait)}. {advice.holder(blocker, lane)}"
        )
        if migration := blocker.migration:
            sentence += (
                f" Session {migration.session} waits for it with "
                f"{migration.statement or 'a change to the table'}, and the rest wait behind that."
            )
        session = None if blocker.session is None else f"session {blocker.session}"
        found = Diagnosis("lock", sentence, lane or session or blocker.table or self._name)
        if blocker.session is None or blocker.transaction is None:
            where = " on the primary" * blocker.recovery
            return replace(found, advice=f"End the transaction that holds the lock{where}.")
        found.advice = (
            "Have its owner commit, or end the session, which rolls its transaction back."
        )
        return replace(found, remedies=[advice.remedy("cancel", str(blocker.session))])

    def _server(self) -> Iterator[Finding]:
        """Blame the server if it is full, or slow as a whole."""
        views, title = self._views, self._title
        pressed = [view for view in views if view.pressed]
        if any(view.full for view in views) or any(x.capacity < x.size for x in pressed):
            sentence = (
                f"{title} allows no more connections: the app has {self._capacity} of the "
                f"{sum(view.size for view in views)} that its pools may open."
            )
            yield Finding(Rank.SERVER_FULL, Diagnosis("saturated", sentence, self._name))
        slowdown = max(view.slowdown for view in views)
        if pressed and (slowdown >= SLOWED or any(x.delayed or x.stalled for x in views)):
            how = f"most routes take {slowdown:.1f} times as long as usual"
            how = how if slowdown >= SLOWED else "even quick statements are late"
            found = Diagnosis("saturated", f"{title} is slow as a whole: {how}.", self._name)
            yield Finding(Rank.SERVER_SLOW, found)

    def _other_program(self) -> Iterator[Finding]:
        """Blame another program if it outweighs the app, whose statements have become slow."""
        slow = [work for work in self._works if work.slow and work.doing.activity == "sql"]
        suffers = any(work.raised and work.held > 1 for work in slow) or any(
            x.delayed or x.slowdown > (SLOWED if x.recent else FAR) for x in self._views
        )
        if (inside := self._seen.inside) is None or not suffers:
            return
        # Long statements under the app's role that no worker can have sent are another program's.
        sent = sum(view.long_statements for view in self._views)
        others = inside.others_active + max(0, inside.own_slow - sent)
        named = [name for each in inside.programs if (name := each.application or each.user)]
        sentence = (
            f"{self._title} is loaded by {listed(named) or 'another program'}, which keeps "
            f"{counted(others, 'session')} busy."
        )
        found = Diagnosis("saturated", sentence, next(iter(named), self._name))
        yield Finding(Rank.OTHER_PROGRAM, found, others, max(QUEUE, sum(x.held for x in slow)))

    def _culprits(self) -> Iterator[Finding]:
        """Blame the caller, field, statement or route whose slow work asks for the most."""
        # In a busy process, a hold is long just from waiting for its turns on the loop.
        excused = TURNS_PER_HOLD * max(each.lag for each in self._reports)
        slow = [x for x in self._works if x.slow and (x.doing.blocks_loop or x.longest >= excused)]
        routes = [work for work in slow if work.subject.kind == "route"]
        for work in slow:
            finding = self._blame(work)
            finding.share, finding.least = work.demand / self._demand, KEY_EXPLAINS
            if work.subject.kind == "route":  # Several routes may have turned slow together.
                peers = [x for x in routes if x is work or (x.raised and work.raised)]
                together = sum(each.demand for each in peers) / self._demand
                finding.share = together * work.demand / max(peers[0].demand, 1e-9)
                finding.least = ROUTES_EXPLAIN
            yield finding
        if routes and (statement := routes[0].doing.statement):
            whole = _together(alike := [x for x in routes if x.doing.statement == statement])
            if len(alike) > 1 and whole.demand > ROUTES_EXPLAIN * self._demand:
                finding = self._slow(whole, f"One statement of {listed(whole.lanes)}", statement)
                share = whole.demand / routes[0].demand
                yield replace(finding, rank=Rank.STATEMENT, share=share, least=WIDER)
        if any(view.pressed for view in self._views):
            yield Finding(Rank.TRAFFIC, self._traffic())

    def _blame(self, work: Work) -> Finding:
        kind, name = work.subject
        if kind == "field":
            return self._hot(work, "one URL, or one value of a field")
        if kind == "caller":
            sentence = f"Caller {name} {self._holds(work)}. It uses {listed(work.lanes)}."
            found = _located(Diagnosis("caller", sentence, name), work)
            found.remedies = [advice.remedy("degrade-caller", name)]
            return Finding(Rank.KEY, found, lanes=[])
        finding = self._slow(work, _as_subject(name), name)
        found, keys = finding.diagnosis, sum(each.loading.get(name, 0) for each in self._reports)
        if job := next((each.jobs[name] for each in self._reports if name in each.jobs), None):
            found.kind = "job"
            found.sentence = f"{_as_subject(name)} {self._holds(work)}: {_has_taken(*job)}."
        elif keys >= MANY_KEYS and found.kind != "leak":
            found.kind = "avalanche"
            found.sentence = (
                f"{name} has {keys} or more cache keys to load at once. It {self._holds(work)}."
            )
        return finding

    def _slow(self, work: Work, subject: str, culprit: str) -> Finding:
        kind, does = _ACTIVITIES[work.doing.activity]
        does = "is slow" if culprit == work.doing.statement else does
        if subject == "background":
            workers = [
                each.worker
                for each in self._reports
                if any(x.subject == work.subject for view in each.views for x in view.works)
            ]
            subject = f"Background work in {listed(sorted(workers))}"
        found = _located(
            Diagnosis(kind, f"{subject} {does}. It {self._holds(work)}.", culprit), work
        )
        found.remedies = self._remedies(work.lanes)
        return Finding(Rank.ROUTE, found, lanes=None if kind == "leak" else work.lanes)

    def _hot(self, work: Work, spot: str) -> Finding:
        lane = work.lanes[0]
        sentence = f"Requests to {lane} queue for {spot}, which {self._holds(work)}."
        return Finding(Rank.KEY, _located(Diagnosis("hot-spot", sentence, lane), work), lanes=[])

    def _traffic(self) -> Diagnosis:
        sentence = f'Requests are being refused, but nothing is slow in "{self._name}" now.'
        if self._works and self._demand > self._capacity / 2:
            top = self._works[0]
            sentence = (
                f"{self._title} gets more work than the pool can do, and no part of it is to "
                f"blame. The largest is {listed(top.lanes)}, which {self._holds(top)}."
            )
        return Diagnosis("traffic", sentence, self._name)

    def _holds(self, work: Work) -> str:
        holds = f"holds {work.held} of {counted(self._capacity, 'connection')}"
        if work.held:
            holds += f", for up to {duration(work.longest)} each"
        return holds + ", and asks for more" * (work.demand > work.held + 2)

    def _doing(self, finding: Finding) -> str:
        said = []
        if finding.lanes is not None and any(view.waiting for view in self._views):
            said.append("It makes that work take turns, and lets other requests go first.")
        if reserve := sum(view.reserve for view in self._views):
            said.append(f"It keeps {counted(reserve, 'connection')} for critical routes.")
        if waiting := sum(view.waiting for view in self._views):
            said.append(f"It has {counted(waiting, 'request')} waiting.")
        if count := sum(sum(each.turned_away.values()) for each in self._reports):
            rate = counted(max(1, count / SPAN), "request")
            said.append(f"It gives {rate} a second a stale copy, a fallback or 503.")
        return " ".join(said)


def of_job(lane: str, took: float, every: float, remedies: Mapping[str, Remedy]) -> Finding:
    sentence = f"{_as_subject(lane)} is overrunning: {_has_taken(took, every)}."
    found = Diagnosis("job", sentence, lane, remedies=[remedies[lane]] if lane in remedies else [])
    return Finding(Rank.JOB, found)


def _together(works: list[Work]) -> Work:
    return replace(
        max(works, key=lambda work: (work.slow, work.demand)),
        lanes=sorted({lane for work in works for lane in work.lanes}),
        demand=sum(work.demand for work in works),
        held=sum(work.held for work in works),
        longest=max(work.longest for work in works),
    )


def _located(diagnosis: Diagnosis, work: Work) -> Diagnosis:
    doing = work.doing
    return replace(diagnosis, statement=doing.statement, line=doing.line, taken_at=doing.taken_at)


def _as_subject(lane: str) -> str:
    """Write a lane's name at the start of a sentence."""
    return lane[0].upper() + lane[1:] if lane.startswith(LANE_PREFIX) else lane


def _has_taken(took: float, every: float | None) -> str:
    period = "" if every is None else f", with a period of {duration(every)}"
    return f"a run has taken {duration(took)}{period}"
