"""What each kind of statement has cost lately."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from dbguard._core.log import LogOnce
from dbguard._core.shape import VERB, WRITES, Shape

K = TypeVar("K")

WINDOW = 30.0
"""Costs are kept for this many seconds at least, and twice as long at most."""
SLOW = 1.0
"""Seconds from which a statement is logged as slow."""
MOST_ROWS = 1000
"""Rows of costs per window. Dearer statements get as many again, so a flood cannot hide them."""
CHEAP = 0.01
"""Seconds below which a statement gets none of those extra rows."""
BATCH = 128
"""How many ended statements may wait to be added up. One by one, that would cost far more."""
LONGEST_TEXT = 4096
"""Characters of a statement that are read to work out its shape."""
LONGEST_COLUMNS = 32_768
"""Characters of a SELECT's column list that do not count towards `LONGEST_TEXT`."""
REMEMBERED_BYTES = 2 << 20
"""The estimated size at which the tables of shapes are emptied."""

_WRITING = re.compile(rf"\b(?:{'|'.join(WRITES - {'REPLACE'})})\b", re.IGNORECASE)
_FROM = re.compile(r"\sFROM\s", re.IGNORECASE)
_VARYING = re.compile(r"'[^']*'|\b\d\w*")


OTHERS = Shape("", "")
OTHERS.fingerprint = "(other statements)"


@dataclass(slots=True)
class Cost:
    calls: int = 0
    seconds: float = 0.0
    slowest: float = 0.0


class StatementStats(Generic[K]):
    """Costs by shape and lane (`K`). There is no lock: at worst, a race loses one count."""

    def __init__(self, now: float) -> None:
        self.shapes: dict[str, Shape] = {}
        self.ended: deque[tuple[Shape, K, float, float, bool]] = deque()
        """The arguments for `add` of each statement or fetch that has ended since `catch_up`."""
        self.slow: deque[tuple[Shape, K, float]] = deque(maxlen=100)
        """Statements that took `SLOW` or longer, and are waiting to be logged."""
        self._alike: dict[tuple[str, str], Shape] = {}
        self._remembered = 0
        self._log = LogOnce("Statements")
        self._costs: dict[tuple[Shape, K], Cost] = {}
        self._earlier: dict[tuple[Shape, K], Cost] = {}
        self._turns_at = now + WINDOW
        self.answered_at = now

    def shape(self, statement: str) -> Shape:
        """Work out and remember the shape of a statement that is not yet in `shapes`."""
        found = VERB.match(statement)
        verb, length = found[1].upper() if found else "", LONGEST_TEXT
        if len(statement) > length and verb == "SELECT":
            tables = _FROM.search(statement, 0, LONGEST_COLUMNS)
            length += tables.start() if tables else 0
        start = statement[:length]
        if verb == "WITH":
            verb = "UPDATE" if _WRITING.search(statement) else "SELECT"
        if self._remembered > REMEMBERED_BYTES:
            self.shapes.clear()
            self._alike.clear()
            self._remembered = 0
        # Strip literals roughly, to keep the table small. This key is never shown.
        likeness = (verb, _VARYING.sub("", start))
        shape = self._alike.get(likeness)
        if shape is None:
            shape = self._alike[likeness] = Shape(verb, start)
            shape.whole = len(statement) <= length
            self._remembered += 2 * len(start) + 300
        if len(statement) < REMEMBERED_BYTES // 16:
            self.shapes[statement] = shape
            self._remembered += len(statement) + 100
        return shape

    def catch_up(self) -> None:
        """Add up what has ended. A request may call this after its commit, so it never raises."""
        try:
            for _ in range(len(self.ended)):
                self.add(*self.ended.popleft())
        except IndexError:
            pass  # Another thread has taken the last one.
        except Exception as error:
            self._log.problem("one could not be counted", error)

    def add(self, shape: Shape, lane: K, took: float, now: float, is_call: bool = True) -> None:
        self.answered_at = now
        if now >= self._turns_at:
            self._turn(now)
        cost = self._costs.get((shape, lane))
        if cost is None:
            room = len(self._costs) < (MOST_ROWS if took < CHEAP else 2 * MOST_ROWS)
            cost = self._costs.setdefault((shape if room else OTHERS, lane), Cost())
        cost.calls += is_call
        cost.seconds += took
        if took > cost.slowest:
            cost.slowest = took
        if took >= SLOW:
            self.slow.append((shape, lane, took))

    def recent(self, now: float) -> list[tuple[Shape, K, Cost]]:
        self.catch_up()
        if now >= self._turns_at:
            self._turn(now)
        rows = [*self._earlier.copy().items(), *self._costs.copy().items()]
        return [(shape, lane, cost) for (shape, lane), cost in rows]

    def clear(self) -> None:
        self._costs, self._earlier = {}, {}
        self.ended.clear()
        self.slow.clear()

    def _turn(self, now: float) -> None:
        self._earlier = self._costs if now < self._turns_at + WINDOW else {}
        self._costs = {}
        self._turns_at = now + WINDOW
