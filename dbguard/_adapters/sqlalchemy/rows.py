"""Which row a statement is about to lock, as far as its text and parameters show."""

import functools
import re
from collections.abc import Hashable
from typing import Any

from dbguard._core.shape import FOR_UPDATE

LONGEST = 4096
_NAME = r"""[\w.`"]+"""
_VALUE = r"%\((\w+)\)s|%s|\?|\$(\d+)|(?<![:\w]):(\w+)"
_PLACEHOLDER = re.compile(rf"'[^']*'|%%|({_VALUE})")
_STATEMENT = re.compile(
    rf"\b(?:UPDATE|FROM)\s+({_NAME}).*?\bWHERE\s+(.+?)\s*"
    rf"(?:\bRETURNING\b|\bORDER\s+BY\b|\bLIMIT\b|{FOR_UPDATE.pattern}|;|/\*|$)",
    re.IGNORECASE | re.DOTALL,
)
_NEVER_WAITS = re.compile(r"\bSKIP\s+LOCKED\b|\bNOWAIT\b", re.IGNORECASE)
_UNCLEAR = re.compile(r"\b(?:OR|SELECT|BETWEEN)\b|\w\(", re.IGNORECASE)
_AND = re.compile(r"\bAND\b|$", re.IGNORECASE)
_CONDITION = re.compile(r"[<>]")
"""Such as `stock >= 2`, which says whether to change a row and not which."""


def row_of(text: str, parameters: Any) -> Hashable:
    """Equal for two statements only if they ask for the same rows. None if that is unclear."""
    if len(text) > LONGEST or (plan := _plan(text)) is None:
        return None
    where, keys = plan
    try:
        return where, repr([parameters[key] for key in keys])
    except (LookupError, TypeError):  # What looked like a placeholder was none.
        return None


@functools.lru_cache(500)
def _plan(text: str) -> tuple[str, list[int | str]] | None:
    """The table and the terms that pick rows, and where their values are among the parameters."""
    found = _STATEMENT.search(text)
    if found is None or _NEVER_WAITS.search(text) or _UNCLEAR.search(found[2]):
        return None
    holders = [each for each in _PLACEHOLDER.finditer(text) if each[1]]
    terms, keys, (start, end) = [found[1]], list[int | str](), found.span(2)
    for joint in _AND.finditer(text, start, end):
        if not _CONDITION.search(term := text[start : joint.start()]):
            terms.append(re.sub(_VALUE, "?", term.strip()))
            keys += [
                int(each[3]) - 1 if each[3] else each[2] or each[4] or position
                for position, each in enumerate(holders)
                if start <= each.start() < joint.start()
            ]
        start = joint.end()
    return (" ".join(terms), keys) if len(terms) > 1 else None
