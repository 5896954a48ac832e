"""What a job asks of the place where its workers agree."""

from typing import Literal, Protocol

from dbguard._core.waiting import Parker, Signal

Verdict = Literal["taken", "busy", "away"]


class Lease(Protocol):
    """The right to run one job, and what all its workers know of it.

    Times are on the guard's clock. No method raises.
    """

    period_began: float | None
    succeeded_at: float | None
    holder: str
    """What the last `take` found to be running: it starts with the `call` that was given."""

    @property
    def lost(self) -> bool:
        """Whether another may have taken it since `take`."""

    async def look(self, parker: Parker) -> bool:
        """Bring the times up to date. False if that was not possible."""

    def poll(self) -> None:
        """The same, as far as it goes without waiting."""

    async def take(self, parker: Parker, call: str) -> Verdict:
        """Brings the times up to date too."""

    async def confirm(self, parker: Parker) -> None:
        """Bring `lost` up to date, as far as that is possible."""

    def save(self) -> None:
        """Share the times. Only the holder does."""

    def release(self) -> Signal | None:
        """It does no harm if `take` failed or was cancelled. The signal says that it is done."""

    def forget(self) -> None:
        """Remove the times for everybody, as if the job had never run."""

    def after_fork(self) -> None: ...
