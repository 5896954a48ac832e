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
"""Breaker refusals after which a route is refused without running the app.

A route may have requests that need no connection, and those must still be served. After this many
refusals with no such request ever seen, we assume that it has none.
"""
UNKNOWN_KEYS_AT_ONCE = 2
"""The most connections that one route may hold to look up keys that a filter calls absent."""


class Run(Protocol):
    """A job's run. Each check raises once the run has lost its right to use the database."""

    def check_connection(self) -> None: ...

    def check_statement(self) -> None: ...

    async def check_commit(self, parker: Parker) -> None: ...


class Computation(NamedTuple):
    """A worker thread's call that has kept a processor busy."""

    seconds: float
    queued: float
    """Seconds that the call also spent waiting for a core."""
    cores: int
    """How many cores the process may use."""


class EarlyGate(Protocol):
    """A gate at which a request can wait before its handler starts."""

    kept: dict[int, Any]

    async def admit(self, request: "RequestContext", refuse: bool) -> None:
        """Wait for room. `refuse` means that this is the last chance to raise `Overloaded`."""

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
        """The gate that this route used last."""
        self.several_gates = False
        self.blocks_loop = False
        """The route has used a sync engine on the event loop."""
        self.optional = False
        """One request has succeeded without a connection, so others may need none either."""
        self.refusals = 0
        """How many requests got a degraded answer because a breaker was open."""
        self.breaker: Callable[[LaneSpec, bool], bool] | None = None
        """`Admission.refuses` of the gate that last refused this route."""

    @cached_property
    def unknown_keys(self) -> "RouteState":
        """A separate lane for this route's look-ups of keys that a filter calls absent."""
        name, limit = (
            self.lane.name,
            min(self.lane.limit or UNKNOWN_KEYS_AT_ONCE, UNKNOWN_KEYS_AT_ONCE),
        )
        lane = LaneSpec(f"{name} (unknown keys)", Tier.PROTECTED, limit, self.lane.wait, True, True)
        state = RouteState(lane, self._clock, self.deadline)
        state.during.threaded = self.during.threaded
        return state

    def is_clear(self) -> bool:
        """Whether `RequestContext.queue_up` would have nothing to wait for."""
        if self.blocks_loop or (self.during.threaded and running_loop()):
            return False
        return self.gate is None or self.gate.is_clear(self.lane)

    def note_refusal(self, failure: Overloaded | None) -> None:
        self.refusals += failure is not None and failure.reason == "breaker"

    def sure_to_refuse(self, *, last: bool = False) -> bool:
        """Whether an open breaker is sure to refuse this request, so the app need not run.

        This may be asked several times for one request. An open breaker lets a few requests
        through, and only the call with `last` uses up such a turn.
        """
        if self.optional or self.refusals < KNOWN_AFTER or self.breaker is None:
            return False
        return self.breaker(self.lane, last)


