"""What the gate knows about the request on whose behalf code is running."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec, Tier
from dbguard._core.thread_queue import ThreadQueue

BACKGROUND = LaneSpec("background", Tier.BACKGROUND)
# The outer coroutine of every task in an anyio group, which therefore identifies none of them.
_ANY_GROUP_TASK = "TaskHandle._run_coro"
KNOWN_AFTER = 20


class Run(Protocol):
    """A job's run, which can lose its right to the database. Either method then raises."""

    def check_connection(self) -> None: ...

    def check_statement(self) -> None: ...


class Prepayment(Protocol):
    async def get(self, request: "RequestContext") -> None: ...

    def drop(self, owner: int) -> None: ...


class RouteState:
    """The lanes that one route's requests go through."""

    def __init__(
        self, lane: LaneSpec, clock: Callable[[], float], deadline: float | None = None
    ) -> None:
        self.lane = lane
        self.deadline = deadline
        """Seconds after which the server stops a statement."""
        self.during = ThreadQueue(lane, clock)
        # Background tasks and dependencies' exits run after the response. They get a background
        # lane of their own, so that one route's pile of tasks cannot delay another's commit.
        self.after = ThreadQueue(LaneSpec(f"{lane.name} (after response)", Tier.BACKGROUND), clock)
        self.outliving: set[str] = set()
        """Names of the coroutines that this route starts as tasks and does not wait for."""
        self.own = {_ANY_GROUP_TASK}
        """Names of the coroutines that always work for the request."""
        self.early: Prepayment | None = None
        """Set once it has used a sync engine on the event loop."""
        self.optional = False
        """A request has succeeded without a connection, so others might."""
        self.refusals = 0
        """How many requests a breaker has had answered in the app's place."""
        self.breaker: Callable[[LaneSpec], bool] | None = None
        """Refuses a request, if the breaker that refused the last one still would."""

    def note_refusal(self, failure: Overloaded | None) -> None:
        self.refusals += failure is not None and failure.reason == "breaker"

    def shut(self) -> bool:
        """Whether to spare the app a request that is known to end in a refusal."""
        if self.optional or self.refusals < KNOWN_AFTER or self.breaker is None:
            return False
        return self.breaker(self.lane)


class RequestContext:
    """One request. Threads and tasks get copies of the context, so they share this object."""

    __slots__ = (
        "__weakref__",
        "caller",
        "committed",
        "connected",
        "deadline",
        "degraded",
        "failure",
        "inside",
        "job",
        "owner",
        "queued",
        "route_state",
        "supervised",
        "tasks",
        "thread_queue",
        "unsafe",
        "waited",
    )

    def __init__(self, route_state: RouteState, unsafe: bool) -> None:
        self.route_state = route_state
        self.unsafe = unsafe
        """Whether the request's method lets it write."""
        self.thread_queue: ThreadQueue | None = route_state.during
        """The way into its present lane, or None once it has ended."""
        self.deadline = route_state.deadline
        self.job: Run | None = None
        self.supervised = route_state.deadline is not None
        """Whether it has a deadline or is part of a run."""
        self.committed = self.connected = False
        self.failure: Overloaded | None = None
        self.degraded = ""
        """How a cached function that it called was answered, if not with a fresh value."""
        self.owner = id(self)
        """Who holds the connections that it takes."""
        self.caller: RequestContext | None = None
        """For a load that runs within its caller's call, that caller."""
        self.inside = False
        self.queued = 0.0
        """Seconds spent waiting for connections."""
        self.waited = 0.0
        """Seconds spent at the entrance."""
        self.tasks: dict[str, asyncio.Task[Any]] | None = None

    def join(self, run: Run | None, deadline: float | None = None) -> None:
        """Become part of a job's run, if there is one. `deadline` applies if the job has none."""
        if run is not None:
            self.job, self.supervised = run, True
            self.deadline = self.deadline or deadline

    def includes(self, task: asyncio.Task[Any]) -> bool:
        """Whether `task` works for the request, as opposed to being left to run on its own."""
        name = getattr(task.get_coro(), "__qualname__", _ANY_GROUP_TASK)
        if name in self.route_state.own:
            return True
        if self.tasks is None:
            self.tasks = {}
        self.tasks[name] = task
        return name not in self.route_state.outliving

    def try_enter(self, thread_queue: ThreadQueue) -> bool:
        """Pass `thread_queue` if that takes no waiting."""
        self.inside = not thread_queue.queue and thread_queue.try_enter(id(self))
        return self.inside

    async def enter(self, thread_queue: ThreadQueue) -> None:
        if thread_queue.threaded and not self.try_enter(thread_queue):
            self.waited = await thread_queue.enter(id(self))
            self.queued += self.waited
            self.inside = True

    def leave(self) -> None:
        """Make way at the entrance."""
        self.inside = False
        self.waited = 0.0
        if self.thread_queue is not None:
            self.thread_queue.leave(id(self))

    def move(self, thread_queue: ThreadQueue | None) -> None:
        if self.inside:
            self.leave()
        self.thread_queue, self.deadline = thread_queue, None

    def learn_tasks(self, *, succeeded: bool) -> None:
        """Note which tasks outlive a successful request; the next such task is background work.

        Otherwise a critical route could fill the pool with work that it only started.
        """
        tasks, self.tasks = self.tasks or {}, None
        own = asyncio.current_task()
        for name, task in tasks.items():
            if task is own:
                self.route_state.own.add(name)
            if task is own or task.done():
                self.route_state.outliving.discard(name)
            elif succeeded:
                self.route_state.outliving.add(name)


def for_refresh(parent: RequestContext | None, route_state: RouteState) -> RouteState:
    """A job refreshes an entry in its own lane. Anybody else does so in that of the entry."""
    in_job = parent is not None and parent.job is not None and parent.thread_queue is not None
    return parent.route_state if parent is not None and in_job else route_state


def unattached_owner() -> int:
    """Who holds a connection that is taken outside any request: the task, else the thread."""
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    return threading.get_ident() if task is None else id(task)


OUTSIDE = RequestContext(RouteState(BACKGROUND, float), unsafe=False)
"""Stands for a caller that is no request, and never ends."""

current: ContextVar[RequestContext | None] = ContextVar("dbguard.work", default=None)
