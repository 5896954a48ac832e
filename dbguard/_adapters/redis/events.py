"""Follows what other workers have to say: invalidations, and keys that they have inserted."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from dbguard._adapters.redis.address import Address, command
from dbguard._admission.breaker import FIRST_PAUSE

BLOCK = 0.5


class EventStream:
    """Reads a stream rather than a channel, so that it catches up after a lost connection."""

    def __init__(
        self,
        address: Address,
        stream: str,
        closed: threading.Event,
        on_item: Callable[[str, str, str], None],
        on_gap: Callable[[], None],
    ) -> None:
        self._address = address
        self._stream = stream
        self._closed = closed
        self._on_item = on_item
        self._on_gap = on_gap
        self.position = b""
        self._received = False
        self._thread = threading.Thread(target=self._run, name="dbguard-events", daemon=True)

    def start(self, position: bytes) -> None:
        self.position = position
        self._thread.start()

    def _run(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(Exception):  # `RedisConnection` reports what is wrong.
                connection = self._address.connect(self._stream, blocks_for=3 * BLOCK)
                try:
                    while not self._closed.is_set():
                        self._read(connection)
                finally:
                    connection.disconnect()
            self._closed.wait(FIRST_PAUSE / 10 if self._received else FIRST_PAUSE)
            self._received = False

    def _read(self, connection: Any) -> None:
        options = ("COUNT", 1000, "BLOCK", int(BLOCK * 1000))
        reply = command(connection, "XREAD", *options, "STREAMS", self._stream, self.position)
        self._received = True
        for position, fields in reply[0][1] if reply else ():
            _, after, _, worker, _, kind, _, body = fields
            if after != self.position:
                self._on_gap()
            self.position = position
            self._on_item(worker.decode(), kind.decode(), body.decode())
