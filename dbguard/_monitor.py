"""The parts that report on a guard, wired together."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from dbguard._monitoring import incidents, tables
from dbguard._monitoring.history import History
from dbguard._monitoring.observer import Observer
from dbguard._monitoring.peers import Peers
from dbguard._monitoring.reporter import Reporter
from dbguard._monitoring.snapshot import Diagnosis, Estimate, Incident, Snapshot
from dbguard._status.actions import Actions
from dbguard._status.app import StatusApp

if TYPE_CHECKING:
    from dbguard._components import Components

LATEST_SHOWN = 5
"""How many incidents a snapshot has. It is fetched each second, so it does not carry them all."""


class Monitor:
    def __init__(self, parts: "Components") -> None:
        self._parts = parts
        self._reporter = Reporter(
            parts.clock,
            parts.engines.in_use,
            parts.cache,
            parts.job_runner,
            parts.controls,
            parts.metrics.outcomes,
        )
        self._peers = Peers(parts.store, parts.clock)
        self._history = History(parts.store, parts.controls, parts.time.unix)
        self.observer = Observer(self._reporter, self._peers, self._history, parts.time, self._own)
        self.start, self.stop = self.observer.start, self.observer.stop
        self.running = self.observer.running

    def kind(self) -> str:
        """The kind of the last diagnosis, for the metrics. A guard that is off raises no alert."""
        verdict = self.observer.verdict
        return "calm" if verdict is None or verdict.kind == "off" else verdict.kind

    def snapshot(self, *, fleet: bool = False) -> Snapshot:
        others = self._peers.snapshots() if fleet else []
        if fleet:
            self._history.read()
        own = self._own(self.observer.read()[0])
        whole = tables.merged([own, *others]) if others else own
        latest = self._history.all()[: -LATEST_SHOWN - 1 : -1]
        return replace(whole, incidents=[record.incident(whole.at) for record in latest])

    def status_app(self, token: str, view_token: str | None) -> StatusApp:
        parts, snapshot = self._parts, partial(self.snapshot, fleet=True)
        readings: dict[str, Callable[[], object]] = {
            "snapshot": snapshot,
            "incidents": self._incidents,
            "report": self._estimate,
        }
        end_session, redis = parts.engines.end_session, parts.store.remote
        actions = Actions(parts.controls, snapshot, parts.invalidate, end_session, redis)
        return StatusApp(token, view_token, readings, actions)

    def after_fork(self) -> None:
        for part in (self._reporter, self._peers, self._history, self.observer):
            part.after_fork()

    def _incidents(self) -> dict[str, list[Incident]]:
        self._history.read()
        now = self._parts.time.unix()
        return {"incidents": [record.incident(now) for record in reversed(self._history.all())]}

    def _estimate(self) -> Estimate:
        self._history.read()
        return incidents.estimate(self._history.all())

    def _own(self, diagnosis: Diagnosis) -> Snapshot:
        parts, worker = self._parts, self._reporter.worker
        engines, controls, now = parts.engines.all(), parts.controls.described(), parts.clock()
        return Snapshot(
            name=parts.name,
            at=parts.time.unix(),
            diagnosis=diagnosis,
            mode=parts.flags.mode,
            controls=list(controls),
            workers=[worker],
            workers_alive=1 + len(self._peers.others),
            engines=[tables.engine(each) for each in engines],
            lanes=tables.lanes(engines, parts.lanes, parts.metrics.outcomes()),
            holders=tables.holders(engines, worker, now),
            statements=tables.statements(engines, now),
            cache=tables.cache(parts.cache, parts.metrics.cached_outcomes()),
            jobs=tables.jobs(parts.job_runner, now),
            incidents=[],
            use=self.observer.usage.by_second.copy(),
            lifts={control: at for control, at in controls.items() if at < math.inf},
        )
