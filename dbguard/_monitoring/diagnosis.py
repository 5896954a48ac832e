"""The diagnosis, as a pure function of the workers' reports."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dbguard._admission.hold import LATE, NOTICEABLE, RECENT
from dbguard._core.lateness import TURNS_PER_HOLD
from dbguard._monitoring import advice
from dbguard._monitoring.causes import Database, Finding, Rank, of_job
from dbguard._monitoring.forecasts import QUEUE, SPAN
from dbguard._monitoring.report import Report, Verdict
from dbguard._monitoring.snapshot import Diagnosis, Remedy
from dbguard._monitoring.words import duration, listed

CONTAINED, NO_LONGER_CONTAINED = 0.01, 0.05
"""The shares of other requests that a culprit may harm to count as contained, and to stay so."""
PASSES = RECENT + SPAN
"""Seconds after which the forecast, and then the reports, have forgotten a lock or an outage."""
_FILLS = ("caller", "hot-spot", "slow-sql", "idle", "avalanche")
_PASSED = {
    "lock": "The lock has ended.",
    "unreachable": "The database answers again.",
}


@dataclass(slots=True)
class Setting:
    """The controls, which are the same in all workers."""

    mode: str = "enforce"
    lifts: Sequence[Remedy] = ()
    """What would lift each control that degrades something."""


def diagnose(reports: Sequence[Report], setting: Setting, now: float) -> tuple[Diagnosis, Verdict]:
    """The first report is the reader's own, and the verdict is for its next one."""
    if setting.mode == "off":
        off = Diagnosis("off", "dbguard is off, so it measures nothing.", workers=len(reports))
        off.critical.sentence = "Critical routes are not being watched."
        off.advice = "`dbguard mode observe` measures, and changes no answer."
        return off, Verdict("off", None, now, reports[0].worker)
    verdicts = [each.verdict for each in reports if each.verdict]
    verdicts.sort(key=lambda each: (each.since, each.worker), reverse=True)
    standing = {(each.kind, each.culprit): each for each in verdicts}

    def order(finding: Finding) -> tuple[Rank, float, float]:
        earlier = standing.get(finding.answer)
        return finding.rank, earlier.since if earlier else math.inf, -finding.share

    # A verdict needs only half as much to stand as to be given, so it does not come and go.
    findings = [
        each
        for each in _findings(reports, setting, now)
        if (each.answer in standing and each.share >= each.least / 2)
        or (each.share >= each.least and not each.passing)
    ]
    own = reports[0].verdict
    if own and own.kind in _FILLS and any(view.stuck for each in reports for view in each.views):
        # While nothing gets through, all routes look slow, and nothing new is learned about them.
        findings = [x for x in findings if x.rank < Rank.STATEMENT or x.answer in standing]
        sentence = f"{own.culprit} filled a pool, and no quick request has got through it since."
        findings.append(Finding(Rank.STUCK, Diagnosis(own.kind, sentence, own.culprit)))
    best = min(findings, key=order)
    found = replace(best.diagnosis, workers=len(reports))
    found.critical = advice.critical([each.critical for each in reports])
    verdict = standing.get(best.answer) or Verdict(*best.answer, now, reports[0].worker)
    if best.rank is not Rank.PASSED:
        found.advice = found.advice or advice.ADVICE.get(found.kind, "")
    if best.rank < Rank.DEGRADED and setting.mode == "observe":
        found.doing = advice.OBSERVING
        if any(each.action.startswith("degrade") for each in found.remedies):  # It would not apply.
            found.remedies = [advice.remedy("mode", "enforce")]
    elif best.lanes is not None and _is_contained(reports, best.lanes, verdict):
        found.contained = True
        later = "" if found.kind == "caller" else f" To mend the cause: {found.advice}"
        found.advice = advice.CONTAINED + later
    seen_at = own.seen_at if own and best.rank is Rank.PASSED else now
    return found, replace(verdict, contained=found.contained, seen_at=seen_at)


def _findings(reports: Sequence[Report], setting: Setting, now: float) -> Iterator[Finding]:
    """Yield every cause that may be true. The last one always is."""
    lag, worker = max((each.lag, each.worker) for each in reports)
    views = [view for each in reports for view in each.views]
    sentence = (
        f"The app's own process is the bottleneck, not the database: in {worker}, each step of a "
        f"request waits {duration(lag)} for its turn."
    )
    # A delay that is no trouble in itself can still explain why connections are held for long.
    least = NOTICEABLE if any(view.recent for view in views) else LATE
    found = Diagnosis("busy-process", sentence, worker.partition("@")[0])
    yield Finding(Rank.PROCESS, found, TURNS_PER_HOLD * lag, least)
    for name in dict.fromkeys(view.engine for view in views):
        yield from Database(name, reports).findings(busy=TURNS_PER_HOLD * lag > LATE)
    # The queue that a lock or an outage leaves behind is not the fault of the routes in it.
    own = reports[0].verdict
    if own and own.kind in _PASSED and now - own.seen_at < PASSES and any(x.recent for x in views):
        sentence = f"{_PASSED[own.kind]} The requests that had to wait are being served."
        yield Finding(Rank.PASSED, Diagnosis(own.kind, sentence, own.culprit))
    for each in reports:
        for lane, (took, every) in each.jobs.items():
            if every is not None and took > every:
                yield of_job(lane, took, every, each.remedies)
    turned_away = sorted({route for each in reports for route in each.turned_away})
    if setting.lifts and setting.mode == "enforce":
        yield _degraded(setting.lifts)
    elif turned_away:
        sentence = (
            f"There is no overload, but requests to {listed(turned_away)} get no real answer."
        )
        hint = "The app itself answers 502, 503 or 504, or its cache loads take too long."
        yield Finding(Rank.DEGRADED, Diagnosis("degraded", sentence, turned_away[0], advice=hint))
    calm = Diagnosis()
    if (waiting := sum(view.waiting for view in views)) >= QUEUE:
        calm.sentence += f" {waiting} requests wait for a connection, as in a burst."
    yield Finding(Rank.CALM, calm)


def _degraded(lifts: Sequence[Remedy]) -> Finding:
    routes = [each.target for each in lifts if each.action == "restore"]
    callers = [each.target for each in lifts if each.action == "restore-caller"]
    did = [f"degraded {listed(routes)}"] * bool(routes)
    did += [f"shut out caller {listed(callers)}"] * bool(callers)
    sentence = f"There is no overload, but an operator has {' and '.join(did)}."
    found = Diagnosis("degraded", sentence, lifts[0].target, remedies=list(lifts))
    found.doing = "It answers those requests with a cached copy, else a fallback, else a 503."
    return Finding(Rank.DEGRADED, found)


def _is_contained(reports: Sequence[Report], own: list[str], verdict: Verdict) -> bool:
    """Whether hardly any request is late or refused, apart from those of the lanes in `own`."""
    harmed = sum(n for each in reports for lane, n in each.harmed.items() if lane not in own)
    most = NO_LONGER_CONTAINED if verdict.contained else CONTAINED
    delayed = any(view.delayed for each in reports for view in each.views)
    delayed |= any(each.critical.late for each in reports)
    return not delayed and harmed <= most * sum(each.answered for each in reports)
