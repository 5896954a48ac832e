"""Puts a gate in front of one engine's pool."""

import contextlib
import math
import weakref
from asyncio import current_task
from collections.abc import Callable
from functools import partial
from typing import Any

from anyio import to_thread
from sqlalchemy.engine import Engine
from sqlalchemy.pool import NullPool, Pool, PoolProxiedConnection
from sqlalchemy.util import greenlet_spawn

from dbguard._admission import checkout
from dbguard._admission.admission import Admission
from dbguard._admission.door import Door
from dbguard._admission.hold import LASTING
from dbguard._admission.permit import Permit, Slot
from dbguard._core.context import OUTSIDE, RequestContext, current
from dbguard._core.errors import ConnectionOverloaded, DatabaseOverloaded, caused_by_overload
from dbguard._core.log import LogOnce
from dbguard._core.policy import SLOW, Tier
from dbguard._core.tasks import own_number, running_loop
from dbguard._core.waiting import Parker
from dbguard._database import full_server, private, replicas, sites
from dbguard._database.budget import Board
from dbguard._database.commits import Commits
from dbguard._database.failures import Failures
from dbguard._database.identity import is_in_memory
from dbguard._database.links import KEY, Link
from dbguard._database.overrides import listen, override
from dbguard._database.server import Server, Services
from dbguard._database.servers.base import autocommits
from dbguard._database.servers.kinds import classify
from dbguard._database.statements import Statements
from dbguard._monitoring.snapshot import Inside, Lag

_HOOKS = "_dbguard_hooks"

Connect = Callable[[], PoolProxiedConnection]


def hooks_of(engine: Engine) -> "Hooks | None":
    # The dialect is what an engine shares with its `execution_options()` copies for life.
    hooks: Hooks | None = getattr(engine.dialect, _HOOKS, None)
    return hooks


