"""What one worker's gates have found in the last two seconds, in a form that workers can add up."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dbguard._monitoring.snapshot import Event, Holder, Inside, Remedy, Statement

LONGEST = 1.0
"""A hold's weight is its age in seconds, up to this, so slow work outweighs its quicker victims."""
SINGLED_OUT = 0.5
"""The least weight of a hold whose caller or URL the gate blames."""
DOUBTFUL = 0.2
"""The factor on the weight of a hold that may only be stuck behind others, or hinders nobody."""
MOST = 0.6
"""A caller or URL explains some slow work if it has more than this share of the weight."""


class Work(NamedTuple):
    """A kind of work. Holds that agree in all these fields are counted together."""

    lane: str
    activity: Literal["quick", "sql", "idle", "leak"]
    caller: str | None = None
    spot: Literal["URL", "row"] | None = None
    statement: str | None = None
    line: str | None = None
    taken_at: str | None = None


@dataclass(slots=True)
class Use:
    """The connections that one kind of work has used, on average."""

    work: Work
    held: float = 0.0
    wanted: float = 0.0
    """The further connections that it would hold if the gate let it."""
    weight: float = 0.0
    """How much it is to blame. Quick work weighs nothing."""
    longest: float = 0.0
    proved: bool = False
    """One of its holds was slow in itself, and no victim of a stall."""


@dataclass(slots=True)
class LaneEvidence:
    open: bool
    """Its breaker is open or probing."""
    waiting: int
    keys: int
    """For a cached route or function, how many different keys it has tried to load."""
    background: bool


@dataclass(slots=True)
class EngineEvidence:
    """One worker's view of one database. `GateSnapshot` explains the fields of the same name."""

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
    """The most requests that have lately waited in queues that keep growing."""
    recovering: bool
    """The gate still sees an overload, or has a lane's breaker open."""
    unreachable: str
    """Why the engine's breaker is open. It is empty while that is closed."""
    silent: bool
    silent_for: float
    lost: bool
    """A connection has lately failed, or could not be opened."""
    full: bool
    """The server has lately allowed no more connections."""
    pooled: bool
    delayed: bool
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
    """The long statements that the server sees under the app's role, which others may share."""
    sent: int
    """The most long statements that this worker has lately had running."""
    sessions: dict[int, Work]
    """The server's sessions that this worker's slow holds have lately used."""
    blocking: dict[int, float]
    """Seconds for which each blocker has been seen in one transaction. An unknown session is 0."""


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
    """By tier, the total of such requests a few seconds ago, and now."""
    critical: list[str] = field(default_factory=list)
    """The names of the critical lanes."""
    remedies: dict[str, Remedy] = field(default_factory=dict)
    """For each slow lane and running job, the control that would stop it."""
    actions: list[Event] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
