"""Puts a gate in front of one engine's pool."""

import contextlib
import math
import weakref
from asyncio import AbstractEventLoop, current_task
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from anyio import to_thread
from sqlalchemy import event
from sqlalchemy.engine import Engine, ExceptionContext
from sqlalchemy.pool import Pool, PoolProxiedConnection
from sqlalchemy.util import greenlet_spawn

from dbguard._adapters.databases import classify
from dbguard._adapters.databases.base import Kind
from dbguard._adapters.sqlalchemy import pools, private, sites
from dbguard._adapters.sqlalchemy.commits import Commits
from dbguard._adapters.sqlalchemy.overrides import override
from dbguard._adapters.sqlalchemy.private import record_of
from dbguard._adapters.sqlalchemy.server import Server
from dbguard._adapters.sqlalchemy.sessions import permit_of
from dbguard._adapters.sqlalchemy.statements import Statements
from dbguard._admission import checkouts, refusals
from dbguard._admission.admission import Admission
from dbguard._admission.early import EarlyPermits
from dbguard._admission.lane import Permit
from dbguard._admission.ledger import SharedLedger
from dbguard._core.context import BACKGROUND, OUTSIDE, RequestContext, RouteState, current
from dbguard._core.errors import Overloaded, Reason, caused_by_overload, copy_of, mark
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import SLOW, Tier
from dbguard._core.tasks import own_number, running_loop
from dbguard._core.waiting import Parker
from dbguard._monitoring.snapshot import Blocker, Inside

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
        self._early = EarlyPermits(admission, self._try_to_connect)
        self._undo = contextlib.ExitStack()
        self._server = Server(engine, admission, flags, ledger, self._undo)
        self._commits = Commits(engine.dialect, on_commit, self._undo)
        self._wrap(engine.pool)
        listener = (engine.dialect, "handle_error", self._failed)
        event.listen(*listener)
        self._undo.callback(event.remove, *listener)
        self.stats = Statements(
            engine, admission, flags, self._commits, self._server, self._undo, gated=self.gated
        ).stats
        override(engine.dialect, {_HOOKS: self}, self._undo)

    def remove(self) -> None:
        self._unwrap.close()
        self._undo.close()

    def after_fork(self) -> None:
        self.admission.after_fork()
        self._server.after_fork()

    def refuse(self, request: RequestContext, refusal: Overloaded) -> None:
        """Refuse the running checkout with `refusal`, in the way that the gate would."""
        while request.lane.sheddable and request.refusable:
            self._server.errands.wait(
                checkouts.refuse(self.admission, request, refusal, self._parker())
            )

    @property
    def max_connections(self) -> int | None:
        return None if (links := self._server.links) is None else links.max_connections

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
        early, ref, current_request = self._early, weakref.ref, current.get
        critical, site = Tier.CRITICAL, sites.of_checkout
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
            if request is None or (queue := request.thread_queue) is None:
                request, lane, owner = None, BACKGROUND, own_number()
            else:
                lane, owner, state = queue.lane, request.owner, request.route_state
                if queue is state.during and (state.gate is not early or (blocking and task_id)):
                    self._note_use(state, on_loop=bool(task_id))
            permit = early.claim(owner, task_id) if early.kept else None
            if lane.tier is critical and request and not permit and task_id != id(request.task):
                permit, lane = self._for_other_task(request, task_id), request.lane
            permit = (
                permit
                or admission.take(lane, owner, task_id)
                or self._wait(request, owner, task_id)
            )
            if request is not None:
                permit.request = ref(request.holder or request)
            try:
                if run is not None:
                    run.check_connection()
                connection = connect()
            except BaseException as error:
                permit, connection = self._retry(connect, request, permit, error)
            (record := record_of(connection)).dbguard_permit = permit
            if links is not None:
                permit.link = link = getattr(record, "dbguard_link", None) or links.of(record)
                if not link.greeted:
                    permit.ping = links.needs_greeting(link)
            permit.site = site(permit.lane, blocking)
            admission.connected(permit)
            if request is not None:
                permit.step, request.checkouts = request.checkouts, request.checkouts + 1
                if request.inside:
                    request.leave()
                if request.unsafe and (request.refusable or request.job):
                    self._commits.watch_raw(connection)
            return connection

        return connect_gated

    def _returning(self, put_back: Callable[[Any], None]) -> Callable[[Any], None]:
        release, blocking = self.admission.release, self.blocking

        def put_back_gated(record: Any) -> None:
            permit = getattr(record, "dbguard_permit", None)
            record.dbguard_permit = None
            try:
                put_back(record)  # Before the permit, or the next waiter would find no connection.
            finally:
                if permit is not None:
                    permit.returned, permit.wrote = True, False
                    if not (blocking and permit.task_id and self._keep(permit)):
                        release(permit)

        return put_back_gated

    def _for_other_task(self, request: RequestContext, task_id: int) -> Permit | None:
        if refusals.is_awaited(request):
            return None
        flow = checkouts.spare_the_reserve(self.admission, request, task_id, self._parker())
        return self._server.errands.wait(flow)

    def _note_use(self, state: RouteState, *, on_loop: bool) -> None:
        state.several_gates |= state.gate not in (None, self._early)
        state.blocks_loop = self.blocking and (on_loop or state.blocks_loop)
        state.gate = self._early

    def _retry(
        self, connect: Connect, request: RequestContext | None, permit: Permit, error: BaseException
    ) -> tuple[Permit, PoolProxiedConnection]:
        """If the server has no room for another connection, queue for one that is open."""
        admission, until = (
            self.admission,
            permit.asked + self.admission.gate.wait_policy.pool_timeout,
        )
        if permit.lane.spec.tier is Tier.PROTECTED and request is not None and request.refusable:
            until = permit.asked + permit.lane.spec.max_wait
        while (verdict := classify(error, connecting=True)) and verdict[0] == "no room":
            in_time = self._flags.enforcing and admission.clock() <= until
            if not (in_time and admission.server_full(permit, pools.idle(self.pool))):
                break
            holder, permit = permit.request, self._wait(request, permit.owner, permit.task_id)
            permit.request = holder
            try:
                return permit, connect()
            except BaseException as again:
                error = again
        failure = verdict and self._failure(error, *verdict)
        if failure and request is not None:
            request.fail(failure)
        admission.unused(permit, failure)
        raise error

    def _wait(self, request: RequestContext | None, owner: int, task_id: int) -> Permit:
        parker = self._parker()
        if self._flags.enforcing:
            return self._server.errands.wait(
                checkouts.wait(self.admission, request, owner, task_id, parker)
            )
        return self.admission.observe(request or OUTSIDE, owner, task_id, can_wait=bool(parker))

    def _parker(self) -> Parker | None:
        """None for sync code on the event loop, which must not wait."""
        if self.blocking and running_loop() is not None:
            return None
        return self._server.errands.parker()

    async def _try_to_connect(self) -> None:
        """Raises `Overloaded` unless the database can be reached, as far as a checkout shows."""
        run: Any = to_thread.run_sync if self.blocking else greenlet_spawn
        try:
            await run(lambda: self.pool.connect().close())
        except Exception as error:
            if caused_by_overload(error):  # Other errors are left for the handler to meet.
                raise

    def _keep(self, permit: Permit) -> bool:
        """Keep the permit for a moment if sync code on the loop has committed. True if kept."""
        request = current.get()
        own = request is not None and request.job is None and request.owner == permit.owner
        if own and request is not None and request.stored and running_loop():
            self._early.hold_over(permit)
            return True
        return False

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
            self.admission.overran(permit, failure)
        if permit is not None and kind == "unreachable":
            permit.lost = context.is_disconnect = True
            # A connection that opened but never answered must be to a pooler that has no server.
            if permit.link is not None and permit.link.answered == -math.inf and permit.sql <= SLOW:
                self.admission.unreachable(permit, failure)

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
            self.admission.gate.lost_at = self.admission.clock()
            if request is not None:
                request.fail(copy_of(cause))
        return True

    def _failure(self, error: BaseException, kind: Kind, what: str) -> Overloaded:
        mark(error)
        if kind in ("unreachable", "no room"):
            self.admission.gate.lost_at = self.admission.clock()
            return Overloaded(f'Database "{self.name}" is unreachable ({what}).', "unreachable")
        reason: Reason = "timeout" if kind == "timeout" else "deadline"
        return Overloaded(f'Database "{self.name}" timed out ({what}).', reason)
