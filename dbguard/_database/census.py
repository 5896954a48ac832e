"""Measures how much costly work a pooler can carry while it still has places for quick work.

A pooler gives no sign until it is full, and then critical work waits behind statements that may be
impossible to stop. So behind a pooler, the budget grows only into places that were found free.
"""

import math
from dataclasses import dataclass, field

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING
from dbguard._admission.permit import Slot
from dbguard._database.pings import OVERLAP, Pings
from dbguard._shared.store import Field, Store

ROOM = "room"
"""The field that says how much costly work the pooler can carry."""
COUNTING = "counting"
"""The field that lets one worker count, and keeps all from doing so after a full pooler."""
ENDS_WITHIN = 0.5
"""Seconds within which a count must end. A longer one has queued, and shows nothing."""
WIDEST = 8
"""The most statements in one count."""
MOST_LEFT = 4
"""A third of the places stay free for quick work, up to this many."""
LONGEST_PAUSE = 4.0
"""The most seconds between counts that find no more room."""
LASTS = 30.0
"""Seconds for which the result of a count stands."""


@dataclass(slots=True)
class _Count:
    """Short sleeps that are sent together. Each server session that runs one was a free place."""

    began: float
    used: int
    slots: list[Slot] = field(default_factory=list)
    sessions: set[object] = field(default_factory=set)


class Census:
    def __init__(self, admission: Admission, pings: Pings, store: Store, board: str) -> None:
        self._admission, self._pings, self._store, self._board = admission, pings, store, board
        self._count: _Count | None = None
        self._asked = False
        self._pause, self._due = 0.0, -math.inf

    @property
    def is_counting(self) -> bool:
        return self._count is not None

    def post(
        self, notes: dict[str, Field], budget: float, used: int, wanted: int, now: float
    ) -> None:
        """Publish a finished count, or ask for the turn to count if the room is all in demand."""
        room = room_in(notes)
        if (count := self._count) is not None:
            if not any(slot.stage == "running" for slot in count.slots):
                self._count = None
                # A hold that has ended meanwhile would be counted twice, and one beyond the room
                # may only have been queueing in the pooler.
                self._conclude(count, min(count.used, used, room), room, now)
            return
        short = wanted and room <= used + wanted and room < budget
        self._asked = bool(short) and COUNTING not in notes and now >= self._due
        if self._asked:
            turn = {COUNTING: self._store.worker.encode()}
            self._store.post(self._board, turn, ENDS_WITHIN, replace=False)

    def begin(self, notes: dict[str, Field], used: int, now: float) -> None:
        """Start to count, if this worker has got the turn."""
        asked, self._asked = self._asked, False
        if asked and COUNTING in notes and notes[COUNTING].value == self._store.worker.encode():
            count, waiting = _Count(now, used), len(self._admission.gate.waiting)
            width = _left(used + 3) + max(2, used // 2, waiting * (not self._pause))
            count.slots = self._pings.count_sessions(min(width, WIDEST), count.sessions)
            self._count = count if count.slots else None

    def _conclude(self, count: _Count, used: int, room: int, now: float) -> None:
        found, full = room, len(count.sessions) < len(count.slots)
        places = used + len(count.sessions)
        if now - count.began < ENDS_WITHIN and full:
            # The room may shrink, and it grows by two places at most.
            found = min(max(1, places - _left(places)), room + 2)
        elif now - count.began < ENDS_WITHIN:
            # A worker with few free connections cannot prove that many places are free.
            found = max(room, places - min(_left(places), max(2, len(count.slots) - 1)))
        least = LASTING if full else 4 * OVERLAP
        self._pause = 0.0 if found > room else min(max(least, 2 * self._pause), LONGEST_PAUSE)
        self._due = now + self._pause
        self._store.post(self._board, {ROOM: b"%d" % found}, LASTS)
        self._store.post(
            self._board, {COUNTING: b"" if full and self._pause else None}, self._pause
        )


def room_in(notes: dict[str, Field]) -> int:
    return int(notes[ROOM].value) if ROOM in notes else 1


def _left(places: int) -> int:
    return max(1, min(math.ceil(places / 3), MOST_LEFT))
