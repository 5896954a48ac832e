"""The operator's live controls."""

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from dbguard._core import settings
from dbguard._core.flags import DEGRADE, MODE, PAUSE, Mode, RuntimeFlags, mode_of
from dbguard._core.log import logger
from dbguard._core.policy import UNDECLARED, Tier
from dbguard._core.rules import Rule, Target, check
from dbguard._core.tasks import running_loop

MOST_CONTROLS = 200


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
    """

    def __init__(
        self,
        flags: RuntimeFlags,
        shared: SharedControls,
        targets: Callable[[], list[Target]],
        jobs: Collection[str],
    ) -> None:
        self._flags = flags
        self._targets = targets
        self._jobs = jobs
        self._lanes: Callable[[], Mapping[str, Tier]] = dict
        """This process's lanes that are no routes, by name."""
        self._in_force: dict[str, str] = {}
        self._shared = shared
        shared.on_change = self._apply

    def degrade(self, pattern: str) -> bool:
        """Answer these routes without the app: from the cache, else the fallback, else 503."""
        rule = Rule.parse(pattern, UNDECLARED)
        if targets := self._targets():  # A process that serves nobody cannot check.
            check(rule, [t for t in targets if rule.matches(t) and not t.exempt], targets)
        return self._change(DEGRADE + rule.canonical, "on")

    def restore(self, pattern: str) -> bool:
        """Undo `degrade`."""
        name = Rule.parse(pattern, UNDECLARED).canonical
        self._flags.refresh()
        degraded = self._flags.degraded
        if degraded and name not in degraded:
            raise ValueError(f"{name!r} is not degraded; these are: {', '.join(sorted(degraded))}")
        return self._change(DEGRADE + name, "")

    def pause(self, job: str) -> bool:
        """Skip a job's runs, and end the one that is alive."""
        return self._change(PAUSE + self._job(job), "on")

    def resume(self, job: str) -> bool:
        """Undo `pause`."""
        return self._change(PAUSE + self._job(job), "")

    def set_mode(self, mode: Mode | None) -> bool:
        """Override the configured mode. None goes back to it."""
        return self._change(MODE, "" if mode is None else mode_of("mode", mode))

    def _job(self, name: str) -> str:
        """Redis also knows the jobs of other processes, such as cron's."""
        name, known = settings.label("job", name), {*self._jobs, *self._flags.paused}
        for each in (name, name.removeprefix("job ")):  # As the diagnosis calls it.
            if each in known or self._shared.knows_job(each):
                return each
        here = ", ".join(sorted(known)) or "none"
        raise ValueError(f"no job is called {name!r}; in this process there is {here}")

    def _change(self, name: str, value: str) -> bool:
        if value and name not in self._in_force and len(self._in_force) >= MOST_CONTROLS:
            raise ValueError(f"{MOST_CONTROLS} controls are in force already")
        return self._shared.change(name, value, wait=running_loop() is None)

    def _apply(self, controls: dict[str, str]) -> None:
        before, self._in_force = self._in_force, controls
        self._flags.set(controls)
        for name, value in controls.items() - before.items():
            logger.warning("Control in force: %s", _in_words(name, value))
        for name in before.keys() - controls.keys():
            logger.warning("Control lifted: %s", _in_words(name, before[name]))

    def _described(self) -> list[str]:
        return [_in_words(*control) for control in sorted(self._in_force.items())]

    def _forget(self) -> None:
        self._shared.forget()


def _in_words(name: str, value: str) -> str:
    return f"mode {value}" if name == MODE else name
