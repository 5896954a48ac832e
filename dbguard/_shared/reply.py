"""The outcome of an operation on the store, which may still be under way."""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Generic, Self, TypeVar

from dbguard._core.log import LogOnce
from dbguard._core.waiting import Parker, Signal, ThreadParker, run_blocking

T = TypeVar("T")

LONGEST_WAIT = 2.0
"""The most seconds to wait for a reply. Socket time-outs do not cover a hung name server."""

_log = LogOnce("The shared store")


class Reply(Generic[T]):
    """Its `value` stays None if the store gives no answer. The operation may then have run."""

    __slots__ = ("_done", "_steps", "ended", "value")

    def __init__(self) -> None:
        self.value: T | None = None
        self.ended = False
        self._done = Signal()
        self._steps: deque[Callable[[T | None], object]] | None = None

    def end(self, value: T | None = None) -> None:
        self.value, self.ended = value, True
        if self._steps:
            self._follow_up()
        self._done.set()

    def then(self, step: Callable[[T | None], object]) -> Self:
        """Have `step` called with the value, on whichever thread gets that. It must not block."""
        self._steps = deque([step])
        if self.ended:
            self._follow_up()
        return self

    def wait(self) -> T | None:
        """Block the thread until `result` returns."""
        return run_blocking(self.result(ThreadParker()))

    async def result(self, parker: Parker) -> T | None:
        if not self.ended:
            self.hurry(parker)
        if self._done.is_set:
            return self.value
        # A parker may also be woken on other business, so a wake-up is no time-out.
        deadline = monotonic() + LONGEST_WAIT
        while not self._done.is_set and (left := deadline - monotonic()) > 0:
            await self._done.wait(parker, left)
        return self.value

    def hurry(self, parker: Parker) -> None:
        """Somebody is about to wait for this."""

    def _follow_up(self) -> None:
        try:
            step = (self._steps or deque()).popleft()
        except IndexError:  # `then` and `end` came at once, and the other has taken it.
            return
        try:
            step(self.value)
        except Exception as error:
            _log.problem("an answer could not be used", error)
