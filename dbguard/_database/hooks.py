"""Puts a gate in front of one engine's pool."""

import contextlib
import math
import weakref
from asyncio import AbstractEventLoop, current_task
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from anyio import to_thread
from sqlalchemy import event
from sqlalchemy.engine import Engine, ExceptionContext
from sqlalchemy.pool import Pool, PoolProxiedConnection
from sqlalchemy.util import greenlet_spawn

from dbguard._admission import checkout
from dbguard._admission.admission import Admission
from dbguard._admission.door import Door
from dbguard._admission.permit import Permit, Slot
from dbguard._core.context import OUTSIDE, RequestContext, current
from dbguard._core.errors import Overloaded, Reason, caused_by_overload, copy_of, mark
from dbguard._core.flags import RuntimeFlags
from dbguard._core.ledger import SharedLedger
from dbguard._core.policy import SLOW, Tier
from dbguard._core.tasks import own_number, running_loop
from dbguard._core.waiting import Parker
from dbguard._database import pools, private, sites
from dbguard._database.commits import Commits
from dbguard._database.overrides import override
from dbguard._database.private import record_of
from dbguard._database.server import Server
from dbguard._database.servers.base import Kind
from dbguard._database.servers.kinds import classify
from dbguard._database.sessions import permit_of
from dbguard._database.statements import Statements
from dbguard._monitoring.snapshot import Blocker, Inside

_HOOKS = "_dbguard_hooks"
TRACED_FOR = 600.0
"""Seconds after a lane's last slow hold for which the line of each checkout is looked up."""

Connect = Callable[[], PoolProxiedConnection]


def hooks_of(engine: Engine) -> "Hooks | None":
    # The dialect is what an engine shares with its `execution_options()` copies for life.
    hooks: Hooks | None = getattr(engine.dialect, _HOOKS, None)
    return hooks


