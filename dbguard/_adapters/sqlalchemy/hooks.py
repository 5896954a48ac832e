"""Puts a gate in front of one engine's pool."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import event, exc
from sqlalchemy.engine import Engine, ExceptionContext
from sqlalchemy.pool import Pool, PoolProxiedConnection

from dbguard._adapters.databases import classify
from dbguard._adapters.sqlalchemy import commits, pools, private, sites
from dbguard._adapters.sqlalchemy.overrides import override
from dbguard._adapters.sqlalchemy.pings import Pings
from dbguard._adapters.sqlalchemy.private import await_, record_of
from dbguard._adapters.sqlalchemy.statements import Statements
from dbguard._admission import threads
from dbguard._admission.admission import Admission
from dbguard._admission.early import EarlyPermits
from dbguard._admission.lane import Permit
from dbguard._admission.latency import SEVERE
from dbguard._core.context import BACKGROUND, RequestContext, current, unattached_owner
from dbguard._core.errors import Overloaded, copy_of, mark
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.thread_queue import ThreadQueue
from dbguard._core.waiting import TaskParker, ThreadParker, run_blocking

_HOOKS = "_dbguard_hooks"

_running_loop = asyncio._get_running_loop
_current_task = asyncio.current_task
_current_work = current.get

Connect = Callable[[], PoolProxiedConnection]


def hooks_of(engine: Engine) -> "Hooks | None":
    # The dialect is what an engine shares with its `execution_options()` copies for life.
    hooks: Hooks | None = getattr(engine.dialect, _HOOKS, None)
    return hooks


class Hooks:
    """No event fires before a checkout blocks, or after a checkin, so the gate wraps the pool.

    The engine keeps its hooks alive, not the other way round.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        admission: Admission,
        clock: Callable[[], float],
        flags: RuntimeFlags,
    ) -> None:
        if hasattr(engine.pool, _HOOKS):
            raise ValueError(f'engine "{name}" shares its pool with one that is guarded already')
        self.name = name
        self.admission = admission
        self.engine = weakref.ref(engine)
        self.blocking = not engine.dialect.is_async
        self.dialect = engine.dialect.name
        self._dialect = engine.dialect
        self.gated = pools.can_run_out(engine.pool)
        self._clock = clock
        self._flags = flags
        self._early = EarlyPermits(admission)
        self._undo = contextlib.ExitStack()
        self._wrap(engine.pool)
        listener = (engine.dialect, "handle_error", self._failed)
        event.listen(*listener)
        self._undo.callback(event.remove, *listener)
        commits.watch_commits(engine, self._undo)
        self._statements = Statements(engine, admission, clock, flags, self._undo, gated=self.gated)
        self.stats = self._statements.stats
        override(engine.dialect, {_HOOKS: self}, self._undo)

    def remove(self) -> None:
        self._unwrap.close()
        self._undo.close()

    def calm(self, lane: LaneSpec, late: float) -> bool:
        return self.admission.calm(lane, late, self._pings.start)

    @property
    def max_connections(self) -> int | None:
        return self._statements.max_connections

    def _wrap(self, pool: Pool) -> None:
        connect, recreate = pool.connect, pool.recreate

        def recreate_gated() -> Pool:
            new = recreate()
            self._wrap(new)
            return new

        self.pool, self._pings = pool, Pings(connect, self._dialect, self.admission)
        self._unwrap = contextlib.ExitStack()
        override(pool, {"recreate": recreate_gated, _HOOKS: self}, self._unwrap)
        if self.gated:
            returning = self._returning(getattr(pool, private.RETURN))
            gated = {"connect": self._gate(connect), private.RETURN: returning}
            override(pool, gated, self._unwrap)

    def _gate(self, connect: Connect) -> Connect:
        admission, flags, blocking = self.admission, self._flags, self.blocking
        early, ref = self._early, weakref.ref
        site = sites.of_thread if blocking else sites.of_task

        # A closure, since the interpreter calls that faster than a method or a partial.
        def connect_gated() -> PoolProxiedConnection:
            loop = _running_loop()
            task = None if loop is None else _current_task(loop)
            task_id = 0 if task is None else id(task)
            request = _current_work()
            run = None if request is None else request.job
            if run is not None:
                run.check_connection()
            if flags.overridden and flags.mode == "off":
                return connect()
            thread_queue = None if request is None else request.thread_queue
            if (
                request is None
                or thread_queue is None
                or (task is not None and not request.includes(task))
            ):
                request, lane, owner = None, BACKGROUND, unattached_owner()
            else:
                lane, owner = thread_queue.lane, request.owner
                if blocking and task_id:
                    request.route_state.early = early
            permit = early.kept.pop(owner, None) if early.kept else None
            if permit is None:
                permit = admission.take(lane, owner, task_id) or self._wait(
                    request, lane, owner, task_id
                )
            else:
                permit.task_id = task_id
            try:
                if run is not None:
                    run.check_connection()
                connection: Any = connect()
            except BaseException as error:
                permit, connection = self._retry(connect, request, permit, error)
            record_of(connection).dbguard_permit = permit
            permit.site = site(permit.lane)
            admission.connected(permit)
            if request is not None:
                permit.request, request.connected = ref(request.caller or request), True
                if request.inside:
                    request.leave()
                if request.unsafe:
                    commits.watch_raw_commits(connection)
            return connection  # type: ignore[no-any-return]

        return connect_gated

    def _returning(self, put_back: Callable[[Any], None]) -> Callable[[Any], None]:
        release, blocking = self.admission.release, self.blocking

        def put_back_gated(record: Any) -> None:
            permit = getattr(record, "dbguard_permit", None)
            record.dbguard_permit = None
            try:
                put_back(record)  # First, or the next in line would find the pool empty.
            finally:
                if permit is not None and not (blocking and permit.task_id and self._keep(permit)):
                    release(permit)

        return put_back_gated

    def _retry(
        self, connect: Connect, request: RequestContext | None, permit: Permit, error: BaseException
    ) -> tuple[Permit, PoolProxiedConnection]:
        """If the server has no room for another connection, queue for one that is open."""
        admission, lane, began = self.admission, permit.lane, permit.asked
        patience = lane.spec.max_wait if lane.sheddable else admission.gate.wait_policy.pool_timeout
        while self._flags.enforcing and _no_room(error) and self._clock() - began <= patience:
            if not admission.server_full(permit, pools.idle(self.pool)):
                break
            permit = self._wait(request, lane.spec, permit.owner, permit.task_id)
            try:
                return permit, connect()
            except BaseException as again:
                error = again
        admission.unused(permit, self._record(request, error, connecting=True))
        raise error

    def _wait(
        self, request: RequestContext | None, lane: LaneSpec, owner: int, task_id: int
    ) -> Permit:
        committed = request is not None and request.committed
        if not self._flags.enforcing:
            can_wait = not self.blocking or _running_loop() is None
            return self.admission.observe(
                lane, owner, task_id, committed=committed, can_wait=can_wait
            )
        began, wait, survey = self._clock(), self.admission.wait, self._pings.survey
        thread_queue = None if request is None else request.thread_queue
        try:
            if not self.blocking:
                permit: Permit = await_(wait(lane, owner, task_id, TaskParker(), committed, survey))
                return permit
            if _running_loop() is not None:
                return run_blocking(wait(lane, owner, task_id, None, committed))
            blocked = _blocked(
                thread_queue, lane, essential=committed or lane.tier is Tier.CRITICAL
            )
            waited = 0.0 if request is None else request.waited
            behind = 0 if thread_queue is None else len(thread_queue.queue)
            flow = wait(
                lane, owner, task_id, ThreadParker(), committed, survey, waited, behind, blocked
            )
            return run_blocking(flow)
        except Overloaded as refusal:
            if request is None:
                raise
            if request.thread_queue is not thread_queue:
                # A task that has outlived its request is background work now, and is not shed.
                lane = BACKGROUND if request.thread_queue is None else request.thread_queue.lane
                return self._wait(request if request.thread_queue else None, lane, owner, task_id)
            request.failure = copy_of(refusal)
            request.route_state.breaker = self.admission.refuses
            raise
        finally:
            if request is not None:
                request.queued += self._clock() - began

    def _keep(self, permit: Permit) -> bool:
        """Whether sync code on the loop has committed, and so keeps its permit for a moment."""
        request = _current_work()
        own = request is not None and request.job is None and request.owner == permit.owner
        if own and request is not None and request.committed and _running_loop():
            self._early.hold_over(permit)
            return True
        return False

    def _failed(self, context: ExceptionContext) -> None:
        connection = context.connection
        # Without a connection it is a failed connect, seen already, or a pre-ping that recovers.
        if connection is None or not isinstance(context.original_exception, Exception):
            return
        error = context.original_exception
        failure = self._record(current.get(), error, disconnected=context.is_disconnect)
        if failure is None or connection.closed or connection.invalidated:
            return
        permit = getattr(record_of(connection.connection), "dbguard_permit", None)
        # PgBouncer hangs up on a client that has queued too long, and not every driver says why.
        if permit is not None and (failure.reason == "deadline" or permit.sql > SEVERE):
            self.admission.overran(permit, failure)

    def _record(
        self,
        request: RequestContext | None,
        error: BaseException,
        *,
        connecting: bool = False,
        disconnected: bool = False,
    ) -> Overloaded | None:
        """Note on the request an `error` that means overload. The app gets the error itself."""
        verdict = classify(error, connecting=connecting)
        if isinstance(error, exc.TimeoutError):
            failure = Overloaded(
                f'Database "{self.name}" timed out (the pool timed out).', "timeout"
            )
        elif verdict is None and not disconnected:
            return None
        elif verdict is not None and verdict[0] in ("deadline", "lock"):
            failure = Overloaded(f'Database "{self.name}" timed out ({verdict[1]}).', "deadline")
        else:
            what = type(error).__name__ if verdict is None else verdict[1]
            failure = Overloaded(f'Database "{self.name}" is unreachable ({what}).', "unreachable")
        mark(error)
        if request is not None:
            request.failure = failure
        return failure


def _no_room(error: BaseException) -> bool:
    return (classify(error, connecting=True) or ("",))[0] == "no room"


@contextlib.contextmanager
def _blocked(
    thread_queue: ThreadQueue | None, lane: LaneSpec, *, essential: bool
) -> Iterator[None]:
    """Brackets the time that a thread spends waiting at the gate."""
    thread = threading.get_ident()
    if thread_queue is not None:
        thread_queue.threaded = True
        thread_queue.blocked.add(thread)
    try:
        with threads.replaced(lane.name, essential=essential):
            yield
    finally:
        if thread_queue is not None:
            thread_queue.blocked.discard(thread)
