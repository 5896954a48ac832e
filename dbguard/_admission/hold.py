"""The records that the gate works with: lanes and holds."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dbguard._admission.breaker import Breaker
from dbguard._admission.counts import BucketCounts
from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec, Tier

TICK = 0.025
"""Seconds between ticks. A tenth of `LATE` leaves time to notice a fault and to act on it."""
LATE = 0.25
"""Seconds of waiting that a person notices. Work that is shorter than this is never held back."""
NOTICEABLE = 0.05
"""Seconds of delay below which a difference is put down to noise."""
LASTING = 1.0
"""Seconds over which demand is measured. What passes sooner is a burst."""
FAR = 3.0
"""One hold is far longer than another at this multiple, which one in 25 reaches by chance."""
RECENT = 3.0
"""Seconds for which a hold or a cancel counts as evidence of how things stand."""
FOR_GOOD = 10.0
"""Seconds after which a connection, such as a listener's, is no longer expected back."""
BATCH = 256
"""The most arrivals, or waiters, that one tick looks at. That takes about a millisecond."""
TRACED = 100
"""For how many turns the app's line is looked up, at first and after something has been slow.

A count lasts long on a route that is rarely used, and costs a busy one little after a hiccup.
"""

Stage = Literal["new", "waiting", "running", "ended", "refused"]


@dataclass(eq=False, slots=True)
class Lane:
    """One lane's state at one gate."""

    spec: LaneSpec
    breaker: Breaker
    limit: float = field(init=False)
    """The most connections that the user lets the lane hold."""
    critical: bool = field(init=False)
    background: bool = field(init=False)
    yields: bool = field(init=False)
    """It is protected or in the background, so its work may be held back as a precaution."""
    nests: bool = False
    """One of its requests has needed two connections at once."""
    held: int = 0
    waiting: int = 0
    refused: int = 0
    would_refuse: int = 0
    refused_at: float = -math.inf
    overruns: bool = False
    """Its statements keep passing their deadline, so while its breaker is open they run singly."""
    moved_at: float = -math.inf
    """When one of the lane's waiters last got a connection."""
    to_trace: int = TRACED
    """For how many more checkouts the app's line is looked up."""
    waits: BucketCounts = field(default_factory=BucketCounts)
    holds: BucketCounts = field(default_factory=BucketCounts)

    def __post_init__(self) -> None:
        self.limit = self.spec.limit or math.inf
        self.critical = self.spec.tier is Tier.CRITICAL
        self.background = self.spec.tier is Tier.BACKGROUND
        self.yields = self.background or self.spec.tier is Tier.PROTECTED


class Line(NamedTuple):
    """What the waiters in one line of the queue have in common."""

    precedence: int
    level: int
    """The logarithm of their price."""
    culprit: Hashable
    lane: Lane | None
    """Their lane, if that may be what holds them back. They must not stand in others' way."""


class Hold:
    """One checkout, from the moment that it is asked for until its connection returns.

    The defaults are on the class, so that a calm request sets only a few fields. An adapter may
    subclass this to add its own.
    """

    # What the adapter says, before `Gate.ask`, and of its caller and keys in `Effects.identify`.
    caller: Hashable = None
    keys: tuple[Hashable, ...] = ()
    """What else may explain its cost: its URL, and the fields of its query and body."""
    earlier = 0
    """How many connections its request has had before."""
    idle = False
    """It is at the door, or is kept for a checkout that its request has yet to begin."""
    refusable = False
    """It may be refused before the pool's timeout, as at the door."""
    can_wait = True
    """False for sync code on an event loop."""
    underway = False
    """Its request has had a connection before, so it goes ahead of new requests."""
    nested = False
    """Its owner had another connection when it asked for this one."""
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
    overdue = False
    """It has lasted far longer than its route's holds usually do."""
    overran = False
    held_back = False
    """The gate only observes, and would otherwise have kept it waiting."""
    seconds = 0.0
    """The forecast of its connection time."""
    backlog = 0.0
    """The seconds of work that it added to the queue, which it takes off again when it starts."""
    price = 0.0
    """What starting it may cost. That is more than the forecast while its route is in doubt."""
    culprit: Hashable = None
    """The blamed key that raises its forecast."""
    costly = False
    """Its price is so high that it may be held back."""
    unusual = False
    """It is costly, and far more so than its route's requests usually are."""
    singled_out = False
    """It is costly because of its caller or a key, and not because of its route."""
    marks: tuple[Hashable, ...] = ()
    """What may be blamed for it: its keys, its caller, and its lane if the caller is new."""
    place: tuple[float, int] = (0.0, 0)
    line: Line | None = None
    """Where it stands in the queue."""

    # What monitoring has counted of it.
    counted = refusal_counted = False

    def __init__(self, lane: Lane, owner: int, asked: float) -> None:
        """`owner` is the request's number. A reference could keep a leaked session alive."""
        self.lane = lane
        self.owner = owner
        self.asked = asked

    def is_for_good(self, now: float) -> bool:
        """Whether its connection is not expected back, and so is no part of the pool.

        Listeners share the background lane with tasks, so there a second without SQL is enough.
        """
        resting = self.lane.background and not self.executing
        return now - self.started > (LASTING if resting else FOR_GOOD)

    def worth(self, now: float) -> float:
        """The price of a running hold, which may have outlasted it."""
        return max(self.price, now - self.started)
