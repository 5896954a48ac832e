"""Everything that happens around a statement: its cost, its deadline, and the gate's pings."""

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Engine

from dbguard._admission.admission import Admission
from dbguard._admission.hold import Lane
from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded
from dbguard._core.flags import RuntimeFlags
from dbguard._core.shape import Shape
from dbguard._database import sites
from dbguard._database.cancels import overdue
from dbguard._database.commits import Commits, abort, aborted
from dbguard._database.overrides import override
from dbguard._database.private import record_of_statement
from dbguard._database.server import Server
from dbguard._database.servers.base import Statement
from dbguard._database.streams import TimedCursor
from dbguard._monitoring.statements import StatementStats

Execute = Callable[[Any, str, Any, Any], None]


class Statements:
    """Wraps the dialect's execute methods. Events cost more, and do not bracket a failure."""

    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        flags: RuntimeFlags,
        commits: Commits,
        server: Server,
        undo: contextlib.ExitStack,
        *,
        gated: bool,
    ) -> None:
        self.stats = StatementStats[Lane](admission.clock())
        self._clock, self._flags = admission.clock, flags
        self._commits, self._server, self._gated = commits, server, gated
        self._database, self._cancels = server.database, server.cancels
        dialect = engine.dialect
        plain = dialect.do_execute_no_params
        no_params = self._watched(lambda cursor, text, _, context: plain(cursor, text, context))
        wrappers = {
            "do_execute": self._watched(dialect.do_execute),
            "do_executemany": self._watched(dialect.do_executemany),
            "do_execute_no_params": lambda cursor, text, context=None: no_params(
                cursor, text, None, context
            ),
        }
        override(dialect, wrappers, undo)

    def _watched(self, execute: Execute) -> Execute:
        stats, clock, current_request = self.stats, self._clock, current.get
        shapes, add, commits = stats.shapes, stats.add, self._commits
        cancels, health = self._cancels, self._server.health

        def timed(
            cursor: Any,
            text: str,
            parameters: Any,
            context: Any,
            shape: Shape,
            permit: Permit,
            request: RequestContext | None,
            execute: Execute = execute,
        ) -> None:
            if shape.traced or permit.lane.spec not in shape.sites:
                permit.line = shape.sites[permit.lane.spec] = sites.nearest()
            permit.began = began = clock()
            permit.running, permit.runner, permit.execution = shape, request, context
            try:
                try:
                    if permit.ping and shape.query:
                        self._ping(context, permit)
                    execute(cursor, text, parameters, context)
                finally:
                    now = clock()
                    permit.running = permit.runner = permit.execution = permit.line = None
                    permit.sql += now - began
                    add(shape, permit.lane, now - began, now)
            except Exception:  # After any other `BaseException`, SQLAlchemy closes the connection.
                if permit.cancel is not None:
                    cancels.after(permit, context, request, keep=True)
                raise
            if permit.since > health.answered_began:
                health.answered_began = permit.since
            if (link := permit.link) is not None:
                link.answered = now
            if permit.cancel is not None:
                cancels.after(permit, context, request, keep=not shape.harmless)

        def watched(cursor: Any, text: str, parameters: Any, context: Any = None) -> None:
            if context is None:
                return execute(cursor, text, parameters, context)
            shape = shapes.get(text) or stats.shape(text)
            request = current_request()
            record = record_of_statement(context)
            permit = getattr(record, "dbguard_permit", None)
            if permit is None and record is not None and self._gated:
                # The dialect is setting up a new connection, or the guard is off.
                return execute(cursor, text, parameters, context)
            supervised = not permit or permit.bounded or (request and request.supervised)
            if permit and shape.plain and not supervised:
                return timed(cursor, text, parameters, context, shape, permit, request)
            if permit is None:
                run = partial(execute, cursor, text, parameters, context)
            else:
                run = partial(timed, cursor, text, parameters, context, shape, permit, request)
            if supervised:
                statement = Statement(shape, run, context, permit)
                run = partial(self._supervise, statement, request, text, timed)
            if shape.plain:
                return run()
            return commits.run(run, shape, context, permit, request)

        return watched

    def _supervise(
        self,
        statement: Statement,
        request: RequestContext | None,
        text: str,
        timed: Callable[..., None],
    ) -> None:
        """Run a statement that has a deadline, belongs to a job or follows a failure."""
        shape, context = statement.shape, statement.context
        due = self._run(statement, request)
        if due < math.inf and context.execution_options.get("stream_results"):
            fetch = partial(self._fetch, timed, weakref.ref(context), shape, due)
            context.cursor = TimedCursor(context.cursor, fetch)
        if request is not None and request.failure is not None and shape.query:
            request.succeed((text, repr(context.parameters)))

    def _run(self, statement: Statement, request: RequestContext | None) -> float:
        """Run the statement. Returns the time at which the supervisor would have stopped it."""
        permit, shape, due = statement.permit, statement.shape, math.inf
        if request is not None and request.job is not None and shape.query:
            request.job.check_statement()
        if permit is not None and (refusal := aborted(permit)):
            if shape.verb != "ROLLBACK":
                raise refusal
            permit.aborted = None
        if self._flags.enforcing and request is not None:
            if permit is not None and permit.slot.refusal is not None:
                self._cancels.before(permit, request)
            if request.deadline is not None and shape.query:
                statement.request, statement.seconds = request, request.deadline
        if permit is None or statement.request is None:
            self._database.run(statement)
            return due
        began = self._clock()
        if permit.link is not None:
            due = permit.due = began + statement.seconds
        try:
            self._database.run(statement)
        except Exception:
            if self._clock() - began >= statement.seconds and self._database.spoils(statement):
                _spoil(permit, statement.context, statement.request)
            raise
        finally:
            permit.due = math.inf
        return due

    def _fetch(
        self,
        timed: Callable[..., None],
        execution: Callable[[], Any],
        shape: Shape,
        due: float,
        fetch: Callable[[], Any],
    ) -> Any:
        context, request, rows = execution(), current.get(), []
        permit = getattr(record_of_statement(context), "dbguard_permit", None)
        if permit is None:
            return fetch()
        # Past the deadline, close the cursor. That may read the remaining rows, so it is timed too.
        late = self._clock() >= due
        step, permit.due = context.cursor.close if late else fetch, due
        try:
            timed(None, "", None, context, shape, permit, request, lambda *_: rows.append(step()))
        except Exception as error:
            # Some of MySQL's drivers would wait for ever for the end of a result that was stopped.
            stopped = isinstance(error, Overloaded) or self._clock() >= due
            if stopped and self._database.stops_from_side:
                permit.link.sever(error if isinstance(error, Overloaded) else overdue(permit))
            if stopped:
                _spoil(permit, context, request)
            raise
        finally:
            permit.due = math.inf
        if late:
            self._cancels.overran(permit, request, overdue(permit))
            raise overdue(permit)
        return rows[0]

    def _ping(self, context: Any, permit: Permit) -> None:
        """Ping on the request's own connection, so it meets the same queues and needs no permit."""
        permit.ping, permit.pinging = False, True
        try:
            self._server.pings.time(context.root_connection.connection, permit.link)
        finally:
            permit.pinging = False
        self._server.say_what_is_missing(permit.link)


def _spoil(permit: Permit, context: Any, request: RequestContext | None) -> None:
    """A stopped statement has lost its transaction. If that may have written, fail its commit."""
    if permit.wrote or (request is not None and (request.called or request.invoked)):
        abort(permit, context, overdue(permit), whole=permit.link is None)
