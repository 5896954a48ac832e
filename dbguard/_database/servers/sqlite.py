"""SQLite."""

from typing import Any, ClassVar

from dbguard._admission.permit import Permit
from dbguard._core.shape import Shape
from dbguard._database.servers.base import Database, Kind


class SQLite(Database):
    works_in_fetches = True
    errors: ClassVar[dict[Any, Kind]] = {
        5: "lock",  # busy
        6: "lock",
        9: "deadline",  # interrupted
        14: "unreachable",  # cannot open the file
    }

    @staticmethod
    def code_of(error: BaseException) -> object:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF or None  # The primary code.

    def undo(self, permit: Permit, context: Any, shape: Shape) -> bool:
        return shape.harmless  # A write that is interrupted rolls back its whole transaction.
