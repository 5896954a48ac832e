"""What no DBAPI offers: a connection's socket, its session, and a way to cancel its statement.

Every private name of a driver's is here.
"""

import asyncio
import contextlib
import ctypes
import functools
import socket
import struct
import sys
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

CANCEL_REQUEST = 80877102
"""The code of a CancelRequest message in PostgreSQL's protocol."""
ANSWERS_WITHIN = 2
"""Seconds allowed for a cancel request, and at least for opening a side connection."""

_SOCKETS = {
    "aiomysql": "_writer.transport",
    "asyncmy": "_transport _writer.transport",
    "asyncpg": "_transport",
    "cymysql": "socket._sock",
    "mariadb": "_client.socket",
    "mysql": "_socket.sock",
    "pg8000": "_usock",
    "pymysql": "_sock",
}
"""By package, the paths to a connection's socket. Other drivers have `fileno`, or hide it."""
HIDDEN_PINGS = {"mysql": "is_connected"}
"""By package, a method that pings the server unasked. Connector/Python calls it for each cursor."""
TIMEOUTS = {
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
"""For each sync driver, by SQLAlchemy's name, the arguments that limit its time to connect."""


def package_of(value: object) -> str:
    """The driver package that defines the class of `value` or one of its bases, or ""."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    known = (*_SOCKETS, "MySQLdb", "psycopg", "psycopg2", "psycopg2cffi")
    return next((package for package in packages if package in known), "")


def descriptor_of(driver: Any) -> int | None:
    for path in (*_SOCKETS.get(package_of(driver), "").split(), ""):
        with contextlib.suppress(Exception):  # The attribute is missing, or the socket is closed.
            found = attrgetter(path)(driver) if path else driver
            found = found.get_extra_info("socket") if hasattr(found, "get_extra_info") else found
            return int(found.fileno())
    return None


def session_of(driver: Any) -> int | None:
    """The session id that the connection was given when it opened. A pooler makes one up."""
    if package_of(driver) == "pg8000":
        return int.from_bytes(driver._backend_key_data[:4])
    for path in (
        "get_server_pid",
        "get_backend_pid",
        "info.backend_pid",
        "thread_id",
        "connection_id",
    ):
        with contextlib.suppress(Exception):
            found = attrgetter(path)(driver)
            return int(found() if callable(found) else found)
    return None


def canceller_of(driver: Any) -> Callable[[], object] | None:
    """A function that sends PostgreSQL's cancel request, which poolers pass on.

    Any thread may call it. It blocks only that thread, until the server has acted.
    """
    with contextlib.suppress(Exception):
        match package_of(driver):
            case "asyncpg":
                return functools.partial(_cancel_asyncpg, driver)
            case "pg8000":
                address = driver._usock.family, driver._usock.getpeername()
                return functools.partial(_send_cancel, *address, driver._backend_key_data)
            case "psycopg" if sys.modules["psycopg"].capabilities.has_cancel_safe():
                return functools.partial(_cancel_psycopg, driver)
            case "psycopg" if sys.modules["psycopg"].pq.__impl__ == "python":
                return driver.pgconn.get_cancel().cancel  # type: ignore[no-any-return]
            case "psycopg":
                module = sys.modules[type(driver.pgconn).__module__]
                return _LibpqCancel(str(module.__file__), driver.pgconn.pgconn_ptr)
            case "psycopg2":
                module = sys.modules["psycopg2._psycopg"]
                return _LibpqCancel(str(module.__file__), driver.pgconn_ptr)
            case "psycopg2cffi":
                return driver.cancel  # type: ignore[no-any-return]
    return None


def failed_to_begin(driver: Any) -> bool:
    """Whether a cancel hit asyncpg's `BEGIN`. It then treats every transaction as nested."""
    transaction = getattr(driver, "_top_xact", None) if package_of(driver) == "asyncpg" else None
    return transaction is not None and transaction._state.name == "FAILED"


def _cancel_psycopg(driver: Any) -> None:
    if asyncio.iscoroutine(done := driver.cancel_safe(timeout=ANSWERS_WITHIN)):
        asyncio.run(done)


def _cancel_asyncpg(driver: Any) -> None:
    async def cancel() -> None:
        async with asyncio.timeout(ANSWERS_WITHIN):
            await sys.modules["asyncpg.connect_utils"]._cancel(
                loop=asyncio.get_running_loop(),
                addr=driver._addr,
                params=driver._params,
                backend_pid=driver._protocol.backend_pid,
                backend_secret=driver._protocol.backend_secret,
            )

    asyncio.run(cancel())


def _send_cancel(family: int, address: Any, key: bytes) -> None:
    with socket.socket(family) as request:
        request.settimeout(ANSWERS_WITHIN)
        request.connect(address)
        request.sendall(struct.pack("!ii", 8 + len(key), CANCEL_REQUEST) + key)
        request.recv(1)


class _LibpqCancel:
    """Cancels through libpq. The driver's `cancel` holds the GIL, even if the server is frozen."""

    def __init__(self, extension: str, connection: int) -> None:
        self._libpq = libpq = _libpq(extension)
        self._key = ctypes.c_void_p(libpq.PQgetCancel(ctypes.c_void_p(connection)))
        weakref.finalize(self, libpq.PQfreeCancel, self._key).atexit = False

    def __call__(self) -> None:
        if not self._libpq.PQcancel(self._key, ctypes.create_string_buffer(256), 256):
            raise ConnectionError


@functools.cache
def _libpq(extension: str) -> ctypes.CDLL:
    libpq = ctypes.CDLL(extension)
    libpq.PQgetCancel.restype = ctypes.c_void_p
    return libpq
