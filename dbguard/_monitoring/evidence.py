"""What one worker's gates have found in the last two seconds, in a form that workers can add up."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dbguard._admission.backlog import LASTING
from dbguard._admission.controller import PING_TRIPS
from dbguard._core.lag import TURNS_PER_HOLD
from dbguard._core.policy import SLOW, LaneSpec
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.gates import RECENT, GateSnapshot, Hold, LaneSnapshot
from dbguard._monitoring.snapshot import Event, Holder, Inside, Statement
from dbguard._monitoring.words import place

LONGEST = 1.0
"""A hold weighs its age in seconds, up to this. So slow work outweighs its victims."""
SINGLED_OUT = 0.5
"""The least that one weighs if the gate blames its caller, its URL or its row."""
DOUBTFUL = 0.2
"""The factor for one that may only be waiting behind others, or that is in nobody's way."""
MOST = 0.6
"""The share of a whole that explains it."""
FADES = 1.0
"""Seconds over which a figure is averaged."""
LOOKS_APART = 0.5
"""Seconds between looks into the server."""
SLOWDOWN = 4.0
USUAL_AFTER = (30.0, 600.0)
"""Seconds after which a lane's cost counts as usual, if it has changed little, or much."""
MOST_USES = 24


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
    tier: str
    open: bool
    keys: int
    """For a cached route or function, how many different keys it has tried to load."""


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
    """The server's sessions that its slow holds use."""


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
    actions: list[Event] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)


class _Sample(NamedTuple):
    at: float
    uses: list[tuple[Use, int]]
    """Each with the URL that the gate blames, or 0."""
    piling: int
    sent: int


