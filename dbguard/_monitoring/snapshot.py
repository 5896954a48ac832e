"""Everything that the operator sees. Nothing in it holds a parameter, a literal or a URL."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal[
    "calm",
    "slow-sql",
    "idle",
    "leak",
    "avalanche",
    "job",
    "caller",
    "hot-spot",
    "lock",
    "busy-process",
    "unreachable",
    "saturated",
    "traffic",
    "lag",
    "read-only",
    "degraded",
    "off",
]


@dataclass(slots=True)
class Critical:
    """How the requests of critical routes have fared in the last few seconds."""

    state: Literal["none", "idle", "served", "partly", "down"] = "none"
    sentence: str = "No route is declared critical."
    served: int = 0
    refused: int = 0
    failed: int = 0
    late: int = 0
    """How many are waiting now, and have waited for over a second."""
    degraded: list[str] = field(default_factory=list)
    """The critical routes that an operator has degraded."""


@dataclass(slots=True)
class Remedy:
    """A control, as the status app takes it and as one types it."""

    action: str
    target: str
    seconds: float | None
    command: str


@dataclass(slots=True)
class Diagnosis:
    kind: Kind = "calm"
    sentence: str = "No overload."
    culprit: str | None = None
    """A lane, a caller, a session, a statement, a program or an engine."""
    critical: Critical = field(default_factory=Critical)
    statement: str | None = None
    line: str | None = None
    """Where the app sends that statement."""
    taken_at: str | None = None
    """Where the app takes the connection."""
    doing: str = ""
    """What the guard does about it."""
    advice: str = ""
    remedies: list[Remedy] = field(default_factory=list)
    workers: int = 0
    """How many workers' reports went into it."""
    contained: bool = False
    """The culprit harms hardly any other request, so nothing needs doing."""


@dataclass(slots=True)
class Migration:
    """A session that waits to lock a whole table, and so holds up all who come after it."""

    session: int | None
    application: str
    user: str
    statement: str | None


@dataclass(slots=True)
class Blocker:
    """The root of a lock queue. What the app's role may not see is None."""

    session: int | None
    """The process id, or the thread id in MySQL."""
    application: str
    user: str
    """Its database role, or empty if that is the app's own."""
    state: str | None
    age: float | None
    """Seconds since its transaction began."""
    table: str | None
    statement: str | None
    """The statement that it runs, or ran last."""
    waiting: int
    longest_wait: float
    certain: bool
    """False if the server does not say who holds the lock. `session` is then None."""
    own_waiting: int = 0
    """How many of the waiting sessions have the app's role."""
    transaction: str | None = None
    """Identifies its transaction, so that `cancel` can spare a session that has begun another."""
    wrote: bool = False
    migration: Migration | None = None
    recovery: bool = False
    """The lock was taken on the primary, and this standby replays it. It cannot be ended here."""


@dataclass(slots=True)
class Program:
    application: str
    user: str
    active: int


@dataclass(slots=True)
class Inside:
    """What the server said when it was last asked."""

    blockers: list[Blocker]
    own_active: int
    others_active: int
    programs: list[Program]
    """The other programs that keep the most sessions busy."""
    hidden: str
    """What to grant the app's role, if it cannot see everything."""
    own_slow: int = 0
    """How many of `own_active` have run for long without waiting for a lock. This includes any
    other program that has the app's role and application name."""


@dataclass(slots=True)
class Lag:
    """How far a replica is behind its primary."""

    primary: str
    seconds: float | None
    """None if that cannot be measured. `problem` then says why."""
    max_lag: float
    problem: str
    stuck: bool
    """It has replayed nothing for so long that nobody waits for it any more."""
    waiting: list[str]
    """The background lanes that wait for it, or in `observe` mode would."""
    writers: list[str]
    """The lanes that have lately spent the most time writing to the primary."""


