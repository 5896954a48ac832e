"""The operator's controls that are in force, and what they apply to.

A control has a name that says what it does, such as `degrade GET /feed`, `caller acme`,
`lane export`, `pause tidy` or `mode`. Its stored value is `on` or a mode, followed by the Unix
time at which it lapses, if it does.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping

from dbguard._core import settings
from dbguard._core.flags import CALLER, DEGRADE, LANE, MODE, SECRET, RuntimeFlags
from dbguard._core.log import logger
from dbguard._core.policy import UNDECLARED, Tier
from dbguard._core.route_state import AFTER_RESPONSE
from dbguard._core.rules import Rule, Target, check
from dbguard._core.settings import Duration
from dbguard._core.tasks import running_loop
from dbguard._jobs.job import LANE_PREFIX
from dbguard._jobs.lease import board_of
from dbguard._monitoring import advice
from dbguard._monitoring.catalog import LaneCatalog
from dbguard._monitoring.shared_controls import CONTROLS, SharedControls
from dbguard._monitoring.snapshot import Event, Remedy
from dbguard._shared.store import Store

MOST_CONTROLS = 200
"""Every worker reads all of them at each heartbeat, so a script must not add them without end."""
ACTION_REPORTED_FOR = 3.0
"""Seconds for which a worker repeats a one-off action, so that the incident is sure to get it."""
_UNTIL = " until "


class ActiveControls:
    def __init__(
        self,
        flags: RuntimeFlags,
        store: Store,
        lanes: LaneCatalog,
        routes: Callable[[], list[Target]],
        jobs: Collection[str],
        unix: Callable[[], float],
    ) -> None:
        self.flags, self.lanes, self.routes = flags, lanes, routes
        self.in_force: dict[str, tuple[str, float]] = {}
        """Each control's value, and the Unix time at which it lapses."""
        self._jobs, self._unix = jobs, unix
        self._stored: dict[str, str] = {}
        self._actions: deque[Event] = deque(maxlen=20)
        self._only_here: dict[str, str] = {}
        self._store = store
        self._shared = SharedControls(store, {SECRET: flags.secret}, self._apply)
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._shared.after_fork()

    def impose(self, name: str, duration: Duration | None, value: str = "on") -> bool:
        """Put a control in force, and return whether the whole fleet has it."""
        seconds = None if duration is None else settings.seconds("duration", duration)
        self.refresh()
        if value and name not in self.in_force and len(self.in_force) >= MOST_CONTROLS:
            raise ValueError(f"{MOST_CONTROLS} controls are in force already")
        lapsed = dict.fromkeys(self._stored.keys() - self.in_force.keys() - {SECRET}, "")
        if value and seconds is not None:
            value += f"{_UNTIL}{self._unix() + seconds:.3f}"
        return self._shared.change({**lapsed, name: value}, wait=running_loop() is None)

    def lift(self, name: str) -> bool:
        return self.impose(name, None, value="")

    def impose_here(self, name: str, value: str = "on") -> None:
        """Put a control in force in this guard alone, over those of the fleet. "" lifts it."""
        with self._lock:
            self._only_here = {key: x for key, x in {**self._only_here, name: value}.items() if x}
            self._apply(self._stored)

    def forget(self) -> None:
        self._only_here = {}
        self._shared.exchange()
        self._store.read(CONTROLS).wait()  # Replies come in order, so the exchange is then over.
        self._shared.change(dict.fromkeys(self._stored.keys() - {SECRET}, ""), wait=True)
        self._actions.clear()

    def refresh(self) -> None:
        """Take in other workers' changes, and lift what has lapsed, even while Redis is away."""
        self.flags.refresh()
        if self._shared.unsent and not self._store.remote:  # A host has no heartbeat to do this.
            self._shared.exchange()
        if any(until <= self._unix() for _, until in self.in_force.values()):
            with self._lock:
                self._apply(self._stored)

    def described(self) -> dict[str, float]:
        """Return each control in force as one types it, with the time at which it lapses."""
        controls = sorted(self.in_force.items())
        return {_in_words(name, value): until for name, (value, until) in controls}

    def record_action(self, action: str) -> None:
        """Report a one-off action, such as an invalidation, to the log and the open incident."""
        logger.warning("Control: %s", action)
        self._actions.append(Event(self._unix(), action[0].upper() + action[1:]))

    def recent_actions(self) -> list[Event]:
        since = self._unix() - ACTION_REPORTED_FOR
        return [event for event in self._actions.copy() if event.at > since]

    def to_degrade(self, pattern: str | None, caller: str | None, lanes: Iterable[str]) -> str:
        """Name the control that would degrade a caller, one of `lanes`, or matching routes."""
        if (name := _caller_or_lane(pattern, caller, lanes)) is not None:
            return name
        rule = Rule.parse(pattern, UNDECLARED)
        if routes := self.routes():  # A process that serves no app cannot check the pattern.
            check(rule, _matching(rule, routes), routes)
        return DEGRADE + rule.canonical

    def to_restore(self, pattern: str | None, caller: str | None) -> str:
        """Name the control to lift. Raise ValueError if it seems to be a slip for another."""
        self.refresh()
        lanes = [x for x in self.lanes.named_tiers() if x not in self.flags.degraded]
        name = _caller_or_lane(pattern, caller, [*self.flags.degraded_lanes, *lanes])
        name = name or DEGRADE + Rule.parse(pattern, UNDECLARED).canonical
        degraded = [each for each in self.in_force if each.startswith((DEGRADE, CALLER, LANE))]
        if degraded and name not in degraded:
            these = ", ".join(sorted(_in_words(x, "").removeprefix(DEGRADE) for x in degraded))
            raise ValueError(f"{name.partition(' ')[2]!r} is not degraded; these are: {these}")
        return name

    def find_job(self, name: str) -> str:
        """Return the job that the operator means. The name of its lane will do as well."""
        name, known = settings.label("job", name), {*self._jobs, *self.flags.paused}
        for each in (name, name.removeprefix(LANE_PREFIX)):
            if each in known or self._store.read(board_of(each)).wait():
                return each
        here = ", ".join(sorted(known)) or "none"
        raise ValueError(f"no job is called {name!r}; in this process there is {here}")

    def degraded(self) -> dict[str, Tier]:
        """Return the routes and named lanes of this process that the controls degrade."""
        found: dict[str, Tier] = {}
        for name in self.in_force:
            if name.startswith((DEGRADE, LANE)):
                found |= covered(name, self.routes(), self.lanes.named_tiers())
        return found

    def degraded_critical(self) -> list[str]:
        degraded = self.degraded() if self.flags.enforcing else {}
        return sorted(name for name, tier in degraded.items() if tier is Tier.CRITICAL)

    def remedies_for(self, lanes: Iterable[str]) -> dict[str, Remedy]:
        """For each of `lanes` whose work a control can stop, return that control."""
        patterns = {f"{route.method} {route.template}" for route in self.routes()}
        jobs = {LANE_PREFIX + job: job for job in list(self._jobs)}
        found = {}
        for lane in lanes:
            origin = lane.removesuffix(AFTER_RESPONSE)
            if origin in self.lanes.critical:
                continue
            if origin in patterns or origin in self.lanes.named:
                found[lane] = advice.remedy("degrade", origin)
            elif lane in jobs:
                found[lane] = advice.remedy("pause", jobs[lane])
        return found

    def not_in_force(self, remedies: list[Remedy]) -> list[Remedy]:
        """Leave out what the operator has done already, also by a wider pattern."""
        if not (remedies and self.in_force):
            return remedies
        flags = self.flags
        done = {
            "degrade": {*self.degraded(), *flags.degraded, *flags.degraded_lanes},
            "degrade-caller": {x.target for x in remedies if flags.shuts_out(x.target)},
            "pause": set(flags.paused),
        }
        return [each for each in remedies if each.target not in done.get(each.action, ())]

    def _apply(self, stored: dict[str, str]) -> None:
        with self._lock:
            self._stored, self.flags.secret = stored, stored.get(SECRET, self.flags.secret)
            every = stored | self._only_here
            read = {name: _parse(value) for name, value in every.items() if name != SECRET}
            controls = {name: each for name, each in read.items() if each[1] > self._unix()}
            before, self.in_force = self.in_force, controls
            self.flags.set({name: value for name, (value, _) in controls.items()})
        for name, (value, _) in controls.items() - before.items():
            logger.warning("Control in force: %s", _in_words(name, value))
        for name in before.keys() - controls.keys():
            logger.warning("Control lifted: %s", _in_words(name, before[name][0]))


