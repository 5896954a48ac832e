"""What one worker's gates have found in the last two seconds, in a form that workers can add up."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dbguard._monitoring.snapshot import Event, Holder, Inside, Statement

LONGEST = 1.0
"""A hold weighs its age in seconds, up to this. So slow work outweighs its victims."""
SINGLED_OUT = 0.5
"""The least that one weighs if the gate blames its caller, its URL or its row."""
DOUBTFUL = 0.2
"""The factor for one that may only be waiting behind others, or that is in nobody's way."""
MOST = 0.6
"""The share of a whole that explains it."""


class Work(NamedTuple):
    lane: str
    activity: Literal["quick", "sql", "idle", "leak"]
    caller: str | None = None
    spot: Literal["URL", "row"] | None = None
    statement: str | None = None
    line: str | None = None
    taken_at: str | None = None


@dataclass(slots=True)
class Use:
    """Of connections by one kind of work, on average."""

    work: Work
    held: float = 0.0
    wanted: float = 0.0
    """What it would hold besides, if the gate let it."""
    weight: float = 0.0
    longest: float = 0.0
    proved: bool = False


@dataclass(slots=True)
class LaneEvidence:
    open: bool
    waiting: int
    keys: int
    """For a cached route or function, how many different keys it has tried to load."""
    background: bool


@dataclass(slots=True)
class EngineEvidence:
    name: str
    size: int
    capacity: int
    reserve: int
    allowed: int
    budget: int | None
    waiting: int
    in_pool: int
    refusing: bool
    piling: int
    """The most that have lately waited in queues that keep growing."""
    recovering: bool
    """The gate still takes it for an overload, or has a breaker open."""
    unreachable: str
    """Why its breaker is open."""
    silent: bool
    silent_for: float
    lost: bool
    full: bool
    pooled: bool
    delayed: bool
    """Work of a known cost takes longer than it should."""
    slowed: list[str]
    """The lanes whose SQL takes several times as long as usual."""
    ping: float
    lag: float
    uses: list[Use]
    lanes: dict[str, LaneEvidence]
    inside: Inside | None
    others: float
    """The sessions that other programs have kept busy, on average."""
    unclaimed: float
    """Long statements of the app's own role, which may also be another program's."""
    sent: int
    """The most long statements that it has lately had running."""
    sessions: dict[int, Work]
    """The server's sessions that its slow holds have lately used."""
    blocking: dict[int, float]
    """For each blocker's session, or 0, for how long it has been seen in one transaction."""


@dataclass(slots=True)
class Evidence:
    worker: str
    engines: list[EngineEvidence] = field(default_factory=list)
    lag: float = 0.0
    jobs: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    """By lane, how long each running job has run, and its period."""
    turned_away: dict[str, float] = field(default_factory=dict)
    """By route, the requests a second that have had no real answer."""
    refused: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By tier, how many those had been a little while ago, and how many they are now."""
    critical: list[str] = field(default_factory=list)
    named: list[str] = field(default_factory=list)
    """Those of its engines' lanes that `guard.lane` has made."""
    actions: list[Event] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