@dataclass(slots=True)
class Engine:
    name: str
    pool_size: int
    capacity: int
    """Less than the pool's size while the server allows no more connections."""
    reserve: int
    held: int
    waiting: int
    breaker: str
    max_connections: int | None
    """The server's setting, as last read."""
    budget: int | None = None
    """The connections that slow work may hold in the whole fleet, while that is limited."""
    inside: Inside | None = None
    """The server is asked only while something is slow. Otherwise this is None."""
    lag: Lag | None = None
    """None unless it is a replica, and it or its primary is in use."""


@dataclass(slots=True)
class Lane:
    engine: str
    name: str
    tier: str
    held: int
    waiting: int
    limit: int
    breaker: str
    refused: int
    would_refuse: int
    """Checkouts that were let through in `observe` mode."""
    by_name: bool = False
    """It was made by `guard.lane`, so `degrade` takes its name."""


@dataclass(slots=True)
class Holder:
    engine: str
    lane: str
    age: float
    sql_share: float
    statement: str | None
    """The statement that is running, if any."""
    taken_at: str | None
    leaked: bool
    """Its request or run has ended, and it is idle."""
    worker: str = ""
    line: str | None = None
    """Where the app has sent `statement`."""


@dataclass(slots=True)
class Statement:
    engine: str
    fingerprint: str
    lanes: list[str]
    calls: int
    seconds: float
    slowest: float
    running: int
    line: str | None = None


@dataclass(slots=True)
class Cache:
    bytes: int = 0
    loading: int = 0
    redis: Literal["none", "up", "away"] = "none"
    redis_bytes: int = 0
    outcomes: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each cached route and function, its answers since start-up."""
    uncached: dict[str, str] = field(default_factory=dict)
    """For each route or function that could not cache some call, the reason and the way out."""


@dataclass(slots=True)
class Job:
    name: str
    every: float | None
    paused: bool
    running_for: float | None
    success_age: float | None
    counts: dict[str, int]


@dataclass(slots=True)
class Cause:
    at: float
    until: float
    diagnosis: Diagnosis
    refused: dict[str, int] = field(default_factory=dict)
    late: dict[str, int] = field(default_factory=dict)
    """By tier, its harm: the requests that got no real answer, and those that were late."""


@dataclass(slots=True)
class Event:
    at: float
    text: str


@dataclass(slots=True)
class Incident:
    id: str
    at: float
    ended: float | None
    """None while it lasts."""
    worker: str
    """The worker that began to record it."""
    diagnosis: Diagnosis
    """The diagnosis of the cause that lasted longest."""
    causes: list[Cause]
    refused: dict[str, int]
    """By tier, the requests that got a 503, a fallback or a stale copy."""
    controls: list[Event]
    holders: list[Holder]
    statements: list[Statement]
    late: dict[str, int] = field(default_factory=dict)
    """By tier, the requests that were late, whether or not their clients waited."""


@dataclass(slots=True)
class Snapshot:
    name: str
    at: float
    """Unix time, as are the other moments. Durations are seconds."""
    diagnosis: Diagnosis
    mode: str
    controls: list[str]
    """The controls in force, as one types them."""
    workers: list[str]
    """The workers whose figures are included."""
    workers_alive: int
    engines: list[Engine]
    lanes: list[Lane]
    holders: list[Holder]
    statements: list[Statement]
    cache: Cache
    jobs: list[Job]
    incidents: list[Incident]
    use: dict[int, dict[str, float]]
    """For each recent second, the connections that the busiest lanes held on average."""
    lifts: dict[str, float] = field(default_factory=dict)
    """When each of `controls` lifts itself, if it does."""


@dataclass(slots=True)
class Change:
    """What `enforce` would have done to the requests of one route, or of one caller on it."""

    route: str
    caller: str | None
    held_back: int = 0
    refused: int = 0
    cancelled: int = 0
    late: int = 0
    """Innocent requests that had to wait, and that it would have let go first."""


@dataclass(slots=True)
class Estimate:
    """What `enforce` would have changed in the incidents that were only observed."""

    sentence: str
    changes: list[Change]
