"""One worker's part in the fleet's budget for slow work. It does no I/O."""

import math
from collections.abc import Callable, Iterator

from dbguard._admission.backlog import LASTING
from dbguard._admission.classifier import Classifier
from dbguard._admission.controller import PERIOD, Controller
from dbguard._admission.lane import CRITICAL, QUICK, Lane, Permit, Waiter
from dbguard._admission.ledger import BUDGET, ROOM, Ask, Ledger, Reply, Shares, Write, limit_of
from dbguard._admission.room import Room
from dbguard._admission.scheduler import Scheduler
from dbguard._admission.slow_lanes import SlowLanes
from dbguard._core.policy import SLOW, Tier

SHARE_LASTS = 3.0
"""Seconds after which a silent worker's shares return to the fleet."""
POLL, LONGEST_POLL = 0.02, 5.0
"""The fewest and the most seconds between questions to the ledger while waiting for a share."""
AWAY_LASTS = 60.0
"""Seconds for which a worker that cannot reach the ledger keeps to its part of the last budget."""
NO_TURN_FOR = 20.0
"""Seconds without a share for any worker, after which work that cannot be refused goes ahead."""
AWAY_MARGIN = 1.5
"""Divides a share below one while the ledger is away, since holds then overlap by chance."""
FUTILE = "futile"
"""The note that says a cut was undone, so that other workers need not try the same cut."""
TASKS = "tasks"
"""The note that says background work runs slow SQL. Its queue may be out of sight in a broker."""


