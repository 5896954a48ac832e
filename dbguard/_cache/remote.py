"""The interface of the shared cache, which is the store that all workers use, such as Redis."""

import math
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from dbguard._core.waiting import Parker

NO_CAP = -1
LOOK_ONLY = 0
"""A cap that no load fits under, so that `begin` only tells whether the entry has changed."""
UNLISTED = -2
"""A cap that takes neither a lease nor a place, for a load that nobody should wait for."""


@dataclass(eq=False, slots=True)
class Claim:
    """One load's claim to a key's lease, and to a place under its lane's cap."""

    key: str
    lane: str
    tags: tuple[str, ...] = ()
    version: bytes = b""
    seen: bytes = b""
    """Identifies the entry that `read` last found. Empty if it found none."""
    token: str = ""
    """Identifies the claim across the fleet. The first `begin` sets it."""
    stamp: str = ""
    """The state of the tags when the claim was granted."""
    position: bytes = b""
    """How far this process had read the event stream when it asked for the claim."""
    lease_until: float = math.inf
    """When the load counts as hung. It then loses its lease, but keeps its place under the cap."""


class Copy(NamedTuple):
    payload: bytes
    miss: bool
    age: float
    life: float
    tags: tuple[str, ...] = ()
    """Tags that the entry inherited from entries that its load used. The claim has the rest."""


Verdict = Literal["changed", "go", "busy", "full"]
"""changed: read again. go: granted. busy: another load has the lease. full: no place."""


class Remote(Protocol):
    """The shared cache. No method raises, and each returns at once while it is unreachable."""

    workers: int
    """How many processes were last known to share it."""
    sizes: dict[str, int]

    @property
    def away(self) -> bool: ...

    def read(self, claim: Claim, parker: Parker) -> Awaitable[Copy | None]:
        """The key's entry, fresh or stale, unless it has been invalidated."""

    async def begin(self, claim: Claim, parker: Parker, cap: int) -> Verdict | None:
        """Claim the key, unless it has another entry than the one that `read` found."""

    async def finish(
        self, claim: Claim, parker: Parker, copy: Copy, *, took: float, kept: float
    ) -> None:
        """Store `copy` unless it is invalidated or a newer one exists, then release the claim.

        Its load `took` so many seconds, and it is to be `kept` for so many.
        """

    def release(self, claim: Claim) -> None:
        """Release the claim without storing. This is harmless if the claim is not held."""
