"""What the gate knows about the request on whose behalf code is running."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dbguard._admission.entrance import Entrance
from dbguard._admission.lane import LaneSpec, Tier
from dbguard._errors import Overloaded

BACKGROUND = LaneSpec("background", Tier.BACKGROUND)
# The outer coroutine of every task in an anyio group, which therefore identifies none of them.
_ANY_GROUP_TASK = "TaskHandle._run_coro"


class Course:
    """The lanes that one route's requests go through."""

    def __init__(self, lane: LaneSpec, clock: Callable[[], float]) -> None:
        self.lane = lane
        self.during = Entrance(lane, clock)
        # Background tasks and dependencies' exits run after the response. They get a background
        # lane of their own, so that one route's pile of tasks cannot delay another's commit.
        self.after = Entrance(LaneSpec(f"{lane.name} (after response)", Tier.BACKGROUND), clock)
        self.outliving: set[str] = set()
        """Names of the coroutines that this route starts as tasks and does not wait for."""


class Work:
    """One request. Threads and tasks get copies of the context, so they share this object."""

    __slots__ = (
        "committed",
        "course",
        "degraded",
        "entrance",
        "failure",
        "inside",
        "owner",
        "tasks",
        "unsafe",
        "waited",
    )

    def __init__(self, course: Course, unsafe: bool) -> None:
        self.course = course
        self.unsafe = unsafe
        """Whether the request's method lets it write."""
        self.entrance: Entrance | None = course.during
        """The way into its present lane, or None once it has ended."""
        self.committed = False
        self.failure: Overloaded | None = None
        self.degraded = ""
        """How a cached function that it called was answered, if not with a fresh value."""
        self.owner = id(self)
        """Who holds the connections that it takes."""
        self.inside = False
        self.waited = 0.0
        """Seconds spent at the entrance."""
        self.tasks: dict[str, asyncio.Task[Any]] | None = None

    def includes(self, task: asyncio.Task[Any]) -> bool:
        """Whether `task` works for the request, as opposed to being left to run on its own."""
        name = getattr(task.get_coro(), "__qualname__", _ANY_GROUP_TASK)
        if self.tasks is None:
            self.tasks = {}
        self.tasks[name] = task
        return name not in self.course.outliving

    def walk_in(self, entrance: Entrance) -> bool:
        """Pass `entrance` if that takes no waiting."""
        self.inside = not entrance.queue and entrance.try_enter(id(self))
        return self.inside

    async def enter(self, entrance: Entrance) -> None:
        if entrance.threaded and not self.walk_in(entrance):
            self.waited = await entrance.enter(id(self))
            self.inside = True

    def leave(self) -> None:
        """Make way at the entrance."""
        self.inside = False
        self.waited = 0.0
        if self.entrance is not None:
            self.entrance.leave(id(self))

    def move(self, entrance: Entrance | None) -> None:
        if self.inside:
            self.leave()
        self.entrance = entrance

    def learn_tasks(self, *, succeeded: bool) -> None:
        """Note which tasks outlive a successful request; the next such task is background work.

        Otherwise a critical route could fill the pool with work that it only started.
        """
        tasks, self.tasks = self.tasks or {}, None
        own = asyncio.current_task()
        for name, task in tasks.items():
            if task is own or task.done() or name == _ANY_GROUP_TASK:
                self.course.outliving.discard(name)
            elif succeeded:
                self.course.outliving.add(name)


def unattached_owner() -> int:
    """Who holds a connection that is taken outside any request: the task, else the thread."""
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    return threading.get_ident() if task is None else id(task)


current: ContextVar[Work | None] = ContextVar("dbguard.work", default=None)
