"""PostgreSQL, directly or behind PgBouncer."""

import contextlib
import weakref
from typing import Any, ClassVar

from dbguard._adapters.databases.base import Database, Kind, Ping, Side, Statement, Target

# `SET LOCAL` could not compare with the server's own value in the same round trip.
_TIGHTEN = (
    "SELECT set_config('dbguard.timeout', own, true), set_config('statement_timeout', "
    "CASE WHEN own::interval BETWEEN '1ms' AND '{0}ms' THEN own ELSE '{0}' END, true) "
    "FROM current_setting('statement_timeout') AS own"
)
_RESTORE = "SELECT set_config('statement_timeout', current_setting('dbguard.timeout'), true)"
_SAVEPOINT = "SAVEPOINT dbguard_deadline"


class PostgreSQL(Database):
    errors: ClassVar[dict[Any, Kind]] = {
        "57014": "deadline",  # statement timeout, or cancelled
        "25P04": "deadline",  # transaction timeout
        "55P03": "lock",
        "53300": "no room",
        "57P01": "unreachable",  # shutting down
        "57P02": "unreachable",  # crashed
        "57P03": "unreachable",  # starting up
        **dict.fromkeys(("08000", "08001", "08003", "08004", "08006"), "unreachable"),
    }

    @staticmethod
    def code_of(error: BaseException) -> object:
        return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)

    def ping(self, statement: Statement) -> Ping:
        most, process = statement.ask("SELECT current_setting('max_connections'), pg_backend_pid()")
        announced = _process_id(statement.connection.driver_connection)
        return Ping(int(most), announced not in (None, process))

    def can_stop(self, driver: Any) -> bool:
        return _process_id(driver) is not None

    def stop(self, target: Target, side: Side) -> bool:
        return any(
            side.ask(
                "SELECT pg_cancel_backend(pid) FROM pg_stat_activity "
                f"WHERE pid = {_process_id(target.driver)} AND state = 'active' "
                f"AND pg_backend_pid() = {_process_id(side.driver)} AND strpos(query, "
                f"convert_from(decode('{target.excerpt.encode().hex()}', 'hex'), 'UTF8')) > 0"
            )
        )

    def run(self, statement: Statement) -> None:
        """The setting is local to a transaction, so no pool or pooler can pass it on."""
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
        # A query takes the transaction's snapshot, which `SET TRANSACTION` and `LOCK` must precede.
        if request is None or not statement.shape.query:
            return statement.run(statement.text)
        tighten = _TIGHTEN.format(statement.milliseconds)
        if _between_transactions(statement):
            return _in_own_transaction(statement, tighten)
        borrowed = request.holder is not None or (
            permit is not None and permit.owner != request.owner
        )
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
        kind = PostgreSQL.errors.get(PostgreSQL.code_of(error))
        stopped = kind in ("deadline", "lock") or isinstance(error, TimeoutError)
        undo = f"ROLLBACK TO {_SAVEPOINT}" if stopped else _RESTORE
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


def _process_id(driver: Any) -> int | None:
    """What PostgreSQL called itself on connecting. A pooler makes that number up."""
    if hasattr(driver, "get_server_pid"):
        return int(driver.get_server_pid())
    return getattr(getattr(driver, "info", None), "backend_pid", None)
