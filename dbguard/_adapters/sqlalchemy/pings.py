"""Sends trivial statements in the background, each on a connection of its own."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy.engine import Dialect
from sqlalchemy.pool import PoolProxiedConnection

from dbguard._adapters.databases.base import Database, ask
from dbguard._adapters.sqlalchemy.errands import Errands
from dbguard._adapters.sqlalchemy.links import Links
from dbguard._admission.admission import Admission
from dbguard._admission.lane import Permit
from dbguard._admission.room import OVERLAP, Count
from dbguard._core.waiting import Signal

OPENS_WITHIN = 0.15
"""Seconds for which each statement in `count` waits for the others to get their connections."""


class Pings:
    connect: Callable[[], PoolProxiedConnection]
    """The pool's original `connect`, which bypasses the gate."""

    def __init__(
        self,
        dialect: Dialect,
        database: Database,
        admission: Admission,
        errands: Errands,
        links: Links | None,
    ) -> None:
        self._dialect, self._database, self._admission = dialect, database, admission
        self._errands, self._links = errands, links

    def start(self, permit: Permit) -> None:
        def ping(connection: Any) -> None:
            if self._links is None:
                self._dialect.do_ping(connection.dbapi_connection)
                return
            with self._links.trivial(connection) as link, self._admission.pinging(permit):
                found = self._database.ping(connection, self._dialect)
            if found is not None:
                self._links.note(link, found)

        self._start(permit, ping)

    def count(self, count: Count) -> None:
        """Run overlapping sleeps, to count how many server sessions a pooler gives at once."""
        waiting, ready, errands, links = set(count.permits), Signal(), self._errands, self._links
        assert links is not None

        def nap(permit: Permit, connection: Any) -> None:
            waiting.discard(permit)
            if not waiting:
                ready.set()
            errands.wait(ready.wait(errands.parker(), OPENS_WITHIN))
            try:
                with links.trivial(connection) as link:
                    session = ask(connection, self._database.nap.format(OVERLAP))[0][0]
                links.note_session(link, session)
            except Exception as error:
                if not self._database.said_no(error):
                    raise
                session = permit  # The server answered, so it had a session.
            count.sessions.add(session)

        for permit in count.permits:
            self._start(permit, partial(nap, permit))

    def _start(self, permit: Permit, send: Callable[[Any], object]) -> None:
        def ping() -> None:
            # Requests will meet any error themselves.
            with (
                contextlib.suppress(Exception),
                contextlib.ExitStack() as until_returned,
                contextlib.closing(self.connect()) as connection,
            ):
                try:
                    send(connection)
                    if self._links is not None:  # Any rollback can hang, the pool's included.
                        until_returned.enter_context(self._links.trivial(connection))
                    connection.rollback()  # The pool may be set not to roll back.
                except BaseException:
                    connection.invalidate()
                    raise
                permit.answered = True

        self._errands.start("ping", ping, partial(self._admission.pinged, permit))
