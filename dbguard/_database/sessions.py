"""Identifies sessions and mapped objects for cache keys, and finds their uncommitted changes."""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.engine import Connection, Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import InstanceState, Session, scoped_session

from dbguard._admission.permit import Permit
from dbguard._database import private
from dbguard._database.identity import key_of, schema_map

_USED, _COMMITTED, _SINCE = "_dbguard_permits", "_dbguard_committed", "_dbguard_since"
_SCHEMAS = "_dbguard_schemas"
_followers: set[int] = set()
"""Stands for each open guard that needs sessions to be followed."""


class Sessions:
    """Implements `Databases`."""

    def __init__(self, held: Callable[[], list[Permit]]) -> None:
        self._held = held

    def identify(self, value: Any) -> object:
        if (session := session_of(value)) is not None:
            return self._of_session(session)
        if isinstance(value, AsyncConnection | AsyncEngine):
            value = value.sync_engine if isinstance(value, AsyncEngine) else value.sync_connection
        if isinstance(value, Connection | Engine):
            return key_of(value.engine), schema_map(value.get_execution_options())
        if isinstance(state := sa.inspect(value, raiseerr=False), InstanceState):
            loaded = state.dict
            names = [name for name in _columns(state.mapper) if name in loaded]
            row = f"{state.identity!r} {names} {self.identify(state.session)}"
            return [row, *map(loaded.__getitem__, names)]
        return None

    def has_changes(self, objects: Iterable[Any] = ()) -> bool:
        held = self._held()
        return bool(held or objects) and any(map(_has_changes, _users(held, objects)))

    def is_unwatched(self, objects: Iterable[Any]) -> bool:
        return any(map(_is_unwatched, objects))

    def reads_from(self, objects: Iterable[Any] = ()) -> float:
        return min(map(_reads_from, _users(self._held(), objects)), default=math.inf)

    def _of_session(self, session: Session) -> str:
        binds = {str(what): self.identify(bind) for what, bind in private.binds_of(session).items()}
        try:  # noqa: SIM105, since this is on the path of every hit
            binds[""] = self.identify(session.get_bind())
        except UnboundExecutionError:
            pass
        schemas = schema_map(getattr(session, "execution_options", {}))
        of_transaction = vars(session).get(_SCHEMAS) if session.in_transaction() else None
        return f"{binds} {schemas} {of_transaction}"


@functools.lru_cache(1000)
def _columns(mapper: Any) -> list[str]:
    return sorted(mapper.column_attrs.keys())


def _users(held: list[Permit], objects: Iterable[Any]) -> Iterator[Permit | Session]:
    """Yield the permits and sessions behind the `held` permits and behind `objects`."""
    for each in (*held, *objects):
        each = each.sync_connection if isinstance(each, AsyncConnection) else each
        if isinstance(each, Connection):
            each = permit_of(each)
        if isinstance(each, Permit):
            yield each
            each = each.session and each.session()
        elif isinstance(state := sa.inspect(each, raiseerr=False), InstanceState):
            each = state.session
        if (session := session_of(each)) is not None:
            yield session
            yield from (permit for permit in _used(session) if permit and not permit.returned)
            if isinstance(session.bind, Connection) and (permit := permit_of(session.bind)):
                yield permit


def _is_unwatched(value: Any) -> bool:
    value = value.sync_connection if isinstance(value, AsyncConnection) else value
    if isinstance(value, Connection):
        return value.in_transaction() and permit_of(value) is None
    session = session_of(value)
    return session is not None and None in _used(session) and session.in_transaction()


def _has_changes(user: Permit | Session) -> bool:
    if isinstance(user, Permit):
        return user.wrote and not user.returned
    return user.in_transaction() and bool(user.new or user.deleted or user.dirty)


def _reads_from(user: Permit | Session) -> float:
    if isinstance(user, Permit):
        return min(user.since, user.sees_until)
    # A session keeps its rows from one transaction to the next.
    return vars(user).get(_SINCE, math.inf) if user.identity_map else math.inf


def session_of(value: Any) -> Session | None:
    if isinstance(value, scoped_session | async_scoped_session):
        value = value()
    if isinstance(value, AsyncSession):
        value = value.sync_session
    return value if isinstance(value, Session) else None


def permit_of(connection: Connection) -> Permit | None:
    if connection.closed or connection.invalidated:
        return None
    return cast(Permit | None, private.permit_at(connection.connection))


def autocommits(session: Session) -> bool:
    bind = session.bind
    levels = (
        (bind.get_execution_options().get("isolation_level"), private.isolation_level(bind.dialect))
        if bind
        else ()
    )
    return "AUTOCOMMIT" in levels


def has_committed(session: Session) -> bool:
    """Whether the session may have committed a write, and has not begun another."""
    followed = _followers and None not in _used(session)
    begun = session.in_nested_transaction() or any(map(_has_changes, _users([], [session])))
    return (_COMMITTED in vars(session) or not followed) and not begun


def note_commit(permit: Permit) -> None:
    if permit.wrote and (session := permit.session and permit.session()) is not None:
        vars(session)[_COMMITTED] = True
    permit.wrote = permit.called = False


def follow_sessions(follower: object) -> None:
    """Track each session's connections, until `stop_following`. Only apps that cache pay for it."""
    if not _followers:
        sa.event.listen(Session, "after_begin", _began)
    _followers.add(id(follower))


def stop_following(follower: object) -> None:
    if _followers == {id(follower)}:
        sa.event.remove(Session, "after_begin", _began)
    _followers.discard(id(follower))


def _began(session: Session, _: object, connection: Connection) -> None:
    if (permit := permit_of(connection)) is not None:
        permit.session = weakref.ref(session)
        vars(session)[_SINCE] = min(vars(session).get(_SINCE, math.inf), _reads_from(permit))
    # `session.connection(execution_options=...)` may have given this one a map of its own.
    own, usual = (schema_map(x.get_execution_options()) for x in (connection, connection.engine))
    vars(session)[_SCHEMAS] = None if own == usual else own
    still_held = (each for each in _used(session) if each is None or not each.returned)
    vars(session)[_USED] = {*still_held, permit}


def _used(session: Session) -> Collection[Permit | None]:
    """The permits that the session has used. None stands for a connection that was not watched."""
    return vars(session).get(_USED) or ()
