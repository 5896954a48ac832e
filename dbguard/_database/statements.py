"""Everything that happens around a statement: its cost, its deadline, and any cancel of it."""

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Dialect

from dbguard._admission.admission import Admission
from dbguard._admission.hold import Lane
from dbguard._admission.permit import Permit, Statement
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.shape import Shape
from dbguard._database import drivers, private, sites
from dbguard._database.cancels import overdue
from dbguard._database.commits import Commits, abort, aborted
from dbguard._database.failures import Failures
from dbguard._database.overrides import override
from dbguard._database.server import Server
from dbguard._database.servers.kinds import classify
from dbguard._monitoring.costs import BATCH, StatementStats

Run = Callable[[tuple[Permit | None, Statement]], Any]
"""Runs a statement that needs no more checks. Without a permit, it is not timed either."""


class Statements:
    """Wraps the dialect's execute methods. Events cost more, and do not bracket a failure."""

    def __init__(
        self,
        admission: Admission,
        server: Server,
        commits: Commits,
        failures: Failures,
        pace: Callable[[RequestContext], None],
    ) -> None:
        """`pace` is called between the transactions of background work on one connection."""
        self._pace = pace
        self.stats = StatementStats[Lane](admission.clock())
        self._admission, self._server = admission, server
        self._commits, self._failures = commits, failures
        self._database, self._cancels = server.database, server.cancels
        self._fetch_watched = self._watched(lambda fetch, *_: fetch())

    def hook(self, dialect: Dialect, undo: contextlib.ExitStack) -> None:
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

    def _watched(self, execute: Callable[..., Any]) -> Callable[..., Any]:
        stats, clock, health = self.stats, self._admission.clock, self._server.health
        shape_of, ended, current_request = stats.shapes.get, stats.ended, current.get
        permit_of, cancels, never = private.permit_of_statement, self._cancels, math.inf

        # A plain read makes no call of ours but this one. All else takes a turn through `_check`.
        def watched(
            cursor: Any, text: str, parameters: Any, context: Any = None, checked: Any = None
        ) -> Any:
            if checked is not None:
                permit, statement = checked
                if permit is None:
                    return execute(cursor, text, parameters, context)
            else:
                try:
                    permit = permit_of(context)
                    permit.unseen -= 1
                except AttributeError:
                    permit = None
                shape, request = shape_of(text), current_request()
                if (
                    permit is None
                    or permit.wary
                    or shape is None
                    or shape.to_trace
                    or permit.lane not in shape.plain_for
                    or (request is not None and request.supervised)
                ):
                    again = partial(watched, cursor, text, parameters, context)
                    return self._check(again, shape or stats.shape(text), context, permit, request)
                statement = shape, request, context, never
            permit.began = began = clock()
            permit.statement = statement
            if statement[3] < cancels.due:
                cancels.expect(statement[3])
            try:
                try:
                    result = execute(cursor, text, parameters, context)
                finally:
                    permit.statement, now = None, clock()
                    permit.sql += now - began
                    ended.append((statement[0], permit.lane, now - began, now, text != ""))
                    if len(ended) > BATCH:
                        stats.catch_up()
            except Exception as error:  # After any other `BaseException`, SQLAlchemy disconnects.
                self._after_cancel(permit, statement, error)
                raise
            health.answered_at = now
            if permit.since > health.answered_began:
                health.answered_began = permit.since
            if permit.cancel is not None:
                self._after_cancel(permit, statement, None)
            return result

        return watched

    def _check(
        self,
        run: Run,
        shape: Shape,
        context: Any,
        permit: Permit | None,
        request: RequestContext | None,
    ) -> Any:
        """Run a statement that is new or slow, may write, has a deadline or follows a failure."""
        if permit is None and (context is None or self._is_unwatched(context)):
            return run((None, (shape, request, context, math.inf)))
        if request is not None and request.job is not None and shape.query:
            request.job.check_statement()
        if permit is not None:
            if permit.committed and request is not None and self._server.replicas:
                permit.committed = False
                self._pace(request)
            if permit.wary:
                self._refuse_if_stopped(permit, shape, context, request)
            if shape.to_trace or permit.lane.spec not in shape.sites:
                shape.to_trace = max(0, shape.to_trace - 1)
                shape.sites[permit.lane.spec] = line = sites.nearest()
                permit.traced = shape, line
            if shape.plain:
                shape.plain_for.add(permit.lane)
        if shape.plain:
            self._run(run, shape, context, permit, request)
        else:
            execute = partial(self._run, run, shape, context, permit, request)
            self._commits.run(execute, shape, context, permit, request)
        if request is not None and request.failure is not None and shape.query:
            request.succeed((context.statement, repr(context.parameters)))
        return None

    def _is_unwatched(self, context: Any) -> bool:
        """Whether the dialect is setting up a new connection, or the guard was off at checkout."""
        return (
            self._server.gated and private.record_of(context.root_connection.connection) is not None
        )

    def _refuse_if_stopped(
        self, permit: Permit, shape: Shape, context: Any, request: RequestContext | None
    ) -> None:
        """Refuse what follows a cancel, or comes on a hold that the gate wants to take back."""
        if (refusal := aborted(permit)) and shape.verb != "ROLLBACK":
            raise refusal
        permit.aborted = None
        refusal = permit.slot.refusal
        if refusal and request and self._admission.flags.enforcing and permit.is_read_of(request):
            permit.link.spent = permit.link.needs_care = True
            abort(permit, context, refusal)
            request.fail(copy_of(refusal))
            raise copy_of(refusal)

    def _run(
        self,
        run: Run,
        shape: Shape,
        context: Any,
        permit: Permit | None,
        request: RequestContext | None,
    ) -> None:
        """Run a statement under its deadline, if it has one."""
        database, admission = self._database, self._admission
        if not (
            permit and request and request.deadline and shape.query and admission.flags.enforcing
        ):
            if permit is not None and permit.savepoint is not None:
                database.shield(permit, context, None)
            run((permit, (shape, request, context, math.inf)))
            return
        seconds = request.deadline
        borrowed = bool(request.holder or permit.owner != request.owner)
        if borrowed or permit.savepoint is not None:
            database.shield(permit, context, request if borrowed else None)
        statement = shape, request, context, (due := admission.clock() + seconds)
        if borrowed:
            self._shielded(run, permit, statement)
        else:
            run((permit, statement))
        streams = context.execution_options.get("stream_results")
        lazy = database.works_in_fetches and not context.dialect.is_async
        if streams or lazy:
            # A stream has one deadline. Any other result may wait for as long as the app likes.
            until = (lambda: due) if streams else (lambda: admission.clock() + seconds)
            fetch = partial(self._fetch, permit, shape, weakref.ref(context), until)
            context.cursor = _TimedCursor(context.cursor, fetch)

    def _shielded(self, run: Run, permit: Permit, statement: Statement) -> None:
        """Run a load's statement so that its caller's transaction survives if it is stopped."""
        shape, _, context, _ = statement
        try:
            run((permit, statement))
        except Exception as error:
            verdict = classify(error)
            stopped = isinstance(error, Overloaded) or (verdict and verdict[0] != "unreachable")
            with contextlib.suppress(Exception):  # If this fails, the transaction stays failed.
                if stopped and self._database.undo(permit, context, shape):
                    permit.aborted = None
            permit.savepoint = None
            raise
        if not shape.plain:  # What it has written must survive a later statement's failure.
            self._database.shield(permit, context, None)

    def _fetch(
        self,
        permit: Permit,
        shape: Shape,
        execution: Callable[[], Any],
        until: Callable[[], float],
        fetch: Callable[[], Any],
    ) -> Any:
        if permit.returned:
            return fetch()
        statement = shape, current.get(), execution(), (due := until())
        try:
            if self._admission.clock() >= due:
                raise self._failures.overran(permit, overdue(permit))
            return self._fetch_watched(fetch, "", None, None, (permit, statement))
        except Exception as error:
            # MySQL's drivers would read all the rest of the result, or wait for it for ever.
            if self._database.stops_from_side and (
                isinstance(error, Overloaded) or aborted(permit)
            ):
                permit.link.sever(
                    copy_of(error) if isinstance(error, Overloaded) else overdue(permit)
                )
            raise

    def _after_cancel(self, permit: Permit, statement: Statement, error: Exception | None) -> None:
        """Wait until no cancel is on its way. If one has hit, the transaction cannot commit."""
        shape, request, context, _ = statement
        if (refusal := self._cancels.outcome(permit)) is None:
            return
        # MySQL's `SLEEP` and `GET_LOCK` return normally when they are stopped.
        if error is None and not (self._database.stops_from_side and shape.harmless):
            return
        abort(permit, context, refusal, whole=not self._database.has_sessions)
        if drivers.failed_to_begin(context.root_connection.connection.driver_connection):
            permit.link.sever(refusal)
        if refusal.reason != "deadline":
            if request is not None:
                request.fail(copy_of(refusal))
            raise copy_of(refusal) from error
        if error is None:  # Otherwise the app gets the driver's error, as for any timeout.
            raise self._failures.overran(permit, refusal)


class _TimedCursor:
    """Keeps a statement's deadline while its rows are fetched."""

    def __init__(self, cursor: Any, timed: Callable[[Callable[[], Any]], Any]) -> None:
        self._cursor, self._timed = cursor, timed

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        if name in ("fetchone", "fetchmany", "fetchall"):
            return lambda *args, **kwargs: self._timed(partial(found, *args, **kwargs))
        return found
