"""Frees the callers who wait on a dead connection, or in a frozen database.

A connection is dead if its call has had no answer through two looks, neither of which showed the
server running it. The operating system finds those whose other end has vanished.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING
from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.log import logger
from dbguard._core.policy import SLOW, Tier
from dbguard._database.cancels import Cancels
from dbguard._database.connects import Connects
from dbguard._database.links import Link, Links
from dbguard._database.watcher import EVERY, Look
from dbguard._monitoring.health import Health
from dbguard._monitoring.words import silence

RAREST = 1.5
"""The most seconds between the watcher's looks, reached when slow work holds nobody up for long."""
OVERDUE = 4.0
"""A call is overdue once it has lasted this many times as long as usual."""
SLOWEST_LINK = 100_000
"""Bytes a second that are assumed for sending a statement, so that a large one gets more time."""
STALL = 3.0
"""Seconds of silence after which a pooler is taken to hold on to dead connections."""
UNREACHABLE_AFTER = 10.0
"""Seconds of silence that open the engine's breaker. Less is a stall, and is waited out."""


@dataclass(slots=True)
class Call:
    """A call of the app's that is waiting for the server's answer."""

    link: Link
    since: float
    quick: bool
    """Most calls of its kind have been quick."""
    request: RequestContext | None
    can_stop: bool
    permit: Permit | None = None


