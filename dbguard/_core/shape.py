"""Works out from its text what a SQL statement does: read, write or call a function."""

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
    ]
)
_FROM = re.compile(r"\bFROM\b", re.IGNORECASE)
_UNKNOWN = (
    r"(?!pg_|current_|json|(?:select|set_config|now|version|sleep|exists|cast|unnest"
    r"|generate_series)\b)\w+\("
)
_FUNCTION = re.compile(rf"\b{_UNKNOWN}", re.IGNORECASE)
_COMMON = (
    r"count|sum|min|max|avg|abs|round|coalesce|nullif|ifnull|lower|upper|length|concat|substring"
    r"|substr|trim|extract|date|date_trunc|array_agg|string_agg|group_concat|row_number|rank|over"
    r"|any|in|varchar|numeric"
)
_UNCOMMON_FUNCTION = re.compile(rf"\b(?!(?:{_COMMON})\(){_UNKNOWN}", re.IGNORECASE)
_TABLE_FUNCTION = re.compile(rf"\bFROM\s+(?:\w+\.)?{_UNKNOWN}", re.IGNORECASE)
_CALL = re.compile(r"\w\(|@")


class Shape:
    """What is known about a group of statements that differ only in their literals."""

    __slots__ = (
        "calls",
        "fingerprint",
        "harmless",
        "invokes",
        "plain",
        "query",
        "select",
        "sites",
        "text",
        "traced",
        "verb",
        "whole",
        "writes",
    )

    def __init__(self, verb: str, text: str) -> None:
        self.verb = verb
        self.select = verb == "SELECT"
        self.harmless = verb in _HARMLESS
        """The statement stores nothing, as far as its verb shows."""
        without_rows = self.select and not _FROM.search(text) and bool(_CALL.search(text))
        self.calls = self.select and bool(
            (_FUNCTION if without_rows else _TABLE_FUNCTION).search(text)
        )
        """The statement selects from an unknown function, which may write."""
        self.invokes = self.select and bool(_UNCOMMON_FUNCTION.search(text))
        """The statement uses an unknown function anywhere. Most such functions only read."""
        self.plain = self.harmless and not (self.calls or self.invokes)
        self.writes = verb in WRITES
        self.query = verb in _QUERIES
        """The statement reads or writes rows, and is not about a schema, setting or transaction."""
        self.text = text
        """The start of one statement of this shape. It may hold literals, so it is never shown."""
        self.whole = True
        """False if `text` was cut short."""
        self.fingerprint: str | None = None
        self.sites: dict[object, tuple[str, int]] = {}
        """For each lane, the app's file and line that were last seen to send the statement."""
        self.traced = False
        """The statement has been slow, so its line is now looked up on every run."""
