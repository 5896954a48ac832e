"""The right to run one job, and what all its workers know of it."""

import math
import secrets
import threading
from collections.abc import Callable
from typing import Literal

from dbguard._core.tags import digest
from dbguard._core.waiting import Parker
from dbguard._shared.reply import Reply
from dbguard._shared.store import Field, Store

Verdict = Literal["taken", "busy", "away"]

LASTS = 10.0
"""Seconds until a lease on a server expires, enough to outlive a restart of that server."""
MARGIN = 1.0
"""A run takes its lease for lost this much before the server does, so that two never overlap."""
GRACE = 3.0
"""Seconds for which a live run gets to take its lease again, after the server has lost it."""
SLACK = 1.0
"""Seconds by which a stored time may be off before it is corrected."""
_TIMES = ("period_began", "succeeded_at")
_FORMAT, _RUNNING, _TAKER = "format", "running", "taker"


def board_of(job: str) -> str:
    return f"job:{digest(job)}"


class Lease:
    """The job's board has its times, and each worker restores those that the store has lost.

    A server may lose the lease too. So there the board also says who is `running`, which keeps
    others out, and who was the last `taker`, which stops a run that another has overtaken.
    Times are on the guard's clock. No method raises.
    """

    def __init__(
        self,
        store: Store,
        job: str,
        name: Callable[[], str],
        former: Callable[[], dict[str, float]],
        clock: Callable[[], float],
    ) -> None:
        """`name` returns the lease's, and `former` the Unix times that 0.4.0 kept elsewhere."""
        self.period_began: float | None = None
        self.succeeded_at: float | None = None
        self.holder = ""
        """Who had the lease at the last `take`. It starts with the `call` that the holder gave."""
        self._store, self._board, self._clock = store, board_of(job), clock
        self._name, self._former = name, former
        self._known = False
        """This worker has seen the board, so if that is empty, the store has lost it."""
        self._seen: dict[str, bytes] = {}
        self.after_fork()
        store.upkeep.append(self._keep_up)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._lease = self._token = self._unreleased = ""
        self._granted, self._held_until = False, -math.inf

    @property
    def lost(self) -> bool:
        """Whether another worker may have taken the lease since `take`."""
        return self._clock() >= self._held_until

    def poll(self) -> Reply[dict[str, Field]]:
        """Bring the times up to date, without waiting for that."""
        with self._lock:
            return self._store.read(self._board).then(self._take_in)

    async def look(self, parker: Parker) -> bool:
        """Bring the times up to date. False if that was not possible."""
        return await self.poll().result(parker) is not None

    async def take(self, parker: Parker, call: str) -> Verdict:
        """Try to take the lease for `call`, and bring the times up to date. `release` follows."""
        store, known = self._store, self._known
        if (fields := await self.poll().result(parker)) is None:
            return "away"
        if _RUNNING in fields or (store.remote and known and _FORMAT not in fields):
            self.holder = fields[_RUNNING].value.decode("latin-1") if _RUNNING in fields else ""
            return "busy"
        self._lease, self._token, asked = self._name(), call + secrets.token_hex(8), self._clock()
        if not (holders := await store.acquire(self._lease, self._token, LASTS).result(parker)):
            return "away"
        if (holder := holders[0]) != self._token:
            self.holder = holder
            return "busy"
        with self._lock:
            self._granted = True
            self._held_until = asked + LASTS - MARGIN if store.remote else math.inf
            if store.remote:
                store.post(self._board, {_TAKER: holder.encode()})
                store.post(self._board, {_RUNNING: holder.encode()}, LASTS)
        return "taken" if await self.look(parker) else "away"

    async def confirm(self, parker: Parker) -> None:
        """Bring `lost` up to date, as far as that is possible."""
        if (renewal := self._renew()) is not None:
            await renewal.result(parker)

    def save(self) -> None:
        """Share the times with the other workers."""
        with self._lock:
            self._post([name for name in _TIMES if getattr(self, name) is not None])

    def release(self) -> Reply[bool] | None:
        """Give the lease up, if it has been asked for."""
        with self._lock:
            token, self._token = self._token, ""
            granted, self._granted, self._held_until = self._granted, False, -math.inf
            return self._release(token, granted) if token else None

    def forget(self) -> None:
        """Remove the times for everybody, as if the job had never run."""
        with self._lock:
            self.period_began = self.succeeded_at = None
            reply = self._store.post(self._board, {**dict.fromkeys(_TIMES), _FORMAT: b"1"})
        reply.wait()
        self.period_began = self.succeeded_at = None  # A read may have been under way.

    def _keep_up(self) -> None:
        with self._lock:
            if self._unreleased:
                self._release(self._unreleased, not self._granted)
            if self._renew() is None:
                self.poll()

    def _release(self, token: str, granted: bool) -> Reply[bool]:
        def note(released: bool | None) -> None:
            self._unreleased = "" if released or not self._store.remote else token

        if granted and self._store.remote:
            self._store.post(self._board, {_RUNNING: None})
        return self._store.release(self._lease, token).then(note)

    def _renew(self) -> Reply[dict[str, Field]] | None:
        store, token, asked = self._store, self._token, self._clock()

        def judge(fields: dict[str, Field] | None) -> None:
            with self._lock:
                self._take_in(fields)
                if fields is None or acquired.value is None or token != self._token:
                    return
                taker = fields.get(_TAKER, Field(b"", 0)).value
                mine = acquired.value == [token] and taker == token.encode()
                # A run that has lost its lease never gets it back, but still keeps others out.
                self._held_until = asked + LASTS - MARGIN if mine and not self.lost else -math.inf
                if mine:
                    store.post(self._board, {_RUNNING: taker}, LASTS)

        with self._lock:
            if not (self._granted and store.remote and token == self._token):
                return None
            acquired = store.acquire(self._lease, token, LASTS)
            store.post(self._board, {_TAKER: token.encode()}, replace=False)
            return store.read(self._board).then(judge)

    def _take_in(self, fields: dict[str, Field] | None) -> None:
        if fields is None:
            return
        with self._lock:
            if _FORMAT not in fields:
                self._restore()
            self._known = True
            self._post([name for name in _TIMES if self._needs_mending(name, fields.get(name))])

    def _restore(self) -> None:
        if not self._known:
            for name, at in self._former().items():
                if name in _TIMES:
                    setattr(self, name, min(at - self._store.offset, self._clock()))
        elif self._store.remote:
            self._store.post(self._board, {_RUNNING: b"unknown"}, GRACE, replace=False)
        self._store.post(self._board, {_FORMAT: b"1"})

    def _needs_mending(self, name: str, field: Field | None) -> bool:
        """Adopt a stored time that is later than this worker's, and say whether it is wrong."""
        own, now = getattr(self, name), self._clock()
        if field is None or not field.value.isdigit():
            return own is not None
        stored = int(field.value) / 1000 - self._store.offset
        if own is None or (field.value != self._seen.get(name) and stored > own):
            setattr(self, name, own := min(stored, now))
        self._seen[name] = field.value
        return bool(abs(stored - own) > SLACK)

    def _post(self, names: list[str]) -> None:
        if names:
            offset = self._store.offset
            times = {name: b"%d" % ((getattr(self, name) + offset) * 1000) for name in names}
            self._store.post(self._board, times)
