"""Frees the callers who wait on a dead connection, or in a frozen database."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING, Lane
from dbguard._admission.permit import Permit
from dbguard._core.context import RequestContext
from dbguard._core.errors import Overloaded
from dbguard._core.log import logger
from dbguard._core.policy import SLOW, Tier
from dbguard._database import liveness
from dbguard._database.links import Link, Links
from dbguard._database.openings import Opening, Openings
from dbguard._database.watcher import EVERY, Look
from dbguard._monitoring.health import Health
from dbguard._monitoring.words import silence

RAREST = 1.5
"""The most seconds between the watcher's looks, reached when slow work holds nobody up for long."""
OVERDUE = 4.0
"""A wait is overdue once it has lasted this many times as long as usual."""
SLOWEST_LINK = 100_000
"""Bytes a second that are assumed for sending a statement, so that a large one gets more time."""
STALL = 3.0
"""Seconds of silence after which a pooler is taken to hold on to dead connections."""
UNREACHABLE_AFTER = 10.0
"""Seconds of silence that open the engine's breaker. Less is a stall, and is waited out."""


@dataclass(eq=False, slots=True)
class Wait:
    call: liveness.Call
    link: Link
    request: RequestContext | None
    task_id: int
    usual: float
    """Seconds that such a wait usually takes, or 0 if that is not known."""
    permit: Permit | None = None

    def awaits(self, seconds: float) -> bool | None:
        """Whether the server has been quiet for `seconds`, plus the time to send the statement."""
        if self.permit is not None and (execution := self.permit.execution) is not None:
            rows = execution.parameters
            values = (rows[0].values() if isinstance(rows[0], Mapping) else rows[0]) if rows else ()
            size = len(execution.statement) + len(rows) * sum(map(_size, values))
            seconds += size / SLOWEST_LINK
        quiet = None if self.link.socket is None else self.link.socket.unanswered_for()
        return None if quiet is None else quiet > seconds

    def can_stop(self) -> bool:
        if self.permit is not None:
            return self.permit.can_stop()
        return self.request is not None and self.request.can_stop(self.task_id)


def _mean_hold(lane: Lane) -> float:
    """The mean seconds of the lane's ended holds, or 0 if it has had none."""
    return lane.holds.total / max(1, sum(lane.holds.counts))


def _size(value: object) -> int:
    return (
        len(value) if isinstance(value, str | bytes | bytearray | memoryview) else len(str(value))
    )


