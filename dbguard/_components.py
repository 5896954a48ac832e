"""The parts of a guard, wired together."""

import contextlib
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from prometheus_client import CollectorRegistry
from sqlalchemy.engine import Engine

from dbguard._adapters.asgi.callers import Callers
from dbguard._adapters.asgi.services import Services
from dbguard._adapters.files import FileLease
from dbguard._adapters.host import Host
from dbguard._adapters.host_monitoring import FileArchive, FileReports
from dbguard._adapters.ledger_file import FileLedger
from dbguard._adapters.prometheus.metrics import Metrics
from dbguard._adapters.redis.archive import RedisArchive
from dbguard._adapters.redis.controls import RedisControls
from dbguard._adapters.redis.filters import RedisFilter
from dbguard._adapters.redis.invalidations import RedisInvalidations
from dbguard._adapters.redis.jobs import RedisLease
from dbguard._adapters.redis.ledger import RedisLedger
from dbguard._adapters.redis.reports import RedisReports
from dbguard._adapters.redis.store import RedisStore
from dbguard._adapters.sqlalchemy.columns import Column
from dbguard._adapters.sqlalchemy.engines import Engines, identity_of
from dbguard._adapters.sqlalchemy.sessions import Sessions
from dbguard._admission.ledger import SharedLedger
from dbguard._cache.caching import Caching
from dbguard._cache.filter.known_keys import KnownKeys
from dbguard._cache.invalidation import Invalidations
from dbguard._cache.keys import KeyBuilder
from dbguard._cache.loads import Cache
from dbguard._core.clock import Clock
from dbguard._core.context import RouteState
from dbguard._core.flags import SECRET, Mode, RuntimeFlags
from dbguard._core.lifecycle import Lifecycle
from dbguard._core.policy import UNDECLARED, LaneSpec, Policy, Tier
from dbguard._core.rules import Rules
from dbguard._core.tags import digest, digests
from dbguard._core.thread_queue import ThreadQueue
from dbguard._core.waiting import ThreadParker, run_blocking
from dbguard._jobs.lease import Lease
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring.collector import Collector
from dbguard._monitoring.controls import Controls
from dbguard._monitoring.diagnoser import Diagnoser
from dbguard._monitoring.history import Archive, History
from dbguard._monitoring.merging import merged, snapshots
from dbguard._monitoring.observer import Observer
from dbguard._monitoring.snapshot import Incident, Snapshot
from dbguard._status.actions import Actions

LATEST_SHOWN = 5
"""Incidents in a snapshot."""


