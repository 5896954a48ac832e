"""The controls that an operator has set: the mode, and what is degraded or paused."""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from typing import Literal, cast

Mode = Literal["enforce", "observe", "off"]
MODES = ("enforce", "observe", "off")
MODE, DEGRADE, PAUSE = "mode", "degrade ", "pause "
SECRET = "secret"
"""The control that holds the hash key, so that all workers give a credential the same name."""
CALLER, LANE = "caller ", "lane "
"""Prefixes of the controls that degrade a caller, or a lane that is not a route."""
LONGEST_NAME = 64
"""Characters. A caller with a longer name is shown as a digest."""


def mode_of(setting: str, value: object) -> Mode:
    if not isinstance(value, str):
        raise TypeError(f"{setting} must be a string, not {value!r}")
    if value.strip().lower() not in MODES:
        raise ValueError(f"{setting} must be enforce, observe or off, not {value!r}")
    return cast(Mode, value.strip().lower())


class RuntimeFlags:
    """The controls in force, in the form that requests read."""

    __slots__ = (
        "configured",
        "degraded",
        "degraded_callers",
        "degraded_lanes",
        "enforcing",
        "exhausted",
        "mode",
        "on_change",
        "overridden",
        "paused",
        "refresh",
        "secret",
    )

    def __init__(self, configured: Mode) -> None:
        self.configured = configured
        self.refresh: Callable[[], object] = bool
        """Reads the controls that other processes on this host have set."""
        self.exhausted = False
        """True inside `dbguard.testing.exhausted`."""
        self.secret = secrets.token_hex(16)
        self.on_change: list[Callable[[], object]] = []
        """Called after the controls have been set, on whichever thread did that."""
        self.set({})

    def set(self, controls: Mapping[str, str]) -> None:
        mode = controls.get(MODE)
        self.mode = cast(Mode, mode) if mode in MODES else self.configured
        self.enforcing = self.mode == "enforce"
        self.degraded = _named(DEGRADE, controls)
        self.degraded_callers = _named(CALLER, controls)
        self.degraded_lanes = _named(LANE, controls)
        self.paused = _named(PAUSE, controls)
        self.overridden = not self.enforcing or bool(self.degraded or self.degraded_callers)
        """Whether the mode or a degrade control may change how a request is handled."""
        for step in self.on_change:
            step()

    def shuts_out(self, caller: str | None) -> bool:
        return caller is not None and caller.casefold() in self.degraded_callers

    def name_of(self, caller: str, *, secret: bool = False) -> str:
        """Return a display name: `caller` if it is short, plain and not secret, else a digest."""
        plain = caller.isprintable() and caller == " ".join(caller.split())
        if plain and not secret and 0 < len(caller) <= LONGEST_NAME:
            return caller
        text, key = caller.encode(errors="replace"), self.secret.encode()[:64]
        return f"key-{hashlib.blake2b(text, digest_size=6, key=key).hexdigest()}"


def _named(kind: str, controls: Mapping[str, str]) -> frozenset[str]:
    return frozenset(name.removeprefix(kind) for name in controls if name.startswith(kind))
