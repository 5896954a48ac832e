"""Stops statements on the server: those that the gate has chosen, and those past their deadline.

Cancelling a task would not do. Most drivers leave the statement running, and so does any driver
once a `BaseHTTPMiddleware` is in the way.

A cancel is aimed at a connection, not at a statement. So the connection runs nothing more until the
cancel is acknowledged, and it is closed when it returns to the pool.
"""

import math
from collections.abc import Callable
from functools import partial

from dbguard._admission.admission import Admission
from dbguard._admission.permit import Cancel, Permit
from dbguard._core.errors import Overloaded
from dbguard._core.log import LogOnce
from dbguard._core.waiting import Signal
from dbguard._database.links import Links
from dbguard._database.servers.base import Database
from dbguard._database.side import Errands, SideConnection, start_thread
from dbguard._database.supervisor import Supervisor

AGAIN_AFTER = 0.04
"""The fewest seconds between repeats of a cancel. A pooler drops one while the statement queues."""
ENDS_WITHIN = 1.0
"""Seconds past its deadline after which a statement's connection is cut."""


class Cancels:
    """Its rounds send the cancels, each from a thread or task, since the server may be slow."""

    def __init__(
        self,
        database: Database,
        admission: Admission,
        links: Links,
        errands: Errands,
        supervisor: Supervisor,
    ) -> None:
        self._database, self._admission, self._links = database, admission, links
        self._errands, self._supervisor = errands, supervisor
        self._log = LogOnce(f'Database "{admission.name}"')
        self.after_fork()

    def after_fork(self) -> None:
        self.due = math.inf
        """When the next round is. A statement with an earlier deadline must call `expect`."""
        self._sending: set[object] = set()

    def expect(self, due: float) -> None:
        self.due = due
        self._supervisor.plan(self, due)

    def start(self, permit: Permit) -> None:
        """Cancel a statement that the gate has chosen, from any thread and without blocking."""
        permit.wary = True  # If its statements are short, the next one is refused instead.
        # Read this first: if the statement changes meanwhile, the cancel is aimed at nothing.
        began, refusal = permit.began, permit.slot.refusal
        if refusal is not None and permit.can_stop():
            permit.chosen = began, refusal
            self._supervisor.plan(self)

    def round(self, now: float) -> float:
        self.due = due = math.inf  # Set first, so that a new statement is either seen or asks.
        from_side = []
        for permit in self._admission.permits():
            began, statement, cancel = permit.began, permit.statement, permit.cancel
            if statement is None or began != permit.began:
                continue
            deadline = statement[3]
            if cancel is None or (cancel.aim != began and cancel.over.is_set):
                chosen = permit.chosen[1] if permit.chosen and permit.chosen[0] == began else None
                if now < deadline and chosen is None:
                    due = min(due, deadline)
                    continue
                cancel = permit.cancel = Cancel(chosen or overdue(permit), began, now)
                cancel.over.set()
            due, age = min(due, now + AGAIN_AFTER), now - cancel.began
            if age > ENDS_WITHIN and now > deadline:
                self._give_up(permit, cancel)
            if now < cancel.again_at or cancel in self._sending:
                continue
            cancel.again_at = now + max(AGAIN_AFTER, age / 8)
            if permit.link.cancel is not None:
                self._sending.add(cancel)
                work = partial(self._send, permit, cancel, partial(_sent, permit.link.cancel))
                start_thread("cancel", work, partial(self._sending.discard, cancel))
            elif self._database.stops_from_side and permit.link.session is not None:
                from_side.append((permit, cancel, statement[2].statement))
        if from_side and self not in self._sending:
            self._sending.add(self)
            ended = partial(self._sending.discard, self)
            self._errands.aside((partial(self._kill, from_side), ended))
        self.due = due
        return due

    def outcome(self, permit: Permit) -> Overloaded | None:
        """Wait until no cancel is on its way. Returns the reason for any that was sent just now."""
        if (cancel := permit.cancel) is None:
            return None
        errands = self._errands
        while not (cancel.over.is_set or permit.link.severed):
            errands.wait(cancel.over.wait(errands.parker(), AGAIN_AFTER))
        permit.cancel = None
        return cancel.refusal if cancel.sent or permit.link.severed else None

    def may_sever(self, permit: Permit) -> bool:
        """PgBouncer 1.18 exits if a session ends while a cancel for it is on its way."""
        return permit.cancel not in self._sending or self._links.pooled is False

    def _give_up(self, permit: Permit, cancel: Cancel) -> None:
        # The answer may be there already, for an event loop that is too busy to read it.
        if permit.link.unanswered_for() != 0 and self.may_sever(permit):
            permit.link.sever(cancel.refusal)

    def _kill(self, chosen: list[tuple[Permit, Cancel, str]], side: SideConnection) -> None:
        try:
            side.open()  # Connect first, since each holder must wait once `_send` begins.
        except Exception as error:
            return self._log.problem("a slow statement could not be cancelled", error)
        for permit, cancel, text in chosen:
            self._send(
                permit, cancel, partial(self._database.kill, permit.link.session, text, side)
            )
        return None

    def _send(self, permit: Permit, cancel: Cancel, stop: Callable[[], bool]) -> None:
        """Call `stop` if the statement is still running.

        The holder of the connection waits for `over` after its statement. `over` is renewed before
        the check here, so either the holder waits for this cancel or the check sees that it has
        moved on.
        """
        over, link = Signal(), permit.link
        cancel.over = over
        try:
            running = permit.statement is not None and permit.began == cancel.aim
            if running and permit.cancel is cancel and not link.severed:
                link.spent = link.needs_care = True
                earlier, cancel.sent = cancel.sent, True  # If `stop` fails, it may yet have worked.
                cancel.sent = stop() or earlier
        except Exception as error:
            self._log.problem("a slow statement could not be cancelled", error)
        finally:
            over.set()


def overdue(permit: Permit) -> Overloaded:
    return Overloaded(f"A statement of {permit.lane.spec.name} passed its deadline.", "deadline")


def _sent(cancel: Callable[[], object]) -> bool:
    cancel()
    return True
