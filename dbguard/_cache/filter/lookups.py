"""Look-ups that a filter calls absent. That is only a hint, so they go ahead when there is room."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from dbguard._core.errors import Overloaded
from dbguard._core.policy import LONGEST_QUEUE
from dbguard._core.waiting import Parker, WaitQueue

WIDTH = 2
"""Doubtful look-ups that run at once. The rest wait."""
LONGEST_WAIT = 2.0
PAUSE = 0.5
"""Seconds for which no look-up is tried, once the gate has refused the load of one."""
CROWD = 16
STEP = 0.025
STUCK_STEPS = 4

Waiting = Callable[[], contextlib.AbstractContextManager[None]]


class Filter(Protocol):
    def doubt(self, key: Any) -> int | None:
        """The key's hash if the filter lacks it. None stands for "maybe"."""

    def learn(self, hashed: int) -> None: ...

    def may_have(self, hashed: int) -> bool: ...


Filters = Mapping[str | None, Filter]
"""By parameter. None stands for the only parameter that there is."""


def by_parameter(filters: Filters, names: Collection[str], where: str) -> dict[str, Filter]:
    known = ", ".join(names) or "none"
    if None in filters and len(names) != 1:
        raise ValueError(
            f"exists must say which parameter of {where} is the key, as in "
            f'exists={{"item_id": keys}}; it has {known}'
        )
    named = {name or next(iter(names)): each for name, each in filters.items()}
    for name in named.keys() - set(names):
        raise ValueError(f"exists names {name!r}, which is no parameter of {where}; it has {known}")
    return named


@dataclass(eq=False, slots=True)
class Lookup:
    found: bool = False
    refused: bool = False
    """The gate had no room for its load, which may still be waiting there."""


class Existence:
    """The filters of one route or function, by parameter."""

    def __init__(
        self, name: str, filters: Mapping[str, Filter], clock: Callable[[], float]
    ) -> None:
        self._name = name
        self._filters = filters
        self._clock = clock
        self._line = WaitQueue()
        self._running: set[Lookup] = set()
        self._paused_until = -math.inf
        self._refused_at = -math.inf
        """When one last waited in vain. For a while after that, the line is kept short."""
        self._still = 0
        """Steps for which the line has not moved. Counted, not timed, so that lag is excused."""

    @contextlib.asynccontextmanager
    async def look_up(
        self, values: Mapping[str, Any], parker: Parker | None, waiting: Waiting
    ) -> AsyncIterator[Lookup]:
        """Raises `Overloaded` instead of entering. Without `parker`, never waits."""
        lookup = Lookup()
        doubts = [
            (known, hashed)
            for name, known in self._filters.items()
            if name in values and (hashed := known.doubt(values[name])) is not None
        ]
        if not doubts:
            yield lookup
            return
        await self._admit(lookup, *doubts[0], parker, waiting)
        try:
            yield lookup
        finally:
            if lookup.found:
                for known, hashed in doubts:
                    known.learn(hashed)
            if lookup.refused:
                self._paused_until = self._clock() + PAUSE
            self._running.discard(lookup)
            self._still = 0
            self._line.wake_first()

    async def _admit(
        self, lookup: Lookup, known: Filter, hashed: int, parker: Parker | None, waiting: Waiting
    ) -> None:
        came = self._clock()
        refusal = Overloaded(f"{self._name} has too many look-ups of unknown keys.", "timeout")
        if came < self._paused_until:
            raise refusal
        if parker is not None and (self._line.parked or len(self._running) >= WIDTH):
            hopeless = came < self._refused_at + LONGEST_WAIT
            if len(self._line.parked) >= (WIDTH if hopeless else LONGEST_QUEUE):
                raise refusal
            with waiting(), self._line.joined(parker):
                await self._line.until_first(parker)
                while len(self._running) >= WIDTH and not known.may_have(hashed):
                    stuck = self._still >= STUCK_STEPS and len(self._line.parked) > CROWD
                    if stuck or self._clock() - came > LONGEST_WAIT:
                        self._refused_at = self._clock()
                        raise refusal
                    self._still += 1
                    await parker.park(STEP)
                if self._clock() < self._paused_until:
                    raise refusal
                self._running.add(lookup)  # Before the next in line is woken.
        else:
            self._running.add(lookup)
