"""What dbguard asks of a kind of database, and what it does on one that it does not know."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import sqlalchemy as sa

from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext
from dbguard._core.shape import Shape
from dbguard._monitoring.inside import Sessions
from dbguard._monitoring.snapshot import Blocker

Kind = Literal["timeout", "deadline", "lock", "unreachable", "no room"]
"""What a driver's error can say about overload."""


class Ping(NamedTuple):
    max_connections: int
    session: int
    server: str
    role: str
    replica: bool


@dataclass(slots=True)
class Statement:
    """A statement that is about to run."""

    shape: Shape
    run: Callable[[], None]
    context: Any
    permit: Permit | None
    request: RequestContext | None = None
    """The request whose deadline applies, or None if the statement has no deadline."""
    seconds: float = math.inf

    @property
    def connection(self) -> Any:
        return self.context.root_connection.connection


class Side(Protocol):
    """A connection outside the pool, from which to see and stop other connections' statements."""

    dialect: Any

    @property
    def session(self) -> int | None: ...

    def ask(self, statement: str) -> list[list[Any]]: ...


def ask(connection: Any, statement: str) -> list[list[Any]]:
    """Run a statement of dbguard's own, bypassing SQLAlchemy's events and dbguard's hooks."""
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.execute(statement)
        rows = cursor.fetchall() if cursor.description else ()
    return [list(row.values() if isinstance(row, dict) else row) for row in rows]


class Database:
    has_sessions = False
    """Whether the database is a server whose sessions dbguard can list."""
    errors: ClassVar[dict[Any, Kind]] = {}
    """Kinds by error code, since exception classes vary with the driver and with SQLAlchemy."""
    nap = ""
    """A statement that sleeps for `{}` seconds, and returns its session's id in column one."""
    may_not_end = ""
    """What to tell an operator when the server forbids `end_session`."""
    stops_from_side = False
    """Whether `kill` stops statements. A stopped one may then return as if it had finished."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock

    @staticmethod
    def code_of(error: BaseException) -> object:
        """The error's code, or None unless it comes from a driver for this database."""

    def ping(self, connection: Any, dialect: Any) -> Ping | None:
        """Send a trivial statement. Where it can, that also reads some facts about the server."""
        ask(connection, str(sa.select(sa.literal_column("1", sa.Integer)).compile(dialect=dialect)))
        return None

    def said_no(self, error: BaseException) -> bool:
        """Whether `error` is the server's own answer, such as that a right is missing."""
        return (code := self.code_of(error)) is not None and code not in self.errors

    def sessions(self, side: Side) -> Sessions:
        raise NotImplementedError

    def kill(self, session: int, text: str, side: Side) -> bool:
        """Stop the statement `text` in `session`, and never a later one. True if it was found."""
        raise NotImplementedError

    def end_session(self, blocker: Blocker, side: Side) -> bool:
        """End the blocker's session and roll it back, if it is still in the same transaction."""
        raise NotImplementedError

    def spoils(self, statement: Statement) -> bool:
        """Whether stopping `statement` has also lost the earlier work of its transaction."""
        return False

    def run(self, statement: Statement) -> None:
        """Run a statement, with whatever this database needs if it has a deadline."""
        statement.run()
