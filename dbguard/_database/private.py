"""Every private name of SQLAlchemy's that dbguard uses, each with the reason for it."""

import contextlib
import copy
import inspect
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.pool import Pool, QueuePool, base

RETURN = "_do_return_conn"
"""The method of a pool that takes an entry back. The `checkin` event fires too early for that."""

record_of = attrgetter("_connection_record")
"""The pool's entry for a connection. The public `record_info` would cost three calls."""
permit_of_statement = attrgetter("_dbapi_connection._connection_record.dbguard_permit")
"""The permit of an execution context. Raises `AttributeError` if there has never been one."""

PooledConnection: Any = getattr(base, "_ConnectionFairy", object)
"""The class of what a checkout returns. Only a subclass can see a raw cursor or a raw commit."""

await_: Any = getattr(sa.util, "await_", None) or getattr(sa.util, "await_only", None)
"""Awaits from the sync code that an `AsyncEngine` runs, which is where a checkout must wait."""


def permit_at(connection: Any) -> Any:
    """The permit under which a pooled connection is held, if there is one."""
    try:
        return connection._connection_record.dbguard_permit
    except AttributeError:
        return None


def max_overflow(pool: QueuePool) -> int:
    """The pool's `max_overflow`, which no method returns."""
    return getattr(pool, "_max_overflow", -1)


def take_idle(pool: Any) -> Any:
    """An entry from a `QueuePool`'s queue, or an error. `connect` would open one, or wait."""
    return pool._pool.get(False)


def unshare_listeners(target: Any, name: str) -> None:
    """Let an event that is firing keep its list of listeners. A change of that would fail it."""
    with contextlib.suppress(AttributeError):
        collection = getattr(target.dispatch, name)
        collection.listeners = copy.copy(collection.listeners)


def isolation_level(dialect: Any) -> str | None:
    """The isolation level that was passed to `create_engine`. Asking would need a connection."""
    return getattr(dialect, "_on_connect_isolation_level", None)


def connect_arguments(pool: Pool) -> dict[str, Any] | None:
    """The driver's arguments, since `connect_args` are not in the URL. None with a `creator`."""
    creator: Any = getattr(pool, "_creator", None)
    known = inspect.isfunction(creator) and creator.__module__.startswith("sqlalchemy.")
    return inspect.getclosurevars(creator).nonlocals.get("cparams") if known else None


def binds_of(session: Any) -> dict[Any, Any]:
    """The session's `binds`, which are public only since SQLAlchemy 2.1."""
    return getattr(session, "binds", None) or getattr(session, "_Session__binds", {})


def missing_for_gate(pool: Pool) -> list[str]:
    """The names that this release of SQLAlchemy lacks, and without which there can be no gate."""
    record, proxy = getattr(base, "_ConnectionRecord", object), PooledConnection
    cursor = DefaultExecutionContext.create_default_cursor
    found = {
        RETURN: hasattr(pool, RETURN),
        "_max_overflow": hasattr(pool, "_max_overflow") or not isinstance(pool, QueuePool),
        "_connection_record": hasattr(proxy, "_connection_record"),
        "_dbapi_connection": "_dbapi_connection" in cursor.__code__.co_names,
        "attributes on pooled connections": record.__dictoffset__ and proxy.__dictoffset__,
        "await_": await_ is not None,
    }
    return [name for name, there in found.items() if not there]


def missing_for_keys(pool: Pool) -> list[str]:
    """The names without which the cache cannot tell which rows another worker's engine sees."""
    return [] if hasattr(pool, "_creator") else ["_creator"]
