"""Keeps a statement's deadline while its rows are fetched from the server."""

from collections.abc import Callable
from typing import Any


class TimedCursor:
    def __init__(self, cursor: Any, timed: Callable[[Callable[[], Any]], Any]) -> None:
        self._cursor, self._timed = cursor, timed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def fetchone(self) -> Any:
        return self._timed(self._cursor.fetchone)

    def fetchmany(self, *size: Any) -> Any:
        return self._timed(lambda: self._cursor.fetchmany(*size))

    def fetchall(self) -> Any:
        return self._timed(self._cursor.fetchall)