class Hooks:
    """Wraps one engine's pool, since no event fires before a checkout blocks or after a checkin.

    The engine keeps its hooks alive, not the other way round.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        admission: Admission,
        flags: RuntimeFlags,
        on_commit: Callable[[], None],
        on_use: Callable[[], None],
        ledger: Callable[[], SharedLedger],
    ) -> None:
        if hasattr(engine.pool, _HOOKS):
            raise ValueError(f'engine "{name}" shares its pool with one that is guarded already')
        self.name = name
        self.admission = admission
        self.engine = weakref.ref(engine)
        self.blocking = not engine.dialect.is_async
        self.dialect = engine.dialect.name
        self.gated = pools.can_run_out(engine.pool)
        self._flags, self._on_use = flags, on_use
        self.door = Door(admission, self._try_to_connect, blocking=self.blocking)
        self._undo = contextlib.ExitStack()
        self._server = Server(engine, admission, ledger, self._undo)
        self.health = self._server.health
        self._commits = Commits(engine.dialect, on_commit, self._undo)
        self._wrap(engine.pool)
        listener = (engine.dialect, "handle_error", self._failed)
        event.listen(*listener)
        self._undo.callback(event.remove, *listener)
        self.stats = Statements(
            engine, admission, flags, self._commits, self._server, self._undo, gated=self.gated
        ).stats
        override(engine.dialect, {_HOOKS: self}, self._undo)

    def forget(self) -> None:
        """Start afresh, as if the engine had not been used."""
        self.admission.after_fork()
        self.stats.clear()
        if (supervisor := self._server.supervisor) is not None:
            supervisor.fleet.after_fork()

    def remove(self) -> None:
        self._unwrap.close()
        self._undo.close()

    def after_fork(self) -> None:
        self.admission.after_fork()
        self._server.after_fork()

    @property
    def max_connections(self) -> int | None:
        return None if (links := self._server.links) is None else links.max_connections

    @property
    def pooled(self) -> bool:
        """Whether a pooler may stand before the server. One is assumed until a ping shows none."""
        return (links := self._server.links) is not None and links.pooled is not False

    @property
    def fleet_budget(self) -> float:
        return math.inf if (each := self._server.supervisor) is None else each.fleet.budget

    @property
    def inside(self) -> Inside | None:
        return None if (each := self._server.supervisor) is None else each.watcher.inside

    @property
    def answers(self) -> bool | None:
        return (each := self._server.supervisor) is None or each.watcher.answers

    def end_session(self, blocker: Blocker, loop: AbstractEventLoop) -> Future[bool]:
        return self._server.end_session(blocker, loop)

    def _wrap(self, pool: Pool) -> None:
        connect, recreate = pool.connect, pool.recreate

        def recreate_gated() -> Pool:
            self._server.disposed()
            new = recreate()
            self._wrap(new)
            return new

        self.pool = self._server.pool = pool
        self._server.new_pool, self._server.pings.connect = recreate, connect
        self._unwrap = contextlib.ExitStack()
        override(pool, {"recreate": recreate_gated, _HOOKS: self}, self._unwrap)
        if self.gated:
            returning = self._returning(getattr(pool, private.RETURN))
            gated = {"connect": self._gate(connect), private.RETURN: returning}
            override(pool, gated, self._unwrap)

    def _gate(self, connect: Connect) -> Connect:
        admission, flags, blocking = self.admission, self._flags, self.blocking
        door, pings, clock = self.door, self._server.pings, admission.clock
        ref, current_request = weakref.ref, current.get
        errands, links, supervisor = (
            self._server.errands,
            self._server.links,
            self._server.supervisor,
        )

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
            if supervisor is not None and not supervisor.running:
                supervisor.start()
                self._on_use()
            if request is None or (state := request.stage) is None:
                request, state, owner, slot = OUTSIDE, OUTSIDE.route_state, own_number(), None
            else:
                if state.door is not door or (blocking and task_id):
                    door.note_use(request, state, on_loop=bool(task_id))
                owner = request.owner
                other_task = task_id and request.task is not None and task_id != id(request.task)
                if other_task and state.lane.tier is Tier.CRITICAL and not blocking:
                    errands.wait(checkout.spare_the_reserve(admission, errands.parker()))
                    state = request.stage or OUTSIDE.route_state
                slot = door.claim(request, state)
            if slot is None:
                slot = admission.take(state.lane, owner, request)
                if slot.stage != "running":
                    slot = self._wait(slot, request, task_id)
            try:
                if run is not None:
                    run.check_connection()
                connection = connect()
            except BaseException as error:
                slot, connection = self._retry(connect, request, slot, task_id, error)
            record, gate, now = record_of(connection), admission.gate, clock()
            record.dbguard_permit = slot.permit = permit = Permit(slot, owner, task_id, now)
            slot.used = True
            # A pooler accepts connections even if its server is down, so wait for an answer there.
            if slot.stage != "running" or not (gate.breaker.closed or self.pooled):
                admission.soon(partial(gate.connected, slot))
            if links is not None:
                permit.link = link = getattr(record, "dbguard_link", None) or links.of(record)
                if not link.greeted:
                    permit.ping = links.needs_greeting(link)
                if now >= pings.due and not slot.lane.critical:
                    pings.assign(permit, now)
            if now - admission.slow_at.get(slot.lane, now) < TRACED_FOR:
                permit.site = sites.nearest()
            if request is not OUTSIDE:
                permit.request, request.idle_since = ref(request.holder or request), -math.inf
                request.checkouts += 1
                state.ahead.discard(owner)
                if request.unsafe and (request.refusable or request.job):
                    self._commits.watch_raw(connection)
            return connection

        return connect_gated

    def _returning(self, put_back: Callable[[Any], None]) -> Callable[[Any], None]:
        admission, returned = self.admission, self.door.returned

        def put_back_gated(record: Any) -> None:
            permit = getattr(record, "dbguard_permit", None)
            record.dbguard_permit = None
            try:
                put_back(record)  # Before the permit, or the next waiter would find no connection.
            finally:
                if permit is not None:
                    slot, permit.returned, permit.wrote = permit.slot, True, False
                    if permit.site or slot.lane.critical or not admission.gate.breaker.closed:
                        self._learn(permit)
                    slot.permit = None
                    returned(slot)

        return put_back_gated

    def _learn(self, permit: Permit) -> None:
        """Take note of a hold that has ended, beyond what the gate learns from its length."""
        admission, lane = self.admission, permit.lane
        if (now := admission.clock()) - permit.since > admission.slow_after(now):
            admission.slow_at[lane] = now
        admission.slow_at.setdefault(lane, -math.inf)
        if permit.sql and not permit.lost:
            if lane.critical:
                admission.sample(lane, permit.sql)
            if not admission.gate.breaker.closed:
                admission.soon(partial(admission.gate.connected, permit.slot))

    def _retry(
        self,
        connect: Connect,
        request: RequestContext,
        slot: Slot,
        task_id: int,
        error: BaseException,
    ) -> tuple[Slot, PoolProxiedConnection]:
        """If the server has no room for another connection, queue for one that is open."""
        admission, gate, spec = self.admission, self.admission.gate, slot.lane.spec
        protected = spec.tier is Tier.PROTECTED and request.can_refuse(task_id)
        until = slot.asked + (spec.max_wait if protected else gate.pool_timeout)
        while (verdict := classify(error, connecting=True)) and verdict[0] == "no room":
            self.health.full_at = now = admission.clock()
            open_ = sum(not each.idle for each in admission.slots()) - 1 + pools.idle(self.pool)
            parker = self._parker()
            if not self._flags.enforcing or now > until or (parker is None and not open_):
                break
            # Other work has nothing to fall back on, and the server may be full only for a moment.
            if not open_ and spec.tier is not Tier.BACKGROUND:
                break
            admission.soon(partial(gate.server_full, max(1, open_)))
            admission.release(slot)
            if not open_ and parker is not None:
                self._server.errands.wait(parker.park(SLOW))
            slot = self._wait(admission.take(spec, slot.owner, request), request, task_id)
            try:
                return slot, connect()
            except BaseException as again:
                error = again
        if verdict is not None:
            failure = self._failure(error, *verdict)
            if request is not OUTSIDE:
                request.fail(failure)
            if failure.reason == "unreachable":
                admission.soon(partial(gate.unreachable, slot.started, str(failure)))
            else:
                admission.soon(partial(gate.overran, slot, str(failure)))
        admission.release(slot)
        raise error

    def _wait(self, slot: Slot, request: RequestContext, task_id: int) -> Slot:
        flow = checkout.wait(self.admission, slot, request, task_id, self._parker())
        return self._server.errands.wait(flow)

    def _parker(self) -> Parker | None:
        """None for sync code on the event loop, which must not wait."""
        if self.blocking and running_loop() is not None:
            return None
        return self._server.errands.parker()

    async def _try_to_connect(self) -> None:
        """Raises `Overloaded` unless the database can be reached, as far as a checkout shows."""

        def connect() -> None:
            self.pool.connect().close()

        try:
            if running_loop() is not None:
                await (to_thread.run_sync(connect) if self.blocking else greenlet_spawn(connect))
            elif self.blocking:
                connect()
        except Exception as error:
            if caused_by_overload(error):  # Other errors are left for the handler to meet.
                raise

    def _failed(self, context: ExceptionContext) -> None:
        """Note on the request an error that means overload. The app gets the error itself."""
        connection, error = context.connection, context.original_exception
        # With no connection, this is a failed connect that `_retry` has seen, or a pre-ping.
        if connection is None or not isinstance(error, Exception):
            context.is_disconnect |= context.is_pre_ping and bool(classify(error, connecting=True))
            return
        permit = permit_of(connection)
        if permit is not None and self._was_cut(permit, context):
            return
        verdict = classify(error, statement=context.statement or "")
        if verdict is None and not context.is_disconnect:
            return
        kind, what = verdict or ("unreachable", type(error).__name__)
        failure = self._failure(error, kind, what)
        if (request := current.get()) is not None:
            parameters = getattr(context.execution_context, "parameters", None)
            request.fail(failure, (context.statement or "", repr(parameters)))
            request.recovered = kind == "lock"  # Apps limit lock waits in order to answer 409.
        # PgBouncer hangs up on a client that has queued too long, and not every driver says why.
        if permit is not None and (failure.reason == "deadline" or permit.sql > SLOW):
            self._server.cancels.overran(permit, None, failure)
        if permit is not None and kind == "unreachable":
            permit.lost = context.is_disconnect = True
            # A connection that opened but never answered must be to a pooler that has no server.
            if permit.link is not None and permit.link.answered == -math.inf and permit.sql <= SLOW:
                gate = self.admission.gate
                # Its checkout seemed to succeed, and was counted as a success.
                gate.breaker.successes = max(0, gate.breaker.successes - 2)
                self.admission.soon(partial(gate.unreachable, permit.slot.started, str(failure)))

    def _was_cut(self, permit: Permit, context: ExceptionContext) -> bool:
        """Whether dbguard has shut the connection, or cannot trust it after a cancel."""
        cancel, request = permit.cancel, current.get()
        cause = permit.link and permit.link.severed
        if not (cause := cause or (cancel and cancel.unsure and cancel.refusal)):
            return False
        context.is_disconnect, context.invalidate_pool_on_disconnect = True, False
        permit.lost = True
        mark(context.original_exception)
        if cause.reason == "deadline":
            self._server.cancels.overran(permit, request, cause)
        elif cause.reason == "unreachable":
            self.health.lost_at = self.admission.clock()
            if request is not None:
                request.fail(copy_of(cause))
        return True

    def _failure(self, error: BaseException, kind: Kind, what: str) -> Overloaded:
        mark(error)
        if kind in ("unreachable", "no room"):
            self.health.lost_at = self.admission.clock()
            return Overloaded(f'Database "{self.name}" is unreachable ({what}).', "unreachable")
        reason: Reason = "timeout" if kind == "timeout" else "deadline"
        return Overloaded(f'Database "{self.name}" timed out ({what}).', reason)
