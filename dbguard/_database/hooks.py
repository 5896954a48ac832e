"""Puts a gate in front of one engine's pool."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial

from sqlalchemy import event, util
from sqlalchemy.engine import Engine, ExceptionContext
from sqlalchemy.pool import ConnectionPoolEntry, Pool, PoolProxiedConnection

from dbguard._admission import threads
from dbguard._admission.admission import Admission
from dbguard._admission.entrance import Entrance
from dbguard._admission.lane import LaneSpec, Permit, Tier
from dbguard._admission.prepaid import Prepaid
from dbguard._admission.witness import SEVERE
from dbguard._admission.work import BACKGROUND, Work, current, unattached_owner
from dbguard._database import commits, pools
from dbguard._database.commits import PERMIT
from dbguard._database.failures import classify, no_room
from dbguard._database.sites import site
from dbguard._database.statements import Statements
from dbguard._errors import Overloaded, copy_of, mark
from dbguard._evidence.scene import Scene, scene_of
from dbguard._runtime import TaskParker, ThreadParker, run_blocking, spawn
from dbguard._switches import Switches

_HOOKS = "_dbguard_hooks"

await_ = getattr(util, "await_", None) or util.await_only  # Renamed in SQLAlchemy 2.1.
_running_loop = asyncio._get_running_loop
_current_task = asyncio.current_task
_current_work = current.get

Connect = Callable[[], PoolProxiedConnection]


def hooks_of(engine: Engine) -> "Hooks | None":
    # The dialect is what an engine shares with its `execution_options()` copies for life.
    hooks: Hooks | None = vars(engine.dialect).get(_HOOKS)
    return hooks


class Hooks:
    """No event fires before a checkout blocks, so the gate wraps `pool.connect` itself.

    The engine keeps its hooks alive, not the other way round.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        admission: Admission,
        clock: Callable[[], float],
        switches: Switches,
    ) -> None:
        if _HOOKS in vars(engine.pool):
            raise ValueError(f'engine "{name}" shares its pool with one that is guarded already')
        self.name = name
        self.admission = admission
        self.engine = weakref.ref(engine)
        self.blocking = not engine.dialect.is_async
        self.dialect = engine.dialect
        self.gated = pools.can_run_out(engine.pool)
        self._clock = clock
        self._switches = switches
        self._prepaid = Prepaid(admission)
        self._undo = contextlib.ExitStack()
        self._wrap(engine.pool)
        for listener in (
            (engine.pool, "checkin", self._returned),  # A recreated pool inherits its listeners.
            (engine.pool, "detach", self._returned),
            (engine.dialect, "handle_error", self._failed),
        ):
            event.listen(*listener)
            self._undo.callback(event.remove, *listener)
        commits.watch_commits(engine, self._undo)
        self.statements = Statements(
            engine, admission, clock, switches, self._undo, gated=self.gated
        )
        vars(engine.dialect)[_HOOKS] = self
        self._undo.callback(vars(engine.dialect).pop, _HOOKS)

    def remove(self) -> None:
        for name in ("connect", "recreate", _HOOKS):
            del vars(self.pool)[name]
        self._undo.close()

    def calm(self, lane: LaneSpec, late: float) -> bool:
        return self.admission.calm(lane, late, self._start_ping)

    def scene(self) -> Scene:
        answered_at, enforcing = self.statements.ledger.answered_at, self._switches.enforcing
        return self.admission.inspect(
            lambda gate, now: scene_of(gate, answered_at, now, enforcing=enforcing)
        )

    def _wrap(self, pool: Pool) -> None:
        connect, recreate = pool.connect, pool.recreate

        def recreate_gated() -> Pool:
            new = recreate()
            self._wrap(new)
            return new

        self.pool, self._ungated = pool, connect
        vars(pool).update(
            {"connect": self._gate(connect), "recreate": recreate_gated, _HOOKS: self}
        )

    def _gate(self, connect: Connect) -> Connect:
        admission, switches, blocking = self.admission, self._switches, self.blocking
        prepaid, ref = self._prepaid, weakref.ref

        # A closure, since the interpreter calls that faster than a method or a partial.
        def connect_gated() -> PoolProxiedConnection:
            loop = _running_loop()
            task = None if loop is None else _current_task(loop)
            taker = 0 if task is None else id(task)
            work = _current_work()
            run = None if work is None else work.job
            if run is not None:
                run.check_connection()
            if switches.unusual and switches.mode == "off":
                return connect()
            entrance = None if work is None else work.entrance
            if work is None or entrance is None or (task is not None and not work.includes(task)):
                work, lane, owner = None, BACKGROUND, unattached_owner()
            else:
                lane, owner = entrance.lane, work.owner
                if blocking and taker:
                    work.course.prepaid = prepaid
            permit = prepaid.kept.pop(owner, None) if prepaid.kept else None
            if permit is None:
                permit = admission.take(lane, owner, taker) or self._wait(work, lane, owner, taker)
            else:
                permit.taker = taker
            try:
                if run is not None:
                    run.check_connection()
                connection = connect()
            except BaseException as error:
                permit, connection = self._retry(connect, work, permit, error)
            # Unlike `info`, this outlasts a reconnect.
            connection.record_info[PERMIT] = permit  # type: ignore[index]
            permit.site = site(blocking)
            admission.connected(permit)
            if work is not None:
                permit.work, work.connected = ref(work.lender or work), True
                if work.inside:
                    work.leave()
                if work.unsafe:
                    commits.watch_raw_commits(connection)
            return connection

        return connect_gated if self.gated else connect

    def _retry(
        self, connect: Connect, work: Work | None, permit: Permit, error: BaseException
    ) -> tuple[Permit, PoolProxiedConnection]:
        """If the server has no room for another connection, queue for one that is open."""
        admission, lane, began = self.admission, permit.lane, permit.asked
        patience = lane.spec.patience if lane.sheddable else admission.gate.patience.pool_timeout
        while self._switches.enforcing and no_room(error) and self._clock() - began <= patience:
            if not admission.crowded(permit, pools.idle(self.pool)):
                break
            permit = self._wait(work, lane.spec, permit.owner, permit.taker)
            try:
                return permit, connect()
            except BaseException as again:
                error = again
        admission.unused(permit, self._record(work, error, connecting=True))
        raise error

    def _wait(self, work: Work | None, lane: LaneSpec, owner: int, taker: int) -> Permit:
        committed = work is not None and work.committed
        if not self._switches.enforcing:
            can_wait = not self.blocking or _running_loop() is None
            return self.admission.observe(
                lane, owner, taker, committed=committed, can_wait=can_wait
            )
        began = self._clock()
        wait = partial(self.admission.wait, lane, owner, taker, committed=committed)
        entrance = None if work is None else work.entrance
        try:
            if not self.blocking:
                permit: Permit = await_(wait(TaskParker()))
                return permit
            if _running_loop() is not None:
                return run_blocking(wait(None))
            blocked = _blocked(entrance, lane, essential=committed or lane.tier is Tier.CRITICAL)
            waited = 0.0 if work is None else work.waited
            behind = 0 if entrance is None else len(entrance.queue)
            flow = wait(ThreadParker(), waited=waited, behind=behind, while_waiting=blocked)
            return run_blocking(flow)
        except Overloaded as refusal:
            if work is None:
                raise
            if work.entrance is not entrance:
                # A task that has outlived its request is background work now, and is not shed.
                lane = BACKGROUND if work.entrance is None else work.entrance.lane
                return self._wait(work if work.entrance else None, lane, owner, taker)
            work.failure = copy_of(refusal)
            work.course.breaker = self.admission.turns_away
            raise
        finally:
            if work is not None:
                work.queued += self._clock() - began

    def _returned(self, connection: object, record: ConnectionPoolEntry) -> None:
        permit = record.record_info.pop(PERMIT, None)  # type: ignore[union-attr]
        if permit is None:
            return
        work = _current_work() if permit.taker and self.blocking else None
        own = work is not None and work.job is None and work.owner == permit.owner
        if own and work is not None and work.committed and _running_loop():
            self._prepaid.hold_over(permit)
        else:
            self.admission.release(permit)

    def _failed(self, context: ExceptionContext) -> None:
        connection = context.connection
        # Without a connection it is a failed connect, seen already, or a pre-ping that recovers.
        if connection is None or not isinstance(context.original_exception, Exception):
            return
        error = context.original_exception
        failure = self._record(current.get(), error, disconnected=context.is_disconnect)
        if failure is None or connection.closed or connection.invalidated:
            return
        permit = (connection.connection.record_info or {}).get(PERMIT)
        # PgBouncer hangs up on a client that has queued too long, and not every driver says why.
        if permit is not None and (failure.reason == "deadline" or permit.sql > SEVERE):
            self.admission.overran(permit, failure)

    def _record(
        self,
        work: Work | None,
        error: BaseException,
        *,
        connecting: bool = False,
        disconnected: bool = False,
    ) -> Overloaded | None:
        """Note on the request an `error` that means overload. The app gets the error itself."""
        verdict = classify(error, connecting=connecting)
        if verdict is None and not disconnected:
            return None
        reason, what = verdict or ("unreachable", type(error).__name__)
        event = "is unreachable" if reason == "unreachable" else "timed out"
        failure = Overloaded(f'Database "{self.name}" {event} ({what}).', reason)
        mark(error)
        if work is not None:
            work.failure = failure
        return failure

    def _start_ping(self, permit: Permit) -> None:
        if self.blocking:
            threading.Thread(
                target=self._ping, args=(permit,), name="dbguard-ping", daemon=True
            ).start()
        else:
            task = spawn(util.greenlet_spawn(self._ping, permit))
            # A task that is cancelled before it starts runs no `finally`.
            task.add_done_callback(lambda _: self.admission.release(permit))

    def _ping(self, permit: Permit) -> None:
        # Any answer will do, an error included: requests will meet that error themselves.
        try:
            with contextlib.suppress(Exception), contextlib.closing(self._ungated()) as connection:
                try:
                    self.dialect.do_ping(connection.dbapi_connection)  # type: ignore[arg-type]
                except BaseException:
                    connection.invalidate()
                    raise
        finally:
            self.admission.release(permit)


@contextlib.contextmanager
def _blocked(entrance: Entrance | None, lane: LaneSpec, *, essential: bool) -> Iterator[None]:
    """Brackets the time that a thread spends waiting at the gate."""
    thread = threading.get_ident()
    if entrance is not None:
        entrance.threaded = True
        entrance.blocked.add(thread)
    try:
        with threads.replaced(lane.name, essential=essential):
            yield
    finally:
        if entrance is not None:
            entrance.blocked.discard(thread)
