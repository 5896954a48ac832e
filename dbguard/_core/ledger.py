"""What the workers of a fleet agree on: who has a share of slow work, and a few notes.

`budget.lua` does the same in Redis.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

BUDGET, ROOM = "budget", "room"
"""The names of the notes that limit the number of shares."""
PRIVATE = "~"
"""A note whose name starts with this is sent only to workers that ask for it by name."""
EVERY_NOTE = "*"
"""In `Ask.reads`, this asks for all notes that are not private."""
STARVED = 2.0
"""Seconds after which the first in line gets a share, if holds without one fill the budget."""


class Note(NamedTuple):
    value: str
    owner: str
    left: float
    """Seconds until the note expires."""


class Write(NamedTuple):
    name: str
    value: str
    lasts: float
    """Seconds for which the note is kept. 0 removes it."""
    force: bool = False
    """Whether to overwrite a note that another worker owns."""
    announce: bool = False
    """Whether to tell idle workers if the note is added, removed or forced to another value."""


class Shares(NamedTuple):
    held: int
    """The worker's slow holds, and the shares that it has not used yet."""
    granted: int
    """How many of `held` the ledger granted."""
    wanted: int
    pooled: bool
    """The worker is behind a pooler, so the `ROOM` note also limits it. That defaults to 1."""
    lasts: float


class Ask(NamedTuple):
    shares: Shares | None
    writes: tuple[Write, ...] = ()
    reads: tuple[str, ...] = ()


class Reply(NamedTuple):
    notes: dict[str, Note]
    grant: int = 0
    others: int = 0
    """The sum of the other workers' `Shares.held`."""
    members: int = 0
    """How many workers hold or want a share."""
    queued: int = 0
    ahead: int = 0
    turns: int = 0
    """A counter that changes whenever any worker is granted a share."""


class SharedLedger(Protocol):
    def exchange(self, worker: str, ask: Ask) -> Reply | None:
        """Send `ask` and block for the reply. Return None if the ledger cannot be reached."""

    def news(self) -> object:
        """Return a value that changes with each announcement. This is cheap to call."""


@dataclass
class Ledger:
    rows: dict[str, tuple[int, int, float]] = field(default_factory=dict)
    """For each worker: `Shares.held`, `Shares.granted`, and the time at which the row expires."""
    queue: dict[str, float] = field(default_factory=dict)
    """The workers that wait for a share, in order, each with the time at which it joined."""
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
            # Workers ahead in the line may be slow to ask again, so set a share aside for each.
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
