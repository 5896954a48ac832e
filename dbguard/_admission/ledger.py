"""What the workers of a fleet agree on: who has a share of slow work, and a few notes.

`budget.lua` does the same in Redis.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

BUDGET, ROOM = "budget", "room"
"""The notes that limit the shares."""
PRIVATE = "~"
"""A note whose name starts with this is sent only to those who ask for it."""
EVERY_NOTE = "*"
"""Among `Ask.reads`, it stands for all that are not private."""
STARVED = 2.0
"""Seconds after which the first in line has a share, if work that never asked has used them up."""


class Note(NamedTuple):
    value: str
    owner: str
    left: float
    """Seconds until it lapses."""


class Write(NamedTuple):
    name: str
    value: str
    lasts: float
    """0 removes the note."""
    force: bool = False
    """Otherwise another worker's note stands."""
    announce: bool = False
    """If the note comes or goes, or is forced to another value, idle workers are to hear of it."""


class Shares(NamedTuple):
    held: int
    """The worker's slow holds, and the shares that it has not used yet."""
    granted: int
    """Those of them that the ledger gave."""
    wanted: int
    pooled: bool
    """Then `ROOM` limits it too, and is one until a note says more."""
    lasts: float


class Ask(NamedTuple):
    shares: Shares | None
    writes: tuple[Write, ...] = ()
    reads: tuple[str, ...] = ()


class Reply(NamedTuple):
    notes: dict[str, Note]
    grant: int = 0
    others: int = 0
    """What other workers hold."""
    members: int = 0
    """The workers that hold or want a share."""
    queued: int = 0
    ahead: int = 0
    turns: int = 0
    """It changes whenever anybody is granted a share."""


class SharedLedger(Protocol):
    def exchange(self, worker: str, ask: Ask) -> Reply | None:
        """Blocks for a moment. None while it cannot be reached."""

    def news(self) -> object:
        """It changes with each announcement, and is cheap to read."""


@dataclass
class Ledger:
    rows: dict[str, tuple[int, int, float]] = field(default_factory=dict)
    """For each worker: held, granted, and when that lapses."""
    queue: dict[str, float] = field(default_factory=dict)
    """In order, with the time at which each joined."""
    notes: dict[str, tuple[str, str, float]] = field(default_factory=dict)
    turns: int = 0
    news: int = 0

    def exchange(self, worker: str, ask: Ask, now: float) -> Reply:
        self.notes = {name: note for name, note in self.notes.items() if note[2] > now}
        for write in ask.writes:
            self._write(worker, write, now)
        every = ask.shares or EVERY_NOTE in ask.reads
        notes = {
            name: Note(value, owner, until - now)
            for name, (value, owner, until) in self.notes.items()
            if name in ask.reads or (every and not name.startswith(PRIVATE))
        }
        return Reply(notes) if ask.shares is None else self._share(worker, ask.shares, notes, now)

    def _write(self, worker: str, write: Write, now: float) -> None:
        old = self.notes.get(write.name)
        if old is not None and old[1] != worker and not write.force:
            return
        self.notes.pop(write.name, None)
        if write.lasts:
            self.notes[write.name] = write.value, worker, now + write.lasts
        changed = old is not None and write.force and old[0] != write.value
        self.news += write.announce and (changed or bool(old) != bool(write.lasts))

    def _share(self, worker: str, shares: Shares, notes: dict[str, Note], now: float) -> Reply:
        self.rows = {name: row for name, row in self.rows.items() if row[2] > now or name == worker}
        self.queue = {name: at for name, at in self.queue.items() if name in self.rows}
        self.rows.pop(worker, None)
        others = sum(row[0] for row in self.rows.values())
        granted = sum(row[1] for row in self.rows.values())
        grant = ahead = 0
        if shares.wanted:
            since = self.queue.setdefault(worker, now)
            ahead = list(self.queue).index(worker)
            free = limit_of(notes, pooled=shares.pooled) - others - shares.held
            # Those ahead may be slow to ask again, so theirs are set aside.
            fair = min(free - ahead, shares.wanted * len(self.queue))
            grant = max(0, math.ceil(fair / len(self.queue))) if fair > 0 else 0
            if not (grant or ahead or granted or shares.granted) and now - since > STARVED:
                grant = 1
        if grant or not shares.wanted:
            self.queue.pop(worker, None)
        if 0 < grant < shares.wanted:
            ahead, self.queue[worker] = len(self.queue), now
        if shares.held or shares.wanted:
            self.rows[worker] = shares.held + grant, shares.granted + grant, now + shares.lasts
        self.turns += grant
        return Reply(notes, grant, others, len(self.rows), len(self.queue), ahead, self.turns)


def limit_of(notes: dict[str, Note], *, pooled: bool) -> float:
    return min(number(notes, BUDGET, math.inf), number(notes, ROOM, 1) if pooled else math.inf)


def number(notes: dict[str, Note], name: str, default: float) -> float:
    return float(notes[name].value) if name in notes else default
