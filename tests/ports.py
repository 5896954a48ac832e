"""Loopback ports that no test in any other process is given meanwhile.

Asking the system for a free port is not enough: until the server binds it, and while a killed
server is down, the port may go to another test or to any outgoing connection.
"""

import atexit
import contextlib
import random
import socket

PORTS = range(10_000, 30_000)
"""Below those that Linux and macOS hand out by themselves."""

_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)


@contextlib.contextmanager
def reserved_port():
    """The reservation is a UDP socket with the same number, so it ends with its process."""
    for port in random.SystemRandom().sample(PORTS, 100):
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind(("127.0.0.1", port))
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield port
            return
    raise RuntimeError(f"found no free port from {PORTS.start} to {PORTS[-1]}")


def free_port():
    """A port that stays reserved until this process exits."""
    return _until_exit.enter_context(reserved_port())
