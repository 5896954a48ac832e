"""Replaces methods of one object, or listens to its events, until that is undone."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import event

from dbguard._database import private


def override(target: object, attributes: Mapping[str, object], undo: contextlib.ExitStack) -> None:
    # Not through `vars`, which would slow down every later access to the target's attributes.
    for name, value in attributes.items():
        undo.callback(_restore, target, name, getattr(target, name, None))
        setattr(target, name, value)


def listen(
    target: Callable[[], object],
    name: str,
    listener: Callable[..., Any],
    undo: contextlib.ExitStack,
    **how: bool,
) -> None:
    """`target` gives the present one, since a pool passes its listeners on to its successor."""
    private.unshare_listeners(first := target(), name)
    event.listen(first, name, listener, **how)
    undo.callback(event.remove, first, name, listener)
    undo.callback(private.unshare_listeners, first, name)
    undo.callback(lambda: private.unshare_listeners(target(), name))


def _restore(target: object, name: str, earlier: object) -> None:
    vars(target).pop(name, None)
    if getattr(target, name, None) != earlier:  # Somebody had replaced it before dbguard did.
        setattr(target, name, earlier)