class Hooks:
    """Wraps one engine's pool, since no event fires before a checkout blocks or after a checkin.

    The engine keeps its hooks alive, not the other way round.
    """

    reserve: int | None = None
    """The reserve that the user has set."""
    freed_at = -math.inf
    """When its idle connections were last closed for the sake of another engine."""

    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        board: Board,
        services: Services,
    ) -> None:
        self.name, self.admission = admission.name, admission
        if hasattr(engine.pool, _HOOKS):
            raise ValueError(
                f'engine "{self.name}" shares its pool with one that is guarded already'
            )
        self.engine = weakref.ref(engine)
        self.dialect, self.blocking = engine.dialect.name, not engine.dialect.is_async
        self._services, self.url = services, engine.url
        # The callback takes an engine that has been dropped off the list of those in use.
        listing = weakref.ref(self, lambda gone: services.in_use.pop(gone, None))
        self.server = server = Server(engine, admission, board, services, listing)
        self.health, self.gated = server.health, server.gated
        # A route keeps its door for good, so the door must not keep the engine alive.
        try_to_connect = partial(_try_to_connect, self.engine)
        self.door = Door(admission, try_to_connect, blocking=self.blocking)
        weakref.finalize(self, self.door.close).atexit = False
        self._commits = Commits(engine.dialect, services.on_commit)
        self._failures = Failures(admission, server.health)
        self._statements = Statements(
            admission, server, self._commits, self._failures, partial(replicas.pace, self)
        )
        self.stats = self._statements.stats
        self._in_memory, self._driver = is_in_memory(engine), f"{self.dialect}+{engine.driver}"
        self._log = LogOnce(f'Database "{self.name}"')
        self._installed = False
        self._undo, self._unwrap = contextlib.ExitStack(), contextlib.ExitStack()
        override(engine.dialect, {_HOOKS: self}, self._undo)
        override(engine.pool, {_HOOKS: self}, self._undo)

    def install(self) -> None:
        """Start to take part in checkouts and statements."""
        if self._installed or (engine := self.engine()) is None:
            return
        self._installed = True
        self.server.hook(engine, self._undo)
        self._commits.hook(self._undo)
        self._statements.hook(engine.dialect, self._undo)
        listen(lambda: engine.dialect, "handle_error", self._failures.of_connection, self._undo)
        self._wrap(engine.pool)

    def forget(self) -> None:
        """Start afresh, as if the engine had not been used."""
        self.admission.after_fork()
        self.stats.clear()
        if self.server.fleet is not None:
            self.server.fleet.after_fork()

    def remove(self) -> None:
        """Leave the engine as it was found. Those who wait at the gate go on to the pool."""
        self._unwrap.close()
        self._undo.close()
        self.server.remove()
        self.door.close()
        with self.admission.locked() as now:
            for slot in self.admission.waiters():
                self.admission.gate.force(slot, now)
                self.admission.wake(slot)

    def after_fork(self) -> None:
        self.admission.after_fork()
        self.server.after_fork()

    @property
    def max_connections(self) -> int | None:
        return self.server.links.max_connections

    @property
    def pooled(self) -> bool:
        """Whether a pooler may stand before the server. One is assumed until a ping shows none."""
        return self.server.watched and self.server.links.pooled is not False

    @property
    def fleet_budget(self) -> float:
        return math.inf if (fleet := self.server.fleet) is None else fleet.budget

    @property
    def lag(self) -> Lag | None:
        return next((each.lag for each in self.server.replicas if each.own is self), None)

    @property
    def inside(self) -> Inside | None:
        return None if (look := self.server.watcher.recent) is None else look.inside

    @property
    def answers(self) -> bool | None:
        look = self.server.watcher.recent
        return not self.server.watched or (None if look is None else look.inside is not None)

    def _wrap(self, pool: Pool) -> None:
        connect, recreate = pool.connect, pool.recreate

        def recreate_gated() -> Pool:
            self.server.errands.drop_spare()
            self._wrap(new := recreate())
            return new

        self._unwrap = contextlib.ExitStack()  # An old pool's connections may have yet to return.
        self.server.errands.new_pool, self.server.pings.connect = recreate, connect
        override(pool, {"recreate": recreate_gated, _HOOKS: self}, self._unwrap)
        if self.gated:
            returning = self._returning(getattr(pool, private.RETURN), isinstance(pool, NullPool))
            override(
                pool, {"connect": self._gate(connect), private.RETURN: returning}, self._unwrap
            )

    def _gate(self, connect: Connect) -> Connect:
        admission, flags, blocking = self.admission, self.admission.flags, self.blocking
        door, server, errands, clock = self.door, self.server, self.server.errands, admission.clock
        ref, current_request, record_of = weakref.ref, current.get, private.record_of
        plain_kind, watched_kind = private.PooledConnection, self._commits.watched_kind

        # A closure, since the interpreter calls that faster than a method or a partial.
        def connect_gated() -> PoolProxiedConnection:
            loop, request = running_loop(), current_request()
            task_id = 0 if loop is None else id(current_task(loop))
            run = None if request is None else request.job
            if run is not None:
                run.check_connection()
            if flags.overridden and flags.mode == "off":
                return connect()
            errands.loop = loop
            if request is None or (state := request.stage) is None:
                request, state, owner, slot = OUTSIDE, OUTSIDE.route_state, own_number(), None
            else:
                if state.door is not door or (blocking and task_id):
                    door.note_use(request, state, on_loop=bool(task_id))
                owner = request.owner
                if server.replicas:
                    replicas.pace(self, request)
                other_task = task_id and request.task is not None and task_id != id(request.task)
                if other_task and state.lane.tier is Tier.CRITICAL and not blocking:
                    errands.wait(checkout.spare_the_reserve(admission, errands.parker()))
                    state = request.stage or OUTSIDE.route_state
                slot = door.claim(request, state)
            if slot is None:
                slot = admission.take(state.lane, owner, request)
                if slot.stage != "running":
                    slot = self._wait(slot, request, task_id)
            if server.asleep:  # After the slot is taken, so that a round cannot miss it.
                server.wake()
            try:
                if run is not None:
                    run.check_connection()
                connection: Any = connect()
            except BaseException as error:
                slot, connection = self._retry(connect, request, slot, task_id, error)
            record, gate, lane, permit = record_of(connection), admission.gate, slot.lane, Permit()
            permit.slot, permit.lane, permit.task_id, permit.since = slot, lane, task_id, clock()
            permit.link = record.info.get(KEY) or server.links.add(record)
            record.dbguard_permit = connection.dbguard_permit = slot.permit = permit
            if type(connection) is plain_kind:
                connection.__class__ = watched_kind
            slot.used = True
            # A pooler accepts connections even if its server is down, so wait for an answer there.
            if slot.stage != "running" or not (gate.breaker.closed or self.pooled):
                admission.soon(partial(gate.connected, slot))
            if lane.to_trace > 0:
                lane.to_trace -= 1
                permit.site = sites.nearest()
            if server.replicas:
                replicas.note_read(self, permit, request)
            if request is not OUTSIDE:
                permit.request = ref(request.holder or request)
                request.checkouts += 1
                state.ahead.discard(owner)
            return connection  # type: ignore[no-any-return]

        return connect_gated

    def _returning(self, put_back: Callable[[Any], None], unpooled: bool) -> Callable[[Any], None]:
        admission, returned, pings = self.admission, self.admission.release, self.server.pings

        def put_back_gated(record: Any) -> None:
            if (permit := getattr(record, "dbguard_permit", None)) is None:
                return put_back(record)
            record.dbguard_permit, permit.returned, slot = None, True, permit.slot
            try:
                try:
                    if permit.link.needs_care or pings.wanted or permit.unseen > 0:
                        self._look_after(record, permit, reused=not unpooled)
                finally:
                    # Before the slot, or the next waiter would find no connection.
                    put_back(record)
                if slot.lane.critical and permit.sql and not permit.lost:
                    admission.sample(slot.lane, permit.sql)
                if not admission.gate.breaker.closed and permit.sql and not permit.lost:
                    admission.soon(partial(admission.gate.connected, slot))
            finally:
                slot.permit = None
                returned(slot)
            return None

        return put_back_gated

    def _look_after(self, record: Any, permit: Permit, *, reused: bool) -> None:
        """Ping on a connection that is returning, or close it if it has had a cancel."""
        link, connection, server = permit.link, record.dbapi_connection, self.server
        if connection is None:  # It has been closed or detached.
            return
        try:
            request = permit.slot.request()
            # A raw cursor was used, and what it may have written needed no commit.
            if permit.unseen > 0 and request and autocommits(self._commits.dialect, connection):
                request.note_write(stored=True)
            if link.fresh:
                self._say_what_is_missing(link)
            if not server.watched:
                link.fresh = False
            elif not link.spent and (link.refused_write or not permit.lane.critical):
                server.pings.send(connection, link, reused=reused)
                link.fresh = server.links.pooled is None
            link.needs_care = link.fresh
        except Exception as error:
            self._log.problem("a connection could not be looked after", error)
        finally:
            if link.spent and not self._in_memory:
                record.invalidate()

    def _say_what_is_missing(self, link: Link) -> None:
        if self.dialect == "sqlite":
            return
        if not self.server.watched:
            missing = ["stop statements, look for locks or close dead connections"]
        else:
            stops = link.session if self.server.database.stops_from_side else link.cancel
            missing = ["stop statements on the server"] * (stops is None)
            missing += ["free a caller who waits on a dead connection"] * (link.socket is None)
        if missing:
            cannot = " or ".join(missing)
            self._log.problem(f"with {self._driver}, dbguard queues requests but cannot {cannot}")

    def _retry(
        self,
        connect: Connect,
        request: RequestContext,
        slot: Slot,
        task_id: int,
        error: BaseException,
    ) -> tuple[Slot, PoolProxiedConnection]:
        """If the server has no room, free another engine's connection, or wait for an open one."""
        admission, gate, spec = self.admission, self.admission.gate, slot.lane.spec
        protected = spec.tier is Tier.PROTECTED and request.can_refuse(task_id)
        began, asked = admission.clock(), slot.asked
        try:
            while (verdict := classify(error, connecting=True)) and verdict[0] == "no room":
                now = admission.clock()
                others = full_server.rivals(self, self._services.all(), error)
                if not admission.flags.enforcing or now > asked + gate.pool_timeout:
                    self.health.full_at = now
                    break
                if not full_server.give_up_idle(self, others, now):
                    self.health.full_at = now  # Until now, it has been no trouble to anyone.
                    open_ = (
                        sum(not x.idle for x in admission.slots()) - 1 + self.server.links.idle()
                    )
                    # Another engine's connections will fall idle, and may be opening or closing.
                    soon = any(now - began < LASTING or x.server.links.entries() for x in others)
                    # A job has nothing to fall back on, and the server may be full only briefly.
                    parker = self.parker() if soon or spec.tier is Tier.BACKGROUND else None
                    if not (open_ or parker) or (protected and now > asked + spec.max_wait):
                        break
                    admission.soon(partial(gate.server_full, max(1, open_)))
                    admission.release(slot)
                    if not open_ and parker is not None:
                        self.server.errands.wait(parker.park(SLOW / 2))
                    slot = self._wait(admission.take(spec, slot.owner, request), request, task_id)
                    self.server.wake()
                try:
                    return slot, connect()
                except BaseException as again:
                    error = again
            self._failures.of_checkout(error, slot)
            raise error
        except BaseException:
            admission.release(slot)
            raise

    def _wait(self, slot: Slot, request: RequestContext, task_id: int) -> Slot:
        flow = checkout.wait(self.admission, slot, request, task_id, self.parker())
        try:
            return self.server.errands.wait(flow)
        except DatabaseOverloaded as refusal:
            if self._driver.endswith("asyncpg") and not self.admission.gate.breaker.closed:
                raise ConnectionOverloaded(str(refusal), refusal.reason) from None
            raise

    def parker(self) -> Parker | None:
        """None for sync code on the event loop, which must not wait."""
        if self.blocking and running_loop() is not None:
            return None
        return self.server.errands.parker()


async def _try_to_connect(reference: Callable[[], Engine | None]) -> None:
    """Raises `Overloaded` unless the database can be reached, as far as a checkout shows."""
    if (engine := reference()) is None:
        return
    pool, is_async = engine.pool, engine.dialect.is_async

    def connect() -> None:
        pool.connect().close()

    try:
        if running_loop() is not None:
            await (greenlet_spawn(connect) if is_async else to_thread.run_sync(connect))
        elif not is_async:
            connect()
    except Exception as error:
        if caused_by_overload(error):  # Other errors are left for the handler to meet.
            raise
