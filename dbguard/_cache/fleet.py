"""Gets a load its turn in the fleet: its key's lease, and a place under its lane's `limit`."""

import math
from collections.abc import Callable

from dbguard._admission.backlog import LASTING
from dbguard._cache.entry import REFRESH_AFTER, Entry
from dbguard._cache.remote import LOOK_ONLY, NO_CAP, UNLISTED, Copy, Remote
from dbguard._cache.source import QUICK, Call, Gates, Source
from dbguard._cache.store import Store
from dbguard._core.errors import Overloaded
from dbguard._core.lag import Lag
from dbguard._core.policy import SLOW

POLL = 0.02
"""Seconds between attempts to get a place, and the least between attempts to get a lease."""
LONGEST_POLL = 0.25
"""The most seconds between attempts to get a lease. The pause grows with the time waited."""


class Fleet:
    """Reads what other workers have stored, and judges whether their loads move or are shed."""

    def __init__(
        self, remote: Remote, store: Store, gates: Gates, clock: Callable[[], float], lag: Lag
    ) -> None:
        self.remote = remote
        self._store = store
        self.clock = clock
        self.lag = lag
        self._gates = gates

    async def read(self, call: Call) -> Entry | None:
        """Copy the key's entry from Redis to the local store. Return it if no load is needed."""
        asked, codec = self.clock(), call.codec
        if (copy := await self.remote.read(call.claim, call.parker())) is None:
            return None
        now, life = self.clock(), min(copy.life, call.source.ttl)
        try:
            loaded = codec.decode(copy.payload, copy.miss)
        except Exception:
            return None
        loaded.tags = copy.tags
        entry = call.entry(loaded, now - copy.age, life, copy.took)
        own = self._store.get(call.key, now)
        if own is None or own.created < entry.created or entry.fresh_until > own.fresh_until:
            self._store.put(call.key, entry, asked)
        return entry if copy.age < life * (REFRESH_AFTER if call.refresh else 1) else None

    def cap(self, source: Source) -> int:
        """The most loads of `source` that the whole fleet may run at once."""
        return source.lane.limit or NO_CAP

    def shed(self, source: Source, now: float) -> None:
        """Tell the other workers that `source` is shedding, as they may wait for its loads."""
        source.shedding_until = now + LASTING
        if now - source.announced_at > LASTING / 4:
            source.announced_at = now
            self.remote.announce_shedding(source.lane.name)

    def finished(self, source: Source, took: float, now: float) -> bool:
        """Note a finished load. True if it was quick, which shows that the queue is moving."""
        quick = took < QUICK + self.lag.slack(now)
        if quick:
            source.moving_until = max(source.moving_until, now + QUICK)
        return quick

    def hopeless(self, source: Source, since: float, now: float) -> bool:
        """Whether a load that has waited for a place from `since` on should be refused."""
        lane, backlog = source.lane, source.backlog
        if now < source.shedding_until or now - since > source.hung_after:
            return now - since >= lane.max_wait
        stood = max(source.moving_until, backlog.moved_at + 2 * SLOW)
        due = backlog.gives_up_at(lane, since, now, stood, shedding=False)
        return now >= due + (self.lag.slack(now) if lane.wait is None else 0)

    def answers(self, source: Source, late: float) -> bool:
        return self._gates.answers(source.lane, late)

    def prompt(self, source: Source) -> bool:
        """Whether no loads queue behind slow ones, for a place or for a connection."""
        now = self.clock()
        stood = max(source.moving_until, source.backlog.since) + self.lag.slack(now)
        stuck = source.line.parked and now >= stood
        return self._gates.prompt(source.lane) and not stuck


