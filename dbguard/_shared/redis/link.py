"""One ordered connection to Redis, served by a thread, with a breaker."""

import contextlib
import math
import re
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from redis import exceptions

from dbguard._admission.breaker import State
from dbguard._core.waiting import Parker, Signal, ThreadParker, run_blocking
from dbguard._shared.reply import LONGEST_WAIT, Reply

T = TypeVar("T")

HEARTBEAT_EVERY = 1.0
"""Seconds between runs of `upkeep`."""
RETRY_AFTER = 0.25
"""Seconds between attempts to connect."""
ALL_BACK_WITHIN = 2 * RETRY_AFTER
"""Seconds after Redis's return by which every worker has sent the invalidations that it owes."""
LARGEST_BATCH = 200
"""The most commands that are sent in one round trip."""
LONGEST_QUEUE = 50_000
"""The most commands that may wait to be sent. Any more end at once, unanswered."""

# Other commands may fail alone, such as on a damaged key. These cannot, so their failure means a
# replica, the wrong node, a forgotten script, a missing permission or the like.
_MUST_WORK = ("EVALSHA", "MGET")


class Command(Reply[T]):
    __slots__ = ("_link", "arguments", "parse")

    def __init__(self, link: "Link", parse: Callable[[Any], T], arguments: tuple[Any, ...]) -> None:
        Reply.__init__(self)
        self._link, self.parse, self.arguments = link, parse, arguments

    def hurry(self, parker: Parker) -> None:
        self._link.hurry(self, parker)


class Link:
    """Threads and event loops all hand their commands to one thread, which sends them in batches.

    A thread that finds the connection idle uses it itself, which saves two hand-overs.
    The time-outs run in the kernel, so a busy process does not mistake itself for a dead server.
    The first failure opens the breaker: every command then ends at once, unanswered, until the
    thread has connected again. Nothing is sent twice.
    """

    def __init__(
        self,
        connect: Callable[[], Any],
        upkeep: Callable[[], None],
        on_change: Callable[[State, str], None],
        script: str,
    ) -> None:
        self._connect, self._upkeep, self._on_change = connect, upkeep, on_change
        self._script = script
        self.closed = threading.Event()
        self.away = False
        self.failed_at = self.back_at = -math.inf
        """When a working connection last failed, and was replaced, on the `monotonic` clock."""
        self.tried = Signal()
        """Set when the first attempt to connect, and its `upkeep`, have ended."""
        self._queue: deque[Command[Any]] = deque()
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

    def send(self, parse: Callable[[Any], T], *arguments: Any) -> Command[T]:
        command = self.enqueue(parse, *arguments)
        self._wakeup.wake()
        return command

    def enqueue(self, parse: Callable[[Any], T], *arguments: Any) -> Command[T]:
        """Give a command its place in the order. The caller must then ask for its result."""
        if self._thread is None:
            self.start()
        command = Command(self, parse, arguments)
        with self._lock:
            if self.away or self.closed.is_set() or len(self._queue) >= LONGEST_QUEUE:
                command.end()
            else:
                self._queue.append(command)
        return command

    def hurry(self, command: Command[Any], parker: Parker) -> None:
        if type(parker) is ThreadParker and self._sending.acquire(False):
            try:
                if self._connection and len(self._queue) == 1 and self._queue[0] is command:
                    with contextlib.suppress(Exception):  # The connection's thread reports it.
                        self._send_batch(self._connection, [self._queue.popleft()])
                    return
            finally:
                self._sending.release()
        self._wakeup.wake()

    def close(self) -> None:
        """Send what is queued, and stop."""
        with self._lock:
            self.closed.set()
        self._wakeup.wake()
        if self._thread is not None:
            self._thread.join(LONGEST_WAIT)

    def _run(self) -> None:
        while True:
            connection = None
            try:
                connection = self._connect()
                self._serve(connection)
                return
            except Exception as error:
                self._fail(error)
            finally:
                with self._sending:
                    self._connection = None
                if connection is not None:
                    connection.disconnect()
            if self.closed.wait(RETRY_AFTER):
                return
            self._on_change("half-open", "")

    def _serve(self, connection: Any) -> None:
        self.back_at = monotonic() if self.away else self.back_at
        was_away, self.away, self._failure = self.away, False, None
        with self._sending:
            self._upkeep()
            self._send_queued(connection)
            self._connection = connection
        if was_away:
            self._on_change("closed", "")
        self.tried.set()
        due = monotonic() + HEARTBEAT_EVERY
        while True:
            closing = self.closed.is_set()
            with self._sending:
                if self._failure is not None:
                    raise self._failure
                if monotonic() >= due and not closing:
                    self._upkeep()
                    due = monotonic() + HEARTBEAT_EVERY
                self._send_queued(connection)
            if not self._queue:
                if closing:
                    return
                run_blocking(self._wakeup.park(max(0.0, due - monotonic())))

    def _send_queued(self, connection: Any) -> None:
        size = min(len(self._queue), LARGEST_BATCH)
        self._send_batch(connection, [self._queue.popleft() for _ in range(size)])

    def _send_batch(self, connection: Any, batch: list[Command[Any]]) -> None:
        if not batch:
            return
        try:
            connection.send_packed_command(connection.pack_commands([x.arguments for x in batch]))
            for command in batch:
                try:
                    command.end(command.parse(connection.read_response()))
                except exceptions.ResponseError:
                    if command.arguments[0] in _MUST_WORK:
                        raise
                    command.end()
        except BaseException as error:
            self.failed_at = self.failed_at if self.away else monotonic()
            self.away, self._connection = True, None  # Before any waiter wakes and retries.
            self._failure = error if isinstance(error, Exception) else InterruptedError()
            self._wakeup.wake()
            for command in batch:
                if not command.ended:
                    command.end()
            raise

    def _fail(self, error: Exception) -> None:
        with self._sending, self._lock:
            self.away, lost, self._queue = True, self._queue, deque()
        for command in lost:
            command.end()
        self._on_change("open", f"Redis is unavailable ({self._explain(error)}).")
        self.tried.set()

    def _explain(self, error: Exception) -> str:
        """Describe an error without its text, which can quote arguments or an address."""
        text = str(error)
        denied = re.search("permission|The user executing", text)
        if not (denied and isinstance(error, exceptions.ResponseError)):
            return type(error).__name__
        if re.search(r"access .*\bkeys?\b", text):
            return "its user may not use the keys {dbguard:*"
        named = re.search(r"run the '([\w|]+)' command", text)
        if named is None and (line := re.search(r"user_script:(\d+)", text)):  # Before Redis 7.2.
            named = re.search(r"call\('(\w+)'", self._script.splitlines()[int(line[1]) - 1])
        return (
            f"its user may not run {named[1].upper().replace('|', ' ') if named else 'a command'}"
        )
