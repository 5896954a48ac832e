"""Notes commits, after which a request is never refused, and writes that await one."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Engine
from sqlalchemy.pool import PoolProxiedConnection

from dbguard._adapters.sqlalchemy.overrides import override
from dbguard._admission.lane import Permit
from dbguard._core.context import RequestContext, current
from dbguard._core.shape import Shape

# Engine-level events would do, but any listener there slows every statement down.
_COMMITS = ("do_commit", "do_prepare_twophase", "do_commit_twophase")


def watch_commits(engine: Engine, undo: contextlib.ExitStack) -> None:
    dialect = engine.dialect
    override(dialect, {name: _noting(getattr(dialect, name)) for name in _COMMITS}, undo)


def watch_raw_commits(connection: PoolProxiedConnection) -> None:
    """Cover `engine.raw_connection().commit()`, which bypasses the dialect."""
    # A strong reference would be a cycle, and would delay the return of a dropped connection.
    connection.commit = partial(_raw_commit, weakref.proxy(connection))  # type: ignore[method-assign]


def _noting(commit: Callable[..., None]) -> Callable[..., None]:
    def noted(*args: Any, **kwargs: Any) -> None:
        # Noted first: a commit that fails on the way back has still happened.
        if (request := current.get()) is not None:
            request.committed = True
        commit(*args, **kwargs)

    return noted


@_noting
def _raw_commit(connection: Any) -> None:
    connection.dbapi_connection.commit()


def note_write(
    shape: Shape, context: Any, permit: Permit | None, request: RequestContext | None
) -> None:
    """A statement that may write is about to run."""
    if permit is not None and (shape.writes or context.is_crud):
        permit.wrote = True
    if request is not None and not request.committed:
        with contextlib.suppress(NotImplementedError):
            driver = context.root_connection.connection.dbapi_connection
            if shape.verb == "COMMIT" or context.dialect.detect_autocommit_setting(driver):
                request.committed = True
