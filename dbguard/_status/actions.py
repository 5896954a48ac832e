"""Carries out what the operator asks of the status app, and says what came of it."""

import contextlib
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal

from pydantic import BaseModel, Field

from dbguard._core.flags import DEGRADE, MODE, PAUSE, mode_of
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.rules import Target
from dbguard._monitoring.active_controls import ActiveControls, covered
from dbguard._monitoring.advice import holder
from dbguard._monitoring.snapshot import Blocker, Lane, Snapshot
from dbguard._monitoring.words import counted, duration, listed

ENDED_WITHIN = 4.0
"""Seconds that the database gets to end a session. The command and the page wait for 10."""
LONGEST = 365 * 86_400
"""The longest duration of a control, in seconds. A control without one lasts until it is lifted."""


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
    """The value that came with `Unconfirmed`, sent back to say yes."""


class Unconfirmed(Exception):
    """Nothing was done. Its text says what would be, if the action comes again with `confirm`."""

    def __init__(self, warning: str, confirm: str) -> None:
        super().__init__(warning)
        self.confirm = confirm


class Unknown(Exception):
    """The database did not answer, so the action may or may not have been carried out."""


@dataclass
class Actions:
    controls: ActiveControls
    snapshot: Callable[[], Snapshot]
    invalidate: Callable[[str], tuple[bool, bool]]
    """Returns whether any entry was known to have the tag, and whether the fleet has heard."""
    end_session: Callable[[str, Blocker, AbstractEventLoop], Future[bool]]
    redis: bool

    def run(self, action: Action, loop: AbstractEventLoop) -> tuple[bool, str]:
        """Carry out `action`, and return whether the fleet has it and what to tell the operator.

        It blocks, and raises ValueError for the operator's mistakes.
        """
        kind = action.action
        if action.seconds and kind not in ("degrade", "degrade-caller", "pause", "mode"):
            raise ValueError(f"{kind} leaves nothing in force, so it takes no duration.")
        if kind == "cancel":
            return True, self._cancel(action, loop)
        self.controls.refresh()
        carry_out = {
            "degrade": self._degrade,
            "degrade-caller": self._degrade_caller,
            "restore": self._restore,
            "restore-caller": self._restore,
            "pause": self._pause,
            "resume": self._resume,
            "mode": self._mode,
            "invalidate": self._invalidate,
        }[kind]
        fleet, said = carry_out(action)
        if kind.startswith("degrade") and not self.controls.flags.enforcing:
            said += f" That has no effect while the mode is {self.controls.flags.mode}."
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
        routes, named = self.controls.routes(), self.controls.lanes.named_tiers()
        if not (routes and action.target.startswith(("/", "*"))):
            lanes = self.snapshot().lanes  # Other processes may have lanes that this one lacks.
            routes = routes or _routes_among(lanes)
            for lane in lanes:
                if lane.by_name and named.get(lane.name) is not Tier.CRITICAL:
                    named[lane.name] = Tier(lane.tier)
        name = self.controls.to_degrade(action.target, None, named)
        subject, affected = name.partition(" ")[2], covered(name, routes, named)
        if name.startswith(DEGRADE) and not affected:
            raise ValueError(
                f"{subject!r} matches no route of GuardMiddleware's. A lane is degraded by its "
                f"whole name, and those in use are: {listed(sorted(named)) or 'none'}."
            )
        critical = sorted(lane for lane, tier in affected.items() if tier is Tier.CRITICAL)
        if critical and action.confirm != "critical":
            verb = "is" if len(critical) == 1 else "are"
            warning = f"{listed(critical)} {verb} critical, and would be refused from now on."
            raise Unconfirmed(warning, "critical")
        said = f"{subject} {self._becomes(name, 'degraded')}{_lasting(action)}."
        if list(affected) != [subject]:
            said += f" It covers {listed(sorted(affected))}."
        return self.controls.impose(name, action.seconds), said

    def _degrade_caller(self, action: Action) -> tuple[bool, str]:
        caller = action.target
        name = self.controls.to_degrade(None, caller, ())
        if action.confirm != "address":
            with contextlib.suppress(ValueError):  # It is no address.
                raise Unconfirmed(
                    f"{ip_address(caller)} is an address. If it is that of a proxy, all "
                    "who come through it without a credential are refused, on critical routes too.",
                    "address",
                )
        said = f"Caller {caller} {self._becomes(name, 'degraded')} on every route"
        said += f"{_lasting(action)}."
        if str(self.snapshot().diagnosis.culprit).casefold() != name.partition(" ")[2]:
            said += " The diagnosis does not name that caller, so check its spelling."
        return self.controls.impose(name, action.seconds), said

    def _restore(self, action: Action) -> tuple[bool, str]:
        if action.action == "restore-caller":
            name = self.controls.to_restore(None, action.target)
        else:
            name = self.controls.to_restore(action.target, None)
        known = name in self.controls.in_force
        what = "is no longer degraded" if known else "was not degraded, so nothing has changed"
        fleet, routes = self.controls.lift(name), self.controls.routes()
        freed = covered(name, routes, self.controls.lanes.named_tiers())
        if still := sorted(freed.keys() & self.controls.degraded().keys()):
            return fleet, f"That control is lifted, but another still degrades {listed(still)}."
        return fleet, f"{action.target} {what}."

    def _pause(self, action: Action) -> tuple[bool, str]:
        job = self.controls.find_job(action.target)
        what = self._becomes(PAUSE + job, "paused")
        fleet = self.controls.impose(PAUSE + job, action.seconds)
        return fleet, f"Job {job} {what}{_lasting(action)}. A run that is alive is ended."

    def _resume(self, action: Action) -> tuple[bool, str]:
        job = self.controls.find_job(action.target)
        known = PAUSE + job in self.controls.in_force
        what = "runs again" if known else "was not paused, so nothing has changed"
        return self.controls.lift(PAUSE + job), f"Job {job} {what}."

    def _mode(self, action: Action) -> tuple[bool, str]:
        flags = self.controls.flags
        before = flags.mode
        if action.target.lower() == "default":
            fleet, lasting = self.controls.lift(MODE), ", as configured"
        else:
            fleet = self.controls.impose(MODE, action.seconds, mode_of("mode", action.target))
            lasting = _lasting(action)
        change = "stays" if before == flags.mode else f"was {before}, and is now"
        return fleet, f"The mode {change} {flags.mode}{lasting}."

    def _becomes(self, control: str, state: str) -> str:
        again = control in self.controls.in_force
        return f"was {state} already, and stays so" if again else f"is {state}"

    def _invalidate(self, action: Action) -> tuple[bool, str]:
        self.controls.record_action("a tag was invalidated")  # The tag may name a customer.
        known, fleet = self.invalidate(action.target)
        where = f"in {'Redis or in ' if self.redis else ''}the worker that answered"
        if known:
            return fleet, "The entries with that tag are removed."
        return fleet, f"No entry {where} had that tag. The invalidation was sent all the same."

    def _cancel(self, action: Action, loop: AbstractEventLoop) -> str:
        engine, blocker = self._blocker(action.target)
        transaction = f"{engine} {blocker.session} {blocker.transaction}"
        lost = "Its uncommitted changes" if blocker.wrote else "Its transaction"
        if action.confirm is None:
            last = f" Its last statement is: {blocker.statement}." if blocker.statement else ""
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
            self.controls.record_action(
                f"session {blocker.session} was to be ended, with no answer"
            )
            raise Unknown(
                f"The database did not answer, so it is unknown whether session {blocker.session} "
                "was ended."
            ) from None
        if not ended:
            raise moved_on
        self.controls.record_action(f"session {blocker.session} was ended")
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


def _routes_among(lanes: list[Lane]) -> list[Target]:
    """Recover the routes of other workers from their lanes, for a process that serves none."""
    routes = []
    for lane in lanes:
        method, _, path = lane.name.partition(" ")
        if path.startswith("/") and not lane.by_name:
            routes.append(Target(method, path, (), LaneSpec(lane.name, Tier(lane.tier))))
    return routes


def _lasting(action: Action) -> str:
    return f" for {duration(action.seconds)}" if action.seconds else " until you lift that"
