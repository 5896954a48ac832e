"""Carries out what the operator asks of the status app, and says what came of it."""

import contextlib
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal

from pydantic import BaseModel, Field

from dbguard._core.flags import DEGRADE, LANE, PAUSE, RuntimeFlags
from dbguard._core.policy import UNDECLARED, Tier
from dbguard._core.rules import Rule, Target
from dbguard._monitoring.advice import holder
from dbguard._monitoring.controls import Controls
from dbguard._monitoring.snapshot import Blocker, Snapshot
from dbguard._monitoring.words import counted, duration, listed

ENDED_WITHIN = 4.0
LONGEST = 365 * 86_400


class Action(BaseModel, str_strip_whitespace=True, extra="forbid"):
    action: Literal[
        "degrade",
        "restore",
        "degrade-caller",
        "restore-caller",
        "pause",
        "resume",
        "invalidate",
        "mode",
        "cancel",
    ]
    target: str = Field(min_length=1)
    seconds: float | None = Field(None, gt=0, le=LONGEST)
    confirm: str | None = None
    """What `Unconfirmed` has given."""


class Unconfirmed(Exception):
    """Nothing was done. Its text says what would be, if the action comes again with `confirm`."""

    def __init__(self, warning: str, confirm: str) -> None:
        super().__init__(warning)
        self.confirm = confirm


class Unknown(Exception):
    """It may or may not have been done."""