class FleetLoad:
    """Takes one load's lease and place in Redis, and shares its result."""

    def __init__(self, fleet: Fleet, call: Call, started: float) -> None:
        self.fresh: Entry | None = None
        """A fresh entry that another worker has stored, which makes the load needless."""
        self.waited_for_others = False
        """The load was refused while waiting for another worker, so this one saw no overload."""
        self._fleet = fleet
        self._call = call
        self._started = started
        self._parker = call.parker()

    async def take(self) -> None:
        """Wait until the load may run or a fresh entry has appeared. Raises `Overloaded`."""
        call, source = self._call, self._call.source
        verdict = await self._ask(LOOK_ONLY if source.line.parked else None)
        if verdict in ("hit", "go") or call.alone:
            return
        with call.waiting():
            while verdict not in ("hit", "go"):
                if verdict == "full":
                    verdict = await self._wait_for_place()
                    continue
                waited = self._fleet.clock() - self._started
                if call.urgent and waited >= source.lane.max_wait:
                    return
                await self._wait_for_lease(waited)
                verdict = await self._ask(LOOK_ONLY if source.line.parked else None)

    async def take_unlisted(self) -> None:
        """Get the tags' stamp, which storing the result needs, but take no lease or place."""
        claim = self._call.claim
        claim.lane, claim.lease_until = "", -math.inf
        await self._fleet.remote.begin(claim, self._parker, UNLISTED)

    async def _wait_for_lease(self, waited: float) -> None:
        source = self._call.source
        late = await self._sleep(max(POLL, min(waited / 2, LONGEST_POLL)))
        shedding = self._fleet.clock() < source.shedding_until
        if self._call.urgent or waited < source.lane.max_wait:
            return
        if waited > source.hung_after or shedding or not self._fleet.answers(source, late):
            self.waited_for_others = True
            raise Overloaded(f"{source.lane.name} is shedding load.", "timeout")

    async def _wait_for_place(self) -> str:
        fleet, source = self._fleet, self._call.source
        if not source.line.parked:
            source.backlog.note(0, fleet.clock())
            source.backlog.moved_at = fleet.clock()
        source.backlog.note(len(source.line.parked) + 1, fleet.clock())
        with source.line.joined(self._parker):
            await source.line.until_first(self._parker)
            while (verdict := await self._ask(None)) == "full":
                now = fleet.clock()
                if fleet.hopeless(source, self._started, now):
                    raise Overloaded(
                        f"{source.lane.name} waited {now - self._started:.1f} s for a place: "
                        f"the fleet is running its cap of {fleet.cap(source)} loads.",
                        "timeout",
                    )
                await self._sleep(POLL)
            source.backlog.moved_at = fleet.clock()
            return verdict

    async def _sleep(self, seconds: float) -> float:
        due = self._fleet.clock() + seconds
        await self._parker.park(seconds)
        now = self._fleet.clock()
        self._fleet.lag.woke(now - due, now)
        return now - due

    async def _ask(self, cap: int | None) -> str:
        fleet, call, source = self._fleet, self._call, self._call.source
        if not call.capped or call.unknown_keys:
            cap = NO_CAP
        elif cap is None:
            cap = fleet.cap(source)
        call.claim.lease_until = fleet.clock() + source.hung_after
        reply = await fleet.remote.begin(call.claim, self._parker, cap)
        if reply is None:
            share = cap and max(1, cap // fleet.remote.workers)
            return "go" if cap == NO_CAP or len(source.working) < share else "full"
        now = fleet.clock()
        source.shedding_until = max(source.shedding_until, now + reply.shedding_for)
        if reply.moving_for:
            source.moving_until = max(source.moving_until, now + reply.moving_for)
        if reply.verdict != "changed":
            return reply.verdict
        self.fresh = await fleet.read(call)
        return await self._ask(cap) if self.fresh is None else "hit"

    async def share(self, entry: Entry, quick: bool) -> None:
        """Store `entry` in Redis, if this load's claim was granted."""
        if self._call.claim.stamp:
            call, life = self._call, entry.life
            more = tuple(tag for tag in entry.tags if tag not in call.tags)
            copy = Copy(call.codec.encode(entry.value), entry.miss, 0.0, life, entry.took, more)
            kept = entry.kept_until - entry.created
            await self._fleet.remote.finish(
                self._call.claim, self._parker, copy, kept=kept, quick=quick
            )
