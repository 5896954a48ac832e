"""Contexts for work inside `guard.lane`, which stands alone or is part of the work around it."""

from contextvars import Token

from dbguard._core.context import RequestContext, current
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import Tier
from dbguard._core.route_state import RouteState
from dbguard._lanes.names import NamedLane


class LaneContext(RequestContext):
    """The context of a job's run, or of a lane that was entered outside any request."""

    caller: str | None = None
    flags: RuntimeFlags
    """This is set whenever `caller` is set."""
    _token: Token[RequestContext | None]

    def open(self) -> None:
        self._token = current.set(self)

    def close(self) -> None:
        """End the lane, and restore the previous context if possible.

        A generator may end its lane out of order, or under other context variables. This context
        then stays current somewhere, but counts as ended.
        """
        self._end()
        if current.get() is self:
            try:  # noqa: SIM105, since `suppress` would be a tenth of a lane's cost
                current.reset(self._token)
            except ValueError:
                pass
        del self._token  # The token would keep every earlier context alive.

    def identity(self) -> tuple[int | None, tuple[int, ...]]:
        return super().identity() if self.caller is None else (abs(hash(self.caller)) + 1, ())

    def caller_name(self) -> str | None:
        return super().caller_name() if self.caller is None else self.flags.name_of(self.caller)

    def name_caller(self, name: str) -> bool:
        if self.parent is not None and self.caller is None:
            return super().name_caller(name)
        self.caller = name
        return True

    def note_write(self, *, stored: bool) -> None:
        super().note_write(stored=stored)
        self.route_state.writes = True

    def _end(self) -> None:
        self.move(None)


class NestedContext(LaneContext):
    """A part of the outer work that queues in another lane.

    It shares the outer context's `__dict__`, so a write, failure or tag of either applies to both.
    Only the attributes in `__slots__` are its own.
    """

    __slots__ = ("_named", "_token", "caller", "checkouts", "flags", "parent")
    parent: RequestContext

    def __init__(self, named: NamedLane, outer: RequestContext) -> None:
        self.__dict__ = outer.__dict__
        self._named: NamedLane | None = named
        self.parent, self.checkouts = outer, 0

    @property
    def ended(self) -> bool:
        return self._named is None

    @property
    def route_state(self) -> RouteState:  # type: ignore[override]
        named, outer = self._named, self.parent
        return outer.route_state if named is None else named.within(outer.lane)

    @property
    def stage(self) -> RouteState | None:  # type: ignore[override]
        named, outer = self._named, self.parent
        return outer.stage if named is None else named.within(outer.lane)

    @property
    def patient(self) -> bool:
        protected = self._named is not None and self._named.tier is Tier.PROTECTED
        return self.route_state.writes if protected else self.parent.patient

    def identity(self) -> tuple[int | None, tuple[int, ...]]:
        return super().identity()[0], self.parent.identity()[1]

    def watch_client(self) -> None:
        self.parent.watch_client()

    def _end(self) -> None:
        if self.checkouts:
            own, outer = self.route_state, self.parent.route_state
            if own.blocks_loop:  # Sync code on the loop cannot wait, so the outer work waits first.
                outer.blocks_loop, outer.door = True, own.door
        self._named = None


class TieredContext(NestedContext):
    """A nested lane that is refusable or not by its own tier, or a lane inside such a lane."""

    __slots__ = ("_refusable_in", "task", "unsafe")

    @property
    def refusable(self) -> bool:
        """False once the outer work moves on, as when a dependency's lane outlasts the response."""
        outer = self.parent
        return not self.ended and self._refusable_in == (outer.refusable, outer.stage)

    @refusable.setter
    def refusable(self, value: bool) -> None:
        outer = self.parent
        self._refusable_in = (outer.refusable, outer.stage) if value else None
