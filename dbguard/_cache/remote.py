"""The interface of the shared cache, which is the store that all workers use, such as Redis."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from dbguard._core.waiting import Parker

NO_CAP = -1
LOOK_ONLY = 0
"""A cap that no load fits under, so that `begin` looks the key up without claiming it."""
UNLISTED = -2
"""A cap that takes neither a lease nor a place, for a load that nobody should wait for."""


@dataclass(eq=False, slots=True)
class Claim:
    """One load's claim to a key's lease, and to a place under its lane's cap."""

    key: str
    lane: str
    tags: tuple[str, ...] = ()
    version: str = ""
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
    took: float
    """Seconds that its load ran."""
    tags: tuple[str, ...] = ()
    """Tags that the entry inherited from entries that its load used. The claim has the rest."""


class Reply(NamedTuple):
    verdict: Literal["hit", "go", "busy", "full"]
    """hit: a fresh copy exists. go: granted. busy: another load has the lease. full: no place."""
    copy: Copy | None
    shedding_for: float
    moving_for: float


class Remote(Protocol):
    """The shared cache. No method raises, and each returns at once while it is unreachable."""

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
        """Look the key up, and claim it unless its entry is within `fresh_share` of its life."""

    async def finish(
        self, claim: Claim, parker: Parker, copy: Copy, *, kept: float, quick: bool
    ) -> None:
        """Store `copy` unless it is invalidated or a newer one exists, then release the claim."""

    def release(self, claim: Claim) -> None:
        """Release the claim without storing. This is harmless if the claim is not held."""

    def announce_shedding(self, lane: str) -> None: ...

    def remove(self, key: str) -> None: ...
