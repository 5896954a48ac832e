"""How a lane that was cut finds its level again, without harming the others at every try."""

import math

STEP = 0.2
CAUTIOUS_STEP = 2.0
FIRST_PAUSE = 4.0
LONGEST_PAUSE = 120.0
FORGOTTEN_AFTER = 5.0


class Recovery:
    """A raise that is followed by slowness is taken back, and tried again much later."""

    __slots__ = ("before", "changed_at", "harmful", "hold", "over_at", "pause", "raises", "stalled")

    def __init__(self) -> None:
        self.hold = math.inf
        """The lane's shortest mean hold at any cut."""
        self.harmful = 0
        """How many it held at its last cut."""
        self.before = 0
        """The limit before the last raise."""
        self.raises = 0
        self.pause = 0.0
        """Seconds before it may hold that many again. Zero until it has relapsed."""
        self.changed_at = -math.inf
        self.over_at = -math.inf
        """When it was last seen to hold more than its limit."""
        self.stalled = False
        """It has made even pings wait."""

    def outlived(self, calm_for: float) -> bool:
        return calm_for > 2 * self.pause + FORGOTTEN_AFTER

    def cut(self, used: int, hold: float, now: float, *, stalled: bool) -> int:
        """The new limit of a lane that makes use of `used`."""
        self.hold, self.harmful = min(self.hold, hold), used
        self.stalled |= stalled
        lower = used // 2
        if self.raises:
            self.pause = min(max(FIRST_PAUSE, 4 * self.pause), LONGEST_PAUSE)
            lower, self.harmful = self.before, max(used, self.before + 1)
        self.raises, self.changed_at, self.over_at = 0, now, now
        return max(1, lower)

    def raised(self, limit: int, calm_since: float, now: float) -> int:
        """What the limit may be raised to. There is evidence of calm from `calm_since` on."""
        wait = STEP
        if self.pause:
            wait = self.pause if limit + 1 == self.harmful else CAUTIOUS_STEP
        if now - self.changed_at < wait or calm_since < self.changed_at:
            return limit
        if self.pause and limit > self.harmful:
            self.pause, self.raises = 0.0, 0
        self.before, self.changed_at = limit, now
        self.raises += 1
        return limit + (1 if self.pause else max(1, self.raises - 1))
