"""The operator's controls, kept in Redis."""

import itertools
import json
import threading
from collections.abc import Callable

from dbguard._adapters.redis.connection import Command, SendBatch
from dbguard._adapters.redis.store import RedisStore
from dbguard._core.tags import digest


class RedisControls:
    """Implements `SharedControls`.

    A change applies in this worker at once, and is sent again until Redis acknowledges it. Each
    command also carries the controls last read, so that a Redis that has lost them gets them back.
    """

    on_change: Callable[[dict[str, str]], None]

    def __init__(self, store: RedisStore, first: dict[str, str]) -> None:
        """`first` has the values to store if this worker is the first of its fleet."""
        self._store, self._first = store, first
        self._stored = first
        self._epoch = ""
        self._unsent: dict[str, tuple[str, Command]] = {}
        self._numbers = itertools.count()
        self._applied = -1
        self.after_fork()
        store.heartbeats.append(self._heartbeat)
        store.listeners.append(("controls", lambda _: self._read()))

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def change(self, name: str, value: str, *, wait: bool) -> bool:
        with self._lock:
            command, _ = self._command({name: value})
            self._unsent[name] = (value, command)
            self._store.connection.send(command)
            self._announce()
        if wait:
            command.wait()
        return wait and command.answered

    def knows_job(self, name: str) -> bool:
        return bool(self._store.ask("EXISTS", f"{self._store.prefix}job:{digest(name)}"))

    def knows_tag(self, hashed: str) -> bool:
        return bool(self._store.ask("EXISTS", f"{self._store.prefix}tag:{hashed}"))

    def forget(self) -> None:
        with self._lock:
            self._stored, self._unsent, self._applied = self._first, {}, next(self._numbers)
            self._announce()
            command = self._store.send("DEL", f"{self._store.prefix}controls")
        command.wait()

    def _heartbeat(self, send_batch: SendBatch) -> None:
        with self._lock:
            lost = {name: value for name, (value, sent) in self._unsent.items() if sent.lost}
            command, apply = self._command(lost)
            self._unsent.update({name: (value, command) for name, value in lost.items()})
        send_batch([command])
        apply()

    def _read(self) -> None:
        with self._lock:
            command, apply = self._command({})
            self._store.connection.send(command)
        command.wait()
        apply()

    def _command(self, changes: dict[str, str]) -> tuple[Command, Callable[[], None]]:
        """Return a command that stores `changes`, and a function that takes in its reply."""
        known = (self._epoch, json.dumps(self._stored), json.dumps(changes))
        command = self._store.script("controls", self._store.worker, *known)
        number = next(self._numbers)
        acknowledged = [sent for _, sent in self._unsent.values() if sent.answered] + [command]

        def apply() -> None:
            with self._lock:
                # Replies are applied by several threads, and an older one must not undo a newer.
                if not command.answered or number < self._applied:
                    return
                self._applied = number
                words = [word.decode(errors="replace") for word in command.value]
                self._stored = dict(zip(words[::2], words[1::2], strict=True))
                self._epoch = self._stored.pop("epoch", "")
                self._unsent = {n: u for n, u in self._unsent.items() if u[1] not in acknowledged}
                self._announce()

        return command, apply

    def _announce(self) -> None:
        controls = self._stored | {name: value for name, (value, _) in self._unsent.items()}
        self.on_change({name: value for name, value in controls.items() if value})
