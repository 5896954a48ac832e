"""What dbguard asks of a kind of database, and what it does on one that it does not know."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import sqlalchemy as sa

from dbguard._admission.lane import Permit
from dbguard._core.context import RequestContext
from dbguard._core.shape import Shape

Kind = Literal["timeout", "deadline", "lock", "unreachable", "no room"]
"""What a driver's error can say about overload."""


class Ping(NamedTuple):
    max_connections: int | None = None
    pooled: bool = False


@dataclass(slots=True)
class Statement:
    """One that is about to run."""

    text: str
    shape: Shape
    run: Callable[[str], None]
    many: bool
    context: Any
    permit: Permit | None
    request: RequestContext | None
    """None if it has no deadline."""
    seconds: float = math.inf

    @property
    def connection(self) -> Any:
        return self.context.root_connection.connection

    @property
    def milliseconds(self) -> int:
        return min(math.ceil(self.seconds * 1000), 2**31 - 1)

    def send(self, *statements: str) -> None:
        """Run statements of dbguard's own. SQLAlchemy treats their errors as this one's."""
        with contextlib.closing(self.connection.cursor()) as cursor:
            for statement in statements:
                cursor.execute(statement)

    def ask(self, statement: str) -> list[Any]:
        return first_row(self.connection, statement)


@dataclass(frozen=True, slots=True)
class Target:
    """A statement that is to be stopped."""

    driver: Any
    """The driver's own connection on which it runs."""
    excerpt: str
    """A part of its text that the server sees unchanged."""


class Side(Protocol):
    """A connection that is used only to stop the statements of others."""

    dialect: Any

    @property
    def driver(self) -> Any: ...

    def ask(self, statement: str) -> list[Any]:
        """Its first row, or nothing."""


def first_row(connection: Any, statement: str) -> list[Any]:
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.execute(statement)
        row = next(iter(cursor.fetchall()), ()) if cursor.description else ()
    return list(row.values() if isinstance(row, dict) else row)


class Database:
    stops_remotely = True
    """`stop` needs its `side`, and the connection is fit for use afterwards."""
    errors: ClassVar[dict[Any, Kind]] = {}
    """By code. Drivers disagree on classes, and SQLAlchemy's wrapping changes between versions."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock

    @staticmethod
    def code_of(error: BaseException) -> object:
        """None unless `error` comes from a driver for this database."""

    def ping(self, statement: Statement) -> Ping:
        """Send something trivial ahead of `statement`. It may as well be something useful."""
        one = sa.select(sa.literal_column("1", sa.Integer))
        statement.ask(str(one.compile(dialect=statement.context.dialect)))
        return Ping()

    def said_no(self, error: BaseException) -> bool:
        """Whether `error` is the server's own answer, such as that a right is missing."""
        return (code := self.code_of(error)) is not None and code not in self.errors

    def can_stop(self, driver: Any) -> bool:
        return False

    def stop(self, target: Target, side: Side) -> bool:
        """Whether it was found running. Once this returns, no later statement can be hit.

        Through a proxy, a connection's id is not the server's and may be that of another. So the
        id of `side` is checked first, and the text of the statement too.
        """
        return False

    def run(self, statement: Statement) -> None:
        """Run it, and have the server stop it at its deadline.

        Cancelling a task does not do that: most drivers leave the statement running, and so does
        any driver once a `BaseHTTPMiddleware` is in the way.
        """
        statement.run(statement.text)
