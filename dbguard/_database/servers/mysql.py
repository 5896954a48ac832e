"""MySQL and MariaDB."""

import re
from typing import Any, ClassVar

from dbguard._database.drivers import package_of
from dbguard._database.servers.base import Database, Kind, Side, text_of
from dbguard._monitoring.inside import Session, Sessions
from dbguard._monitoring.snapshot import Blocker

_PACKAGES = ("asyncmy", "cymysql", "mariadb", "mysql", "MySQLdb", "pymysql")
_ENDED = (1094, 1957)
"""The error codes for killing a thread or a statement that no longer exists."""
_DENIED = (1142, 1227)
"""The error codes for a missing privilege."""
_CHANGED_BY_DRIVERS = re.compile(r"%(?:\([^)]*\))?.|\?")
"""Placeholders and `%%`, which a driver replaces before the server sees the statement."""
_TABLE = re.compile(r"\b(?:TABLES?|UPDATE|INTO|FROM)\s+((?:[\w$.]|`[^`]*`)+)", re.IGNORECASE)
_TEXT = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|/\*.*?(?:\*/|$)""", re.DOTALL)
_SESSIONS = """
SELECT ID, USER, COMMAND, STATE, {}, LEFT(INFO, 4000), {}, ID = CONNECTION_ID()
FROM information_schema.PROCESSLIST {} WHERE USER NOT IN ('system user', 'event_scheduler')"""
_TRANSACTIONS = "LEFT JOIN information_schema.INNODB_TRX AS own ON own.trx_mysql_thread_id = ID"
_TRANSACTION = "CONCAT(own.trx_id, ' ', own.trx_started)"
_OF_TRANSACTION = f"""TIMESTAMPDIFF(SECOND, own.trx_started, NOW()), own.trx_state = 'LOCK WAIT',
{_TRANSACTION}, own.trx_rows_modified"""
_BLOCKERS = """(
  SELECT GROUP_CONCAT(other.trx_mysql_thread_id) FROM information_schema.INNODB_LOCK_WAITS
  JOIN information_schema.INNODB_TRX AS other ON other.trx_id = blocking_trx_id
  WHERE requesting_trx_id = own.trx_id AND other.trx_mysql_thread_id <> ID)"""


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
    own_session = "SELECT CONNECTION_ID()"
    own_identity = (
        "SELECT CONCAT_WS(':', @@hostname, @@port, @@server_id), CURRENT_USER(), @@read_only, "
        "@@max_connections"
    )
    nap = "SELECT CONNECTION_ID(), SLEEP({})"
    may_not_end = (
        "The app's user may not end that session. Grant it CONNECTION ADMIN, or run KILL as an "
        "administrator."
    )
    _sees_all = True

    @staticmethod
    def code_of(error: BaseException) -> object:
        if package_of(error) not in _PACKAGES:
            return None
        if "MySQL Connection not available" in str(error):  # Connector/Python gives it no code.
            return 2006
        codes = (getattr(error, "errno", None), *error.args[:1])
        return next((code for code in codes if isinstance(code, int) and code > 0), None)

    def sessions(self, side: Side) -> Sessions:
        rows = self._rows(side)
        (own,) = (row for row in rows if row[11])
        others = [_session(own[1], *row[:11]) for row in rows if row is not own]
        waiting = [session for session in others if session.guessed]
        since = max((session.busy_for for session in waiting), default=0) - 2
        holders = [x for x in others if not (x.guessed or x.blocked_by) and (x.age or 0) >= since]
        oldest = max((x for x in holders if x.age is not None), key=_age, default=None)
        for session in waiting:
            session.blocked_by = [oldest.id if oldest else None]
        advice = "Grant PROCESS to see transactions, and what other users are running."
        hidden = advice * (not self._sees_all)
        return Sessions(_session(own[1], *own[:11]), others, hidden)

    def kill(self, session: int, text: str, side: Side) -> bool:
        """Stop the statement, after checking that it is the right one.

        Through a proxy, a connection's id may be that of another session on the server. So this
        checks that the server knows `side` by its id, and that `session` is running `text`.
        """
        # Only MariaDB can kill a statement by its own id.
        column, kill = (
            ("QUERY_ID", "KILL QUERY ID") if side.dialect.is_mariadb else ("ID", "KILL QUERY")
        )
        rows = side.ask(
            f"SELECT {column}, INFO FROM information_schema.PROCESSLIST WHERE INFO IS NOT NULL "
            f"AND ID = {session:d} AND CONNECTION_ID() = {side.session or 0:d}"
        )
        excerpt = max(_CHANGED_BY_DRIVERS.split(text[:250]), key=len).strip(" ;\t\r\n")
        if not rows or excerpt not in text_of(rows[0][1]):
            return False
        return self._killed(f"{kill} {rows[0][0]:d}", side)

    def end_session(self, blocker: Blocker, side: Side) -> bool:
        rows = side.ask(
            f"SELECT {_TRANSACTION} FROM information_schema.INNODB_TRX AS own "
            f"WHERE own.trx_mysql_thread_id = {blocker.session:d}"
        )
        same = blocker.transaction in [text_of(row[0]) for row in rows]
        return same and self._killed(f"KILL CONNECTION {blocker.session:d}", side)

    def _killed(self, statement: str, side: Side) -> bool:
        try:
            side.ask(statement)
        except Exception as error:
            if self.code_of(error) not in _ENDED:
                raise
            return False
        return True

    def _rows(self, side: Side) -> list[list[Any]]:
        seconds = "TIME_MS / 1000" if side.dialect.is_mariadb else "TIME"
        if self._sees_all:
            blockers = _BLOCKERS if side.dialect.is_mariadb else "NULL"
            try:
                return side.ask(
                    _SESSIONS.format(seconds, f"{_OF_TRANSACTION}, {blockers}", _TRANSACTIONS)
                )
            except Exception as error:
                if self.code_of(error) not in _DENIED:
                    raise
                self._sees_all = False
        return side.ask(_SESSIONS.format(seconds, "NULL, NULL, NULL, NULL, NULL", ""))


def _session(own_user: Any, *row: Any) -> Session:
    number, user, command, state, seconds, text, age, waits_for_row, transaction, rows, blockers = (
        row
    )
    busy, state, text = text_of(command) != "Sleep", text_of(state), text_of(text)
    blocked_by = [int(each) for each in text_of(blockers).split(",") if each]
    waits = bool(waits_for_row) or (state.startswith("Waiting for") and state.endswith("lock"))
    table = _TABLE.search(_TEXT.sub("?", text)) if waits else None
    return Session(
        int(number),
        user == own_user,
        text_of(user),
        "",
        "active" if busy else "idle" if age is None else "idle in transaction",
        None if age is None else float(max(age - 1, seconds)),  # Its start is in whole seconds.
        text or None,
        busy,
        float(seconds) * busy,
        blocked_by,
        guessed=waits and not blocked_by,
        table=table[1].replace("`", "") if table else None,
        transaction=text_of(transaction) or None,
        wrote=bool(rows),
    )


def _age(session: Session) -> float:
    return session.age or 0.0
