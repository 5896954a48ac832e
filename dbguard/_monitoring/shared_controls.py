"""The fleet's copy of the controls, on a board of the shared store."""

import secrets
import threading
from collections.abc import Callable, Mapping
from functools import partial

from dbguard._shared.reply import Reply
from dbguard._shared.store import Field, Store

CONTROLS = "controls"
"""The board, and the kind of the record that tells the others to read it."""
EPOCH = "epoch"
"""A random field. If it is gone or has changed, the store has lost the controls."""


class SharedControls:
    """A change applies in this worker at once, and is sent again until the store has it."""

    def __init__(
        self, store: Store, first: dict[str, str], on_change: Callable[[dict[str, str]], None]
    ) -> None:
        """`first` has the values to store if this worker is the first of its fleet."""
        self._store, self._stored, self._on_change = store, first, on_change
        self._epoch: str | None = None
        self.unsent: dict[str, str] = {}
        self.after_fork()
        store.upkeep.append(self.exchange)
        store.listeners[CONTROLS].append(lambda _: self.exchange())

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def change(self, changes: Mapping[str, str], *, wait: bool) -> bool:
        """Store controls, or remove those with an empty value. True if the fleet has that."""
        with self._lock:
            self.unsent.update(changes)
            self._announce()
            reply = self._post(dict(changes))
        return bool(reply.wait() if wait else reply.value) and self._store.reaches_others

    def exchange(self) -> None:
        with self._lock:
            if self.unsent:
                self._post(dict(self.unsent))
            self._store.read(CONTROLS).then(self._take_in)

    def _post(self, changes: dict[str, str]) -> Reply[bool]:
        fields = {name: value.encode() or None for name, value in changes.items()}
        return self._store.post(CONTROLS, fields).then(partial(self._posted, changes))

    def _posted(self, changes: dict[str, str], stored: bool | None) -> None:
        if stored:
            with self._lock:
                self._stored = {name: x for name, x in (self._stored | changes).items() if x}
                self.unsent = dict(self.unsent.items() - changes.items())
                self._store.append(CONTROLS, "")
                self._store.read(CONTROLS).then(self._take_in)

    def _take_in(self, fields: dict[str, Field] | None) -> None:
        if fields is None:
            return
        found = {name: field.value.decode(errors="replace") for name, field in fields.items()}
        with self._lock:
            lost = self._epoch is None or found.get(EPOCH) != self._epoch
            known = {**self._stored, EPOCH: secrets.token_hex(8)} if lost else {}
            self._epoch, self._stored = found.get(EPOCH), known | found
            self._stored.pop(EPOCH)
            self._announce()
            if missing := {name: x.encode() for name, x in known.items() if name not in found}:
                self._store.post(CONTROLS, missing, replace=False).then(partial(self._posted, {}))

    def _announce(self) -> None:
        self._on_change({name: x for name, x in (self._stored | self.unsent).items() if x})
