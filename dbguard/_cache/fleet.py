"""Gets a load its turn in the fleet: its key's lease, and a place under its lane's `limit`."""

import math
from collections.abc import Callable

from dbguard._cache.entry import REFRESH_AFTER, Entry
from dbguard._cache.remote import LOOK_ONLY, NO_CAP, UNLISTED, Copy, Remote
from dbguard._cache.source import Call
from dbguard._cache.store import Store
from dbguard._core.errors import Overloaded
from dbguard._core.policy import SLOW, Tier
from dbguard._core.waiting import Parker

POLL = 0.02
"""Seconds between attempts to get a place."""

Turn = Entry | str | None
"""A fresh entry that makes the load needless, or why it must wait, or None if it may run."""


class Fleet:
    """Reads what other workers have stored, and takes turns with their loads."""

    def __init__(self, remote: Remote, store: Store, clock: Callable[[], float]) -> None:
        self._remote, self._store, self._clock = remote, store, clock

    async def read(self, call: Call) -> Entry | None:
        """Copy the key's entry from Redis to the local store. Return it if no load is needed."""
        asked = self._clock()
        if (copy := await self._remote.read(call.claim, call.parker())) is None:
            return None
        now, life = self._clock(), min(copy.life, call.source.ttl)
        try:
            loaded = call.codec.decode(copy.payload, copy.miss)
        except Exception:
            return None
        loaded.tags = copy.tags
        entry = call.entry(loaded, now - copy.age, life)
        own = self._store.get(call.key, now)
        if own is None or own.created < entry.created or entry.fresh_until > own.fresh_until:
            self._store.put(call.key, entry, asked)
        return entry if copy.age < life * (REFRESH_AFTER if call.refresh else 1) else None

    async def ask(self, call: Call, *, first_in_line: bool = False) -> Turn:
        """Try once to take the key's lease and a place."""
        source, cap = call.source, call.source.lane.limit or NO_CAP
        if not call.capped or call.priority is Tier.CRITICAL:
            cap = NO_CAP
        elif source.line.parked and not first_in_line:
            cap = LOOK_ONLY
        call.claim.lease_until = self._clock() + source.soft_timeout
        verdict = await self._remote.begin(call.claim, call.parker(), cap)
        if verdict is None:  # Redis is away, so this worker keeps to its share of the limit.
            share = cap and max(1, cap // self._remote.workers)
            return None if cap == NO_CAP or len(source.loads) < share else "full"
        if verdict == "changed":
            return await self.read(call) or await self.ask(call, first_in_line=first_in_line)
        return None if verdict == "go" else verdict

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

    async def take_unlisted(self, call: Call) -> None:
        """Get the tags' stamp, which storing the result needs, but take no lease or place."""
        call.claim.lane, call.claim.lease_until = "", -math.inf
        await self._remote.begin(call.claim, call.parker(), UNLISTED)

    async def share(self, call: Call, entry: Entry, took: float) -> None:
        """Store `entry` in Redis, if this load's claim was granted."""
        if call.claim.stamp:
            inherited = tuple(tag for tag in entry.tags if tag not in call.tags)
            copy = Copy(call.codec.encode(entry.value), entry.miss, 0.0, entry.life, inherited)
            kept = entry.kept_until - entry.created
            await self._remote.finish(call.claim, call.parker(), copy, took=took, kept=kept)

    async def _wait_for_place(self, call: Call, parker: Parker, began: float) -> Turn:
        """Queue as a protected request does at the gate. Only the first in line asks Redis."""
        source, backlog, now = call.source, call.source.backlog, self._clock()
        if not source.line.parked:
            backlog.note(0, now)
            backlog.moved_at = now
        backlog.note(len(source.line.parked) + 1, now)
        with source.line.joined(parker):
            await source.line.until_first(parker)
            while (turn := await self.ask(call, first_in_line=True)) == "full":
                now, due = self._clock(), max(began, backlog.moved_at) + source.soft_timeout
                if call.priority is Tier.PROTECTED:
                    stood = backlog.moved_at + 2 * SLOW if call.has_substitute else due
                    due = backlog.gives_up_at(source.lane, began, now, stood)
                if now >= due:
                    raise Overloaded(
                        f"{source.lane.name} waited {now - began:.1f} s for a place: "
                        f"the fleet is running its limit of {source.lane.limit} loads.",
                        "timeout",
                    )
                await parker.park(POLL)
            backlog.moved_at = self._clock()
            return turn