@dataclass
class Actions:
    controls: Controls
    flags: RuntimeFlags
    snapshot: Callable[[], Snapshot]
    invalidate: Callable[[str], tuple[bool, bool]]
    end_session: Callable[[str, Blocker, AbstractEventLoop], Future[bool]]
    redis: bool

    def run(self, action: Action, loop: AbstractEventLoop) -> tuple[bool, str]:
        """Blocks. Whether the fleet has it, and what was done. Raises ValueError for a mistake."""
        kind = action.action
        if action.seconds and kind not in ("degrade", "degrade-caller", "pause", "mode"):
            raise ValueError(f"{kind} leaves nothing in force, so it takes no duration.")
        if kind == "cancel":
            return True, self._cancel(action, loop)
        self.controls._keep_up()
        fleet, said = getattr(self, f"_{kind.partition('-')[0]}")(action)
        if fleet:
            reach = "Every worker has it." if self.redis else "Every worker on this host has it."
        elif self.redis:
            reach = (
                "Redis did not answer, so it is unknown whether the other workers have it yet. "
                "They get it when Redis is back."
            )
        else:
            reach = "It affects only the one worker that answered, whose log says why."
        return fleet, f"{said} {reach}"

    def _degrade(self, action: Action) -> tuple[bool, str]:
        controls, (pattern, caller) = self.controls, _subject(action)
        lanes, seen = dict(controls._lanes()), None
        if caller or not (controls._targets() and action.target.startswith(("/", "*"))):
            seen = self.snapshot()  # Other processes have lanes that this one has not.
            for lane in (each for each in seen.lanes if each.by_name):
                if lanes.get(lane.name) is not Tier.CRITICAL:
                    lanes[lane.name] = Tier(lane.tier)
        name = controls._name(pattern, caller, lanes)
        subject = name.partition(" ")[2]
        covered = {subject: lanes[subject]} if name.startswith(LANE) else controls._covered(name)
        if seen and name.startswith(DEGRADE) and not covered:  # This process serves no routes.
            covered = _matching(subject, seen)
        self._confirm(action, covered)
        again = (
            "was degraded already, and stays so" if name in controls._in_force else "is degraded"
        )
        fleet = controls._change(name, "on", action.seconds)
        if caller:
            said = f"Caller {caller} {again} on every route{_lasting(action)}."
            if seen and str(seen.diagnosis.culprit).casefold() != subject:
                said += " The diagnosis does not name that caller, so check its spelling."
        else:
            routes = f" It covers {listed(sorted(covered))}." * (
                list(covered) not in ([], [subject])
            )
            said = f"{subject} {again}{_lasting(action)}.{routes}"
        if not self.flags.enforcing:
            said += f" That has no effect while the mode is {self.flags.mode}."
        return fleet, said

    def _confirm(self, action: Action, covered: dict[str, Tier]) -> None:
        critical = sorted(lane for lane, tier in covered.items() if tier is Tier.CRITICAL)
        if critical and action.confirm != "critical":
            verb = "is" if len(critical) == 1 else "are"
            warning = f"{listed(critical)} {verb} critical, and would be refused from now on."
            raise Unconfirmed(warning, "critical")
        if action.action == "degrade-caller" and action.confirm != "address":
            with contextlib.suppress(ValueError):
                raise Unconfirmed(
                    f"{ip_address(action.target)} is an address. If it is that of a proxy, all "
                    "who come through it without a credential are refused, on critical routes too.",
                    "address",
                )

    def _restore(self, action: Action) -> tuple[bool, str]:
        name = self.controls._restored(*_subject(action))
        known = name in self.controls._in_force
        what = "is no longer degraded" if known else "was not degraded, so nothing has changed"
        return self.controls._change(name, ""), f"{action.target} {what}."

    def _pause(self, action: Action) -> tuple[bool, str]:
        job = self.controls._job(action.target)
        what = "was paused already, and stays so" if job in self.flags.paused else "is paused"
        fleet = self.controls.pause(job, duration=action.seconds)
        return fleet, f"Job {job} {what}{_lasting(action)}. A run that is alive is ended."

    def _resume(self, action: Action) -> tuple[bool, str]:
        job = self.controls._job(action.target)
        known = PAUSE + job in self.controls._in_force
        what = "runs again" if known else "was not paused, so nothing has changed"
        return self.controls.resume(job), f"Job {job} {what}."

    def _mode(self, action: Action) -> tuple[bool, str]:
        before, default = self.flags.mode, action.target.lower() == "default"
        fleet = self.controls.set_mode(None if default else action.target, duration=action.seconds)  # type: ignore[arg-type]
        change = "stays" if before == self.flags.mode else f"was {before}, and is now"
        lasting = ", as configured" if default else _lasting(action)
        return fleet, f"The mode {change} {self.flags.mode}{lasting}."

    def _invalidate(self, action: Action) -> tuple[bool, str]:
        self.controls._note("a tag was invalidated")  # The tag itself may name a customer.
        known, fleet = self.invalidate(action.target)
        where = (
            "in Redis or in the worker that answered"
            if self.redis
            else "in the worker that answered"
        )
        if known:
            return fleet, "The entries with that tag are removed."
        return fleet, f"No entry {where} had that tag. The invalidation was sent all the same."

    def _cancel(self, action: Action, loop: AbstractEventLoop) -> str:
        engine, blocker = self._blocker(action.target)
        transaction = f"{engine} {blocker.session} {blocker.transaction}"
        lost = "Its uncommitted changes" if blocker.wrote else "Its transaction"
        if action.confirm is None:
            last = f" Its last statement is: {blocker.statement}." * bool(blocker.statement)
            writes = "" if blocker.wrote else ", which has changed nothing so far,"
            raise Unconfirmed(
                f'A lock in "{engine}" has {counted(blocker.waiting, "session")} waiting. '
                f"{holder(blocker, None)}{last} {lost}{writes} will be rolled back, and its "
                "connection closed.",
                transaction,
            )
        moved_on = ValueError(
            f"Session {blocker.session} is no longer in that transaction, so it was left alone."
        )
        if action.confirm != transaction:
            raise moved_on
        ending = self.end_session(engine, blocker, loop)
        try:
            ended = ending.result(ENDED_WITHIN)
        except ValueError:
            raise
        except Exception:
            if ending.cancel():
                raise ValueError(
                    "The database could not be reached, so nothing was done."
                ) from None
            self.controls._note(f"session {blocker.session} was to be ended, with no answer")
            raise Unknown(
                f"The database did not answer, so it is unknown whether session {blocker.session} "
                "was ended."
            ) from None
        if not ended:
            raise moved_on
        self.controls._note(f"session {blocker.session} was ended")
        return f"Session {blocker.session} was ended. {lost} will have been rolled back."

    def _blocker(self, target: str) -> tuple[str, Blocker]:
        blockers = {
            str(blocker.session): (engine.name, blocker)
            for engine in self.snapshot().engines
            for blocker in (engine.inside.blockers if engine.inside else ())
            if blocker.transaction is not None
        }
        if (found := blockers.get(target.lower().removeprefix("session").strip())) is None:
            raise ValueError(
                f"Only a session that blocks others can be ended, and {target!r} is not one. "
                + (f"These are: {', '.join(blockers)}." if blockers else "None is known now.")
            )
        return found


def _subject(action: Action) -> tuple[str | None, str | None]:
    return (None, action.target) if action.action.endswith("caller") else (action.target, None)


def _matching(pattern: str, seen: Snapshot) -> dict[str, Tier]:
    """The routes that other workers have served."""
    rule, routes = Rule.parse(pattern, UNDECLARED), [x for x in seen.lanes if not x.by_name]
    names = ((x, *x.name.partition(" ")[::2]) for x in routes)
    found = {
        x.name: Tier(x.tier)
        for x, verb, path in names
        if path[:1] == "/" and rule.matches(Target(verb, path, ()))
    }
    if not found:
        lanes = listed(sorted({x.name for x in seen.lanes if x.by_name})) or "none"
        raise ValueError(
            f"{pattern!r} matches no route of GuardMiddleware's. A lane is degraded by its whole "
            f"name, and those in use are: {lanes}."
        )
    return found


def _lasting(action: Action) -> str:
    return f" for {duration(action.seconds)}" if action.seconds else " until you lift that"
