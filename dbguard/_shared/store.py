"""The four primitives on which the workers share everything: values, leases, boards and a log."""

import math
import secrets
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from dbguard._core.waiting import Parker
from dbguard._shared.reply import Reply

Part = Literal["expiring", "forever", "misses"]
"""Values in one part are evicted only for each other."""
PARTS: tuple[Part, ...] = ("expiring", "forever", "misses")
MISS_SHARE = 8
""""Not found" entries get one part in this many of the memory, so they cannot evict values."""
KEY_COST = 250
"""Bytes that a key and its bookkeeping are counted as taking, besides its value."""
COMPARED = 64
"""A conditional set compares this many bytes at the start of a value."""
BRIEF = 10.0
"""Seconds. The keys that a briefer value expects are not counted, as they soon expire anyway."""
RECORDS_KEPT = 10_000
"""About how many of the latest records the log keeps."""
PAGE = 1000
"""The most records that one read of the log returns."""
INVALIDATE = "invalidate"
"""The kind of the records that list invalidated tags."""
EVERY_TAG = "all"
"""Every tagged entry has this tag too, so invalidating it invalidates them all."""


class Field(NamedTuple):
    value: bytes
    left: float
    """Seconds until it expires, or infinity."""


class Record(NamedTuple):
    position: int
    after: int
    """The position of the record before it, by which a reader can tell that it has missed some."""
    worker: str
    kind: str
    body: str


class Store(ABC):
    """No operation raises or blocks, and those of one worker take effect in order.

    `lasts` is always in seconds, and may be infinite.
    """

    remote: bool
    """It is a server. A worker can be cut off from that, and must keep renewing its leases."""
    offset: float
    """Add this to the guard's clock to get a Unix time on which all workers agree."""
    generation = b""
    """Changes when the store may have failed to delete a value."""
    reaches_others = True

    def __init__(self, bound: int) -> None:
        """`bound` is the most bytes for the values of all parts."""
        self.bounds = dict.fromkeys(PARTS, (bound - bound // MISS_SHARE) // 2)
        self.bounds["misses"] = bound // MISS_SHARE
        self.sizes: dict[str, int] = {}
        self.workers = 1
        self.worker = secrets.token_hex(8)
        self.position = 0
        """How far this worker has followed the log."""
        self.listeners: defaultdict[str, list[Callable[[list[str]], object]]] = defaultdict(list)
        """For each kind, what is called with the words of the records that other workers append."""
        self.received = Counter[str]()
        """How many records of each kind other workers have appended."""
        self.deaf = False
        """This worker cannot follow the log now."""
        self.on_gap: Callable[[], object] = bool
        """Called when following starts or may have missed records, and when `deaf` has changed."""
        self.upkeep: list[Callable[[], object]] = []
        """Called when the store has been opened, and each second if it is remote."""

    @property
    @abstractmethod
    def away(self) -> bool:
        """Whether it has stopped answering. No operation waits for it meanwhile."""

    @property
    def settling(self) -> bool:
        """It has only just come back, so other workers may still owe it deletions."""
        return False

    # Values

    @abstractmethod
    def get(self, *keys: str) -> Reply[list[bytes | None]]:
        """Read values. The caller must ask for the result."""

    @abstractmethod
    def add(self, keys: Sequence[str], value: bytes, lasts: float) -> Reply[list[bytes]]:
        """Set the keys that are absent, keep all for at least so long, and return their values."""

    @abstractmethod
    def put(
        self,
        key: str,
        value: bytes,
        lasts: float,
        *,
        expect: Mapping[str, bytes] | None = None,
        part: Part | None = None,
    ) -> Reply[bool]:
        """Set `key` if each key in `expect` has that value, where b"" stands for none.

        Those keys are then kept for as long as this one. A `part` that is full evicts the values
        that are nearest to expiry, or the oldest.
        """

    @abstractmethod
    def delete(self, *keys: str) -> Reply[bool]: ...

    @abstractmethod
    def clear(self) -> None:
        """Remove all entries and tags. This blocks, and is for users' tests."""

    def former_list(self, key: str) -> Reply[list[bytes]]:
        """Read a list that 0.4.0 has left in Redis."""
        (reply := Reply[list[bytes]]()).end([])
        return reply

    # Leases

    @abstractmethod
    def acquire(self, lease: str, holder: str, lasts: float, slots: int = 1) -> Reply[list[str]]:
        """Take or renew one of the slots. Returns `[holder]`, or else those who have them.

        A slot is free again within `lasts` of its holder's death.
        """

    @abstractmethod
    def release(self, lease: str, holder: str) -> Reply[bool]: ...

    # Boards

    @abstractmethod
    def post(
        self,
        board: str,
        fields: Mapping[str, bytes | None],
        lasts: float = math.inf,
        *,
        replace: bool = True,
    ) -> Reply[bool]:
        """Set fields, or remove those given as None. Without `replace`, set only absent ones."""

    @abstractmethod
    def read(self, board: str) -> Reply[dict[str, Field]]: ...

    # The log

    @abstractmethod
    def append(self, kind: str, body: str, deleting: Sequence[str] = ()) -> Reply[int]:
        """Add a record and delete values, in one step. Returns the record's position.

        If that fails, the other workers get the record later, or a call of `on_gap`.
        """

    @abstractmethod
    def records(self, after: int) -> Reply[list[Record]]:
        """Read the next page of the log."""

    @abstractmethod
    async def heard(self, appended: Reply[int], parker: Parker) -> bool:
        """Wait briefly until all healthy workers will heed a record. False if it is not stored."""

    def behind(self) -> bool:
        """Whether `catch_up` has anything to do. This is cheap enough for each cache hit."""
        return False

    def catch_up(self) -> None:  # noqa: B027
        """Pass new records to the listeners, where no thread does that."""

    # Its life

    @abstractmethod
    def after_fork(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def _receive(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.after != self.position:
                self.on_gap()
            if record.worker != self.worker:
                self.received[record.kind] += 1
                for listener in self.listeners.get(record.kind, ()):
                    listener(record.body.split())
            self.position = record.position
