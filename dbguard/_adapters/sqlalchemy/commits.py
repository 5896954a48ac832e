"""Notes writes and their commits. A request that has stored something is never refused."""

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
        _note_commit(current.get())  # First: a commit that fails on the way back has happened.
        commit(*args, **kwargs)

    return noted


def _note_commit(request: RequestContext | None) -> None:
    if request is not None and request.wrote:
        request.note_write(stored=True)


def _raw_commit(connection: Any) -> None:
    if (request := current.get()) is not None:
        request.note_write(stored=True)  # What its cursors did was not seen.
    connection.dbapi_connection.commit()


def note_write(
    shape: Shape, context: Any, permit: Permit | None, request: RequestContext | None
) -> None:
    """A statement that is not harmless is about to run."""
    if shape.verb in ("COMMIT", "END"):
        return _note_commit(request)
    rows = shape.writes or context.is_crud
    if permit is not None and rows:
        permit.wrote = True
    if request is not None and not request.stored:
        stored = not rows  # A procedure, or a change of the schema, may commit by itself.
        with contextlib.suppress(NotImplementedError):
            driver = context.root_connection.connection.dbapi_connection
            stored = stored or context.dialect.detect_autocommit_setting(driver)
        request.note_write(stored=stored)
    return None
