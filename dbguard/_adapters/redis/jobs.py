"""A job's lease in Redis."""

import math
import secrets
import threading
from collections.abc import Callable

from dbguard._adapters.redis.connection import Command, SendBatch
from dbguard._adapters.redis.store import RedisStore
from dbguard._core.waiting import Parker, Signal
from dbguard._jobs.lease import Verdict

LASTS = 10.0
"""Seconds until a lease expires, enough to outlive a restart of Redis. Heartbeats renew it."""
MARGIN = 1.0
"""A run takes its lease for lost this much before Redis does, so that two never overlap."""


class RedisLease:
    """Implements `Lease`. Every command says all that this process knows and wants, so whichever
    arrives makes up for any that was lost, and restores what Redis has lost."""

    def __init__(self, store: RedisStore, identity: str, clock: Callable[[], float]) -> None:
        self.period_began: float | None = None
        self.succeeded_at: float | None = None
        self._store = store
        self._identity = identity
        self._clock = clock
        self._known = False
        self.holder = ""
        self.after_fork()
        store.heartbeats.append(self._heartbeat)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._token = self._dropped = ""
        self._held_until = -math.inf
        self._saves = self._saved = 0

    @property
    def lost(self) -> bool:
        return self._clock() >= self._held_until

    async def look(self, parker: Parker) -> bool:
        command, apply = self._send("")
        await command.result(parker)
        return apply() is not None

    def poll(self) -> None:
        """Do nothing, since each heartbeat brings the times up to date."""

    async def take(self, parker: Parker, call: str) -> Verdict:
        token = call + secrets.token_hex(8)
        asked = self._clock()
        command, apply = self._send("take", token)
        try:
            await command.result(parker)
        finally:
            mine = apply()
            with self._lock:
                if mine:
                    self._token, self._held_until = token, asked + LASTS - MARGIN
                elif mine is None:
                    self._dropped = token  # A frozen server will grant it when it thaws.
        return "away" if mine is None else "taken" if mine else "busy"

    async def confirm(self, parker: Parker) -> None:
        token = self._token
        command, apply = self._send("renew" if token else "", token)
        await command.result(parker)
        if apply() is False and token == self._token:
            self._held_until = -math.inf

    def save(self) -> None:
        with self._lock:
            self._saves += 1
            self._send("")

    def release(self) -> Signal | None:
        with self._lock:
            if not self._token:
                return None
            self._token, self._dropped, self._held_until = "", self._token, -math.inf
            return self._send("")[0].done

    def forget(self) -> None:
        with self._lock:
            self.period_began = self.succeeded_at = None
            self._known = False
            self._store.send("DEL", f"{self._store.prefix}job:{self._identity}")

    def _heartbeat(self, send_batch: SendBatch) -> None:
        with self._lock:
            token, asked = self._token, self._clock()
            command, apply = self._command("renew" if token else "", token)
        send_batch([command])
        mine = apply()
        with self._lock:
            # A run that has lost its lease never gets it back, but still keeps others out.
            if token and token == self._token and not self.lost:
                self._held_until = asked + LASTS - MARGIN if mine else -math.inf

    def _send(self, action: str, token: str = "") -> tuple[Command, Callable[[], bool | None]]:
        with self._lock:
            command, apply = self._command(action, token)
            return self._store.connection.send(command), apply

    def _command(self, action: str, token: str) -> tuple[Command, Callable[[], bool | None]]:
        """Return a command, and a function that takes in its reply.

        That function returns whether `token` has the lease, or None if there was no reply.
        """
        now, saves, dropped = self._clock(), self._saves, self._dropped
        times = (self.period_began, self.succeeded_at)
        ages = [-1 if at is None else max(0, round((now - at) * 1000)) for at in times]
        flags = (int(self._known), int(saves > self._saved), int(LASTS * 1000))
        command = self._store.script("job", self._identity, action, token, dropped, *flags, *ages)

        def apply() -> bool | None:
            if not command.answered:
                return None
            mine, *ages, holder = command.value
            if action == "take":
                self.holder = holder.decode(errors="replace")
            with self._lock:
                self._known, self._saved = True, max(self._saved, saves)
                if self._dropped == dropped:
                    self._dropped = ""
                # While the lease is held, this process's times are the true ones.
                if self._saves == saves and not self._token:
                    then = self._clock()
                    self.period_began, self.succeeded_at = (
                        None if age < 0 else then - age / 1000 for age in ages
                    )
            return bool(mine)

        return command, apply
