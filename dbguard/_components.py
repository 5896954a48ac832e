"""The parts of a guard, wired together, and their life from start-up to close."""

import atexit
import contextlib
import os
import weakref
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from prometheus_client import CollectorRegistry
from pydantic import TypeAdapter

from dbguard._adapters.asgi.table import Services
from dbguard._adapters.prometheus.metrics import Metrics
from dbguard._adapters.redis.reports import Reports
from dbguard._adapters.redis.store import RedisStore
from dbguard._adapters.sqlalchemy.engines import Engines
from dbguard._admission.lane import LaneSpec
from dbguard._cache.caching import Caching
from dbguard._core.clock import Clock
from dbguard._core.context import RouteState
from dbguard._core.flags import Mode, RuntimeFlags
from dbguard._core.policy import UNDECLARED, Policy
from dbguard._core.rules import Rules
from dbguard._jobs.runner import JobRunner
from dbguard._monitoring import fingerprints as tokens
from dbguard._monitoring.collector import Collector
from dbguard._monitoring.controls import Controls
from dbguard._monitoring.incidents import IncidentRecorder
from dbguard._monitoring.merging import merged
from dbguard._monitoring.snapshot import Snapshot

_alive: "weakref.WeakSet[Components]" = weakref.WeakSet()


@cache
def snapshots() -> TypeAdapter[Snapshot]:
    """Turns them into JSON and back."""
    return TypeAdapter(Snapshot)


class Components:
    def __init__(
        self,
        name: str,
        database: str,
        *,
        redis: Any,
        mode: Mode,
        deadline: float | None,
        cache_bytes: int,
        redis_bytes: int,
        registry: CollectorRegistry,
    ) -> None:
        self.time = Clock()
        self.clock = clock = self.time.now
        self.flags = flags = RuntimeFlags(mode)
        self.rules = Rules()
        self.route_states: dict[tuple[object, ...], RouteState] = {}
        self._undeclared = replace(UNDECLARED, deadline=deadline)
        self.engines = Engines(clock, flags, lambda *news: self.metrics.breaker_changed(*news))
        self.redis = self.reports = None
        if redis is not None:
            report = partial(self.engines.reporter("redis"), "")
            self.redis = RedisStore(redis, name, redis_bytes, clock, report)
            self.reports = Reports(self.redis, self._report)
            atexit.register(self.redis.close)  # A script's last words are still on their way.
        self.caching = Caching(self.engines, clock, flags, self.redis, cache_bytes)
        self.cache = self.caching.cache
        self.job_runner = JobRunner(
            f"{name}\n{database}", self.redis, clock, flags, lambda: self.recorder.start()
        )
        self.metrics: Metrics = Metrics(
            registry,
            name,
            self.engines.gates,
            self._queued_for_threads,
            self.caching.sizes,
            self.job_runner.figures,
        )
        self.services = Services(
            self.rules,
            self.cache,
            flags,
            self.route_state,
            self.metrics.counter,
            self._serving,
            self._running,
        )
        self.controls = Controls(flags, self.redis, self.services.targets, self.job_runner.jobs)
        self.collector = Collector(
            name,
            clock,
            self.engines,
            self.caching,
            self.job_runner,
            self.metrics,
            flags,
            self.controls,
            self._queued_for_threads,
        )
        self.recorder: IncidentRecorder = IncidentRecorder(self.collector)
        self.rules.watchers.append(self._divide)
        _alive.add(self)

    def route_state(self, name: str, policy: Policy) -> RouteState:
        policy = self._undeclared if policy is UNDECLARED else policy
        lane = (name, policy.tier, policy.limit, policy.wait)
        key = (*lane, policy.deadline)
        if key not in self.route_states:
            self.route_states[key] = RouteState(LaneSpec(*lane), self.clock, policy.deadline)
        return self.route_states[key]

    def snapshot(self, *, fleet: bool) -> Snapshot:
        others = []
        for report in self.reports.of_others() if fleet and self.reports else ():
            with contextlib.suppress(ValueError):  # Of another release. It counts as missing.
                others.append(snapshots().validate_json(report))
        own = self.collector.take()
        return merged([own, *others]) if others else own

    def close(self) -> None:
        self.recorder.stop()
        self.caching.close()
        if self.redis is not None:
            atexit.unregister(self.redis.close)
            self.redis.close()
        self.metrics.publish()
        self.engines.close()
        self.metrics.close()

    def _report(self) -> bytes:
        return snapshots().dump_json(self.collector.take())

    def _serving(self, lifespan: bool) -> None:
        self._divide(serving=True)
        self.metrics.serving = True
        self.recorder.start()
        if self.redis is not None:
            self.redis.connection.start()  # It brings the controls.
        if not lifespan:
            self.job_runner.without_lifespan()

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        for hooks in self.engines.all():
            tokens.prepare(hooks.dialect.name)
        self.recorder.start()
        try:
            async with self.caching.running(), self.job_runner.running():
                yield
        finally:
            self.recorder.stop()
        self.metrics.publish()

    def _divide(self, *, serving: bool = False) -> None:
        self.engines.divide(any_critical=self.rules.any_critical, serving=serving)

    def _queued_for_threads(self, lane: LaneSpec) -> int:
        thread_queues = (e for c in list(self.route_states.values()) for e in (c.during, c.after))
        return sum(
            len(thread_queue.queue) for thread_queue in thread_queues if thread_queue.lane is lane
        )

    def _after_fork(self) -> None:
        components = (
            self.engines,
            self.caching,
            self.metrics,
            self.redis,
            self.reports,
            self.recorder,
        )
        for part in (*components, *self.job_runner.jobs.values()):
            if part is not None:
                part.after_fork()
        self.controls._after_fork()
        for route_state in self.route_states.values():
            route_state.during.after_fork()
            route_state.after.after_fork()


def _after_fork() -> None:
    for components in _alive:
        components._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
