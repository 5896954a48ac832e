"""Frees the callers who wait on a dead connection, or in a frozen database.

A connection is dead if its call has had no answer through two looks, neither of which showed the
server running it. The operating system finds those whose other end has vanished.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dbguard._admission.admission import Admission
from dbguard._admission.hold import FAR, LASTING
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
CROWD = 50
"""Beyond this many sessions each worker looks more rarely, so that a large fleet costs no more."""
SLOWEST_LINK = 100_000
"""Bytes a second that are assumed for sending a statement, so that a large one gets more time."""
UNREACHABLE_AFTER = 10.0
"""Seconds of silence that open the engine's breaker. Less is a stall, and is waited out."""


@dataclass(slots=True)
class Call:
    """A call of the app's that is waiting for the server's answer."""

    link: Link
    since: float
    request: RequestContext | None = None
    can_stop: bool = False
    permit: Permit | None = None
    quick: bool = True
    """Most calls of its kind have been quick."""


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
        self._calls: list[Call] = []
        self._last = Look(-math.inf)
        """The last look that was answered."""
        self._unanswered_since = self._silent_since = math.inf
        self._needed_at = -math.inf
        """When anyone last waited for the database. A silence that holds nobody up is forgotten."""

    def review(self, patience: float, now: float) -> float:
        """Find the overdue calls. Returns the seconds wanted between looks, or infinity."""
        admission, gate, last = self._admission, self._admission.gate, self._last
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
        # Until a pooler is ruled out, the fleet holds slow work back as if there were one.
        if gate.silent or (gate.waiting and self._links.pooled is None):
            return EVERY
        if not (hung or (pressed and any(now - x.since > slow_after for x in admission.permits()))):
            return math.inf
        every = EVERY if pressed else min(max(EVERY, (now - max(hung)) / 10), RAREST)
        seen = (call for call in self._calls if call.since < last.began)
        in_doubt = not all(self._may_run(call, last, last) for call in seen)
        return every if in_doubt else max(every, EVERY * len(last.listed) / CROWD)

    def act(self, look: Look | None, patience: float, now: float) -> None:
        if look is not None and look.inside is None:
            self._unanswered_since = min(self._unanswered_since, look.began)
        elif look is not None:
            self._hear()
            earlier, self._last = self._last, look
            if self._admission.flags.enforcing and earlier.identity == look.identity:
                self._close([x for x in self._calls if self._is_dead(x, earlier, look, now)], now)
        silent = self._unanswered_since < math.inf and self._is_silent(patience, now)
        if silent and self._admission.flags.enforcing:
            self._endure_silence(now)

    def _current(self, patience: float, now: float) -> Iterator[Call]:
        for permit in self._admission.permits():
            statement, link, holds = permit.statement, permit.link, permit.lane.holds
            if statement is not None and not link.severed:
                quick = holds.within(SLOW) > sum(holds.counts) / 2
                can_stop = permit.can_stop() and self._cancels.may_sever(permit)
                yield Call(link, permit.began, statement[1], can_stop, permit, quick)
            elif permit.ending and not link.severed:
                yield Call(link, max(permit.began, permit.since), permit=permit)
        # A pooler keeps a client in its queue even after it has left, so leave ever more rarely.
        self._links.cut_own_calls(now - max(2 * patience, (now - self._unanswered_since) / 2))
        for link in self._links.all():
            if (asker := link.asker) is not None and not asker.own and link.entry:
                can_stop = asker.request is not None and asker.request.can_stop(asker.task_id)
                yield Call(link, asker.since, asker.request, can_stop)

    def _may_run(self, call: Call, earlier: Look, look: Look) -> bool:
        """Whether the looks leave it possible that a server is running the call."""
        link, own, seen = call.link, call.link.identity, look.identity
        if own and seen and own.role != seen.role:
            return True
        if not (own and own == seen):
            # The address may lead to several servers, of which the look saw another.
            if self._links.several or not call.quick:
                return True
            if self._links.pooled is not False:  # The looks got through its queue, so the call did.
                return bool(earlier.busy & look.busy)
            if own and seen:
                return False  # One server has taken the place of another.
        # A session is also idle while data is in transit, which only the socket can show.
        if link.unanswered_for() is None:
            return link.session in earlier.listed | look.listed
        return link.session in earlier.busy | look.busy

    def _is_dead(self, call: Call, earlier: Look, look: Look, now: float) -> bool:
        if self._may_run(call, earlier, look):
            return False
        quiet, permit = call.link.unanswered_for(), call.permit
        since = call.since if quiet is None else max(call.since, now - quiet)
        arrived = since + SLOW + _size(permit) / SLOWEST_LINK
        return arrived < earlier.began and (permit is None or self._cancels.may_sever(permit))

    def _close(self, dead: list[Call], now: float) -> None:
        if not dead:
            return
        name = self._admission.name
        logger.warning('Database "%s": %d connections are dead, and are closed.', name, len(dead))
        # Connections seldom die alone. Replace all that have been as quiet before anyone uses them.
        since = max(call.since for call in dead) + SLOW
        for link in self._links.all():
            if link.opened < since and not (link.socket and now - link.socket.heard_ago() > since):
                link.replace()
        for call in dead:
            failure = f'Database "{name}" is unreachable on a connection that has died.'
            call.link.sever(Overloaded(failure, "unreachable"))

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

    def _endure_silence(self, now: float) -> None:
        """Cut off the protected reads that wait on a silent server, and let in no others."""
        gate, words = self._admission.gate, silence(self._admission.name)
        self._silent_since = min(self._silent_since, now)
        with self._admission.locked():
            gate.silent = True
            if now - self._silent_since > UNREACHABLE_AFTER:
                gate.breaker.open(now, words)
        for call in self._calls:
            protected = call.request is not None and call.request.lane.tier is Tier.PROTECTED
            if protected and call.can_stop and _awaits(call):
                call.link.sever(Overloaded(words, "unreachable"))

    def _hear(self) -> None:
        self._unanswered_since = self._silent_since = math.inf
        self._admission.gate.silent = False


def _is_overdue(call: Call, now: float) -> bool:
    if call.quick or call.permit is None:
        return True
    holds = call.permit.lane.holds
    return now - call.since > FAR * holds.total / max(1, sum(holds.counts))


def _awaits(call: Call) -> bool:
    """Whether the call has waited in silence, and so is still the one that was found."""
    return (quiet := call.link.unanswered_for()) is None or quiet > SLOW


def _size(permit: Permit | None) -> int:
    """About how many bytes the running statement has, with its parameters."""
    statement = None if permit is None else permit.statement
    return 0 if statement is None else len(statement[2].statement + str(statement[2].parameters))
