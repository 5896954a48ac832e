"""Everything that happens around a statement: its cost, its deadline, and the gate's pings."""

import contextlib
import math
from collections.abc import Callable, Hashable
from typing import Any

from sqlalchemy.engine import Engine
from sqlalchemy.pool import Pool

from dbguard._adapters.databases import BY_DIALECT
from dbguard._adapters.databases.base import Database, Statement
from dbguard._adapters.sqlalchemy.cancels import Cancels
from dbguard._adapters.sqlalchemy.commits import Commits, abort, aborted
from dbguard._adapters.sqlalchemy.overrides import override
from dbguard._adapters.sqlalchemy.private import record_of_statement
from dbguard._adapters.sqlalchemy.rows import row_of
from dbguard._adapters.sqlalchemy.sessions import MOST_SETTINGS
from dbguard._admission import refusals
from dbguard._admission.admission import Admission
from dbguard._admission.lane import Lane, Permit
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded
from dbguard._core.flags import RuntimeFlags
from dbguard._core.shape import Shape
from dbguard._core.tags import digest
from dbguard._monitoring.statements import StatementStats

Execute = Callable[[Any, str, Any, Any], None]


class Statements:
    """Wraps the dialect's methods. Events would cost more, and none brackets a failure too."""

    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        clock: Callable[[], float],
        flags: RuntimeFlags,
        commits: Commits,
        undo: contextlib.ExitStack,
        new_pool: Callable[[], Pool],
        *,
        gated: bool,
    ) -> None:
        self.stats = StatementStats[Lane](clock())
        self.max_connections: int | None = None
        """The server's, as last read."""
        self._admission = admission
        self._clock = clock
        self._gated = gated
        self._commits = commits
        self._flags = flags
        dialect = engine.dialect
        self._database = BY_DIALECT.get(dialect.name, Database)(clock)
        self._cancels = Cancels(new_pool, dialect, self._database, admission, flags)
        admission.start_cancel = self._cancels.start
        admission.gate.pooler.present = gated and dialect.name == "postgresql"
        self._pings = dialect.name != "sqlite"  # It has no server whose queues a ping could meet.
        plain = dialect.do_execute_no_params
        no_params = self._watched(lambda cursor, text, _, context: plain(cursor, text, context))
        wrappers = {
            "do_execute": self._watched(dialect.do_execute),
            "do_executemany": self._watched(dialect.do_executemany, many=True),
            "do_execute_no_params": lambda cursor, text, context=None: no_params(
                cursor, text, None, context
            ),
        }
        override(dialect, wrappers, undo)

    def _watched(self, execute: Execute, *, many: bool = False) -> Execute:
        stats, clock, current_request = self.stats, self._clock, current.get
        shapes, add, commits = stats.shapes, stats.add, self._commits
        cancels = self._cancels

        def prepared(cursor: Any, text: str, parameters: Any, context: Any, *rest: Any) -> None:
            def run(text: str) -> None:
                execute(cursor, text, parameters, context)

            shape, permit, request = rest
            self._run(Statement(text, shape, run, many, context, permit, None), request)
            if request is not None and request.failure is not None and shape.query:
                request.succeed((text, repr(context.parameters)))

        def timed(
            cursor: Any,
            text: str,
            parameters: Any,
            context: Any,
            shape: Shape,
            permit: Permit | None,
            request: RequestContext | None,
        ) -> None:
            if permit is None:
                return prepared(cursor, text, parameters, context, shape, permit, request)
            permit.began = began = clock()
            permit.running, permit.runner, permit.execution = shape, request, context
            try:
                try:
                    if (
                        permit.ping
                        or permit.bounded
                        or (request is not None and request.supervised)
                    ):
                        prepared(cursor, text, parameters, context, shape, permit, request)
                    else:
                        execute(cursor, text, parameters, context)
                finally:
                    now = clock()
                    permit.running = permit.runner = permit.execution = None
                    permit.sql += now - began
                    add(shape, permit.lane, now - began, now)
            except Exception:  # After any other, SQLAlchemy closes the connection.
                if (cancel := permit.cancel) is not None:
                    cancels.after(permit, cancel, request)
                raise
            if (cancel := permit.cancel) is not None:
                cancels.after(permit, cancel, request)
            return None

        def changing(
            cursor: Any,
            text: str,
            parameters: Any,
            context: Any,
            shape: Shape,
            permit: Permit | None,
            request: RequestContext | None,
        ) -> None:
            if shape.calls and request is not None:
                request.called = True
            if shape.invokes and request is not None:
                commits.invoking(request, context)
            if shape.sets and permit is not None and len(permit.settings) <= MOST_SETTINGS:
                permit.settings += (digest(f"{text}\n{parameters!r}"),)
            # A permit has its caller only while the pool is contended.
            if shape.locks and permit is not None and permit.caller is not None and not many:
                self._lock_row(permit, request, row_of(text, parameters), context)
            try:
                with (
                    contextlib.nullcontext()
                    if shape.harmless
                    else commits.writing(shape, context, permit)
                ):
                    timed(cursor, text, parameters, context, shape, permit, request)
            finally:
                if permit is not None:
                    permit.row = None

        def watched(cursor: Any, text: str, parameters: Any, context: Any = None) -> None:
            if context is None:
                return execute(cursor, text, parameters, context)
            shape = shapes.get(text) or stats.shape(text)
            request = current_request()
            record = record_of_statement(context)
            permit = getattr(record, "dbguard_permit", None)
            if permit is None and record is not None and self._gated:
                # The dialect's first look at the server, or the guard is off.
                return execute(cursor, text, parameters, context)
            if not shape.plain:
                return changing(cursor, text, parameters, context, shape, permit, request)
            return timed(cursor, text, parameters, context, shape, permit, request)

        return watched

    def _lock_row(
        self, permit: Permit, request: RequestContext | None, row: Hashable, context: Any
    ) -> None:
        if row is None or request is None:
            return
        refusable = request.can_take_back() and refusals.is_awaited(request)
        observed = not self._flags.enforcing
        try:
            self._admission.locks(
                permit, (row, permit.settings), refusable=refusable, observed=observed
            )
        except Overloaded as refusal:
            request.take_back(refusal)
            abort(permit, context, refusal)
            raise

    def _run(self, statement: Statement, request: RequestContext | None) -> None:
        permit = statement.permit
        if request is not None and request.job is not None and statement.shape.query:
            request.job.check_statement()
        if (
            permit is not None
            and (refusal := aborted(permit))
            and statement.shape.verb != "ROLLBACK"
        ):
            raise refusal
        if self._flags.enforcing:
            if permit is not None and request is not None and permit.chosen_at > -math.inf:
                self._cancels.before(permit, request)
            if permit is not None and permit.ping and statement.shape.query:
                self._ping(statement, permit)
            if request is not None and request.deadline is not None:
                statement.request, statement.seconds = request, request.deadline
        self._database.run(statement)

    def _ping(self, statement: Statement, permit: Permit) -> None:
        """On a request's own connection, so it meets the same queues and needs no permit."""
        permit.ping = False
        if self._pings:
            with self._admission.pinging(permit):
                pooler = self._admission.gate.pooler
                self.max_connections, pooler.present = self._database.ping(statement)
