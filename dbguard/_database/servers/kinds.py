"""What differs between databases, and which driver errors mean overload or outage."""

import re

from sqlalchemy import exc

from dbguard._core.errors import Overloaded
from dbguard._database.servers.base import Database, Kind
from dbguard._database.servers.mysql import MySQL
from dbguard._database.servers.postgresql import PostgreSQL
from dbguard._database.servers.sqlite import SQLite

BY_DIALECT: dict[str, type[Database]] = {
    "mariadb": MySQL,
    "mysql": MySQL,
    "postgresql": PostgreSQL,
    "sqlite": SQLite,
}
# libpq gives no code when connecting fails. These mean that the server answered and said no.
_REJECTED = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|does not exist|permission denied"
    "|not permitted to log in|unrecognized configuration"
)
_NO_ROOM = re.compile(
    "too many (clients|connections)|connection slots are reserved|no more connections allowed"
    "|max_user_connections",
    re.IGNORECASE,
)
_NO_WAIT = re.compile(r"\b(?:NOWAIT|WAIT\s+0)\b(?!\.)", re.IGNORECASE)
"""A statement that asks not to wait expects lock errors, so they are no sign of overload."""


def classify(
    error: BaseException, *, connecting: bool = False, statement: str = ""
) -> tuple[Kind, str] | None:
    """The kind of overload or outage that `error` shows, and a description. None if neither.

    The description leaves out the error's text, which can hold parameters.
    """
    name = type(error).__name__
    if isinstance(error, Overloaded):
        return None
    if isinstance(error, exc.TimeoutError):
        return "timeout", "the pool timed out"
    if connecting and _NO_ROOM.search(str(error)):
        return "no room", f"{name}, too many connections"
    for database in BY_DIALECT.values():  # Other dialects use these drivers too.
        if code := database.code_of(error):
            kind = database.errors.get(code)
            if kind is None or (kind == "lock" and _NO_WAIT.search(statement)):
                return None
            return kind, f"{name} {code}"
    if isinstance(error, TimeoutError):  # asyncpg raises this without wrapping it.
        return ("unreachable" if connecting else "deadline"), name
    if isinstance(error, ConnectionError) or (connecting and _no_answer(error)):
        return "unreachable", name
    return None


def refuses_writes(error: BaseException) -> bool:
    return any(each.code_of(error) in each.read_only_errors for each in BY_DIALECT.values())


def _no_answer(error: BaseException) -> bool:
    if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
        return True
    if "TargetServerAttributeNotMatched" in (type(x).__name__ for x in (error, error.__cause__)):
        return True
    operational = any(kind.__name__ == "OperationalError" for kind in type(error).__mro__)
    return operational and not _REJECTED.search(str(error))
