"""Acting when an ORM session commits, and knowing whether it has anything to commit."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import event
from sqlalchemy.engine import Engine
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

_PENDING = "_dbguard_on_commit"


def session_of(value: Any) -> Session | None:
    if isinstance(value, scoped_session | async_scoped_session):
        value = value()
    if isinstance(value, AsyncSession):
        value = value.sync_session
    return value if isinstance(value, Session) else None


def identity_of(session: Session) -> object:
    """What decides the rows that an unused session will see. None if that is not all."""
    engine, events = session.bind, (session.dispatch.after_begin, session.dispatch.do_orm_execute)
    routed = getattr(session, "binds", None) or type(session).get_bind is not Session.get_bind
    if not isinstance(engine, Engine) or routed or any(getattr(e, "listeners", ()) for e in events):
        return None
    options = {**engine.get_execution_options(), **getattr(session, "execution_options", {})}
    return engine.url.render_as_string(), options, session.info


def has_unflushed(value: object) -> bool:
    session = session_of(value)
    return session is not None and bool(session.new or session.deleted or session.dirty)


def on_commit(value: object, action: Callable[[], object]) -> None:
    """Run `action` when the session's transaction commits. Forget it on a rollback."""
    session = session_of(value)
    if session is None:
        raise TypeError(f"session must be a Session or AsyncSession, not {type(value).__name__}")
    if _PENDING not in vars(session):
        vars(session)[_PENDING] = []
        event.listen(session, "after_commit", _committed)
        event.listen(session, "after_soft_rollback", _rolled_back)
        event.listen(session, "after_transaction_end", _ended)
    vars(session)[_PENDING].append((session.get_nested_transaction(), action))


def _committed(session: Session) -> None:
    if not session.in_nested_transaction():  # The event fires for a released savepoint too.
        pending, vars(session)[_PENDING] = vars(session)[_PENDING], []
        for _, action in pending:
            action()


def _rolled_back(session: Session, transaction: SessionTransaction) -> None:
    pending = vars(session)[_PENDING]
    pending[:] = [item for item in pending if not _within(item[0], transaction)]


def _ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:  # Rolled back, or closed without a commit.
        vars(session)[_PENDING].clear()


def _within(savepoint: SessionTransaction | None, transaction: SessionTransaction) -> bool:
    while savepoint is not None and savepoint is not transaction:
        savepoint = savepoint.parent
    return savepoint is transaction
