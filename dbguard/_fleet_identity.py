"""Tells this app's shared state from that of other apps on the same host or the same Redis."""

import secrets
from collections.abc import Callable

from sqlalchemy.engine import Engine

from dbguard._core.tags import digest
from dbguard._database.identity import identity_of, key_of, only_engine, reader_of


class FleetIdentity:
    """The guard's name, and the database of its first engine."""

    def __init__(self, given_name: str | None, first: Engine | None) -> None:
        self.name = given_name or "default"
        self.named = given_name is not None
        self.attached = ""
        """The first database that was attached, and not just found by `attach_all`."""
        self.former = identity_of(first, exact=False) if first else ""
        """The database as the first release wrote it."""
        self.adopting = self._searched = False
        self.on_change: Callable[[], object] = bool
        self._database = ""
        self._reader = self._host_reader = secrets.token_hex(8)
        """Until a database is known, no other guard is taken to see the same rows."""
        if first is not None:
            self.attach(first)

    def attach(self, engine: Engine) -> None:
        self.attached = self.attached or identity_of(engine)
        self._adopt(engine)

    def database(self) -> str:
        """Empty if it is unknown. After `attach_all`, it is that of the engines which exist now."""
        if self.adopting and not (self._database or self._searched or self.named):
            if (engine := only_engine()) is not None:
                self._adopt(engine)
            self._searched = True
        return self._database

    def claimed(self) -> str:
        """The database that all guards of this name must use, or "" if they were given the name."""
        return "" if self.named else self.database()

    def file_names(self) -> list[str]:
        """What tells this app's files from those of others, and what did so for its incidents."""
        return [digest(f"{self.name}\n{each}") for each in (self.database(), self.attached)]

    def job_names(self, job: str) -> list[str]:
        """The name of a job's lock on a host, and another that its schedule may once have had."""
        return [digest(f"{self.name}\n{each}\n{job}") for each in (self.database(), self.former)]

    def host_reader(self) -> bytes:
        """`reader` for a host's file. Nobody has asked to share that, so a name counts for less."""
        return self._host_reader.encode()

    def reader(self) -> bytes:
        """Keeps the entries of guards apart that see different rows of one database."""
        known = self.claimed() or (self.adopting and not self.named)
        return self._reader.encode() if known else b""

    def check(self) -> None:
        """Call this before sharing entries or jobs. Raises ValueError if whose they are is open."""
        if self.adopting and not (self.named or self.database()):
            raise ValueError(
                "This Guard uses attach_all(), and the process has no engine yet or engines for "
                "several databases, so its cache and jobs could be mixed up with another app's. "
                'Give it a name, as in Guard(name="shop"). name="default" keeps all that is stored.'
            )

    def _adopt(self, engine: Engine) -> None:
        if not self._database:
            self._reader, self._database = reader_of(engine)[:16], identity_of(engine)
            self._host_reader = digest(self._reader + key_of(engine))[:16]
            self.on_change()
