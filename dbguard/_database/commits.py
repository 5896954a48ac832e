"""Notes commits, after which a request is never refused, and writes that await one."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import event
from sqlalchemy.engine import Engine
from sqlalchemy.pool import PoolProxiedConnection

from dbguard._admission.work import current

PERMIT = "dbguard.permit"
"""Where a connection's `record_info` keeps its permit."""
_WRITES = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE ", "REPLAC"})
# Engine-level events would do, but any listener there slows every statement down.
_COMMITS = ("do_commit", "do_prepare_twophase", "do_commit_twophase")
_STATEMENTS = ("do_execute", "do_executemany", "do_execute_no_params")


def watch_commits(engine: Engine, undo: contextlib.ExitStack) -> None:
    dialect = engine.dialect
    for name in _COMMITS:
        setattr(dialect, name, _noting(getattr(dialect, name)))
        undo.callback(vars(dialect).pop, name, None)
    for name in _STATEMENTS:
        event.listen(dialect, name, _on_statement)
        undo.callback(event.remove, dialect, name, _on_statement)


def watch_raw_commits(connection: PoolProxiedConnection) -> None:
    """Cover `engine.raw_connection().commit()`, which bypasses the dialect."""
    # A strong reference would be a cycle, and would delay the return of a dropped connection.
    vars(connection)["commit"] = partial(_raw_commit, weakref.proxy(connection))


def _noting(commit: Callable[..., None]) -> Callable[..., None]:
    def noted(*args: Any, **kwargs: Any) -> None:
        # Noted first: a commit that fails on the way back has still happened.
        if (work := current.get()) is not None:
            work.committed = True
        commit(*args, **kwargs)

    return noted


@_noting
def _raw_commit(connection: Any) -> None:
    connection.dbapi_connection.commit()


def _on_statement(cursor: object, statement: str, *rest: Any) -> None:
    work = current.get()
    verb = statement.lstrip()[:6].upper()
    context = rest[-1]
    if context is None or (verb == "SELECT" and (work is None or not work.unsafe)):
        return
    connection = context.root_connection.connection
    if verb in _WRITES or context.is_crud:
        permit = (connection.record_info or {}).get(PERMIT)
        if permit is not None:
            permit.wrote = True
    if work is not None and not work.committed:
        with contextlib.suppress(NotImplementedError):
            driver = connection.dbapi_connection
            if verb == "COMMIT" or context.dialect.detect_autocommit_setting(driver):
                work.committed = True
