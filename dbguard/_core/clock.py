"""A guard's time."""

import time
from time import monotonic


class Clock:
    """Monotonic seconds. Decisions are given `now`, and read no other clock."""

    __slots__ = ("ahead",)

    def __init__(self) -> None:
        self.ahead = 0.0
        """Seconds that `dbguard.testing.advance` has skipped."""

    def now(self) -> float:
        return monotonic() + self.ahead

    def unix(self) -> float:
        """`now`, as the moment that people and other hosts know it as."""
        return self.now() + time.time() - time.monotonic()
