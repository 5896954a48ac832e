"""What the operator can do about a cause, and the sentences about locks and critical routes."""

import shlex
from collections.abc import Sequence

from dbguard._monitoring.harm import WINDOW
from dbguard._monitoring.snapshot import Blocker, Critical, Remedy
from dbguard._monitoring.words import counted, duration, listed

REMEDY_MINUTES = 15
"""A suggested `degrade` lifts itself after this long, so that a forgotten one does no harm."""

ADVICE = {
    "slow-sql": "Make the statement quicker, or give it a deadline.",
    "idle": "Close the session before the slow call.",
    "leak": "Close the session that this line opens. Restart the workers to get the others back.",
    "avalanche": "It passes as the keys are loaded. A job can keep them warm.",
    "job": "Make the job quicker, or its period longer.",
    "caller": "Ask this caller to slow down, or shut it out.",
    "hot-spot": "Hold the row for less time, or spread the writes over several rows.",
    "busy-process": "Add workers or processors, or move the heavy code off the event loop.",
    "unreachable": "See to the database. Do not restart the app, which would lose its cache.",
    "saturated": "No control helps. Stop the other load, or see to the server.",
    "traffic": "Enlarge the pool, or cache the busiest routes.",
    "lag": "Make the writer a job or a background lane, which dbguard holds back, or slow it down.",
    "read-only": "If this lasts, point the app's address at the new primary.",
    "degraded": "Lift that when you can.",
}
CONTAINED = "Nothing needs doing now, since all other requests are being served."
OBSERVING = "It only observes, and holds nothing back. In enforce mode it would act."


def remedy(action: str, target: str) -> Remedy:
    verb = action.removesuffix("-caller")
    words = ["dbguard", verb, target if verb == action else f"--caller={target}"]
    if verb != "degrade":
        return Remedy(action, target, None, shlex.join(words))
    words += ["--for", f"{REMEDY_MINUTES}m"]
    return Remedy(action, target, 60 * REMEDY_MINUTES, shlex.join(words))


def holder(blocker: Blocker, lane: str | None) -> str:
    """Say who holds a lock. `lane` is given if the session is one of the app's own."""
    if blocker.recovery:
        return "It was taken on the primary, and this replica only replays it."
    if blocker.session is None:
        return "The server does not tell the app's role who holds it."
    who = [f"of {lane}"] if lane else [blocker.application, blocker.user and f"user {blocker.user}"]
    age = None if blocker.age is None else f"open for {duration(blocker.age)}"
    details = ", ".join(filter(None, [*who, blocker.state, age]))
    return f"It is held by session {blocker.session}{f' ({details})' if details else ''}."


def critical(parts: Sequence[Critical]) -> Critical:
    """Add up the figures of several workers, and put the result into words."""
    if all(part.state == "none" for part in parts):
        return Critical()
    served, refused, failed, late = (
        sum(getattr(part, name) for part in parts)
        for name in ("served", "refused", "failed", "late")
    )
    degraded = sorted({name for part in parts for name in part.degraded})
    total = Critical("served", "", served, refused, failed, late, degraded)
    figures = [f"{counted(served, 'request')} answered"]
    figures += [f"{n} {how}" for n, how in ((refused, "refused"), (failed, "failed")) if n]
    account = f"{listed(figures)} in the last {WINDOW:.0f} s"
    account += f", with {late} waiting for over 1 s" * bool(late)
    if degraded:
        total.state = "down"
        total.sentence = f"An operator has degraded {listed(degraded)}: {account}."
    elif refused or failed or late:
        total.state = "partly" if served else "down"
        how = "served only in part" if served else "not being served"
        total.sentence = f"Critical routes are {how}: {account}."
    elif served:
        total.sentence = f"Critical routes are being served: {account}."
    else:
        total.state = "idle"
        total.sentence = f"Critical routes have had no request in the last {WINDOW:.0f} s."
    return total
