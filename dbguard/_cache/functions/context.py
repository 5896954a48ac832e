"""The context in which a cached function runs: as part of its caller, but in a lane of its own."""

import contextlib
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from dbguard._cache.filter.lookups import Doubts
from dbguard._core.context import OUTSIDE, RequestContext, current, own_owner
from dbguard._core.errors import Overloaded, caused_by_overload, copy_of
from dbguard._core.policy import Tier
from dbguard._core.route_state import RouteState
from dbguard._core.tasks import current_task


def priority_of(caller: RequestContext | None, has_substitute: bool) -> Tier:
    """How a load for `caller` queues. See `Call.priority`."""
    if caller is None or caller.lane.tier is Tier.BACKGROUND:
        return Tier.BACKGROUND
    # With nothing to return instead, a refusal would end a task that nobody may be awaiting.
    own = caller.can_refuse(0 if (task := current_task()) is None else id(task))
    if not caller.urgent and (has_substitute or own):
        return Tier.PROTECTED
    return Tier.CRITICAL if caller.urgent or caller.patient else Tier.NORMAL


class FunctionContext(RequestContext):
    doubts: Doubts
    """The filters that lack the key which is being loaded."""

    def __init__(
        self, function: object, own: RouteState, caller: RequestContext | None, priority: Tier
    ) -> None:
        """Critical and background work stays in its lane. Any other moves to the lane of `own`."""
        super().__init__(own)
        outer = caller if caller is not None and caller.stage else OUTSIDE
        self._function, self.parent, self.tags = function, caller, set()
        self.owner, self.task = own_owner(), current_task()
        self.holder, self.wrote = outer.holder or outer, outer.wrote
        self.refusable = priority is Tier.PROTECTED
        if outer.lane.tier in (Tier.CRITICAL, Tier.BACKGROUND):
            self.stage, self.refusable = outer.stage, outer.refusable
        if outer.lane.tier is Tier.CRITICAL or (outer.deadline and outer.job):
            self.deadline = outer.deadline
        self.supervised = self.deadline is not None
        self.join(None if caller is None else caller.job)

    def is_within(self, function: object) -> bool:
        """Whether this is a run of `function`, or was called by one."""
        outer = self.parent
        within = isinstance(outer, FunctionContext) and outer.is_within(function)
        return within or function is self._function

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Raises `Overloaded` for whatever error the app has made of a refusal."""
        token = current.set(self)
        try:
            yield
        except Exception as error:
            answered = self.failure and not self.recovered and isinstance(error, HTTPException)
            if caused_by_overload(error) or answered:
                own = error if isinstance(error, Overloaded) else Overloaded()
                raise copy_of(self.failure or own) from error
            raise
        finally:
            current.reset(token)
            self.move(None)
            if self.parent is not None:
                self.parent.queued += self.queued
            self.task = self.parent = None
