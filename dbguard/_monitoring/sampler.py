"""Turns looks at one gate into evidence."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from dbguard._admission.hold import LASTING
from dbguard._core.lag import TURNS_PER_HOLD
from dbguard._core.policy import SLOW, LaneSpec, Tier
from dbguard._monitoring.evidence import (
    DOUBTFUL,
    LONGEST,
    MOST,
    SINGLED_OUT,
    EngineEvidence,
    LaneEvidence,
    Use,
    Work,
)
from dbguard._monitoring.fingerprints import fingerprint
from dbguard._monitoring.gates import RECENT, GateSnapshot, Hold, LaneSnapshot
from dbguard._monitoring.inside import LONG
from dbguard._monitoring.slowdown import FADES, Slowdown, towards
from dbguard._monitoring.snapshot import Inside
from dbguard._monitoring.words import place

LOOKS_APART = 0.5
"""Seconds between the watcher's looks into the server, over which their figures are averaged."""
MOST_USES = 24
"""How many kinds of work a worker reports for one engine, which keeps its note small."""
SLOW_REMEMBERED = 5 * RECENT
"""Seconds for which a lane's slow work is remembered, since a lane that is shed holds little."""


class _Sample(NamedTuple):
    at: float
    uses: list[tuple[Use, Hold]]
    """Each use comes with its hold, whose caller or keys the gate may come to blame only later."""
    piling: int
    sent: int


