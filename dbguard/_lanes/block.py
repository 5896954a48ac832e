"""What `guard.lane` returns: entering a lane, and leaving it."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from dbguard._admission.permit import Permit
from dbguard._core import functions
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded, caused_by_overload, copy_of
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import Tier
from dbguard._core.tasks import current_task, running_loop
from dbguard._core.waiting import Parker, TaskParker, ThreadParker, run_blocking
from dbguard._lanes.contexts import LaneContext, NestedContext, TieredContext
from dbguard._lanes.errors import interrupted
from dbguard._lanes.names import NamedLane

F = TypeVar("F", bound=Callable[..., Any])

_CRITICAL, _NORMAL, _PROTECTED, _BACKGROUND = Tier


class LaneServices:
    """The parts of a guard that its lanes use."""

    def __init__(
        self,
        flags: RuntimeFlags,
        start: Callable[[Tier, Parker | None], Any],
        held: Callable[[int], list[Permit]],
    ) -> None:
        """`start` is awaited the first time that this process enters a lane."""
        self.flags, self.start, self.held = flags, start, held
        self.after_fork()

    def after_fork(self) -> None:
        self.started = False


class LaneBlock:
    """A context manager and decorator, sync and async. Any number of callers may share one."""

    __slots__ = ("_caller", "_named", "_open", "_services")

    def __init__(self, services: LaneServices, named: NamedLane, caller: object) -> None:
        if caller is not None and type(caller) is not str:
            caller = caller_text(caller)
        self._services, self._named = services, named
        self._caller = (caller.strip() or None) if caller else None
        self._open: dict[LaneContext, None] = {}

    def __enter__(self) -> None:
        if not self._begin(context := self._context()):
            run_blocking(self._admit(context, None if running_loop() else ThreadParker()))

    async def __aenter__(self) -> None:
        if not self._begin(context := self._context()):
            await self._admit(context, TaskParker())

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        context = self._entered()
        if context.receipt is None or running_loop():
            self._end(context, error)
        else:
            run_blocking(self._end_once_invalidated(context, error, ThreadParker()))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        context = self._entered()
        if context.receipt is None:
            self._end(context, error)
        else:
            await self._end_once_invalidated(context, error, TaskParker())

    def __call__(self, function: F) -> F:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"lane decorates a function, not a {type(function).__name__}")
        name = getattr(function, "__name__", type(function).__name__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{name}() is a generator, so put the lane around the loop that reads it"
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = function(*args, **kwargs)
            if inspect.iscoroutine(result):  # Its work would run outside the lane.
                result.close()
                raise TypeError(f"{name}() returned a coroutine, so make it `async def`")
            return result

        async def acall(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await function(*args, **kwargs)

        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        return cast(F, functions.wrapped(function, acall if is_async else call))

    def _context(self) -> LaneContext:
        named, outer, task = self._named, current.get(), current_task()
        while isinstance(outer, NestedContext) and outer.ended:
            outer = outer.parent
        tier = named.tier
        if outer is None or outer.stage is None:
            context = LaneContext(named.state)
            context.refusable, context.repeatable = tier is not _BACKGROUND, tier is _PROTECTED
            if outer is not None:  # A thread that outlives its job's run must still stop with it.
                context.join(outer.job)
        elif tier is not None and tier is not _NORMAL:
            context = TieredContext(named, outer)
            context.refusable = tier is _PROTECTED and not outer.wrote
        elif isinstance(outer, TieredContext):
            context = TieredContext(named, outer)
            context.refusable = outer.refusable and (task is None or outer.task in (None, task))
        else:
            return NestedContext(named, outer)
        context.unsafe, context.task = tier is not _PROTECTED, task
        return context

    def _begin(self, context: LaneContext) -> bool:
        """Open `context`, and return whether its work can start without `_admit`."""
        services, flags = self._services, self._services.flags
        context.caller, context.flags, self._open[context] = self._caller, flags, None
        context.open()
        flags.refresh()
        if flags.overridden or flags.degraded_lanes or flags.exhausted or not services.started:
            return False
        if type(context) is LaneContext:
            if not context.enters_at_once(context.patient and context.refusable):
                return False
            context.refusable = not context.unsafe
        return True

    async def _admit(self, context: LaneContext, parker: Parker | None) -> None:
        """Start the guard if needed, apply the operator's controls, and queue for room.

        Unprotected work may have side effects, such as charging a card, before its first query. So
        it is refused here or not at all: once it has started, it waits as the pool would.
        """
        services, flags, own = self._services, self._services.flags, type(context) is LaneContext
        try:
            if not services.started:
                await services.start(context.lane.tier, parker)
                services.started = True
            if flags.enforcing:
                self._obey_operator(context)
                if own and parker is not None:
                    last_chance = context.patient and context.refusable
                    if last_chance and flags.exhausted:
                        context.refuse_as_exhausted()
                    if not context.enters_at_once(last_chance):
                        await context.queue_up(last_chance, parker)
        except BaseException as error:
            self._end(context, error, started=False)
            raise
        if own:
            context.refusable = not context.unsafe

    def _obey_operator(self, context: LaneContext) -> None:
        """Refuse a degraded lane or caller. An inherited caller was checked by the outer work."""
        flags, name = self._services.flags, self._named.name
        if name in flags.degraded_lanes:
            subject = "it"
        elif context.caller is not None and flags.shuts_out(context.caller_name()):
            subject = "its caller"
        else:
            return
        refusal = Overloaded(f"{name} was not run, since {subject} is degraded.", "skipped")
        context.fail(copy_of(refusal))
        raise refusal

    def _entered(self) -> LaneContext:
        context = current.get()
        while context not in self._open and context is not None:
            context = context.parent
        return cast(LaneContext, context) or next(reversed(self._open))

    async def _end_once_invalidated(
        self, context: LaneContext, error: BaseException | None, parker: Parker
    ) -> None:
        """Wait for all workers to hear the lane's invalidations, and then end the lane."""
        try:
            if type(context) is LaneContext:
                await context.receipt.wait(parker)
        finally:
            self._end(context, error)

    def _end(self, context: LaneContext, error: BaseException | None, started: bool = True) -> None:
        del self._open[context]
        context.close()
        own = type(context) is LaneContext
        if context.checkouts and context.parent is not None:
            self._hand_over(context, context.parent)
        if error is None:
            if own and not context.checkouts:
                context.route_state.optional = True
            return self._named.count("served")
        refused = isinstance(error, Exception) and caused_by_overload(error)
        outermost = own or (context.parent is not None and context.parent.stage is None)
        stored = outermost and context.stored
        final = stored or (own and started and context.unsafe)
        self._named.count("refused" if refused and not final else "failed")
        grouped = isinstance(error, BaseExceptionGroup) and error.subgroup(Overloaded)
        if final and (grouped or isinstance(error, Overloaded)):
            done = "committed a write" if stored else "started"
            message = (
                f"{self._named.name} could not go on after it had {done}, so it must not just be "
                f"tried again. {context.failure or error}"
            )
            raise interrupted(message, error) from error
        protected = self._named.tier is _PROTECTED and self._services.flags.enforcing
        if refused and protected and not (final or isinstance(error, Overloaded)):
            raise copy_of(context.failure or Overloaded()) from error
        return None

    def _hand_over(self, context: LaneContext, outer: RequestContext) -> None:
        """Pass this lane's permits to the outer work, whose session may keep the connections."""
        while isinstance(outer, NestedContext):
            outer = outer.parent
        for permit in self._services.held(context.owner):
            if permit.request is not None and permit.request() is context:
                permit.request = weakref.ref(outer)


def caller_text(caller: object) -> str:
    """Return `caller` as text. Reject objects that print as an address, which never repeats."""
    kind: Any = type(caller)
    if callable(caller) or (kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__):
        raise TypeError(f"caller must be a name or an id, not a {kind.__name__}")
    return str(caller)
