"""Shares entries with the other workers, and gets a load its turn among theirs."""

import math
from collections.abc import Callable

from dbguard._admission.hold import LASTING
from dbguard._cache.entry import REFRESH_AFTER, Entry
from dbguard._cache.leases import Leases
from dbguard._cache.memory import Memory
from dbguard._cache.shared_entries import Copy, SharedEntries
from dbguard._cache.source import Call
from dbguard._core.errors import Overloaded
from dbguard._core.policy import SLOW, Tier
from dbguard._core.waiting import Parker
from dbguard._shared.store import Store

POLL = 0.02
"""Seconds between attempts to get a place under a `limit`."""

Turn = Entry | str | None
"""A fresh entry that makes the load needless, or why it must wait, or None if it may run."""


class Fleet:
    def __init__(
        self, store: Store, memory: Memory, clock: Callable[[], float], reader: Callable[[], bytes]
    ) -> None:
        self._store, self._memory, self._clock = store, memory, clock
        self.entries = SharedEntries(store, clock, reader)
        self.leases = Leases(store, clock)

    async def read(self, call: Call) -> Entry | None:
        """Copy the key's shared entry to this worker's memory. Return it if no load is needed."""
        asked = self._clock()
        if (copy := await self.entries.read(call.place, call.parker())) is None:
            return None
        now, life = self._clock(), min(copy.life, call.source.ttl)
        try:
            loaded = call.codec.decode(copy.payload, copy.miss)
        except Exception:
            return None
        loaded.tags = copy.tags
        entry = call.entry(loaded, now - copy.age, life)
        own = self._memory.get(call.key, now)
        if own is None or own.created < entry.created or entry.fresh_until > own.fresh_until:
            self._memory.put(call.key, entry, asked)
        return entry if copy.age < life * (REFRESH_AFTER if call.refresh else 1) else None

    async def share(self, call: Call, entry: Entry, took: float, mark: tuple[int, bytes]) -> None:
        inherited = tuple(tag for tag in entry.tags if tag not in call.tags)
        copy = Copy(call.codec.encode(entry.value), entry.miss, 0.0, entry.life, inherited)
        kept = entry.kept_until - entry.created
        await self.entries.write(call.place, copy, call.parker(), took=took, kept=kept, mark=mark)

    async def ask(self, call: Call, *, first_in_line: bool = False) -> Turn:
        """Try once to take the key's lease and a place."""
        source, parker = call.source, call.parker()
        # The lease's name has the stamp, so nobody waits for a load that has been invalidated.
        stamp = await self.entries.stamp(call.place, source.soft_timeout, parker)
        until = self._clock() + source.soft_timeout  # Nor does anybody wait for one that hangs.
        taking = self.leases.take(call, f"lease:{call.place.id}:{stamp}", 1, until)
        turn: Turn = await self.read(call)  # The last holder may just have stored the entry.
        if turn is None and await taking(parker) is False:
            turn = "busy"
        if turn is None and not await self._take_place(call, parker, first_in_line):
            turn = "full"
        if turn is not None:
            self.leases.release(call)
        return turn

    async def wait(self, call: Call, turn: Turn, pause: Callable[[], float]) -> Turn:
        """Ask until the load need not wait. `pause` gives the seconds to sleep, or raises."""
        parker, began = call.parker(), self._clock()
        while isinstance(turn, str):
            if turn == "full":
                turn = await self._wait_for_place(call, parker, began)
                continue
            if call.priority is Tier.CRITICAL and self._clock() - began >= SLOW:
                return None  # The load that has the lease may be queued behind other work.
            await parker.park(pause())
            turn = await self.ask(call)
        return turn

    async def _take_place(self, call: Call, parker: Parker, first_in_line: bool) -> bool:
        source, limit = call.source, call.source.lane.limit
        if limit is None or not call.capped or call.must_run:
            return True
        if source.line.parked and not first_in_line:
            return False
        lease = f"places:{source.lane.name}:{limit}"
        if (taken := await self.leases.take(call, lease, limit, math.inf)(parker)) is None:
            # The store is away, so this worker keeps to its share of the limit.
            return len(source.loads) < max(1, limit // self._store.workers)
        return taken

    async def _wait_for_place(self, call: Call, parker: Parker, began: float) -> Turn:
        """Queue as a protected request does at the gate. Only the first in line asks the store."""
        source = call.source
        if not source.line.parked:
            source.moved_at = self._clock()
        with source.line.joined(parker):
            await source.line.until_first(parker)
            while (turn := await self.ask(call, first_in_line=True)) == "full":
                if (now := self._clock()) >= _gives_up_at(call, began):
                    raise Overloaded(
                        f"{source.lane.name} waited {now - began:.1f} s for a place: "
                        f"the fleet is running its limit of {source.lane.limit} loads.",
                        "timeout",
                    )
                await parker.park(POLL)
            source.moved_at = self._clock()
            return turn


def _gives_up_at(call: Call, began: float) -> float:
    source, lane = call.source, call.source.lane
    if call.priority is not Tier.PROTECTED:
        return max(began, source.moved_at) + source.soft_timeout
    if lane.wait is not None:
        return began + lane.wait
    if not call.has_substitute:
        return began + source.soft_timeout
    # A burst drains, so a line that moves is worth a second's wait.
    return max(began + lane.max_wait, min(source.moved_at + 2 * SLOW, began + LASTING))
