"""PostgreSQL, directly or behind a pooler."""

import contextlib
import re
import weakref
from typing import Any, ClassVar

from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext
from dbguard._core.shape import Shape
from dbguard._database.drivers import package_of
from dbguard._database.lag import Mark, Position
from dbguard._database.servers.base import Database, Kind, Side, autocommits
from dbguard._monitoring.inside import Session, Sessions
from dbguard._monitoring.snapshot import Blocker

_SAVEPOINT = "SAVEPOINT dbguard_deadline"
# Only `pg_locks` shows other roles' waits. A wait for a row gets its table from the tuple lock.
# Its `waitstart` is read by way of JSON, since that column is missing before PostgreSQL 14.
# A session that has prepared a statement is still "active" while it waits for the client to run it.
_SESSIONS = """
SELECT pid, usesysid, usename::text, application_name,
  CASE WHEN (state, wait_event) = ('active', 'ClientRead') THEN 'idle in transaction'
    ELSE state END,
  extract(epoch FROM now() - xact_start)::float8, left(query, 4000),
  backend_xmin IS NOT NULL, extract(epoch FROM now() - least(query_start, since))::float8,
  CASE WHEN waits THEN array_to_string(pg_blocking_pids(pid), ' ') END,
  CASE WHEN waits AND datname = current_database() THEN relation::regclass::text END,
  transaction, backend_xid IS NOT NULL, whole, wait_event, pg_is_in_recovery(),
  pid = pg_backend_pid()
FROM pg_stat_activity LEFT JOIN (
  SELECT pid, bool_or(NOT granted) AS waits, max(relation) AS relation,
    max(virtualtransaction) AS transaction,
    min(CASE WHEN NOT granted THEN to_json(l) ->> 'waitstart' END)::timestamptz AS since,
    bool_or(locktype = 'relation' AND mode !~ '^(Row|AccessShare|ShareUpdate)') AS whole
  FROM pg_locks AS l WHERE NOT granted OR locktype IN ('tuple', 'virtualxid', 'advisory')
  GROUP BY pid
) AS locks USING (pid)
WHERE datid IS NOT NULL AND backend_type IS DISTINCT FROM 'parallel worker'"""
# A commit that does not wait for the disk is flushed, and so sent, within three of those delays.
_WRITTEN = """
SELECT system_identifier::text, pg_current_wal_insert_lsn() - '0/0',
  pg_current_wal_flush_lsn() - '0/0',
  3 * extract(epoch FROM current_setting('wal_writer_delay')::interval)::float8
FROM pg_control_system()"""
_REPLAYED = """
SELECT system_identifier::text, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
  ELSE pg_current_wal_insert_lsn() END - '0/0'
FROM pg_control_system()"""
_PAGE = 8192
"""Bytes in a page of the log. A flush that ends with a page may end in the middle of a record."""
_GRANT = "Grant pg_read_all_stats to see what other roles are running."
_TRACK = "Set track_activities = on to see what sessions are running, and for how long."


