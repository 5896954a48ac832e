"""Sends invalidations until Redis has them, and applies and acknowledges those of other workers."""

from dataclasses import dataclass
from time import monotonic

from dbguard._adapters.redis.connection import HEARTBEAT_EVERY, Command, SendBatch
from dbguard._adapters.redis.entries import EVERY_TAG
from dbguard._adapters.redis.events import HEARD_WITHIN, rank
from dbguard._adapters.redis.store import ALIVE_FOR, RedisStore
from dbguard._cache.cache import Cache
from dbguard._core.log import logger
from dbguard._core.waiting import Parker

MOST_UNSENT = 10_000
"""The most tags that are kept while Redis is away. Beyond that, every tag is invalidated."""
MOST_CAUSES = 5
"""The most causes that are logged during one failure to read the event stream."""
TAGS_PER_EVENT = 100


@dataclass(slots=True)
class _Receipt:
    store: RedisStore
    command: Command

    async def wait(self, parker: Parker) -> bool:
        store, position = self.store, await self.command.result(parker)
        if position is None:
            # Once the others notice that Redis is away, they stop trusting their tagged entries.
            await parker.park(max(0.0, store.connection.failed_at + HEARD_WITHIN - monotonic()))
            return False
        # A worker that has missed a heartbeat is not waited for.
        asking = (
            "behind",
            store.worker,
            rank(position),
            int((ALIVE_FOR - 1.5 * HEARTBEAT_EVERY) * 1000),
        )
        began = monotonic()
        while await store.connection.send(store.script(*asking)).result(parker):
            if (waited := monotonic() - began) > HEARD_WITHIN:
                break
            await parker.park(max(0.001, waited / 4))
        return True


class RedisInvalidations:
    def __init__(self, store: RedisStore, cache: Cache) -> None:
        self._store, self._local, self._clock = store, cache.store, cache.clock
        store.on_gap, store.on_read = self._missed, self._note_read
        store.listeners.append(("invalidate", self._receive))
        store.heartbeats.append(self._heartbeat)
        store.on_resume = self._repeat_lost
        self.after_fork()

    def after_fork(self) -> None:
        self._unsent: dict[str, Command] = {}
        """Tags that Redis has not acknowledged."""
        self._causes: set[str] = set()
        """The causes of failure that have been logged since the stream was last read."""
        self._local.deaf = False

    def publish(self, tags: tuple[str, ...]) -> _Receipt:
        store = self._store
        with store.order:
            for start in range(0, max(1, len(tags)), TAGS_PER_EVENT):
                some = tags[start : start + TAGS_PER_EVENT]
                command = store.connection.send(
                    store.script("invalidate", store.worker, " ".join(some))
                )
                self._unsent.update(dict.fromkeys(some, command))
            if len(self._unsent) > MOST_UNSENT and store.away:
                self._unsent = {}
                return self.publish((EVERY_TAG,))
        return _Receipt(store, command)

    def close(self) -> None:
        self._store.close()
        unsent, self._unsent = self._unsent, {}
        if lost := sum(not command.answered for command in unsent.values()):
            logger.error("Redis is unavailable, so %d tags were never invalidated there", lost)

    def _repeat_lost(self) -> None:
        with self._store.order:
            self._unsent = {tag: sent for tag, sent in self._unsent.items() if not sent.answered}
            if lost := tuple(tag for tag, sent in self._unsent.items() if sent.lost):
                self.publish(lost)

    def _receive(self, tags: list[str]) -> None:
        self._local.invalidate(tags, self._clock())
        if EVERY_TAG in tags:
            self._missed()

    def _missed(self) -> None:
        self._local.distrust(self._clock())

    def _note_read(self, failure: str, any_event: bool) -> None:
        was_deaf, self._local.deaf = self._local.deaf, bool(failure)
        if failure and not was_deaf:
            self._missed()
        if failure and failure not in self._causes and len(self._causes) < MOST_CAUSES:
            self._causes.add(failure)
            logger.warning(
                "This worker cannot hear invalidations, so no tagged entry in its "
                "memory is fresh: %s",
                failure,
            )
        elif was_deaf and not failure:
            self._causes.clear()
            logger.info("This worker hears invalidations again")
        if (any_event or was_deaf != bool(failure)) and not self._store.away:
            self._store.connection.send(self._heard())

    def _heartbeat(self, send_batch: SendBatch) -> None:
        send_batch([self._heard()])

    def _heard(self) -> Command:
        store = self._store
        return store.script(
            "heard", store.worker, "+inf" if self._local.deaf else rank(store.position)
        )
