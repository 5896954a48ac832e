"""The records that admission works with: lanes, flows, permits and waiters."""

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
"""How many holds a lane remembers: enough that a mix of quick and slow rarely looks all slow."""
EARLY = -1
"""The `task_id` of a permit whose request has yet to ask for its connection."""

Site = tuple[str, int]
"""A file and a line."""

PING = LaneSpec("ping", Tier.BACKGROUND)


class Rank(enum.IntEnum):
    """The order in which waiters are served, lowest first.

    Critical work comes first, then quick work, popular work, suspects on critical routes, other
    suspects, and look-ups of keys that a filter calls absent. To keep any rank from starving, one
    that holds no connection goes before those that do, as do suspects below `Scheduler.assured`.
    The last rank never moves up in this way.
    """

    CRITICAL = 0
    QUICK = 1
    POPULAR = 2
    """Several requests for its URL hold connections, but briefly, so the budget does not apply."""
    CRITICAL_SUSPECT = 3
    SUSPECT = 4
    UNKNOWN_KEY = 5


CRITICAL, QUICK, POPULAR, CRITICAL_SUSPECT, SUSPECT, UNKNOWN_KEY = Rank


@dataclass(eq=False, slots=True)
class Lane:
    """One lane's state at one gate."""

    spec: LaneSpec
    limit: int
    breaker: Breaker
    critical: bool = field(init=False)
    sheddable: bool = field(init=False)
    ordinary: bool = field(init=False)
    """The lane has no rank, limit or wait of its own, so its requests can share a plain queue."""
    rank: Rank = field(init=False)
    """The rank of the lane's requests that are not suspects."""
    permits: set["Permit"] = field(default_factory=set)
    flows: dict[Hashable, "Flow"] = field(default_factory=dict)
    queues: dict[Rank, FairQueue["Flow"]] = field(default_factory=dict)
    waiting: int = 0
    backlog: Backlog = field(default_factory=Backlog)
    verdicts: deque[int] = field(default_factory=lambda: deque(maxlen=VERDICTS))
    """Recent holds in a contended pool: `caller` for a quick one, `~caller` for a slow one."""
    step: int = 0
    step_at: float = -math.inf
    """Which of a request's checkouts the lane is judged by, and when that was last seen."""
    slow_run: int = 0
    """How many holds in a row were slow with no caller or URL to explain it."""
    quick_granted: float = -math.inf
    quick_at: float = -math.inf
    """When the lane's last quick hold began, and when it ended."""
    mixed_at: float = -math.inf
    """When a hold last turned slow although a later one had been quick."""
    trial_at: float = -math.inf
    next_passes_at: float = -math.inf
    """When the lane's open breaker will next let a request start."""
    mean_hold: float = 0.0
    """The moving average of hold times in seconds, or 0 before the first hold."""
    mean_sql: float = 0.0
    slow_hold: float = math.inf
    """Roughly the longest recent slow hold in seconds, or infinity if that is unknown."""
    stopped_at: float = -math.inf
    """When a statement of the lane was last cancelled, or kept from a hot row."""
    refused: int = 0
    would_refuse: int = 0
    overdue: "Permit | None" = None
    overdue_since: float = -math.inf
    """The last hold that was seen to last far longer than usual, and when it began."""
    proved: bool = False
    """One of the holds in `slow_run` was proved slow in itself (see `Permit.proved`)."""
    overruns: bool = False
    """The lane's statements keep running past their deadline, so its suspects run one at a time."""
    last_site: tuple[int, object, object, int, Site] | None = None
    """Where in the stack the adapter last found a `Site`, and the code that it called."""
    waits: BucketCounts = field(default_factory=BucketCounts)
    holds: BucketCounts = field(default_factory=BucketCounts)

    def __post_init__(self) -> None:
        self.critical, self.sheddable = self.spec.tier is Tier.CRITICAL, self.spec.sheddable
        self.rank = CRITICAL if self.critical else UNKNOWN_KEY if self.spec.unknown_keys else QUICK
        self.ordinary = self.sheddable and self.spec.limit is None and self.spec.wait is None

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
    """Waiters that hold a connection already or must finish their work. They go before `queue`."""
    queue: OrderedDict["Waiter", None] = field(default_factory=OrderedDict)

    def __len__(self) -> int:
        return len(self.first) + len(self.queue)

    def oldest(self) -> "Waiter":
        return next(iter(self.first or self.queue))


