"""The parts of a guard, wired together."""

from functools import partial
from itertools import chain
from typing import Any

from prometheus_client import CollectorRegistry
from sqlalchemy.engine import Engine

from dbguard._adapters.files import FileLease
from dbguard._adapters.host import Host
from dbguard._adapters.ledger_file import FileLedger
from dbguard._adapters.redis.controls import RedisControls
from dbguard._adapters.redis.filters import RedisFilter
from dbguard._adapters.redis.invalidations import RedisInvalidations
from dbguard._adapters.redis.jobs import RedisLease
from dbguard._adapters.redis.ledger import RedisLedger
from dbguard._adapters.redis.store import START_UP_WAIT, RedisStore
from dbguard._asgi.callers import Callers
from dbguard._asgi.services import Services
from dbguard._cache.cache import Cache
from dbguard._cache.caching import Caching
from dbguard._cache.filter.known_keys import KnownKeys
from dbguard._cache.invalidation import Invalidations, Receipt
from dbguard._core.clock import Clock
from dbguard._core.flags import SECRET, Mode, RuntimeFlags
from dbguard._core.ledger import SharedLedger
from dbguard._core.lifecycle import Lifecycle
from dbguard._core.log import logger
from dbguard._core.policy import Tier
from dbguard._core.rules import Rules
from dbguard._core.settings import NOT_GIVEN, Per
from dbguard._core.tags import digest, digests
from dbguard._core.waiting import Parker, ThreadParker, run_blocking
from dbguard._database.columns import Column
from dbguard._database.engines import Engines
from dbguard._database.sessions import Sessions
from dbguard._fleet_identity import FleetIdentity
from dbguard._jobs.lease import Lease
from dbguard._jobs.runner import JobRunner
from dbguard._lanes.block import LaneServices
from dbguard._lanes.names import Names
from dbguard._monitor import Monitor
from dbguard._monitoring.active_controls import ActiveControls
from dbguard._monitoring.catalog import LaneCatalog
from dbguard._shared.host.store import HostStore
from dbguard._shared.redis import store as on_redis
from dbguard._shared.store import Store
from dbguard._telemetry.prometheus.metrics import Metrics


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
        self.engines = Engines(
            clock,
            flags,
            lambda *change: self.metrics.breaker_changed(*change),
            lambda: self.invalidations.committed(),
            lambda: self.monitor.start(),
            self.ledger,
        )
        self.redis = None
        if redis is not None:
            report = partial(self.engines.reporter("redis"), "")
            self.redis = RedisStore(
                redis, name, redis_bytes, clock, report, identity.claimed, identity.reader
            )
        self.store: Store
        if redis is None:
            self.store = HostStore(redis_bytes, identity.file_names)
        else:
            self.store = on_redis.RedisStore(
                redis, name, redis_bytes, lambda *_: None, identity.claimed
            )
        self.cache = Cache(
            cache_bytes,
            clock,
            self.redis,
            self.engines.sheds,
            lambda tags: self.invalidations.announce(tags),
        )
        self._choose_fleet()
        databases = Sessions(self.engines.held)
        self.invalidations: Invalidations = Invalidations(
            self.cache.store, clock, self.engines.held, self._publish
        )
        self.caching = Caching(self.cache, databases, flags)
        self.job_runner = JobRunner(
            self._lease, clock, flags, None if per is NOT_GIVEN else per, self._job_called
        )
        self.metrics: Metrics = Metrics(
            registry,
            name,
            self.lifecycle,
            self.engines.gates,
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
        self._wire_monitoring()
        self.rules.watchers.append(self._divide)
        self._plan_lifecycle()

    def _choose_fleet(self) -> None:
        """Pick how this worker reaches the others: through Redis, or through this host's files."""
        self._shared_tags: Host | RedisInvalidations
        self._shared_controls: Host | RedisControls
        secret = {SECRET: self.flags.secret}
        if self.redis is None:
            self._shared_tags = self._shared_controls = Host(self.file_name, self.cache, secret)
            self.flags.refresh = self._shared_controls.refresh
        else:
            self._shared_tags = RedisInvalidations(self.redis, self.cache)
            self._shared_controls = RedisControls(self.redis, secret)

    def _wire_monitoring(self) -> None:
        self.controls: ActiveControls = ActiveControls(
            self.flags,
            self._shared_controls,
            self.lanes,
            lambda: [*chain(*self.services.targets.values())],
            self.job_runner.jobs,
            self.time.unix,
        )
        self.monitor: Monitor = Monitor(self)

    def known_keys(
        self, name: str, select: object, every: float, engine: Engine | None
    ) -> KnownKeys:
        column = Column(select, lambda: engine or self.engines.first())
        shared = None if self.redis is None else RedisFilter(self.redis, f"filter\n{name}", every)
        kept = self.caching.known_keys(name, column, every, shared)
        if shared is not None:
            shared.follow(kept.take)
        return KnownKeys(kept)

    async def confirm(self, receipt: Receipt, parker: Parker) -> None:
        """Wait for the workers to have an invalidation, and raise in a script if they do not."""
        sent, shared = await receipt.wait(parker), self._shared_tags
        if self.services.targets:  # An app lives on to repeat it, and must not fail with Redis.
            return
        if self.redis is not None and not sent:
            raise ConnectionError(
                self.redis.conflict
                or "Redis is unavailable, so no worker has heard of this invalidation."
            )
        # A guard without an engine may still have loaded entries of its own.
        loaded = any(source.wanted for source in list(self.cache.sources))
        nameless = not (self.identity.database() or self.identity.named or loaded)
        if isinstance(shared, Host) and (not sent or (nameless and shared.alone)):
            raise ConnectionError(
                "No worker has heard of this invalidation. Without Redis, workers are found in "
                "dbguard's folder by their database, so pass the app's engine to Guard(...)."
            )

    def invalidate(self, tag: str) -> tuple[bool, bool]:
        """Return whether any entry was known to have `tag`, and whether the fleet has heard."""
        (hashed,) = digests([tag])
        known = self.cache.store.has_tag(hashed) or self._shared_controls.knows_tag(hashed)
        receipt = self.invalidations.invalidate((hashed,), False)
        return known, run_blocking(receipt.wait(ThreadParker()))

    def _publish(self, tags: tuple[str, ...]) -> Receipt:
        self.engines.install()  # Even a guard that is off must see the commit that may follow.
        return self._shared_tags.publish(tags)

    def file_name(self, of: str = "") -> str:
        """Tell this app's files from those of others. In Redis, the key prefix does that."""
        return of if self.redis else digest(f"{self.name}\n{self.identity.database()}{of}")

    def _plan_lifecycle(self) -> None:
        life, redis = self.lifecycle, self.redis
        life.on_start += [self._check_identity, self._divide, self.monitor.start]
        life.on_close += [self.monitor.stop, self.caching.close]
        parts: list[Any] = [
            self.engines,
            self.caching,
            self.metrics,
            redis,
            self.store,
            self._shared_tags,
            self._shared_controls,
            self.monitor,
            self.job_runner,
            self.controls,
            self.lane_services,
        ]
        life.after_fork += [part.after_fork for part in parts if part is not None]
        if redis is not None:
            life.on_start.append(lambda: redis.connection.start())  # It brings the controls.
            life.during_lifespan.append(redis.connected)
            life.on_exit(self._shared_tags.close)  # A script's last commands may still be unsent.
        else:
            life.on_close.append(self._shared_tags.close)
        life.during_lifespan += [
            self.metrics.running,
            self.monitor.running,
            self.caching.running,
            self.job_runner.running,
        ]
        life.on_close += [
            self.metrics.publish,
            self.engines.close,
            self.metrics.close,
            self.store.close,
        ]

    def ledger(self, database: str) -> SharedLedger:
        if self.redis is None:
            return FileLedger(digest(f"{self.name}\n{database}"))
        return RedisLedger(self.redis, database)

    def _lease(self, job: str) -> Lease:
        self.engines.install()  # Even a guard that is off keeps a run that must end from the pool.
        if self.redis is None:
            return FileLease(
                lambda: digest(f"{self.name}\n{self.identity.database()}\n{job}"),
                digest(f"{self.name}\n{self.identity.former}\n{job}"),
                f"job {job}",
                self.clock,
            )
        return RedisLease(self.redis, digest(job), self.clock)

    def _check_identity(self) -> None:
        if self.redis or self.job_runner.jobs or any(x.tagged for x in self.cache.sources):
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
        if self.redis is not None and parker is not None:
            # The controls arrive with the connection, and one of them may degrade this lane.
            await self.redis.connection.tried.wait(parker, START_UP_WAIT)
