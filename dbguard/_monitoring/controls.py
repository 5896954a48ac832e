"""`Guard.controls`, the public face of the operator's controls."""

from dbguard._core.flags import MODE, PAUSE, Mode, mode_of
from dbguard._core.settings import Duration
from dbguard._monitoring.active_controls import ActiveControls


class Controls:
    """`Guard.controls`. Each method returns whether the whole fleet has the change.

    Without Redis the fleet is the workers of this host, and a control lasts while any of them
    does. While Redis is away, this worker has it at once and the others when Redis is back. On an
    event loop a method does not wait for Redis, and so returns False.

    A control with a `duration` lifts itself after that long.
    """

    def __init__(self, active: ActiveControls) -> None:
        self._active = active

    def degrade(
        self,
        pattern: str | None = None,
        *,
        caller: str | None = None,
        duration: Duration | None = None,
    ) -> bool:
        """Answer these routes, or this caller, from the cache, else the fallback, else with 503."""
        name = self._active.to_degrade(pattern, caller, self._active.lanes.named_tiers())
        return self._active.impose(name, duration)

    def restore(self, pattern: str | None = None, *, caller: str | None = None) -> bool:
        """Undo `degrade`."""
        return self._active.lift(self._active.to_restore(pattern, caller))

    def pause(self, job: str, *, duration: Duration | None = None) -> bool:
        """Skip a job's runs, and end the one that is alive."""
        return self._active.impose(PAUSE + self._active.find_job(job), duration)

    def resume(self, job: str) -> bool:
        """Undo `pause`."""
        return self._active.lift(PAUSE + self._active.find_job(job))

    def set_mode(self, mode: Mode | None, *, duration: Duration | None = None) -> bool:
        """Override the configured mode. None goes back to it."""
        return self._active.impose(MODE, duration, "" if mode is None else mode_of("mode", mode))
