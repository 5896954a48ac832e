"""Checks on what users pass in. Each error names the setting."""

import inspect
import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from dbguard._core import functions

Duration = float | timedelta
Per = Callable[[], object]

NOT_GIVEN: Any = ...
"""The default of `per=`, for which None is an answer: the entry is the same for everyone."""


def seconds(setting: str, value: object, *, zero: bool = False, infinite: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{setting} must be a number of seconds or a timedelta, not {value!r}")
    if not (value >= 0 if zero else value > 0):
        least = "0 seconds or more" if zero else "more than 0 seconds"
        raise ValueError(f"{setting} must be {least}, not {value!r}")
    if value == math.inf and not infinite:
        raise ValueError(f"{setting} must be finite")
    return float(value)


def deadline(value: object) -> float | None:
    """Check a deadline. Return None if there is none, which users write as None or infinity."""
    limit = math.inf if value is None else seconds("deadline", value, infinite=True)
    return None if limit == math.inf else limit


def per(value: Any) -> Per | None:
    if value is None or value is NOT_GIVEN:
        return value
    if not callable(value) or inspect.iscoroutinefunction(value) or not functions.takes(value):
        raise TypeError(
            "per must be None, or a plain `def` function without arguments that returns whom an "
            f"entry is for, such as current_tenant.get. It is this {type(value).__name__}"
        )
    return value  # type: ignore[no-any-return]


def count(setting: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{setting} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{setting} must be at least {least}, not {value}")
    return value


def label(setting: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{setting} must be a string, not {value!r}")
    if not value.strip() or not value.isprintable():
        raise ValueError(f"{setting} must be printable and not empty, not {value!r}")
    return value.strip()


def unique(name: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    numbered = (f"{name}-{number}" for number in range(2, len(taken) + 2))
    return next(each for each in (name, *numbered) if each not in taken)


def labels(setting: str, value: object) -> list[str]:
    """Check a list of labels, which may also be one comma-separated string."""
    if not isinstance(value, Iterable):
        raise TypeError(f"{setting} must be a list of names, not {value!r}")
    return [
        label(setting, each) for each in (value.split(",") if isinstance(value, str) else value)
    ]
