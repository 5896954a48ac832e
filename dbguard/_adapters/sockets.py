"""Lets another thread safely inspect or shut down a socket that a driver owns."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

_LAST_DATA = struct.Struct("44xI4xI")
"""In Linux's `tcp_info`: milliseconds since data was last sent, and last received."""


class ForeignSocket:
    """A driver's socket, by its descriptor. Raises `OSError` if the descriptor is not open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._identity = descriptor, os.fstat(descriptor)
        self._process = os.getpid()

    def shut(self) -> None:
        """Shut the socket down, so that any call on it fails at once. The driver closes it."""
        with contextlib.suppress(OSError), self._duplicate() as own:
            own.shutdown(socket.SHUT_RDWR)

    def unanswered_for(self) -> float | None:
        """Seconds since data last arrived, or 0 if no answer is awaited. None if unknown."""
        with contextlib.suppress(OSError, AttributeError, struct.error), self._duplicate() as own:
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA.size)
            sent, heard = _LAST_DATA.unpack(info)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                if own.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                    return 0.0
            return float(heard / 1000 * (sent <= heard)) if sent or heard else None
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
