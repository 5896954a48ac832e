"""Replaces methods of one object, until that is undone."""

import contextlib
from collections.abc import Mapping


def override(target: object, attributes: Mapping[str, object], undo: contextlib.ExitStack) -> None:
    # Not through `vars`, which would slow down every later access to the target's attributes.
    for name, value in attributes.items():
        setattr(target, name, value)
        undo.callback(_restore, target, name)


def _restore(target: object, name: str) -> None:
    vars(target).pop(name, None)