class Hangs:
    def __init__(
        self,
        admission: Admission,
        links: Links,
        openings: Openings,
        health: Health,
        ping: Callable[[bool], None],
    ) -> None:
        """`ping` pings on an idle connection. Given True, it may open a new one to do so."""
        self._admission, self._links, self._openings, self._ping = admission, links, openings, ping
        self._health = health
        self.after_fork()

    def after_fork(self) -> None:
        self._waits: dict[Hashable, Wait] = {}
        self._unanswered_since = self._silent_since = math.inf
        self._pinged_at = self._judged_at = -math.inf
        self._opened: Look | None = None

    def review(self, now: float) -> float:
        """Update the waits. Returns the seconds wanted between looks, or infinity for none."""
        gate = self._admission.gate
        self._waits = {key: self._waits.get(key) or wait for key, wait in self._current(now)}
        slow_after = self._admission.slow_after(now)
        slow = now - slow_after - SLOW
        pressed = gate.waiting or self._admission.refused_ago(now) < LASTING
        hung = [
            wait.call.since
            for wait in self._waits.values()
            if wait.call.since < slow and (pressed or now - wait.call.since > OVERDUE * wait.usual)
        ]
        hung += [x.since for x in self._app_openings() if x.since < slow - 2 * self._openings.usual]
        if gate.silent:
            if self._answered_at() > self._silent_since or not (hung or pressed):
                self._hear()
            elif now - self._pinged_at > EVERY:
                # Unlike a look, a ping has no time limit, so a busy process cannot make it fail.
                self._pinged_at = now
                self._ping(True)
            return EVERY
        if not hung:
            held_long = any(now - each.since > slow_after for each in self._admission.permits())
            return EVERY if pressed and held_long else math.inf
        every = EVERY if pressed else min(max(EVERY, (now - max(hung)) / 10), RAREST)
        if self._answered_at() < slow and now - self._pinged_at > every:
            self._pinged_at = now
            self._ping(self._unanswered_since < math.inf)
        return every

    def act(self, look: Look | None, patience: float, now: float) -> None:
        if look is not None and look.view is not None:
            self._hear()
            self._close_dead(look, look.view)
            self._opened = look if look.fresh else self._opened
        elif look is not None:
            self._unanswered_since = min(self._unanswered_since, look.began)
            self._judged_at = now
        elif now - self._judged_at > 2 * RAREST + patience:
            self._hear()
        # A pooler in session mode may never serve our ping, whose connection the pool needs back.
        for link, asker in self._links.waiting().items():
            if asker.own and now - asker.since > 4 * patience and self._answered_at() > asker.since:
                link.sever(Overloaded())
        if self._opened is not None:
            for opening in self._app_openings():
                overtaken = opening.since < min(self._opened.began, now - patience)
                if overtaken and not opening.last:
                    opening.end("again")
        if self._unanswered_since < math.inf and self._is_silent(patience, now):
            self._silent_since = min(self._silent_since, now)
            lasted = now - self._silent_since + patience
            with self._admission.locked():
                gate = self._admission.gate
                gate.silent = True
                if lasted > UNREACHABLE_AFTER:
                    gate.breaker.open(now, silence(gate.name))
            self._free(one_more=look is not None and lasted > STALL and bool(self._links.pooled))

    def _current(self, now: float) -> Iterator[tuple[Hashable, Wait]]:
        admission = self._admission
        for permit in admission.permits():
            link, execution, lane = permit.link, permit.execution, permit.lane
            if link is None or link.severed or not (execution or permit.ending):
                continue
            trivial, mean_hold = permit.pinging, _mean_hold(lane)
            quick = permit.ending or 0 < mean_hold < admission.slow_after(now)
            call = liveness.Call(link, permit.began if execution else now, quick, trivial)
            usual = 0 if trivial or permit.ending else mean_hold
            key = permit, permit.began, trivial, permit.ending
            yield key, Wait(call, link, permit.runner, permit.task_id, usual, permit)
        for link, asker in self._links.waiting().items():
            if not link.severed:
                call = liveness.Call(link, asker.since, quick=True, trivial=True)
                yield asker, Wait(call, link, asker.request, asker.task_id, 0)

    def _close_dead(self, look: Look, view: liveness.View) -> None:
        gate, links = self._admission.gate, self._links.all()
        for link in links:
            link.doubted &= link.answered < self._judged_at
            link.replica |= self._links.replicas
        slow_after = self._admission.slow_after(self._admission.clock())
        before = look.began - slow_after
        waits = {w.call: w for w in self._waits.values() if w.call.since < before}
        for call, wait in waits.items():
            call.awaits = wait.awaits(slow_after)
        dead = liveness.dead(waits, links, view, look.began)
        if not dead:
            return
        self._judged_at = self._admission.clock()
        logger.warning(
            'Database "%s": %d connections are dead, and are closed.', gate.name, len(dead)
        )
        for link in links:
            if link.doubted:
                link.replace()
        for call in dead:
            failure = f'Database "{gate.name}" is unreachable on a connection that has died.'
            waits[call].link.sever(Overloaded(failure, "unreachable"))

    def _is_silent(self, patience: float, now: float) -> bool:
        """Whether the old connections are unanswered too, given that a new one had no answer."""
        if self._admission.gate.silent:
            return True
        if now - self._answered_at() < patience:
            return False
        # Real work that fills a pooler leaves dbguard's own pings unanswered too, so skip those.
        waits = [w for w in self._waits.values() if w.request or w.permit or not self._links.pooled]
        waits = [w for w in waits if not (w.permit and self._health.has_overtaken(w.permit, now))]
        since = [w.call.since for w in waits if w.call.quick and w.awaits(0) is not False]
        since += [opening.since for opening in self._app_openings()]
        if not self._links.pooled and self._waits:
            since.append(self._unanswered_since + 2 * LASTING)
        return now - min(since, default=now) > patience

    def _free(self, *, one_more: bool) -> None:
        """Cut off the protected reads that wait on a silent server.

        With `one_more`, the oldest read is cut whatever its tier, since a pooler keeps a dead
        connection until its client leaves.
        """
        failure = Overloaded(silence(self._admission.gate.name), "unreachable")
        for wait in sorted(self._waits.values(), key=lambda wait: wait.call.since):
            protected = wait.request is not None and wait.request.lane.tier is Tier.PROTECTED
            if (protected or one_more) and wait.can_stop() and wait.awaits(0) is not False:
                wait.link.sever(failure)
                one_more = False
        for opening in self._app_openings():
            request = opening.request
            if (
                request
                and request.lane.tier is Tier.PROTECTED
                and request.can_stop(opening.task_id)
            ):
                opening.end("never")

    def _hear(self) -> None:
        self._unanswered_since = self._silent_since = math.inf
        self._admission.gate.silent = False

    def _answered_at(self) -> float:
        return max((link.answered for link in self._links.all()), default=-math.inf)

    def _app_openings(self) -> list[Opening]:
        return [opening for opening in self._openings.all.copy() if opening.side is None]