class Sampler:
    """Averages the looks of the last two seconds, since one may catch a culprit between holds."""

    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        self._samples: deque[_Sample] = deque(maxlen=100)
        self._slow: dict[LaneSpec, tuple[float, float, Hold]] = {}
        """For each lane that is slow: since when, when that was last seen, and in which hold."""
        self._names: dict[Hashable, str | None] = {}
        """The names of the callers that the gate blames."""
        self._proved: dict[LaneSpec, float] = {}
        """When each lane last had a hold that was slow in itself."""
        self._slowdown = Slowdown()
        self._joined: dict[LaneSpec, tuple[float, float]] = {}
        """For each lane with a queue, its `newest`, and when that last rose."""
        self._sessions: dict[int, tuple[float, Work]] = {}
        """The server's sessions that slow holds have lately used: when, and for what work."""
        self._inside: Inside | None = None
        self._roots: dict[tuple[int | None, str | None], tuple[float, float]] = {}
        """When each blocker's transaction was first seen, and last."""
        self._others = self._unclaimed = self._lag = 0.0
        self._sent_at_answer = self._sent = 0.0
        """This worker's long statements when the server last answered: as counted, and smoothed."""
        self._looked_at = self._inside_at = self._delayed_at = self._frozen_at = -math.inf

    def look(
        self,
        gate: GateSnapshot,
        shedding: set[LaneSpec],
        keys: Mapping[LaneSpec, int],
        lag: float,
        now: float,
    ) -> EngineEvidence:
        """`shedding` has the cached lanes that turn callers away, and `keys` what each loads."""
        self._slow = {s: seen for s, seen in self._slow.items() if now - seen[1] < SLOW_REMEMBERED}
        if gate.delayed:
            self._delayed_at = now
        gate = self._excuse_stall(gate, now)
        samples, piling = self._samples, self._piling(gate, now)
        pressed = {x.spec for x in gate.lanes if x.refused_ago < RECENT or x.breaker != "closed"}
        pressed |= {*shedding, *(lane.spec for lane in piling)}
        uses = [
            use
            for lane in gate.lanes
            for use in self._uses(gate, lane, lane.spec in pressed, lag, now)
        ]
        passed, self._looked_at = now - self._looked_at, now
        self._lag = towards(self._lag, max(lag, gate.lag), passed / FADES)
        # Snapshots in quick succession replace each other, or they would outvote the rest.
        if len(samples) > 1 and now - samples[-2].at < SLOW / 2:
            samples.pop()
        sent = sum(hold.running_for > LONG - SLOW / 2 for hold in gate.holds)
        samples.append(_Sample(now, uses, sum(lane.waiting for lane in piling), sent))
        while now - samples[0].at > RECENT:
            samples.popleft()
        lately_sent = max(sample.sent for sample in samples)
        self._follow_server(gate.inside, lately_sent, passed, now)
        return EngineEvidence(
            name=gate.engine,
            size=gate.size,
            capacity=gate.capacity,
            reserve=gate.reserve,
            allowed=gate.allowed,
            budget=gate.budget,
            waiting=sum(lane.waiting for lane in gate.lanes),
            in_pool=gate.in_pool,
            refusing=gate.refused_ago < RECENT or bool(shedding),
            piling=max(sample.piling for sample in samples),
            recovering=gate.overloaded or any(lane.breaker != "closed" for lane in gate.lanes),
            unreachable="" if gate.breaker == "closed" else gate.cause,
            silent=gate.silent,
            silent_for=gate.silent_for,
            lost=gate.lost_ago < RECENT,
            full=gate.server_full_ago < RECENT,
            pooled=gate.pooled,
            delayed=now - self._delayed_at < RECENT,
            slowed=self._slowdown.look(gate, self._lag, passed)[:MOST_USES],
            ping=gate.ping,
            lag=self._lag,
            uses=self._mean(gate.blamed, now),
            lanes={
                x.spec.name: LaneEvidence(
                    open=x.breaker != "closed",
                    waiting=x.waiting,
                    keys=keys.get(x.spec, 0),
                    background=x.spec.tier is Tier.BACKGROUND,
                )
                for x in gate.lanes
                if x.holds or x.waiting or x.spec in pressed or x.spec in self._slow
            },
            inside=gate.inside,
            others=self._others,
            unclaimed=self._unclaimed,
            sent=max(lately_sent, math.ceil(self._sent)),
            sessions=self._own_sessions(gate, now),
            blocking={n or 0: last - first for (n, _), (first, last) in self._roots.items()},
        )

    def _excuse_stall(self, gate: GateSnapshot, now: float) -> GateSnapshot:
        """Just after a stall of the whole database, forget the slow work, which was innocent."""
        if gate.silent and not any(hold.proved for hold in gate.holds):
            self._frozen_at = now
        elif now - self._frozen_at < LASTING:
            blank = (sample._replace(uses=[], piling=0) for sample in self._samples)
            self._samples = deque(blank, self._samples.maxlen)
            self._slow.clear()
            return replace(gate, lanes=[])
        return gate

    def _own_sessions(self, gate: GateSnapshot, now: float) -> dict[int, Work]:
        """Return the sessions of recent slow holds too, since the server's answer may be old."""
        known = {n: seen for n, seen in self._sessions.items() if now - seen[0] < 2 * RECENT}
        for hold in (each for each in gate.holds if each.slow and each.session is not None):
            known[hold.session or 0] = now, Work(hold.lane.name, "idle", taken_at=place(hold.site))
        self._sessions = known
        return {session: work for session, (_, work) in known.items()}

    def _piling(self, gate: GateSnapshot, now: float) -> list[LaneSnapshot]:
        """Return the lanes whose long queues are still being joined, unlike that of a burst."""
        before, self._joined = self._joined, {}
        for lane in (each for each in gate.lanes if each.waiting):
            newest, at = before.get(lane.spec, (-1, now))
            self._joined[lane.spec] = (lane.newest, now) if lane.newest > newest else (newest, at)
        joined = {spec for spec, (_, at) in self._joined.items() if now - at < LASTING * 2 / 3}
        return [lane for lane in gate.lanes if lane.backed_up and lane.spec in joined]

    def _follow_server(self, inside: Inside | None, sent: int, passed: float, now: float) -> None:
        """Take in the server's answer. It is asked only now and then, so one stands for a while.

        This worker's own long statements are in that answer, so their number stands as long.
        """
        if now - self._inside_at > 2 * RECENT:
            self._others = self._unclaimed = self._sent = 0.0
        if inside is not None and inside is not self._inside:
            self._sent_at_answer = sent
            roots = ((each.session, each.transaction) for each in inside.blockers)
            self._roots = {root: (self._roots.get(root, (now,))[0], now) for root in roots}
        if inside is not None:
            self._inside, self._inside_at = inside, now
            self._others = towards(self._others, inside.others_active, passed / LOOKS_APART)
            self._unclaimed = towards(self._unclaimed, inside.own_slow, passed / LOOKS_APART)
            self._sent = towards(self._sent, self._sent_at_answer, passed / LOOKS_APART)

    def _uses(
        self, gate: GateSnapshot, lane: LaneSnapshot, pressed: bool, lag: float, now: float
    ) -> Iterator[tuple[Use, Hold]]:
        """Yield a use for each hold, with its weight, and one for what the lane is kept from."""
        since, seen_at, last = self._slow.get(lane.spec, (now, now, None))
        since = since if now - seen_at < LASTING else now
        for hold in sorted(lane.holds, key=lambda hold: hold.age):
            # In a busy process, a hold is long just from waiting for its turns on the loop.
            excused = not hold.blocks_loop and hold.age < TURNS_PER_HOLD * lag
            blamed = not gate.blamed.isdisjoint((hold.caller, *hold.keys))
            if excused or not (hold.slow or blamed):
                yield Use(Work(lane.spec.name, "quick"), 1, 0, 0, hold.age), hold
                continue
            work, weight, last = self._work(hold), min(hold.age, LONGEST), hold
            self._slow[lane.spec] = since, now, hold
            if hold.proved:
                self._proved[lane.spec] = now
            if hold.caller in gate.blamed and (request := hold.request and hold.request()):
                self._names[hold.caller] = request.caller_name() or self._names.get(hold.caller)
            if blamed:
                weight = max(weight, SINGLED_OUT)
            elif not (hold.proved or hold.blocks_loop if work.activity == "sql" else pressed):
                weight *= DOUBTFUL
            yield Use(work, 1, 0, weight, hold.age, hold.proved), hold
        if pressed and lane.all_slow and last is not None:
            # A lane that the gate has cut back holds little, so count what it would hold.
            work, longest = self._work(last), max([lane.mean_hold, *(x.age for x in lane.holds)])
            wanted = min(lane.spec.limit or gate.capacity, gate.capacity)
            sure = self._proved.get(lane.spec, -math.inf) >= since or work.activity != "sql"
            weight = wanted * min(longest, LONGEST) * (1 if sure else DOUBTFUL)
            if longest > max(SLOW, TURNS_PER_HOLD * lag):
                yield Use(work, 0, wanted, weight, longest), last

    def _work(self, hold: Hold) -> Work:
        name, taken_at = hold.lane.name, place(hold.site)
        if hold.leaked or (hold.sql < hold.age / 2 and hold.running_for < LASTING):
            return Work(name, "leak" if hold.leaked else "idle", taken_at=taken_at)
        if hold.running is None:
            return Work(name, "sql", taken_at=taken_at)
        hold.running.traced |= hold.slow  # From now on its line is looked up each time it is sent.
        text = fingerprint(hold.running, self._dialect)
        return Work(name, "sql", None, None, text, place(hold.line), taken_at)

    def _mean(self, blamed: Set[Hashable], now: float) -> list[Use]:
        """Average the uses over the samples, giving the latest ones the most weight."""
        shares = [math.exp((sample.at - now) / FADES) for sample in self._samples]
        whole = sum(shares)
        self._names = {key: name for key, name in self._names.items() if key in blamed}
        seen = [
            (use, hold.caller, next((k for k in hold.keys if k in blamed), None), share / whole)
            for sample, share in zip(self._samples, shares, strict=True)
            for use, hold in sample.uses
        ]
        by_lane = defaultdict[str, float](float)
        by_key = defaultdict[tuple[str, Hashable], float](float)
        for use, _, key, _ in seen:
            by_lane[use.work.lane] += use.weight
            by_key[use.work.lane, key] += use.weight
        sums: dict[Work, Use] = {}
        for use, caller, key, share in seen:
            hot = key is not None and by_key[use.work.lane, key] > MOST * by_lane[use.work.lane]
            work = use.work._replace(caller=self._names.get(caller), spot="URL" if hot else None)
            total = sums.setdefault(work, Use(work))
            total.held += use.held * share
            total.wanted += use.wanted * share
            total.weight += use.weight * share
            total.longest = max(total.longest, use.longest)
            total.proved |= use.proved
        return sorted(sums.values(), key=lambda use: -use.weight - use.held)[:MOST_USES]
