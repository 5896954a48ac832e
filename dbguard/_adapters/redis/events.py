"""Follows what other workers say: invalidations, controls, and keys that they have added."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from redis.exceptions import ResponseError

from dbguard._adapters.redis.address import ANSWERS_WITHIN, Address, command
from dbguard._admission.breaker import FIRST_PAUSE

BLOCK = 0.1
"""Seconds for which one read of the stream waits for an event."""
HEARD_WITHIN = 0.5
"""Seconds within which a worker either has an event, or knows that it cannot hear any."""


def rank(position: bytes) -> int:
    """A number that orders the positions in a stream, and that Redis can hold as a score."""
    milliseconds, serial = map(int, position.split(b"-"))
    return milliseconds * 1000 + min(serial, 999)


@dataclass(eq=False)
class EventStream:
    """Reads a stream rather than a channel, so that it catches up after a lost connection."""

    address: Address
    stream: str
    closed: threading.Event
    on_event: Callable[[str, str, str], None]
    on_gap: Callable[[], None]
    on_read: Callable[[str, bool], None]
    """Called after each read with why it failed, or "", and whether it brought any event."""
    position: bytes = b""

    def start(self, position: bytes) -> None:
        self.position = position
        threading.Thread(target=self._run, name="dbguard-events", daemon=True).start()

    def _run(self) -> None:
        while not self.closed.is_set():
            reads = 0
            try:
                connection = self.address.connect(
                    self.stream, blocks_for=HEARD_WITHIN - ANSWERS_WITHIN
                )
                try:
                    while not self.closed.is_set():
                        # The first read does not block, so that recovery is reported at once.
                        self._read(connection, int(BLOCK * 1000) if reads else 1)
                        reads += 1
                finally:
                    connection.disconnect()
            except Exception as error:
                if self.closed.is_set():
                    return
                # Redis's own errors name a command or a limit. Other texts may quote an address.
                refused = isinstance(error, ResponseError) or "max number of clients" in str(error)
                self.on_read(str(error) if refused else type(error).__name__, False)
            self.closed.wait(FIRST_PAUSE / 10 if reads else FIRST_PAUSE)

    def _read(self, connection: object, block: int) -> None:
        options = ("COUNT", 1000, "BLOCK", block)
        reply = command(connection, "XREAD", *options, "STREAMS", self.stream, self.position)
        events = reply[0][1] if reply else ()
        for position, fields in events:
            _, after, _, worker, _, kind, _, body = fields
            if after != self.position:
                self.on_gap()
            self.on_event(worker.decode(), kind.decode(), body.decode())
            self.position = position
        if len(events) < 1000:
            self.on_read("", bool(events))
