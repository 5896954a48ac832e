"""Every private name of SQLAlchemy's that dbguard uses."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.pool import Pool, QueuePool, base

RETURN = "_do_return_conn"
"""The method of a pool that takes an entry back. Detached connections pass through it too."""

record_of = attrgetter("_connection_record")
"""The pool's entry for a connection, or None once that is detached."""
record_of_statement = attrgetter("_dbapi_connection._connection_record")
"""The pool's entry for the connection of an execution context."""

await_: Any = getattr(sa.util, "await_", None) or getattr(sa.util, "await_only", None)


def permit_at(connection: Any) -> Any:
    """The permit under which a pooled connection is held, if there is one."""
    try:
        return connection._connection_record.dbguard_permit
    except AttributeError:
        return None


def max_overflow(pool: QueuePool) -> int:
    return pool._max_overflow


def isolation_level(dialect: Any) -> str | None:
    """The isolation level that was passed to `create_engine`."""
    return getattr(dialect, "_on_connect_isolation_level", None)


def connect_arguments(pool: Pool) -> dict[str, Any] | None:
    """The driver's arguments, `connect_args` included. None with the app's own `creator`."""
    creator: Any = getattr(pool, "_creator", None)  # `check` reports it if this has moved.
    known = inspect.isfunction(creator) and creator.__module__.startswith("sqlalchemy.")
    return inspect.getclosurevars(creator).nonlocals.get("cparams") if known else None


def binds_of(session: Any) -> dict[Any, Any]:
    """The session's `binds`, which are public only since SQLAlchemy 2.1."""
    return getattr(session, "binds", None) or getattr(session, "_Session__binds", {})


def at_checkin(record: Any, callback: Callable[[Any], object]) -> None:
    record.finalize_callback.append(callback)


def check(pool: Pool) -> None:
    """Fail now, and not in some later request, if one of these private names has moved."""
    record = getattr(base, "_ConnectionRecord", object)
    found = {
        RETURN: hasattr(pool, RETURN),
        "_creator": hasattr(pool, "_creator"),
        "_max_overflow": hasattr(pool, "_max_overflow") or not isinstance(pool, QueuePool),
        "_connection_record": hasattr(
            getattr(base, "_ConnectionFairy", None), "_connection_record"
        ),
        "_dbapi_connection": "_dbapi_connection"
        in DefaultExecutionContext.create_default_cursor.__code__.co_names,
        "finalize_callback": hasattr(record, "finalize_callback"),
        "attributes on _ConnectionRecord": record.__dictoffset__ != 0,
        "await_": await_ is not None,
    }
    if missing := [name for name, there in found.items() if not there]:
        raise RuntimeError(
            f"dbguard does not work with SQLAlchemy {sa.__version__}, which lacks "
            f"{', '.join(missing)}. Install a version that dbguard's requirements allow."
        )
