"""The fleet's ledger, in Redis."""

import json

from dbguard._adapters.redis.store import RedisStore
from dbguard._core.ledger import STARVED, Ask, Note, Reply


class RedisLedger:
    """Implements `SharedLedger`."""

    def __init__(self, store: RedisStore, database: str) -> None:
        self._store, self._database = store, database

    def news(self) -> object:
        return self._store.ledger_news, self._store.away

    def exchange(self, worker: str, ask: Ask) -> Reply | None:
        store, arguments = self._store, json.dumps([ask.shares or False, ask.writes, ask.reads])
        command = store.script("exchange", self._database, worker, STARVED, arguments)
        if (found := store.connection.send(command).wait()) is None:
            return None
        listed, *figures = found
        notes = {
            name.decode(): Note(value.decode(), owner.decode(), left / 1000)
            for name, value, owner, left in listed
        }
        return Reply(notes, *figures)
