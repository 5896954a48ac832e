"""Replaces methods of one object, or listens to its events, until that is undone."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import event


def override(target: object, attributes: Mapping[str, object], undo: contextlib.ExitStack) -> None:
    # Not through `vars`, which would slow down every later access to the target's attributes.
    for name, value in attributes.items():
        undo.callback(_restore, target, name, getattr(target, name, None))
        setattr(target, name, value)


def listen(
    target: object, name: str, listener: Callable[..., Any], undo: contextlib.ExitStack, **how: bool
) -> None:
    event.listen(target, name, listener, **how)
    undo.callback(event.remove, target, name, listener)


def _restore(target: object, name: str, earlier: object) -> None:
    vars(target).pop(name, None)
    if getattr(target, name, None) != earlier:  # Somebody had replaced it before dbguard did.
        setattr(target, name, earlier)
