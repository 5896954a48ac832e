"""Reads the files that 0.4.0 kept in place of the store."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from dbguard._shared.host.folder import folder, try_lock, unlock

_DAMAGED = (OSError, ValueError, LookupError, TypeError, AttributeError)


def fields(place: Path, names: Iterable[str]) -> Iterator[tuple[str, str, bytes]]:
    """Yield the board, field and value of the incidents and controls under any of these names."""
    for name in names:
        for path in (place / f"{name}.incidents").glob("*.json"):
            with contextlib.suppress(OSError):
                yield "incidents", path.stem, path.read_bytes()
        with contextlib.suppress(*_DAMAGED):
            controls = json.loads((place / f"{name}.controls").read_text())
            # Controls last while a worker does, and each of those holds this lock.
            if (unused := try_lock(place / f"{name}.ring")) is None:
                yield from (("controls", key, each.encode()) for key, each in controls.items())
            else:
                unlock(unused)


def schedule(names: Iterable[str]) -> dict[str, float]:
    """A job's times as Unix times, from the first of these names that has any."""
    for name in names:
        with contextlib.suppress(*_DAMAGED):
            state = json.loads((folder() / f"{name}.json").read_text())
            return {kind: state["time"] - age for kind, age in state["ages"].items()}
    return {}
