"""Permits for sync code on the event loop, which cannot wait when it asks for a connection."""

import asyncio
import contextlib

from dbguard._admission.admission import Admission
from dbguard._admission.lane import Permit
from dbguard._admission.work import Work
from dbguard._errors import Overloaded
from dbguard._runtime import TaskParker

KEPT_FOR = 0.25


class Prepaid:
    """A route that has asked that way waits for a permit first, before the app runs."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.kept: dict[int, Permit] = {}
        """By owner."""

    async def get(self, work: Work) -> None:
        admission, lane = self._admission, work.course.lane
        with contextlib.suppress(Overloaded):  # The request may turn out to need none.
            permit = admission.take(lane, work.owner, 0)
            self._keep(permit or await admission.wait(lane, work.owner, 0, TaskParker()), KEPT_FOR)

    def hold_over(self, permit: Permit) -> None:
        """A commit has returned its connection, and a `refresh` may follow in the same breath."""
        permit.work, permit.bounded, permit.wrote = None, None, False
        self._keep(permit, 0)

    def drop(self, owner: int, permit: Permit | None = None) -> None:
        kept = self.kept.get(owner)
        if kept is not None and permit in (None, kept) and self.kept.pop(owner, None) is kept:
            if kept.sql:
                self._admission.release(kept)
            else:
                self._admission.unused(kept, None)

    def _keep(self, permit: Permit, seconds: float) -> None:
        self.drop(permit.owner)
        self.kept[permit.owner] = permit
        asyncio.get_running_loop().call_later(seconds, self.drop, permit.owner, permit)
