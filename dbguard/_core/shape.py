"""Works out from its text what a SQL statement does: read, write, lock or call a function."""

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
_BUILT_IN = (
    r"abs|all|and|any|array|array_agg|array_length|array_position|array_to_string|as|avg|bool_and"
    r"|bool_or|cardinality|cast|ceil|ceiling|char|char_length|coalesce|concat|concat_ws|convert"
    r"|count|current_\w+|date|date_add|date_format|date_part|date_sub|date_trunc|datediff|datetime"
    r"|decimal|dense_rank|exists|extract|filter|first_value|floor|from|generate_series|greatest"
    r"|group_concat|if|ifnull|in|jsonb?(?:_\w+)?|lag|last_value|lead|least|left|length|lower|lpad"
    r"|match|against|max|md5|min|mod|not|now|nullif|numeric|on|or|over|percentile_cont|pg_sleep"
    r"|pg_backend_pid|(?:plain|phrase|websearch_)?to_tsquery|position|power|rand|random|rank|repeat"
    r"|replace|right|round|row|row_number|row_to_json|select|set_config|similarity|sleep|split_part"
    r"|sqrt|strftime|string_agg|substr|substring|sum|timestamp|timezone|to_char|to_date|to_jsonb?"
    r"|to_timestamp|to_tsvector|trim|ts_headline|ts_rank|ts_rank_cd|unaccent|unnest|upper|using"
    r"|values|varchar|version|where|pg_(?:try_)?advisory_\w+|(?:get|release)_lock"
)
"""Keywords, types and functions that are known to store nothing."""
_FUNCTION = re.compile(rf'\b(?!(?:{_BUILT_IN})\()\w+["`]?\(', re.IGNORECASE)
_SESSION_LOCK = re.compile(
    r"\b(?:pg_(?:try_)?advisory_lock(?:_shared)?|get_lock)\s*\(", re.IGNORECASE
)


class Shape:
    """What is known about a group of statements that differ only in their literals."""

    __slots__ = (
        "calls",
        "fingerprint",
        "harmless",
        "locks",
        "plain",
        "plain_for",
        "query",
        "sites",
        "text",
        "to_trace",
        "verb",
        "whole",
        "writes",
    )

    def __init__(self, verb: str, text: str) -> None:
        self.verb = verb
        self.harmless = verb in _HARMLESS
        """The statement stores nothing, as far as its verb shows."""
        self.calls = verb == "SELECT" and bool(_FUNCTION.search(text))
        """The statement uses a function that may write. If it has, a commit stores that."""
        self.locks = bool(_SESSION_LOCK.search(text))
        """The statement takes a lock that outlasts its transaction."""
        self.plain = self.harmless and not (self.calls or self.locks)
        self.plain_for: set[object] = set()
        """The lanes that may send it with no checks, since it is plain and its line is known."""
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
        self.to_trace = 0
        """For how many more runs its line is looked up, since it has been slow."""
