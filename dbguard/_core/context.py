"""The request, load or job run on whose behalf code is running."""

import asyncio
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from dbguard._core.errors import Overloaded, caused_by_overload, copy_of
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.tasks import Future, awaited_by, new_number, own_number, running_loop
from dbguard._core.thread_queue import ThreadQueue
from dbguard._core.waiting import Parker

BACKGROUND = LaneSpec("background", Tier.BACKGROUND)
KNOWN_AFTER = 20
UNKNOWN_KEYS_AT_ONCE = 2


class Run(Protocol):
    """A job's run, which can lose its right to the database. Each method then raises."""

    def check_connection(self) -> None: ...

    def check_statement(self) -> None: ...

    async def check_commit(self, parker: Parker) -> None: ...


class Computation(NamedTuple):
    """A worker thread's call that has kept a processor busy."""

    seconds: float
    queued: float
    """The seconds that it has waited for one besides."""
    cores: int
    """Those that the process may use."""


class EarlyGate(Protocol):
    """A gate at which a request can wait before its handler starts."""

    kept: dict[int, Any]

    async def admit(self, request: "RequestContext", refuse: bool) -> None:
        """With `refuse`, this is the last chance to raise `Overloaded`."""

    def is_clear(self, lane: LaneSpec) -> bool:
        """Whether any request of the lane would get a permit at once."""

    def drop(self, owner: int) -> None: ...

    def computed(self, lane: LaneSpec, computation: Computation) -> None: ...


class RouteState:
    """The lanes of one route, function or job, and what its requests have shown."""

    def __init__(
        self, lane: LaneSpec, clock: Callable[[], float], deadline: float | None = None
    ) -> None:
        self.lane, self._clock = lane, clock
        self.deadline = deadline
        """Seconds after which the server stops a statement."""
        self.during = ThreadQueue(lane, clock)
        # Background tasks and dependencies' exits run after the response. They get a background
        # lane of their own, so that one route's pile of tasks cannot delay another's commit.
        self.after = ThreadQueue(LaneSpec(f"{lane.name} (after response)", Tier.BACKGROUND), clock)
        self.gate: EarlyGate | None = None
        """The one that it used last."""
        self.several_gates = False
        self.blocks_loop = False
        """It has used a sync engine on the event loop."""
        self.endpoint: tuple[list[Any], Any] = ([], None)
        """The functions that FastAPI calls for it, and its response model."""
        self.optional = False
        """A request has succeeded without a connection, so others might."""
        self.refusals = 0
        """How many requests a breaker has had answered in the app's place."""
        self.breaker: Callable[[LaneSpec, bool], bool] | None = None
        """Refuses a request, if the breaker that refused the last one still would."""

    @cached_property
    def unknown_keys(self) -> "RouteState":
        """The same, for its look-ups of keys that a filter calls absent."""
        name, limit = (
            self.lane.name,
            min(self.lane.limit or UNKNOWN_KEYS_AT_ONCE, UNKNOWN_KEYS_AT_ONCE),
        )
        lane = LaneSpec(f"{name} (unknown keys)", Tier.PROTECTED, limit, self.lane.wait, True, True)
        state = RouteState(lane, self._clock, self.deadline)
        state.during.threaded, state.endpoint = self.during.threaded, self.endpoint
        return state

    def is_clear(self) -> bool:
        """Whether `RequestContext.queue_up` would have nothing to wait for."""
        if self.blocks_loop or (self.during.threaded and running_loop()):
            return False
        return self.gate is None or self.gate.is_clear(self.lane)

    def note_refusal(self, failure: Overloaded | None) -> None:
        self.refusals += failure is not None and failure.reason == "breaker"

    def sure_to_refuse(self, *, last: bool = False) -> bool:
        """Whether to spare the app a request that is known to end in a refusal.

        A request may be asked about at several steps. Only the `last` uses up its lane's turn.
        """
        if self.optional or self.refusals < KNOWN_AFTER or self.breaker is None:
            return False
        return self.breaker(self.lane, last)


