"""Shares the budget for costly work among the workers that use one database."""

import contextlib
import math

from dbguard._core.ledger import BUDGET, Ask, Note, SharedLedger, Shares, Write, limit_of
from dbguard._gate.admission import Admission

LASTS = 3.0
"""Seconds after which a silent worker's shares, and a budget that it has set, are void."""
PERIOD = 0.2
"""Seconds between reports to the ledger, unless this worker is waiting for a share."""


class Fleet:
    """Posts the gate's demand and its own budget, and gives it its part of the lowest budget.

    The supervisor's thread does this, so no request waits for the ledger.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.after_fork()

    def after_fork(self) -> None:
        self._notes: dict[str, Note] = {}
        self._news: object = None
        self._asked_at = -math.inf
        self._listed = False
        """The ledger has a row for this worker."""

    @property
    def budget(self) -> float:
        """How many connections costly work may hold in the whole fleet."""
        return limit_of(self._notes)

    def step(self, ledger: SharedLedger, worker: str, now: float) -> None:
        admission, gate = self._admission, self._admission.gate
        running, waiting = admission.inspect(lambda gate, _: gate.costly)
        if not admission.flags.enforcing:
            running = waiting = 0
        wanted = min(waiting, gate.size) if self.budget < math.inf else 0
        involved = running or self._listed or gate.delayed or self._notes or gate.budget < math.inf
        news, self._news = self._news, ledger.news()
        if not (wanted or news != self._news or (involved and now - self._asked_at > PERIOD)):
            return
        self._asked_at, self._listed = now, bool(running or wanted)
        shares = Shares(running, running, wanted, LASTS)
        reply = ledger.exchange(worker, Ask(shares, (self._own_budget(),)))
        # Without the ledger, each worker goes by its own judgement.
        self._notes = {} if reply is None else {k: v for k, v in reply.notes.items() if k == BUDGET}
        gate.others = 0 if reply is None else reply.others
        if reply is None or self.budget == math.inf:
            gate.share = math.inf
        elif reply.grant:
            gate.share = running + reply.grant
        else:  # Beyond its fair part, a worker must get in line again for each hold.
            gate.share = min(running, self.budget // max(1, reply.members))

    def leave(self, ledger: SharedLedger, worker: str) -> None:
        if self._listed:
            with contextlib.suppress(Exception):
                ledger.exchange(worker, Ask(Shares(0, 0, 0, 0)))
        self._admission.gate.share, self._admission.gate.others = math.inf, 0
        self.after_fork()

    def _own_budget(self) -> Write:
        """Set, renew or remove this worker's budget. Only a lower one replaces another worker's."""
        own = self._admission.gate.budget if self._admission.flags.enforcing else math.inf
        lasts = LASTS if own < math.inf else 0
        return Write(BUDGET, f"{own:.0f}", lasts, force=own < self.budget, announce=True)
