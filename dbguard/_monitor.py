"""The parts that report on a guard, wired together."""

from functools import partial
from typing import TYPE_CHECKING

from dbguard._adapters.host_monitoring import FileArchive, FileReports
from dbguard._adapters.redis.archive import RedisArchive
from dbguard._adapters.redis.reports import RedisReports
from dbguard._core.tags import digest
from dbguard._monitoring.collector import Collector
from dbguard._monitoring.diagnoser import Diagnoser
from dbguard._monitoring.history import Archive, History
from dbguard._monitoring.merging import merged
from dbguard._monitoring.observer import Observer
from dbguard._monitoring.serialization import dump, load
from dbguard._monitoring.snapshot import Incident, Snapshot
from dbguard._status.actions import Actions

if TYPE_CHECKING:
    from dbguard._components import Components

LATEST_SHOWN = 5
"""How many incidents a snapshot has. It is fetched each second, so it does not carry them all."""


class Monitor:
    def __init__(self, parts: "Components") -> None:
        self._parts = parts
        self._reports: FileReports | RedisReports
        archive: Archive
        if parts.redis is None:
            self._reports = FileReports(parts.file_name, self._report)
            archive = FileArchive(lambda: digest(f"{parts.name}\n{parts.identity.attached}"))
        else:
            self._reports = RedisReports(parts.redis, self._report)
            archive = RedisArchive(parts.redis)
        self._collector = Collector(
            parts.name,
            parts.time,
            parts.engines.all,
            parts.cache,
            parts.job_runner,
            parts.controls,
            parts.lanes,
            parts.metrics.outcomes,
            parts.metrics.cached_outcomes,
        )
        self._diagnoser = Diagnoser(
            self._collector.gather,
            lambda: parts.ledger(parts.file_name("diagnosis")),
            parts.controls,
            parts.clock,
        )
        self._history = History(archive, parts.time.unix)
        self.observer = Observer(self._collector, self._diagnoser, self._history, self._reports)
        self.start, self.stop = self.observer.start, self.observer.stop
        self.running = self.observer.running

    def kind(self) -> str:
        return self._diagnoser.last.kind

    def snapshot(self, *, fleet: bool = False) -> Snapshot:
        if not fleet:
            return self._collector.take(self._diagnoser.read(), self._history.all()[:LATEST_SHOWN])
        reports, alive = self._reports.of_others()
        others = [each for report in reports if (each := load(Snapshot, report))]
        own = self._collector.take(self._diagnoser.read(), self.incidents()[:LATEST_SHOWN])
        return merged([own, *others], alive)

    def incidents(self) -> list[Incident]:
        self._history.read()
        return self._history.all()

    def actions(self) -> Actions:
        parts = self._parts
        return Actions(
            parts.controls,
            partial(self.snapshot, fleet=True),
            parts.invalidate,
            parts.engines.end_session,
            redis=parts.redis is not None,
        )

    def after_fork(self) -> None:
        for part in (self._reports, self._collector, self._diagnoser, self._history, self.observer):
            part.after_fork()

    def _report(self) -> bytes:
        return dump(self._collector.take(self._diagnoser.read(), []))
