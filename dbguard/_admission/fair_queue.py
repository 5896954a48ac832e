"""A queue whose members take turns according to the connection time that they have used."""

import heapq
import itertools
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_order = itertools.count().__next__


class FairQueue(Generic[T]):
    """The member that has been charged least goes first. Each step is logarithmic.

    A newcomer starts at the members' mean, so it neither owes nor is owed anything.
    """

    __slots__ = ("_heap", "_mean", "members")

    def __init__(self) -> None:
        self.members: dict[T, tuple[float, int, T]] = {}
        self._heap: list[tuple[float, int, T]] = []
        """The heap may still hold old entries that `members` has replaced or removed."""
        self._mean = 0.0

    def add(self, member: T, *, ahead: bool = False) -> None:
        """Add `member` at the mean charge, or with `ahead` at the charge of the first member."""
        if member not in self.members:
            level = ahead and self.members
            self._push(member, self.members[self.first()][0] if level else self._mean)

    def remove(self, member: T) -> None:
        del self.members[member]
        if not self.members:
            self._heap.clear()

    def charge(self, member: T, seconds: float) -> None:
        # A member that is alone has nobody to yield to, so it is not charged.
        if len(members := self.members) > (member in members):
            self._mean += seconds / len(members)
            if member in members:
                self._push(member, members[member][0] + seconds)

    def first(self) -> T:
        heap = self._heap
        while self.members.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][2]

    def find(self, pick: Callable[[T], R | None]) -> R | None:
        """Call `pick` on the members in order, and return the first result that is not None."""
        passed: list[tuple[float, int, T]] = []
        found = None
        while len(passed) < len(self.members) and (found := pick(self.first())) is None:
            passed.append(heapq.heappop(self._heap))
        for entry in passed:
            heapq.heappush(self._heap, entry)
        return found

    def _push(self, member: T, charged: float) -> None:
        entry = self.members[member] = (charged, _order(), member)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 4 * len(self.members):
            self._heap = sorted(self.members.values())
