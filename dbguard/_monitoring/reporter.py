"""Makes this worker's report. It asks nothing of the database."""

import asyncio
import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_low

from dbguard._admission.hold import LASTING, RECENT
from dbguard._cache.cache import Cache
from dbguard._core.lateness import LoopProbe
from dbguard._core.policy import SLOW, Tier
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring import holds
from dbguard._monitoring.active_controls import ActiveControls
from dbguard._monitoring.blockers import Blockers
from dbguard._monitoring.forecasts import SPAN, Forecasts
from dbguard._monitoring.harm import TURNED_AWAY, WINDOW, Harm
from dbguard._monitoring.holds import GuardedEngine
from dbguard._monitoring.report import EngineView, Report
from dbguard._monitoring.snapshot import Critical
from dbguard._monitoring.words import place, silence, worker_name

MOST_LANES = 20
"""How many lanes each count in a report names, which keeps the report small."""
PROBES = 8
"""The loop's lag is the median of this many probes, so that one pause is not a busy process."""


@dataclass(eq=False)
class Reporter:
    """Only one thread at a time may use it."""

    clock: Callable[[], float]
    engines: Callable[[], Iterable[GuardedEngine]]
    cache: Cache
    job_runner: JobRunner
    controls: ActiveControls
    outcomes: Callable[[], Mapping[str, Mapping[str, int]]]

    def __post_init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self.worker, self.harm = worker_name(), Harm(self.outcomes())
        self.loop: asyncio.AbstractEventLoop | None = None
        self._lags = deque([0.0] * PROBES, PROBES)
        self._probe = LoopProbe(self.clock, lambda took, _: self._lags.append(took))
        self._readers = weakref.WeakKeyDictionary[GuardedEngine, tuple[Forecasts, Blockers]]()
        self._lagged = weakref.WeakKeyDictionary[GuardedEngine, tuple[float, list[str]]]()
        """When each replica was last too far behind, and the lanes that were held back for it."""
        self._overran: dict[str, tuple[float, float]] = {}
        """For each job's lane, how long its last run that overran took, and when that was seen."""

    def probe(self) -> None:
        """Time how long the event loop takes to run a callback."""
        if (waited := self._probe.check(self.loop)) > SLOW:
            self._lags.append(waited)
        elif self.loop is None or not self.loop.is_running():
            self._lags.append(0.0)

    def report(self) -> Report:
        now, lanes = self.clock(), self.controls.lanes
        own = Report(self.worker, lag=median_low(self._lags.copy()), jobs=self._jobs(now))
        sources = [s for s in list(self.cache.sources) if now - s.refused_at < SPAN or s.loads]
        own.loading = {source.lane.name: source.keys_since(now - SPAN) for source in sources}
        shedding = {source.lane for source in sources if now - source.refused_at < LASTING}
        own.critical = Critical("idle" if lanes.critical else "none", "")
        own.critical.degraded = self.controls.degraded_critical()
        for engine in self.engines():
            gate = engine.admission.keep_up()
            if engine not in self._readers:
                doing = partial(holds.doing, weakref.proxy(engine))
                self._readers[engine] = Forecasts(doing, holds.caller), Blockers()
            forecasts, blockers = self._readers[engine]
            own.critical.late += self.harm.count_holds(gate, forecasts.subject, now)
            refusing = self.harm.is_refusing(gate, now) or not shedding.isdisjoint(gate.lanes)
            own.views.append(view := forecasts.read(gate, now, own.loading, refusing=refusing))
            long = sum(bool(x.running) and now - x.began > SLOW for x in engine.admission.permits())
            blockers.follow(engine.inside, view, long, now)
            _add_health(engine, view, now)
            # Lag rises and falls while its writer is held back, so it counts for a while.
            if (lag := engine.lag) and (lag.waiting or (lag.seconds or 0) > lag.max_lag):
                self._lagged[engine] = now, lag.waiting or self._lagged.get(engine, (0, []))[1]
            seen_at, waiting = self._lagged.get(engine, (-math.inf, []))
            if lag and now - seen_at < RECENT:
                view.lag = replace(lag, waiting=waiting)
            else:
                self._lagged.pop(engine, None)
        self.harm.count_outcomes(self.outcomes(), lanes.tiers, now)
        self._add_counts(own, now)
        slow = [lane for view in own.views for x in view.works if x.slow for lane in x.lanes]
        slow += [lane for x in own.views if x.lag for lane in (*x.lag.waiting, *x.lag.writers)]
        own.remedies = self.controls.remedies_for([*slow, *own.jobs]) if slow or own.jobs else {}
        return own

    def _add_counts(self, own: Report, now: float) -> None:
        for item, count in self.harm.since(now - WINDOW).items():
            if item.what == "ended" and item.tier is Tier.CRITICAL:
                own.critical.refused += count * (item.outcome in TURNED_AWAY)
                own.critical.failed += count * (item.outcome == "failed")
                own.critical.served += count * (item.outcome not in (*TURNED_AWAY, "failed"))
        turned_away, harmed = Counter[str](), Counter[str]()
        for item, count in self.harm.since(now - SPAN).items():
            own.answered += count * (item.what == "ended")
            turned_away[item.lane] += count * (item.outcome in TURNED_AWAY)
            harmed[item.lane] += count * (item.what != "ended" and item.blamed is None)
        own.turned_away = dict((+turned_away).most_common(MOST_LANES))
        own.harmed = dict((+harmed).most_common(MOST_LANES))

    def _jobs(self, now: float) -> dict[str, tuple[float, float | None]]:
        """A job that has overrun still counts as doing so while its next run may be starting."""
        found = {}
        for job in list(self.job_runner.jobs.values()):
            lane, run, every = job.route_state.lane.name, job.run, job.every
            if run and every is not None and now - run.began > every:
                self._overran[lane] = now - run.began, now
            took, seen_at = self._overran.get(lane, (0.0, -math.inf))
            if not job.paused and now - seen_at < RECENT + min(2 * (every or 0), 60):
                found[lane] = took, every
            elif run:
                found[lane] = now - run.began, every
        return found


def _add_health(engine: GuardedEngine, view: EngineView, now: float) -> None:
    health, gate, permits = engine.health, engine.admission.gate, engine.admission.permits()
    engine.stats.catch_up()
    unanswered = now - max(engine.stats.answered_at, health.answered_at) > LASTING
    view.full = now - health.full_at < SPAN
    view.read_only = now - health.read_only_at < WINDOW
    view.unreachable = "" if gate.breaker.closed else gate.breaker.cause
    if gate.silent or (engine.answers is False and unanswered):
        view.silent = silence(gate.name)
    elif now - health.lost_at < SPAN and not view.full:
        view.silent = f'Database "{gate.name}" is dropping connections, or refusing new ones.'
    view.fills_pooler = engine.pooled and any(health.has_overtaken(x, now) for x in permits)
    view.sessions = {
        session: (permit.lane.spec.name, place(permit.site))
        for permit in permits
        if now - permit.since > LASTING and (session := permit.link.session) and not engine.pooled
    }
