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
    """Who had the lease at the last `take`. It starts with the `call` that the holder gave."""

    @property
    def lost(self) -> bool:
        """Whether another worker may have taken the lease since `take`."""

    async def look(self, parker: Parker) -> bool:
        """Bring the times up to date. False if that was not possible."""

    def poll(self) -> None:
        """Bring the times up to date, as far as that is possible without waiting."""

    async def take(self, parker: Parker, call: str) -> Verdict:
        """Try to take the lease for `call`, and bring the times up to date."""

    async def confirm(self, parker: Parker) -> None:
        """Bring `lost` up to date, as far as that is possible."""

    def save(self) -> None:
        """Share the times with the other workers. Only the holder of the lease calls this."""

    def release(self) -> Signal | None:
        """Give the lease up, if it is held. If that takes time, return a signal of its end."""

    def forget(self) -> None:
        """Remove the times for everybody, as if the job had never run."""

    def after_fork(self) -> None: ...