@dataclass(eq=False, slots=True)
class Cancel:
    """An attempt to stop a statement. Its connection must run nothing else until `over` is set."""

    refusal: Overloaded
    execution: Callable[[], Any]
    """A weak reference to the statement to stop."""
    began: float
    over: Signal = field(default_factory=Signal)
    """Set when the attempt has ended. Each retry gets a new signal."""
    again_at: float = -math.inf
    sent: bool = False
    unsure: bool = False
    """The cancel may still reach the server, so the connection must not be used again."""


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
    """The caller's number. Like `url`, it is looked up only when the pool is contended."""
    url: int = 0
    flow: Hashable = None
    """The key of the flow in which the request queued."""
    blamed: int | None = None
    """The caller or URL that makes this hold a suspect."""
    step: int = 0
    """How many checkouts its request had made before."""
    ended: float = math.inf
    """When the connection came back."""
    slow: bool = False
    overtaken: float = math.inf
    """When we first saw an answer to work that began after this hold became overdue."""
    proved: bool = False
    """The hold is slow in itself, and is not just waiting in a pooler or a stalled database."""
    shared: bool = False
    """The hold has used a share of the fleet's budget."""
    crowding: bool = False
    """The hold has no share, and quick work is stuck behind it in the pooler."""
    charged: float = 0.0
    chosen_at: float = -math.inf
    """When the hold was last chosen to be cancelled."""
    survived: bool = False
    """The hold had to be chosen a second time, so cancelling evidently does not end it."""
    cancel: Cancel | None = None
    rows: tuple[Hashable, ...] = ()
    """The rows that the hold has asked to lock while the pool was contended."""
    row: Hashable = None
    """The row that the running statement asks to lock."""
    row_busy_since: float = math.inf
    """Since when the last of `rows` has been locked without a break, by any transaction."""
    contended: bool = False
    """The hold has met a queue of other statements at one of its rows."""
    aborted: Any = None
    """The transaction in which a statement was refused, and the refusal."""
    began: float = -math.inf
    running: Shape | None = None
    """The statement that has been running since `began`."""
    line: Site | None = None
    """The app's line that sent that statement, if that was looked up."""
    runner: RequestContext | None = None
    """The context that sent that statement."""
    execution: Any = None
    """The adapter's handle on that statement."""
    due: float = math.inf
    """When that statement is to be stopped."""
    ending: bool = False
    """The connection is committing, rolling back, or handling one of dbguard's savepoints."""
    link: Any = None
    """The adapter's handle on its connection."""
    sql: float = 0.0
    """Seconds that its finished statements took."""
    wrote: bool = False
    """The transaction has uncommitted changes."""
    overran: bool = False
    cancelled: bool = False
    returned: bool = False
    lost: bool = False
    answered: bool = False
    settings: tuple[str, ...] = ()
    """Digests of statements, such as `SET`, that may change which row a later one means."""
    session: Any = None
    """A weak reference to the session that uses the connection."""
    ping: bool = False
    """Whether to send a ping before the first query."""
    bounded: Any = None
    """What the adapter has changed on the connection to enforce a deadline."""
    site: Site | None = None
    """The app's line that checked the connection out."""
    request: Any = None
    """A weak reference to the request or job run that must return the connection."""


@dataclass(eq=False, slots=True)
class Waiter:
    """A request for a permit. It ends with a `permit` or a `refusal`, never both."""

    lane: Lane
    owner: int
    task_id: int
    asked: float
    """When the request came to the gate."""
    since: float
    """When the request began to wait, which may have been before its handler started."""
    wake: Callable[[], bool] | None
    """Wakes the caller. None for a caller that cannot wait."""
    request: Callable[[], RequestContext | None]
    caller: int = 0
    url: int = 0
    step: int = 0
    sheddable: bool = False
    must_finish: bool = False
    """The request is part-way through work that a refusal would leave half done."""
    safe: bool = False
    """The request can be cancelled if it turns out to be slow."""
    has_substitute: bool = False
    provisional: bool = False
    """The request starts even if this wait times out, so a timeout is not counted as a refusal."""
    shadow: bool = False
    """The gate only observes, so the caller has gone ahead and this waiter queues in its place."""
    shadow_permit: Permit | None = None
    """The permit that a shadow waiter's caller holds meanwhile. A grant makes it the `permit`."""
    nested: bool = False
    """The request already holds a connection."""
    trial: bool = False
    key: Hashable = None
    rank: Rank = QUICK
    blamed: int | None = None
    flow: Flow | None = None
    permit: Permit | None = None
    refusal: Overloaded | None = None
