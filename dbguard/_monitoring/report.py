"""What one worker tells the others. The diagnosis is made from such reports and nothing else."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dbguard._monitoring.snapshot import Critical, Inside, Kind, Lag, Remedy


class Subject(NamedTuple):
    """What the forecast puts a request's cost down to."""

    kind: Literal["route", "caller", "field"]
    name: str
    """The caller's name, or else the lane's. A URL or a field's value is never shown."""


class Doing(NamedTuple):
    """What a connection is held for."""

    activity: Literal["sql", "idle", "leak"] = "sql"
    statement: str | None = None
    line: str | None = None
    taken_at: str | None = None
    blocks_loop: bool = False


@dataclass(slots=True)
class Work:
    """The requests of one subject."""

    subject: Subject
    lanes: list[str]
    demand: float = 0.0
    """How many connections it would keep busy if it got all that it asks for."""
    slow: bool = False
    """It is slow in itself, and not just because everything is."""
    raised: bool = False
    """It is far slower than it used to be."""
    held: int = 0
    longest: float = 0.0
    doing: Doing = field(default_factory=Doing)


@dataclass(slots=True)
class EngineView:
    """One worker's view of one database."""

    engine: str
    size: int
    capacity: int
    reserve: int
    waiting: int
    works: list[Work]
    """The largest ones."""
    demand: float
    """That of all work together."""
    pressed: bool
    """The gate finds that the pool cannot do its work."""
    recent: bool
    """That was so a moment ago, if it is not now."""
    slowdown: float = 1.0
    """How many times as long as usual most routes take."""
    stalled: bool = False
    """Hardly any hold has lately ended in its usual time."""
    stuck: bool = False
    """None has for a second, although requests are waiting."""
    delayed: bool = False
    """Even cheap statements are late."""

    # What is known of the server.
    unreachable: str = ""
    """Why its breaker is open."""
    silent: str = ""
    """Why it seems to be unreachable, although the breaker is closed."""
    fills_pooler: bool = False
    """Slow work may have filled a pooler, which then seems unreachable."""
    full: bool = False
    """It allows no more connections."""
    read_only: bool = False
    lag: Lag | None = None
    """How far it is behind its primary, if that has lately been too far."""
    inside: Inside | None = None
    blocked_for: float = 0.0
    """Seconds for which the first of its blockers has been seen in one transaction."""
    takes_turns: bool = False
    """Another transaction was in that blocker's place just before."""
    long_statements: int = 0
    """The most that this worker has had running while the server's answer may have been made."""
    sessions: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """The server's sessions that this worker has held for long, each with its lane and line."""


@dataclass(slots=True)
class Verdict:
    """The diagnosis that a worker gave last. It stands for as long as it stays true."""

    kind: Kind
    culprit: str | None
    since: float
    """In Unix time. Workers copy this from each other, so they agree on which verdict is oldest."""
    worker: str
    """The worker that gave it first."""
    contained: bool = False
    seen_at: float = 0.0
    """When its cause was last seen."""

    @property
    def is_trouble(self) -> bool:
        return self.kind not in ("calm", "degraded", "off")


@dataclass(slots=True)
class Report:
    worker: str
    views: list[EngineView] = field(default_factory=list)
    verdict: Verdict | None = None
    lag: float = 0.0
    """Seconds by which its event loop runs late."""
    critical: Critical = field(default_factory=Critical)
    answered: int = 0
    turned_away: dict[str, int] = field(default_factory=dict)
    harmed: dict[str, int] = field(default_factory=dict)
    """Recent requests: all that ended, by route those without a real answer, and by lane those
    that were late or refused although no key is blamed for them."""
    loading: dict[str, int] = field(default_factory=dict)
    """For each cached lane, how many different keys it has lately tried to load."""
    jobs: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    """By lane, how long the run of a job has taken, and the job's period."""
    remedies: dict[str, Remedy] = field(default_factory=dict)
    """For each lane that may be blamed, the control that would stop it."""
    answers: list[str] = field(default_factory=list)
    """The latest requests for a snapshot that this worker has answered."""
