"""Has the server stop a statement that runs too long.

Cancelling a task does not do that: most drivers leave the statement running, and so does any
driver once a `BaseHTTPMiddleware` is in the way.
"""

import contextlib
import functools
import math
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy.engine import Engine

from dbguard._adapters.sqlalchemy.failures import classify
from dbguard._admission.lane import Permit
from dbguard._core.context import RequestContext
from dbguard._monitoring.fingerprints import top_select_end
from dbguard._monitoring.statements import Shape

LOOK_EVERY = 200_000
"""Steps of SQLite's machine, a few milliseconds' worth. Each look needs the interpreter's lock."""

_DUE = "dbguard.due"
_OWN_LIMIT = "dbguard.max_execution_time"
_HANDLER = "dbguard.progress_handler"
_HINTS = re.compile(r"\s*/\*\+")

# `SET LOCAL` could not compare with the server's own value in the same round trip.
_TIGHTEN = (
    "SELECT set_config('dbguard.timeout', own, true), set_config('statement_timeout', "
    "CASE WHEN own::interval BETWEEN '1ms' AND '{0}ms' THEN own ELSE '{0}' END, true) "
    "FROM current_setting('statement_timeout') AS own"
)
_RESTORE = "SELECT set_config('statement_timeout', current_setting('dbguard.timeout'), true)"
_SAVEPOINT = "SAVEPOINT dbguard_deadline"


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
        with contextlib.closing(self.connection.cursor()) as cursor:
            cursor.execute(statement)
            (row,) = cursor.fetchall()
        return list(row.values() if isinstance(row, dict) else row)


def enforcer(engine: Engine, clock: Callable[[], float]) -> Callable[[Statement], None]:
    """What runs a statement of this engine under its deadline."""
    match engine.dialect.name:
        case "postgresql":
            return _on_postgresql
        case "mysql" | "mariadb":
            return _on_mysql
        case "sqlite":
            return partial(_on_sqlite, clock)
    return lambda statement: statement.run(statement.text)


def _on_postgresql(statement: Statement) -> None:
    """The setting is local to a transaction, so neither a pool nor PgBouncer can pass it on."""
    permit, request = statement.permit, statement.request
    transaction = statement.context.root_connection.get_transaction()
    if permit is not None and permit.bounded is not None:
        set_in, set_for, borrowed = permit.bounded
        if set_in() is transaction:
            if request is not None and set_for() is request and statement.shape.query:
                return _borrowing(statement) if borrowed else statement.run(statement.text)
            if borrowed:
                permit.bounded = None
                statement.send(_RESTORE, f"RELEASE {_SAVEPOINT}")
        permit.bounded = None
    # Any query takes the transaction's snapshot, which `SET TRANSACTION` and `LOCK` must precede.
    if request is None or not statement.shape.query:
        return statement.run(statement.text)
    tighten = _TIGHTEN.format(statement.milliseconds)
    if _between_transactions(statement):
        return _in_own_transaction(statement, tighten)
    borrowed = request.caller is not None or (permit is not None and permit.owner != request.owner)
    statement.send(*[_SAVEPOINT] * borrowed, tighten)
    if permit is not None and transaction is not None:
        permit.bounded = (weakref.ref(transaction), weakref.ref(request), borrowed)
    return _borrowing(statement) if borrowed else statement.run(statement.text)


def _borrowing(statement: Statement) -> None:
    """In another's transaction, which must outlive a stopped statement and keep no deadline.

    The savepoint stays open over a run of `SELECT`s, since often nothing follows them.
    """
    permit = statement.permit
    try:
        statement.run(statement.text)
    except Exception as error:
        if permit is not None:
            permit.bounded = None
        reason, _ = classify(error, connecting=False) or ("", "")
        undo = f"ROLLBACK TO {_SAVEPOINT}" if reason == "deadline" else _RESTORE
        with contextlib.suppress(Exception):  # The transaction has failed, as it would have.
            statement.send(undo, f"RELEASE {_SAVEPOINT}")
        raise
    if permit is None or permit.bounded is None or not statement.shape.select:
        if permit is not None:
            permit.bounded = None
        statement.send(_RESTORE, f"RELEASE {_SAVEPOINT}")


def _between_transactions(statement: Statement) -> bool:
    """Under AUTOCOMMIT, with no `BEGIN` of the app's own."""
    connection = statement.connection
    driver = connection.driver_connection
    with contextlib.suppress(NotImplementedError, AttributeError):  # A driver that cannot tell.
        if statement.context.dialect.detect_autocommit_setting(connection.dbapi_connection):
            if hasattr(driver, "is_in_transaction"):
                return not driver.is_in_transaction()
            return not driver.info.transaction_status
    return False


def _in_own_transaction(statement: Statement, tighten: str) -> None:
    if statement.many:  # Each of its rows may be meant to commit alone.
        return statement.run(statement.text)
    try:
        statement.send("BEGIN", tighten)
        statement.run(statement.text)
    except Exception:
        with contextlib.suppress(Exception):
            statement.send("ROLLBACK")
        raise
    return statement.send("COMMIT")


def _on_mysql(statement: Statement) -> None:
    text, shape = statement.text, statement.shape
    # A prefix would defeat the drivers' batching of an INSERT.
    batched = statement.many and shape.verb in ("INSERT", "REPLACE")
    if statement.request is None or not shape.query or batched:
        return statement.run(text)
    if statement.context.dialect.is_mariadb:
        seconds, own = statement.milliseconds / 1000, "@@max_statement_time"
        limit = f"IF({own} > 0 AND {own} < {seconds}, {own}, {seconds})"
        return statement.run(f"SET STATEMENT max_statement_time = {limit} FOR {text}")
    info = statement.connection.info
    if _OWN_LIMIT not in info:
        (info[_OWN_LIMIT],) = statement.ask("SELECT @@max_execution_time")
    if shape.writes or 0 < info[_OWN_LIMIT] <= statement.milliseconds:
        return statement.run(text)
    return statement.run(hinted(text, statement.milliseconds))


@functools.lru_cache(100)
def hinted(text: str, milliseconds: int) -> str:
    """MySQL reads only the first hint comment after the outermost `SELECT`."""
    end = top_select_end(text)
    if end is None or "MAX_EXECUTION_TIME" in text.upper():
        return text
    hint = f"MAX_EXECUTION_TIME({milliseconds})"
    if hints := _HINTS.match(text, end):
        return f"{text[: hints.end()]} {hint}{text[hints.end() :]}"
    return f"{text[:end]} /*+ {hint} */{text[end:]}"


def _on_sqlite(clock: Callable[[], float], statement: Statement) -> None:
    """SQLite also works while rows are fetched, so the deadline stands until the next statement."""
    connection, permit = statement.connection, statement.permit
    record, kept = connection._connection_record, connection.info
    armed = statement.request is not None and statement.shape.query and record is not None
    if permit is not None:
        permit.bounded = armed or None
    if not armed:
        if _DUE in kept:
            kept[_DUE] = math.inf
        return statement.run(statement.text)
    if _HANDLER not in kept:

        def install(driver: Any) -> Any:
            return driver.set_progress_handler(
                lambda: clock() > kept.get(_DUE, math.inf), LOOK_EVERY
            )

        if statement.context.dialect.is_async:
            connection.dbapi_connection.run_async(install)
        else:
            install(connection.driver_connection)
        kept[_HANDLER] = True
    if _DUE not in kept:
        # Runs at this checkin alone, where a listener would cost something at every one.
        record.finalize_callback.append(lambda _: kept.pop(_DUE, None))
    kept[_DUE] = clock() + statement.seconds
    return statement.run(statement.text)
