"""Checks and wraps the functions that an app hands to dbguard."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any


def takes(function: Callable[..., Any], *arguments: object) -> bool:
    """Whether `function` can be called with these arguments, as far as its signature shows."""
    try:
        with contextlib.suppress(ValueError):  # A builtin with no signature.
            inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def wrapped(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    """Make `wrapper` look like `function`, so that it can serve as an endpoint too."""
    made: Any = functools.wraps(function)(wrapper)
    # Older FastAPI looks postponed annotations up in the wrapper's module.
    with contextlib.suppress(NameError, ValueError):
        made.__signature__ = inspect.signature(function, eval_str=True)
    return made
