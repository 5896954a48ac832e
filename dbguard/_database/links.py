"""An engine's open connections, and how to free whoever waits on one."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sqlalchemy import event
from sqlalchemy.engine import Engine
from sqlalchemy.pool import ConnectionPoolEntry, NullPool

from dbguard._adapters.sockets import ForeignSocket
from dbguard._core.context import RequestContext, current
from dbguard._core.errors import Overloaded
from dbguard._core.tags import digest
from dbguard._core.tasks import current_task
from dbguard._database import drivers
from dbguard._database.liveness import Peer
from dbguard._database.overrides import override
from dbguard._database.private import permit_at, record_of
from dbguard._database.servers.base import Ping


class Link(Peer):
    """One connection to a server."""

    severed: Overloaded | None = None
    greeted = False
    """Whether a ping on this connection has told which server and role it leads to."""

    def __init__(self, record: ConnectionPoolEntry, now: float) -> None:
        driver = record.driver_connection
        super().__init__(now, drivers.session_of(driver))
        self.record, self.connection_id = weakref.ref(record), id(record.dbapi_connection)
        self.cancel = drivers.canceller_of(driver)
        self.socket: ForeignSocket | None = None
        if (descriptor := drivers.descriptor_of(driver)) is not None:
            with contextlib.suppress(OSError):
                self.socket = ForeignSocket(descriptor)

    @property
    def is_open(self) -> bool:
        record = self.record()
        return record is not None and id(record.dbapi_connection) == self.connection_id

    def sever(self, why: Overloaded) -> None:
        if self.socket is not None:
            self.severed = why
            self.socket.shut()

    def replace(self) -> None:
        """Have the pool replace this connection at its next checkout."""
        if self.is_open and (record := self.record()) is not None:
            record.invalidate(soft=True)


class Asker:
    """A caller who waits for a connection to open, or for a ping of one."""

    def __init__(self, now: float, *, own: bool = False) -> None:
        self.since, self.own = now, own
        self.request: RequestContext | None = current.get()
        self.task_id = 0 if (task := current_task()) is None else id(task)


class Links:
    def __init__(
        self, engine: Engine, clock: Callable[[], float], undo: contextlib.ExitStack
    ) -> None:
        self.pooled: bool | None = None
        """Whether the connections go through a pooler or a proxy. None until that is known."""
        self.replicas = False
        """Whether a pooler has led any connection to a replica."""
        self.max_connections: int | None = None
        """The server's `max_connections`, as last read."""
        self._clock, self._reused = clock, not isinstance(engine.pool, NullPool)
        self._all: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
        self.pinging: dict[Link, Asker] = {}
        dialect, listening = engine.dialect, [True]
        undo.callback(listening.clear)
        undo.callback(self._forget)
        # Pools that `dispose` makes inherit these listeners, so they are muted and not removed.
        event.listen(engine.pool, "connect", _listener(self._setting_up, listening), insert=True)
        event.listen(engine.pool, "connect", _listener(self._set_up, listening))
        event.listen(engine.pool, "close", _closing)
        wrappers = {
            "do_ping": partial(self._ping, dialect.do_ping),
            "do_rollback": ending(dialect.do_rollback),
        }
        override(dialect, wrappers, undo)

    def after_fork(self) -> None:
        self._forget()

    def all(self) -> list[Link]:
        return [link for ref in self._all.valuerefs() if (link := ref()) and link.is_open]

    def of(self, record: Any) -> Link:
        """The link of a pool entry. One is made if the connection is older than the guard."""
        link: Link | None = getattr(record, "dbguard_link", None)
        return (
            link
            if link is not None and self._all.get(link.connection_id) is link
            else self._opened(record)
        )

    def trivial(self, connection: Any) -> contextlib.AbstractContextManager[Link]:
        """Track a statement of dbguard's own on a pooled connection, so that a hang is seen."""
        return self._pinging(self.of(record_of(connection)), own=True)

    def disown(self, record: Any) -> Link:
        """Stop tracking a connection that is dbguard's own and not the app's. Returns its link."""
        link = self.of(record)
        del self._all[link.connection_id]
        return link

    def needs_greeting(self, link: Link) -> bool:
        """Whether a ping would tell anything that is worth its round trip."""
        return not link.greeted and (self.pooled is None or self._reused)

    def note(self, link: Link, ping: Ping) -> None:
        self.max_connections = ping.max_connections
        self.pooled = bool(self.pooled) or link.session not in (None, ping.session)
        self.replicas |= bool(self.pooled and ping.replica)
        link.greeted, link.role, link.replica = True, digest(ping.role), ping.replica
        link.server = ping.server if link.session == ping.session else ""

    def _forget(self) -> None:
        for link in self.all():
            if (record := link.record()) is not None:
                record.dbguard_link = None  # type: ignore[attr-defined]
        self._all.clear()
        self.pinging.clear()

    def _setting_up(self, record: Any) -> None:
        """Track a new connection's set-up, since the dialect's first statements can hang too."""
        self.pinging[self._opened(record)] = Asker(self._clock())

    def _set_up(self, record: Any) -> None:
        self.pinging.pop(record.dbguard_link, None)

    def waiting(self) -> dict[Link, Asker]:
        """The links on which a trivial statement is under way, each with who waits for it."""
        for link in self.pinging.copy():
            if not link.is_open:  # Setting it up has failed.
                self.pinging.pop(link, None)
        return self.pinging.copy()

    def _opened(self, record: Any) -> Link:
        link = record.dbguard_link = Link(record, self._clock())
        self._all[link.connection_id] = link
        if (permit := getattr(record, "dbguard_permit", None)) is not None:
            permit.link = link
        driver = record.driver_connection
        if (name := drivers.HIDDEN_PINGS.get(drivers.package_of(driver))) is not None:
            ping, own = getattr(type(driver), name), weakref.ref(driver)
            setattr(driver, name, lambda: self._ping(ping, own()))
        return link

    def _ping(self, ping: Callable[[Any], bool], connection: Any) -> bool:
        if (link := self._all.get(id(connection))) is None:
            return ping(connection)
        with self._pinging(link):
            return ping(connection)

    @contextlib.contextmanager
    def _pinging(self, link: Link, *, own: bool = False) -> Iterator[Link]:
        asker = Asker(self._clock(), own=own)
        outermost = self.pinging.setdefault(link, asker) is asker
        try:
            yield link
        finally:
            if outermost:
                self.pinging.pop(link, None)
        if not link.severed:
            link.answered = self._clock()


def _listener(method: Callable[[Any], None], listening: list[bool]) -> Callable[[Any, Any], None]:
    weak = weakref.WeakMethod(method)

    def listen(_: Any, record: Any) -> None:
        if listening and (alive := weak()) is not None:
            alive(record)

    return listen


def ending(end: Callable[[Any], object]) -> Callable[[Any], object]:
    """Wrap a commit, rollback or savepoint, so that the supervisor can see it hang."""

    def marked(connection: Any) -> object:
        permit = permit_at(connection)
        if permit is None:
            return end(connection)
        permit.ending = True
        try:
            return end(connection)
        finally:
            permit.ending = False

    return marked


def _closing(_: Any, record: Any) -> None:
    """Cut a possibly dead connection as it closes, since some drivers wait for the server."""
    link = getattr(record, "dbguard_link", None)
    if link is not None and link.doubted:
        link.sever(Overloaded())
