"""Gathers this worker's snapshot. It asks nothing of the database."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from dbguard._admission.lane import LaneSpec
from dbguard._caching import Caching
from dbguard._controls import Controls
from dbguard._database import sites
from dbguard._database.hooks import Hooks
from dbguard._database.tokens import fingerprint
from dbguard._engines import Engines
from dbguard._evidence import diagnosis, merging, snapshot
from dbguard._evidence.ledger import Shape
from dbguard._evidence.scene import Scene
from dbguard._observation.metrics import Metrics
from dbguard._scheduling import Scheduling
from dbguard._switches import Switches

SHAPES_READ = 60
"""The costliest kinds of statement that a snapshot turns into fingerprints."""


class Inspection:
    def __init__(
        self,
        name: str,
        clock: Callable[[], float],
        engines: Engines,
        caching: Caching,
        scheduling: Scheduling,
        metrics: Metrics,
        switches: Switches,
        controls: Controls,
        at_entrance: Callable[[LaneSpec], int],
    ) -> None:
        self.incidents: deque[snapshot.Incident] = deque(maxlen=merging.MOST_INCIDENTS)
        self.use: dict[int, dict[str, float]] = {}
        self.clock = clock
        self.engines = engines
        self.scheduling = scheduling
        self.cache = caching.cache
        self.switches = switches
        self._name = name
        self._caching = caching
        self._metrics = metrics
        self._controls = controls
        self._at_entrance = at_entrance

    def take(self) -> snapshot.Snapshot:
        worker, now = f"{socket.gethostname()}:{os.getpid()}", self.clock()
        scenes = [(hooks, hooks.scene()) for hooks in self.engines.all()]
        jobs = self.scheduling.up_to_date()
        running = {j.course.lane: (now - run.began, j.every) for j in jobs if (run := j.run)}
        found = [self._diagnose(hooks, scene, running) for hooks, scene in scenes]
        found += [
            diagnosis.overrun(lane.name, age, every)
            for lane, (age, every) in running.items()
            if every is not None and age > every
        ]
        return snapshot.Snapshot(
            self._name,
            time.time(),
            merging.gravest(found),
            self.switches.mode,
            self._controls._described(),
            [worker],
            self._caching.workers,
            [self._engine(*each) for each in scenes],
            [lane for _, scene in scenes for lane in self._lanes(scene)],
            merging.oldest(holder for each in scenes for holder in _holders(*each, worker)),
            merging.costliest(row for each in scenes for row in _statements(*each, now)),
            self._caching.summary(self._metrics.cached_outcomes()),
            [
                snapshot.Job(
                    job.name,
                    job.every,
                    job.paused,
                    running.get(job.course.lane, (None,))[0],
                    None if (at := job.lease.succeeded_at) is None else now - at,
                    dict(job.counts),
                )
                for job in jobs
            ],
            list(self.incidents)[::-1],
            self.use.copy(),
        )

    def _diagnose(
        self, hooks: Hooks, scene: Scene, jobs: dict[LaneSpec, tuple[float, float | None]]
    ) -> snapshot.Diagnosis:
        now = self.clock()
        since, sources = now - diagnosis.RECENT, list(self.cache.sources)

        def costliest(spec: LaneSpec) -> Shape | None:
            rows = hooks.statements.ledger.recent(now)
            own = [(c.seconds, shape) for shape, lane, c in rows if lane.spec is spec]
            return max(own, key=lambda row: row[0], default=(0, None))[1]

        context = diagnosis.Context(
            {source.lane for source in sources if source.shed_at > since},
            {source.lane: source.keys_since(since) for source in sources},
            jobs,
            partial(fingerprint, dialect=hooks.dialect.name),
            costliest,
            lambda hold: sites.described(hold.site),
        )
        return diagnosis.diagnose(scene, context)

    def _engine(self, hooks: Hooks, scene: Scene) -> snapshot.Engine:
        return snapshot.Engine(
            scene.engine,
            scene.size,
            scene.capacity,
            scene.capacity - scene.shared,
            len(scene.holds),
            sum(lane.waiting for lane in self._lanes(scene)),
            scene.breaker,
            hooks.statements.max_connections,
        )

    def _lanes(self, scene: Scene) -> Iterator[snapshot.Lane]:
        for lane in scene.lanes:
            yield snapshot.Lane(
                scene.engine,
                lane.spec.name,
                lane.spec.tier.value,
                len(lane.holds),
                lane.waiting and lane.waiting + self._at_entrance(lane.spec),
                lane.limit,
                lane.breaker,
                lane.refused,
                lane.would_refuse,
            )


def _holders(hooks: Hooks, scene: Scene, worker: str) -> Iterator[snapshot.Holder]:
    for hold in scene.holds:
        yield snapshot.Holder(
            scene.engine,
            hold.lane.name,
            hold.age,
            hold.sql / hold.age if hold.age else 0.0,
            None if hold.running is None else fingerprint(hold.running, hooks.dialect.name),
            sites.described(hold.site),
            hold.leaked,
            worker,
        )


def _statements(hooks: Hooks, scene: Scene, now: float) -> Iterator[snapshot.Statement]:
    rows = [
        (shape, lane.spec.name, cost.calls, cost.seconds, cost.slowest, 0)
        for shape, lane, cost in hooks.statements.ledger.recent(now)
    ]
    rows += [
        (h.running, h.lane.name, 1, h.running_for, h.running_for, 1)
        for h in scene.holds
        if h.running
    ]
    rows.sort(key=lambda row: -row[3])
    read: set[Shape] = set()
    for shape, lane, *figures in rows:
        if len(read) < SHAPES_READ:
            read.add(shape)
        if shape in read:
            text = fingerprint(shape, hooks.dialect.name)
            yield snapshot.Statement(scene.engine, text, [lane], *figures)  # type: ignore[arg-type]