class Sampler:
    """Looks at one gate several times a second. One look would catch a culprit between holds."""

    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        self._samples: deque[_Sample] = deque(maxlen=100)
        self._slow: dict[LaneSpec, tuple[float, float, Work]] = {}
        """For each lane that is slow: since when, when that was last seen, and in what work."""
        self._sql: dict[LaneSpec, tuple[float, float, bool]] = {}
        """For each lane, the seconds of SQL in a hold: usually, of late, and if that is slowed."""
        self._others = self._unclaimed = self._lag = 0.0
        self._looked_at = self._inside_at = -math.inf

    def look(
        self,
        gate: GateSnapshot,
        shedding: set[LaneSpec],
        keys: Mapping[LaneSpec, int],
        lag: float,
        now: float,
    ) -> EngineEvidence:
        """`shedding` has the cached lanes that turn callers away, and `keys` what each loads."""
        inside, samples = gate.inside, self._samples
        self._slow = {s: seen for s, seen in self._slow.items() if now - seen[1] < 5 * RECENT}
        piling = [lane for lane in gate.lanes if lane.backed_up]
        pressed = {x.spec for x in gate.lanes if x.refused_ago < RECENT or x.breaker != "closed"}
        pressed |= {*shedding, *(lane.spec for lane in piling)}
        uses = [
            use
            for lane in gate.lanes
            for use in self._uses(gate, lane, lane.spec in pressed, lag, now)
        ]
        passed, self._looked_at = now - self._looked_at, now
        self._follow_others(inside, passed, now)
        self._lag = _towards(self._lag, max(lag, gate.lag), passed / FADES)
        if len(samples) > 1 and now - samples[-2].at < SLOW / 2:  # Somebody reads very often.
            samples.pop()
        sent = sum(hold.running_for > SLOW for hold in gate.holds)
        samples.append(_Sample(now, uses, sum(lane.waiting for lane in piling), sent))
        while now - samples[0].at > RECENT:
            samples.popleft()
        return EngineEvidence(
            gate.engine,
            gate.size,
            gate.capacity,
            gate.capacity - gate.shared,
            gate.allowed,
            gate.budget,
            sum(lane.waiting for lane in gate.lanes),
            gate.in_pool,
            gate.refused_ago < RECENT or bool(shedding),
            max(sample.piling for sample in samples),
            gate.overloaded or any(lane.breaker != "closed" for lane in gate.lanes),
            gate.cause * (gate.breaker != "closed"),
            gate.silent,
            gate.silent_for,
            gate.lost_ago < RECENT,
            gate.server_full_ago < RECENT,
            gate.pooled,
            gate.delayed,
            self._slowed(gate, PING_TRIPS * gate.ping + self._lag, passed)[:MOST_USES],
            gate.ping,
            self._lag,
            self._mean(now),
            {
                x.spec.name: LaneEvidence(
                    x.spec.tier.value, x.breaker != "closed", keys.get(x.spec, 0)
                )
                for x in gate.lanes
                if x.holds or x.spec in pressed or x.spec in self._slow
            },
            inside,
            self._others,
            self._unclaimed,
            max(sample.sent for sample in samples),
            {
                hold.session: Work(hold.lane.name, "idle", taken_at=place(hold.site))
                for hold in gate.holds
                if hold.slow and hold.session is not None
            },
        )

    def _follow_others(self, inside: Inside | None, passed: float, now: float) -> None:
        """The server is asked only now and then, so its last answer stands for a while."""
        if now - self._inside_at > 2 * RECENT:
            self._others = self._unclaimed = 0.0
        if inside is not None:
            self._inside_at = now
            self._others = _towards(self._others, inside.others_active, passed / LOOKS_APART)
            self._unclaimed = _towards(self._unclaimed, inside.own_slow, passed / LOOKS_APART)

    def _slowed(self, gate: GateSnapshot, excused: float, passed: float) -> list[str]:
        for spec, sql in gate.sql.items():
            usual, lately, slowed = self._sql.get(spec, (sql, sql, False))
            lately = _towards(lately, sql, passed / FADES)
            raised = lately > SLOWDOWN / 2 * usual
            slowed = raised and (slowed or lately > max(SLOWDOWN * usual, SLOW / 4 + excused))
            usual = _towards(usual, sql, passed / USUAL_AFTER[raised])
            self._sql[spec] = min(usual, lately), lately, slowed
        return [spec.name for spec in gate.sql if self._sql[spec][2]]

    def _uses(
        self, gate: GateSnapshot, lane: LaneSnapshot, pressed: bool, lag: float, now: float
    ) -> Iterator[tuple[Use, int]]:
        since, _, last = self._slow.get(lane.spec, (now, now, None))
        # A caller or URL explains nothing unless the lane's other requests are quick.
        mixed = lane.quick_at > since + SLOW
        for hold in sorted(lane.holds, key=lambda hold: hold.age):
            excused = not hold.blocks_loop and hold.age < TURNS_PER_HOLD * lag
            if excused or not (hold.slow or hold.blamed or hold.on_hot_row):
                yield Use(Work(lane.spec.name, "quick"), 1, 0, 0, hold.age), 0
                continue
            last = self._work(hold)
            self._slow[lane.spec] = since, now, last
            blamed = hold.blamed * mixed
            request = hold.request() if blamed > 0 and hold.request else None
            work = last._replace(
                caller=request and request.caller_name(), spot="row" if hold.on_hot_row else None
            )
            weight = min(hold.age, LONGEST)
            if blamed or hold.on_hot_row:
                weight = max(weight, SINGLED_OUT)
            elif not hold.slow:
                work, weight = Work(lane.spec.name, "quick"), 0
            elif not (hold.proved or hold.blocks_loop if work.activity == "sql" else pressed):
                weight *= DOUBTFUL
            yield Use(work, 1, 0, weight, hold.age, hold.proved), min(blamed, 0)
        if pressed and lane.all_slow and last is not None:
            # A lane that has been cut back holds little, but only for that reason.
            longest = max([lane.mean_hold, *(hold.age for hold in lane.holds)])
            wanted = min(lane.spec.limit or gate.capacity, gate.capacity)
            sure = lane.proved or last.activity != "sql"
            weight = wanted * min(longest, LONGEST) * (1 if sure else DOUBTFUL)
            if longest > max(SLOW, TURNS_PER_HOLD * lag):
                yield Use(last, 0, wanted, weight, longest), 0

    def _work(self, hold: Hold) -> Work:
        name, taken_at = hold.lane.name, place(hold.site)
        if hold.leaked or (hold.sql < hold.age / 2 and hold.running_for < LASTING):
            return Work(name, "leak" if hold.leaked else "idle", taken_at=taken_at)
        if hold.running is None:
            return Work(name, "sql", taken_at=taken_at)
        hold.running.traced |= hold.slow
        text = fingerprint(hold.running, self._dialect)
        return Work(name, "sql", None, None, text, place(hold.line), taken_at)

    def _mean(self, now: float) -> list[Use]:
        """The latest looks count most."""
        shares = [math.exp((sample.at - now) / FADES) for sample in self._samples]
        whole = sum(shares)
        seen = [
            (use, url, share / whole)
            for sample, share in zip(self._samples, shares, strict=True)
            for use, url in sample.uses
        ]
        by_lane, by_url = Counter[str](), Counter[tuple[str, int]]()
        for use, url, _ in seen:
            by_lane[use.work.lane] += use.weight  # type: ignore[assignment]
            by_url[use.work.lane, url] += use.weight  # type: ignore[assignment]
        sums: dict[Work, Use] = {}
        for use, url, share in seen:
            hot = url and by_url[use.work.lane, url] > MOST * by_lane[use.work.lane]
            work = use.work._replace(spot="URL") if hot else use.work
            total = sums.get(work) or Use(work)
            sums[work] = replace(
                total,
                held=total.held + use.held * share,
                wanted=total.wanted + use.wanted * share,
                weight=total.weight + use.weight * share,
                longest=max(total.longest, use.longest),
                proved=total.proved or use.proved,
            )
        return sorted(sums.values(), key=lambda use: -use.weight - use.held)[:MOST_USES]


def _towards(mean: float, value: float, time_constants: float) -> float:
    return value + (mean - value) * math.exp(-time_constants)
