"""Tells the request and the gate of each error that means an overload or an outage.

The app always gets the error itself.
"""

from functools import partial

from sqlalchemy.engine import ExceptionContext

from dbguard._admission.admission import Admission
from dbguard._admission.permit import Permit, Slot
from dbguard._core.context import current
from dbguard._core.errors import Overloaded, Reason, copy_of, mark
from dbguard._core.log import LogOnce
from dbguard._core.policy import SLOW
from dbguard._database.servers.base import Kind
from dbguard._database.servers.kinds import classify, refuses_writes
from dbguard._database.sessions import permit_of
from dbguard._monitoring.health import Health


class Failures:
    def __init__(self, admission: Admission, health: Health) -> None:
        self._admission, self._health = admission, health
        self._log = LogOnce(f'Database "{admission.name}"')

    def of_checkout(self, error: BaseException, slot: Slot) -> None:
        if (verdict := classify(error, connecting=True)) is None:
            return
        failure, gate = self._failure(error, *verdict), self._admission.gate
        if (request := current.get()) is not None and request.stage is not None:
            request.fail(failure)
        if failure.reason == "unreachable":
            self._admission.soon(partial(gate.unreachable, slot.started, str(failure)))
        else:
            self._admission.soon(partial(gate.overran, slot, str(failure)))

    def of_connection(self, context: ExceptionContext) -> None:
        """Listens to `handle_error`, where an error of ours would replace the app's."""
        try:
            self._note(context)
        except Exception as error:
            self._log.problem("an error could not be accounted for", error)

    def overran(self, permit: Permit, failure: Overloaded) -> Overloaded:
        """Note that a statement has passed its deadline. Returns the error to raise for that."""
        if (request := current.get()) is not None:
            request.fail(copy_of(failure))
        self._admission.soon(partial(self._admission.gate.overran, permit.slot, str(failure)))
        return copy_of(failure)

    def _note(self, context: ExceptionContext) -> None:
        connection, error = context.connection, context.original_exception
        # With no connection, this is a failed checkout that has been noted, or a pre-ping.
        if connection is None or not isinstance(error, Exception):
            context.is_disconnect |= context.is_pre_ping and bool(classify(error, connecting=True))
            return
        permit, request, gate = permit_of(connection), current.get(), self._admission.gate
        if permit is not None and permit.link.severed:
            self._note_cut(permit, permit.link.severed, context)
            return
        if permit is not None and refuses_writes(error):
            permit.link.refused_write = permit.link.needs_care = True
        verdict = classify(error, statement=context.statement or "")
        if verdict is None and not context.is_disconnect:
            return
        kind, what = verdict or ("unreachable", type(error).__name__)
        failure = self._failure(error, kind, what)
        if request is not None:
            parameters = getattr(context.execution_context, "parameters", None)
            request.fail(failure, (context.statement or "", repr(parameters)))
            request.recovered = kind == "lock"  # Apps limit lock waits in order to answer 409.
        # PgBouncer hangs up on a client that has queued too long, and not every driver says why.
        if permit is not None and (failure.reason == "deadline" or permit.sql > SLOW):
            self._admission.soon(partial(gate.overran, permit.slot, str(failure)))
        if permit is not None and kind == "unreachable":
            permit.lost = context.is_disconnect = True
            # A connection that opened but never answered must be to a pooler that has no server.
            if self._health.answered_at < permit.link.opened and permit.sql <= SLOW:
                # Its checkout seemed to succeed, and was counted as a success.
                gate.breaker.successes = max(0, gate.breaker.successes - 2)
                self._admission.soon(partial(gate.unreachable, permit.slot.started, str(failure)))

    def _note_cut(self, permit: Permit, cause: Overloaded, context: ExceptionContext) -> None:
        """dbguard has shut the connection, which says nothing about the pool's other ones."""
        context.is_disconnect, context.invalidate_pool_on_disconnect = True, False
        permit.lost = True
        if isinstance(error := context.original_exception, Overloaded):
            return  # Whoever raised it has noted it.
        mark(error)
        if cause.reason == "deadline":
            self.overran(permit, cause)
        elif cause.reason == "unreachable":
            self._health.lost_at = self._admission.clock()
            if (request := current.get()) is not None:
                request.fail(copy_of(cause))

    def _failure(self, error: BaseException, kind: Kind, what: str) -> Overloaded:
        mark(error)
        name = self._admission.name
        if kind in ("unreachable", "no room"):
            self._health.lost_at = self._admission.clock()
            return Overloaded(f'Database "{name}" is unreachable ({what}).', "unreachable")
        reason: Reason = "timeout" if kind == "timeout" else "deadline"
        return Overloaded(f'Database "{name}" timed out ({what}).', reason)
