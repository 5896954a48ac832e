"""Follows the log in Redis, on a thread and a connection of its own."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from redis.exceptions import ResponseError

from dbguard._core.log import logger
from dbguard._shared.redis.address import Address, command
from dbguard._shared.redis.link import ALL_BACK_WITHIN, RETRY_AFTER
from dbguard._shared.store import PAGE, Record

BLOCK = 0.1
"""Seconds for which one read of the stream waits for a record."""
NOTICED_WITHIN = 0.35
"""Seconds, beyond a command's time-out, within which a worker knows that it cannot hear."""
MOST_CAUSES = 5
"""The most causes that are logged during one failure to read the log."""
_SERIALS = 1 << 32


def position_of(item: bytes) -> int:
    """A stream item's id as a number. Anything that is no id comes before them all."""
    milliseconds, _, serial = item.partition(b"-")
    return int(milliseconds) * _SERIALS + int(serial) if serial.isdigit() else 0


def id_of(position: int) -> str:
    return "{}-{}".format(*divmod(position, _SERIALS))


def records_of(items: Any) -> list[Record]:
    return [
        Record(position_of(item), position_of(fields[1]), *(x.decode() for x in fields[3::2]))
        for item, fields in items
    ]


class Follower:
    """Reads a stream rather than a channel, so that it catches up after a lost connection."""

    def __init__(
        self,
        address: Address,
        stream: str,
        closed: threading.Event,
        position: Callable[[], int],
        on_records: Callable[[list[Record]], None],
        on_deaf: Callable[[bool], None],
    ) -> None:
        self._address, self._stream, self._closed = address, stream, closed
        self._position, self._on_records, self._on_deaf = position, on_records, on_deaf
        self.started = False
        self._causes: set[str] = set()
        """Why it cannot hear. This is empty while it can."""

    def start(self) -> None:
        self.started = True
        threading.Thread(target=self._run, name="dbguard-events", daemon=True).start()

    def fail(self, cause: str) -> None:
        was_deaf = bool(self._causes)
        if cause not in self._causes and len(self._causes) < MOST_CAUSES:
            self._causes.add(cause)
            if not was_deaf:
                self._on_deaf(True)
            logger.warning(
                "This worker cannot hear invalidations, so no tagged entry in its "
                "memory is fresh: %s",
                cause,
            )

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                connection = self._address.connect(self._stream, blocks_for=NOTICED_WITHIN)
                try:
                    self._follow(connection)
                finally:
                    connection.disconnect()
            except Exception as error:
                if self._closed.is_set():
                    return
                # Redis's own errors name a command or a limit. Other texts may quote an address.
                refused = isinstance(error, ResponseError) or "max number of clients" in str(error)
                self.fail(str(error) if refused else type(error).__name__)
            self._closed.wait(RETRY_AFTER)

    def _follow(self, connection: object) -> None:
        options = ("COUNT", PAGE, "BLOCK", int(BLOCK * 1000), "STREAMS", self._stream)
        settled_at = monotonic() + ALL_BACK_WITHIN
        while not self._closed.is_set():
            reply = command(connection, "XREAD", *options, id_of(self._position()))
            if records := records_of(reply[0][1] if reply else ()):
                self._on_records(records)
            if self._causes and len(records) < PAGE and monotonic() >= settled_at:
                self._causes.clear()
                self._on_deaf(False)
                logger.info("This worker hears invalidations again")
