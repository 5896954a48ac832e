"""Stops statements on the server: those that the gate has chosen, and those past their deadline.

Cancelling a task would not do. Most drivers leave the statement running, and so does any driver
once a `BaseHTTPMiddleware` is in the way.
"""

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from dbguard._admission.admission import Admission
from dbguard._admission.permit import Cancel, Permit
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.log import LogOnce
from dbguard._core.waiting import Signal
from dbguard._database import drivers
from dbguard._database.errands import Alarm, Errands
from dbguard._database.private import await_, record_of_statement
from dbguard._database.servers.base import Database
from dbguard._database.side import Side, SideConnection

ANSWERS_WITHIN = 0.5
"""Seconds to wait for a cancel to be answered. After that its connection is not used again."""
AGAIN_AFTER = 0.04
"""The fewest seconds between repeats of a cancel. A pooler drops one while the statement queues."""
ENDS_WITHIN = 1.0
"""Seconds past its deadline after which a statement's connection is cut."""


class Cancels:
    def __init__(
        self,
        database: Database,
        admission: Admission,
        errands: Errands,
        side: Side | None,
        alarm: Alarm,
    ) -> None:
        self._database, self._admission, self._alarm = database, admission, alarm
        self._errands, self._side = errands, side
        self._sending: set[Cancel] = set()
        self._log = LogOnce(f'Database "{admission.gate.name}"')

    def start(self, permit: Permit) -> None:
        """Cancel a statement that the gate has chosen, from any thread and without blocking."""
        request, execution, refusal = permit.runner, permit.execution, permit.slot.refusal
        if request is None or execution is None or refusal is None:
            return
        request.supervised = True  # If its statements are short, the next one is refused instead.
        if not permit.can_stop():
            return
        cancel = self._aim(permit, execution, refusal)
        if self._side is not None:
            self._alarm.ring()
        elif execution.dialect.name == "sqlite" and cancel not in self._sending:
            self._sending.add(cancel)
            work = partial(self._send, permit, cancel, partial(_interrupt, cancel, execution))
            self._errands.start("cancel", work, partial(self._sending.discard, cancel))

    def follow(self, now: float, *, lagging: bool) -> float:
        """Send the cancels that are due. Returns when the supervisor should call this again."""
        due = math.inf
        for permit in self._admission.permits():
            if (execution := permit.execution) is None:
                continue
            if now < permit.due:
                due = min(due, permit.due)
            elif execution is permit.execution:
                self._aim(permit, execution, overdue(permit))
            cancel = permit.cancel
            if cancel is None or cancel.execution() is not execution:
                continue
            due, age = min(due, now + AGAIN_AFTER), now - cancel.began
            if age > ENDS_WITHIN and now > permit.due and not lagging and permit.link.socket:
                cancel.unsure = True
                permit.link.sever(cancel.refusal)
            elif now >= cancel.again_at:
                cancel.again_at = now + max(AGAIN_AFTER, age / 8)
                self._attempt(permit, cancel, execution.statement)
        return due

    def before(self, permit: Permit, request: RequestContext) -> None:
        """Refuse the next statement on a permit that the gate has chosen to take back."""
        own = request.owner == permit.owner and not permit.wrote
        if (refusal := permit.slot.refusal) and own and request.can_stop(permit.task_id):
            request.fail(copy_of(refusal))
            raise copy_of(refusal)

    def after(
        self, permit: Permit, execution: Any, request: RequestContext | None, *, keep: bool
    ) -> None:
        """Wait out any cancel after a statement has ended, and raise if the cancel stopped it.

        With `keep`, the statement's own outcome stands if the cancel was only for its deadline.
        """
        if (cancel := permit.cancel) is None:
            return
        errands = self._errands
        if not errands.wait(cancel.over.wait(errands.parker(), ANSWERS_WITHIN)):
            cancel.unsure = True
        if (record := permit.link and permit.link.record()) is not None:
            cancel.unsure |= drivers.failed_to_begin(record.driver_connection)
        if not cancel.unsure:
            permit.cancel = None
        elif permit.link is not None:
            permit.link.replace()
        if cancel.execution() is not execution or not (cancel.sent or cancel.unsure):
            return
        if cancel.refusal.reason != "deadline":
            if request is not None:
                request.fail(copy_of(cancel.refusal))
        elif keep or not (cancel.unsure or self._database.stops_from_side):
            return
        else:  # MySQL's `SLEEP` and `GET_LOCK` return normally when they are stopped.
            self.overran(permit, request, cancel.refusal)
        raise copy_of(cancel.refusal)

    def overran(self, permit: Permit, request: RequestContext | None, refusal: Overloaded) -> None:
        if request is not None:
            request.fail(copy_of(refusal))
        self._admission.soon(partial(self._admission.gate.overran, permit.slot, str(refusal)))

    def _aim(self, permit: Permit, execution: Any, refusal: Overloaded) -> Cancel:
        cancel = permit.cancel
        if cancel is None or (cancel.execution() is not execution and cancel.over.is_set):
            cancel = Cancel(refusal, weakref.ref(execution), self._admission.clock())
            cancel.over.set()
            permit.cancel = cancel
        return cancel

    def _attempt(self, permit: Permit, cancel: Cancel, text: str) -> None:
        link, database = permit.link, self._database
        if database.stops_from_side and link.session is not None and self._side is not None:

            def kill(side: SideConnection) -> None:
                side.open()  # Connect first, since the holder must wait once `_send` begins.
                self._send(permit, cancel, partial(database.kill, link.session, text, side))
                if cancel.unsure:
                    side.close()

            self._side.submit(cancel, kill)
        elif link.cancel is not None and cancel not in self._sending:
            self._sending.add(cancel)
            work = partial(self._send, permit, cancel, lambda: link.cancel() is None)
            if not self._errands.start_thread(
                "cancel", work, partial(self._sending.discard, cancel)
            ):
                self._sending.discard(cancel)

    def _send(self, permit: Permit, cancel: Cancel, stop: Callable[[], bool]) -> None:
        """Call `stop` if the statement is still running.

        The holder of the connection waits for `over` after its statement. `over` is renewed before
        the check here, so either the holder waits for this cancel or the check sees it has moved
        on.
        """
        over = cancel.over = Signal()
        try:
            execution = permit.execution
            if (
                execution is not None
                and execution is cancel.execution()
                and permit.cancel is cancel
            ):
                cancel.sent |= stop()
        except BaseException as error:
            # If the server answered, even with an error, the cancel cannot take effect later.
            cancel.unsure |= not self._database.said_no(error)
            if not isinstance(error, Exception):
                raise
            self._log.problem("a slow statement could not be cancelled", error)
        finally:
            over.set()


def overdue(permit: Permit) -> Overloaded:
    return Overloaded(f"A statement of {permit.lane.spec.name} passed its deadline.", "deadline")


def _interrupt(cancel: Cancel, execution: Any) -> bool:
    """Interrupt SQLite. That lasts while any cursor is open, so the connection is not reused."""
    with contextlib.suppress(AttributeError):
        done = record_of_statement(execution).driver_connection.interrupt()
        cancel.unsure = True
        if execution.dialect.is_async:
            await_(done)
    return cancel.unsure
