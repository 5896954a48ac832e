"""Which line of the app asked for a connection, or sent a statement."""

import sys
from types import FrameType

from greenlet import getcurrent

from dbguard._admission.permit import Site

_PASSED = frozenset({"sqlalchemy", "sqlmodel", "contextlib", "dbguard", "opentelemetry"})
"""Packages whose frames are skipped in the search for the app's line."""
_BEYOND = frozenset({"asyncio", "anyio", "threading", "concurrent"})
"""Packages that run tasks and threads. The search ends at their frames."""
_MOST_FILES = 10_000
_UNKNOWN: Site = ("", 0)

_kinds: dict[str, int] = {}
"""For each file: 1 for the app's, 0 to look further up, -1 if no line of the app's is above."""


def nearest() -> Site:
    """Find the app's line, inside the greenlet (as with `run_sync`) or else in its parent."""
    site, parent = _search(sys._getframe(2)), getcurrent().parent
    return _search(parent.gr_frame) if site is _UNKNOWN and parent is not None else site


def _search(frame: FrameType | None) -> Site:
    """The first line of the app's from `frame` up."""
    while frame is not None:
        file = frame.f_code.co_filename
        kind = _kinds.get(file)
        if kind is None:
            kind = _kind(file, frame)
        if kind:
            return (file, frame.f_lineno) if kind > 0 else _UNKNOWN
        frame = frame.f_back
    return _UNKNOWN


def _kind(file: str, frame: FrameType) -> int:
    module = str(frame.f_globals.get("__name__"))
    package = "" if module.startswith("dbguard._demo") else module.partition(".")[0]
    # SQLAlchemy compiles some of its methods from text.
    kind = 0 if package in _PASSED or file == "<string>" else -1 if package in _BEYOND else 1
    if len(_kinds) < _MOST_FILES:
        _kinds[file] = kind
    return kind