class RequestContext:
    """The state of one request, load or job run, shared by all its tasks and threads.

    Rarely used attributes have their defaults on the class, which makes a new context cheap.
    """

    parent: "RequestContext | None" = None
    """The context of the work that called this load or job."""
    interrupted = False
    """dbguard has cancelled `task` to deliver a refusal."""
    refused: "weakref.WeakSet[Future] | None" = None
    """The futures that `task` was awaiting together when one of them was refused."""
    wrote = stored = False
    called = False
    """The request has selected from a database function, which may have written."""
    invoked = False
    """A statement has used a database function that is not known to be harmless."""
    committed_call = False
    """The request committed after `invoked` was set, so the function may have stored something."""
    failed_statement: tuple[str, Any] | None = None
    """The text and parameters of the statement behind `failure`, if there was one."""
    recovered = False
    """The database has answered since `failure`, so a 4xx of the app's is a real answer."""
    degraded = ""
    """How a cached function was answered for this request, if not with a fresh value."""
    tags: set[str] | None = None
    """For a load: the tags of the cache entries that it has used."""
    receipt: Any = None
    """The receipt of the last invalidation. The response waits until that is in force."""
    markable = False
    """The work answers an HTTP request whose response can still be marked as degraded."""
    has_substitute = False
    """For a load: its caller has a stale copy or a fallback, so it need not wait for long."""
    threads: "frozenset[Future]" = frozenset()
    """The tasks and futures that await this request's worker threads."""
    gone = False
    """The request is a read, and its client has disconnected."""
    queued = waited = 0.0
    """Seconds spent waiting: `queued` in total, and `waited` before the first checkout."""

    def __init__(self, route_state: RouteState) -> None:
        self.route_state = route_state
        self.owner = new_number()
        """The number that identifies this request as the holder of its connections."""
        self.thread_queue: ThreadQueue | None = route_state.during
        """The thread queue of the current lane, or None once the request has ended."""
        self.deadline = route_state.deadline
        self.supervised = route_state.deadline is not None
        """Whether statements must be checked for a deadline, job, failure or cancel."""
        self.holder: RequestContext | None = None
        """For a load that runs inside its caller: the work that will return its connections."""
        self.job: Run | None = None
        self.task: asyncio.Task[Any] | None = None
        """The task that awaits the answer. If it is `interrupted`, it gives a degraded one."""
        self.unsafe = False
        """The work may write, as a POST may."""
        self.refusable = True
        """False once a refusal would leave work half done. Checkouts then wait as in the pool."""
        self.checkouts = 0
        """How many connections the request has taken so far."""
        self.failure: Overloaded | None = None
        self.inside = False
        """The request holds a turn in the thread queue."""

    @property
    def lane(self) -> LaneSpec:
        return BACKGROUND if self.thread_queue is None else self.thread_queue.lane

    @property
    def urgent(self) -> bool:
        """Whether this work is critical or unrefusable, and so must not wait for refusable work."""
        return self.lane.tier is Tier.CRITICAL or not self.refusable

    @property
    def may_have_stored(self) -> bool:
        return self.stored or self.called or self.committed_call

    def identity(self) -> tuple[int, int]:
        """Return numbers for the caller (positive) and the URL (negative). 0 means unknown."""
        return (0 if self.parent is None else self.parent.identity()[0]), 0

    def caller_name(self) -> str | None:
        """Return the caller's display name, which is the same in all workers. Thread-safe."""
        return None if self.parent is None else self.parent.caller_name()

    def watch_client(self) -> None:
        """Arrange for `gone` to be set if the client disconnects. Thread-safe; never blocks."""

    def can_stop(self, task_id: int) -> bool:
        """Whether a statement of this task (0 for a thread) can fail with nothing half done."""
        wrote = self.wrote or self.called or self.committed_call
        if wrote or self.holder or not (self.refusable and self.lane.sheddable):
            return False
        awaited = awaited_by(self.task)
        if task_id:
            return task_id in map(id, awaited)
        return self.task is None or (bool(self.threads) and self.threads.issubset(awaited))

    def can_take_back(self) -> bool:
        """Whether the client can still be told to try again, although the handler has started."""
        return False

    def take_back(self, refusal: Overloaded) -> None:
        """Refuse work that has already started, so that its answer says to try again."""
        self.fail(copy_of(refusal))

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

    def take_interruption(self) -> bool:
        """Undo dbguard's cancellation of `task`. True if there was one and no other is pending."""
        interrupted, self.interrupted = self.interrupted, False
        return interrupted and self.task is not None and not self.task.uncancel()

    def refused_by(self, error: BaseException) -> bool:
        """Whether the `error` that ended the app's code was caused by overload."""
        return self.take_interruption() or (
            isinstance(error, Exception) and caused_by_overload(error)
        )

    async def queue_up(self, unsafe: bool, exhausted: bool) -> None:
        """Wait at the gate and in the thread queue before the work starts, if that is needed.

        Raises `Overloaded`. This is the last chance to refuse `unsafe` work. `exhausted` is true
        inside `dbguard.testing.exhausted`.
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
        """Take a turn in `queue` if one is free at once."""
        self.inside = not queue.queue and queue.try_enter(self.owner)
        return self.inside

    async def enter(self, queue: ThreadQueue) -> None:
        if queue.threaded and not self.try_enter(queue):
            waited = await queue.enter(self.owner)
            self.waited, self.queued = self.waited + waited, self.queued + waited
            self.inside = True

    def leave(self) -> None:
        """Give up the turn in the thread queue."""
        self.inside, self.waited = False, 0.0
        if self.thread_queue is not None:
            self.thread_queue.leave(self.owner)

    def move(self, queue: ThreadQueue | None) -> None:
        """Move to the lane of `queue` after the response. What still runs cannot be refused."""
        if self.inside:
            self.leave()
        self.thread_queue, self.deadline = queue, None
        self.refusable = self.markable = False


def own_owner() -> int:
    """Return the owner number for connections that the running code takes."""
    request = current.get()
    return own_number() if request is None or request.thread_queue is None else request.owner


OUTSIDE = RequestContext(RouteState(BACKGROUND, float))
"""The context for code that runs outside any request. It never ends."""

current: ContextVar[RequestContext | None] = ContextVar("dbguard.request", default=None)
