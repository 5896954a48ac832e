"""What kind of statement one is."""

import re

VERB = re.compile(r"(?:[\s(]+|--[^\n]*|#[^\n]*|/\*.*?\*/)*+([a-zA-Z]*)", re.DOTALL)
WRITES = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE"})
_QUERIES = WRITES | {"SELECT", "VALUES", "TABLE"}
_HARMLESS = frozenset(
    [
        "SELECT",
        "VALUES",
        "TABLE",
        "SHOW",
        "EXPLAIN",
        "DESCRIBE",
        "PRAGMA",
        "SET",
        "RESET",
        "USE",
        "LOCK",
        "UNLOCK",
        "DECLARE",
        "FETCH",
        "CLOSE",
        "BEGIN",
        "START",
        "SAVEPOINT",
        "RELEASE",
        "ROLLBACK",
    ]  #
)


class Shape:
    """Statements that differ at most in their literals."""

    __slots__ = ("fingerprint", "harmless", "query", "select", "text", "verb", "writes")

    def __init__(self, verb: str, text: str) -> None:
        self.verb = verb
        self.select = verb == "SELECT"
        self.harmless = verb in _HARMLESS
        """It stores nothing, as far as its verb shows."""
        self.writes = verb in WRITES
        self.query = verb in _QUERIES
        """It reads or writes rows, as opposed to changing a schema, setting or transaction."""
        self.text = text
        """The start of one of them. It may hold literals, so it is never shown."""
        self.fingerprint: str | None = None
