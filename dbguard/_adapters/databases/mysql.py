"""MySQL and MariaDB."""

import functools
import re
from typing import Any, ClassVar

from dbguard._adapters.databases.base import Database, Kind, Ping, Side, Statement, Target
from dbguard._core.shape import VERB
from dbguard._monitoring.fingerprints import tokenize

_OWN_LIMIT = "dbguard.max_execution_time"
_ENDED = (1094, 1957)
"""No such thread, and no such statement."""
_HINTS = re.compile(r"\s*/\*\+")


class MySQL(Database):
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

    @staticmethod
    def code_of(error: BaseException) -> object:
        own = type(error).__module__.startswith(("pymysql", "asyncmy"))  # aiomysql uses PyMySQL's.
        return error.args[0] if own and error.args and isinstance(error.args[0], int) else None

    def ping(self, statement: Statement) -> Ping:
        return Ping(int(statement.ask("SELECT @@max_connections")[0]))

    def can_stop(self, driver: Any) -> bool:
        return callable(getattr(driver, "thread_id", None))

    def stop(self, target: Target, side: Side) -> bool:
        # Only MariaDB can name the statement itself.
        column, kill = (
            ("QUERY_ID", "KILL QUERY ID") if side.dialect.is_mariadb else ("ID", "KILL QUERY")
        )
        row = side.ask(
            f"SELECT {column}, INFO FROM information_schema.PROCESSLIST WHERE INFO IS NOT NULL "
            f"AND ID = {target.driver.thread_id():d} "
            f"AND CONNECTION_ID() = {side.driver.thread_id():d}"
        )
        if not row or target.excerpt not in row[1]:
            return False
        try:
            side.ask(f"{kill} {row[0]:d}")
        except Exception as error:
            if self.code_of(error) not in _ENDED:
                raise
            return False
        return True

    def run(self, statement: Statement) -> None:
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
    end = _top_select_end(text)
    if end is None or "MAX_EXECUTION_TIME" in text.upper():
        return text
    hint = f"MAX_EXECUTION_TIME({milliseconds})"
    if hints := _HINTS.match(text, end):
        return f"{text[: hints.end()]} {hint}{text[hints.end() :]}"
    return f"{text[:end]} /*+ {hint} */{text[end:]}"


def _top_select_end(text: str) -> int | None:
    """Where the keyword of a MySQL statement's first outermost `SELECT` ends."""
    verb = VERB.match(text)
    if verb is not None and verb[1].upper() == "SELECT":
        return verb.end()
    depth = 0
    for token in tokenize(text, "mysql")[0]:
        kind = token.token_type.name
        depth += (kind == "L_PAREN") - (kind == "R_PAREN")
        if depth == 0 and kind in ("SELECT", "UPDATE", "DELETE"):
            return token.end + 1 if kind == "SELECT" else None
    return None
