"""The records of incidents, in Redis."""

from collections.abc import Mapping
from itertools import chain

from dbguard._adapters.redis.store import RedisStore
from dbguard._monitoring.incidents import KEPT_FOR


class RedisArchive:
    """Implements `Archive`."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store

    def read(self) -> dict[str, bytes] | None:
        words = self._store.connection.send(self._store.script("incidents", 0)).wait()
        if words is None:
            return None
        return {k.decode(errors="replace"): v for k, v in zip(words[::2], words[1::2], strict=True)}

    def write(self, changes: Mapping[str, bytes]) -> bool:
        command = self._store.script("incidents", KEPT_FOR * 1000, *chain(*changes.items()))
        return self._store.connection.send(command).wait() is not None