def covered(control: str, routes: Iterable[Target], named: Mapping[str, Tier]) -> dict[str, Tier]:
    """Return the lanes that `control` degrades, among those of `routes` and the `named` ones."""
    if control.startswith(LANE):
        return {lane: tier for lane, tier in named.items() if LANE + lane == control}
    try:
        rule = Rule.parse(control.removeprefix(DEGRADE), UNDECLARED)
    except ValueError:  # The control is not about routes.
        return {}
    return {route.lane.name: route.lane.tier for route in _matching(rule, routes) if route.lane}


def _matching(rule: Rule, routes: Iterable[Target]) -> list[Target]:
    return [route for route in routes if rule.matches(route) and not route.exempt]


def _caller_or_lane(pattern: str | None, caller: str | None, lanes: Iterable[str]) -> str | None:
    """Name the control for a caller or for one of `lanes`. Return None if routes are meant."""
    if (pattern is None) == (caller is None):
        raise TypeError("give either a pattern, such as 'GET /feed', or caller=")
    if caller is not None:
        return CALLER + _folded(settings.label("caller", caller))
    same = [x for x in lanes if isinstance(pattern, str) and _folded(x) == _folded(pattern)]
    return LANE + (pattern if pattern in same else same[0]) if same else None


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _parse(stored: str) -> tuple[str, float]:
    value, _, until = stored.partition(_UNTIL)
    try:
        return value, float(until)
    except ValueError:
        return value, math.inf


def _in_words(name: str, value: str) -> str:
    """Write a control as one types it after `dbguard`."""
    if name.startswith(CALLER):
        return f"{DEGRADE}--{name}"
    if name.startswith(LANE):
        return DEGRADE + name.removeprefix(LANE)
    return f"mode {value}" if name == MODE else name
