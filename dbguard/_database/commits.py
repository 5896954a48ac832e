"""Tracks writes and commits, stops the commits that must not happen, and runs commit actions."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import event
from sqlalchemy.engine import Connection, Dialect
from sqlalchemy.ext.asyncio import async_session
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.pool import PoolProxiedConnection

from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.shape import Shape
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, run_blocking
from dbguard._database import private, sessions
from dbguard._database.links import ending
from dbguard._database.overrides import override

_PENDING, _UNCONFIRMED = "_dbguard_on_commit", "_dbguard_unconfirmed"


class Commits:
    """Wraps the dialect's methods. Engine-level events would slow every statement down."""

    def __init__(
        self, dialect: Dialect, on_commit: Callable[[], None], undo: contextlib.ExitStack
    ) -> None:
        self._dialect, self._on_commit = dialect, on_commit
        wrappers = {"do_commit": self._committing(dialect.do_commit)}
        for name in ("do_prepare_twophase", "do_commit_twophase"):
            wrappers[name] = partial(self._two_phase, getattr(dialect, name))
        override(dialect, wrappers, undo)

    def watch_raw(self, connection: PoolProxiedConnection) -> None:
        """Cover `engine.raw_connection().commit()`, which bypasses the dialect."""

        def commit(connection: Any) -> None:
            if (request := current.get()) is not None:
                request.note_write(stored=False)  # Its cursors were not watched, so assume a write.
            self._committing(lambda _: connection.dbapi_connection.commit())(connection)

        # A strong reference would be a cycle, and would delay the return of a dropped connection.
        connection.commit = partial(commit, weakref.proxy(connection))  # type: ignore[method-assign]

    def run(
        self,
        execute: Callable[[], None],
        shape: Shape,
        context: Any,
        permit: Permit | None,
        request: RequestContext | None,
    ) -> None:
        """Run a statement, and note what it may have written or committed."""
        connection, ends = context.root_connection.connection, shape.verb in ("COMMIT", "END")
        if shape.calls and request is not None:
            request.called = True
        if shape.invokes and request is not None:
            request.invoked = True
            request.committed_call |= autocommits(self._dialect, connection)
        if shape.harmless:
            return execute()
        at_once = ends or autocommits(self._dialect, connection)
        # A procedure, or a change of the schema, may commit by itself.
        may_commit = at_once or not (shape.writes or context.is_crud)
        if not ends:
            if permit is not None:
                permit.wrote = True
            if request is not None:
                request.note_write(stored=False)
        if may_commit and request is not None:
            self._before(connection, permit, request)
        execute()
        if may_commit:
            self._after(
                permit if ends or (at_once and not in_own_transaction(connection)) else None
            )
        return None

    def _committing(self, commit: Callable[[Any], object]) -> Callable[..., None]:
        commit = ending(commit)

        def committing(connection: Any) -> None:
            permit, request = private.permit_at(connection), current.get()
            if request is not None:
                self._before(connection, permit, request)
            commit(connection)
            if permit is None or permit.wrote:
                self._after(permit)

        return committing

    def _two_phase(self, step: Callable[..., None], connection: Any, *args: Any, **kw: Any) -> None:
        self._committing(lambda _: step(connection, *args, **kw))(connection.connection)

    def _before(self, connection: Any, permit: Permit | None, request: RequestContext) -> None:
        """Check and note a commit before it is sent, as it may succeed though its reply is lost."""
        if permit is not None and permit.aborted and (refusal := aborted(permit)) is not None:
            self._dialect.do_rollback(connection)
            raise refusal
        if request.invoked:
            request.committed_call = True
        # Check the permit too, since the write may have been made before this lane was entered.
        if not (request.wrote or request.called or (permit is not None and permit.wrote)):
            return
        if request.job is not None:
            parker: Parker = TaskParker() if self._dialect.is_async else ThreadParker()
            try:
                (private.await_ if self._dialect.is_async else run_blocking)(
                    request.job.check_commit(parker)
                )
            except BaseException:
                self._dialect.do_rollback(connection)
                raise
        request.note_write(stored=True)

    def _after(self, ended: Permit | None) -> None:
        wrote = ended is None or ended.wrote
        if ended is not None:
            sessions.note_commit(ended)
        if wrote:
            self._on_commit()


