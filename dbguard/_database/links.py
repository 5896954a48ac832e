"""An engine's open connections, as seen from outside the code that holds them."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy.engine import Engine
from sqlalchemy.pool import ConnectionPoolEntry

from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded
from dbguard._core.flags import RuntimeFlags
from dbguard._core.policy import Tier
from dbguard._core.tasks import current_task
from dbguard._database import drivers
from dbguard._database.overrides import listen, override
from dbguard._database.servers.base import Identity
from dbguard._database.sockets import ForeignSocket

KEY = "dbguard.link"
"""Where a pool entry's `info` has its link. SQLAlchemy empties that for each new connection."""


class Asker(NamedTuple):
    """Who waits for a trivial call: a ping, or the set-up of a new connection."""

    since: float
    request: RequestContext | None = None
    task_id: int = 0
    own: bool = False
    """The call is dbguard's own, so ending it fails nobody."""

    @property
    def has_other_answer(self) -> bool:
        """Whether it is a protected read, which had better give its fallback than wait."""
        request = self.request
        protected = request is not None and request.lane.tier is Tier.PROTECTED
        return protected and request is not None and request.can_stop(self.task_id)


class Link:
    """One connection to a database."""

    identity: Identity | None = None
    """Which server and role it leads to, once a ping has told. Never known behind a pooler."""
    asker: Asker | None = None
    severed: Overloaded | None = None
    """Why dbguard has cut the connection."""
    spent = False
    """A cancel was sent for it, so it is closed when it returns. That frees its session's locks."""
    needs_care = True
    """There may be something to do when it returns to the pool."""
    fresh = True
    """It has yet to return to the pool."""
    refused_write = False
    """It was told that it may only read. A ping will ask if that holds for the whole server."""

    def __init__(self, record: ConnectionPoolEntry, driver: str, now: float) -> None:
        connection, self.opened = record.driver_connection, now
        self.record, self.connection_id = weakref.ref(record), id(record.dbapi_connection)
        self.session = drivers.session_of(connection)
        self.cancel = drivers.canceller_of(driver, connection)
        self.socket: ForeignSocket | None = None
        if (descriptor := drivers.descriptor_of(driver, connection)) is not None:
            with contextlib.suppress(OSError):
                self.socket = ForeignSocket(descriptor)

    @property
    def entry(self) -> ConnectionPoolEntry | None:
        """The pool's entry for the connection, unless that has been closed or detached."""
        record = self.record()
        return record if record and id(record.dbapi_connection) == self.connection_id else None

    def unanswered_for(self) -> float | None:
        """Seconds since data was last sent, or 0 if some has arrived since. None if unknown."""
        return None if self.socket is None else self.socket.unanswered_for()

    def sever(self, why: Overloaded) -> None:
        """Free whoever waits on the connection, with the driver's error for a lost one."""
        if self.socket is not None:
            self.severed, self.spent, self.needs_care = why, True, True
            self.socket.shut()

    def replace(self) -> None:
        """Have the pool replace a connection that may be dead, at its next checkout."""
        if (record := self.entry) is not None and record.info.get(KEY) is self:
            record.invalidate(soft=True)
            if not record.in_use:  # Some drivers would wait for the server as they close it.
                self.sever(Overloaded("The connection was replaced.", "unreachable"))


class Links:
    def __init__(self, driver: str, clock: Callable[[], float], flags: RuntimeFlags) -> None:
        self.pooled: bool | None = None
        """Whether the connections go through a pooler or a proxy. None until that is known."""
        self.several = False
        """Whether the address has led to a replica, or back to a server that it had left."""
        self._servers: deque[str] = deque(maxlen=8)
        self.max_connections: int | None = None
        """The server's `max_connections`, as last read."""
        self._driver, self._clock, self._flags = driver, clock, flags
        self._all: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()

    def hook(self, engine: Engine, undo: contextlib.ExitStack) -> None:
        """Watch the calls that a checkout makes, since those can hang as a statement can."""

        def set_up_begins(connection: Any, record: Any) -> None:
            self.add(record).asker = self.asker()
            if name := drivers.HIDDEN_PINGS.get(self._driver):
                with contextlib.suppress(AttributeError):
                    ping, own = getattr(type(connection), name), weakref.ref(connection)
                    setattr(connection, name, lambda: self._ping(ping, own()))

        def set_up_ends(_: Any, record: Any) -> None:
            if (link := record.info.get(KEY)) is not None:
                link.asker = None

        listen(lambda: engine.pool, "connect", set_up_begins, undo, insert=True)
        listen(lambda: engine.pool, "connect", set_up_ends, undo)
        override(engine.dialect, {"do_ping": partial(self._ping, engine.dialect.do_ping)}, undo)

    def _ping(self, ping: Callable[[Any], bool], connection: Any) -> bool:
        if (link := self._all.get(id(connection))) is None or link.asker is not None:
            return ping(connection)
        link.asker = self.asker()
        try:
            return ping(connection)
        finally:
            link.asker = None

    def asker(self, *, own: bool = False) -> Asker:
        task = current_task()
        return Asker(self._clock(), current.get(), 0 if task is None else id(task), own)

    def add(self, record: Any) -> Link:
        link = record.info[KEY] = Link(record, self._driver, self._clock())
        self._all[link.connection_id] = link
        if link.socket is not None and self._flags.enforcing:
            link.socket.keep_alive()
        return link

    def all(self) -> list[Link]:
        links = (ref() for ref in self._all.valuerefs())
        return [link for link in links if link is not None and not link.severed]

    def entries(self) -> list[ConnectionPoolEntry]:
        """The pool's entries that have an open connection."""
        return [entry for link in self.all() if (entry := link.entry) is not None]

    def idle(self) -> int:
        return sum(not entry.in_use for entry in self.entries())

    def cut_own_calls(self, before: float) -> None:
        """End the statements of dbguard's own that have had no answer since `before`."""
        for link in self.all():
            if (asker := link.asker) is not None and asker.own and asker.since < before:
                link.sever(Overloaded())
                link.replace()  # Its ping may have ended just now, and put it back in the pool.

    def note(self, link: Link, session: int | None, identity: Identity | None) -> None:
        """Take in what the server has said on `link`: its `session`, and its `identity`."""
        self.pooled = bool(self.pooled) or (bool(session) and link.session not in (None, session))
        if identity is not None:
            self.max_connections = identity.max_connections
            moved = not self._servers or self._servers[-1] != identity.server
            self.several |= identity.read_only or (
                moved and identity.server in self._servers.copy()
            )
            self._servers.extend([identity.server] * moved)
            link.identity = None if self.pooled else identity

    def forget(self) -> None:
        """Leave the open connections as they were found."""
        for link in self.all():
            if (record := link.record()) is not None and record.info.get(KEY) is link:
                del record.info[KEY]
            if link.socket is not None:
                link.socket.restore()
        self._all.clear()
