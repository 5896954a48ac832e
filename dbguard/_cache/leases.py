"""The leases that this worker's loads hold, and their renewal."""

import secrets
import threading
from collections.abc import Awaitable, Callable

from dbguard._core.waiting import Parker
from dbguard._shared.store import Store

LASTS = 3.0
"""Seconds for which others wait for the load of a worker that has been killed."""


class Leases:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        store.upkeep.append(self._renew)
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        """Keeps a renewal from being sent after its release."""
        self.held: dict[object, dict[str, tuple[str, int, float]]] = {}
        """For each owner and lease: the holder's name, the slots, and when to let it lapse."""

    def take(
        self, owner: object, lease: str, slots: int, until: float
    ) -> Callable[[Parker], Awaitable[bool | None]]:
        """Ask for a slot. Returns a function that waits to learn whether `owner` has it.

        Whatever the answer, `release` must follow, since a frozen server grants it when it thaws.
        """
        with self._lock:
            holder = secrets.token_hex(8)
            self.held.setdefault(owner, {})[lease] = holder, slots, until
            reply = self._store.acquire(lease, holder, LASTS, slots)

        async def taken(parker: Parker) -> bool | None:
            holders = await reply.result(parker)
            return None if holders is None else holder in holders

        return taken

    def release(self, owner: object) -> None:
        with self._lock:
            for lease, (holder, _, _) in self.held.pop(owner, {}).items():
                self._store.release(lease, holder)

    def _renew(self) -> None:
        with self._lock:
            for leases in self.held.values():
                for lease, (holder, slots, until) in leases.items():
                    if self._clock() < until:
                        self._store.acquire(lease, holder, LASTS, slots)
                    else:
                        self._store.release(lease, holder)
