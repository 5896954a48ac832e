"""Reads the diagnosis of a generated case in simulated time, and says whether it is true."""

from collections import Counter

from benchmarks.generator import FAULT_AT, ORDERS
from dbguard._monitoring.blockers import Blockers
from dbguard._monitoring.diagnosis import Setting, diagnose
from dbguard._monitoring.forecasts import Forecasts
from dbguard._monitoring.harm import Harm
from dbguard._monitoring.report import Doing, Report
from dbguard._monitoring.snapshot import Blocker, Inside
from tests.admission.simulation import Guarded

READ_EVERY, LOOK_EVERY = 0.25, 0.5
NAMED_WITHIN = 2.0


class Enforced(Guarded):
    """Takes readings until `until`. The server's list of sessions is modelled too."""

    mode = "enforce"

    def __init__(self, case, until):
        super().__init__(case)
        self.readings, self.counts, self.until = [], Counter(), until
        self._forecasts = Forecasts(self._doing, lambda hold: hold.caller)
        self._blockers, self._harm = Blockers(), Harm({})
        self._verdict = self._inside = None
        self.at(READ_EVERY, self._read)
        self.at(LOOK_EVERY * 0.9, self._look)

    def play(self):
        self.case.ends = self.until + 0.01
        self.run()
        return self

    def _doing(self, hold, _):
        return Doing("sql", f"SELECT {hold.lane.spec.name}") if hold.executing else Doing("idle")

    def _read(self):
        self.at(self.now + READ_EVERY, self._read)
        self._harm.count_holds(self.gate, self._forecasts.subject, self.now)
        refusing = self._harm.is_refusing(self.gate, self.now)
        load = self._forecasts.read(self.gate, self.now, {}, refusing=refusing)
        self._blockers.follow(self._inside, load, 0, self.now)
        self.counts += self._harm.take()
        report = Report("worker", [load], self._verdict)
        found, self._verdict = diagnose([report], Setting(self.mode), self.now)
        self.readings.append((self.now, found))

    def _look(self):
        self.at(self.now + LOOK_EVERY, self._look)
        active = [hold for hold in self.gate.running if hold.executing]
        queues = [(rows[0].owner, list(rows)[1:]) for rows in self._rows.values() if len(rows) > 1]
        for lock in self.case.locks:
            if lock.start <= self.now < lock.end:
                stuck = [h for h in active if h.request.route in lock.routes]
                queues.append((-1, [hold for hold in stuck if hold.started >= lock.start]))
        blockers = [
            Blocker(n, "", "", "", 1, "t", None, len(stuck), waited, True, len(stuck), f"{n}")
            for n, stuck in sorted(queues, key=lambda queue: -len(queue[1]))
            if stuck and (waited := self.now - min(hold.started for hold in stuck))
        ]
        overdue = any(self.now - hold.started > 0.1 for hold in active)
        self._inside = Inside(blockers, len(active), 0, [], "") if overdue else None


class Observed(Enforced):
    """The gate only looks on, and the pool serves requests in the order of their arrival."""

    mode = "observe"

    def __init__(self, case, until):
        super().__init__(case, until)
        self.gate.observing = True
        self._free, self._queue = sum(case.pool), {}

    def arrive(self, attempt):
        if not self.gate.take(attempt):
            self.gate.ask(attempt, self.now)
        self._queue[attempt] = None
        self._serve()

    def abandon(self, _):
        """Nothing listens for clients in this mode."""

    def release(self, attempt):
        self.gate.release(attempt, self.now)
        self._free += 1
        self._serve()

    def _serve(self):
        if self._free and self._queue:
            self._free -= 1
            del self._queue[attempt := next(iter(self._queue))]
            self.gate.connected(attempt, self.now)
            self.begin(attempt)


def true_causes(case):
    """The answers that are true of a case with one fault. A culprit of None stands for any."""
    guilty = [each for each in case.requests if not each.innocent]
    routes = {each.route for each in guilty}
    if case.name in ("heavy-tenant", "flood", "heavy-sql", "order-bot"):
        return {("caller", guilty[0].caller)}
    if case.name in ("hot-url", "hot-row"):
        return {("hot-spot", ORDERS)}
    if case.name in ("slow-calls", "idle-route"):
        return {("idle", route) for route in routes}
    return {
        "brownout": {("saturated", None)},
        "lock-queue": {("lock", None)},
        "retry-storm": {("lock", None), ("traffic", None), ("calm", None)},  # Its lock has ended.
    }.get(case.name) or {("slow-sql", route) for route in routes}


def judge(case, kind, culprit):
    """`right`, `victim` if an innocent route or caller is named, and otherwise `missed`.

    A culprit that is a route is given by its number.
    """
    causes = true_causes(case)
    if (kind, culprit) in causes or (kind, None) in causes:
        return "right"
    guilty = {x for each in case.requests if not each.innocent for x in (each.route, each.caller)}
    if case.name in ("heavy-tenant", "flood", "heavy-sql"):  # They use every route.
        guilty = {culprit for _, culprit in causes}
    names_one = kind in ("caller", "hot-spot", "slow-sql", "idle", "leak")
    return "victim" if names_one and culprit not in guilty else "missed"


def judged(played):
    """The time, the diagnosis and its mark, for each reading from 2 s after the fault."""
    for at, found in played.readings:
        if at >= FAULT_AT + NAMED_WITHIN:
            name = found.culprit or ""
            yield at, found, judge(played.case, found.kind, int(name[1:]) if "/" in name else name)
