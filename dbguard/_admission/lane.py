"""The nouns of admission: lanes, flows, permits and waiters."""

import enum
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from dbguard._admission.backlog import Backlog
from dbguard._admission.breaker import Breaker
from dbguard._admission.counts import BucketCounts
from dbguard._admission.fair_queue import FairQueue
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.shape import Shape
from dbguard._core.waiting import Signal

VERDICTS = 32
"""Those that a lane remembers: enough that a mix of quick and slow rarely looks all slow."""
EARLY = -1
"""The `task_id` of a permit whose request has yet to ask for its connection."""

Site = tuple[str, int]
"""A file and a line."""

PING = LaneSpec("ping", Tier.BACKGROUND)


class Rank(enum.IntEnum):
    """The order of service."""

    CRITICAL = 0
    QUICK = 1
    CRITICAL_SUSPECT = 2
    SUSPECT = 3
    UNKNOWN_KEY = 4


CRITICAL, QUICK, CRITICAL_SUSPECT, SUSPECT, UNKNOWN_KEY = Rank


@dataclass(eq=False, slots=True)
class Lane:
    """One lane's standing at one gate."""

    spec: LaneSpec
    limit: int
    breaker: Breaker
    critical: bool = field(init=False)
    sheddable: bool = field(init=False)
    rank: Rank = field(init=False)
    """That of its requests that are not suspects."""
    permits: set["Permit"] = field(default_factory=set)
    flows: dict[Hashable, "Flow"] = field(default_factory=dict)
    queues: dict[Rank, FairQueue["Flow"]] = field(default_factory=dict)
    waiting: int = 0
    backlog: Backlog = field(default_factory=Backlog)
    verdicts: deque[int] = field(default_factory=lambda: deque(maxlen=VERDICTS))
    """While the pool is contended: the caller of each quick hold, and `~caller` of each slow."""
    step: int = 0
    step_at: float = -math.inf
    """Which checkout of its requests it is judged by, and when that one was last seen."""
    slow_run: int = 0
    """Holds in a row that were slow, and that no caller or URL explains."""
    quick_granted: float = -math.inf
    quick_at: float = -math.inf
    """When its last quick hold began, and when that ended."""
    mixed_at: float = -math.inf
    """When a hold last turned slow although a later one had been quick."""
    trial_at: float = -math.inf
    next_passes_at: float = -math.inf
    """When its open breaker next lets a request start."""
    mean_hold: float = 0.0
    """Of recent holds, in seconds, or 0 before the first."""
    mean_sql: float = 0.0
    slow_hold: float = math.inf
    """About the longest of its recent slow holds. Infinite while that is not known."""
    stopped_at: float = -math.inf
    """When one of its statements was last cancelled, or kept from a hot row."""
    refused: int = 0
    would_refuse: int = 0
    overdue: "Permit | None" = None
    overdue_since: float = -math.inf
    """The last hold that was seen to last far longer than usual, and when it began."""
    proved: bool = False
    """One of the holds of `slow_run` was."""
    overruns: bool = False
    """Its statements keep meeting their deadline, so its suspects run one at a time."""
    last_site: tuple[int, object, int, Site] | None = None
    """Where in the stack the adapter last found a `Site`."""
    waits: BucketCounts = field(default_factory=BucketCounts)
    holds: BucketCounts = field(default_factory=BucketCounts)

    def __post_init__(self) -> None:
        self.critical, self.sheddable = self.spec.tier is Tier.CRITICAL, self.spec.sheddable
        self.rank = CRITICAL if self.critical else UNKNOWN_KEY if self.spec.unknown_keys else QUICK

    @property
    def held(self) -> int:
        return len(self.permits)


@dataclass(eq=False, slots=True)
class Flow:
    """A lane's waiters with one key: a caller, a URL, or None for all the others."""

    lane: Lane
    key: Hashable
    rank: Rank
    mean_hold: float
    first: OrderedDict["Waiter", None] = field(default_factory=OrderedDict)
    """Waiters that are part-way through their work. They go before `queue`."""
    queue: OrderedDict["Waiter", None] = field(default_factory=OrderedDict)

    def __len__(self) -> int:
        return len(self.first) + len(self.queue)

    def oldest(self) -> "Waiter":
        return next(iter(self.first or self.queue))


