"""The records that the gate works with: lanes and holds."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec, Tier
from dbguard._gate.breaker import Breaker
from dbguard._gate.counts import BucketCounts

TICK = 0.025
"""Seconds between ticks. A tenth of `LATE` leaves time to notice a fault and to act on it."""
LATE = 0.25
"""Seconds of waiting that a person notices. Work that is shorter than this is never held back."""
LASTING = 1.0
"""Seconds over which demand is measured. What passes sooner is a burst."""

Stage = Literal["new", "waiting", "running", "ended", "refused"]
Rank = tuple[float, ...]


@dataclass(eq=False, slots=True)
class Lane:
    """One lane's state at one gate."""

    spec: LaneSpec
    breaker: Breaker
    limit: float = field(init=False)
    """The most connections that the user lets the lane hold."""
    critical: bool = field(init=False)
    held: int = 0
    waiting: int = 0
    refused: int = 0
    would_refuse: int = 0
    refused_at: float = -math.inf
    moved_at: float = -math.inf
    """When one of the lane's waiters last got a connection."""
    waits: BucketCounts = field(default_factory=BucketCounts)
    holds: BucketCounts = field(default_factory=BucketCounts)

    def __post_init__(self) -> None:
        self.limit = self.spec.limit or math.inf
        self.critical = self.spec.tier is Tier.CRITICAL


class Hold:
    """One checkout, from the moment that it is asked for until its connection returns.

    The defaults are on the class, so that a calm request sets only three fields. An adapter may
    subclass this to add its own.
    """

    # What the adapter says, before `Gate.ask` or in `Effects.identify`.
    caller: Hashable = None
    keys: tuple[Hashable, ...] = ()
    """What else may explain its cost: its URL, and the fields of its query and body."""
    refusable = False
    """It may be refused before the pool's timeout, as at the door."""
    underway = False
    """Its request has had a connection before, so it goes ahead of new requests."""
    has_fallback = False
    """A refusal would be answered with a stale copy or a fallback."""

    # What the adapter keeps up to date while the hold runs.
    cancellable = False
    """It is a read, so its running statement may be cancelled."""
    executing = False
    """A statement is running."""
    gone = False
    """Its client has left."""

    # What the gate says.
    stage: Stage = "new"
    refusal: Overloaded | None = None
    """Why it was refused or cancelled, or in observe mode would have been."""
    started = math.inf
    ended = math.inf
    identified = False
    nested = False
    """Its owner had another connection when it asked for this one."""
    seconds = 0.0
    """The forecast of its connection time."""
    price = 0.0
    """The forecast, raised if its caller asks for a large part of the pool."""
    culprit: Hashable = None
    """The blamed key that raises its forecast."""
    rank: Rank = ()

    def __init__(self, lane: Lane, owner: int, asked: float) -> None:
        """`owner` is the request's number. A reference could keep a leaked session alive."""
        self.lane = lane
        self.owner = owner
        self.asked = asked
