"""What an engine's adapter has lately seen of its database."""

import math
from dataclasses import dataclass

from dbguard._admission.permit import Permit
from dbguard._core.policy import SLOW


@dataclass(slots=True)
class Health:
    """Any thread may write these without a lock, since a race only loses one reading."""

    lost_at: float = -math.inf
    """When a connection last failed, or could not be opened."""
    full_at: float = -math.inf
    """When the server last allowed no more connections."""
    read_only_at: float = -math.inf
    """When a write last failed because the whole server is read-only."""
    answered_at: float = -math.inf
    """When a statement, the app's or dbguard's own, last succeeded."""
    answered_began: float = -math.inf
    """The latest start of any hold or ping that has had an answer."""

    def has_overtaken(self, permit: Permit, now: float) -> bool:
        """Whether later work has been answered, so that this hold is no victim of a stall.

        A hold that only queued ends at about the same time as the work behind it. The longer it
        queued, the less exact that is, so the margin grows with the wait.
        """
        if self.answered_began > permit.since + SLOW / 5:
            permit.overtaken = min(permit.overtaken, now)
            margin = min(max(SLOW / 5, (permit.overtaken - permit.since) / 2), 2 * SLOW)
            permit.proved |= now - permit.overtaken > margin
        return permit.proved
