"""Figures and places, as the operator reads them."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from dbguard._admission.permit import Site
from dbguard._core.log import printable

MOST_LISTED = 3
"""A longer list of names ends in "and 5 more", so that a sentence stays readable."""


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def counted(number: float, noun: str) -> str:
    return f"{number:.0f} {noun}{'s' * (round(number) != 1)}"


def listed(names: Sequence[str]) -> str:
    if len(names) > MOST_LISTED + 1:
        names = [*names[:MOST_LISTED], f"{len(names) - MOST_LISTED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def place(site: Site | None) -> str | None:
    """Write a line of code as `file:line`, without giving away the server's folders."""
    if not site or not site[0]:
        return None
    path = Path(site[0])
    inside = path.is_relative_to(folder := os.getcwd()) and "site-packages" not in path.parts
    shown = path.relative_to(folder) if inside else Path(*path.parts[-2:])
    return f"{shown.as_posix()}:{site[1]}"


def worker_name() -> str:
    """Name this process by its program, host and id, such as `celery@host:4711`."""
    path = Path(sys.argv[0] if sys.argv else "")
    program = path.parent.name if path.stem == "__main__" else path.stem
    program = program if program[:1].isalpha() else "python"
    return printable(f"{program}@{socket.gethostname()}:{os.getpid()}")


def silence(engine: str) -> str:
    return f'Database "{engine}" is unreachable: it has stopped answering, even trivial statements.'