class Hangs:
    def __init__(
        self,
        admission: Admission,
        links: Links,
        connects: Connects,
        cancels: Cancels,
        health: Health,
    ) -> None:
        self._admission, self._links, self._connects = admission, links, connects
        self._cancels, self._health = cancels, health
        self.after_fork()

    def after_fork(self) -> None:
        self._calls: list[Call] = []
        self._last: Look | None = None
        """The last look that was answered."""
        self._unanswered_since = self._silent_since = math.inf
        self._needed_at = -math.inf
        """When anyone last waited for the database. A silence that holds nobody up is forgotten."""

    def review(self, patience: float, now: float) -> float:
        """Find the overdue calls. Returns the seconds wanted between looks, or infinity."""
        admission, gate = self._admission, self._admission.gate
        slow_after = admission.slow_after(now)
        slow = now - slow_after - SLOW
        self._calls = [call for call in self._current(patience, now) if call.since < slow]
        pressed = gate.waiting or admission.refused_ago(now) < LASTING
        hung = [call.since for call in self._calls if pressed or _is_overdue(call, now)]
        opening = slow - 2 * self._connects.usual
        hung += [since for since in self._connects.waiting.copy().values() if since < opening]
        self._needed_at = now if hung or pressed else self._needed_at
        if self._health.answered_at > self._unanswered_since or now - self._needed_at > LASTING:
            self._hear()
        if hung and not (pressed or gate.silent):
            return min(max(EVERY, (now - max(hung)) / 10), RAREST)
        held_long = any(now - each.since > slow_after for each in admission.permits())
        # Until a pooler is ruled out, the fleet holds slow work back as if there were one.
        in_doubt = gate.waiting and self._links.pooled is None
        return EVERY if hung or gate.silent or in_doubt or (pressed and held_long) else math.inf

    def act(self, look: Look | None, patience: float, now: float) -> None:
        if look is not None and look.inside is None:
            self._unanswered_since = min(self._unanswered_since, look.began)
        elif look is not None:
            self._hear()
            earlier, self._last = self._last, look
            if earlier is not None and look.began - earlier.began > EVERY / 2:
                self._close_dead(earlier, look, now)
        if self._unanswered_since < math.inf and self._is_silent(patience, now):
            self._silent_since = min(self._silent_since, now)
            lasted = now - self._silent_since
            with self._admission.locked():
                gate = self._admission.gate
                gate.silent = True
                if lasted > UNREACHABLE_AFTER:
                    gate.breaker.open(now, silence(gate.name))
            self._free(one_more=look is not None and lasted > STALL and bool(self._links.pooled))

    def _current(self, patience: float, now: float) -> Iterator[Call]:
        for permit in self._admission.permits():
            statement, link, holds = permit.statement, permit.link, permit.lane.holds
            if link.severed:
                continue
            if statement is not None:
                quick = holds.within(SLOW) > sum(holds.counts) / 2
                can_stop = permit.can_stop() and self._cancels.may_sever(permit)
                yield Call(link, permit.began, quick, statement[1], can_stop, permit)
            elif permit.ending:
                yield Call(link, max(permit.began, permit.since), True, None, False, permit)
        # A pooler keeps a client in its queue even after it has left, so leave ever more rarely.
        too_long = max(2 * patience, (now - self._unanswered_since) / 2)
        for link in self._links.all():
            if (asker := link.asker) is not None and not asker.own and link.entry:
                can_stop = asker.request is not None and asker.request.can_stop(asker.task_id)
                yield Call(link, asker.since, True, asker.request, can_stop)
            elif asker is not None and asker.own and now - asker.since > too_long:
                link.sever(Overloaded())
                link.replace()  # Its ping may have ended just now, and put it back in the pool.

    def _close_dead(self, earlier: Look, look: Look, now: float) -> None:
        dead = [call for call in self._calls if self._is_dead(call, earlier, look, now)]
        if not dead:
            return
        name = self._admission.name
        logger.warning('Database "%s": %d connections are dead, and are closed.', name, len(dead))
        # Connections seldom die alone. Replace all that have been as quiet before anyone uses them.
        since = max(call.since for call in dead)
        for link in self._links.all():
            if link.opened < since + SLOW and not _has_answered(link, since + SLOW, now):
                link.replace()
        for call in dead:
            failure = f'Database "{name}" is unreachable on a connection that has died.'
            call.link.sever(Overloaded(failure, "unreachable"))

    def _is_dead(self, call: Call, earlier: Look, look: Look, now: float) -> bool:
        link, permit, own, seen = call.link, call.permit, call.link.identity, look.identity
        quiet = None if link.socket is None else link.socket.unanswered_for()
        if earlier.identity != seen or (own and seen and own.role != seen.role):
            return False
        if own and seen and own.server == seen.server:
            if call.since < earlier.began and link.session not in earlier.known | look.known:
                return quiet != 0
            may_run = link.session in earlier.busy | look.busy
        elif not call.quick or self._may_be_elsewhere(call, look, now):
            return False
        elif self._links.pooled is False:
            may_run = own is None and link.session in earlier.busy | look.busy
        else:  # The looks came later and got through the pooler's queue, so the call did too.
            may_run = bool(earlier.busy & look.busy)
        # A session is also idle while its statement or its rows are in transit.
        waited = (quiet or 0) - (now - earlier.began) - SLOW
        if may_run or waited < 0 or (permit and not self._cancels.may_sever(permit)):
            return False
        return waited > _size(permit) / SLOWEST_LINK

    def _may_be_elsewhere(self, call: Call, look: Look, now: float) -> bool:
        """Whether the address may lead to several servers, of which the look saw another."""
        own, seen = call.link.identity, look.identity
        if own is None or seen is None:
            return self._links.several
        others = [link for link in self._links.all() if link.opened < call.since]
        return (
            own.replica
            or seen.replica
            or any(link.identity == seen for link in others)
            or any(x.identity == own and _has_answered(x, call.since + SLOW, now) for x in others)
        )

    def _is_silent(self, patience: float, now: float) -> bool:
        """Whether the old connections are unanswered too, given that a new one had no answer."""
        if self._admission.gate.silent:
            return True
        if now - self._health.answered_at < patience:
            return False
        overtaken = self._health.has_overtaken
        # Slow work that fills a pooler leaves the looks unanswered too, so only quick calls count.
        quick = [call for call in self._calls if call.quick and _awaits(call)]
        since = [x.since for x in quick if not (x.permit and overtaken(x.permit, now))]
        since += self._connects.waiting.copy().values()
        if not self._links.pooled and self._calls:
            since.append(self._unanswered_since + 2 * LASTING)
        return now - min(since, default=now) > patience

    def _free(self, *, one_more: bool) -> None:
        """Cut off the protected reads that wait on a silent server.

        With `one_more`, the oldest read is cut whatever its tier, since a pooler keeps a dead
        connection until its client leaves.
        """
        failure = Overloaded(silence(self._admission.name), "unreachable")
        for call in sorted(self._calls, key=lambda call: call.since):
            protected = call.request is not None and call.request.lane.tier is Tier.PROTECTED
            if (protected or one_more) and call.can_stop and _awaits(call):
                call.link.sever(failure)
                one_more = False

    def _hear(self) -> None:
        self._unanswered_since = self._silent_since = math.inf
        self._admission.gate.silent = False


def _is_overdue(call: Call, now: float) -> bool:
    if call.quick or call.permit is None:
        return True
    holds = call.permit.lane.holds
    return now - call.since > OVERDUE * holds.total / max(1, sum(holds.counts))


def _awaits(call: Call) -> bool:
    """Whether the call has waited in silence, and so is still the one that was found."""
    quiet = None if call.link.socket is None else call.link.socket.unanswered_for()
    return quiet is None or quiet > SLOW


def _has_answered(link: Link, since: float, now: float) -> bool:
    return link.socket is not None and now - link.socket.heard_ago() > since


def _size(permit: Permit | None) -> int:
    """About how many bytes the running statement has, with its parameters."""
    statement = None if permit is None else permit.statement
    return 0 if statement is None else len(statement[2].statement + str(statement[2].parameters))
