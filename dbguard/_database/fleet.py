"""Shares the budget for costly work among the workers that use one database."""

import contextlib
import math
from collections.abc import Iterator

from dbguard._admission.admission import Admission
from dbguard._admission.forecast import far_above
from dbguard._admission.hold import Lane
from dbguard._core.ledger import BUDGET, Ask, Note, SharedLedger, Shares, Write, limit_of, number
from dbguard._core.policy import SLOW
from dbguard._database.census import Census
from dbguard._database.links import Links
from dbguard._database.pings import Pings
from dbguard._monitoring.health import Health

LASTS = 3.0
"""Seconds after which a silent worker's shares and notes are void."""
PERIOD = 0.2
"""Seconds between reports to the ledger, unless this worker is waiting for a share."""
SLOW_LANE = "slow "
"""The prefix of a note that says a lane has turned slow."""


class Fleet:
    """Posts the gate's demand and its own budget, and gives it its part of the lowest budget.

    The supervisor's thread does this, so no request waits for the ledger.
    """

    def __init__(self, admission: Admission, links: Links, pings: Pings, health: Health) -> None:
        self._admission, self._links, self._pings, self._health = admission, links, pings, health
        self.after_fork()

    def after_fork(self) -> None:
        self._notes: dict[str, Note] = {}
        self._quick_holds: dict[str, int] = {}
        """For each lane that is noted as slow, how many quick holds it had before that."""
        self._news: object = None
        self._asked_at = -math.inf
        self._listed = False
        """The ledger has a row for this worker."""
        self._census = Census(self._admission, self._pings)
        gate = self._admission.gate
        gate.share, gate.others = self.budget, 0
        gate.demand.presumes = self._is_presumed_costly if self.pooled else None

    @property
    def pooled(self) -> bool:
        """A pooler is assumed until a ping shows that there is none."""
        return self._links.pooled is not False and self._admission.flags.enforcing

    @property
    def budget(self) -> float:
        """How many connections costly work may hold in the whole fleet."""
        return limit_of(self._notes, pooled=self.pooled)

    def is_due(self, ledger: SharedLedger, now: float) -> bool:
        """Whether there is anything to exchange. Unlike `step`, this never waits for the ledger."""
        admission, gate, census = self._admission, self._admission.gate, self._census
        running, waiting = admission.inspect(lambda gate, _: gate.costly)
        if not admission.flags.enforcing:
            running = waiting = 0
        gate.demand.presumes = self._is_presumed_costly if self.pooled else None
        if self.budget == math.inf:
            gate.share, waiting = math.inf, 0
        wanted, slow = min(waiting, gate.size), list(self._slow_lanes(now))
        involved = running or self._listed or gate.delayed or self._notes or gate.budget < math.inf
        news, self._news = self._news, ledger.news()
        urgent = wanted or slow or census.is_counting or news != self._news
        self._demand = running, wanted, slow
        return bool(urgent or (involved and now - self._asked_at > PERIOD))

    def step(self, ledger: SharedLedger, worker: str, now: float) -> None:
        gate, census, (running, wanted, slow) = self._admission.gate, self._census, self._demand
        self._asked_at, self._listed = now, bool(running or wanted)
        writes = [self._own_budget(), *slow]
        if self._links.pooled:
            writes += census.writes(self._notes, running + gate.others, wanted, now)
        shares = Shares(running, running, wanted, self.pooled, LASTS)
        if (reply := ledger.exchange(worker, Ask(shares, tuple(writes)))) is None:
            # Without the ledger, each worker goes by its own judgement.
            self._notes, gate.share, gate.others = {}, math.inf, 0
            return
        self._notes, gate.others = reply.notes, reply.others
        self._quick_holds = {k: n for k, n in self._quick_holds.copy().items() if k in reply.notes}
        census.begin(reply.notes, worker, running + reply.others, now)
        if self.budget == math.inf:
            gate.share = math.inf
        elif reply.grant:
            gate.share = running + reply.grant
        else:  # Beyond its fair part, a worker must get in line again for each hold.
            gate.share = min(running, self.budget // max(1, reply.members))

    def leave(self, ledger: SharedLedger, worker: str) -> None:
        if self._listed:
            with contextlib.suppress(Exception):
                ledger.exchange(worker, Ask(Shares(0, 0, 0, False, 0)))
        self.after_fork()

    def _own_budget(self) -> Write:
        """Set, renew or remove this worker's budget. Only a lower one replaces another worker's."""
        own = self._admission.gate.budget if self._admission.flags.enforcing else math.inf
        lasts, lower = LASTS * (own < math.inf), own < number(self._notes, BUDGET, math.inf)
        return Write(BUDGET, f"{own:.0f}", lasts, force=lower, announce=True)

    def _slow_lanes(self, now: float) -> Iterator[Write]:
        """Tell the others of slow lanes. If each had to try them, that would fill a pooler."""
        for permit in self._admission.permits() if self._links.pooled else ():
            lane, usual = permit.lane, self._admission.gate.forecast.routes[permit.lane].usual
            note = self._notes.get(name := SLOW_LANE + lane.spec.name)
            if (
                (note is None or note.left < LASTS / 2)
                and self._health.has_overtaken(permit, now)
                and now - permit.since > min(far_above(usual), self._admission.slow_after(now))
                and permit.slot.culprit is None
                and not lane.critical
            ):
                yield Write(name, "", LASTS, force=True, announce=True)

    def _is_presumed_costly(self, lane: Lane) -> bool | None:
        """What the fleet says of a lane behind a pooler, or None to leave it to the forecast."""
        quick, ended = lane.holds.within(SLOW), sum(lane.holds.counts)
        if lane.critical:
            return None
        if (name := SLOW_LANE + lane.spec.name) in self._notes:
            # A quick hold since the note came shows that only some of its requests are slow.
            return self._quick_holds.setdefault(name, quick) == quick or None
        if not ended:
            return lane.held > 0 or None
        # When other lanes have filled the pooler, a quick lane looks slow just from waiting there.
        others_slow = any(name.startswith(SLOW_LANE) for name in self._notes)
        return False if others_slow and lane.spec.sheddable and quick > ended / 2 else None