def abort(permit: Permit, context: Any, refusal: Overloaded, *, whole: bool = False) -> None:
    """A refused statement spoils its transaction or savepoint, as a failed one does in PostgreSQL.

    Otherwise an app that catches the refusal would commit the first half of its work.
    """
    connection = context.root_connection
    if (
        transaction := (not whole and connection.get_nested_transaction())
        or connection.get_transaction()
    ):
        permit.aborted = weakref.ref(transaction), copy_of(refusal)


def aborted(permit: Permit) -> Overloaded | None:
    """The refusal to repeat, until the app has rolled back."""
    transaction = permit.aborted and permit.aborted[0]()
    return copy_of(permit.aborted[1]) if transaction and transaction.is_active else None


def autocommits(dialect: Dialect, connection: Any) -> bool:
    with contextlib.suppress(NotImplementedError):
        return dialect.detect_autocommit_setting(connection.dbapi_connection)
    return False


def in_own_transaction(connection: Any) -> bool:
    """SQLAlchemy's recipe for SQLite has the driver in autocommit, and sends BEGIN itself."""
    return bool(getattr(connection.driver_connection, "in_transaction", False))


def on_commit(
    value: object, action: Callable[[bool], Any], confirm: Callable[[Any, Parker], Any] | None
) -> None:
    """Run `action` when the session commits, and at once if its writes are committed already.

    `action` is passed True if a commit may follow that the session's events will not report.
    `confirm` is awaited with its result once the transaction is over, and may raise to the caller.
    """
    session = sessions.session_of(value)
    if session is None:
        raise TypeError(f"session must be a Session or AsyncSession, not {type(value).__name__}")
    if _PENDING not in vars(session):
        vars(session).update({_PENDING: [], _UNCONFIRMED: []})
        event.listen(session, "after_commit", _committed)
        event.listen(session, "after_soft_rollback", _rolled_back)
        event.listen(session, "after_transaction_end", _ended)
    joined = isinstance(session.bind, Connection) and session.bind.in_transaction()
    vars(session)[_PENDING].append((session.get_nested_transaction(), action, confirm))
    if (unseen := joined or sessions.autocommits(session)) or sessions.has_committed(session):
        result = action(unseen)
        # Within a transaction an error would undo the write, so the commit raises it instead.
        if confirm is not None and not session.in_transaction():
            run_blocking(confirm(result, ThreadParker()))


def _committed(session: Session) -> None:
    if not session.in_nested_transaction():  # The event fires for a released savepoint too.
        pending, vars(session)[_PENDING] = vars(session)[_PENDING], []
        results = [(confirm, action(False)) for _, action, confirm in pending]
        vars(session)[_UNCONFIRMED] = [each for each in results if each[0] is not None]


def _rolled_back(session: Session, transaction: SessionTransaction) -> None:
    pending = vars(session)[_PENDING]
    pending[:] = [item for item in pending if not _within(item[0], transaction)]


def _ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:  # Committed, rolled back, or closed without a commit.
        unconfirmed = vars(session)[_UNCONFIRMED]
        vars(session).update({_PENDING: [], _UNCONFIRMED: []})
        for confirm, result in unconfirmed:
            if async_session(session) is None:
                run_blocking(confirm(result, ThreadParker()))
            else:
                private.await_(confirm(result, TaskParker()))


def _within(savepoint: SessionTransaction | None, transaction: SessionTransaction) -> bool:
    while savepoint is not None and savepoint is not transaction:
        savepoint = savepoint.parent
    return savepoint is transaction
