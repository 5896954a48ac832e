"""Shares the budget for costly work among the workers that use one database."""

import math
from functools import partial
from typing import NamedTuple

from dbguard._admission.admission import Admission
from dbguard._database.census import Census, room_in
from dbguard._database.links import Links
from dbguard._database.pings import Pings
from dbguard._database.quota import Claim, quota
from dbguard._shared.store import Field, Store

LASTS = 3.0
"""Seconds after which what a silent worker has posted is void."""
PERIOD = 0.2
"""Seconds between looks at the board, unless this worker is waiting for a place."""
NEWS = "demand"
"""The kind of the record that makes calm workers look at their boards."""
WORKER = "worker "
"""The prefix of the fields that hold the workers' claims."""
IDLE = Claim(0, 0, math.inf, math.inf)


class Board(NamedTuple):
    """Where the workers of one database post."""

    store: Store
    name: str


class FleetBudget:
    """Posts the gate's demand and its own budget, and gives it its part of the lowest budget.

    Behind a pooler, work that was declared able to wait also gets a part of the pooler's room.
    Other work does not: while a pooler queues, all work looks costly, and holding all of it back
    would turn a short delay into an outage.

    Nothing here waits for the store. Its answer is used when it comes.
    """

    def __init__(self, admission: Admission, links: Links, pings: Pings, board: Board) -> None:
        self._admission, self._links, self._pings = admission, links, pings
        self._store, self._board = board
        self.after_fork()

    def after_fork(self) -> None:
        self._notes: dict[str, Field] = {}
        """The board's fields, but for the claims."""
        self._lowest = self._since = math.inf
        self._news = -1  # So that its first step looks at the board.
        self._asked_at = self._posted_at = -math.inf
        self._unanswered = False
        self._posted: Claim | None = None
        self._census = Census(self._admission, self._pings, self._store, self._board)
        self._go_alone()

    @property
    def pooled(self) -> bool:
        """A pooler is assumed until a ping shows that there is none."""
        return self._links.pooled is not False and self._admission.flags.enforcing

    @property
    def budget(self) -> float:
        """How many connections costly work may hold in the whole fleet."""
        return min(self._lowest, self._room)

    @property
    def _room(self) -> float:
        return room_in(self._notes) if self.pooled else math.inf

    @property
    def has_joined(self) -> bool:
        return self._asked_at > -math.inf

    def step(self, now: float) -> None:
        admission, gate, store = self._admission, self._admission.gate, self._store
        if self._unanswered:
            if now - self._asked_at > LASTS:
                self._go_alone()
            return
        running, waiting = admission.inspect(lambda gate, _: gate.costly)
        own = gate.budget
        if not admission.flags.enforcing:
            running, waiting, own = 0, 0, math.inf
        gate.demand.behind_pooler = self.pooled
        if not self.pooled:
            gate.pooler_share = math.inf
        wanted = min(waiting, gate.size) if self.budget < math.inf else 0
        store.catch_up()
        news, self._news = self._news, store.received[NEWS]
        involved = running or self._posted or gate.delayed or self._notes
        involved = involved or min(own, self._lowest) < math.inf
        # The others deal out whatever this worker has not said that it is using.
        outdated = self.budget < math.inf and running != (self._posted or IDLE).running
        urgent = wanted or outdated or self._census.is_counting or news != self._news
        if not (urgent or (involved and now - self._asked_at > PERIOD)):
            return
        self._since = min(self._since, now + store.offset) if wanted else math.inf
        self._post(Claim(running, wanted, self._since, own), now)
        if own < self._lowest:
            store.append(NEWS, "")
        if self._links.pooled:
            self._census.post(self._notes, self._lowest, running + gate.others, wanted, now)
        self._asked_at, self._unanswered = now, True
        store.read(self._board).then(partial(self._take_part, running))

    def leave(self) -> None:
        if self.has_joined:
            self._post(IDLE, 0)
            self.after_fork()

    def _post(self, claim: Claim, now: float) -> None:
        posted = None if claim == IDLE else claim
        if posted != self._posted or (posted and now - self._posted_at > PERIOD):
            self._posted, self._posted_at = posted, now
            field = {WORKER + self._store.worker: posted.encode() if posted else None}
            self._store.post(self._board, field, LASTS)

    def _take_part(self, running: int, fields: dict[str, Field] | None) -> None:
        gate, worker = self._admission.gate, WORKER + self._store.worker
        try:
            if not self._unanswered:  # This worker has left meanwhile.
                return None
            if fields is None or self._store.away:
                return self._go_alone()
            claims = {k: Claim.decode(x.value) for k, x in fields.items() if k.startswith(WORKER)}
            self._notes = {name: each for name, each in fields.items() if name not in claims}
            self._lowest = min((each.budget for each in claims.values()), default=math.inf)
            gate.others = sum(each.running for name, each in claims.items() if name != worker)
            gate.share = quota(self._lowest, claims, worker)
            gate.pooler_share = quota(self._room, claims, worker)
            if min(gate.share, gate.pooler_share) > running:
                self._since = math.inf
            self._census.begin(self._notes, running + gate.others, self._admission.clock())
        finally:
            self._unanswered = False

    def _go_alone(self) -> None:
        """Without the store, each worker goes by its own judgement."""
        gate = self._admission.gate
        self._notes, self._lowest, gate.share, gate.others = {}, math.inf, math.inf, 0
        gate.pooler_share, gate.demand.behind_pooler = self._room, self.pooled
