"""What the gate knows about the request on whose behalf code is running."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

from dbguard._admission.entrance import Entrance
from dbguard._admission.lane import LaneSpec, Tier
from dbguard._errors import Overloaded

BACKGROUND = LaneSpec("background", Tier.BACKGROUND)


class Course:
    """The lanes that one route's requests go through."""

    def __init__(self, lane: LaneSpec, clock: Callable[[], float]) -> None:
        self.lane = lane
        self.during = Entrance(lane, clock)
        # Background tasks and dependencies' exits run after the response. They get a background
        # lane of their own, so that one route's pile of tasks cannot delay another's commit.
        self.after = Entrance(LaneSpec(f"{lane.name} (after response)", Tier.BACKGROUND), clock)
        self.outliving: set[CodeType] = set()
        """Coroutines that this route starts as tasks and does not wait for."""


class Work:
    """One request. Threads and tasks get copies of the context, so they share this object."""

    __slots__ = (
        "committed",
        "course",
        "entrance",
        "failure",
        "inside",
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
        self.inside = False
        self.waited = 0.0
        """Seconds spent at the entrance."""
        self.tasks: dict[CodeType, asyncio.Task[Any]] | None = None

    def includes(self, task: asyncio.Task[Any]) -> bool:
        """Whether `task` works for the request, as opposed to being left to run on its own."""
        code = getattr(task.get_coro(), "cr_code", None)
        if code is None:
            return True
        if self.tasks is None:
            self.tasks = {}
        self.tasks[code] = task
        return code not in self.course.outliving

    async def enter(self) -> None:
        """Queue at the entrance of the present lane."""
        entrance = self.entrance
        if entrance is not None:
            if not entrance.try_enter(id(self)):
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
        for code, task in tasks.items():
            # Every task of an anyio group has the same outer coroutine, so it identifies nothing.
            if task.done() or task is own or code.co_qualname.startswith("TaskHandle."):
                self.course.outliving.discard(code)
            elif succeeded:
                self.course.outliving.add(code)


current: ContextVar[Work | None] = ContextVar("dbguard.work", default=None)
