"""What the cache asks of the tier that the fleet shares."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from dbguard._core.waiting import Parker

NO_CAP = -1
LOOK_ONLY = 0
UNLISTED = -2
"""No cap and no lease: a load that nobody is to wait for."""


@dataclass(eq=False, slots=True)
class Claim:
    """One load's claim to a key's lease, and to a place under its lane's cap."""

    key: str
    lane: str
    tags: tuple[str, ...] = ()
    version: str = ""
    token: str = ""
    """Unique in the fleet, from the first `begin` on."""
    stamp: str = ""
    """The state of the tags when the claim was granted."""
    position: bytes = b""
    """The last event that this process had heard by then."""
    lease_until: float = math.inf
    """A load that hangs loses its lease, but keeps its place."""


class Copy(NamedTuple):
    payload: bytes
    miss: bool
    age: float
    life: float
    took: float
    """Seconds that its load ran."""
    tags: tuple[str, ...] = ()
    """Besides those of its claim."""


class Reply(NamedTuple):
    verdict: Literal["hit", "go", "busy", "full"]
    """A fresh copy; the claim is granted; another holds the lease; or the cap is reached."""
    copy: Copy | None
    shedding_for: float
    moving_for: float


class Remote(Protocol):
    """No method raises. While the tier is away, each returns at once."""

    workers: int
    """How many processes were last known to share it."""
    sizes: dict[str, int]

    @property
    def away(self) -> bool: ...

    async def begin(
        self,
        claim: Claim,
        parker: Parker,
        *,
        cap: int,
        ttl: float,
        fresh_share: float = 1.0,
        with_stale: bool = False,
    ) -> Reply | None:
        """Look the key up, and claim it unless it is fresh for `fresh_share` of its life."""

    async def finish(
        self, claim: Claim, parker: Parker, copy: Copy, *, kept: float, quick: bool
    ) -> None:
        """Store `copy` unless its tags have changed or a newer one is there, and let go."""

    def release(self, claim: Claim) -> None:
        """Let go without storing. It does no harm after `finish`, or for a claim never granted."""

    def announce_shedding(self, lane: str) -> None: ...

    def remove(self, key: str) -> None: ...
