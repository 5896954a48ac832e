"""The parts of a guard, wired together, and their life from start-up to close."""

import atexit
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import cache, partial
from time import monotonic
from typing import Any

from prometheus_client import CollectorRegistry
from pydantic import TypeAdapter

from dbguard._admission.lane import LaneSpec
from dbguard._admission.work import Course
from dbguard._asgi.policy import UNDECLARED, Policy
from dbguard._asgi.rules import Rules
from dbguard._asgi.table import Services
from dbguard._caching import Caching
from dbguard._controls import Controls
from dbguard._database import tokens
from dbguard._engines import Engines
from dbguard._evidence.merging import merged
from dbguard._evidence.snapshot import Snapshot
from dbguard._inspection import Inspection
from dbguard._observation.metrics import Metrics
from dbguard._observer import Observer
from dbguard._redis.reports import Reports
from dbguard._redis.shared import Shared
from dbguard._scheduling import Scheduling
from dbguard._switches import Mode, Switches

_alive: "weakref.WeakSet[Parts]" = weakref.WeakSet()


@cache
def snapshots() -> TypeAdapter[Snapshot]:
    """Turns them into JSON and back."""
    return TypeAdapter(Snapshot)


class Parts:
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
        # A partial costs next to nothing, and `dbguard.testing` can put another function in it.
        self.clock: Callable[[], float] = partial(monotonic)
        clock = self.clock
        self.switches = switches = Switches(mode)
        self.rules = Rules()
        self.courses: dict[tuple[object, ...], Course] = {}
        self._undeclared = replace(UNDECLARED, deadline=deadline)
        self.engines = Engines(clock, switches, lambda *news: self.metrics.breaker_changed(*news))
        self.shared = self.reports = None
        if redis is not None:
            report = partial(self.engines.reporter("redis"), "")
            self.shared = Shared(redis, name, redis_bytes, clock, report)
            self.reports = Reports(self.shared, self._report)
            atexit.register(self.shared.close)  # A script's last words are still on their way.
        self.caching = Caching(self.engines, clock, switches, self.shared, cache_bytes)
        self.cache = self.caching.cache
        self.scheduling = Scheduling(
            f"{name}\n{database}", self.shared, clock, switches, lambda: self.observer.start()
        )
        self.metrics: Metrics = Metrics(
            registry,
            name,
            self.engines.gates,
            self._at_entrance,
            self.caching.sizes,
            self.scheduling.figures,
        )
        self.services = Services(
            self.rules,
            self.cache,
            switches,
            self.course,
            self.metrics.counter,
            self._serving,
            self._running,
        )
        self.controls = Controls(switches, self.shared, self.services.targets, self.scheduling.jobs)
        self.inspection = Inspection(
            name,
            clock,
            self.engines,
            self.caching,
            self.scheduling,
            self.metrics,
            switches,
            self.controls,
            self._at_entrance,
        )
        self.observer: Observer = Observer(self.inspection)
        self.rules.watchers.append(self._divide)
        _alive.add(self)

    def course(self, name: str, policy: Policy) -> Course:
        policy = self._undeclared if policy is UNDECLARED else policy
        lane = (name, policy.tier, policy.limit, policy.wait)
        key = (*lane, policy.deadline)
        if key not in self.courses:
            self.courses[key] = Course(LaneSpec(*lane), self.clock, policy.deadline)
        return self.courses[key]

    def snapshot(self, *, fleet: bool) -> Snapshot:
        others = []
        for report in self.reports.of_others() if fleet and self.reports else ():
            with contextlib.suppress(ValueError):  # Of another release. It counts as missing.
                others.append(snapshots().validate_json(report))
        own = self.inspection.take()
        return merged([own, *others]) if others else own

    def close(self) -> None:
        self.observer.stop()
        self.caching.close()
        if self.shared is not None:
            atexit.unregister(self.shared.close)
            self.shared.close()
        self.metrics.publish()
        self.engines.close()
        self.metrics.close()

    def _report(self) -> bytes:
        return snapshots().dump_json(self.inspection.take())

    def _serving(self, lifespan: bool) -> None:
        self._divide(serving=True)
        self.metrics.serving = True
        self.observer.start()
        if self.shared is not None:
            self.shared.link.start()  # It brings the controls.
        if not lifespan:
            self.scheduling.without_lifespan()

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        for hooks in self.engines.all():
            tokens.prepare(hooks.dialect.name)
        self.observer.start()
        try:
            async with self.caching.running(), self.scheduling.running():
                yield
        finally:
            self.observer.stop()
        self.metrics.publish()

    def _divide(self, *, serving: bool = False) -> None:
        self.engines.divide(any_critical=self.rules.any_critical, serving=serving)

    def _at_entrance(self, lane: LaneSpec) -> int:
        entrances = (e for c in list(self.courses.values()) for e in (c.during, c.after))
        return sum(len(entrance.queue) for entrance in entrances if entrance.lane is lane)

    def _after_fork(self) -> None:
        parts = (self.engines, self.caching, self.metrics, self.shared, self.reports, self.observer)
        for part in (*parts, *self.scheduling.jobs.values()):
            if part is not None:
                part.after_fork()
        self.controls._after_fork()
        for course in self.courses.values():
            course.during.after_fork()
            course.after.after_fork()


def _after_fork() -> None:
    for parts in _alive:
        parts._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
