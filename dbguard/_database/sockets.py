"""Lets another thread safely inspect or shut down a socket that a driver owns."""

import contextlib
import math
import os
import socket
import struct
from collections.abc import Iterator

_LAST_DATA = struct.Struct("44xI4xI")
"""In Linux's `tcp_info`: milliseconds since data was last sent, and last received."""
KEEPALIVE = {
    "TCP_KEEPIDLE": 5,
    "TCP_KEEPINTVL": 2,
    "TCP_KEEPCNT": 12,
    "TCP_USER_TIMEOUT": 30_000,
}
"""Probe after 5 s of silence, and give up after 30 s. A briefer fault should break nothing."""


class ForeignSocket:
    """A driver's socket, by its descriptor. Raises `OSError` if the descriptor is not open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._identity = descriptor, os.fstat(descriptor)
        self._process = os.getpid()
        self._earlier: list[tuple[int, int, int]] = []

    def keep_alive(self) -> None:
        """Have the system notice if the other end vanishes. Options that the app has set stay."""
        tcp = socket.IPPROTO_TCP
        options = [(tcp, getattr(socket, x), n) for x, n in KEEPALIVE.items() if hasattr(socket, x)]
        with contextlib.suppress(OSError), self._duplicate() as own, socket.socket() as plain:
            if all(own.getsockopt(*each[:2]) == plain.getsockopt(*each[:2]) for each in options):
                for level, option, value in (*options, (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)):
                    self._earlier.append((level, option, own.getsockopt(level, option)))
                    own.setsockopt(level, option, value)

    def restore(self) -> None:
        with contextlib.suppress(OSError), self._duplicate() as own:
            while self._earlier:
                own.setsockopt(*self._earlier.pop())

    def shut(self) -> None:
        """Shut the socket down, so that any call on it fails at once. The driver closes it."""
        with contextlib.suppress(OSError), self._duplicate() as own:
            own.shutdown(socket.SHUT_RDWR)

    def unanswered_for(self) -> float | None:
        """Seconds since data was last sent, or 0 if some has arrived since. None if unknown."""
        if (ago := self._last_data()) is None:
            return None
        sent, heard = ago
        return sent if sent <= heard else 0.0

    def heard_ago(self) -> float:
        """Seconds since data last arrived, or infinity if that is unknown."""
        return math.inf if (ago := self._last_data()) is None else ago[1]

    def _last_data(self) -> tuple[float, float] | None:
        """Seconds since data was last sent, and last received. Unread data counts as new."""
        with contextlib.suppress(OSError, AttributeError, struct.error), self._duplicate() as own:
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA.size)
            sent, heard = _LAST_DATA.unpack(info)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                if own.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                    return math.inf, 0.0
            return (sent / 1000, heard / 1000) if sent or heard else None
        return None

    @contextlib.contextmanager
    def _duplicate(self) -> Iterator[socket.socket]:
        """Yield a checked duplicate, since the driver's descriptor may be closed and reused."""
        duplicate = os.dup(self._descriptor)
        if self._process != os.getpid() or not os.path.samestat(
            os.fstat(duplicate), self._identity
        ):
            os.close(duplicate)
            raise OSError
        blocking = os.get_blocking(duplicate)
        with socket.socket(fileno=duplicate) as own:
            # A default timeout makes the socket non-blocking, for the driver too, so undo that.
            own.setblocking(blocking)
            yield own
