"""Pings that have a connection to themselves, and that nobody waits for."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import util
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import PoolProxiedConnection

from dbguard._adapters.sqlalchemy.private import await_
from dbguard._admission.admission import Admission
from dbguard._admission.lane import Permit
from dbguard._admission.pooler import Survey
from dbguard._core.waiting import Signal, TaskParker, ThreadParker, run_blocking, spawn

OPENS_WITHIN = 0.15
"""Seconds for which the pings of a survey wait for the next of them to have its connection."""

Ask = Callable[[Any], object]


class Pings:
    def __init__(
        self, connect: Callable[[], PoolProxiedConnection], dialect: Dialect, admission: Admission
    ) -> None:
        self._connect = connect
        self._dialect = dialect
        self._admission = admission

    def start(self, permit: Permit, ask: Ask | None = None) -> None:
        ping = partial(self._ping, permit, ask or self._dialect.do_ping)
        if self._dialect.is_async:
            # A task that is cancelled before it starts runs no `finally`.
            task = spawn(util.greenlet_spawn(ping))
            task.add_done_callback(lambda _: self._admission.pinged(permit))
            return
        try:
            threading.Thread(target=ping, name="dbguard-ping", daemon=True).start()
        except RuntimeError:
            self._admission.pinged(permit)

    def survey(self, survey: Survey) -> None:
        connected: list[Permit] = []
        ready, over, width = Signal(), Signal(), len(survey.permits)

        def take_a_place(permit: Permit, connection: Any) -> None:
            self._meet(connected, permit, width, ready, OPENS_WITHIN)
            with contextlib.closing(connection.cursor()) as cursor:
                cursor.execute("SELECT 1")
            self._meet(survey.answers, permit, width, over, survey.timeout)
            connection.rollback()  # The pool may have been told not to.

        for permit in survey.permits:
            self.start(permit, partial(take_a_place, permit))

    def _meet(
        self, come: list[Permit], permit: Permit, width: int, over: Signal, seconds: float
    ) -> None:
        """Wait until all have come, or none has for `seconds`. Latecomers are not counted."""
        if over.is_set:
            return
        come.append(permit)
        seen = 0
        while seen < len(come) < width and not over.is_set:
            seen = len(come)
            if self._dialect.is_async:
                await_(over.wait(TaskParker(), seconds))
            else:
                run_blocking(over.wait(ThreadParker(), seconds))
        over.set()

    def _ping(self, permit: Permit, ask: Ask) -> None:
        # Any answer will do, an error included: requests will meet that error themselves.
        try:
            with contextlib.suppress(Exception), contextlib.closing(self._connect()) as connection:
                try:
                    ask(connection.dbapi_connection)
                except BaseException:
                    connection.invalidate()
                    raise
        finally:
            self._admission.pinged(permit)