class Fleet:
    """While the budget `binds`, a suspect needs a share from the ledger, good for one hold.

    The supervisor sends the ledger what `ask` returns, and passes the reply to `hear`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        classifier: Classifier,
        controller: Controller,
        wake: Callable[[], object],
    ) -> None:
        """`wake` is called when there may be something to send to the ledger."""
        self.worker = ""
        """This worker's id in the ledger, or empty while it is not in a fleet."""
        self.binds = False
        self.limit = math.inf
        self.room = Room(scheduler)
        self.lanes = SlowLanes(classifier)
        self.last = Reply({})
        self.moved_at = self._asked_at = self._granted_at = self._wanted_at = -math.inf
        self._scheduler, self._controller, self._wake = scheduler, controller, wake
        self._shares = 0
        self._wanting: dict[Lane, float] = {}
        self._told = Shares(0, 0, 0, False, 0)
        self._told_budget = self._due = math.inf
        self._own_ledger: Ledger | None = None
        """A local ledger that is used while the fleet's ledger cannot be reached."""
        self._fraction, self._rests_until, self._away_until = 1.0, -math.inf, -math.inf

    def join(self, worker: str, *, pooled: bool) -> None:
        self.worker, self.room.pooled = worker, pooled and bool(worker)
        self._bind()

    def others(self, now: float) -> int:
        """Return how many slow holds other workers have, or 0 if the last reply is too old."""
        return self.last.others if now - self._asked_at < LONGEST_POLL + SHARE_LASTS else 0

    def holds_back(self, waiter: Waiter, now: float) -> bool:
        if not self._needs_share(waiter) or (self._shares and now >= self._rests_until):
            return False
        if not waiter.sheddable and now - max(waiter.asked, self.moved_at) > NO_TURN_FOR:
            return False
        if now - self._wanting.get(waiter.lane, -math.inf) > POLL and not self._told.wanted:
            self._wake()
        self._wanting[waiter.lane] = now
        return True

    def promising(self, waiter: Waiter, now: float) -> bool:
        """Whether a share is likely to come in a moment."""
        wanted = now - self._wanting.get(waiter.lane, -math.inf) < 2 * SLOW
        grows = self.room.may_grow(self.last.notes) and BUDGET not in self.last.notes
        return wanted and grows and now - waiter.since < 10 * self._scheduler.threshold

    def granted(self, waiter: Waiter, permit: Permit) -> None:
        if self._shares and self._needs_share(waiter):
            self._shares, permit.shared = self._shares - 1, True

    def returned(self, permit: Permit, now: float) -> None:
        """Note that a share's hold has ended. A worker with under one share now rests a while."""
        if now < self._away_until:
            self._rests_until = now + (now - permit.granted) * (1 / self._fraction - 1)
        self._wake()

    def counted(self) -> list[Permit]:
        """Return the permits that count against the fleet's budget.

        Behind a pooler, being slow is not enough, because the hold may only be waiting there.
        """
        return [
            permit
            for permit in self._scheduler.permits
            if permit.owner
            and permit.rank is not CRITICAL
            and (
                permit.shared
                or permit.proved
                or (permit.slow and (not self.room.pooled or self.lanes.noted(permit.lane)))
                or (self.room.pooled and not permit.lane.mean_hold)
            )
        ]

    def ask(self, now: float, *, news: bool) -> Ask | None:
        """Return the next message for the ledger, or None if there is no need to send one."""
        if not self.worker:
            return None
        counted, wanted = self.counted(), self._wanted(now)
        # Give back shares that were not used promptly, or are no longer wanted.
        if now - self._granted_at > LASTING / 4 or not wanted:
            self._shares = 0
        shares = Shares(
            len(counted) + self._shares,
            sum(permit.shared for permit in counted) + self._shares,
            max(0, wanted - self._shares),
            self.room.pooled,
            # A worker far back in the line asks rarely, so its place must last longer.
            SHARE_LASTS + LONGEST_POLL * (not counted and self.last.ahead > 2),
        )
        writes = tuple(self._writes(shares, counted, now))
        changed = shares.held != self._told.held or bool(shares.wanted) != bool(self._told.wanted)
        passed = now - self._asked_at
        delayed = self._controller.delayed(now) and self._controller.budget == math.inf
        if not (
            news
            or writes
            or now >= self._due
            or (changed and (self.binds or passed > PERIOD))
            or (delayed and passed > LASTING / 2)
        ):
            return None
        if not self._told.wanted:
            self._wanted_at = now
        self._told, self._asked_at = shares, now
        return Ask(shares, writes)

    def hear(self, ask: Ask, reply: Reply | None, now: float) -> None:
        """Apply the ledger's reply to `ask`. The reply is None if the ledger was unreachable."""
        if reply is None:
            self._own_ledger = self._own_ledger or self._last_share(now)
            reply = self._own_ledger.exchange(self.worker, ask, now)
        elif self._own_ledger is not None:
            self._own_ledger, self._away_until, self._rests_until = None, -math.inf, -math.inf
        turns = abs(reply.turns - self.last.turns)
        turn = (now - max(self.moved_at, self._wanted_at)) / max(1, turns)
        if turns:
            self.moved_at = now
        if reply.grant:
            self._shares, self._granted_at = self._shares + reply.grant, now
        told, self.last = self._told, reply
        self._told = told._replace(held=told.held + reply.grant, wanted=told.wanted - reply.grant)
        self._follow_budget(reply, now)
        self.lanes.hear(reply.notes, self.worker, now)
        self._bind()
        self._due = now + self._next_in(reply, turn)

    def _needs_share(self, waiter: Waiter) -> bool:
        return (
            self.binds
            and waiter.rank > QUICK
            and not waiter.nested
            and self.lanes.expects_slow(waiter)
        )

    def _wanted(self, now: float) -> int:
        """Return how many shares to ask for. A lane that refuses instead of queueing wants one."""
        scheduler, wanting = self._scheduler, self._wanting
        for lane, at in list(wanting.items()):
            refusing = lane.backlog.refused_at >= at and now - at < LASTING
            if not (self.binds and (refusing or (lane.waiting and now - at < LASTING))):
                del wanting[lane]
        wanted = sum(max(1, lane.waiting) for lane in wanting)
        return min(wanted, max(1, scheduler.budget - len(scheduler.slow)))

    def _writes(self, shares: Shares, counted: list[Permit], now: float) -> Iterator[Write]:
        controller, notes = self._controller, self.last.notes
        if not controller.foreign:
            budget, told = controller.budget, self._told_budget
            if budget != told or (budget < math.inf and now - self._asked_at > PERIOD):
                takes_over = BUDGET in notes and notes[BUDGET].owner != self.worker
                lasts = SHARE_LASTS * (budget < math.inf)
                self._told_budget = budget
                yield Write(BUDGET, f"{budget:.0f}", lasts, takes_over, announce=True)
            if controller.undone_at > self._asked_at:
                yield Write(FUTILE, "", LASTING, force=True)
        left = notes[TASKS].left - (now - self._asked_at) if TASKS in notes else 0.0
        tasks = (p for p in counted if p.running and p.lane.spec.tier is Tier.BACKGROUND)
        if left < LASTING and not self.binds and any(permit.slow for permit in tasks):
            yield Write(TASKS, "", SHARE_LASTS, force=True)
        if self.binds:
            yield from self.lanes.writes(counted, notes, self._asked_at, now)
        if now >= self._away_until or not self.last.notes.get(ROOM):
            yield from self.room.writes(self.last, counted, shares, self._asked_at, now)

    def _follow_budget(self, reply: Reply, now: float) -> None:
        controller, note = self._controller, reply.notes.get(BUDGET)
        controller.tasks_until = now + reply.notes[TASKS].left if TASKS in reply.notes else 0.0
        if controller.budget != self._told_budget and not controller.foreign:
            # This worker has changed the budget since it asked, so the reply is out of date.
            return
        if controller.foreign and FUTILE in reply.notes:
            controller.accept_delays()
        if note is not None and note.owner != self.worker:
            controller.follow(float(note.value), now)
            self._told_budget = math.inf
        elif controller.foreign:
            controller.follow(math.inf, now)

    def _bind(self) -> None:
        self.limit = limit_of(self.last.notes, pooled=self.room.pooled)
        self.binds = bool(self.worker) and self.limit < math.inf

    def _next_in(self, reply: Reply, turn: float) -> float:
        """Return the seconds until the next `ask`. Workers far back in the line ask rarely."""
        seconds = LONGEST_POLL if self._controller.foreign else math.inf
        if self._told.wanted:
            # Ask again after a quarter of the expected wait, and before the place in line lapses.
            seconds = min(max(POLL, (reply.ahead + 1) * min(turn, LASTING) / 4), LONGEST_POLL)
            seconds = min(seconds, self._told.lasts - LASTING)
        if self._told.held:
            seconds = min(seconds, LASTING / 4 if self._shares else LASTING)
        return seconds

    def _last_share(self, now: float) -> Ledger:
        """Build a local ledger that holds this worker's part of the last known limits."""
        ledger, members = Ledger(), max(1, self.last.members)
        for name, (value, _, _) in self.last.notes.items():
            if name in (BUDGET, ROOM):
                value = str(max(1, int(float(value) / members)))
            ledger.notes[name] = value, "", now + AWAY_LASTS
        share = self.limit / members
        self._fraction, self._away_until = (
            (1 if share >= 1 else share / AWAY_MARGIN),
            now + AWAY_LASTS,
        )
        if share < 1:
            hold = max((lane.mean_hold for lane in self._wanting), default=0) or LASTING
            self._rests_until = now + (self.last.ahead + 1) / members * hold / self._fraction
        return ledger
