"""SQLite."""

import math
from typing import Any, ClassVar

from dbguard._database import private
from dbguard._database.commits import in_own_transaction
from dbguard._database.servers.base import Database, Kind, Statement

LOOK_EVERY = 200_000
"""SQLite instructions between deadline checks, a few milliseconds' worth. Each needs the GIL."""

_DUE = "dbguard.due"
_HANDLER = "dbguard.progress_handler"


class SQLite(Database):
    errors: ClassVar[dict[Any, Kind]] = {
        5: "lock",  # busy
        6: "lock",
        9: "deadline",  # interrupted
        14: "unreachable",  # cannot open the file
    }

    @staticmethod
    def code_of(error: BaseException) -> object:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF or None  # The primary code.

    def spoils(self, statement: Statement) -> bool:
        return statement.shape.writes and not in_own_transaction(statement.connection)

    def run(self, statement: Statement) -> None:
        """The deadline lasts until the next statement, as SQLite also works during fetches."""
        connection, permit = statement.connection, statement.permit
        record, kept = private.record_of(connection), connection.info
        armed = statement.request is not None and record is not None
        if permit is not None:
            permit.bounded = armed or None
        if not armed:
            if _DUE in kept:
                kept[_DUE] = math.inf
            return statement.run()
        if _HANDLER not in kept:

            def install(driver: Any) -> Any:
                return driver.set_progress_handler(
                    lambda: self.clock() > kept.get(_DUE, math.inf), LOOK_EVERY
                )

            if statement.context.dialect.is_async:
                connection.dbapi_connection.run_async(install)
            else:
                install(connection.driver_connection)
            kept[_HANDLER] = True
        if _DUE not in kept:
            # This runs at the next checkin only. A listener would slow down every checkin.
            private.at_checkin(record, lambda _: kept.pop(_DUE, None))
        kept[_DUE] = self.clock() + statement.seconds
        return statement.run()
