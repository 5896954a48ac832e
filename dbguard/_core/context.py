"""The request, load or job run on whose behalf code is running."""

import asyncio
import math
from contextvars import ContextVar
from typing import Any, Protocol

from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.route_state import Entrance, RouteState
from dbguard._core.tasks import in_framework_thread, new_number, own_number
from dbguard._core.waiting import Parker

BACKGROUND = LaneSpec("background", Tier.BACKGROUND)


class BodyField(int):
    """A key that comes from a request's body. A hold that began before that was read has none."""


class Run(Protocol):
    """A job's run. Each check raises once the run has lost its right to use the database."""

    def check_connection(self) -> None: ...

    def check_statement(self) -> None: ...

    async def check_commit(self, parker: Parker) -> None: ...


class RequestContext:
    """The state of one request, load or job run, shared by all its tasks and threads.

    Rarely used attributes have their defaults on the class, which makes a new context cheap.
    """

    parent: "RequestContext | None" = None
    """The context of the work that called this load or job."""
    wrote = stored = False
    failed_statement: tuple[str, Any] | None = None
    """The text and parameters of the statement behind `failure`, if there was one."""
    recovered = False
    """The database has answered since `failure`, so a 4xx of the app's is a real answer."""
    degraded = ""
    """How a cached function was answered for this request, if not with a fresh value."""
    tags: set[str] | None = None
    """For a load: the tags of the cache entries that it has used."""
    sees_until = math.inf
    """It has read from a replica, which may have lacked what was committed after this time."""
    receipt: Any = None
    """The receipt of the last invalidation. The response waits until that is in force."""
    markable = False
    """The work answers an HTTP request whose response can still be marked as degraded."""
    has_substitute = False
    """For a load: its caller has a stale copy or a fallback, so it need not wait for long."""
    gone = False
    """The request is a read, and its client has disconnected."""
    queued = 0.0
    """Seconds spent waiting."""
    door: Entrance | None = None
    """The door that keeps a slot for the work, or counts it among those that are `ahead`."""
    admitted = False
    """The work has had its turn at the door, so its checkouts go ahead of new requests."""
    idle_since = -math.inf
    """When the work passed the door, if it kept no slot or had to wait for one."""
    deadline: float | None = None
    supervised = False
    """Whether statements must be checked for a deadline, job, failure or cancel."""
    holder: "RequestContext | None" = None
    """For a load that runs inside its caller: the work that will return its connections."""
    job: Run | None = None
    task: asyncio.Task[Any] | None = None
    """The task that gives the answer, or None for a thread."""
    unsafe = False
    """The work says that it may write, as a POST does."""
    repeatable = False
    """The user has declared that it may be ended and sent again, until it writes."""
    retryable = False
    """That holds even though its route has been seen to write."""
    refusable = True
    """False once any refusal would leave work half done."""
    checkouts = 0
    """How many connections the request has taken so far."""
    failure: Overloaded | None = None
    why: Overloaded | None = None
    """The refusal for which dbguard has given another answer. Only the trace shows it."""

    def __init__(self, route_state: RouteState) -> None:
        self.route_state = route_state
        self.owner = new_number()
        """The number that identifies this request as the holder of its connections."""
        self.stage: RouteState | None = route_state
        """The state of the lane that the work is in now, or None once it has ended."""
        if route_state.deadline is not None:
            self.deadline, self.supervised = route_state.deadline, True

    @property
    def lane(self) -> LaneSpec:
        return BACKGROUND if self.stage is None else self.stage.lane

    @property
    def urgent(self) -> bool:
        """Whether this work is critical or unrefusable, and so must not wait for refusable work."""
        return self.lane.tier is Tier.CRITICAL or not self.refusable

    @property
    def patient(self) -> bool:
        """Whether the work may have effects, and so is refused at the door or not at all."""
        if self.unsafe and not self.repeatable:
            return True
        return self.route_state.writes and not self.retryable

    def identity(self) -> tuple[int | None, tuple[int, ...]]:
        """Return numbers for the caller (positive) and for the keys of what it asks (negative)."""
        return (None if self.parent is None else self.parent.identity()[0]), ()

    def caller_name(self) -> str | None:
        """Return the caller's display name, which is the same in all workers. Thread-safe."""
        return None if self.parent is None else self.parent.caller_name()

    def name_caller(self, name: str) -> bool:
        """Say whom the work is for. Returns whether a gate may have taken it for another's."""
        return self.parent is not None and self.parent.name_caller(name)

    def watch_client(self) -> None:
        """Arrange for `gone` to be set if the client disconnects. Thread-safe; never blocks."""

    def can_refuse(self, task_id: int) -> bool:
        """Whether a checkout by the running task (0 for a thread) may be refused.

        If nothing awaits a task or thread, a refusal would silently lose its work. So only the
        request's own task counts, and the threads in which the framework runs `def` code.
        """
        if not self.refusable or self.patient or not self.lane.sheddable:
            return False
        if self.task is None or task_id:
            return self.task is None or task_id == id(self.task)
        # A forgotten task may use those threads too, so a turn at the door was its last refusal.
        return not self.admitted and in_framework_thread()

    def can_stop(self, task_id: int) -> bool:
        """Whether a statement of this task (0 for a thread) is a read's, and may be cancelled."""
        if self.wrote or self.holder or not self.refusable:
            return False
        own = self.task is None or task_id == id(self.task)
        if self.patient:
            return own and self.repeatable
        return (own or not task_id) and (self.repeatable or self.lane.sheddable)

    def join(self, run: Run | None) -> None:
        """Become part of a job's run, if there is one."""
        if run is not None:
            self.job, self.supervised = run, True

    def fail(self, failure: Overloaded, statement: tuple[str, Any] | None = None) -> None:
        # A successful retry of the statement clears the failure, unless something else failed too.
        alone = self.failure is None or self.failed_statement == statement
        self.failure, self.failed_statement = failure, statement if alone else None
        self.recovered, self.supervised = False, True

    def succeed(self, statement: tuple[str, Any]) -> None:
        """Note that a statement has succeeded after an earlier failure."""
        self.recovered = True
        if statement == self.failed_statement:
            self.failure = self.failed_statement = None

    def note_write(self, *, stored: bool) -> None:
        self.wrote, self.stored, self.refusable = True, self.stored or stored, False
        if self.parent is not None:
            self.parent.note_write(stored=stored)

    def note_read(self, sees_until: float) -> None:
        self.sees_until = min(self.sees_until, sees_until)
        if self.parent is not None:
            self.parent.note_read(sees_until)

    def enters_at_once(self, last_chance: bool) -> bool:
        """Pass the door if there is nothing to wait for. Otherwise the work must `queue_up`."""
        if (state := self.stage) is None or (state.optional and state.door is None):
            return True
        door = state.door or state.first_door()
        return door is None or door.try_enter(self, state, last_chance)

    async def queue_up(self, last_chance: bool, parker: Parker) -> None:
        """Wait at the door, before the work starts. Raises `Overloaded`."""
        if (state := self.stage) is not None and (door := state.door or state.first_door()):
            await door.enter(self, state, last_chance, parker)

    def refuse_as_exhausted(self) -> None:
        """Refuse work at the door inside `dbguard.testing.exhausted`, as a full pool would."""
        if self.lane.sheddable and not self.route_state.optional:
            raise Overloaded(f"{self.lane.name} found the pool exhausted.", "timeout")

    def move(self, stage: RouteState | None) -> None:
        """Move to another lane, as after the response. What still runs cannot be refused."""
        if self.door is not None and self.stage is not None:
            self.door.leave(self, self.stage)
        self.stage, self.deadline = stage, None
        self.refusable = self.markable = False


def own_owner() -> int:
    """Return the owner number for connections that the running code takes."""
    request = current.get()
    return own_number() if request is None or request.stage is None else request.owner


OUTSIDE = RequestContext(RouteState(BACKGROUND))
"""The context for code that runs outside any request. It never ends."""

current: ContextVar[RequestContext | None] = ContextVar("dbguard.request", default=None)