class RequestContext:
    """Threads and tasks get copies of the context variable, so they all share this object.

    What most requests never look at has its default on the class, which makes a new one cheap.
    """

    parent: "RequestContext | None" = None
    """Whoever called this load or job."""
    interrupted = False
    refused: "weakref.WeakSet[Future] | None" = None
    """What `task` was awaiting when one of those was refused."""
    wrote = stored = False
    called = False
    """It has selected from a function of the database's, which may have written."""
    invoked = False
    """One of its statements has used a function that is not known to be harmless."""
    committed_call = False
    """It has committed since then, so that function may have stored something."""
    failed_statement: tuple[str, Any] | None = None
    """The text and parameters of the statement behind `failure`, if there was one."""
    recovered = False
    """The database has answered since `failure`, so a 4xx of the app's is a real answer."""
    degraded = ""
    """How a cached function that it called was answered, if not with a fresh value."""
    tags: set[str] | None = None
    """For a load, those of the entries that it has used."""
    receipt: Any = None
    """For its last invalidation, which is to be in force before its response is sent."""
    scopes: Any = None
    """For a load that runs apart from its caller, its scoped sessions."""
    first_session = 0
    older_sessions: tuple[Any, ...] = ()
    """For a page's load, the sessions that it has begun although they were made before it."""
    threads: "frozenset[Future]" = frozenset()
    """What awaits each of its worker threads."""
    gone = False
    """It is a read, and its client has left."""
    queued = waited = 0.0
    """Seconds spent waiting in all, and ahead of its first checkout."""

    def __init__(self, route_state: RouteState) -> None:
        self.route_state = route_state
        self.owner = new_number()
        """Who holds the connections that it takes."""
        self.thread_queue: ThreadQueue | None = route_state.during
        """That of its present lane, or None once it has ended."""
        self.deadline = route_state.deadline
        self.supervised = route_state.deadline is not None
        """Whether its statements need more than timing."""
        self.holder: RequestContext | None = None
        """For a load that runs within its caller's call, who is to return its connections."""
        self.job: Run | None = None
        self.task: asyncio.Task[Any] | None = None
        """The task that awaits the answer, and will give another if it is `interrupted`."""
        self.unsafe = False
        """Its method lets it write."""
        self.refusable = True
        """False once a refusal would leave something half done. Then it waits as the pool would."""
        self.checkouts = 0
        """The connections that it has taken so far."""
        self.failure: Overloaded | None = None
        self.checked = False
        """It has passed whatever checks its credentials."""
        self.inside = False
        """It has its turn in the thread queue."""

    @property
    def lane(self) -> LaneSpec:
        return BACKGROUND if self.thread_queue is None else self.thread_queue.lane

    @property
    def urgent(self) -> bool:
        """Whether it must not be made to wait for work that may be shed."""
        return self.lane.tier is Tier.CRITICAL or not self.refusable

    def identity(self) -> tuple[int, int]:
        """Its caller, above 0, and its URL, below 0. Each is 0 if it tells no request apart."""
        return (0 if self.parent is None else self.parent.identity()[0]), 0

    def caller_name(self) -> str | None:
        """What the operator knows its caller as, in every worker. Any thread may call this."""
        return None if self.parent is None else self.parent.caller_name()

    def watch_client(self) -> None:
        """Have `gone` set when that is so. Any thread may call this, and it never blocks."""

    def can_stop(self, task_id: int) -> bool:
        """Whether failing a statement of this task, or for 0 a thread, leaves nothing half done."""
        wrote = self.wrote or self.called or self.committed_call
        if wrote or self.holder or not (self.refusable and self.lane.sheddable):
            return False
        awaited = awaited_by(self.task)
        if task_id:
            return task_id in map(id, awaited)
        return self.task is None or (bool(self.threads) and self.threads.issubset(awaited))

    def can_take_back(self) -> bool:
        """Whether it can still be told to try again, although its handler has started."""
        return False

    def take_back(self, refusal: Overloaded) -> None:
        """Fail, and have the answer say so."""
        self.fail(copy_of(refusal))

    def join(self, run: Run | None, deadline: float | None = None) -> None:
        """Become part of a job's run, if there is one. `deadline` applies if the job has none."""
        if run is not None:
            self.job, self.supervised = run, True
            self.deadline = self.deadline or deadline

    def fail(self, failure: Overloaded, statement: tuple[str, Any] | None = None) -> None:
        # Repeating the statement makes up for it only if nothing else has failed.
        alone = self.failure is None or self.failed_statement == statement
        self.failure, self.failed_statement = failure, statement if alone else None
        self.recovered, self.supervised = False, True

    def succeed(self, statement: tuple[str, Any]) -> None:
        """A statement has run after a failure."""
        self.recovered = True
        if statement == self.failed_statement:
            self.failure = self.failed_statement = None

    def note_write(self, *, stored: bool) -> None:
        self.wrote, self.stored, self.refusable = True, self.stored or stored, False
        if self.parent is not None:
            self.parent.note_write(stored=stored)

    def take_interruption(self) -> bool:
        """For `task`, when the app is done. Whether it was cancelled for a refusal and no more."""
        interrupted, self.interrupted = self.interrupted, False
        return interrupted and self.task is not None and not self.task.uncancel()

    def refused_by(self, error: BaseException) -> bool:
        """Whether `error`, which has ended the app's code, comes of overload."""
        return self.take_interruption() or (
            isinstance(error, Exception) and caused_by_overload(error)
        )

    async def queue_up(self, unsafe: bool, exhausted: bool) -> None:
        """Wait for whatever must be had before the work starts. Raises `Overloaded`.

        For `unsafe` work that is the last chance. `exhausted` is `dbguard.testing`'s.
        """
        state, on_loop = self.route_state, running_loop() is not None
        if unsafe and exhausted and state.lane.sheddable and not state.optional:
            raise Overloaded(f"{state.lane.name} found the pool exhausted.", "timeout")
        early = unsafe or (on_loop and (state.blocks_loop or state.during.threaded))
        if early and state.gate is not None:
            await state.gate.admit(self, unsafe)
        waited = self.waited
        if on_loop:
            await self.enter(state.during)
        if early and self.waited > waited and state.gate is not None:
            await state.gate.admit(self, unsafe)

    def try_enter(self, queue: ThreadQueue) -> bool:
        """Pass `queue` if that takes no waiting."""
        self.inside = not queue.queue and queue.try_enter(self.owner)
        return self.inside

    async def enter(self, queue: ThreadQueue) -> None:
        if queue.threaded and not self.try_enter(queue):
            waited = await queue.enter(self.owner)
            self.waited, self.queued = self.waited + waited, self.queued + waited
            self.inside = True

    def leave(self) -> None:
        """Make way in the thread queue."""
        self.inside, self.waited = False, 0.0
        if self.thread_queue is not None:
            self.thread_queue.leave(self.owner)

    def move(self, queue: ThreadQueue | None) -> None:
        """Its answer has been given, so what still runs for it is background work."""
        if self.inside:
            self.leave()
        self.thread_queue, self.deadline, self.refusable = queue, None, False


def for_refresh(parent: RequestContext | None, own: RouteState) -> RouteState:
    """A job refreshes an entry in its own lane. Anybody else does so in that of the entry."""
    in_job = parent is not None and parent.job is not None and parent.thread_queue is not None
    return parent.route_state if parent is not None and in_job else own


def own_owner() -> int:
    """Who holds the connections that the running code takes."""
    request = current.get()
    return own_number() if request is None or request.thread_queue is None else request.owner


OUTSIDE = RequestContext(RouteState(BACKGROUND, float))
"""Stands for a caller that is no request, and never ends."""

current: ContextVar[RequestContext | None] = ContextVar("dbguard.request", default=None)
