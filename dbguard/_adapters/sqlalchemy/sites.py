"""Which line of the app asked for a connection, or sent a statement."""

import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from types import FrameType
from typing import Any

from greenlet import getcurrent, greenlet

from dbguard._admission.lane import Lane, Site

_PASSED = frozenset({"sqlalchemy", "sqlmodel", "contextlib", "dbguard", "opentelemetry"})
"""Packages whose frames are skipped in the search for the app's line."""
_BEYOND = frozenset({"asyncio", "anyio", "threading", "concurrent"})
"""Packages that run tasks and threads. The search ends at their frames."""
_MOST_FILES = 10_000
_UNKNOWN: Site = ("", 0)

_kinds: dict[str, int] = {}
"""For each file: 1 for the app's, 0 to look further up, -1 if no line of the app's is above."""


def of_checkout(lane: Lane, blocking: bool) -> Site:
    """Find the app's line. The lane's last depth is tried first, to skip a dozen frames."""
    # SQLAlchemy runs an async engine's work in a greenlet, whose parent has the app's frames.
    parent = None if blocking else getcurrent().parent
    if lane.last_site is not None:
        depth, callee, code, instruction, site = lane.last_site
        try:
            called = _called(parent, depth)
            frame = called.f_back
            if frame.f_lasti == instruction and frame.f_code is code and called.f_code is callee:
                return site
        except (ValueError, AttributeError):  # This stack is not as deep.
            pass
    site, steps = _nearest(sys._getframe(2) if parent is None else parent.gr_frame)
    if site is not _UNKNOWN and steps > 1:
        frame = (called := _called(parent, steps - 1)).f_back
        lane.last_site = (steps - 1, called.f_code, frame.f_code, frame.f_lasti, site)
    return site


def _called(parent: greenlet | None, depth: int) -> Any:
    """The frame that is `depth` above the place where `of_checkout` starts its search."""
    return sys._getframe(3 + depth) if parent is None else _climber(depth)(parent.gr_frame)


@functools.cache
def _climber(steps: int) -> Callable[[FrameType | None], Any]:
    return attrgetter(".".join(["f_back"] * steps))


def of_statement() -> Site:
    """Find the app's line, inside the greenlet (as with `run_sync`) or else in its parent."""
    site, parent = _nearest(sys._getframe(2))[0], getcurrent().parent
    return _nearest(parent.gr_frame)[0] if site is _UNKNOWN and parent is not None else site


def _nearest(frame: FrameType | None) -> tuple[Site, int]:
    """The first line of the app's from `frame` up, and how many frames are below it."""
    steps = 0
    while frame is not None:
        file = frame.f_code.co_filename
        kind = _kinds.get(file)
        if kind is None:
            kind = _kind(file, frame)
        if kind:
            return (file, frame.f_lineno) if kind > 0 else _UNKNOWN, steps
        frame, steps = frame.f_back, steps + 1
    return _UNKNOWN, steps


def _kind(file: str, frame: FrameType) -> int:
    module = str(frame.f_globals.get("__name__"))
    package = "" if module.startswith("dbguard._demo") else module.partition(".")[0]
    # SQLAlchemy compiles some of its methods from text.
    kind = 0 if package in _PASSED or file == "<string>" else -1 if package in _BEYOND else 1
    if len(_kinds) < _MOST_FILES:
        _kinds[file] = kind
    return kind