class Components:
    def __init__(
        self,
        given_name: str | None,
        first: Engine | None,
        *,
        redis: Any,
        mode: Mode,
        deadline: float | None,
        cache_bytes: int,
        redis_bytes: int,
        ignore_context: list[str],
        callers: Callers | None,
        registry: CollectorRegistry,
    ) -> None:
        self.time = Clock()
        self.clock = clock = self.time.now
        self.lifecycle = Lifecycle()
        self.flags = flags = RuntimeFlags(mode)
        self.rules = Rules()
        self.route_states: dict[tuple[object, ...], RouteState] = {}
        self._undeclared = replace(UNDECLARED, deadline=deadline)
        self.name = name = given_name or "default"
        self.database = identity_of(first) if first else ""
        """That of the first engine that it was given. It tells this app from others."""
        self._former_database = identity_of(first, exact=False) if first else ""
        self.engines = Engines(
            clock,
            flags,
            lambda *change: self.metrics.breaker_changed(*change),
            lambda: self.invalidations.committed(),
            lambda: self.recorder.start(),
            self._ledger,
        )
        self.redis = None
        if redis is not None:
            report = partial(self.engines.reporter("redis"), "")
            self.redis = RedisStore(
                redis, name, redis_bytes, clock, report, lambda: "" if given_name else self.database
            )
        self.cache = Cache(cache_bytes, clock, self.engines, self.redis)
        others: Host | RedisInvalidations
        controls: Host | RedisControls
        self._reports: FileReports | RedisReports
        archive: Archive
        secret = {SECRET: flags.secret}
        if self.redis is None:
            others = controls = Host(self._identity, self.cache, secret)
            flags.refresh = others.refresh
            self._reports = FileReports(self._identity, self._report)
            archive = FileArchive(self._identity)
        else:
            others = RedisInvalidations(self.redis, self.cache)
            controls, archive = RedisControls(self.redis, secret), RedisArchive(self.redis)
            self._reports = RedisReports(self.redis, self._report)
        keys = KeyBuilder(Sessions(self.engines.held), ignore_context)
        self.invalidations: Invalidations = Invalidations(
            self.cache.store, clock, keys.databases, others.publish
        )
        self.caching = Caching(self.cache, keys, flags)
        self.job_runner = JobRunner(
            self._lease, clock, flags, keys.caller, lambda: self.recorder.start()
        )
        self.metrics: Metrics = Metrics(
            registry,
            name,
            self.lifecycle,
            self.engines.gates,
            self._queued_for_threads,
            self.cache.sizes,
            self.job_runner.figures,
            lambda: self._diagnoser.last.kind,
        )
        self.services = services = Services(
            self.rules,
            self.engines,
            self.cache,
            keys,
            self.invalidations,
            flags,
            self.lifecycle,
            self.route_state,
            self.metrics.counter,
            self.job_runner.without_lifespan,
            callers,
        )
        self.controls = Controls(
            flags,
            controls,
            lambda: [*chain(*services.targets.values())],
            self.job_runner.jobs,
            self.time.unix,
        )
        self._collector = collector = Collector(
            name,
            self.time,
            self.engines.all,
            self.cache,
            self.job_runner,
            flags,
            self.controls,
            self.metrics.outcomes,
            self.metrics.cached_outcomes,
            self._tiers,
            self._queued_for_threads,
        )
        self._diagnoser: Diagnoser = Diagnoser(
            collector.gather, lambda: self._ledger(self._identity("diagnosis")), flags, clock
        )
        self._history = History(archive, self.time.unix)
        self.recorder: Observer = Observer(collector, self._diagnoser, self._history, self._reports)
        self.rules.watchers.append(self._divide)
        self._plan_lifecycle(others, controls)

    def route_state(self, name: str, policy: Policy) -> RouteState:
        policy = self._undeclared if policy is UNDECLARED else policy
        lane = (name, policy.tier, policy.limit, policy.wait, policy.fallback is not None)
        key = (*lane, policy.deadline, policy.tasks)
        if key not in self.route_states:
            self.route_states[key] = RouteState(
                LaneSpec(*lane, tasks=policy.tasks), self.clock, policy.deadline
            )
        return self.route_states[key]

    def known_keys(
        self, name: str, select: object, every: float, engine: Engine | None
    ) -> KnownKeys:
        column = Column(select, lambda: engine or self.engines.first())
        shared = None if self.redis is None else RedisFilter(self.redis, f"filter\n{name}", every)
        kept = self.caching.known_keys(name, column, every, shared)
        if shared is not None:
            shared.follow(kept.take)
        return KnownKeys(kept)

    def snapshot(self, *, fleet: bool = False) -> Snapshot:
        if not fleet:
            return self._collector.take(self._diagnoser.read(), self._history.all()[:LATEST_SHOWN])
        (reports, alive), others = self._reports.of_others(), []
        for report in reports:
            with contextlib.suppress(ValueError):  # Of another release. It counts as missing.
                others.append(snapshots().validate_json(report))
        own = self._collector.take(self._diagnoser.read(), self.incidents()[:LATEST_SHOWN])
        return merged([own, *others], alive)

    def incidents(self) -> list[Incident]:
        self._history.read()
        return self._history.all()

    def actions(self) -> Actions:
        """For the status app."""
        return Actions(
            self.controls,
            self.flags,
            partial(self.snapshot, fleet=True),
            self._invalidate,
            self.engines.end_session,
            redis=self.redis is not None,
        )

    def _invalidate(self, tag: str) -> tuple[bool, bool]:
        """Whether it was known, and whether the fleet has heard."""
        (hashed,), redis = digests([tag]), self.redis
        known = self.cache.store.has_tag(hashed)
        known = known or bool(redis and redis.ask("EXISTS", f"{redis.prefix}tag:{hashed}"))
        receipt = self.invalidations.invalidate((hashed,), False)
        return known, run_blocking(receipt.wait(ThreadParker()))

    def _report(self) -> bytes:
        return snapshots().dump_json(self._collector.take(self._diagnoser.read(), []))

    def _identity(self, of: str = "") -> str:
        """Of this app, among those of a host. In Redis its name has set it apart already."""
        return of if self.redis else digest(f"{self.name}\n{self.database}{of}")

    def _tiers(self) -> dict[str, Tier]:
        return {state.lane.name: state.lane.tier for state in list(self.route_states.values())}

    def _plan_lifecycle(self, others: Host | RedisInvalidations, controls: Any) -> None:
        life, redis = self.lifecycle, self.redis
        life.on_start += [self._divide, self.recorder.start]
        life.on_close += [self.recorder.stop, self.caching.close]
        parts: list[Any] = [
            self.engines,
            self.caching,
            self.metrics,
            redis,
            self._reports,
            others,
            controls,
            self._collector,
            self._diagnoser,
            self._history,
            self.recorder,
        ]
        life.after_fork += [part.after_fork for part in (*parts, self.job_runner) if part]
        life.after_fork += [self.controls._after_fork, self._empty_thread_queues]
        if redis is not None:
            life.on_start.append(lambda: redis.connection.start())  # It brings the controls.
            life.during_lifespan.append(redis.connected)
            life.on_exit(others.close)  # A script's last commands may still be on their way.
        else:
            life.on_close.append(others.close)
        life.during_lifespan += [
            self.metrics.running,
            self.recorder.running,
            self.caching.running,
            self.job_runner.running,
        ]
        life.on_close += [self.metrics.publish, self.engines.close, self.metrics.close]

    def _ledger(self, database: str) -> SharedLedger:
        if self.redis is None:
            return FileLedger(digest(f"{self.name}\n{database}"))
        return RedisLedger(self.redis, database)

    def _lease(self, job: str) -> Lease:
        if self.redis is None:
            return FileLease(
                lambda: digest(f"{self.name}\n{self.database}\n{job}"),
                digest(f"{self.name}\n{self._former_database}\n{job}"),
                f"job {job}",
                self.clock,
            )
        return RedisLease(self.redis, digest(job), self.clock)

    def _divide(self) -> None:
        self.engines.divide(any_critical=self.rules.any_critical, serving=self.lifecycle.serving)

    def _thread_queues(self) -> list[ThreadQueue]:
        return [queue for s in list(self.route_states.values()) for queue in (s.during, s.after)]

    def _empty_thread_queues(self) -> None:
        for queue in self._thread_queues():
            queue.after_fork()

    def _queued_for_threads(self, lane: LaneSpec) -> int:
        return sum(len(each.queue) for each in self._thread_queues() if each.lane is lane)
