"""What the operator has set."""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from typing import Literal, cast

Mode = Literal["enforce", "observe", "off"]
MODES = ("enforce", "observe", "off")
MODE, DEGRADE, PAUSE = "mode", "degrade ", "pause "
SECRET = "secret"
"""Kept with the controls, so that all workers make the same name of a caller's credential."""
CALLER, LANE = "caller ", "lane "
"""The names of the controls that degrade a caller, or a lane that is no route, start so."""
LONGEST_NAME = 64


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
        "overridden",
        "paused",
        "refresh",
        "secret",
    )

    def __init__(self, configured: Mode) -> None:
        self.configured = configured
        self.refresh: Callable[[], object] = bool
        """Takes in the controls that other processes of this host have set."""
        self.exhausted = False
        """Within `dbguard.testing.exhausted`."""
        self.secret = secrets.token_hex(16)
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
        """Whether a request may have to leave the usual path."""

    def shuts_out(self, caller: str | None) -> bool:
        return caller is not None and caller.casefold() in self.degraded_callers

    def name_of(self, caller: str, *, secret: bool = False) -> str:
        """What the operator is shown: the text itself if that is fit for it, else a digest."""
        plain = caller.isprintable() and caller == " ".join(caller.split())
        if plain and not secret and 0 < len(caller) <= LONGEST_NAME:
            return caller
        text, key = caller.encode(errors="replace"), self.secret.encode()[:64]
        return f"key-{hashlib.blake2b(text, digest_size=6, key=key).hexdigest()}"


def _named(kind: str, controls: Mapping[str, str]) -> frozenset[str]:
    return frozenset(name.removeprefix(kind) for name in controls if name.startswith(kind))
