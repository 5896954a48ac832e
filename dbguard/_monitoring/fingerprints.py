"""Statements as the operator sees them. sqlglot is slow to load, so it is imported late."""

import contextlib
import re
from typing import Any

from dbguard._core.log import printable
from dbguard._core.shape import Shape
from dbguard._monitoring.statements import LONGEST_TEXT

LONGEST_FINGERPRINT = 600
_DIALECTS = {"postgresql": "postgres", "mariadb": "mysql", "mssql": "tsql"}
_PARAMETER = re.compile(r"%\(\w+\)s|%s|(?<![\w$])\$\d+\b(?!\$)")
_AMBIGUOUS = re.compile(r"""\\(['"])""")
"""Whether that quote ends its string depends on the session's settings."""
_LIST = re.compile(r"\?(?:::\w+)?(?:, ?\?(?:::\w+)?)+")
_ROWS = re.compile(r"(\(\?[^()]*\))(?:, ?\1)+")


def fingerprint(shape: Shape, dialect: str) -> str:
    """The statement without literals, parameters or comments, on one line."""
    if shape.fingerprint is None:
        text, *rest = _AMBIGUOUS.split(_PARAMETER.sub("?", shape.text), maxsplit=1)
        text += "".join(rest[:1])
        tokens, whole = tokenize(text, dialect)
        whole = whole and not rest and len(shape.text) < LONGEST_TEXT
        parts, end = [], 0
        for token in tokens if whole else tokens[:-1]:
            word = text[token.start : token.end + 1]
            parts.append(
                " " * (token.start > end) + ("?" if _hidden(token, word, dialect) else word)
            )
            end = token.end + 1
        line = _ROWS.sub(r"\1", _LIST.sub("?, …", " ".join("".join(parts).split())))
        line = printable(line)
        cut = not whole or len(line) > LONGEST_FINGERPRINT
        shape.fingerprint = line[:LONGEST_FINGERPRINT] + " …" * cut
    return shape.fingerprint


def tokenize(text: str, dialect: str) -> tuple[list[Any], bool]:
    """As many as can be read, and whether that is all."""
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
