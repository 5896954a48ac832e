"""What dbguard asks of a kind of database, and what it does on one that it does not know."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext
from dbguard._core.shape import Shape
from dbguard._database.lag import Mark, Position
from dbguard._monitoring.inside import Sessions
from dbguard._monitoring.snapshot import Blocker

Ask = Callable[[str], list[list[Any]]]
Kind = Literal["timeout", "deadline", "lock", "unreachable", "no room"]
"""What a driver's error can say about overload."""


class Identity(NamedTuple):
    """Which server a connection leads to, and as whom."""

    server: str
    role: str
    read_only: bool
    max_connections: int


class Side(Protocol):
    """A connection outside the pool, from which to see and stop other connections' statements."""

    dialect: Any

    @property
    def session(self) -> int | None: ...

    def ask(self, statement: str) -> list[list[Any]]: ...


def ask(connection: Any, statement: str) -> list[list[Any]]:
    """Run a statement of dbguard's own on a DBAPI connection, in a transaction of its own."""
    try:
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.execute(statement)
            rows = cursor.fetchall() if cursor.description else ()
    except Exception:
        connection.rollback()
        raise
    connection.rollback()
    return [list(row.values() if isinstance(row, dict) else row) for row in rows]


def autocommits(dialect: Any, connection: Any) -> bool:
    with contextlib.suppress(NotImplementedError):
        return bool(dialect.detect_autocommit_setting(connection))
    return False


def text_of(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes | bytearray) else value or ""


class Database:
    has_sessions = False
    """Whether the database is a server whose sessions dbguard can list."""
    errors: ClassVar[dict[Any, Kind]] = {}
    """Kinds by error code, since exception classes vary with the driver and with SQLAlchemy."""
    read_only_errors: tuple[object, ...] = ()
    """The codes with which a read-only server refuses a write."""
    nap = ""
    """A statement that sleeps for `{}` seconds, and returns its session's id in column one."""
    may_not_end = ""
    """What to tell an operator when the server forbids `end_session`."""
    position_needs = ""
    """What to tell an operator when `mark` or `replayed` fails."""
    stops_from_side = False
    """Whether `kill` stops statements. A stopped one may then return as if it had finished."""
    works_in_fetches = False
    """Whether the rows of any result are worked out only as they are fetched."""
    own_session = ""
    """A trivial statement that returns its session's id."""
    own_identity = ""
    """A statement that returns the fields of an `Identity`."""

    @staticmethod
    def code_of(error: BaseException) -> object:
        """The error's code, or None unless it comes from a driver for this database."""

    def session(self, ask: Ask) -> int | None:
        return int(rows[0][0]) if (rows := self.if_allowed(ask, self.own_session)) else None

    def identity(self, ask: Ask) -> Identity | None:
        for server, role, read_only, most in self.if_allowed(ask, self.own_identity) or ():
            return Identity(text_of(server), text_of(role), bool(read_only), int(most))
        return None

    def said_no(self, error: BaseException) -> bool:
        """Whether `error` is the server's own answer, such as that a right is missing."""
        return (code := self.code_of(error)) is not None and code not in self.errors

    def sessions(self, side: Side) -> Sessions:
        raise NotImplementedError

    def mark(self, side: Side, now: float) -> Mark:
        """Read how much a primary has written."""
        raise NotImplementedError

    def replayed(self, side: Side) -> Position:
        """Read how much of that a replica has replayed. A primary has replayed all of its own."""
        raise NotImplementedError

    def kill(self, session: int, text: str, side: Side) -> bool:
        """Stop the statement `text` in `session`, and never a later one. True if it was found."""
        raise NotImplementedError

    def end_session(self, blocker: Blocker, side: Side) -> bool:
        """End the blocker's session and roll it back, if it is still in the same transaction."""
        raise NotImplementedError

    def shield(self, permit: Permit, context: Any, load: RequestContext | None) -> None:
        """Prepare to `undo` the next statements of `load`. With None, keep what they have done."""

    def undo(self, permit: Permit, context: Any, shape: Shape) -> bool:
        """Undo a stopped statement alone. False if the rest of its transaction is lost too."""
        return True

    def if_allowed(self, ask: Ask, statement: str) -> list[list[Any]] | None:
        try:
            return ask(statement)
        except Exception as error:
            if not self.said_no(error):
                raise
            return None
