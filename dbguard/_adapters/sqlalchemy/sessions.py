"""Identifies sessions and connections for cache keys, and finds their uncommitted changes."""

import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.engine import Connection, Engine
from sqlalchemy.ext.asyncio import (
    AsyncConnection,
    AsyncEngine,
    AsyncSession,
    async_scoped_session,
    async_session,
)
from sqlalchemy.orm import InstanceState, Session, scoped_session

from dbguard._adapters.sqlalchemy import private, scoped
from dbguard._admission.lane import Permit
from dbguard._core.context import current
from dbguard._core.tags import digest
from dbguard._core.values import NotPlain, closure_of, text_of

MOST_SETTINGS = 50
"""The most settings tracked per connection, or connections per session. More prevent caching."""
_USED, _COMMITTED = "_dbguard_permits", "_dbguard_committed"
_CONNECTIONS, _SINCE = "_dbguard_connections", "_dbguard_since"
_OWN_ATTRIBUTES = frozenset(
    {*vars(Session()), *dir(Session), *vars(AsyncSession()), *dir(AsyncSession)}
)
"""The attributes that every session has. Any other was set by the app, and goes into the key."""
_of_pools = weakref.WeakKeyDictionary[Any, str]()


class Sessions:
    """Implements `Databases`."""

    def __init__(self, held: Callable[[int | None], list[Permit]]) -> None:
        self.held: Any = held
        self.registries, self.new_scopes = scoped.registries, scoped.Scopes
        self._defaults: dict[Any, object] = {}

    def scoped(self) -> Iterator[tuple[Any, bool]]:
        for registry, session in scoped.open_sessions():
            if session_of(session) is not None:
                if registry not in self._defaults:
                    self._defaults[registry] = _identity(registry.createfunc())
                yield (
                    session,
                    _identity(session) is None or _identity(session) != self._defaults[registry],
                )

    def newest_session(self) -> int:
        return private.number_of(Session())

    def identify(self, value: Any) -> object:
        if (session := session_of(value)) is not None:
            return _of_session(session)
        if isinstance(value, AsyncConnection | AsyncEngine):
            value = value.sync_engine if isinstance(value, AsyncEngine) else value.sync_connection
        if isinstance(value, Connection | Engine):
            return _of_bind(value)
        if isinstance(state := sa.inspect(value, raiseerr=False), InstanceState):
            if state.identity is None or state.modified:
                raise NotPlain
            added = _added_to(value, state.mapper.attrs.keys())
            return state.identity, state.session and _of_session(state.session), added
        return None

    def is_session(self, value: Any) -> bool:
        return session_of(value) is not None

    def reads_from(self, value: Any) -> float:
        session = session_of(value)
        return vars(session).get(_SINCE, math.inf) if session and session.identity_map else math.inf

    def same_session(self, one: Any, other: Any) -> bool:
        return session_of(one) is other

    def is_mapped(self, value: Any) -> bool:
        return isinstance(sa.inspect(value, raiseerr=False), InstanceState)

    @classmethod
    def has_changes(cls, value: Any) -> bool:
        if isinstance(value, Permit):
            return value.wrote or (value.session is not None and cls.has_changes(value.session()))
        if (session := session_of(value)) is not None:
            unflushed = session.new or session.deleted or session.dirty
            wrote = any(permit is not None and permit.wrote for permit in _used(session))
            return bool(unflushed) or wrote or cls.has_changes(session.bind)
        value = getattr(value, "sync_connection", value)
        return isinstance(value, Connection) and (p := permit_of(value)) is not None and p.wrote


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
    begun = session.in_nested_transaction() or Sessions.has_changes(session)
    return (_COMMITTED in vars(session) or not followed) and not begun


def note_commit(permit: Permit) -> None:
    if permit.wrote and (session := permit.session and permit.session()) is not None:
        vars(session)[_COMMITTED] = True
    permit.wrote = False
    if permit.settings and len(permit.settings) <= MOST_SETTINGS:
        permit.settings += ("commit",)  # Some settings end with the transaction.


@functools.cache
def follow_sessions() -> None:
    """Start to track each session's connections. Only apps that cache pay for this."""

    def began(session: Session, _: object, connection: Connection) -> None:
        # A setting may outlast its transaction, so the permits that have any are remembered.
        used = [p for p in _used(session) if p is None or p.settings or not p.returned]
        if (permit := permit_of(connection)) is not None:
            permit.session = weakref.ref(session)
            vars(session).setdefault(_SINCE, permit.granted)
        vars(session)[_CONNECTIONS] = [
            *map(weakref.ref, _connections(session)),
            weakref.ref(connection),
        ]
        if (request := current.get()) is not None and private.number_of(
            session
        ) < request.first_session:
            request.older_sessions += (session,)
        vars(session)[_USED] = list(dict.fromkeys([*used, permit]))[-MOST_SETTINGS - 1 :]

    sa.event.listen(Session, "after_begin", began)
    scoped.follow_registries()


