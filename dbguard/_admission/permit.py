"""What the adapters keep for each place at the gate, and for each connection taken with it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dbguard._admission.hold import Hold, Lane
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.shape import Shape
from dbguard._core.waiting import Parker, Signal

Site = tuple[str, int]
"""A file and a line."""
Statement = tuple[Shape, RequestContext | None, Any, float]
"""A running statement's shape, its sender, the adapter's handle on it, and when to stop it."""


class Slot(Hold):
    """A request's place at the gate, which serves one checkout."""

    request: Callable[[], RequestContext | None] = staticmethod(lambda: None)
    """A weak reference, since a strong one could keep a leaked session from being collected."""
    parker: Parker | None = None
    permit: "Permit | None" = None
    """The connection that is checked out under it."""
    used = False
    """It has served a checkout, so the gate can learn from it."""

    @property
    def gone(self) -> bool:  # type: ignore[override]
        return (request := self.request()) is not None and request.gone

    @property
    def executing(self) -> bool:  # type: ignore[override]
        return (permit := self.permit) is not None and permit.statement is not None

    @property
    def cancellable(self) -> bool:  # type: ignore[override]
        return (permit := self.permit) is not None and permit.can_stop()


@dataclass(eq=False, slots=True)
class Cancel:
    """An attempt to stop a statement. Its connection must run nothing else until `over` is set."""

    refusal: Overloaded
    aim: float
    """When the statement began, which tells it from the connection's next one."""
    began: float
    over: Signal = field(default_factory=Signal)
    """Set while nothing is on its way to the server. Each repeat gets a new signal."""
    again_at: float = -math.inf
    sent: bool = False


class Permit:
    """One connection, from its checkout until it returns.

    It has no constructor, and its defaults are on the class, so that a calm checkout makes no call
    and sets only the first five fields.
    """

    slot: Slot
    lane: Lane
    task_id: int
    """0 for a thread."""
    since: float
    link: Any
    """The adapter's handle on the connection."""

    request: Any = None
    """A weak reference to the request or job run that must return the connection."""
    session: Any = None
    """A weak reference to the session that uses the connection."""
    site: Site | None = None
    """The app's line that checked the connection out, if that was looked up."""
    sees_until = math.inf
    """On a replica: what was committed after this time may be missing."""
    returned = False
    lost = False
    """The connection has failed."""
    overtaken = math.inf
    """When it was first seen that work which began later had been answered."""
    proved = False
    """It has outlasted that work, so it is slow in itself and not just stuck in a queue."""

    # The statement.
    statement: Statement | None = None
    began = -math.inf
    traced: tuple[Shape, Site] | None = None
    """The last statement whose line in the app was looked up, and that line."""
    wary = False
    """The next statement must check `aborted`, `savepoint`, `committed` and the slot's refusal."""
    chosen: tuple[float, Overloaded] | None = None
    """When the statement that the gate wants cancelled began, and the error to raise for it."""
    cancel: Cancel | None = None

    # The transaction.
    sql = 0.0
    """Seconds that the finished statements took."""
    wrote = False
    """There are uncommitted changes."""
    committed = False
    """Background work has committed, so its next statement may have to wait for a replica."""
    called = False
    """A statement has used a database function that may have written."""
    unseen = 0
    """How many more cursors it has opened than statements were seen. Those are raw cursors."""
    ending = False
    """The connection is committing, rolling back, or handling one of dbguard's savepoints."""
    aborted: Any = None
    """The transaction in which a statement was stopped, and the refusal."""
    savepoint: Any = None
    """The transaction and the load for which a savepoint of dbguard's is open."""

    @property
    def owner(self) -> int:
        return self.slot.owner

    @property
    def running(self) -> Shape | None:
        return None if (statement := self.statement) is None else statement[0]

    @property
    def line(self) -> Site | None:
        """The app's line that sent the running statement, if that was looked up."""
        traced = self.traced
        return traced[1] if traced is not None and traced[0] is self.running else None

    def can_stop(self) -> bool:
        """Whether a statement is running that can be stopped with nothing left half done."""
        statement = self.statement
        return statement is not None and statement[1] is not None and self.is_read_of(statement[1])

    def is_read_of(self, request: RequestContext) -> bool:
        untouched = not self.wrote and self.unseen <= 0
        return untouched and request.owner == self.owner and request.can_stop(self.task_id)
