"""What the guard is doing about a cause, and what the operator can do."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dbguard._monitoring.evidence import EngineEvidence, Evidence
from dbguard._monitoring.snapshot import Blocker, Diagnosis, Remedy
from dbguard._monitoring.words import counted, duration, listed

MOST_REMEDIES = 20
"""The most commands that one diagnosis lists."""
REMEDY_MINUTES = 15
"""A suggested `degrade` lifts itself after this long, so that a forgotten one does no harm."""

_ADVICE = {
    "slow-sql": "Make the statement quicker, or give it a deadline.",
    "idle": "Close the session before the slow call.",
    "leak": "Close the session that this line opens. Restart the workers to get the others back.",
    "avalanche": "It passes as the keys are loaded. A job can keep them warm.",
    "job": "Make the job quicker, or its period longer.",
    "caller": "The other callers are served first. Ask this one to slow down, or shut it out.",
    "hot-spot": "Hold the row for less time, or spread the writes over several rows.",
    "busy-process": "Add workers or processors, or move the heavy code off the event loop.",
    "unreachable": "See to the database. Do not restart the app, which would lose its cache.",
    "saturated": "No control helps. Stop the other load, or see to the server.",
    "traffic": "Enlarge the pool, or cache the route.",
}


def remedy(action: str, target: str) -> Remedy:
    verb = action.removesuffix("-caller")
    words = ["dbguard", verb, target if verb == action else f"--caller={target}"]
    if verb != "degrade":
        return Remedy(action, target, None, shlex.join(words))
    words += ["--for", f"{REMEDY_MINUTES}m"]
    return Remedy(action, target, 60 * REMEDY_MINUTES, shlex.join(words))


def with_advice(diagnosis: Diagnosis, remedies: Iterable[Remedy] = ()) -> Diagnosis:
    """Add the advice for the diagnosis's kind, and each of `remedies` once."""
    distinct = list({each.command: each for each in remedies}.values())
    return replace(diagnosis, advice=_ADVICE[diagnosis.kind], remedies=distinct[:MOST_REMEDIES])


def for_lock(diagnosis: Diagnosis, blocker: Blocker, hidden: str) -> Diagnosis:
    """Add the advice for a lock. `hidden` says what the app's role needs to see its holder."""
    if blocker.session is None or blocker.transaction is None:
        return replace(diagnosis, advice=f"End the transaction that holds the lock. {hidden}")
    return replace(
        diagnosis,
        advice="Have its owner commit, or end the session, which rolls its transaction back.",
        remedies=[remedy("cancel", str(blocker.session))],
    )


def holder(blocker: Blocker, lane: str | None) -> str:
    """Say who holds a lock. `lane` is given if the session is one of the app's own."""
    if blocker.session is None:
        return "The app's role cannot see who holds it."
    who = [f"of {lane}"] if lane else [blocker.application, blocker.user and f"user {blocker.user}"]
    age = None if blocker.age is None else f"open for {duration(blocker.age)}"
    details = ", ".join(filter(None, [*who, blocker.state, age]))
    verb = "is held by" if blocker.certain else "is probably held by"
    return f"It {verb} session {blocker.session}{f' ({details})' if details else ''}."


def doing(diagnosis: Diagnosis, parts: Sequence[tuple[Evidence, EngineEvidence]]) -> str:
    """Say what the guard is doing. `parts` has each worker with its view of the database."""
    engines = [engine for _, engine in parts]
    capacity, said = sum(engine.capacity for engine in engines), []
    if diagnosis.kind == "unreachable":
        other = "is refused at once" if any(e.unreachable for e in engines) else "waits"
        return f"Protected routes give their stale copy or fallback. Other work {other}."
    budgets = [engine.budget for engine in engines if engine.budget is not None]
    allowed = min([sum(engine.allowed for engine in engines), *budgets])
    if allowed < capacity and diagnosis.kind != "traffic":
        said.append(f"It limits slow work to {allowed} of {capacity} connections.")
    if reserve := sum(engine.reserve for engine in engines):
        said.append(f"It keeps {reserve} for critical routes.")
    if waiting := sum(engine.waiting for engine in engines):
        said.append(f"It has {counted(waiting, 'request')} waiting.")
    if rate := sum(sum(worker.turned_away.values()) for worker, _ in parts):
        said.append(
            f"It gives {counted(max(1, rate), 'request')} a second a stale copy, a fallback or 503."
        )
    if open_ := sorted({name for e in engines for name, lane in e.lanes.items() if lane.open}):
        said.append(f"The breaker of {listed(open_)} is open, so slow requests there do not queue.")
    if in_pool := sum(engine.in_pool for engine in engines):
        said.append(f"The pool itself has {in_pool} waiting, let through in observe mode.")
    return " ".join(said)
