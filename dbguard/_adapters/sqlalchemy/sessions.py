"""Identifies sessions and mapped objects for cache keys, and finds their uncommitted changes."""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.engine import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import InstanceState, Session, scoped_session

from dbguard._adapters.sqlalchemy import private
from dbguard._adapters.sqlalchemy.identity import key_of, schema_map
from dbguard._gate.permit import Permit

_USED, _COMMITTED, _SINCE = "_dbguard_permits", "_dbguard_committed", "_dbguard_since"


class Sessions:
    """Implements `Databases`."""

    def __init__(self, held: Callable[[], list[Permit]]) -> None:
        self._held = held

    def identify(self, value: Any) -> object:
        if (session := session_of(value)) is not None:
            binds = [session.bind, *getattr(session, "binds", {}).values()]
            options = getattr(session, "execution_options", {})
            return f"{[self.identify(each) for each in binds]} {schema_map(options)}"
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
        sessions = filter(None, map(session_of, objects))
        return any(None in _used(each) and each.in_transaction() for each in sessions)

    def reads_from(self, objects: Iterable[Any] = ()) -> float:
        return min(map(_reads_from, _users(self._held(), objects)), default=math.inf)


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


def _has_changes(user: Permit | Session) -> bool:
    if isinstance(user, Permit):
        return user.wrote
    return user.in_transaction() and bool(user.new or user.deleted or user.dirty)


def _reads_from(user: Permit | Session) -> float:
    if isinstance(user, Permit):
        return user.since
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
    followed = follow_sessions.cache_info().currsize and None not in _used(session)
    begun = session.in_nested_transaction() or any(map(_has_changes, _users([], [session])))
    return (_COMMITTED in vars(session) or not followed) and not begun


def note_commit(permit: Permit) -> None:
    if permit.wrote and (session := permit.session and permit.session()) is not None:
        vars(session)[_COMMITTED] = True
    permit.wrote = False


@functools.cache
def follow_sessions() -> None:
    """Start to track each session's connections. Only apps that cache pay for this."""

    def began(session: Session, _: object, connection: Connection) -> None:
        if (permit := permit_of(connection)) is not None:
            permit.session = weakref.ref(session)
            vars(session).setdefault(_SINCE, permit.since)
        still_held = (each for each in _used(session) if each is None or not each.returned)
        vars(session)[_USED] = {*still_held, permit}

    sa.event.listen(Session, "after_begin", began)


def _used(session: Session) -> Collection[Permit | None]:
    """The permits that the session has used. None stands for a connection that was not watched."""
    return vars(session).get(_USED) or ()
