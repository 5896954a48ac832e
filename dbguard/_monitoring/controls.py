"""The operator's live controls."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol

from dbguard._core import settings
from dbguard._core.flags import (
    CALLER,
    DEGRADE,
    LANE,
    MODE,
    PAUSE,
    SECRET,
    Mode,
    RuntimeFlags,
    mode_of,
)
from dbguard._core.log import logger
from dbguard._core.policy import UNDECLARED, Tier
from dbguard._core.rules import Rule, Target, check
from dbguard._core.settings import Duration
from dbguard._core.tasks import running_loop
from dbguard._monitoring.snapshot import Event

MOST_CONTROLS = 200
LATELY = 3.0
_UNTIL = " until "


class SharedControls(Protocol):
    """The fleet's copy."""

    on_change: Callable[[dict[str, str]], None]

    def change(self, name: str, value: str, *, wait: bool) -> bool: ...

    def knows_job(self, name: str) -> bool: ...

    def forget(self) -> None: ...


class Controls:
    """`Guard.controls`. Each method returns whether the whole fleet has the change.

    Without Redis the fleet is the workers of this host, and a control lasts while any of them
    does. While Redis is away, this worker has it at once and the others when Redis is back. On an
    event loop a method does not wait for Redis, and so returns False.

    A control with a `duration` lifts itself after that long.
    """

    def __init__(
        self,
        flags: RuntimeFlags,
        shared: SharedControls,
        targets: Callable[[], list[Target]],
        jobs: Collection[str],
        unix: Callable[[], float],
    ) -> None:
        self._flags, self._targets, self._jobs, self._unix = flags, targets, jobs, unix
        self._lanes: Callable[[], Mapping[str, Tier]] = dict
        """This process's lanes that are no routes, by name."""
        self._stored: dict[str, str] = {}
        self._in_force: dict[str, tuple[str, float]] = {}
        """Each one's value, and when it lifts itself."""
        self._actions: deque[Event] = deque(maxlen=20)
        self._shared = shared
        shared.on_change = self._apply
        self._after_fork()

    def degrade(
        self,
        pattern: str | None = None,
        *,
        caller: str | None = None,
        duration: Duration | None = None,
    ) -> bool:
        """Answer these routes, or this caller, from the cache, else the fallback, else with 503."""
        return self._change(self._name(pattern, caller, self._lanes()), "on", duration)

    def restore(self, pattern: str | None = None, *, caller: str | None = None) -> bool:
        """Undo `degrade`."""
        self._keep_up()
        return self._change(self._restored(pattern, caller), "")

    def pause(self, job: str, *, duration: Duration | None = None) -> bool:
        """Skip a job's runs, and end the one that is alive."""
        return self._change(PAUSE + self._job(job), "on", duration)

    def resume(self, job: str) -> bool:
        """Undo `pause`."""
        return self._change(PAUSE + self._job(job), "")

    def set_mode(self, mode: Mode | None, *, duration: Duration | None = None) -> bool:
        """Override the configured mode. None goes back to it."""
        return self._change(MODE, "" if mode is None else mode_of("mode", mode), duration)

    def _name(self, pattern: str | None, caller: str | None, lanes: Iterable[str]) -> str:
        """Of the control that degrades a caller, one of `lanes`, or routes."""
        if (name := _caller_or_lane(pattern, caller, lanes)) is not None:
            return name
        rule = Rule.parse(pattern, UNDECLARED)
        if targets := self._targets():  # A process that serves nobody cannot check.
            check(rule, [t for t in targets if rule.matches(t) and not t.exempt], targets)
        return DEGRADE + rule.canonical

    def _restored(self, pattern: str | None, caller: str | None) -> str:
        lanes = [x for x in self._lanes() if x not in self._flags.degraded]
        name = _caller_or_lane(pattern, caller, [*self._flags.degraded_lanes, *lanes])
        name = name or DEGRADE + Rule.parse(pattern, UNDECLARED).canonical
        degraded = [each for each in self._in_force if each.startswith((DEGRADE, CALLER, LANE))]
        if degraded and name not in degraded:
            these = ", ".join(sorted(_in_words(x, "").removeprefix(DEGRADE) for x in degraded))
            raise ValueError(f"{name.partition(' ')[2]!r} is not degraded; these are: {these}")
        return name

    def _covered(self, name: str) -> dict[str, Tier]:
        """The routes or the lane of this process that a control degrades."""
        if name.startswith(LANE):
            return {lane: tier for lane, tier in self._lanes().items() if LANE + lane == name}
        with contextlib.suppress(ValueError):  # It is of another kind.
            rule = Rule.parse(name.removeprefix(DEGRADE), UNDECLARED)
            matched = (t.lane for t in self._targets() if rule.matches(t) and not t.exempt)
            return {lane.name: lane.tier for lane in matched if lane}
        return {}

    def _degraded_critical(self) -> list[str]:
        covered = (self._covered(name) for name in self._in_force if self._flags.enforcing)
        return sorted({n for each in covered for n, tier in each.items() if tier is Tier.CRITICAL})

    def _job(self, name: str) -> str:
        """Redis also knows the jobs of other processes, such as cron's."""
        name, known = settings.label("job", name), {*self._jobs, *self._flags.paused}
        for each in (name, name.removeprefix("job ")):  # As the diagnosis calls it.
            if each in known or self._shared.knows_job(each):
                return each
        here = ", ".join(sorted(known)) or "none"
        raise ValueError(f"no job is called {name!r}; in this process there is {here}")

    def _change(self, name: str, value: str, duration: Duration | None = None) -> bool:
        seconds = None if duration is None else settings.seconds("duration", duration)
        self._keep_up()
        if value and name not in self._in_force and len(self._in_force) >= MOST_CONTROLS:
            raise ValueError(f"{MOST_CONTROLS} controls are in force already")
        for lapsed in self._stored.keys() - self._in_force.keys() - {SECRET}:
            self._shared.change(lapsed, "", wait=False)
        if value and seconds is not None:
            value += f"{_UNTIL}{self._unix() + seconds:.3f}"
        return self._shared.change(name, value, wait=running_loop() is None)

    def _keep_up(self) -> None:
        """Each worker lifts what has lapsed by its own clock, so that needs no Redis."""
        self._flags.refresh()
        if any(until <= self._unix() for _, until in self._in_force.values()):
            with self._lock:
                self._apply(self._stored)

    def _apply(self, stored: dict[str, str]) -> None:
        with self._lock:
            self._stored, self._flags.secret = stored, stored.get(SECRET, self._flags.secret)
            read = {name: _read(value) for name, value in stored.items() if name != SECRET}
            controls = {name: each for name, each in read.items() if each[1] > self._unix()}
            before, self._in_force = self._in_force, controls
            self._flags.set({name: value for name, (value, _) in controls.items()})
        for name, (value, _) in controls.items() - before.items():
            logger.warning("Control in force: %s", _in_words(name, value))
        for name in before.keys() - controls.keys():
            logger.warning("Control lifted: %s", _in_words(name, before[name][0]))

    def _described(self) -> dict[str, float]:
        """Those in force, in words, and when each lifts itself."""
        controls = sorted(self._in_force.items())
        return {_in_words(name, value): until for name, (value, until) in controls}

    def _note(self, action: str) -> None:
        """One that leaves nothing in force, for the log and the incident."""
        logger.warning("Control: %s", action)
        self._actions.append(Event(self._unix(), action[0].upper() + action[1:]))

    def _lately(self) -> list[Event]:
        return [event for event in self._actions.copy() if self._unix() - event.at < LATELY]

    def _forget(self) -> None:
        self._shared.forget()
        self._actions.clear()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def _caller_or_lane(pattern: str | None, caller: str | None, lanes: Iterable[str]) -> str | None:
    if (pattern is None) == (caller is None):
        raise TypeError("give either a pattern, such as 'GET /feed', or caller=")
    if caller is not None:
        return CALLER + _folded(settings.label("caller", caller))
    same = [x for x in lanes if isinstance(pattern, str) and _folded(x) == _folded(pattern)]
    return LANE + (pattern if pattern in same else same[0]) if same else None


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _read(stored: str) -> tuple[str, float]:
    value, _, until = stored.partition(_UNTIL)
    with contextlib.suppress(ValueError):
        return value, float(until)
    return value, math.inf


def _in_words(name: str, value: str) -> str:
    """As one types it."""
    if name.startswith(CALLER):
        return f"{DEGRADE}--{name}"
    if name.startswith(LANE):
        return DEGRADE + name.removeprefix(LANE)
    return f"mode {value}" if name == MODE else name
