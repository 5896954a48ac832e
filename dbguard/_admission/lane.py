"""The nouns of admission: tiers, lanes, permits and waiters."""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from dbguard._admission.breaker import Breaker
from dbguard._admission.recovery import Recovery
from dbguard._core.errors import Reason
from dbguard._core.policy import PROTECTED_WAIT, LaneSpec, Tier
from dbguard._core.shape import Shape

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
SOON = 0.025
EARLY = -1
"""The `task_id` of a permit whose request has yet to ask for its connection."""

Site = tuple[str, int]
"""A file and a line."""


PING = LaneSpec("ping", Tier.BACKGROUND)


class BucketCounts:
    """Durations counted by bucket, at a fraction of the cost of a Prometheus histogram.

    Append a duration to `recent`, and `fold` from time to time.
    """

    __slots__ = ("__weakref__", "buckets", "recent")

    def __init__(self) -> None:
        self.buckets = [(0, 0.0)] * (len(BUCKETS) + 1)
        """For each, how many durations it has and their sum. The list is replaced, not changed."""
        self.recent: list[float] = []

    @property
    def total(self) -> float:
        return sum(seconds for _, seconds in self.buckets) + sum(self.recent)

    def fold(self) -> None:
        if recent := self.recent:
            recent.sort()
            ends = [0, *(bisect_right(recent, bound) for bound in BUCKETS), len(recent)]
            self.add((end - start, sum(recent[start:end])) for start, end in pairwise(ends))
            recent.clear()

    def add(self, buckets: Iterable[tuple[int, float]]) -> None:
        self.buckets = [
            (a[0] + b[0], a[1] + b[1]) for a, b in zip(self.buckets, buckets, strict=True)
        ]


@dataclass(eq=False, slots=True)
class Lane:
    """One lane's standing at one gate."""

    spec: LaneSpec
    limit: int
    ceiling: int
    breaker: Breaker
    critical: bool = field(init=False)
    sheddable: bool = field(init=False)
    quick: float = field(init=False)
    """A hold shorter than this shows that the queue is moving."""
    proven: int = 1
    """Behind a pooler, how many it may hold while its work is slow."""
    held: int = 0
    waiting: int = 0
    queue: OrderedDict["Waiter", None] = field(default_factory=OrderedDict)
    first: OrderedDict["Waiter", None] = field(default_factory=OrderedDict)
    """Waiters that are part-way through their work. They go before `queue`."""
    mean_hold: float = 0.0
    """Of recent holds, in seconds, or 0 before the first."""
    mean_sql: float = 0.0
    refused: int = 0
    would_refuse: int = 0
    peak: int = 0
    """The greatest length of the present queue, reached at `grew_at`."""
    grew_at: float = -math.inf
    refusal_rate: float = 0.0
    """Refusals a second, as of `refused_at`."""
    refused_at: float = -math.inf
    moving_until: float = -math.inf
    cut_at: float = -math.inf
    moved_at: float = -math.inf
    """When it last returned a connection, or took its only one."""
    recovery: Recovery | None = None
    spare_until: float = -math.inf
    """While all holds are short, a newcomer's wait is too, so it may take the spare."""
    nests: bool = False
    """One of its requests has wanted two at once, and the spare may be its only way out."""
    stopped: bool = False
    """Its statements keep meeting their deadline, so it runs one at a time."""
    last_site: tuple[int, object, int, Site] | None = None
    """Where in the stack the adapter last found a `Site`."""
    waits: BucketCounts = field(default_factory=BucketCounts)
    holds: BucketCounts = field(default_factory=BucketCounts)

    def __post_init__(self) -> None:
        self.critical, self.sheddable = self.spec.tier is Tier.CRITICAL, self.spec.sheddable
        self.quick = max(self.spec.max_wait, PROTECTED_WAIT) / 2

    def head(self) -> "Waiter":
        return next(iter(self.first or self.queue))

    def holds_long(self, now: float, slack: float = 0.0) -> bool:
        """Whether it is not critical, and what it holds is unlikely to be back soon."""
        quick = 0 < self.mean_hold < PROTECTED_WAIT + slack
        return not (
            self.critical or (quick and now - self.moved_at < SOON + 2 * self.mean_hold + slack)
        )

    def next_served(self) -> "Waiter":
        """The newest, once slow work has more waiters than could be served within their wait.

        The oldest would be answered so late that their clients may have gone.
        """
        slow = self.sheddable and self.mean_hold > self.quick and not self.first
        if slow and self.waiting * self.mean_hold > 2 * self.limit * self.spec.max_wait:
            return next(reversed(self.queue))
        return self.head()

    def fold(self) -> None:
        self.waits.fold()
        self.holds.fold()

    def note_refusal(self, now: float) -> None:
        self.refusal_rate = self.refusal_rate * math.exp(self.refused_at - now) + 1
        self.refused_at = now

    def demand(self, hold: float, now: float) -> float:
        """The connections that the lane would hold if it were given all that it asks for."""
        refused = self.refusal_rate * math.exp(self.refused_at - now) * hold
        return self.held + self.waiting + refused


@dataclass(eq=False, slots=True)
class Permit:
    """The right to hold one connection.

    `owner` (the request) and `task_id` (0 for a thread) are numbers, not references. A reference
    could reach a leaked session and keep the garbage collector from returning its connection.
    """

    lane: Lane
    owner: int
    task_id: int
    asked: float
    granted: float
    since: float
    """When the connection was handed over, which is later if it had to be opened."""
    began: float = -math.inf
    running: Shape | None = None
    """The statement that has been running since `began`."""
    sql: float = 0.0
    """Seconds that its finished statements took."""
    wrote: bool = False
    """Its transaction has changes that may be rolled back."""
    overran: bool = False
    returned: bool = False
    settings: tuple[str, ...] = ()
    """Digests of the statements that have changed what its later ones see, such as `SET`."""
    session: Any = None
    """A weak reference to the session that uses it."""
    ping: bool = False
    """Whether its first query is to be preceded by a ping."""
    bounded: Any = None
    """What the adapter has done to the connection for the sake of a deadline."""
    site: Site | None = None
    """The app's line that took it, once it has its connection."""
    request: Any = None
    """A weak reference to the request or run that is to return it."""


@dataclass(eq=False, slots=True)
class Waiter:
    """A request for a permit. It ends with a `permit` or a `refusal`, never both."""

    lane: Lane
    owner: int
    task_id: int
    asked: float
    """When it came to the gate."""
    since: float
    """When it began to wait, which may have been in its lane's thread queue."""
    wake: Callable[[], bool] | None
    """None for a caller that must not wait."""
    must_finish: bool = False
    """It is part-way through work that a refusal would leave half done."""
    behind: int = 0
    """Requests that queue behind it for a thread."""
    shadow: bool = False
    """Its caller has gone ahead, since the gate only observes."""
    nested: bool = False
    """Its owner already holds a connection."""
    permit: Permit | None = None
    refusal: tuple[str, Reason] | None = None

    @property
    def sheddable(self) -> bool:
        return self.lane.sheddable and not self.must_finish
