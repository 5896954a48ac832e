"""One ordered connection to Redis, served by a thread, with a breaker."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from redis import exceptions

from dbguard._admission.breaker import FIRST_PAUSE, LONGEST_PAUSE, State
from dbguard._core.waiting import Parker, Signal, ThreadParker, run_blocking

HEARTBEAT_EVERY = 1.0
"""Seconds between runs of `upkeep`."""
LARGEST_BATCH = 200
"""The most commands that are sent in one round trip."""
LONGEST_QUEUE = 50_000
"""The most commands that may wait to be sent. Any more end at once, unanswered."""
LONGEST_WAIT = 2.0
"""The most seconds to wait for a reply. Socket time-outs do not cover a hung name server."""

# After these the connection leads to the wrong place, or the server has forgotten the script.
_RECONNECT = (exceptions.AskError, exceptions.ClusterDownError, exceptions.NoScriptError)
# Other commands may fail alone, such as when Redis is out of memory. These cannot, so their failure
# means a replica, a missing permission or the like.
_MUST_WORK = ("EVALSHA", "SCRIPT", "MGET")


class Command:
    """One command. Once `done` is set, `value` is Redis's reply if `answered` is true."""

    __slots__ = ("answered", "arguments", "done", "value")

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.done = Signal()
        self.answered = False
        self.value: Any = None

    @property
    def lost(self) -> bool:
        return self.done.is_set and not self.answered

    def wait(self) -> Any:
        """Block the thread until `result` returns."""
        return run_blocking(self.result(ThreadParker()))

    async def result(self, parker: Parker) -> Any:
        """The reply, or None if there was none."""
        # A parker may also be woken on other business, so a wake-up is no time-out.
        deadline = monotonic() + LONGEST_WAIT
        while not self.done.is_set and (left := deadline - monotonic()) > 0:
            await self.done.wait(parker, left)
        return self.value


SendBatch = Callable[[list[Command]], None]


class RedisConnection:
    """Threads and event loops all hand their commands to one thread, which sends them in batches.

    A thread that finds the connection idle uses it itself, which saves two hand-overs.
    The time-outs run in the kernel, so a busy process does not mistake itself for a dead server.
    The first failure opens the breaker: every command then ends at once, unanswered, until the
    thread has connected again. Nothing is sent twice.
    """

    def __init__(
        self,
        connect: Callable[[], Any],
        upkeep: Callable[[SendBatch, bool], None],
        on_change: Callable[[State, str], None],
        explain: Callable[[Exception], str],
    ) -> None:
        """`upkeep` runs each second, and with True on a new connection before anything else."""
        self._connect = connect
        self._upkeep = upkeep
        self._on_change, self._explain = on_change, explain
        self.closed = threading.Event()
        self.away = False
        self.failed_at = -math.inf
        """When a working connection last failed, on the `monotonic` clock."""
        self.tried = Signal()
        """Set when the first attempt to connect has ended."""
        self._queue: deque[Command] = deque()
        self._wakeup = ThreadParker()
        self._sending = threading.Lock()
        """Held from dequeuing commands until their replies are read, to keep them in order."""
        self._connection: Any = None
        self._failure: Exception | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._lock:
            if self._thread is None and not self.closed.is_set():
                self._thread = threading.Thread(target=self._run, name="dbguard-redis", daemon=True)
                self._thread.start()

    def send(self, command: Command) -> Command:
        self.enqueue(command)
        self._wakeup.wake()
        return command

    def enqueue(self, command: Command) -> None:
        """Give `command` its place in the order. The caller must then ask for its `result`."""
        if self._thread is None:
            self.start()
        with self._lock:
            if self.away or self.closed.is_set() or len(self._queue) >= LONGEST_QUEUE:
                command.done.set()
            else:
                self._queue.append(command)

    async def result(self, command: Command, parker: Parker) -> Any:
        if type(parker) is ThreadParker:
            self._send_if_idle(command)
        else:
            self._wakeup.wake()
        return command.value if command.done.is_set else await command.result(parker)

    def close(self) -> None:
        """Send what is queued, and stop."""
        with self._lock:
            self.closed.set()
        self._wakeup.wake()
        if self._thread is not None:
            self._thread.join(LONGEST_WAIT)

    def _run(self) -> None:
        pause = FIRST_PAUSE / 2
        while True:
            connection, began = None, monotonic()
            try:
                connection = self._connect()
                self._serve(connection)
                return
            except Exception as error:
                pause = FIRST_PAUSE if monotonic() - began > 5 else min(2 * pause, LONGEST_PAUSE)
                self._fail(error)
            finally:
                with self._sending:
                    self._connection = None
                if connection is not None:
                    connection.disconnect()
            if self.closed.wait(pause):
                return
            self._on_change("half-open", "")

    def _serve(self, connection: Any) -> None:
        send_batch, was_away = partial(self._send_batch, connection), self.away
        self._failure = None
        self._upkeep(send_batch, True)
        if was_away:
            self._on_change("closed", "")
        self._connection = connection
        self.tried.set()
        due = monotonic() + HEARTBEAT_EVERY
        while True:
            closing = self.closed.is_set()
            with self._sending:
                if self._failure is not None:
                    raise self._failure
                size = min(len(self._queue), LARGEST_BATCH)
                send_batch([self._queue.popleft() for _ in range(size)])
                if monotonic() >= due and not closing:
                    self._upkeep(send_batch, False)
                    due = monotonic() + HEARTBEAT_EVERY
            if not self._queue:
                if closing:
                    return
                run_blocking(self._wakeup.park(max(0.0, due - monotonic())))

    def _send_if_idle(self, command: Command) -> None:
        if self._sending.acquire(False):
            try:
                if self._connection and len(self._queue) == 1 and self._queue[0] is command:
                    with contextlib.suppress(Exception):  # The connection's thread reports it.
                        self._send_batch(self._connection, [self._queue.popleft()])
                    return
            finally:
                self._sending.release()
        self._wakeup.wake()

    def _send_batch(self, connection: Any, batch: list[Command]) -> None:
        try:
            _exchange(connection, batch)
        except BaseException as error:
            self.failed_at = self.failed_at if self.away else monotonic()
            self.away, self._connection = True, None  # Before any waiter wakes and retries.
            self._failure = error if isinstance(error, Exception) else InterruptedError()
            self._wakeup.wake()
            raise
        finally:
            for command in batch:
                command.done.set()

    def resume(self) -> None:
        """Take commands again. `upkeep` calls this once it has caught up on a new connection."""
        self.away = False

    def _fail(self, error: Exception) -> None:
        with self._sending, self._lock:
            self.away = True
            while self._queue:
                self._queue.popleft().done.set()
        self.tried.set()
        self._on_change("open", f"Redis is unavailable ({self._explain(error)}).")


def _exchange(connection: Any, batch: list[Command]) -> None:
    if not batch:
        return
    connection.send_packed_command(connection.pack_commands([each.arguments for each in batch]))
    for command in batch:
        try:
            command.value = connection.read_response()
            command.answered = True
        except exceptions.ResponseError as error:
            if isinstance(error, _RECONNECT) or command.arguments[0] in _MUST_WORK:
                raise
