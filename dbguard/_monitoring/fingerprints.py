"""Statements as the operator sees them. sqlglot is slow to load, so it is imported late."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from dbguard._core.log import printable
from dbguard._core.shape import Shape

LONGEST, LONGEST_WITH_COLUMNS, SHORT_CLAUSE = 600, 300, 30
"""Lengths in characters: of any fingerprint, of one that still lists its columns, and of a clause
that is too short to be worth leaving out. They keep a statement to a few lines of a terminal."""
_JOINS = ("JOIN", "LEFT", "RIGHT", "INNER", "FULL", "CROSS")
_CLAUSES = ("FROM", "WHERE", "GROUP_BY", "ORDER_BY", "LIMIT", "UNION", "RETURNING")
_ENDS_CLAUSE = frozenset({*_JOINS, *_CLAUSES, "R_PAREN", "SEMICOLON"})
_DIALECTS = {"postgresql": "postgres", "mariadb": "mysql", "mssql": "tsql"}
_PARAMETER = re.compile(r"%\(\w+\)s|%s|(?<![\w$])\$\d+\b(?!\$)")
_AMBIGUOUS = re.compile(r"""\\(['"])""")
"""A quote after a backslash may or may not end its string, so nothing after one is shown."""
_FRACTION = re.compile(r"(?<=[\s(,=<>+*/-])\.\?")
"""A number such as `.5`, which is read as two tokens."""
_LIST = re.compile(r"\?(?:::\w+)?(?:, ?\?(?:::\w+)?)+")
_ROWS = re.compile(r"(\(\?[^()]*\))(?:, ?\1)+")


def fingerprint(shape: Shape, dialect: str) -> str:
    """The statement without literals, parameters or comments, on one line."""
    if shape.fingerprint is None:
        text, *rest = _AMBIGUOUS.split(_PARAMETER.sub("?", shape.text), maxsplit=1)
        text += "".join(rest[:1])
        tokens, whole = tokenize(text, dialect)
        whole = whole and not rest and shape.whole
        tokens, words, end = tokens if whole else tokens[:-1], [], 0
        for token, value in zip(tokens, _settings(tokens), strict=True):
            word = text[token.start : token.end + 1]
            hidden = _hidden(token, word, dialect) or (value and word[:1] not in ",;()")
            words.append(" " * (token.start > end) + ("?" if hidden else word))
            end = token.end + 1
        shape.fingerprint = _shortened(words, tokens) + " …" * (not whole)
    return shape.fingerprint


def _line(words: list[str]) -> str:
    line = _FRACTION.sub("?", " ".join("".join(words).split()))
    return printable(_ROWS.sub(r"\1", _LIST.sub("?, …", line)))


def _shortened(words: list[str], tokens: list[Any]) -> str:
    """Shorten a statement: first its columns, then its joins' terms, last tables and `WHERE`."""
    kinds = [token.token_type.name for token in tokens]
    for clauses, longest in ((("SELECT", "SET"), LONGEST_WITH_COLUMNS), (("ON",), LONGEST)):
        if len(_line(words)) > longest:
            for start, end in _clauses(kinds, clauses):
                if len("".join(words[start:end])) > SHORT_CLAUSE:
                    words[start:end] = [" …", *[""] * (end - start - 1)]
    if len(line := _line(words)) <= LONGEST:
        return line
    where = line.upper().find(" WHERE ")
    if where > LONGEST // 2:
        kept = max(LONGEST // 2, LONGEST - len(line[where:]))
        line = f"{line[:kept]} …{line[where:]}"
    return line[: LONGEST + 2] + " …" * (len(line) > LONGEST + 2)


def _clauses(kinds: list[str], openers: tuple[str, ...]) -> Iterator[tuple[int, int]]:
    """Yield the range of tokens from each of `openers` to the next clause."""
    starts: list[int | None] = [None]
    for at, kind in enumerate([*kinds, "SEMICOLON"]):
        if kind in _ENDS_CLAUSE and (start := starts[-1]) is not None:
            starts[-1] = None
            if "FROM" not in kinds[start:at] or kind == "FROM":  # A subquery has tables to show.
                yield start, at
        if kind == "L_PAREN":
            starts.append(None)
        elif kind == "R_PAREN" and len(starts) > 1:
            starts.pop()
        elif kind in openers:
            starts[-1] = at + 1


def _settings(tokens: list[Any]) -> Iterator[bool]:
    """Yield for each token whether it may be a value of `SET`, where text needs no quotes."""
    verb, setting, value = "", False, False
    for token in tokens:
        word, quoted = token.text.upper(), token.token_type.name == "IDENTIFIER"
        yield value or (setting and quoted)
        verb = verb or word
        setting |= word == "SET" and verb in ("SET", "ALTER", "CREATE")
        value |= setting and verb == "SET" and word in ("=", "TO", "ROLE", "AUTHORIZATION")
        if token.token_type.name == "SEMICOLON":
            verb, setting, value = "", False, False


def tokenize(text: str, dialect: str) -> tuple[list[Any], bool]:
    """Return the tokens that can be read, and whether they cover the whole text."""
    from sqlglot import Dialect, TokenError  # noqa: PLC0415

    tokenizer = (Dialect.get(_DIALECTS.get(dialect, dialect)) or Dialect)().tokenizer()
    with contextlib.suppress(TokenError):
        return tokenizer.tokenize(text), True
    return tokenizer.tokens, False


def _hidden(token: Any, word: str, dialect: str) -> bool:
    kind = token.token_type.name
    # SQLite takes "text" for a string wherever there is no such column.
    maybe_string = dialect == "sqlite" and word.startswith('"')
    literal = kind.endswith("STRING") or kind in ("NUMBER", "HINT", "TRUE", "FALSE")
    return literal or maybe_string or word[:1].isdigit()
