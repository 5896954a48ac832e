"""Permits for sync code on the event loop, which cannot wait when it asks for a connection."""

import asyncio
import contextlib

from dbguard._admission.admission import Admission
from dbguard._admission.lane import Permit
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.policy import LaneSpec
from dbguard._core.waiting import TaskParker

KEPT_FOR = 0.1
FUTILE_FOR = 10.0
"""Seconds without permits for a route that let one lapse, since it does something else first."""


class EarlyPermits:
    """A route that has asked that way waits for a permit first, before the app runs."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.kept: dict[int, Permit] = {}
        """By owner."""
        self._futile_until: dict[LaneSpec, float] = {}

    async def get(self, request: RequestContext) -> None:
        admission, lane = self._admission, request.route_state.lane
        if self._futile_until.get(lane, 0) > asyncio.get_running_loop().time():
            return
        with contextlib.suppress(Overloaded):  # The request may turn out to need none.
            permit = admission.take(lane, request.owner, 0)
            self._keep(
                permit or await admission.wait(lane, request.owner, 0, TaskParker()), KEPT_FOR
            )

    def hold_over(self, permit: Permit) -> None:
        """A commit has returned its connection, and a `refresh` may follow in the same breath."""
        permit.request, permit.bounded, permit.wrote = None, None, False
        self._keep(permit, 0)

    def drop(self, owner: int) -> None:
        permit = self.kept.pop(owner, None)
        if permit is not None and permit.sql:
            self._admission.release(permit)
        elif permit is not None:
            self._admission.unused(permit, None)

    def _keep(self, permit: Permit, seconds: float) -> None:
        self.drop(permit.owner)
        self.kept[permit.owner] = permit
        asyncio.get_running_loop().call_later(seconds, self._lapse, permit)

    def _lapse(self, permit: Permit) -> None:
        if self.kept.get(permit.owner) is permit:
            self.drop(permit.owner)
            if permit.site is None:
                self._futile_until[permit.lane.spec] = (
                    asyncio.get_running_loop().time() + FUTILE_FOR
                )
