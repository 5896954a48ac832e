"""The parts of a guard, wired together."""

from functools import cache, partial
from itertools import chain
from typing import Any

from prometheus_client import CollectorRegistry
from sqlalchemy.engine import Engine

from dbguard._asgi.callers import Callers
from dbguard._asgi.services import Services
from dbguard._cache.cache import Cache
from dbguard._cache.caching import Caching
from dbguard._cache.filter.known_keys import KnownKeys
from dbguard._cache.invalidation import Invalidations, Receipt
from dbguard._core.clock import Clock
from dbguard._core.flags import Mode, RuntimeFlags
from dbguard._core.lifecycle import Lifecycle
from dbguard._core.log import logger
from dbguard._core.policy import Tier
from dbguard._core.rules import Rules
from dbguard._core.settings import NOT_GIVEN, Per
from dbguard._core.tags import digests
from dbguard._core.waiting import Parker, ThreadParker, run_blocking
from dbguard._database.columns import Column
from dbguard._database.engines import Engines
from dbguard._database.sessions import Sessions
from dbguard._fleet_identity import FleetIdentity
from dbguard._jobs.lease import Lease, board_of
from dbguard._jobs.runner import JobRunner
from dbguard._lanes.block import LaneServices
from dbguard._lanes.names import Names
from dbguard._monitor import Monitor
from dbguard._monitoring.active_controls import ActiveControls
from dbguard._monitoring.catalog import LaneCatalog
from dbguard._shared.host import former
from dbguard._shared.host.store import HostStore
from dbguard._shared.redis.store import RedisStore
from dbguard._shared.store import Store
from dbguard._telemetry.metrics import Metrics


