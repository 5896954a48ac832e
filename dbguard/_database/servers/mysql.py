"""MySQL and MariaDB."""

import re
from collections import defaultdict
from typing import Any, ClassVar

from dbguard._database.drivers import package_of
from dbguard._database.lag import Mark, Position
from dbguard._database.servers.base import Database, Kind, Side, text_of
from dbguard._monitoring.inside import Session, Sessions
from dbguard._monitoring.snapshot import Blocker

_PACKAGES = ("asyncmy", "cymysql", "mariadb", "mysql", "MySQLdb", "pymysql")
_ENDED = (1094, 1957)
"""The error codes for killing a thread or a statement that no longer exists."""
_CHANGED = re.compile(r"%(?:\([^)]*\))?.|\?|[^ -~]")
"""What a driver or the server's list may change: placeholders, `%%`, and all but plain ASCII."""
_TABLE = re.compile(r"\b(?:TABLES?|UPDATE|INTO|FROM)\s+((?:[\w$.]|`[^`]*`)+)", re.IGNORECASE)
_MIGRATION = re.compile(r"\s*(?:ALTER|CREATE|DROP|LOCK|OPTIMIZE|RENAME|TRUNCATE)\b", re.IGNORECASE)
_TEXT = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|/\*.*?(?:\*/|$)""", re.DOTALL)

# MySQL's `information_schema.PROCESSLIST` fails while any statement holds an emoji. MariaDB's has
# the columns of `SHOW`, and finer times.
_PROCESSES = {
    False: "SHOW FULL PROCESSLIST",
    True: "SELECT ID, USER, HOST, DB, COMMAND, TIME_MS / 1000, STATE, LEFT(INFO, 4000), QUERY_ID "
    "FROM information_schema.PROCESSLIST",
}
# A transaction's start is given in the system's time zone, whatever the session's is.
_TRANSACTIONS = """
SELECT trx_mysql_thread_id,
  TIMESTAMPDIFF(SECOND, trx_started, CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', 'SYSTEM')),
  trx_state = 'LOCK WAIT', CONCAT(trx_id, ' ', trx_started), trx_rows_modified
FROM information_schema.INNODB_TRX"""
# Each of these gives pairs of a session that waits and one that it waits for.
_ROW_WAITS = {
    False: """
SELECT waiter.PROCESSLIST_ID, holder.PROCESSLIST_ID FROM performance_schema.data_lock_waits
JOIN performance_schema.threads AS waiter ON waiter.THREAD_ID = REQUESTING_THREAD_ID
JOIN performance_schema.threads AS holder ON holder.THREAD_ID = BLOCKING_THREAD_ID""",
    True: """
SELECT waiter.trx_mysql_thread_id, holder.trx_mysql_thread_id
FROM information_schema.INNODB_LOCK_WAITS
JOIN information_schema.INNODB_TRX AS waiter ON waiter.trx_id = requesting_trx_id
JOIN information_schema.INNODB_TRX AS holder ON holder.trx_id = blocking_trx_id""",
}
_TABLE_WAITS = """
SELECT waiter.PROCESSLIST_ID, holder.PROCESSLIST_ID FROM performance_schema.metadata_locks AS wanted
JOIN performance_schema.metadata_locks AS held
  ON (held.OBJECT_TYPE, held.OBJECT_SCHEMA, held.OBJECT_NAME)
  <=> (wanted.OBJECT_TYPE, wanted.OBJECT_SCHEMA, wanted.OBJECT_NAME)
JOIN performance_schema.threads AS waiter ON waiter.THREAD_ID = wanted.OWNER_THREAD_ID
JOIN performance_schema.threads AS holder ON holder.THREAD_ID = held.OWNER_THREAD_ID
WHERE wanted.LOCK_STATUS = 'PENDING' AND held.LOCK_STATUS = 'GRANTED' AND NOT (
  wanted.LOCK_TYPE IN ('SHARED_READ', 'SHARED_WRITE', 'INTENTION_EXCLUSIVE')
  AND held.LOCK_TYPE IN ('SHARED_READ', 'SHARED_WRITE', 'INTENTION_EXCLUSIVE'))"""
_WRITTEN = {
    False: "SELECT @@gtid_executed WHERE @@gtid_mode = 'ON'",
    True: "SELECT @@gtid_binlog_pos FROM DUAL WHERE @@log_bin",
}
_REPLAYED = {
    False: _WRITTEN[False],
    True: "SELECT IF(@@gtid_slave_pos = '', @@gtid_binlog_pos, @@gtid_slave_pos)",
}
_GRANT = "Grant PROCESS to see transactions, and what other users are running."
_LOCK_TABLES = (
    "Grant SELECT on performance_schema, and switch on its instrument wait/lock/metadata/sql/mdl, "
    "to see who holds the lock."
)


class MySQL(Database):
    has_sessions = stops_from_side = True
    errors: ClassVar[dict[Any, Kind]] = {
        1317: "deadline",  # KILL QUERY
        1969: "deadline",  # MariaDB's max_statement_time
        3024: "deadline",  # MySQL's max_execution_time
        1205: "lock",
        1040: "no room",
        1203: "no room",  # for this user, by the server's setting
        1226: "unreachable",  # a limit of the account's, which may be that on connections
        1053: "unreachable",  # shutting down
        **dict.fromkeys((2002, 2003, 2006, 2013, 2055), "unreachable"),  # no or lost connection
    }
    read_only_errors = (1290, 1836)
    own_session = "SELECT CONNECTION_ID()"
    own_identity = (
        "SELECT CONCAT_WS(':', @@hostname, @@port, @@server_id), CURRENT_USER(), "
        "CONCAT(@@read_only, @@innodb_read_only) NOT REGEXP '^(0|OFF)+$', @@max_connections"
    )
    nap = "SELECT CONNECTION_ID(), SLEEP({})"
    may_not_end = (
        "The app's user may not end that session. Grant it CONNECTION_ADMIN (CONNECTION ADMIN on "
        "MariaDB), or run KILL as an administrator."
    )
    position_needs = "MySQL needs gtid_mode = ON on both servers, and MariaDB a binary log."

    @staticmethod
    def code_of(error: BaseException) -> object:
        if package_of(error) not in _PACKAGES:
            return None
        if "MySQL Connection not available" in str(error):  # Connector/Python gives it no code.
            return 2006
        codes = (getattr(error, "errno", None), *error.args[:1])
        return next((code for code in codes if isinstance(code, int) and code > 0), None)

    def sessions(self, side: Side) -> Sessions:
        mariadb, number = side.dialect.is_mariadb, side.ask(self.own_session)[0][0]
        rows = {row[0]: row for row in side.ask(_PROCESSES[mariadb])}
        visible = self.if_allowed(side.ask, _TRANSACTIONS)
        transactions = {row[0]: row for row in visible or ()}
        found = {x: _session(rows[number][1], row, transactions.get(x)) for x, row in rows.items()}
        holders = defaultdict[int, list[int | None]](list)
        if waiting := {x: session for x, session in found.items() if session.blocked_by}:
            for statement in (_ROW_WAITS[mariadb], _TABLE_WAITS):
                for waiter, holder in self.if_allowed(side.ask, statement) or ():
                    holders[waiter] += [holder] * (holder not in (waiter, *holders[waiter]))
        for waiter, session in waiting.items():
            session.blocked_by = holders[waiter] or [None]
        unnamed = not all(holders[waiter] for waiter in waiting)
        hidden = " ".join([_GRANT] * (visible is None) + [_LOCK_TABLES] * unnamed)
        return Sessions(found.pop(number), [*found.values()], hidden)

    def mark(self, side: Side, now: float) -> Mark:
        position = _position(side.ask(_WRITTEN[side.dialect.is_mariadb])[0][0])
        return Mark(now, position, position, position, now)

    def replayed(self, side: Side) -> Position:
        return _position(side.ask(_REPLAYED[side.dialect.is_mariadb])[0][0])

    def kill(self, session: int, text: str, side: Side) -> bool:
        """Stop the statement, after checking that it is the right one.

        Through a proxy, a connection's id may be that of another session on the server. So this
        checks that the server knows `side` by its id, and that `session` is running `text`.
        """
        mariadb, excerpt = side.dialect.is_mariadb, max(_CHANGED.split(text[:250]), key=len)
        if side.ask(self.own_session) != [[side.session]]:
            return False
        for row in side.ask(_PROCESSES[mariadb] + f" WHERE ID = {session:d}" * mariadb):
            if row[0] == session and row[7] and excerpt.strip(" ;") in text_of(row[7]):
                # Only MariaDB can kill a statement by its own id.
                return self._killed(f"QUERY ID {row[8]}" if mariadb else f"QUERY {session}", side)
        return False

    def end_session(self, blocker: Blocker, side: Side) -> bool:
        open_ = [(row[0], text_of(row[3])) for row in side.ask(_TRANSACTIONS)]
        same = (blocker.session, blocker.transaction) in open_
        return same and self._killed(f"CONNECTION {blocker.session:d}", side)

    def _killed(self, what: str, side: Side) -> bool:
        try:
            side.ask(f"KILL {what}")
        except Exception as error:
            if self.code_of(error) not in _ENDED:
                raise
            return False
        return True


def _position(gtids: Any) -> Position:
    """Read MariaDB's `domain-server-count`, or MySQL's `source:first-last:tag:first-last`."""
    position = {}
    for each in text_of(gtids).replace(",", " ").split():
        source, *ranges = each.split(":")
        if not ranges:
            position[each.split("-")[0]] = int(each.split("-")[2])
        for part in ranges:
            if part[0].isdigit():  # Each range is a stream, so that a gap is never taken as filled.
                first, last = part.split("-")[0], part.split("-")[-1]
                position[f"{source}:{first}"] = int(last) - int(first) + 1
            else:
                source += f":{part}"
    return position


def _session(own_user: Any, row: list[Any], of_transaction: list[Any] | None) -> Session:
    user, _, _, command, _, state, text = map(text_of, row[1:8])
    _, age, waits_for_row, transaction, changed = of_transaction or [None] * 5
    seconds, busy = float(row[5] or 0), command in ("Query", "Execute", "Killed") or bool(text)
    waits_for_table = state.startswith("Waiting for") and state.endswith("lock")
    bare = _TEXT.sub(" ", text[:4000]) if waits_for_row or waits_for_table else ""
    return Session(
        int(row[0]),
        row[1] == own_user,
        user,
        "",
        "active" if busy else "idle" if age is None else "idle in transaction",
        None if age is None else max(float(age - 1), seconds),  # Its start is in whole seconds.
        text[:4000] or None,
        busy,
        seconds * busy,
        [None] * bool(waits_for_row or waits_for_table),
        table=table[1].replace("`", "") if (table := _TABLE.search(bare)) else None,
        wants_table=bool(waits_for_table and _MIGRATION.match(bare)),
        transaction=text_of(transaction) or None,
        wrote=bool(changed),
    )
