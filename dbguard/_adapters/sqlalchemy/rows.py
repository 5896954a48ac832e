"""Works out which row a statement is about to lock, from its text and parameters.

Two statements ask for the same row if each is an `UPDATE`, a `DELETE` or a `SELECT ... FOR UPDATE`,
and they have the same table and the same terms in their `WHERE`. Two upserts do if they have the
same table and the same key. Terms are compared as text, in order, with their parameters' values.
"""

import functools
import re
from collections.abc import Hashable
from typing import Any

from dbguard._core.shape import FOR_UPDATE, UPSERT

Span = tuple[int, int]

LONGEST = 4096
"""Characters. A longer statement is not examined."""
_NAME = r"""[\w.`"]+"""
_VALUE = r"%\((\w+)\)s|%s|\?|\$(\d+)|(?<![:\w]):(\w+)"
_PLACEHOLDER = re.compile(rf"'[^']*'|%%|({_VALUE})")
_STATEMENT = re.compile(
    rf"\b(?:UPDATE|FROM)\s+({_NAME}).*?\bWHERE\s+(.+?)\s*"
    rf"(?:\bRETURNING\b|\bORDER\s+BY\b|\bLIMIT\b|{FOR_UPDATE.pattern}|;|/\*|$)",
    re.IGNORECASE | re.DOTALL,
)
_INSERT = re.compile(
    rf"\bINTO\s+({_NAME})\s*(\([^()]*\))?\s*VALUES\s*\((.*?)\)\s*(?:AS\s+\w+\s+)?(?=ON\s)",
    re.IGNORECASE | re.DOTALL,
)
_COMMA = re.compile(r",|$")
_NEVER_WAITS = re.compile(r"\bSKIP\s+LOCKED\b|\bNOWAIT\b", re.IGNORECASE)
_UNCLEAR = re.compile(r"\b(?:OR|SELECT|BETWEEN)\b|\w\(", re.IGNORECASE)
"""A `WHERE` or a key with any of these does not plainly name a row."""
_AND = re.compile(r"\bAND\b|$", re.IGNORECASE)
_COMPARED = re.compile(r"(\w+)\W?\s*[<>]")
_ASSIGNED = re.compile(r"(\w+)\W?\s*=")


def row_of(text: str, parameters: Any) -> Hashable:
    """A value that is equal for statements that ask for the same row. None if that is unclear."""
    if len(text) > LONGEST or (plan := _plan(text)) is None:
        return None
    where, keys = plan
    try:
        return where, repr([parameters[key] for key in keys])
    except (LookupError, TypeError):  # Something that looked like a placeholder was not one.
        return None


@functools.lru_cache(500)
def _plan(text: str) -> tuple[str, list[int | str]] | None:
    """The table and the terms that pick rows, and where their values are among the parameters."""
    upsert = UPSERT.search(text)
    table, spans = _inserted(text, upsert) if upsert else _selected(text)
    holders = [each for each in _PLACEHOLDER.finditer(text) if each[1]]
    terms = [re.sub(_VALUE, "?", text[start:end].strip()) for start, end in spans]
    keys: list[int | str] = [
        int(each[3]) - 1 if each[3] else each[2] or each[4] or position
        for position, each in enumerate(holders)
        if any(start <= each.start() < end for start, end in spans)
    ]
    return (" ".join([table, *terms]), keys) if terms else None


def _selected(text: str) -> tuple[str, list[Span]]:
    """The statement's table, and the spans of the terms in its `WHERE` that pick rows."""
    found = _STATEMENT.search(text)
    if found is None or _NEVER_WAITS.search(text) or _UNCLEAR.search(found[2]):
        return "", []
    # In `SET stock = stock - 2 WHERE id = 7 AND stock >= 2`, the last term says whether to change
    # the row, and not which row. A comparison of any other column may pick a range of rows.
    changed = set(_ASSIGNED.findall(text, 0, found.start(2)))
    terms = _split(text, found.span(2), _AND)
    return found[1], [x for x in terms if changed.isdisjoint(_COMPARED.findall(text, *x))]


def _inserted(text: str, upsert: re.Match[str]) -> tuple[str, list[Span]]:
    """An upsert's table and its key's spans: the conflict columns, or else those not updated."""
    if (found := _INSERT.search(text)) is None:
        return "", []
    values = _split(text, found.span(3), _COMMA)
    names = re.findall(r"\w+", found[2]) if found[2] else [""] * len(values)
    updated = _ASSIGNED.findall(text, upsert.end())
    key = set(names).intersection(re.findall(r"\w+", upsert[0])) or set(names).difference(updated)
    spans = [span for name, span in zip(names, values, strict=False) if name in key]
    clear = len(names) == len(values) and not any(_UNCLEAR.search(text, *span) for span in spans)
    return found[1], spans if clear else []


def _split(text: str, span: Span, joint: re.Pattern[str]) -> list[Span]:
    joints = list(joint.finditer(text, *span))
    starts = [span[0], *(each.end() for each in joints)]
    return [(start, each.start()) for start, each in zip(starts, joints, strict=False)]