class Components:
    """Builds the parts. Where two need each other, the earlier gets a lambda for the later."""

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
        per: Per | None,
        callers: Callers | None,
        registry: CollectorRegistry,
    ) -> None:
        self.time = Clock()
        self.clock = clock = self.time.now
        self.lifecycle = Lifecycle()
        self.flags = flags = RuntimeFlags(mode)
        self.rules = Rules()
        self.lanes = LaneCatalog(deadline, lambda: self.engines.first_door())
        self.identity = identity = FleetIdentity(given_name, first)
        self.name = name = identity.name
        self.store = store = self._open_store(redis, redis_bytes)
        flags.refresh = store.catch_up
        self.engines = Engines(
            clock,
            flags,
            lambda: self.invalidations.committed(),
            lambda: self.monitor.start(),
            store,
        )
        self.cache = Cache(
            cache_bytes,
            clock,
            store,
            identity.reader if store.remote else identity.host_reader,
            self.engines.sheds,
            lambda tags: self.invalidations.announce(tags),
        )
        databases = Sessions(self.engines.held)
        self.invalidations: Invalidations = Invalidations(
            store, self.cache.memory, clock, self.engines.held, self.engines.install
        )
        self.caching = Caching(self.cache, databases, flags)
        self.job_runner = JobRunner(
            self._lease, clock, flags, None if per is NOT_GIVEN else per, self._job_called
        )
        self.metrics: Metrics = Metrics(
            registry,
            name,
            self.lifecycle,
            self.engines,
            self.cache.sizes,
            self.job_runner.figures,
            lambda: self.monitor.kind(),
            self.lanes.critical.copy,
        )
        self.services = Services(
            self.rules,
            self.engines,
            self.cache,
            databases,
            per,
            self.invalidations,
            flags,
            self.lifecycle,
            self.lanes.route_state,
            self.metrics.counter,
            self.job_runner.without_lifespan,
            callers,
        )
        self.lane_names = Names(
            self.lanes.named_state, self.metrics.counter, deadline, self._keep_reserve
        )
        self.lane_services = LaneServices(flags, self._start_lanes, self.engines.held)
        self.controls: ActiveControls = ActiveControls(
            flags,
            store,
            self.lanes,
            lambda: [*chain(*self.services.targets.values())],
            self.job_runner.jobs,
            self.time.unix,
        )
        self.monitor: Monitor = Monitor(self)
        self.rules.watchers.append(self._divide)
        self._plan_lifecycle()

    def _open_store(self, redis: Any, bound: int) -> Store:
        if redis is None:
            host = HostStore(bound, self.identity.file_names)
            self.identity.on_change = host.renamed
            return host
        reporter = cache(lambda: self.engines.reporter("redis"))
        return RedisStore(
            redis, self.name, bound, lambda *change: reporter()("", *change), self.identity.claimed
        )

    def known_keys(
        self, name: str, select: object, every: float, engine: Engine | None
    ) -> KnownKeys:
        column = Column(select, lambda: engine or self.engines.first())
        return KnownKeys(self.caching.known_keys(name, column, every))

    async def confirm(self, receipt: Receipt, parker: Parker) -> None:
        """Wait for the workers to have an invalidation, and raise in a script if they do not."""
        sent, shared = await receipt.wait(parker), self.store
        if self.services.targets:  # An app lives on to repeat it, and must not fail with Redis.
            return
        if isinstance(shared, RedisStore) and not sent:
            raise ConnectionError(
                shared.conflict
                or "Redis is unavailable, so no worker has heard of this invalidation."
            )
        # A guard without an engine may still have loaded entries of its own.
        loaded = any(source.wanted for source in list(self.cache.sources))
        nameless = not (self.identity.database() or self.identity.named or loaded)
        if isinstance(shared, HostStore) and (not sent or (nameless and shared.file.alone)):
            raise ConnectionError(
                "No worker has heard of this invalidation. Without Redis, workers are found in "
                "dbguard's folder by their database, so pass the app's engine to Guard(...)."
            )

    def invalidate(self, tag: str) -> tuple[bool, bool]:
        """Return whether any entry was known to have `tag`, and whether the fleet has heard."""
        (hashed,) = digests([tag])
        known = self.invalidations.knows(hashed)
        receipt = self.invalidations.invalidate((hashed,), False)
        return known, run_blocking(receipt.wait(ThreadParker()))

    def _plan_lifecycle(self) -> None:
        life, store = self.lifecycle, self.store
        life.on_start += [self._check_identity, self._divide, self.monitor.start]
        life.on_close += [self.monitor.stop, self.caching.close]
        parts: list[Any] = [
            self.engines,
            self.caching,
            self.metrics,
            store,
            self.monitor,
            self.job_runner,
            self.controls,
            self.lane_services,
        ]
        life.after_fork += [part.after_fork for part in parts]
        if isinstance(store, RedisStore):
            life.on_start.append(lambda: store.link.start())  # It brings the controls.
            life.during_lifespan.append(store.connected)
        life.during_lifespan += [
            self.metrics.running,
            self.monitor.running,
            self.caching.running,
            self.job_runner.running,
        ]
        life.on_close += [self.metrics.publish, self.engines.close, self.metrics.close]
        if store.remote:
            life.on_exit(store.close)  # A script's last commands may still be unsent.
        else:
            life.on_close.append(store.close)

    def _lease(self, job: str) -> Lease:
        self.engines.install()  # Even a guard that is off keeps a run that must end from the pool.
        if self.store.remote:
            return Lease(self.store, job, lambda: f"{board_of(job)}:lease", dict, self.clock)
        names = partial(self.identity.job_names, job)
        return Lease(
            self.store, job, lambda: names()[0], lambda: former.schedule(names()), self.clock
        )

    def _check_identity(self) -> None:
        if self.store.remote or self.job_runner.jobs or any(x.tagged for x in self.cache.sources):
            self.identity.check()

    def _job_called(self) -> None:
        self.identity.check()
        self.monitor.start()

    def _divide(self) -> None:
        self.engines.divide(any_critical=self.rules.any_critical)

    def _keep_reserve(self) -> None:
        """A critical lane gets a reserved connection, as a critical route does."""
        self.rules.critical_lane = True
        self._divide()

    async def _start_lanes(self, tier: Tier, parker: Parker | None) -> None:
        """Join the fleet when a lane is first entered, since a task worker has no lifespan."""
        if self.lifecycle.closed:
            return
        self.lifecycle.start()
        # A task worker often imports its web app's guard, on which routes are declared.
        unused_rules = self.rules.declared and not self.services.has_middleware
        if unused_rules and tier is not Tier.BACKGROUND:
            logger.warning(
                "critical() and protect() apply to nothing here, since this process has no "
                "GuardMiddleware. Give a lane its tier with guard.lane(name, tier=...)."
            )
        if isinstance(self.store, RedisStore) and parker is not None:
            await self.store.started(parker)  # One of the controls may degrade this lane.
