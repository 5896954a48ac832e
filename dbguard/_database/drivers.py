"""What no DBAPI offers: a connection's socket, its session, and a way to cancel its statement.

Every private name of a driver's is here. A missing one only loses what it was needed for.
Drivers go by SQLAlchemy's names for them, since instrumentation may hide a connection's class.
"""

import asyncio
import contextlib
import ctypes
import socket
import struct
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any

CANCEL_REQUEST = 80877102
"""The code of a CancelRequest message in PostgreSQL's protocol."""
GIVE_UP_AFTER = 300.0
"""Seconds for which a cancel waits for its answer. PgBouncer 1.18 exits if one hangs up early."""

_SOCKETS = {
    "aiomysql": "_writer.transport",
    "asyncmy": "_transport _writer.transport",
    "asyncpg": "_transport",
    "cymysql": "socket._sock",
    "mariadbconnector": "_client.socket",
    "mysqlconnector": "_socket.sock",
    "pg8000": "_usock",
    "pymysql": "_sock",
}
"""The paths to a connection's socket. Other drivers have `fileno`, or hide it."""
_SESSIONS = ("get_server_pid", "get_backend_pid", "info.backend_pid", "thread_id", "connection_id")
HIDDEN_PINGS = {"mysqlconnector": "is_connected"}
"""A method that pings the server unasked. Connector/Python calls it for each cursor."""
CONNECT_TIMEOUTS = {
    "cymysql": ("connect_timeout",),
    "mariadbconnector": ("connect_timeout",),
    "mysqlconnector": ("connection_timeout",),
    "mysqldb": ("connect_timeout",),
    "pg8000": ("timeout",),
    "psycopg": ("connect_timeout",),
    "psycopg2": ("connect_timeout",),
    "psycopg2cffi": ("connect_timeout",),
    "pymysql": ("connect_timeout", "read_timeout"),
}
"""The arguments that limit a driver's time to connect, its wait for the first answer included."""


def package_of(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def lift_timeout(name: str, connection: Any) -> bool:
    """Keep a limit on connecting from applying to statements too. False if that has failed."""
    try:
        # Connector/Python's C extension may keep the limit, and has no socket to reach.
        if name in ("cymysql", "mysqlconnector", "pg8000"):
            attrgetter(_SOCKETS[name])(connection).settimeout(None)
        elif name == "pymysql" and connection._read_timeout:
            connection._read_timeout = None
    except AttributeError:
        return False
    return True


def descriptor_of(name: str, connection: Any) -> int | None:
    for path in (*_SOCKETS.get(name, "").split(), ""):
        with contextlib.suppress(Exception):  # The attribute is missing, or the socket is closed.
            found = attrgetter(path)(connection) if path else connection
            found = found.get_extra_info("socket") if hasattr(found, "get_extra_info") else found
            return int(found.fileno())
    return None


def session_of(connection: Any) -> int | None:
    """The session id that the connection was given when it opened. A pooler makes one up."""
    for path in _SESSIONS:
        with contextlib.suppress(Exception):
            found = attrgetter(path)(connection)
            return int(found() if callable(found) else found)
    return int.from_bytes(key[:4]) if (key := _key_of(connection)) else None


def canceller_of(name: str, connection: Any) -> Callable[[], object] | None:
    """A function that cancels the running statement, and returns once that is acknowledged.

    Any thread may call it, and it blocks no other thread.
    """
    with contextlib.suppress(Exception):
        if hasattr(connection, "interrupt"):
            return partial(_call, connection.interrupt)
        if name == "psycopg2":
            return _LibpqCancel(sys.modules["psycopg2._psycopg"], connection.pgconn_ptr)
        if name == "psycopg2cffi":
            return partial(_call, connection.cancel)
        if name == "psycopg":
            return _canceller_of_psycopg(sys.modules["psycopg"], connection)
        # asyncpg and pg8000 have no method for it, and a side connection cannot pass a pooler.
        if key := _key_of(connection):
            own = attrgetter(_SOCKETS[name])(connection)
            own = own.get_extra_info("socket") if name == "asyncpg" else own
            return partial(_send_cancel, own.family, own.getpeername(), key)
    return None


def failed_to_begin(connection: Any) -> bool:
    """Whether a cancel hit asyncpg's `BEGIN`. It then treats every transaction as nested."""
    with contextlib.suppress(AttributeError):
        return bool(connection._top_xact._state.name == "FAILED")
    return False


def _canceller_of_psycopg(psycopg: Any, connection: Any) -> Callable[[], object]:
    if hasattr(connection, "cancel_safe") and psycopg.capabilities.has_cancel_safe():
        return partial(_call, partial(connection.cancel_safe, timeout=GIVE_UP_AFTER))
    if psycopg.pq.__impl__ == "python":
        return partial(_call, connection.cancel)
    pgconn = connection.pgconn
    return _LibpqCancel(sys.modules[type(pgconn).__module__], pgconn.pgconn_ptr)


def _call(cancel: Callable[[], object]) -> None:
    if asyncio.iscoroutine(done := cancel()):
        asyncio.run(done)


def _key_of(connection: Any) -> bytes | None:
    """What a CancelRequest needs: the session's id and its secret, as the server gave them."""
    with contextlib.suppress(AttributeError):
        return struct.pack("!ii", connection.get_server_pid(), connection._protocol.backend_secret)
    return getattr(connection, "_backend_key_data", None)


def _send_cancel(family: int, address: Any, key: bytes) -> None:
    with socket.socket(family) as request:
        request.settimeout(GIVE_UP_AFTER)
        request.connect(address)
        request.sendall(struct.pack("!ii", 8 + len(key), CANCEL_REQUEST) + key)
        request.recv(1)  # The server acknowledges by closing the connection.


class _LibpqCancel:
    """Cancels through libpq. The driver's `cancel` holds the GIL, even if the server is frozen."""

    def __init__(self, extension: Any, connection: int) -> None:
        self._libpq = libpq = _libpq(extension.__file__)
        self._key = ctypes.c_void_p(libpq.PQgetCancel(ctypes.c_void_p(connection)))
        weakref.finalize(self, libpq.PQfreeCancel, self._key).atexit = False

    def __call__(self) -> None:
        if not self._libpq.PQcancel(self._key, ctypes.create_string_buffer(256), 256):
            raise ConnectionError


@cache
def _libpq(extension: str) -> ctypes.CDLL:
    libpq = ctypes.CDLL(extension)
    libpq.PQgetCancel.restype = ctypes.c_void_p
    return libpq
