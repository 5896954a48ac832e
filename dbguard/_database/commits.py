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

from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.log import LogOnce
from dbguard._core.shape import Shape
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, run_blocking
from dbguard._database import private, sessions
from dbguard._database.overrides import override
from dbguard._database.servers.base import autocommits
from dbguard._database.servers.kinds import classify

_PENDING, _UNCONFIRMED = "_dbguard_on_commit", "_dbguard_unconfirmed"


class Commits:
    """Wraps the dialect's methods. Engine-level events would slow every statement down."""

    def __init__(self, dialect: Dialect, on_commit: Callable[[], None]) -> None:
        self.dialect, self._on_commit = dialect, on_commit
        self.watched_kind = _watched_kind(weakref.ref(self))
        """The class to give each connection that is checked out with a permit."""
        self._log = LogOnce("A commit")

    def hook(self, undo: contextlib.ExitStack) -> None:
        def two_phase(step: Callable[..., None], connection: Any, *args: Any, **kw: Any) -> None:
            self.commit(lambda _: step(connection, *args, **kw), connection.connection)

        wrappers = {"do_commit": partial(self.commit, self.dialect.do_commit)}
        for name in ("do_prepare_twophase", "do_commit_twophase"):
            wrappers[name] = partial(two_phase, getattr(self.dialect, name))
        override(self.dialect, wrappers, undo)

    def run(
        self,
        execute: Callable[[], None],
        shape: Shape,
        context: Any,
        permit: Permit | None,
        request: RequestContext | None,
    ) -> None:
        """Run a statement that is not plain, and note what it may have written or committed."""
        connection, ends = context.root_connection.connection, shape.verb in ("COMMIT", "END")
        autocommit = autocommits(self.dialect, connection.dbapi_connection)
        alone = autocommit and not in_own_transaction(connection)
        if request is not None and (shape.locks or alone or not (shape.harmless or ends)):
            request.note_write(stored=False)
        if permit is not None and not ends:
            permit.wrote |= not shape.harmless
            permit.called |= shape.calls
        if shape.harmless:
            return self._call(execute, request if alone and shape.calls else None)
        # A procedure, or a change of the schema, may commit by itself.
        may_commit = ends or autocommit or not (shape.writes or context.is_crud)
        if may_commit and request is not None:
            self._before(connection, permit, request)
        execute()
        if may_commit:
            self._after(
                permit if ends or (autocommit and not in_own_transaction(connection)) else None
            )
        return None

    def _call(self, execute: Callable[[], None], autocommitting: RequestContext | None) -> None:
        """Under autocommit, what a function writes is stored unless the server has stopped it."""
        try:
            execute()
        except Exception as error:
            if (verdict := classify(error)) and verdict[0] != "unreachable":
                autocommitting = None
            raise
        finally:
            if autocommitting is not None:
                autocommitting.note_write(stored=True)

    def commit(self, send: Callable[[Any], object], connection: Any) -> None:
        permit, request = private.permit_at(connection), current.get()
        if permit is not None and (refusal := aborted(permit)) is not None:
            self.dialect.do_rollback(connection)
            raise refusal
        if request is not None:
            self._before(connection, permit, request)
        if permit is None:
            send(connection)
            return self._after(None)
        permit.ending = True
        try:
            send(connection)
        finally:
            permit.ending, permit.savepoint = False, None
        return self._after(permit)

    def _before(self, connection: Any, permit: Permit | None, request: RequestContext) -> None:
        """Check and note a commit before it is sent, as it may succeed though its reply is lost."""
        # Check the permit too, since the write may have been made before this lane was entered.
        if not (request.wrote or (permit and (permit.wrote or permit.called or permit.unseen > 0))):
            return
        if request.job is not None:
            parker: Parker = TaskParker() if self.dialect.is_async else ThreadParker()
            try:
                (private.await_ if self.dialect.is_async else run_blocking)(
                    request.job.check_commit(parker)
                )
            except BaseException:
                self.dialect.do_rollback(connection)
                raise
        request.note_write(stored=True)

    def _after(self, ended: Permit | None) -> None:
        try:
            wrote = ended is None or ended.wrote
            if ended is not None:
                sessions.note_commit(ended)
                if ended.lane.background:
                    ended.committed = ended.wary = True
            if wrote:
                self._on_commit()
        except Exception as error:  # The app must not take a commit that stands for a failed one.
            self._log.problem("its invalidations could not be repeated", error)


def _watched_kind(commits: Callable[[], Commits | None]) -> type:
    """A class for pooled connections, which sees what the app does with `raw_connection()`.

    Its methods take the place of calls that SQLAlchemy would make anyway, so they cost next to
    nothing.
    """

    class Watched(private.PooledConnection):  # type: ignore[misc]
        __slots__ = ()

        def cursor(self, *args: Any, **kwargs: Any) -> Any:
            self.dbguard_permit.unseen += 1
            return self.dbapi_connection.cursor(*args, **kwargs)

        def commit(self) -> Any:
            permit, tracker = self.dbguard_permit, commits()
            if permit.ending or permit.returned or tracker is None:
                return self.dbapi_connection.commit()
            permit.wrote = True  # The commit has bypassed the dialect, and so may its writes have.
            return tracker.commit(lambda _: self.dbapi_connection.commit(), self)

        def rollback(self) -> Any:
            permit = self.dbguard_permit
            permit.ending = True
            try:
                return self.dbapi_connection.rollback()
            finally:
                permit.ending = False

    return Watched


def abort(permit: Permit, context: Any, refusal: Overloaded, *, whole: bool = False) -> None:
    """A stopped statement spoils its transaction or savepoint, as a failed one does in PostgreSQL.

    Otherwise an app that catches the error could take a rollback for a commit.
    """
    connection = context.root_connection
    if (
        transaction := (not whole and connection.get_nested_transaction())
        or connection.get_transaction()
    ):
        permit.aborted, permit.wary = (weakref.ref(transaction), copy_of(refusal)), True


def aborted(permit: Permit) -> Overloaded | None:
    """The refusal to repeat, until the app has rolled back."""
    transaction = permit.aborted and permit.aborted[0]()
    return copy_of(permit.aborted[1]) if transaction and transaction.is_active else None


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
