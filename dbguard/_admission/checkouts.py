"""What a checkout does when it does not get its permit at once."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial

from dbguard._admission import refusals, threads
from dbguard._admission.admission import Admission
from dbguard._admission.lane import Permit, Waiter
from dbguard._core.context import BACKGROUND, OUTSIDE, RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.policy import Tier
from dbguard._core.waiting import Parker, ThreadParker

BLOCKING_POLLS = 1000
"""Sleeps of 1 ms for which sync code may block the event loop to get a connection."""
RESPONSE_POLLS = 10
"""Sleeps of `refusals.POLL` for which a task waits to see whether its critical request ends."""


async def wait(
    admission: Admission,
    request: RequestContext | None,
    owner: int,
    task_id: int,
    parker: Parker | None,
) -> Permit:
    """Wait for a permit. If the request changes lane meanwhile, ask again in the new lane."""
    request = request or OUTSIDE
    while True:
        lane, refusable, began = request.lane, request.refusable, admission.clock()
        blocked = partial(_blocked, request) if type(parker) is ThreadParker else None
        try:
            permit = await admission.wait(request, owner, task_id, parker, while_waiting=blocked)
            if parker is None:
                await _block(admission, permit)
        except Overloaded as refusal:
            if lane is BACKGROUND or refusals.abandoned(request):
                raise
            if request.lane is lane and request.refusable is refusable:
                await refuse(admission, request, refusal, parker)
            continue
        finally:
            request.queued += admission.clock() - began
        if request.lane is lane or lane.tier is not Tier.CRITICAL:
            return permit
        # The request is no longer critical, and this permit may be from the reserve.
        admission.unused(permit, None)


async def spare_the_reserve(
    admission: Admission, request: RequestContext, task_id: int, parker: Parker | None
) -> Permit | None:
    """Keep a task that may outlast its critical request from using the reserve.

    Unless the request visibly awaits the task, take a shared connection if one is free, or else
    wait a moment for the request to end. None means that the task must ask in the usual way.
    """
    for _ in range(RESPONSE_POLLS):
        if parker is None or request.lane.tier is not Tier.CRITICAL or refusals.is_awaited(request):
            break
        if permit := admission.take_shared(request.route_state.after.lane, request.owner, task_id):
            return permit
        await parker.park(refusals.POLL)
    return None


async def refuse(
    admission: Admission, request: RequestContext, refusal: Overloaded, parker: Parker | None
) -> None:
    """Raise `refusal`, or return if the checkout should try again."""
    request.route_state.breaker = admission.refuses
    final = not (request.lane.sheddable and request.refusable)
    if final or await refusals.deliver(
        request, refusal, parker, partial(_busy, admission, request)
    ):
        request.fail(copy_of(refusal))
        raise refusal


async def _block(admission: Admission, permit: Permit) -> None:
    """Stop the event loop for a moment, as the pool would, rather than leave work half done."""
    scheduler, parker = admission.gate.scheduler, ThreadParker()
    for _ in range(BLOCKING_POLLS):
        if scheduler.in_use() <= scheduler.capacity:
            return
        await parker.park(0.001)
    admission.unused(permit, None)
    raise Overloaded(
        f"{permit.lane.spec.name} cannot block the event loop any longer. "
        "Use `def`, or an AsyncEngine."
    )


def _busy(admission: Admission, request: RequestContext) -> bool:
    own = (0, id(request.task))
    return any(p.running and p.task_id in own for p in admission.permits(request.owner))


@contextlib.contextmanager
def _blocked(request: RequestContext, waiter: Waiter) -> Iterator[None]:
    """Mark this thread as waiting at the gate, and widen the thread pool meanwhile."""
    thread, queue = threading.get_ident(), request.thread_queue or request.route_state.after
    queue.threaded = True
    if waiter.blamed is None:
        queue.blocked.add(thread)
    elif request.inside:  # A suspect caller or URL must not hold up the lane's other requests.
        request.leave()
    try:
        with threads.replaced(request.lane.name, essential=request.urgent):
            yield
    finally:
        queue.blocked.discard(thread)
