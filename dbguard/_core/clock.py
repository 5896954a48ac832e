"""The clock that all parts of a guard share, and that tests can move forward."""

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
        """Return `now` as Unix time, which people and other hosts can read."""
        return self.now() + time.time() - time.monotonic()
