"""Stops on the server the statements that the gate has chosen."""

import asyncio
import contextlib
import math
import re
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from sqlalchemy import util
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import Pool, PoolProxiedConnection

from dbguard._adapters.databases.base import Database, Target, first_row
from dbguard._adapters.sqlalchemy.private import await_, record_of_statement
from dbguard._admission.admission import Admission
from dbguard._admission.lane import Cancel, Permit
from dbguard._core.context import RequestContext
from dbguard._core.errors import copy_of
from dbguard._core.flags import RuntimeFlags
from dbguard._core.log import LogOnce
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, run_blocking, spawn

KEPT_OPEN = 2.0
"""Seconds for which the side connection outlasts its last cancel."""
ANSWERS_WITHIN = 0.5
"""After this, a connection that awaits word of its cancel is closed instead."""
HUNG_AFTER = 5.0
"""Seconds after which a worker is replaced. It doubles while that does not help."""
_CHANGED_BY_DRIVERS = re.compile(r"%(?:\([^)]*\))?.|^\W*\w+")
"""Parameters, and the verb, after which a hint may be put."""


class SideConnection:
    """It is outside the engine's pool, which is full whenever a cancel is needed."""

    def __init__(self, new_pool: Callable[[], Pool], dialect: Dialect) -> None:
        self.dialect = dialect
        self._new_pool = new_pool
        self._connection: PoolProxiedConnection | None = None

    @property
    def driver(self) -> Any:
        return self.open().driver_connection

    def open(self) -> PoolProxiedConnection:
        self._connection = self._connection or self._new_pool().connect()
        return self._connection

    def ask(self, statement: str) -> list[Any]:
        row = first_row(self.open(), statement)
        self.open().rollback()  # PostgreSQL's view of its sessions is frozen in a transaction.
        return row

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.invalidate()


class _Worker:
    def __init__(self, loop: asyncio.AbstractEventLoop | None, most: int, now: float) -> None:
        self.loop, self.seen_at, self.over = loop, now, False
        self.chosen: deque[Permit] = deque(maxlen=most)
        self.parker: Parker | None = None


class Cancels:
    """One thread or task does the work, and exists only while there is some.

    A permit that it misses is chosen again a moment later.
    """

    def __init__(
        self,
        new_pool: Callable[[], Pool],
        dialect: Dialect,
        database: Database,
        admission: Admission,
        flags: RuntimeFlags,
    ) -> None:
        self._new_pool, self._dialect, self._database = new_pool, dialect, database
        self._admission, self._flags = admission, flags
        self._worker: _Worker | None = None
        self._patience = HUNG_AFTER
        self._log = LogOnce(f'Database "{admission.gate.name}"')

    def start(self, permit: Permit) -> None:
        """Any thread may call this, but only one at a time. It never blocks."""
        request, admission = permit.runner, self._admission
        if request is None:
            return
        if not self._flags.enforcing:
            permit.chosen_at = math.inf
            admission.stopped(permit, observed=True)
            return
        request.supervised = True  # If its statements are short, the next one is refused instead.
        on_loop = permit.task_id and not self._dialect.is_async
        if on_loop or admission.gate.pooler.present:
            return
        loop = request.task.get_loop() if request.task and self._dialect.is_async else None
        with contextlib.suppress(RuntimeError):  # The loop is closed, or there are no threads.
            worker = self._find_worker(loop)
            worker.chosen.append(permit)
            if worker.parker is not None:
                worker.parker.wake()

    def before(self, permit: Permit, request: RequestContext) -> None:
        """For the holder of a permit that has been chosen, ahead of another statement."""
        if (refusal := self._admission.reason_to_stop(permit)) is not None:
            self._admission.stopped(permit)
            request.take_back(refusal)
            raise refusal

    def after(self, permit: Permit, cancel: Cancel, request: RequestContext | None) -> None:
        """For the holder, after a statement that a cancel was aimed at.

        Its result is not used even if it has one. MySQL's `SLEEP` or `GET_LOCK` just returns.
        """
        if not self._run(cancel.over.wait(self._parker(), ANSWERS_WITHIN)):
            cancel.unsure = True
        if cancel.sent or cancel.unsure:
            permit.cancel = cancel if cancel.unsure else None
            self._admission.stopped(permit)
            if request is not None:
                request.take_back(cancel.refusal)
            raise copy_of(cancel.refusal)

    def _find_worker(self, loop: asyncio.AbstractEventLoop | None) -> _Worker:
        worker, now = self._worker, self._admission.clock()
        if worker is not None and not worker.over:
            if now - worker.seen_at < self._patience:
                return worker
            worker.over, self._patience = True, 2 * self._patience
        worker = _Worker(loop, self._admission.gate.scheduler.size, now)
        if loop is None:
            threading.Thread(
                target=self._work, args=(worker,), name="dbguard-cancel", daemon=True
            ).start()
        else:
            loop.call_soon_threadsafe(lambda: spawn(util.greenlet_spawn(self._work, worker)))
        self._worker = worker
        return worker

    def _work(self, worker: _Worker) -> None:
        side, parker = SideConnection(self._new_pool, self._dialect), self._parker()
        worker.parker, clock = parker, self._admission.clock
        try:
            while not worker.over and (worker.chosen or clock() - worker.seen_at < KEPT_OPEN):
                if worker.chosen:
                    self._stop(worker.chosen.popleft(), side)
                    worker.seen_at, self._patience = clock(), HUNG_AFTER
                else:
                    self._run(parker.park(KEPT_OPEN))
        except Exception as error:
            self._log.problem("a slow statement could not be cancelled", error)
        finally:
            worker.over = True
            side.close()

    def _stop(self, permit: Permit, side: SideConnection) -> None:
        database, execution = self._database, permit.execution
        if (record := execution and record_of_statement(execution)) is None or permit.cancel:
            return
        if not database.can_stop(record.driver_connection):
            self._log.problem("slow statements cannot be cancelled with its driver")
            return
        if database.stops_remotely:
            side.open()  # First, since the holder waits from here on.
        with self._admission.cancelling(permit) as cancel:
            if cancel is not None and (execution := permit.execution) is not None:
                excerpt = max(_CHANGED_BY_DRIVERS.split(execution.statement[:250]), key=len)
                try:
                    cancel.sent = database.stop(
                        Target(record.driver_connection, excerpt.strip(" ;\n")), side
                    )
                except BaseException as error:
                    # A server that has answered, if only with "no", will do nothing later.
                    cancel.unsure |= not database.said_no(error)
                    raise
                cancel.unsure |= not database.stops_remotely

    def _parker(self) -> Parker:
        return TaskParker() if self._dialect.is_async else ThreadParker()

    def _run(self, flow: Any) -> Any:
        return (await_ if self._dialect.is_async else run_blocking)(flow)