class PostgreSQL(Database):
    has_sessions = True
    errors: ClassVar[dict[Any, Kind]] = {
        "57014": "deadline",  # statement timeout, or cancelled
        "25P04": "deadline",  # transaction timeout
        "recovery": "deadline",  # a standby stopped the statement
        "55P03": "lock",
        "53300": "no room",
        "57P01": "unreachable",  # shutting down
        "57P02": "unreachable",  # crashed
        "57P03": "unreachable",  # starting up
        "pooler": "unreachable",  # the pooler cannot reach the server
        **dict.fromkeys(("08000", "08001", "08003", "08004", "08006"), "unreachable"),
    }
    read_only_errors = ("25006",)
    own_session = "SELECT pg_backend_pid()"
    own_identity = (
        "SELECT extract(epoch FROM pg_postmaster_start_time())::text, session_user::text, "
        "pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool, "
        "current_setting('max_connections')"
    )
    nap = "SELECT pg_backend_pid(), pg_sleep({})::text"
    may_not_end = (
        "The app's role may not end that session. Grant it pg_signal_backend, or call "
        "pg_terminate_backend as a superuser."
    )
    position_needs = (
        "The primary must be no standby, and the app's role needs EXECUTE on pg_control_system, "
        "pg_current_wal_insert_lsn, pg_current_wal_flush_lsn and pg_last_wal_replay_lsn."
    )

    @staticmethod
    def code_of(error: BaseException) -> object:
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        if package_of(error) == "pg8000" and error.args and isinstance(error.args[0], dict):
            code = error.args[0].get("C")
        # Recovery conflicts and pooler failures share their codes with the app's own errors.
        if code in ("40001", "40P01") and "conflict with recovery" in str(error):
            return "recovery"
        if code == "08P01" and any(words in str(error) for words in _OF_POOLER):
            return "pooler"
        return code

    def sessions(self, side: Side) -> Sessions:
        rows = side.ask(_SESSIONS)
        (own,) = (row for row in rows if row[-1])
        others = [_session(own[1], *row) for row in rows if row is not own]
        states = {session.state for session in others if session.user}
        hidden = [_GRANT] * (None in states) + [_TRACK] * ("disabled" in states)
        return Sessions(_session(own[1], *own), others, " ".join(hidden), standby=own[-2])

    def mark(self, side: Side, now: float) -> Mark:
        ((system, written, sent, delay),) = side.ask(_WRITTEN)
        whole = sent if sent % _PAGE else sent - 8 * _PAGE
        at = ({system: int(each)} for each in (written, sent, whole))
        return Mark(now, next(at), next(at), next(at), now - delay)

    def replayed(self, side: Side) -> Position:
        return {system: int(position) for system, position in side.ask(_REPLAYED)}

    def end_session(self, blocker: Blocker, side: Side) -> bool:
        if not re.fullmatch(r"\d+/\d+", blocker.transaction or ""):
            return False
        same = f"pid = {blocker.session:d} AND virtualtransaction = '{blocker.transaction}'"
        found = f"SELECT pid FROM pg_locks WHERE {same} LIMIT 1"
        return side.ask(f"SELECT pg_terminate_backend(pid) FROM ({found}) AS found") == [[True]]

    def shield(self, permit: Permit, context: Any, load: RequestContext | None) -> None:
        """A stopped statement fails its whole transaction, unless it is under a savepoint.

        One savepoint serves all of a load's reads, and often nothing follows them.
        """
        connection = context.root_connection
        transaction, earlier = connection.get_transaction(), permit.savepoint
        if earlier is not None and earlier[0]() is transaction:
            if load is not None and earlier[1]() is load:
                return
            _send(permit, context, f"RELEASE {_SAVEPOINT}")
        permit.savepoint = None
        if (
            load
            and transaction
            and not autocommits(context.dialect, connection.connection.dbapi_connection)
        ):
            _send(permit, context, _SAVEPOINT)
            permit.savepoint, permit.wary = (weakref.ref(transaction), weakref.ref(load)), True

    def undo(self, permit: Permit, context: Any, shape: Shape) -> bool:
        if permit.savepoint is not None:
            _send(permit, context, f"ROLLBACK TO {_SAVEPOINT}")
            _send(permit, context, f"RELEASE {_SAVEPOINT}")
        return True


_OF_POOLER = (
    "server login has been failing",
    "cannot connect to server",
    "server conn crashed",
    "no working server",
    "_timeout",
)
"""Words by which a pooler's error says that it has no working server."""


def _send(permit: Permit, context: Any, statement: str) -> None:
    permit.ending = True
    try:
        connection = context.root_connection.connection.dbapi_connection
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.execute(statement)
    finally:
        permit.ending = False


def _session(own_role: int, *row: Any) -> Session:
    pid, role, user, application, state, age, text, has_snapshot, ran, blockers, table = row[:11]
    transaction, wrote, wants_table, wait_event = row[11:15]
    own = role == own_role
    if state is None:  # After `SET ROLE`, the state of even the role's own sessions is hidden.
        busy = own or has_snapshot
    else:
        busy = wait_event != "ClientRead" if state == "disabled" else not state.startswith("idle")
    return Session(
        pid,
        bool(own),
        user or "",
        application or "",
        state,
        age,
        text if state else None,
        bool(busy or blockers),
        (ran or 0.0) * bool(busy),
        [int(each) or None for each in (blockers or "").split()],
        table=table,
        wants_table=bool(wants_table),
        transaction=transaction,
        wrote=bool(wrote),
    )
