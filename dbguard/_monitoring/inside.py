"""What the server's list of sessions says about locks, and about whose load it is."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dbguard._core.log import printable
from dbguard._core.shape import Shape
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.snapshot import Blocker, Inside, Migration, Program

MOST = 5
"""How many blockers and programs are reported. The operator acts on the worst."""
LONG = 0.25
"""Seconds after which a statement of the fleet's own would have been reported as slow."""


@dataclass(slots=True)
class Session:
    """One row of the server's list of sessions."""

    id: int | None
    own_role: bool = False
    user: str = ""
    application: str = ""
    state: str | None = None
    """This, `age` and `text` are None if the app's role may not see them."""
    age: float | None = None
    """Seconds since its transaction began."""
    text: str | None = None
    busy: bool = False
    busy_for: float = 0.0
    blocked_by: Sequence[int | None] = ()
    """None stands for a holder that the server does not name."""
    table: str | None = None
    """The table on which it waits for a lock."""
    wants_table: bool = False
    """It waits to lock that table as a whole, so all who come later wait for it."""
    transaction: str | None = None
    wrote: bool = False


@dataclass(slots=True)
class Sessions:
    own: Session
    """The session through which dbguard asked."""
    others: list[Session]
    hidden: str = ""
    """What the role lacks, if that hides anything."""
    standby: bool = False
    """The server replays another's locks, in a process that is not among the sessions."""


def inside(sessions: Sessions, dialect: str) -> Inside:
    name = sessions.own.application
    busy = [each for each in sessions.others if each.busy]
    alike = [each for each in busy if each.own_role and each.application == name]
    programs = Counter(_program(x) for x in busy if not (x.own_role and x.application == name))
    return Inside(
        _blockers(sessions, dialect),
        len(alike),
        programs.total(),
        [Program(*program, count) for program, count in programs.most_common(MOST)],
        sessions.hidden,
        sum(each.busy_for > LONG and not each.blocked_by for each in alike),
    )


@functools.lru_cache(4 * MOST)
def _fingerprint(text: str | None, dialect: str) -> str | None:
    return fingerprint(Shape("", text), dialect) if text else None


def _program(session: Session) -> tuple[str, str]:
    return printable(session.application), "" if session.own_role else printable(session.user)


def _blockers(sessions: Sessions, dialect: str) -> list[Blocker]:
    """Find the sessions that block others and wait for nobody, with all who queue behind each."""
    by_id, behind = {each.id: each for each in sessions.others}, defaultdict(list)
    for session in sessions.others:
        for other in session.blocked_by:
            behind[other].append(session)
    found = []
    for number, next_in_line in list(behind.items()):
        root = by_id.get(number) or Session(number)
        if root.blocked_by:
            continue
        queue, seen = list(next_in_line), {each.id for each in next_in_line}
        for waiter in queue:
            later = [each for each in behind[waiter.id] if each.id not in seen]
            seen.update(each.id for each in later)
            queue += later
        table = next((each.table for each in queue if each.table), None)
        recovery = sessions.standby and number not in by_id
        migrations = (
            Migration(each.id, *_program(each), _fingerprint(each.text, dialect))
            for each in queue
            if each.wants_table
        )
        found.append(
            Blocker(
                None if recovery else number,
                *_program(root),
                root.state,
                root.age,
                table and printable(table),
                _fingerprint(root.text, dialect),
                len(queue),
                max(each.busy_for for each in queue),
                number is not None,
                sum(each.own_role for each in queue),
                root.transaction,
                root.wrote,
                next(migrations, None),
                recovery,
            )
        )
    return sorted(found, key=lambda blocker: -blocker.waiting)[:MOST]