def _used(session: Session) -> list[Permit | None]:
    """The permits that the session has used. None stands for a connection that was not watched."""
    return vars(session).get(_USED) or []


def _connections(session: Session) -> list[Connection]:
    known = (each() for each in vars(session).get(_CONNECTIONS, ()))
    return list(dict.fromkeys(each for each in known if each is not None and not each.closed))


def _added_to(value: object, own: Container[str]) -> dict[str, Any]:
    """The attributes that the app has set on `value`, which are all but those in `own`."""
    attributes = getattr(value, "__dict__", {}).items()
    return {k: v for k, v in attributes if k not in own and not k.startswith(("_dbguard", "_sa_"))}


def _identity(session: Any) -> object:
    with contextlib.suppress(NotPlain):
        return _of_session(session_of(session) or session)
    return None


def _of_session(session: Session) -> object:
    used = _used(session)
    if len(used) > MOST_SETTINGS or None in used:
        raise NotPlain
    binds = [session.bind, *getattr(session, "binds", {}).values()]
    events = session.dispatch.after_begin, session.dispatch.do_orm_execute
    return (
        [_of_bind(bind) for bind in binds if bind is not None],
        [_settings(permit) for permit in used if permit is not None and permit.settings],
        dict(getattr(session, "execution_options", {})),
        dict(session.info),
        [_added_to(each, _OWN_ATTRIBUTES) or None for each in (session, async_session(session))],
        [
            dict(own)
            for each in _connections(session)
            if (own := each.get_execution_options()) != each.engine.get_execution_options()
        ],
        [_made_with(each, session) for each in _listeners(events)],
    )


def _of_bind(bind: Connection | Engine) -> object:
    engine, settings = bind.engine, None
    if isinstance(bind, Connection):
        if (permit := permit_of(bind)) is None:
            raise NotPlain
        settings = _settings(permit)
    if (pool := engine.pool) not in _of_pools:
        # The creator holds the `connect_args`, which may set a search path or a role.
        made = (
            _outline(private.creator_of(pool)),
            _of_listeners([pool.dispatch.connect, pool.dispatch.checkout]),
        )
        in_memory = engine.dialect.name == "sqlite" and engine.url.database in (
            None,
            "",
            ":memory:",
        )
        _of_pools[pool] = digest(f"{engine.url} {made} {in_memory and id(pool)}")
    return (
        _of_pools[pool],
        dict(bind.get_execution_options()),
        settings,
        _of_listeners([engine.dispatch.begin]),
    )


def _settings(permit: Permit) -> object:
    if len(permit.settings) > MOST_SETTINGS:
        raise NotPlain
    return permit.settings, permit.returned


def _listeners(events: Iterable[Any]) -> list[Any]:
    listeners = (each for event in events for each in getattr(event, "listeners", ()))
    return [each for each in listeners if not _of_sqlalchemy(each)]


def _of_sqlalchemy(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("sqlalchemy.")


def _of_listeners(events: Iterable[Any]) -> list[str]:
    return list(map(_outline, _listeners(events)))


def _made_with(value: Any, *within: Any) -> object:
    """Reduce a function to its name and the values that it carries. Return other values as is."""
    if any(each is value or each is session_of(value) for each in within):
        return None
    if isinstance(value, functools.partial):
        name, carried = "partial", [value.func, *value.args, *sum(value.keywords.items(), ())]
    elif inspect.ismethod(value):
        name, carried = "method", [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        defaults = *(value.__defaults__ or ()), value.__kwdefaults__
        name, carried = value.__qualname__, [*closure_of(value).values(), *defaults]
    else:
        return value
    return name, [_made_with(each, *within, value) for each in carried]


def _outline(function: Any) -> str:
    """Describe an engine's listener or creator. Objects in it count by their type and strings."""

    def simplify(value: Any) -> object:
        if isinstance(value, dict):
            return dict(value)
        attributes = {} if _of_sqlalchemy(type(value)) else getattr(value, "__dict__", {})
        return {name: each for name, each in attributes.items() if isinstance(each, str)}

    return text_of(_made_with(function), simplify)
