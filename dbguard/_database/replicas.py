"""Measures a replica's lag, and has background work on its primary wait for it."""

import math
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext
from dbguard._core.log import LogOnce
from dbguard._core.policy import Tier
from dbguard._core.waiting import Parker
from dbguard._database.lag import FORGETS_AFTER, GIVES_UP_AFTER, Progress
from dbguard._database.side import SideConnection
from dbguard._database.supervisor import Supervisor
from dbguard._monitoring.snapshot import Lag

if TYPE_CHECKING:
    from dbguard._database.hooks import Hooks

EVERY = 0.25
"""Seconds between readings, unless background work is writing."""
SOONEST = 0.02
"""The fewest seconds between readings. While it writes, there are 20 for each `max_lag`."""
FIRST_WITHIN = 0.5
"""Seconds for which a writer waits for the first readings."""


class Replica:
    """A replica and its primary. Readings are taken for as long as either is in use."""

    def __init__(
        self, own: "Hooks", primary: "Hooks", max_lag: float, supervisor: Supervisor
    ) -> None:
        self.own, self.primary, self._supervisor = own, primary, supervisor
        self._engine = own.engine()  # A backfill attaches a replica that it never uses.
        self._clock, self._flags = own.admission.clock, own.admission.flags
        self._max_lag, self._hurried = max_lag, min(max(SOONEST, max_lag / 20), EVERY)
        self._log = LogOnce(f'Replica "{own.name}"')
        self.after_fork()

    def after_fork(self) -> None:
        self.progress = Progress(self._max_lag)
        self._readings: deque[Callable[[], None]] = deque()
        """Each passes a reading to `progress`, which only the rounds may do."""
        self._asking: set[Hooks] = set()
        self._problems: dict[object, str] = {}
        self._waited_at: dict[str, float] = {}
        self._due = self._written_at = -math.inf

    @property
    def lag(self) -> Lag | None:
        if (now := self._clock()) - self._due > FORGETS_AFTER:
            return None
        writing = Counter[str]()
        for shape, lane, cost in self.primary.stats.recent(now):
            writing[lane.spec.name] += round(cost.seconds * 1e6) * (not shape.harmless)
        return Lag(
            self.primary.name,
            self.progress.seconds(now),
            self._max_lag,
            " ".join(self._problems.copy().values()),
            self.progress.is_stuck(),
            [name for name, at in self._waited_at.copy().items() if now - at < FORGETS_AFTER],
            [name for name, _ in (+writing).most_common(3)],
        )

    async def wait(self, request: RequestContext, parker: Parker) -> None:
        progress, began = self.progress, (now := self._clock())
        # A fast writer would get far ahead before the next of the usual readings, or the first.
        if begins := now - self._written_at > FORGETS_AFTER:
            self._due = now
            self._supervisor.plan(self)
        while now - began < GIVES_UP_AFTER:
            self._written_at, unread = now, progress.seconds(now) is None and not self._problems
            if progress.is_behind(now):
                self._waited_at[request.lane.name] = now
            elif not (begins and unread and now - began < FIRST_WITHIN):
                return
            if not self._flags.enforcing or self not in self.primary.server.replicas:
                return
            self.primary.server.wake()  # The waiter may be all that uses either engine.
            await parker.park(self._hurried)
            if request.job is not None:
                request.job.check_connection()
            now = self._clock()

    def round(self, now: float) -> float:
        progress, pair = self.progress, (self.primary, self.own)
        while self._readings:
            self._readings.popleft()()
        if self not in self.own.server.replicas or not any(x.server.in_use for x in pair):
            return math.inf
        if progress.unrelated:
            self._fail(self, f'It does not replay the log of "{self.primary.name}".')
        else:
            self._problems.pop(self, None)
        if now >= self._due:
            hurry = now - self._written_at < FORGETS_AFTER
            self._due = now + (self._hurried if hurry else EVERY)
            for hooks in self._asking.copy():
                hooks.server.links.cut_own_calls(now - FORGETS_AFTER)
            for hooks in {*pair} - self._asking:
                errands = hooks.server.errands
                errands.loop = errands.loop or self.primary.server.errands.loop
                errands.loop = errands.loop or self.own.server.errands.loop
                self._asking.add(hooks)
                errands.aside((partial(self._read, hooks), partial(self._asking.discard, hooks)))
        return self._due

    def _read(self, hooks: "Hooks", side: SideConnection) -> None:
        database, side.stays = hooks.server.database, True
        try:
            side.open(hooks.engine())
            if hooks is self.primary:
                begun, mark = self.progress.begun, database.mark(side, self._clock())
                note = partial(self.progress.of_primary, mark._replace(begun=begun))
            else:
                note = partial(self.progress.of_replica, self._clock(), database.replayed(side))
            self._readings.append(note)
            self._problems.pop(hooks, None)
            self._supervisor.plan(self)
        except Exception as error:
            if side.is_open and not side.is_lost(error):
                problem = f'"{hooks.name}" does not give its position. {database.position_needs}'
                self._fail(hooks, problem, error)
            else:
                self._problems[hooks] = f'"{hooks.name}" cannot be reached.'

    def _fail(self, source: object, problem: str, error: Exception | None = None) -> None:
        self._problems[source] = problem
        lost = "no writer waits for it, and no page or tagged result that is read from it is stored"
        self._log.problem(f"{problem} For now, {lost}", error)


def pace(hooks: "Hooks", request: RequestContext) -> None:
    """Hold a job or a background lane back before a transaction, if it is one that writes."""
    state = request.route_state
    if state.lane.tier is not Tier.BACKGROUND or request.stage is not state or not state.writes:
        return
    outer: RequestContext | None = request
    while outer is not None and not outer.markable:
        outer = outer.parent
    # Waiting must keep no client from its answer, and no row locked.
    locks = any(x.wrote and x.owner == request.owner for x in hooks.admission.permits())
    if outer is None and not locks and (parker := hooks.parker()):
        for replica in hooks.server.replicas.copy():
            if replica.primary is hooks:
                hooks.server.errands.wait(replica.wait(request, parker))
                replica.progress.begun += 1


def note_read(hooks: "Hooks", permit: Permit, request: RequestContext) -> None:
    for replica in hooks.server.replicas[:1]:
        if replica.own is hooks:
            permit.sees_until = replica.progress.replayed_until
            request.note_read(permit.sees_until)
