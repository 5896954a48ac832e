"""What the adapters keep for each place at the gate, and for each connection taken with it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dbguard._admission.hold import Hold
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.shape import Shape
from dbguard._core.waiting import Parker, Signal

Site = tuple[str, int]
"""A file and a line."""


class Slot(Hold):
    """A request's place at the gate. It serves checkouts that follow each other promptly."""

    request: Callable[[], RequestContext | None] = staticmethod(lambda: None)
    """A weak reference, since a strong one could keep a leaked session from being collected."""
    parker: Parker | None = None
    permit: "Permit | None" = None
    """The connection that is checked out under it."""
    idle = False
    """It is meant for a checkout that its request has yet to begin."""
    used = False
    """It has served a checkout, so the gate can learn from it."""

    @property
    def gone(self) -> bool:  # type: ignore[override]
        return (request := self.request()) is not None and request.gone

    @property
    def executing(self) -> bool:  # type: ignore[override]
        return (permit := self.permit) is not None and permit.running is not None

    @property
    def cancellable(self) -> bool:  # type: ignore[override]
        return (permit := self.permit) is not None and permit.can_stop()


@dataclass(eq=False, slots=True)
class Cancel:
    """An attempt to stop a statement. Its connection must run nothing else until `over` is set."""

    refusal: Overloaded
    execution: Callable[[], Any]
    """A weak reference to the statement to stop."""
    began: float
    over: Signal = field(default_factory=Signal)
    """Set when the attempt has ended. Each retry gets a new signal."""
    again_at: float = -math.inf
    sent: bool = False
    unsure: bool = False
    """The cancel may still reach the server, so the connection must not be used again."""


class Permit:
    """One connection, from its checkout until it returns.

    The defaults are on the class, so that a calm checkout sets only a few fields.
    """

    request: Any = None
    """A weak reference to the request or job run that must return the connection."""
    session: Any = None
    """A weak reference to the session that uses the connection."""
    link: Any = None
    """The adapter's handle on the connection."""
    site: Site | None = None
    """The app's line that checked the connection out, if that was looked up."""
    ping = False
    """Whether to send a ping before the first query."""
    pinging = False
    returned = False
    overtaken = math.inf
    """When it was first seen that work which began later had been answered."""
    proved = False
    """It has outlasted that work, so it is slow in itself and not just stuck in a queue."""

    # The statement that is running.
    running: Shape | None = None
    began = -math.inf
    line: Site | None = None
    """The app's line that sent it, if that was looked up."""
    runner: RequestContext | None = None
    """The context that sent it."""
    execution: Any = None
    """The adapter's handle on it."""
    due = math.inf
    """When it is to be stopped."""
    cancel: Cancel | None = None

    # The transaction.
    sql = 0.0
    """Seconds that the finished statements took."""
    wrote = False
    """There are uncommitted changes."""
    ending = False
    """The connection is committing, rolling back, or handling one of dbguard's savepoints."""
    aborted: Any = None
    """The transaction in which a statement was refused, and the refusal."""
    bounded: Any = None
    """What the adapter has changed on the connection to enforce a deadline."""
    lost = False
    """The connection has failed."""

    def __init__(self, slot: Slot, owner: int, task_id: int, now: float) -> None:
        """`owner` is the request's number, and `task_id` is 0 for a thread."""
        self.slot, self.lane = slot, slot.lane
        self.owner, self.task_id = owner, task_id
        self.since = now

    def can_stop(self) -> bool:
        """Whether a statement is running that can be stopped with nothing left half done."""
        request = self.runner
        own = request is not None and request.owner == self.owner and not self.wrote
        return own and request is not None and request.can_stop(self.task_id)
