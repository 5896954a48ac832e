"""The waiters, in lines of like precedence and price, so that finding the next never scans them."""

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from operator import attrgetter

from dbguard._admission.forecast import MEMORY
from dbguard._admission.hold import BATCH, LATE, NOTICEABLE, TICK, Hold, Line

CRITICAL_NESTED, CRITICAL, NESTED, UNDERWAY, NEW, UNKNOWN_KEY = range(6)

_place = attrgetter("place")


def _line_for(hold: Hold, apart: bool) -> Line:
    lane = hold.lane
    if lane.critical and not hold.singled_out:
        precedence = CRITICAL_NESTED if hold.nested else CRITICAL
    elif hold.nested:
        precedence = NESTED
    elif lane.spec.unknown_keys:
        precedence = UNKNOWN_KEY
    else:
        precedence = UNDERWAY if hold.underway else NEW
    level = math.ceil(2 * math.log2(max(hold.price, TICK / 2) / LATE))
    return Line(precedence, level, hold.culprit, lane if apart else None)


class Queue:
    def __init__(self) -> None:
        self.waiting: dict[Hold, None] = {}
        self.nested: dict[Hold, None] = {}
        """The waiters whose owners hold a connection."""
        self._critical = 0
        self._lines: dict[Line, list[Hold]] = {}
        self._reviews: list[tuple[float, int, Hold]] = []
        self._numbers = itertools.count()

    @property
    def costly(self) -> int:
        return sum(len(holds) for line, holds in list(self._lines.items()) if line.level > 0)

    @property
    def culprits(self) -> set[Hashable]:
        """The blamed keys for which many are waiting."""
        return {line.culprit for line, holds in self._lines.items() if len(holds) > MEMORY}

    def has_claim_to_reserve(self, now: float) -> bool:
        """Whether any waiter is critical, or has waited for long enough that it might borrow."""
        return self._critical > 0 or now - next(iter(self.waiting)).asked >= NOTICEABLE

    def put(self, hold: Hold, *, apart: bool) -> None:
        """Add a waiter, or move it to the line for its new price, where it keeps its age."""
        line = _line_for(hold, apart)
        if hold.line is None:
            hold.place = hold.asked, next(self._numbers)
            self.waiting[hold] = None
            hold.lane.waiting += 1
            self._critical += hold.lane.critical
            if hold.nested:
                self.nested[hold] = None
        elif hold.line == line:
            return
        else:
            self._step_out(hold, hold.line)
        hold.line = line
        insort(self._lines.setdefault(line, []), hold, key=_place)

    def remove(self, hold: Hold) -> None:
        if hold.line is not None:
            self._step_out(hold, hold.line)
            del self.waiting[hold]
            self.nested.pop(hold, None)
            hold.line = None
            hold.lane.waiting -= 1
            self._critical -= hold.lane.critical

    def heads(self, now: float, *, overloaded: bool) -> list[Hold]:
        """The next waiter of each line, best first.

        They go in order of arrival, except that a costly waiter may be overtaken for about as
        long as it will hold. In an overload, those that can still be in time go first, and then
        the cheapest.
        """
        heads = []
        for line, holds in self._lines.items():
            if line.lane is not None and line.lane.held >= line.lane.limit:
                continue
            head = holds[0]
            late, rank = False, head.asked + max(0, head.price - LATE)
            if overloaded:
                # A request needs part of its time outside the queue.
                first = bisect_left(holds, (now - LATE * 2 / 3, 0), key=_place)
                late, rank = first == len(holds), line.level
                if not late and line.precedence >= NEW:
                    head = holds[first]
            heads.append((line.precedence, late, rank, head.place, head))
        return [each[-1] for each in sorted(heads)]

    def review_at(self, hold: Hold, when: float) -> None:
        heapq.heappush(self._reviews, (when, hold.place[1], hold))

    def due(self, now: float) -> Iterator[Hold]:
        """Yield the waiters whose review is due, but no more than one tick has time for."""
        found = 0
        while self._reviews and self._reviews[0][0] <= now and found < BATCH:
            if (hold := heapq.heappop(self._reviews)[-1]).line is not None:
                found += 1
                yield hold

    def _step_out(self, hold: Hold, line: Line) -> None:
        holds = self._lines[line]
        del holds[bisect_left(holds, hold.place, key=_place)]
        if not holds:
            del self._lines[line]
