"""Which driver errors mean overload or outage. Everything else is the app's own business.

Drivers disagree on exception classes, and SQLAlchemy's wrapping changes between versions, so
errors are told apart by code. Their text can hold parameters or addresses and is never kept.
"""

import re

from sqlalchemy import exc

from dbguard._core.errors import Reason

_POSTGRESQL: dict[str, Reason] = {
    "57014": "deadline",  # statement timeout, or cancelled
    "55P03": "deadline",  # lock timeout
    "25P04": "deadline",  # transaction timeout
    "53300": "unreachable",  # too many connections
    "57P01": "unreachable",  # shutting down
    "57P02": "unreachable",  # crashed
    "57P03": "unreachable",  # starting up
    **dict.fromkeys(("08000", "08001", "08003", "08004", "08006"), "unreachable"),
}
_MYSQL: dict[int, Reason] = {
    1205: "deadline",  # lock wait timeout
    1317: "deadline",  # KILL QUERY
    1969: "deadline",  # MariaDB's max_statement_time
    3024: "deadline",  # MySQL's max_execution_time
    1040: "unreachable",  # too many connections
    1203: "unreachable",  # ... for this user, by the server's setting
    1226: "unreachable",  # ... by the account's
    1053: "unreachable",  # shutting down
    **dict.fromkeys((2002, 2003, 2006, 2013, 2055), "unreachable"),  # no or lost connection
}
_SQLITE: dict[int, Reason] = {
    5: "deadline",  # busy
    6: "deadline",  # locked
    9: "deadline",  # interrupted
    14: "unreachable",  # cannot open the file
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


def no_room(error: BaseException) -> bool:
    """Whether connecting failed because the server, or a pooler, allows no more connections."""
    code, _ = _by_code(error)
    return code in ("53300", 1040, 1203) or bool(_NO_ROOM.search(str(error)))


def classify(error: BaseException, *, connecting: bool) -> tuple[Reason, str] | None:
    """The reason and a safe description, if the driver's `error` means overload or outage."""
    kind = type(error).__name__
    if isinstance(error, exc.TimeoutError):
        return "timeout", "the pool timed out"
    code, reason = _by_code(error)
    if code == "08P01" and connecting and no_room(error):
        return "unreachable", "PgBouncer allows no more clients"
    if code:
        return None if reason is None else (reason, f"{kind} {code}")
    if isinstance(error, TimeoutError):  # asyncpg's, unwrapped
        return ("unreachable" if connecting else "deadline"), kind
    if isinstance(error, ConnectionError) or (connecting and _no_answer(error)):
        return "unreachable", kind
    return None


def _by_code(error: BaseException) -> tuple[object, Reason | None]:
    if type(error).__module__.startswith(("pymysql", "asyncmy")):  # aiomysql raises PyMySQL's.
        number = error.args[0] if error.args else None
        return (number, _MYSQL.get(number)) if isinstance(number, int) else (None, None)
    if code := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
        return code, _POSTGRESQL.get(code)
    if code := getattr(error, "sqlite_errorcode", None):
        return code, _SQLITE.get(code & 0xFF)  # The low byte is the primary code.
    return None, None


def _no_answer(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return True
    operational = any(kind.__name__ == "OperationalError" for kind in type(error).__mro__)
    return operational and not _REJECTED.search(str(error))