@dataclass(eq=False, slots=True)
class Cancel:
    """An attempt to stop a statement. Its connection must run nothing else until it is `over`."""

    refusal: Overloaded
    execution: Callable[[], Any]
    """A weak reference to the statement that it is for."""
    began: float
    over: Signal = field(default_factory=Signal)
    """Each attempt has its own."""
    again_at: float = -math.inf
    sent: bool = False
    unsure: bool = False
    """It may yet arrive, so the connection must not be used again."""


@dataclass(eq=False, slots=True)
class Permit:
    """The right to hold one connection.

    `owner` (the request) and `task_id` (0 for a thread) are numbers, not references. A reference
    could reach a leaked session and keep the garbage collector from returning its connection.
    """

    lane: Lane
    owner: int
    task_id: int
    rank: Rank
    asked: float
    granted: float
    since: float
    """When the connection was handed over, which is later than `granted` if it had to be opened."""
    caller: int | None = None
    """Looked up only once the pool is contended, as is `url`."""
    url: int = 0
    flow: Hashable = None
    """The key under which it queued."""
    blamed: int | None = None
    """The caller or URL that makes it a suspect."""
    step: int = 0
    """How many checkouts its request had made before."""
    slow: bool = False
    overtaken: float = math.inf
    """When work that began after it was overdue had been answered."""
    proved: bool = False
    """It is slow in itself, and not for waiting in a pooler or in a stall."""
    shared: bool = False
    """It has used a share of the fleet's budget."""
    crowding: bool = False
    """It has none, and quick work is stuck behind it."""
    charged: float = 0.0
    chosen_at: float = -math.inf
    """When it was last chosen to be cancelled."""
    survived: bool = False
    """It has had to be chosen again, so it cannot be cancelled."""
    cancel: Cancel | None = None
    rows: tuple[Hashable, ...] = ()
    """Those that it has asked to lock while the pool was contended."""
    row: Hashable = None
    """The one that its running statement asks to lock."""
    row_busy_since: float = math.inf
    """Since when somebody has always held its last row."""
    contended: bool = False
    aborted: Any = None
    """The transaction in which a statement was refused, and the refusal."""
    began: float = -math.inf
    running: Shape | None = None
    """The statement that has been running since `began`."""
    line: Site | None = None
    """The app's line that sent that statement, if that was looked up."""
    runner: RequestContext | None = None
    """Whose statement that is."""
    execution: Any = None
    """The adapter's handle on that statement."""
    due: float = math.inf
    """When that statement is to be stopped."""
    ending: bool = False
    """It is committing or rolling back, or is at a savepoint of dbguard's."""
    link: Any = None
    """The adapter's handle on its connection."""
    sql: float = 0.0
    """Seconds that its finished statements took."""
    wrote: bool = False
    """Its transaction has changes that may be rolled back."""
    overran: bool = False
    cancelled: bool = False
    returned: bool = False
    lost: bool = False
    answered: bool = False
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
    """When it began to wait, which may have been ahead of its handler."""
    wake: Callable[[], bool] | None
    """None for a caller that must not wait."""
    request: Callable[[], RequestContext | None]
    caller: int = 0
    url: int = 0
    step: int = 0
    sheddable: bool = False
    must_finish: bool = False
    """It is part-way through work that a refusal would leave half done."""
    safe: bool = False
    """If it turns out slow, it can be cancelled."""
    provisional: bool = False
    """Its request goes on if it times out, so that counts as nothing."""
    shadow: bool = False
    """Its caller has gone ahead, since the gate only observes."""
    shadow_permit: Permit | None = None
    """What that caller holds meanwhile. It becomes the `permit`."""
    nested: bool = False
    """Its owner already holds a connection."""
    trial: bool = False
    key: Hashable = None
    rank: Rank = QUICK
    blamed: int | None = None
    flow: Flow | None = None
    permit: Permit | None = None
    refusal: Overloaded | None = None
